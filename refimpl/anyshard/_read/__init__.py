"""From a checkpoint into arrays."""
