"""CUDA GPUs through CuPy, with a kernel of our own for copies."""
