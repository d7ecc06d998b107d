"""Tensors that are fused, split, stacked or transposed as they are read."""
