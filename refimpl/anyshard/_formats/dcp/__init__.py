"""PyTorch Distributed Checkpoint."""
