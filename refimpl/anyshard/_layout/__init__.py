"""Who holds which elements, and how to copy between two answers. No I/O and no device."""
