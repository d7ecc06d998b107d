"""Save and load a PyTorch training job, whatever its parallelism. See docs/pytorch.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from anyshard.torch._checkpoints import Manager, load, save, save_async
from anyshard.torch._collectives import average_gradients, broadcast_parameters
from anyshard.torch._live.entries import PerRank
from anyshard.torch._publishing import Follower, Publisher
from anyshard.torch._rng import RNG
from anyshard.torch._trees import load_tree

if TYPE_CHECKING:
    from anyshard.torch._dcp import StorageReader, StorageWriter

__all__ = [
    "RNG",
    "Follower",
    "Manager",
    "PerRank",
    "Publisher",
    "StorageReader",
    "StorageWriter",
    "average_gradients",
    "broadcast_parameters",
    "load",
    "load_tree",
    "save",
    "save_async",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """DCP is slow to import, so only those who use its plug-in wait for that."""
        if name not in ("StorageReader", "StorageWriter"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("anyshard.torch._dcp"), name)
