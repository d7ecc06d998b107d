"""The keyword arguments of the public functions, whose docstrings take these descriptions."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from typing import TypedDict

import torch.distributed as dist

from anyshard._options import Progress, WriteOptions
from anyshard._state.names import Rename
from anyshard._storage.locations import Location
from anyshard._transforms.parsing import TransformChoice


class TeamOptions(TypedDict, total=False):
    """Which ranks take part.

    group: a process group. By default all ranks, or this process alone if there is no group.
    distributed: False makes this process act alone, even in a distributed job.
    timeout: how many seconds to wait for another rank before naming it in an error.
    """

    group: dist.ProcessGroup | None
    distributed: bool
    timeout: float | timedelta


class JobSaveOptions(WriteOptions, TeamOptions, total=False):
    """The options of `anyshard.save`, those of the group, and these.

    overwrite: replace the checkpoint at the path. It stays whole until the new one is.
    gradients: also save each parameter's pending gradient, which replicas must agree on.
    buffers: "same" refuses buffers that differ between ranks, "first" saves the first rank's, and
        "per_rank" saves every rank's. By default, "first" where DDP broadcasts them, else "same".
    base: a checkpoint that supplies the frozen parameters which are equal to its own.
    inherit: the names that `base` supplies. They are then not compared with it.
    """

    overwrite: bool
    gradients: bool
    buffers: str | None
    base: Location | None
    inherit: Iterable[str] | None


class ResumeOptions(TeamOptions, total=False):
    """The options of the group, and these.

    strict: refuse what the state has and the checkpoint lacks, and the reverse.
    partial: allow saved tensors and members of the given entries that no rank asks for.
    rename: from a name in the job to the name in the checkpoint: a dict or a function.
    cast: convert tensors whose dtype is not the saved one.
    policy: "cycle" or "fresh": what per-rank entries get when the number of ranks has changed.
    broadcast: read each replicated tensor on one rank, and send it to the others.
    base: where a delta's base is, if it has moved.
    verify: False skips the CRCs of tensor data. Documents are always checked.
    threads: by default the number of cores, up to 8, and 16 for an object store.
    progress: called with the bytes done and the total, from any thread.
    format: "auto", or a format's name, also loads whatever `import_checkpoint` reads, in place.
    """

    strict: bool
    partial: bool
    rename: Rename | None
    cast: bool
    policy: str | None
    broadcast: bool
    base: Location | None
    verify: bool
    threads: int | None
    progress: Progress | None
    format: str | None


class LoadOptions(ResumeOptions, total=False):
    """The options of a resume, and these.

    transform: how the saved tensors become the job's: a preset's name, a JSON file, or steps.
    config: a config.json for the transform's sizes. By default, that of the state's model.
    """

    transform: TransformChoice | None
    config: Location | None
