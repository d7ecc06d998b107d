"""Save and load a PyTorch training job, whatever its parallelism. See docs/pytorch.md."""

from anyshard.torch._collectives import average_gradients, broadcast_parameters
from anyshard.torch._entries import PerRank
from anyshard.torch._loading import load
from anyshard.torch._manager import Manager
from anyshard.torch._rng import RNG
from anyshard.torch._saving import save, save_async

__all__ = [
    "RNG",
    "Manager",
    "PerRank",
    "average_gradients",
    "broadcast_parameters",
    "load",
    "save",
    "save_async",
]
