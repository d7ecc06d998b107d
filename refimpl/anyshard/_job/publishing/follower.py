"""Keep arrays of any layout at the newest step that has been published."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from anyshard._documents.manifest import Root
from anyshard._errors import Code, Error, list_some
from anyshard._job.publishing.folder import live_steps, names_in
from anyshard._job.publishing.updating import Updater
from anyshard._job.steps.retention import count
from anyshard._job.steps.survey import mark_of, step_in
from anyshard._job.team import Team
from anyshard._options import MIB, Progress
from anyshard._read.checkpoint import Checkpoint
from anyshard._read.documents import current_root, read_if_present
from anyshard._read.fetch import Fetch
from anyshard._read.loader import Loader
from anyshard._read.save_reader import SaveReader
from anyshard._state.matching import Padding, Wanted
from anyshard._state.names import Rename
from anyshard._state.shards import State
from anyshard._storage.locations import Location, open_store
from anyshard._storage.store import reading_threads
from anyshard._transforms.parsing import TransformChoice
from anyshard._transforms.transform import Transform

# Each thread holds a few windows, and a worker has little memory to spare.
_USUAL_THREADS, _WINDOW_BYTES = 4, 2 * MIB
_TRIES = 3
_AS_IF_PRUNED = (Code.MISSING_OBJECT, Code.BASE_MISMATCH)


@dataclass(frozen=True)
class _UpdatingLoader(Loader):
    updater: Updater = field(default_factory=Updater)

    def fetch(self, progress: Progress | None = None) -> Fetch:
        return Fetch(self.threads, window_bytes=_WINDOW_BYTES)

    def fill(
        self,
        wanted: Sequence[Wanted],
        padding: Sequence[Padding],
        progress: Progress | None,
        own: Container[str] | None = None,
    ) -> None:
        self.updater.update(self.source, wanted, padding, self.fetch(), own)


class BaseFollower:
    """What every framework's follower shares."""

    def __init__(
        self,
        folder: Location,
        *,
        transform: TransformChoice | None = None,
        config: Location | None = None,
        threads: int | None = None,
    ) -> None:
        """Args:
        folder: a Publisher's, which need not exist yet. A Manager's will do too.
        transform, config: how the published tensors become the state's, as for `anyshard.open`.
        threads: by default up to 4. More hide more of a bucket's latency, and each takes memory.
        """
        self._store = open_store(folder)
        self.folder: str = self._store.location
        self._transform = Transform.of(transform, config)
        self._threads = reading_threads(self._store, threads)
        if threads is None:
            self._threads = min(self._threads, _USUAL_THREADS)
        self._updater, self._lock = Updater(), threading.Lock()

    def latest(self) -> int | None:
        """The newest step, or None if there is none. It reads no tensor, so it is good to poll."""
        return found[0] if (found := self._find(None)) else None

    def prefetch(self, step: int | None = None) -> int | None:
        """Read and check all that the next update needs, and return its step. No array changes.

        So it can run on any thread while the weights are in use. It goes by the arrays of the last
        update, and before the first it only finds the step.

        Args:
            step: by default the newest.
        """

        def read(team: Team, loader: Loader) -> None:
            assert isinstance(loader.source, SaveReader)
            self._updater.prefetch(loader.source, loader.fetch())

        return self._with_step(partial(Team, group=None), step, read)

    def _with_step(
        self, new_team: Callable[[str], Team], step: int | None, work: Callable[[Any, Loader], None]
    ) -> int | None:
        """A step may be pruned or replaced while it is read. There is then another to take."""
        failures: list[tuple[object, Error]] = []
        with self._lock:
            while True:
                team, found = new_team("update" + f" to step {step}" * (step is not None)), None
                try:
                    with team.reporting():
                        team.barrier("begin the update")  # Only a meeting compares the steps.
                        found = team.ask_first("find the step", partial(self._find, step))
                        if failures and found in (None, failures[-1][0]):
                            break
                        if found is not None:
                            work(team, self._open(*found))
                    team.leave()
                    return None if found is None else int(found[0])
                except Error as error:
                    earlier = failures[-1][1].touched if failures else ()
                    error.touched = tuple(sorted({*earlier, *error.touched}))
                    failures.append((found, error))
                    if error.code not in _AS_IF_PRUNED or len(failures) == _TRIES:
                        raise
            team.leave()
            raise failures[-1][1]

    def _find(self, step: int | None) -> list[Any] | None:
        """A step's number and its root, so that all ranks read the same save."""
        if step is not None:
            return self._find_given(count(step, "the step", 0))
        tried = None
        # Those that were listed may all be pruned by the time that their roots are read.
        while tried != (numbers := live_steps(names_in(self._store))):
            for number in (tried := numbers):
                if current := current_root(step_in(self._store, number)):
                    return [number, current[1].decode()]
        return None

    def _find_given(self, step: int) -> list[Any]:
        cause = f"there is no step {step}"
        if current := current_root(step_in(self._store, step)):
            if read_if_present(self._store, mark_of(step, current[1])) is None:
                return [step, current[1].decode()]
            cause = f"step {step} was abandoned when the run went back"
        steps = list_some(live_steps(names_in(self._store))) or "none"
        raise Error(Code.NOT_FOUND, f"{cause}; the steps are: {steps}", file=self.folder)

    def _open(self, number: int, root: str) -> Loader:
        reader = SaveReader(step_in(self._store, number), root=Root.parse(root.encode()))
        place, save_id = reader.store.location, reader.root.save_id
        return _UpdatingLoader(reader, place, save_id, self._threads, updater=self._updater)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.folder!r}>"


class Follower(BaseFollower):
    """Keeps one process's arrays at the newest published step, reading only what has changed."""

    def update(
        self,
        state: State,
        *,
        rank: int | None = None,
        step: int | None = None,
        strict: bool = True,
        partial: bool = False,
        rename: Rename | None = None,
        cast: bool = False,
    ) -> int | None:
        """Bring `state` to the newest step in place, and return that. With none, change nothing.

        An array that does not hold what the last update left in it is read whole.

        Args:
            step: go to this one instead, whether it is later or earlier.
            state, rank, strict, partial, rename, cast: as for `Checkpoint.load_into`.
        """

        def load(team: Team, loader: Loader) -> None:
            opened = Checkpoint(replace(loader, source=self._transform.apply(loader.source)))
            opened.load_into(
                state, rank=rank, strict=strict, partial=partial, rename=rename, cast=cast
            )

        return self._with_step(lambda operation: Team(operation, None), step, load)
