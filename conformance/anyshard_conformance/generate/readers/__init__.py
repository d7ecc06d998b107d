"""Cases for the `core` and `full` levels."""
