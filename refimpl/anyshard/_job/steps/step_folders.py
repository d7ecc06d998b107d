"""A run's folder, with one checkpoint per step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from anyshard._documents import keys
from anyshard._documents.manifest import Root
from anyshard._errors import Code, Error, log
from anyshard._job.background import AsyncSaver
from anyshard._job.steps.pruning import Pruner
from anyshard._job.steps.survey import Survey
from anyshard._job.steps.wrong_folder import check_reachable, doubts
from anyshard._layout.integers import integer
from anyshard._read.documents import current_root, is_save, unreadable_root
from anyshard._storage.locations import Location, open_store
from anyshard._storage.store import Store


class StepFolders:
    """What every manager shares. No pointer names the latest step: the commits are the truth."""

    def __init__(
        self, directory: Location, *, keep_last: int | None = None, keep_every: int | None = None
    ) -> None:
        self._store = open_store(directory)
        self.directory: str = self._store.location
        keep_last = None if keep_last is None else _count(keep_last, "keep_last", 1)
        keep_every = None if keep_every is None else _count(keep_every, "keep_every", 1)
        if keep_every is not None and keep_last is None:
            raise Error(Code.INVALID_ARGUMENT, "keep_every needs keep_last, or all steps are kept")
        self._survey = Survey(self._store)
        self._pruner = Pruner(self._survey, keep_last, keep_every)
        self._saver = self._new_saver()

    def path(self, step: int) -> str:
        """Where the checkpoint of `step` is, or will be."""
        return self._store.locate(f"step-{_count(step, 'the step', 0)}")

    def steps(self) -> list[int]:
        """The committed steps, oldest first."""
        return sorted(self._survey.with_roots(self._survey.numbers()))

    def latest(self) -> int | None:
        """The highest committed step, or None if there is none."""
        return next(self._survey.with_roots(self._survey.numbers()), None)

    def prune(self) -> list[int]:
        """Remove dead saves and the steps that are not kept, and return those steps.

        Saves and commits through the manager do this themselves. Call it from one process.
        """
        self.wait()
        return self._pruner.on_request()

    def wait(self) -> None:
        """Wait for the save in progress, and raise its error unless that has been raised before."""
        self._saver.wait()

    def close(self) -> None:
        """Wait, and free the snapshot buffer."""
        self._saver.close()

    def _new_saver(self) -> AsyncSaver:
        return AsyncSaver()

    def _step_to_resume(self) -> int | None:
        """What is passed over may be another tool's checkpoint, or one that was half copied."""
        check_reachable(self._store)
        latest = self.latest()
        outcome = "starting afresh" if latest is None else f"resuming from step {latest}"
        for doubt in doubts(self._store, latest):
            log.warning("%s %s; %s", self.directory, doubt, outcome)
        return latest

    @contextmanager
    def _saving(self, step: int, overwrite: bool) -> Iterator[None]:
        with self._replacing(step, overwrite):
            self._pruner.before_save(step, overwrite=overwrite)
            yield

    @contextmanager
    def _replacing(self, step: int, overwrite: bool) -> Iterator[None]:
        """No commit replaces a root that it cannot read (COM-8), so that one is taken away.

        It comes back after a failure, or a resume would pass over the step.
        """
        store = open_store(self.path(step))
        if (damaged := _damaged_root(store) if overwrite else None) is not None:
            log.warning("step %d has a damaged root, and is being replaced", step)
            store.delete([keys.ROOT])
            store.flush()
        elif overwrite and (current := current_root(store)):
            self._check_replaceable(step, current[0])
        try:
            yield
        except BaseException:
            if damaged is not None:
                with suppress(Error):
                    store.create(keys.ROOT, damaged)
            raise

    def _prune_after(self, step: int) -> None:
        try:
            numbers = self._survey.numbers()
            if (later := next(self._survey.with_roots(n for n in numbers if n > step), 0)) > step:
                log.warning("step %d is saved, but a resume would take step %s", step, later)
            self._pruner.after_commit(step, numbers)
        except Error as error:  # The commit stands, and the next one prunes again.
            log.warning("step %d is saved, but pruning failed: %s", step, error)

    def _check_replaceable(self, step: int, root: Root) -> None:
        for other, commit in self._survey.look_at(self._survey.numbers()).committed.items():
            if commit.is_delta_on(root):
                cause = f"it is the base of step {other}, which overwriting it would break"
                raise Error(Code.CONFLICT, cause, file=self.path(step))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.directory!r}>"


def _damaged_root(store: Store) -> bytes | None:
    """Only beside a save of ours, and never another tool's Zarr document."""
    data = unreadable_root(store)
    is_ours = data is not None and any(is_save(store, name) for name in store.children() or [])
    return data if is_ours else None


def _count(value: int, what: str, least: int) -> int:
    return integer(value, what, least=least, code=Code.INVALID_ARGUMENT)
