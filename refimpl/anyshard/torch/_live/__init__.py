"""A job's live objects, as both a save and a load see them."""
