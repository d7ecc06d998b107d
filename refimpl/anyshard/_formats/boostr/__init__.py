"""Checkpoints of boostr: safetensors files and a training state, alone or one set per rank."""
