"""Saves and loads in a running job, for any framework: its ranks, its steps and its pauses."""
