"""A run's folder: one checkpoint per step, and which of them are kept."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Self

from anyshard._documents import keys
from anyshard._documents.manifest import BASE
from anyshard._errors import Code, Error, list_some
from anyshard._job.background import AsyncSaver, log
from anyshard._layout.integers import integer
from anyshard._read.documents import current_root, is_save, read_if_present
from anyshard._read.save_reader import SaveReader
from anyshard._storage.locations import Location, open_store
from anyshard._storage.store import Store
from anyshard._write.garbage import DEFAULT_MIN_AGE, gc, remove_save

_FOLDER = re.compile(r"step-(0|[1-9][0-9]*)")
_DAMAGE = (Code.NOT_A_CHECKPOINT, Code.INVALID_DOCUMENT, Code.CORRUPT, Code.MISSING_OBJECT)


class StepFolders:
    """What every manager shares. No pointer names the latest step: the commits are the truth."""

    def __init__(
        self, directory: Location, *, keep_last: int | None = None, keep_every: int | None = None
    ) -> None:
        self._store = open_store(directory)
        self.directory: str = self._store.location
        self._keep_last = None if keep_last is None else _count(keep_last, "keep_last", 1)
        self._keep_every = None if keep_every is None else _count(keep_every, "keep_every", 1)
        if keep_every is not None and keep_last is None:
            raise Error(Code.INVALID_ARGUMENT, "keep_every needs keep_last, or all steps are kept")
        self._bases: dict[str, str | None] = {}  # from a manifest's digest to that of its base
        self._saver = self._new_saver()

    def path(self, step: int) -> str:
        """Where the checkpoint of `step` is, or will be."""
        return self._store.locate(f"step-{_count(step, 'the step', 0)}")

    def steps(self) -> list[int]:
        """The committed steps, oldest first."""
        return sorted(self._committed())

    def latest(self) -> int | None:
        """The highest committed step, or None if there is none."""
        return next(self._committed(), None)

    def prune(self) -> list[int]:
        """Remove dead saves and the steps that are not kept, and return those steps.

        Saves and commits through the manager do this themselves. Call it from one process.
        """
        self.wait()
        if (latest := self.latest()) is not None:  # Whoever committed it may not have synced yet.
            open_store(self.path(latest)).flush([keys.ROOT])
        return self._prune(latest, finished=False)

    def wait(self) -> None:
        """Wait for the save in progress, and raise its error unless that has been raised before."""
        self._saver.wait()

    def close(self) -> None:
        """Wait, and free the snapshot buffer."""
        self._saver.close()

    def _new_saver(self) -> AsyncSaver:
        return AsyncSaver()

    def _folders(self) -> list[int]:
        matches = map(_FOLDER.fullmatch, self._store.children() or [])
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _committed(self) -> Iterator[int]:
        """Newest first. A damaged root counts, so that a resume fails instead of going back."""
        for step in self._folders():
            if read_if_present(open_store(self.path(step)), keys.ROOT) is not None:
                yield step

    def _step_to_resume(self) -> int | None:
        """What is passed over may be another tool's checkpoint, or one that was half copied."""
        latest = self.latest()
        if later := [f"step-{n}" for n in self._folders() if latest is None or n > latest]:
            outcome = "starting afresh" if latest is None else f"resuming from step {latest}"
            log.warning(
                "%s has no anyshard commit in %s; %s", self.directory, list_some(later), outcome
            )
        return latest

    def _prune_after(self, step: int) -> None:
        try:
            if (latest := self.latest()) != step:
                log.warning("step %d is saved, but a resume would take step %s", step, latest)
            self._prune(step, finished=True)
        except Error as error:  # The commit stands, and the next one prunes again.
            log.warning("step %d is saved, but pruning failed: %s", step, error)

    def _prune(self, current: int | None, *, finished: bool) -> list[int]:
        """Steps past `current` are another timeline's, or still being written: none is removed."""
        committed = self._survey()
        earlier = [step for step in committed if current is not None and step <= current]
        expired = [
            step
            for step in (earlier[self._keep_last :] if self._keep_last else [])
            if not (self._keep_every and step % self._keep_every == 0) and self._owns(step)
        ]
        needed = {self._bases[committed[step]] for step in committed.keys() - expired}
        expired = [step for step in expired if committed[step] not in needed]
        # Deltas go before their bases, so that a crash here leaves none without its base.
        expired.sort(key=lambda step: self._bases[committed[step]] is None)
        for step in expired:
            _remove(open_store(self.path(step)))

        for step in filter(self._owns, self._folders()):
            store = open_store(self.path(step))
            is_past = current is not None and step < current + finished
            if step not in committed and read_if_present(store, keys.ROOT) is not None:
                continue  # Damaged, or committed since the survey.
            if step not in committed and is_past:
                _remove(store)
            elif len(store.children() or []) > 2 * (step in committed):  # Beside root and save.
                gc(store.location, min_age=0 if is_past else DEFAULT_MIN_AGE)
        return sorted(expired)

    def _owns(self, step: int) -> bool:
        """A file with a step's name is someone else's, and so is what a symlink points to."""
        return not (os.path.islink(self.path(step)) or os.path.isfile(self.path(step)))

    def _survey(self) -> dict[int, str]:
        """The digests of the committed steps' manifests, newest first. Fills in their bases."""
        committed = {}
        for step in self._folders():
            store = open_store(self.path(step))
            try:
                if (current := current_root(store)) is None:
                    continue
                root = current[0]
                if root.manifest_sha256 not in self._bases:
                    base = SaveReader(store).manifest.base if BASE in root.features else None
                    self._bases[root.manifest_sha256] = base.manifest_sha256 if base else None
                committed[step] = root.manifest_sha256
            except Error as error:
                if error.code not in _DAMAGE:
                    raise
                log.warning("step %d is damaged, and is left as it is: %s", step, error)
        return committed

    def _check_replaceable(self, step: int) -> None:
        committed = self._survey()
        for other, digest in committed.items():
            if step in committed and self._bases[digest] == committed[step]:
                cause = f"it is the base of step {other}, which overwriting it would break"
                raise Error(Code.CONFLICT, cause, file=self.path(step))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.directory!r}>"


def _remove(store: Store) -> None:
    """The root goes first, so a step is never seen as committed with its data half gone."""
    store.delete([keys.ROOT])
    store.flush()
    names = store.children() or []
    saves = [name for name in names if keys.NEW_SAVE_ID.fullmatch(name) or is_save(store, name)]
    if saves:
        gc(store.location, min_age=0)  # Its tombstones stop a writer that is only slow.
    for save_id in saves:
        remove_save(store, save_id)
    store.remove_if_empty()


def _count(value: int, what: str, least: int) -> int:
    return integer(value, what, least=least, code=Code.INVALID_ARGUMENT)
