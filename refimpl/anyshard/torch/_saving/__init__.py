"""From the live objects to one rank's part of a checkpoint."""
