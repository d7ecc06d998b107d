"""Which of a run's steps and dead saves go, and their removal."""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import suppress
from itertools import islice

from anyshard._documents import keys
from anyshard._documents.manifest import Root
from anyshard._errors import Error, log
from anyshard._job.steps.retention import Retention
from anyshard._job.steps.survey import Commit, StepsFound, Survey, step_of
from anyshard._read.documents import current_root, has_root
from anyshard._storage.store import Store
from anyshard._write.dependents import may_be_delta_on
from anyshard._write.garbage import DEFAULT_MIN_AGE, gc
from anyshard._write.removal import a_delta_on, remove_checkpoint

_MOST_CHECKED = 8  # Once so many of the newest steps are whole, older ones count on trust.


class Pruner:
    def __init__(self, survey: Survey, keep: Retention) -> None:
        self._survey = survey
        self._keep = keep
        self._last_saved: int | None = None
        self._unfinished: set[int] = set()
        self._needed_by: dict[str, str] = {}  # from a base's digest to a delta in another folder

    def before_save(self, step: int, *, overwrite: bool) -> None:
        """A save that was cut off may have filled the disk that this one needs."""
        survey, store = self._survey, self._survey.step(step)
        with suppress(Error):  # The save itself says what is in its way.
            if survey.owns(step) and store.names() and (overwrite or not current_root(store)):
                gc(store.location, min_age=0)
        with suppress(Error):
            for number in [] if survey.remembers else survey.numbers():
                if list(survey.with_roots([number])):
                    break
                if survey.owns(number):
                    gc(survey.step(number).location, min_age=DEFAULT_MIN_AGE)

    def after_commit(self, step: int, numbers: list[int], in_use: Container[int] = ()) -> None:
        """In a bucket, it looks only at the steps that this commit can have changed things for."""
        survey, self._last_saved = self._survey, step
        survey.forget(step)
        earlier = [number for number in numbers if number <= step]
        recent, last = set(numbers), self._keep.last
        if survey.remembers:
            before = next(survey.with_roots(earlier[1:]), 0)
            recent = {n for n in numbers if before <= n <= step or n in self._unfinished}
            recent |= set(survey.look_at(n for n in numbers if n > step).rootless)
        may_expire = last and not all(map(self._keep.is_periodic, earlier[last:]))
        found = survey.look_at(n for n in numbers if may_expire or n in recent)
        self._prune(step, found, recent, in_use, is_fresh=True)

    def on_request(self, resumed: int | None) -> list[int]:
        """Counts back from the step committed last, which after a rollback is not the highest.

        `resumed` is a step that the run has gone back to. Those above it may be damaged.
        """
        survey, numbers = self._survey, self._survey.numbers()
        for number in numbers:
            survey.forget(number)
        found = survey.look_at(numbers)
        counted = found.counted(max(numbers, default=-1) if resumed is None else resumed)
        times = {n: survey.commit_order(n, found.committed[n].root) for n in counted}
        if not all(began for began, _ in times.values()):
            times = {number: ("", written) for number, (_, written) in times.items()}
        current = max(times, key=lambda n: (times[n], n == self._last_saved, n), default=-1)
        if times:  # Whoever committed it may not have synced yet.
            survey.step(current).flush([keys.ROOT])
        if current < max(times, default=-1):
            log.warning("step %d was saved last, so the steps above it are all kept", current)
        return self._prune(current, found, set(numbers), (), is_fresh=False)

    def _prune(
        self,
        current: int,
        found: StepsFound,
        to_sweep: set[int],
        in_use: Container[int],
        *,
        is_fresh: bool,
    ) -> list[int]:
        """Steps past `current` are another timeline's, or still being written: none is removed."""
        survey, oldest_kept = self._survey, self._oldest_kept(current, found, is_fresh)
        spared = survey.linked() | (self._best(current, found) if oldest_kept else set())

        def has_expired(number: int) -> bool:
            is_spared = self._keep.is_periodic(number) or number in spared or number in in_use
            return number < oldest_kept and not is_spared and survey.owns(number)

        # One that lacks files may be on its way in.
        expired = {
            number: commit
            for number, commit in found.committed.items()
            if has_expired(number) and survey.is_whole(number, commit.root)
        }
        removed = list(self._remove_unneeded(expired, found))
        self._unfinished = set(found.rootless)
        bases = {step_of(each.base) for n, each in found.committed.items() if n not in removed}
        for number in found.rootless:
            store = survey.step(number)
            if not survey.owns(number) or has_root(store):
                continue
            if has_expired(number) and number not in bases and not self._has_deltas(store):
                remove_checkpoint(store)
                survey.forget(number, is_gone=True)
            elif store.children():  # It may be on its way in, so it goes only once it is idle.
                gc(store.location, min_age=DEFAULT_MIN_AGE)
                store.remove_if_empty()
            elif number < current:
                survey.forget(number, is_gone=True)
        for number in sorted(to_sweep & found.committed.keys() - {*removed}):
            store = survey.step(number)
            if survey.owns(number) and len(store.names()) > 2:  # Beside the root and its save.
                gc(store.location, min_age=0 if is_fresh and number == current else DEFAULT_MIN_AGE)
        return sorted(removed)

    def _oldest_kept(self, current: int, found: StepsFound, is_fresh: bool) -> int:
        """The last of the `keep_last` steps, or 0 if no step can have expired."""
        earlier, last = found.counted(current), self._keep.last
        if not last or len(earlier) < last:
            return 0
        uncounted = [number for number in (*found.rootless, *found.abandoned) if number < current]
        if all(map(self._keep.is_periodic, [*earlier[last:], *uncounted])):
            return 0
        kept = 0
        for number in earlier:
            is_trusted = kept >= _MOST_CHECKED or (is_fresh and number == current)
            kept += is_trusted or self._survey.is_whole(number, found.committed[number].root)
            if kept == last:
                return number
        return 0

    def _best(self, current: int, found: StepsFound) -> set[int]:
        if not self._keep.best:
            return set()
        roots = {number: found.committed[number].root for number in found.counted(current)}
        if not (metrics := self._survey.metrics(roots)):
            log.warning("keep_best is set, but no step was saved with metric=")
        whole = (n for n in self._keep.ranked(metrics) if self._survey.is_whole(n, roots[n]))
        return set(islice(whole, self._keep.best))

    def _remove_unneeded(self, expired: dict[int, Commit], found: StepsFound) -> Iterator[int]:
        kept = [commit for number, commit in found.committed.items() if number not in expired]
        # Or each step of a chain would have all the others' manifests read again.
        links = {self._survey.step(n).location for n, c in found.committed.items() if c.is_link}
        # Deltas go before their bases, so that a crash here leaves none without its base.
        for number in sorted(expired, key=lambda number: -expired[number].depth):
            root, store = expired[number].root, self._survey.step(number)
            if any(each.is_delta_on(root) for each in kept) or self._has_deltas(store, root, links):
                kept.append(expired[number])
                continue
            remove_checkpoint(store)
            self._survey.forget(number, is_gone=True)
            yield number

    def _has_deltas(
        self, store: Store, root: Root | None = None, links: Container[str] = ()
    ) -> bool:
        """One is enough, so the one that was found last time is tried first."""
        digest = root.manifest_sha256 if root else ""
        if (known := self._needed_by.pop(digest, None)) and may_be_delta_on(digest, known):
            self._needed_by[digest] = known
            return True
        if place := a_delta_on(store, links):
            self._needed_by[digest] = place
        return bool(place)
