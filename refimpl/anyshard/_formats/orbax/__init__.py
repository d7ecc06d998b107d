"""Orbax, read through TensorStore."""
