"""Megatron-Core's torch_dist: DCP's files, with what all ranks share in common.pt."""
