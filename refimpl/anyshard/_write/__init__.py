"""From arrays into a checkpoint, and its commit."""
