"""Anything that holds logical tensors, and views of it under other names or dtypes."""
