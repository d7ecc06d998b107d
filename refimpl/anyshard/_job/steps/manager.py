"""The checkpoint manager for plain arrays."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any, Unpack

from anyshard._devices.intake import check_devices
from anyshard._formats import opening
from anyshard._job.background import PartOptions, PendingSave, SaveOptions
from anyshard._job.steps.step_folders import StepFolders
from anyshard._options import WriteOptions, listing_options
from anyshard._read.checkpoint import Checkpoint
from anyshard._state.resolve import arrays_of
from anyshard._state.shards import State
from anyshard._storage.locations import Location
from anyshard._write.commit import commit
from anyshard._write.part_writer import Receipt
from anyshard._write.save import save


class Manager(StepFolders):
    """Saves each step in its own folder, finds the latest, and prunes after each commit.

    Args:
        directory: holds a folder `step-N` for each checkpoint. One run writes to it at a time.
        keep_last: how many of the newest steps to keep. None keeps all.
        keep_every: also keep each step that is a multiple of this.
    """

    @listing_options(SaveOptions, PartOptions, WriteOptions)
    def save(self, step: int, state: State, **options: Unpack[SaveOptions]) -> str:
        """Save from one process as `anyshard.save` does, and then prune."""
        self.wait()
        return self._save(step, state, **options)

    @listing_options(SaveOptions, PartOptions, WriteOptions)
    def save_async(
        self, step: int, state: State, **options: Unpack[SaveOptions]
    ) -> PendingSave[str]:
        """As `save`, but return after a snapshot, as `AsyncSaver.save` does."""
        self.path(step)  # Refuses a faulty step now.
        return self._saver._save_with(partial(self._save, step), state, options)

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
        self.wait()
        with self._replacing(step, overwrite):
            commit(
                self.path(step),
                save_id=save_id,
                receipts=receipts,
                base=base,
                inherit=inherit,
                overwrite=overwrite,
                fsync=fsync,
            )
        self._prune_after(step)

    def resume(self, state: State, **options: Any) -> int | None:
        """Load the latest step into `state` and return it. If there is none, change nothing.

        The options are those of `Checkpoint.load_into`: rank, strict, partial, rename, cast,
        reduce, atomic and progress. A device that cannot be used is an error either way, so that
        a new run learns of it before its first save.
        """
        # A misspelt option must fail at the first launch, and not at the first restart.
        inspect.signature(Checkpoint.load_into).bind(None, state, **options)
        self.wait()
        step = self._step_to_resume()
        if step is not None:
            opening.open(self.path(step)).load_into(state, **options)
        else:
            check_devices(arrays_of(state))
        return step

    def _save(self, step: int, state: State, **options: Unpack[SaveOptions]) -> str:
        with self._saving(step, options.get("overwrite", False)):
            save_id = save(self.path(step), state, **options)
        self._prune_after(step)
        return save_id
