"""The conformance suite of the anyshard format."""
