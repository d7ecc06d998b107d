"""Records of ruda in named MessagePack: modules, deltas, optimizers and pending gradients."""
