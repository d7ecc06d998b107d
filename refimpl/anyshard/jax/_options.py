"""The keyword arguments of the public functions, whose docstrings take these descriptions."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from typing import TypedDict

from anyshard._job.options import ReadOptions, TransformOptions
from anyshard._options import WriteOptions
from anyshard._storage.locations import Location


class ProcessOptions(TypedDict, total=False):
    """Which processes take part.

    distributed: False makes this process act alone, even under `jax.distributed`.
    timeout: how many seconds to wait for another process before naming it in an error.
    """

    distributed: bool
    timeout: float | timedelta


class TreeSaveOptions(WriteOptions, ProcessOptions, total=False):
    """The options of `anyshard.save`, those of the processes, and these.

    overwrite: replace the checkpoint at the path. It stays whole until the new one is.
    base: a checkpoint that supplies the tensors in `inherit`, which are then not written.
    inherit: their names. They are not compared with the base's.
    """

    overwrite: bool
    base: Location | None
    inherit: Iterable[str] | None


class TreeResumeOptions(ReadOptions, ProcessOptions, total=False):
    """All that a resume takes."""


class TreeLoadOptions(TreeResumeOptions, TransformOptions, total=False):
    """All that a load takes."""
