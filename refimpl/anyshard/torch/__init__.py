"""Save and load a PyTorch training job, whatever its parallelism. See docs/pytorch.md."""

from anyshard.torch._checkpoints import Manager, load, save, save_async
from anyshard.torch._collectives import average_gradients, broadcast_parameters
from anyshard.torch._live.entries import PerRank
from anyshard.torch._rng import RNG
from anyshard.torch._trees import load_tree

__all__ = [
    "RNG",
    "Manager",
    "PerRank",
    "average_gradients",
    "broadcast_parameters",
    "load",
    "load_tree",
    "save",
    "save_async",
]
