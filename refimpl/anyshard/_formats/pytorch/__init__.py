"""PyTorch's files, read and written without PyTorch: pickles, torch.save, and state dicts."""
