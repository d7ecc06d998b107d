"""The folders of trainers that save with PyTorch: Transformers, Accelerate and verl."""
