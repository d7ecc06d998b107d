"""The manager: a folder for each step of a run, and which of them to save, keep and resume."""
