"""Publish each step of a run, most of them as a patch on the one before."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack

from anyshard import _limits
from anyshard._errors import Advice
from anyshard._job.background import AsyncSaver, PendingSave
from anyshard._job.collective_save import gather_receipts
from anyshard._job.framework import Described
from anyshard._job.publishing.converting import Converter
from anyshard._job.publishing.folder import PublishedFolder
from anyshard._job.publishing.next_step import NextStep
from anyshard._job.publishing.snapshot import Snapshot
from anyshard._job.steps.replacing import without_damaged_root
from anyshard._job.steps.retention import count
from anyshard._job.team import Team
from anyshard._options import MIB, WriteOptions, WriteSettings, listing_options
from anyshard._read.save_reader import SaveReader
from anyshard._state.shards import State
from anyshard._storage.locations import Location, open_store
from anyshard._storage.store import Store
from anyshard._transforms.parsing import TransformChoice
from anyshard._transforms.transform import Transform
from anyshard._write.commit import commit_save, new_save
from anyshard._write.delta import Inheritance
from anyshard._write.part_writer import Receipt
from anyshard._write.prepare import pieces_by_rank
from anyshard._write.save import write_parts

_UPLOAD_BYTES = 16 * MIB  # for each thread
_PATCH_OBJECT_BYTES = 32 * MIB  # Under 1 MiB once compressed, which a follower fetches whole.


class BasePublisher:
    """What every framework's publisher shares."""

    @listing_options(WriteOptions)
    def __init__(
        self,
        folder: Location,
        *,
        full_every: int = 50,
        keep_last: int | None = None,
        dtype: Any = None,
        transform: TransformChoice | None = None,
        config: Location | None = None,
        **options: Unpack[WriteOptions],
    ) -> None:
        """Patches are compressed with zstd, unless `compression` names another codec.

        Args:
            folder: gets a checkpoint `step-N` for each step. One run publishes to it at a time.
            full_every: at least one of so many published steps is whole. At most 256.
            keep_last: how many of the newest steps to keep, with those that they need. By
                default all.
            dtype: such as "bfloat16": publish the wider floats in this dtype.
            transform, config: publish the results of this transform, as for `anyshard.open`.
        """
        self._settings, self._progress = WriteSettings.of(options), options.get("progress")
        self._patch_settings = _for_patches(options)
        self._full_every = count(full_every, "full_every", 1)
        _limits.check("full_every", self._full_every, _limits.CHAIN_DEPTH)
        store = open_store(folder, fsync=self._settings.fsync)
        self.folder: str = store.location
        self._store, self._folder = store, PublishedFolder(store, keep_last)
        self._dtype, self._transform = dtype, Transform.of(transform, config)
        self._converter = Converter(dtype, self._transform)
        self._snapshot, self._saver = Snapshot(), AsyncSaver()
        self._advice: Advice = {}
        self._chain: list[int] = []  # the steps that the snapshot's is made of, oldest first

    def path(self, step: int) -> str:
        """Where `step` is, or will be. It opens as any checkpoint does."""
        return self._store.locate(f"step-{count(step, 'the step', 0)}")

    def wait(self) -> None:
        """Wait for the step in progress, and raise its error unless that has been raised before."""
        self._saver.wait()

    def close(self) -> None:
        """Wait, and free the snapshot. A later step is then a full one."""
        with self._saver._alone():
            try:
                self.wait()
            finally:
                self._snapshot = Snapshot()

    def _size_transform_by(self, config: Mapping[str, Any] | None) -> None:
        if config is not None:
            self._transform = replace(self._transform, config=config)
            self._converter = Converter(self._dtype, self._transform)

    def _publish(self, step: int, team: Team, describe: Callable[[], Described]) -> str:
        with self._saver._alone():
            return self._prepare(team, step, describe, in_background=False)()

    def _publish_async(
        self, step: int, team: Team, describe: Callable[[], Described]
    ) -> PendingSave[str]:
        with self._saver._alone():
            finish = self._prepare(team, step, describe, in_background=True)
            return self._saver._start(lambda _: finish)

    def _prepare(
        self, team: Team, step: int, describe: Callable[[], Described], *, in_background: bool
    ) -> Callable[[], str]:
        team.operation += f" of step {step}"
        with team.reporting():
            self._saver.wait()
            step, found, base_id = count(step, "the step", 0), describe(), self._snapshot.save_id
            described = found.optimizers, found.values, found.rank_values
            (held,) = pieces_by_rank(found.states(team.rank), team.size, *described)
            chain = self._chain if base_id else []
            may_patch = 0 < len(chain) < self._full_every and chain[-1] < step
            held = self._converter.convert(team, held)
            own = NextStep(team, self._snapshot, held, self._settings.threads, may_patch=may_patch)
            if in_background:
                own.spool()
        return partial(self._write, team, step, own, chain if own.plan else [], base_id or "")

    def _write(self, team: Team, step: int, own: NextStep, chain: list[int], base_id: str) -> str:
        store = open_store(self.path(step), fsync=self._settings.fsync, upload_bytes=_UPLOAD_BYTES)
        base = None

        def begin() -> tuple[str, bool]:
            nonlocal base
            base = self._folder.open_base(step, chain, base_id)
            self._folder.make_way(step)
            if overwrite := self._folder.has(step):
                clearing_up.enter_context(without_damaged_root(store, step))
            return clearing_up.enter_context(new_save(store, overwrite=overwrite)), base is not None

        # A failure is reported before the clearing up, which would fail other ranks' writes too.
        with ExitStack() as clearing_up, team.reporting():
            save_id, is_patch = team.ask_first("begin writing", begin)
            settings = self._patch_settings if is_patch else self._settings
            content = own.as_patch(settings) if is_patch else own.as_whole(settings)
            written = write_parts(store, save_id, [content], settings, self._progress)
            receipts = gather_receipts(team, store, save_id, written)
            commit = partial(self._commit, step, store, receipts, base, own)
            team.ask_first("finish the commit", commit)
        team.leave()
        self._chain = [*chain, step] if is_patch else [step]
        own.snapshot.save_id = save_id
        if team.rank == 0:
            self._folder.prune(step, len(self._chain) - 1)
        return str(save_id)

    def _commit(
        self,
        step: int,
        store: Store,
        receipts: list[Receipt],
        base: SaveReader | None,
        own: NextStep,
    ) -> None:
        inheritance, folder = None, self._folder
        if base is not None and own.plan is not None:
            unchanged = tuple(base.catalog.tensors[name] for name in own.plan.unchanged)
            inheritance = Inheritance.of(base, store, unchanged)
        save_id, overwrite = receipts[0].save_id, folder.has(step)
        commit_save(store, save_id, receipts, inheritance, overwrite=overwrite, advice=self._advice)
        folder.after_commit(step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.folder!r}>"


class Publisher(BasePublisher):
    """Writes each step of a run from one process, storing only what has changed since the last."""

    def publish(self, step: int, state: State, *, values: Mapping[str, Any] | None = None) -> str:
        """Commit `state` as `step`, and return the save id. It takes both as `anyshard.save` does.

        A step that is not above all those in the folder starts a new run, and abandons the rest.
        """
        return self._publish(step, Team("publishing", None), partial(_described, state, values))

    def publish_async(
        self, step: int, state: State, *, values: Mapping[str, Any] | None = None
    ) -> PendingSave[str]:
        """As `publish`, but return once the arrays have been read. They may then change.

        The next step waits for this one, and raises its error if no `wait` has.
        """
        describe = partial(_described, state, values)
        return self._publish_async(step, Team("publishing", None), describe)


def _for_patches(options: WriteOptions) -> WriteSettings:
    """Chunks are longer than usual, since nearly all of each compresses away."""
    settings = WriteSettings.of({"chunk_bytes": MIB // 2, **options})
    return replace(
        settings,
        compression=settings.compression or "zstd",
        object_bytes=settings.object_bytes or _PATCH_OBJECT_BYTES,
        batch_bytes=MIB,  # A batch is gone over four times, so it had better stay in the cache.
    )


def _described(state: Any, values: Any) -> Described:
    return Described(state, {}, values, {})
