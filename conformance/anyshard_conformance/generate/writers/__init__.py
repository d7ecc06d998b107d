"""Cases for the `writer` level."""
