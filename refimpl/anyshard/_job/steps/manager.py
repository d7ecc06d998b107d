"""The checkpoint manager for plain arrays."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Unpack

from anyshard._devices.intake import check_devices
from anyshard._formats import opening
from anyshard._job.background import PartOptions, PendingSave, SaveOptions
from anyshard._job.steps.retention import metric_values
from anyshard._job.steps.step_folders import StepFolders
from anyshard._job.team import Team
from anyshard._options import WriteOptions, listing_options
from anyshard._read.checkpoint import Checkpoint
from anyshard._state.resolve import arrays_of
from anyshard._state.shards import State
from anyshard._storage.locations import Location
from anyshard._write.commit import commit
from anyshard._write.part_writer import Receipt
from anyshard._write.save import save


class Manager(StepFolders):
    """Saves each step in its own folder, finds the latest, and prunes after each commit."""

    @listing_options(SaveOptions, PartOptions, WriteOptions)
    def save(
        self,
        step: int,
        state: State,
        *,
        metric: float | None = None,
        **options: Unpack[SaveOptions],
    ) -> str:
        """Save from one process as `anyshard.save` does, and then prune.

        Args:
            metric: how good the step is, for `keep_best` and `best`.
        """
        self._saver.wait()
        save_id = self._save(step, state, **_with_metric(options, metric))
        self._schedule.restart_clock()
        return save_id

    @listing_options(SaveOptions, PartOptions, WriteOptions)
    def save_async(
        self,
        step: int,
        state: State,
        *,
        metric: float | None = None,
        **options: Unpack[SaveOptions],
    ) -> PendingSave[str]:
        """As `save`, but return after a snapshot, as `AsyncSaver.save` does."""
        self.path(step)  # Refuses a faulty step now.
        options = _with_metric(options, metric)
        pending = self._saver._save_with(partial(self._save, step), state, options)
        self._schedule.restart_clock()
        return pending

    def should_save(self) -> bool:
        """Whether `save_minutes` have passed, or a signal has come. Call it after each step."""
        return self._schedule.should_save(partial(Team, "choice of a step", None))

    def commit(
        self,
        step: int,
        *,
        save_id: str,
        receipts: Iterable[Receipt] | None = None,
        base: Location | None = None,
        inherit: Iterable[str] | None = None,
        overwrite: bool = False,
        fsync: bool = True,
    ) -> None:
        """Commit the parts that the ranks saved to `path(step)`, and then prune."""
        self.path(step)
        self._saver.wait()
        self._fetch_base(base)
        with self._replacing(step, overwrite) as overwrite:
            commit(
                self.path(step),
                save_id=save_id,
                receipts=receipts,
                base=base,
                inherit=inherit,
                overwrite=overwrite,
                fsync=fsync,
            )
        self._after_commit(step, overwrite)
        self._schedule.restart_clock()

    def resume(
        self,
        state: State,
        *,
        step: int | None = None,
        fallback: bool = False,
        base: Location | None = None,
        **options: Any,
    ) -> int | None:
        """Load the latest step into `state` and return it. If there is none, change nothing.

        The options are those of `Checkpoint.load_into`: rank, strict, partial, rename, cast,
        reduce, atomic and progress. A device that cannot be used is an error either way, so that
        a new run learns of it before its first save.

        Args:
            step: load this one instead. The next save abandons the steps after it.
            fallback: verify the step first, and if it is damaged take the one before it.
            base: where a delta's base is, if it has moved.
        """
        # A misspelt option must fail at the first launch, and not at the first restart.
        inspect.signature(Checkpoint.load_into).bind(None, state, **options)
        with self._resuming(Team("resume", None), step, fallback, {"base": base}) as chosen:
            if chosen is not None:
                opening.open(chosen.path, base=chosen.base).load_into(state, **options)
            else:
                check_devices(arrays_of(state))
        return None if chosen is None else chosen.step

    def _save(self, step: int, state: State, **options: Unpack[SaveOptions]) -> str:
        path = self.path(step)
        self._fetch_base(options.get("base"))
        with self._saving(step, options.get("overwrite", False)) as options["overwrite"]:
            save_id = save(path, state, **options)
        self._after_commit(step, options["overwrite"])
        return save_id


def _with_metric(options: SaveOptions, metric: float | None) -> SaveOptions:
    values = options.get("values") or {}
    if metric is None or not isinstance(values, Mapping):  # The save refuses such values.
        return options
    return {**options, "values": {**values, **metric_values(metric)}}
