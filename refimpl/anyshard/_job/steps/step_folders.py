"""A run's folder, with one checkpoint per step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Self

from anyshard._errors import Code, Error, list_some, log
from anyshard._job.background import AsyncSaver, absolute_location
from anyshard._job.steps import resuming
from anyshard._job.steps.mirror import Mirror
from anyshard._job.steps.places import MIRROR, OWN, Places
from anyshard._job.steps.pruning import Pruner
from anyshard._job.steps.replacing import without_damaged_root
from anyshard._job.steps.retention import Retention, count
from anyshard._job.steps.schedule import SaveSchedule
from anyshard._job.steps.survey import Survey, marked_steps, numbers_in
from anyshard._job.team import Team
from anyshard._storage.locations import Location, open_store, relative_locator
from anyshard._tools.copying import copy


class StepFolders:
    """What every manager shares. No pointer names the latest step: the commits are the truth."""

    def __init__(
        self,
        directory: Location,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        best_mode: str = "min",
        mirror: Location | None = None,
        save_minutes: float | None = None,
        save_on: int | Iterable[int] = (),
        stop_on: int | Iterable[int] = (),
    ) -> None:
        """Args:
        directory: holds a folder `step-N` for each checkpoint. One run writes to it at a time.
        keep_last: how many of the newest steps to keep. By default all, or one with `keep_best`.
        keep_every: also keep each step that is a multiple of this.
        keep_best: also keep this many steps with the best `metric=`.
        best_mode: whether the best metric is the "min" or the "max".
        mirror: a second folder or a bucket, which gets each step in the background.
        save_minutes: `should_save` is true once this long has passed since the last save.
        save_on: signals after which `should_save` is true. `close` removes their handlers.
        stop_on: signals after which `should_stop` is true as well.
        """
        self._store = open_store(directory)
        self.directory: str = self._store.location
        self._retention = Retention.of(keep_last, keep_every, keep_best, best_mode)
        self._places = Places({OWN: self._store})
        self._mirror: Mirror | None = None
        if mirror is not None:
            self._places.stores[MIRROR] = second = open_store(mirror)
            if relative_locator(self._store, second) == ".":
                cause = "the mirror is the run's own folder"
                raise Error(Code.INVALID_ARGUMENT, cause, file=second.location)
            self._mirror = Mirror(self._places, self._retention)
        self._survey = Survey(self._store)
        self._pruner = Pruner(self._survey, self._retention)
        self._saver = self._new_saver()
        self._left_behind: list[str] = []
        self._went_back_to: int | None = None  # until the next commit
        self._half_pruned: int | None = None  # a commit whose pruning spared a step for the mirror
        self._schedule = SaveSchedule(save_minutes, save_on, stop_on)  # Last: it sets handlers.

    def path(self, step: int) -> str:
        """Where the checkpoint of `step` is, or will be, in the run's own folder."""
        return self._store.locate(f"step-{count(step, 'the step', 0)}")

    def locate(self, step: int) -> str:
        """Where a committed step can be read: at `path(step)`, or else in the mirror."""
        return self._places.locate(count(step, "the step", 0)).store.location

    def steps(self) -> list[int]:
        """The committed steps, oldest first."""
        return sorted(each.number for each in self._places.current())

    def latest(self) -> int | None:
        """The highest committed step, or None if there is none."""
        return next((each.number for each in self._places.current()), None)

    def metrics(self) -> dict[int, float]:
        """The metric of each committed step that has one, oldest first."""
        saves = list(self._places.current())
        found: dict[int, float] = {}
        for place, store in self._places.stores.items():
            roots = {each.number: each.root for each in saves if each.place == place and each.root}
            found |= Survey(store).metrics(roots)
        return dict(sorted(found.items()))

    def best(self) -> int | None:
        """The committed step with the best metric, or None if none has one."""
        return next(iter(self._retention.ranked(self.metrics())), None)

    @property
    def should_stop(self) -> bool:
        """Whether `should_save` has been true for a signal in `stop_on`. All ranks agree."""
        return self._schedule.should_stop

    def prune(self) -> list[int]:
        """Remove dead saves and the steps that are not kept, and return those steps.

        Saves and commits through the manager do this themselves. Call it from the first rank.
        """
        self._saver.wait()
        pruners = [self._pruner]
        if self._mirror is not None:
            self._mirror.rest()
            pruners.append(self._mirror.pruner)
        return sorted({step for each in pruners for step in each.on_request(self._went_back_to)})

    def wait(self) -> None:
        """Wait for the save in progress, and raise its error unless that has been raised before.

        The rank that mirrors waits for that too, and raises if a step could not be mirrored.
        """
        self._saver.wait()
        if self._mirror is not None:
            self._mirror.wait()
        if self._half_pruned is not None:
            self._prune_after(self._half_pruned)

    def close(self) -> None:
        """Wait, free the snapshot buffer, and put back the signal handlers from before."""
        with ExitStack() as afterwards:
            afterwards.callback(self._schedule.close)
            afterwards.callback(self._saver.close)
            self.wait()

    def _new_saver(self) -> AsyncSaver:
        return AsyncSaver()

    @contextmanager
    def _resuming(
        self, team: Team, step: int | None, fallback: bool, options: Mapping[str, Any]
    ) -> Iterator[resuming.Resumption | None]:
        """The block loads it. Later steps stay as they are until the run saves."""
        step = None if step is None else count(step, "the step", 0)
        team.operation += "" if step is None else f" from step {step}"
        team.operation += " with fallback=True" if fallback else ""
        self._saver.wait()
        yield (chosen := resuming.choose(team, self._places, step, fallback, options))
        self._schedule.restart_clock()
        if chosen is not None and team.rank == 0:
            self._left_behind = chosen.left_behind
            self._went_back_to = chosen.step if step is not None or chosen.left_behind else None
            if self._went_back_to is not None:
                self._half_pruned = None
            if self._mirror is not None:
                self._mirror.catch_up(chosen.step)

    def _fetch_base(self, base: Location | None) -> None:
        """A step that was lost with the run's own folder comes back, to be a delta's base."""
        if self._mirror is not None and base is not None:
            path = absolute_location(base)
            for step in numbers_in([path.rpartition("/")[2]]):
                is_lost = path == self.path(step) and not self._places.saved(step)
                if is_lost and (mirrored := self._places.saved(step, MIRROR)):
                    copy(mirrored.store.location, path)

    @contextmanager
    def _saving(self, step: int, overwrite: bool) -> Iterator[bool]:
        with self._replacing(step, overwrite) as overwrite:
            self._pruner.before_save(step, overwrite=overwrite)
            yield overwrite

    @contextmanager
    def _replacing(self, step: int, overwrite: bool) -> Iterator[bool]:
        """Gives whether to overwrite, which an abandoned step needs no leave for."""
        if self._left_behind:
            steps = list_some(sorted(marked_steps(self._left_behind)))
            log.warning("the run has gone back, and abandons what it saved as step %s", steps)
            self._places.abandon(self._left_behind)
            self._left_behind = []
        overwrite = overwrite or self._places.is_abandoned(step)
        if overwrite:
            self._check_replaceable(step)
        with without_damaged_root(self._places.step(step), step) if overwrite else nullcontext():
            yield overwrite

    def _after_commit(self, step: int, overwrite: bool) -> None:
        self._went_back_to = None
        self._prune_after(step)
        if self._mirror is not None:
            self._mirror.after_commit(step, overwrite)

    def _prune_after(self, step: int) -> None:
        try:
            numbers = self._survey.numbers()
            if (later := next(self._survey.with_roots(n for n in numbers if n > step), 0)) > step:
                log.warning("step %d is saved, but a resume would take step %s", step, later)
            if self._mirror is None:
                self._pruner.after_commit(step, numbers)
                self._places.settle(self._survey.marks)  # A mirror does this in the background.
            else:
                with self._mirror.holding() as in_use:
                    self._half_pruned = step if in_use else None
                    self._pruner.after_commit(step, numbers, in_use)
        except Error as error:  # The commit stands, and the next one prunes again.
            log.warning("step %d is saved, but pruning failed: %s", step, error)

    def _check_replaceable(self, step: int) -> None:
        if (saved := self._places.saved(step)) and saved.root:
            found = self._survey.look_at(self._survey.numbers())
            for other, commit in found.committed.items():
                if commit.is_delta_on(saved.root) and other not in found.abandoned:
                    cause = f"it is the base of step {other}, which overwriting it would break"
                    raise Error(Code.CONFLICT, cause, file=self.path(step))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.directory!r}>"
