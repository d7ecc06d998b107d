"""The folder that steps are published in, as the first rank of a publisher looks after it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from anyshard._documents import keys
from anyshard._errors import Code, Error, list_some, log
from anyshard._job.steps.places import OWN, Places, SavedStep
from anyshard._job.steps.pruning import Pruner
from anyshard._job.steps.retention import Retention
from anyshard._job.steps.survey import MARK, Survey, marked_steps, numbers_in
from anyshard._read.save_reader import SaveReader
from anyshard._storage.overlap import Lookup, ask_together
from anyshard._storage.store import Store

_CLAIM = "published-by-anyshard"
_EXPLANATION = b"A Publisher writes to this folder. It replaces and prunes the steps here.\n"


def live_steps(names: Sequence[str]) -> list[int]:
    """Newest first, less the abandoned. A mark goes once its step has been published anew."""
    abandoned = marked_steps(names)
    return [number for number in numbers_in(names) if number not in abandoned]


def names_in(folder: Store) -> list[str]:
    """Given one step for the folder, a follower would wait for ever."""
    if keys.ROOT in (names := folder.names()):
        cause = "it is a checkpoint itself, and not a folder of steps"
        raise Error(Code.INVALID_ARGUMENT, cause, file=folder.location)
    return names


class PublishedFolder:
    def __init__(self, store: Store, keep_last: int | None) -> None:
        self._store, self._places = store, Places({OWN: store})
        self._keep = Retention.of(keep_last, None, None, "min")
        self._survey = Survey(store)
        self._pruner = Pruner(self._survey, self._keep)
        self._names: list[str] = []
        self._later: list[SavedStep] = []  # an earlier run's, from the present step on

    def open_base(self, step: int, chain: Sequence[int], save_id: str) -> SaveReader | None:
        """The end of the chain that `step` would continue, if no step of that has gone."""
        listing = Lookup(names_in, self._store)
        end = Lookup(lambda: SaveReader(self._places.step(chain[-1])))
        ask_together(self._store, [listing, end] if chain else [])
        self._names = listing.answer()
        if not chain and (marks := list(filter(MARK.fullmatch, self._names))):
            self._places.settle(marks)  # A kill may have left one whose step is new.
            self._names = self._store.names()
        live = live_steps(self._names)
        self._later = self._saved([number for number in live if number >= step])
        if chain and {*chain} <= {*live} and not self._later:
            with suppress(Error):
                base = end.answer()
                return base if base.root.save_id == save_id else None
        return None

    def has(self, step: int) -> bool:
        return f"step-{step}" in self._names

    def make_way(self, step: int) -> None:
        if _CLAIM not in self._names:
            if others := [each.number for each in self._saved(numbers_in(self._names))]:
                cause = f"it has checkpoints that were not published (step {list_some(others)}),"
                cause += " and a publisher replaces and prunes steps; give it a folder of its own"
                raise Error(Code.EXISTS, cause, file=self._store.location)
            self._store.create(_CLAIM, _EXPLANATION)
            self._store.flush()
        if self.has(step):
            self._pruner.before_save(step, overwrite=True)

    def after_commit(self, step: int) -> None:
        """An earlier run's steps are abandoned only now, so that followers always have a step."""
        self._survey.forget(step)
        if marks := [name for name in self._names if marked_steps([name]) == {step}]:
            self._store.delete(marks)
            self._store.flush()
        if later := [each for each in self._later if each.number > step]:
            steps = list_some(sorted(each.number for each in later))
            log.warning("the run has gone back to step %d, and abandons step %s", step, steps)
            self._places.abandon(each.mark for each in later)

    def prune(self, step: int, depth: int) -> None:
        """Once the kept steps all lie in the present chain, no more can go until the next."""
        if depth < (self._keep.last or 1):
            try:
                self._pruner.after_commit(step, self._survey.numbers())
            except Error as error:
                log.warning("step %d is published, but pruning failed: %s", step, error)

    def _saved(self, numbers: list[int]) -> list[SavedStep]:
        return list(filter(None, map(self._places.saved, numbers)))
