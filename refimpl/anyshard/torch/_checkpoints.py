"""The public save, load and Manager."""

from __future__ import annotations

from typing import Unpack

import torch

from anyshard._job import collective_load, collective_save
from anyshard._job.background import PendingSave
from anyshard._job.options import ReadOptions, TransformOptions
from anyshard._job.steps import collective_manager
from anyshard._options import WriteOptions, check_keywords, listing_options
from anyshard._state.matching import LoadReport
from anyshard._storage.locations import Location
from anyshard.torch._framework import pytorch
from anyshard.torch._live.entries import JobState
from anyshard.torch._options import JobSaveOptions, LoadOptions, ResumeOptions, TeamOptions

_with_save_options = listing_options(JobSaveOptions, WriteOptions, TeamOptions)


@_with_save_options
def save(path: Location, state: JobState, **options: Unpack[JobSaveOptions]) -> str:
    """Save and commit a checkpoint, and return its save id. Every rank calls this.

    Args:
        state: modules, optimizers, stateful objects, tensors and plain values, by name. The
            module under "model" keeps its own names, and other keys prefix theirs.
    """
    return collective_save.save(pytorch(), path, state, options)


@_with_save_options
def save_async(
    path: Location, state: JobState, *, overlap: bool = False, **options: Unpack[JobSaveOptions]
) -> PendingSave[str]:
    """As `save`, but return after a copy into host memory. The state may then change.

    The next save or load waits for this one, and raises its error if no `wait` has.

    Args:
        overlap: return before the parameters and optimizer state have left the GPU. They cross
            during the next forward and backward pass, and the optimizer's step waits for them.
            The first such save copies them at once, and watches which of them a forward pass
            changes: those are always copied at once. If any other changes too soon, the save fails.
    """
    return collective_save.save_async(pytorch(overlap=overlap), path, state, options)


@listing_options(ReadOptions, ResumeOptions, TransformOptions, TeamOptions)
def load(path: Location, state: JobState, **options: Unpack[LoadOptions]) -> LoadReport:
    """Restore `state` from a checkpoint of any number of ranks. Every rank calls this.

    Modules, optimizers, stateful objects, tensors and containers are filled in place, and other
    values are replaced in the dict. No rank changes anything unless the checks pass on all of them.
    """
    with torch.no_grad():
        return collective_load.load(pytorch(), path, state, options)


class Manager(collective_manager.JobFolders):
    """As `anyshard.Manager`, but every rank makes one and calls each method that is listed here."""

    @_with_save_options
    def save(
        self,
        step: int,
        state: JobState,
        *,
        metric: float | torch.Tensor | None = None,
        **options: Unpack[JobSaveOptions],
    ) -> str:
        """Save as `anyshard.torch.save` does. The first rank then prunes, and mirrors.

        Args:
            metric: how good the step is, for `keep_best` and `best`. The first rank's counts.
        """
        given = {**options, "metric": metric}
        return collective_manager.save_step(pytorch(), self, step, state, given)

    @_with_save_options
    def save_async(
        self,
        step: int,
        state: JobState,
        *,
        metric: float | torch.Tensor | None = None,
        overlap: bool = False,
        **options: Unpack[JobSaveOptions],
    ) -> PendingSave[str]:
        """As `save`, but return early. `anyshard.torch.save_async` explains `overlap`."""
        framework, given = pytorch(overlap=overlap), {**options, "metric": metric}
        return collective_manager.save_step_async(framework, self, step, state, given)

    @listing_options(TeamOptions)
    def should_save(self, **options: Unpack[TeamOptions]) -> bool:
        """Whether `save_minutes` have passed, or a signal has come to any rank.

        Call it after each step. The nth call has the same answer on every rank, at the cost of one
        request to the group's store. The options of the first call hold for the later ones.
        """
        check_keywords(options, TeamOptions.__annotations__)
        return collective_manager.should_save(pytorch(), self, options)

    @listing_options(ReadOptions, ResumeOptions, TeamOptions)
    def resume(
        self,
        state: JobState,
        *,
        step: int | None = None,
        fallback: bool = False,
        **options: Unpack[ResumeOptions],
    ) -> int | None:
        """Load the latest step into `state` and return it. If there is none, change nothing.

        Args:
            step: load this one instead. The next save abandons the steps after it.
            fallback: verify the step first, and if it is damaged take the one before it.
        """
        with torch.no_grad():
            return collective_manager.resume(pytorch(), self, state, options, step, fallback)
