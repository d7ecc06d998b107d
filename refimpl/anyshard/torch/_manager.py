"""The checkpoint manager for a PyTorch job."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Unpack

import torch

from anyshard._devices.intake import check_devices
from anyshard._job.background import AsyncSaver, PendingSave
from anyshard._job.step_folders import StepFolders
from anyshard.torch._entries import Entries, JobState, join_name
from anyshard.torch._loading import LoadOptions, check_options, load_with
from anyshard.torch._placements import local_tensor
from anyshard.torch._saving import CollectiveSave, JobSaveOptions, saver
from anyshard.torch._team import Team


class Manager(StepFolders):
    """As `anyshard.Manager`, but every rank makes one and calls `save`, `save_async` and `resume`.

    Args:
        directory: holds a folder `step-N` for each checkpoint. One run writes to it at a time.
        keep_last: how many of the newest steps to keep. None keeps all.
        keep_every: also keep each step that is a multiple of this.
    """

    def _new_saver(self) -> AsyncSaver:
        return saver

    def save(self, step: int, state: JobState, **options: Unpack[JobSaveOptions]) -> str:
        """Save as `anyshard.torch.save` does. The first rank then prunes."""
        team = Team(f"save of step {step}", options)
        with team.reporting():
            return self._save(team, step, state, options).run()

    def save_async(
        self,
        step: int,
        state: JobState,
        *,
        overlap: bool = False,
        **options: Unpack[JobSaveOptions],
    ) -> PendingSave[str]:
        """As `save`, but return after a snapshot, as `anyshard.torch.save_async` does."""
        team = Team(f"save of step {step}", options)
        with team.reporting():
            return self._save(team, step, state, options).start(overlap)

    def resume(self, state: JobState, **options: Unpack[LoadOptions]) -> int | None:
        """Load the latest step into `state` and return it. If there is none, change nothing."""
        team = Team("resume", options)
        with team.reporting():
            check_options(options)  # At the first launch too, when there is nothing to load.
            self.wait()
            step: int | None = team.ask_first("find the latest step", self._step_to_resume)
            if step is not None:
                load_with(team, self.path(step), state, options)
            else:  # A new run would otherwise learn what it lacks at its first save.
                check_devices(_tensors_of(state))
        team.leave()
        return step

    def _save(
        self, team: Team, step: int, state: JobState, options: JobSaveOptions
    ) -> CollectiveSave:
        overwrite = options.get("overwrite")
        save = CollectiveSave(team, self.path(step), state, options)
        if overwrite:
            save.before = partial(self._check_replaceable, step)
        save.after = partial(self._prune_after, step)
        return save


@torch.no_grad()
def _tensors_of(state: JobState) -> Iterator[tuple[str, torch.Tensor]]:
    """Found without `state_dict`, which may do anything."""
    entries = Entries(state)
    yield from ((entry.name, local_tensor(entry.item)) for entry in entries.tensors)
    for entry in entries.modules:
        for module in entry.item:
            for name, tensor in chain(module.named_parameters(), module.named_buffers()):
                yield join_name(entry.name, name), local_tensor(tensor)
