"""The format's documents, parsed once from bytes into frozen values and back. No I/O."""
