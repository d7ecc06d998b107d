"""PyTorch Distributed Checkpoint, and Megatron-Core's torch_dist, which is built on it."""
