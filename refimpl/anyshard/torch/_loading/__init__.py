"""From a checkpoint to the live objects."""
