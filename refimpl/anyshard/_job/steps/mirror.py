"""Copies a run's committed steps to a second place, on a thread of the first rank.

There is no queue. Each round compares the two places, so a failure, a kill and a mirror that is
too slow all end alike: the next round copies what is still worth copying.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from anyshard._errors import Code, Error, log
from anyshard._job.steps.places import MIRROR, OWN, Places, SavedStep
from anyshard._job.steps.pruning import Pruner
from anyshard._job.steps.replacing import without_damaged_root
from anyshard._job.steps.retention import Retention
from anyshard._job.steps.survey import DAMAGE, Survey, step_of
from anyshard._read.save_reader import SaveReader
from anyshard._threads import map_threads
from anyshard._tools.copying import copy


class Mirror:
    def __init__(self, places: Places, retention: Retention) -> None:
        self._places = places
        self._survey = Survey(places.stores[MIRROR])
        self.pruner = Pruner(self._survey, retention)
        self._lock, self._idle, self._process = threading.Lock(), threading.Event(), os.getpid()
        self._idle.set()
        self._is_wanted = False
        self._current = -1  # The steps above it are not this run's, or not yet.
        self._copying: int | None = None
        self._committed: dict[int, bool] = {}  # by this process, and whether with overwrite=True
        self._settled: set[str] = set()  # So what the mirror's pruning removes is not sent again.
        self._failed: dict[str, tuple[int, Error]] = {}
        self._outage: Exception | None = None

    def after_commit(self, step: int, overwrite: bool) -> None:
        if (copying := self._copying) is not None:
            log.warning("the mirror is behind: step %d is saved, and it is at %d", step, copying)
        self._committed[step] = overwrite
        self.catch_up(step)

    def catch_up(self, step: int, *, retries_damage: bool = False) -> None:
        with self._lock:
            self._current, self._is_wanted = step, True
            self._failed = {
                mark: failure
                for mark, failure in self._failed.items()
                if failure[1].code in DAMAGE and not retries_damage
            }
            if not self._idle.is_set():
                return
            self._idle.clear()
        try:
            threading.Thread(target=self._run, name="anyshard-mirror", daemon=False).start()
        except RuntimeError:  # The interpreter is exiting, and waits only for this thread.
            self._run()

    @contextmanager
    def holding(self) -> Iterator[set[int]]:
        """The steps that pruning must spare. Otherwise a slow mirror would never finish one."""
        with self._lock:
            yield set() if self._copying is None else {self._copying}

    def rest(self) -> None:
        if self._process == os.getpid():  # After a fork, the parent's thread would never end here.
            self._idle.wait()

    def wait(self) -> None:
        """What has failed is tried once more, and then raised."""
        self.rest()
        if self._process == os.getpid() and self._failure():
            self.catch_up(self._current, retries_damage=True)
            self.rest()
            if failure := self._failure():
                raise failure

    def _failure(self) -> Exception | None:
        """A damaged step that an earlier run left is only logged, or no run could end well."""
        for number, error in sorted(self._failed.values(), key=lambda each: -each[0]):
            if number in self._committed or error.code not in DAMAGE:
                cause = f"step {number} is saved, but not mirrored: {error.cause}"
                return Error(error.code, cause, tensor=error.tensor, file=error.file)
        return self._outage

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._is_wanted:
                    self._idle.set()
                    return
                self._is_wanted = False
            try:
                self._outage = None
                if self._round(self._current):
                    self._is_wanted = True
            except Exception as error:
                if isinstance(error, Error):
                    error.cause = f"the mirror is not up to date: {error.cause}"
                log.error("%s", error)
                self._outage = error

    def _round(self, current: int) -> bool:
        """Copy the newest step that is lacking, and say whether another round is worth making.

        The oldest goes too, or a mirror that is always behind would get no best or periodic step.
        """
        listing = self._places.listing()
        self._places.settle(listing.abandoned)
        saves = [self._places.saved(n) for n in listing.numbers[OWN] if n <= current]
        own = {each.mark: each for each in saves if each and each.mark not in listing.abandoned}
        with self._lock:
            self._failed = {mark: each for mark, each in self._failed.items() if mark in own}
            new = [each for each in own.values() if each.mark not in self._failed]
        self._settled.intersection_update(own)
        new = [each for each in new if each.mark not in self._settled]
        lookups = self._survey.store.lookups
        map_threads(lambda each: self._compare(each, listing.abandoned), new, lookups)
        lacking = [each for each in new if each.mark not in self._settled]
        older = lacking[1:]
        turns = [self._try(each, listing.abandoned, current) for each in lacking[:1] + older[-1:]]
        return any(turns)

    def _compare(self, own: SavedStep, abandoned: set[str]) -> None:
        """A disk that has been away may hold an older save of a step than the mirror does."""
        theirs = self._places.saved(own.number, MIRROR)
        if theirs and theirs.root and theirs.mark not in abandoned:
            is_stale = own.began < theirs.began and own.number not in self._committed
            if is_stale or own.root is None or theirs.mark == own.mark:
                self._settled.add(own.mark)

    def _try(self, own: SavedStep, abandoned: set[str], current: int) -> bool:
        """Whether the mirror may take more."""
        with self._lock:
            self._copying = own.number
        try:
            if (number := step_of(own.base())) is not None and (base := self._places.saved(number)):
                self._send(base, abandoned)
            self._send(own, abandoned)
        except Error as error:
            now = self._places.saved(own.number)
            if now is None or now.mark != own.mark:  # It was pruned or overwritten meanwhile.
                return True
            log.error("step %d is saved, but not mirrored: %s", own.number, error)
            with self._lock:
                self._failed[own.mark] = own.number, error
            return error.code != Code.STORAGE
        finally:
            self._copying = None
        self._prune(current, own.number)
        return True

    def _send(self, own: SavedStep, abandoned: set[str]) -> None:
        """The mirror's save of a step is replaced only where the run replaced its own."""
        theirs = self._places.saved(own.number, MIRROR)
        store = self._places.step(own.number, MIRROR)
        if theirs is None or theirs.mark != own.mark:
            overwrite = theirs is not None and (
                theirs.mark in abandoned
                or self._committed.get(own.number, False)
                or SaveReader(own.store).manifest.replaces is not None
            )
            self._survey.forget(own.number)
            with without_damaged_root(store, own.number) if overwrite else nullcontext():
                copy(own.store.location, store.location, overwrite=overwrite)
        self._settled.add(own.mark)

    def _prune(self, current: int, copied: int) -> None:
        """By what the mirror itself holds, so it never loses a step for one that it lacks."""
        try:
            numbers = self._survey.numbers()
            for newest in self._survey.with_roots(n for n in numbers if n <= current):
                if newest == copied or self._is_whole(newest):  # Pruning takes it on trust.
                    self.pruner.after_commit(newest, numbers)
                    break
        except Error as error:
            log.warning("pruning the mirror failed: %s", error)

    def _is_whole(self, number: int) -> bool:
        saved = self._places.saved(number, MIRROR)
        return bool(saved and saved.root and self._survey.is_whole(number, saved.root))
