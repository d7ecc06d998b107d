"""The keyword arguments of the public functions, whose docstrings take these descriptions."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from typing import TypedDict

import torch.distributed as dist

from anyshard._job.options import ReadOptions, TransformOptions
from anyshard._options import WriteOptions
from anyshard._state.names import Rename
from anyshard._storage.locations import Location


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


class ResumeOptions(TeamOptions, ReadOptions, total=False):
    """The options of the group, those of any framework, and these.

    policy: "cycle" or "fresh": what per-rank entries get when the number of ranks has changed.
    broadcast: read each replicated tensor on one rank, and send it to the others.
    exchange: read each stored chunk on one rank, and send every rank its part of it.
    """

    policy: str | None
    broadcast: bool
    exchange: bool


class LoadOptions(ResumeOptions, TransformOptions, total=False):
    """The options of a resume, and a transform."""


class PublishOptions(TeamOptions, total=False):
    """The options of the group, and this.

    buffers: as for `anyshard.torch.save`.
    """

    buffers: str | None


class UpdateOptions(TeamOptions, total=False):
    """The options of the group, and these.

    strict: refuse what the state has and the step lacks, and the reverse.
    partial: allow published tensors that no rank asks for.
    rename: from a name in the job to the published name: a dict or a function.
    cast: convert tensors whose dtype is not the published one. They are then read whole.
    policy: "cycle" or "fresh": what per-rank entries get on another number of ranks.
    """

    strict: bool
    partial: bool
    rename: Rename | None
    cast: bool
    policy: str | None
