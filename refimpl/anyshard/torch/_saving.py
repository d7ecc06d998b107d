"""The collective save: every rank writes its part, and the first one commits."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Unpack, cast

import torch

from anyshard._documents.catalog import as_names
from anyshard._errors import Code, Error, Hint
from anyshard._job.background import AsyncSaver, PendingSave, absolute_location
from anyshard._options import WriteOptions, WriteSettings
from anyshard._state.snapshot import SnapshotBuffer
from anyshard._storage.locations import Location, open_store
from anyshard._write.commit import commit_save, new_save
from anyshard._write.delta import inherit_from
from anyshard._write.garbage import remove_save
from anyshard._write.part_writer import Receipt
from anyshard._write.save import save_part
from anyshard.torch._description import CopyArrays, Described, Description
from anyshard.torch._entries import JobState
from anyshard.torch._inheriting import inherited_names
from anyshard.torch._overlap import Overlap
from anyshard.torch._team import CalledOff, Team, TeamOptions

saver = AsyncSaver()  # One for the process, so that all its saves share a snapshot buffer.

_ADVICE = {
    Hint.REPLICAS_DIFFER: "give different parameters different names, pass buffers= for a buffer,"
    " call average_gradients() for a gradient, and wrap anything else in PerRank",
    Hint.VALUES_DIFFER: "if each rank has its own, wrap it in PerRank, and if it wraps a pipeline"
    " stage, pass the stage's module and optimizer instead",
    Hint.PART_IS_ABSENT: "all ranks must give one path, on storage that they share",
}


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


def save(path: Location, state: JobState, **options: Unpack[JobSaveOptions]) -> str:
    """Save and commit a checkpoint, and return its save id. Every rank calls this.

    Args:
        state: modules, optimizers, stateful objects, tensors and plain values, by name. The
            module under "model" keeps its own names, and other keys prefix theirs.
    """
    team = Team("save", options)
    with team.reporting():
        return CollectiveSave(team, path, state, options).run()


def save_async(
    path: Location, state: JobState, *, overlap: bool = False, **options: Unpack[JobSaveOptions]
) -> PendingSave[str]:
    """As `save`, but return after a copy into host memory. The state may then change.

    The next save or load waits for this one, and raises its error if no `wait` has.

    Args:
        overlap: return before the parameters and optimizer state have left the GPU. They cross
            during the next forward and backward pass, and the optimizer's step waits for them.
            Nothing else may change them until then, or until the save has ended.
    """
    team = Team("save", options)
    with team.reporting():
        return CollectiveSave(team, path, state, options).start(overlap)


class CollectiveSave:
    """One rank's side of a save.

    Attributes:
        before, after: what the first rank does before any writing, and after the commit.
    """

    def __init__(
        self, team: Team, path: Location, state: JobState, options: JobSaveOptions
    ) -> None:
        saver.wait()
        self.before: Callable[[], None] = lambda: None
        self.after: Callable[[], None] = lambda: None
        self._team = team
        self._overwrite = options.pop("overwrite", False)
        base, inherit = options.pop("base", None), options.pop("inherit", None)
        if base is None and inherit is not None:
            raise Error(Code.INVALID_ARGUMENT, "inherit= needs base=")
        self._base = None if base is None else absolute_location(base)
        team.operation += "" if base is None else " with base="  # It has one meeting more.
        self._inherit = None if inherit is None else as_names(inherit, "an inherited name")
        buffers, gradients = options.pop("buffers", None), options.pop("gradients", False)
        self._options = cast(WriteOptions, options)
        self._settings = WriteSettings.of(self._options)
        self._store = open_store(path, fsync=self._settings.fsync)
        with torch.no_grad():
            self._description = Description(team, state, buffers=buffers, gradients=gradients)

    def start(self, overlap: bool) -> PendingSave[str]:
        description, threads = self._description, self._settings.threads
        skipped = set(self._inherit or ())
        with torch.no_grad():
            rest = Overlap(description.stepped(skipped) if overlap else {})

        def snapshot(buffer: SnapshotBuffer) -> Callable[[], str]:
            description.snapshot(partial(buffer.copy, threads=threads), {*skipped, *rest.late})
            return partial(finish, partial(buffer.add, threads=threads))

        def finish(add: CopyArrays) -> str:
            with self._team.reporting():
                rest.copy(partial(description.replace_with_copies, add))
            return self.run()

        pending = saver._start(snapshot)
        if overlap:
            rest.hold_the_step()
        return pending

    def run(self) -> str:
        team = self._team
        # A failure is reported before the clearing up, which would fail other ranks' writes too.
        with ExitStack() as clearing_up, team.reporting():
            described = self._description.agree()
            if self._base is not None:
                self._inherit = inherited_names(team, described.shards, self._base, self._inherit)
                for name in self._inherit:
                    described.shards.pop(name, None)
            save_id: str = team.ask_first("begin writing", lambda: self._begin(clearing_up))
            digests = self._write(save_id, described)
            team.ask_first("finish the commit", lambda: self._commit(save_id, digests))
        team.leave()
        if team.rank == 0:
            self.after()
        return save_id

    def _begin(self, clearing_up: ExitStack) -> str:
        self.before()
        return clearing_up.enter_context(new_save(self._store, overwrite=self._overwrite))

    def _write(self, save_id: str, described: Described) -> list[str]:
        receipt = save_part(
            self._store.location,
            described.shards,
            rank=self._team.rank,
            world_size=self._team.size,
            save_id=save_id,
            optimizers=described.optimizers,
            values=described.values,
            rank_values=described.rank_values,
            **self._options,
        )
        try:
            return self._team.gather("write its part", receipt.sha256)
        except CalledOff:  # So it will never be committed.
            with suppress(Error):
                remove_save(self._store, save_id)
            raise

    def _commit(self, save_id: str, digests: list[str]) -> None:
        receipts = [Receipt(save_id, rank, digest) for rank, digest in enumerate(digests)]
        inheritance = inherit_from(self._base, self._inherit, self._store)
        commit_save(
            self._store, save_id, receipts, inheritance, overwrite=self._overwrite, advice=_ADVICE
        )
