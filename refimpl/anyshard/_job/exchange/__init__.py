"""A load in which one rank reads each stored byte, and sends it to those that want it."""
