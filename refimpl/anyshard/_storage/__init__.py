"""Stores, and the chunks of Zarr objects in them. Bytes only: nothing here knows of tensors."""
