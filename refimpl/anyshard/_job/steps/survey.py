"""What a run's folder holds, found with as few requests as a bucket allows."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from anyshard._documents import keys
from anyshard._documents.envelope import sha256
from anyshard._documents.manifest import PATCH, Base, Root, depth_on
from anyshard._documents.tags import METRIC
from anyshard._errors import Code, Error, log
from anyshard._read.documents import current_root, read_if_present
from anyshard._read.save_reader import SaveReader
from anyshard._storage.locations import is_url, open_store
from anyshard._storage.store import Store
from anyshard._threads import map_threads
from anyshard._write.commit_checks import objects_of
from anyshard._write.dependents import base_of

STEP_FOLDER = re.compile(r"step-(0|[1-9][0-9]*)")
MARK = re.compile(r"abandoned-step-([0-9]+)-[0-9a-f]{16}")
DAMAGE = (Code.NOT_A_CHECKPOINT, Code.INVALID_DOCUMENT, Code.CORRUPT, Code.MISSING_OBJECT)


class Commit(NamedTuple):
    root: Root
    base: Base | None
    mark: str

    @property
    def depth(self) -> int:
        return depth_on(self.base)

    @property
    def is_link(self) -> bool:
        """Whether it is part of a chain of patches, other than its start."""
        return PATCH in self.root.features

    def is_delta_on(self, root: Root) -> bool:
        return self.base is not None and self.base.manifest_sha256 == root.manifest_sha256


class StepsFound(NamedTuple):
    """Newest first. A step whose root cannot be read is in neither."""

    committed: dict[int, Commit]
    rootless: list[int]
    abandoned: set[int]  # some of the committed

    def counted(self, current: int) -> list[int]:
        """The steps on the run's way to `current`."""
        return [n for n in self.committed if n <= current and n not in self.abandoned]


class Survey:
    """In a bucket it remembers what it found of a committed step. In a folder it looks again."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.remembers = is_url(store.location)
        self._commits: dict[int, Commit] = {}
        self._gone: set[int] = set()  # Some servers go on listing an emptied folder.
        self._whole: dict[Root, dict[str, int] | None] = {}
        self._metrics: dict[Root, float | None] = {}
        self._reported: set[int] = set()
        self.marks: set[str] = set()  # of abandoned saves, as `numbers` last saw them

    def step(self, number: int) -> Store:
        return step_in(self.store, number)

    def numbers(self) -> list[int]:
        """Of all the folders, newest first."""
        names = self.store.names()
        self.marks = set(filter(MARK.fullmatch, names))
        return numbers_in(names)

    def with_roots(self, numbers: Iterable[int]) -> Iterator[int]:
        """Less the abandoned. A damaged root counts, as it does for a resume."""
        for number in numbers:
            data = read_if_present(self.step(number), keys.ROOT)
            if data is not None and mark_of(number, data) not in self.marks:
                yield number

    def look_at(self, numbers: Iterable[int]) -> StepsFound:
        wanted = [number for number in numbers if number not in self._gone]
        found = StepsFound({}, [], set())
        for number, each in zip(
            wanted, map_threads(self._look, wanted, self.store.lookups), strict=True
        ):
            if each is None:
                found.rootless.append(number)
            elif isinstance(each, Commit):
                found.committed[number] = each
                if each.mark in self.marks:
                    found.abandoned.add(number)
        return found

    def metrics(self, roots: Mapping[int, Root]) -> dict[int, float]:
        """Of the steps that have one. Each manifest is read once."""

        def read(number: int) -> None:
            try:
                values = SaveReader(self.step(number), root=roots[number]).catalog.values
            except Error as error:
                self._report(number, error)
            else:
                metric = values.get(METRIC)
                self._metrics[roots[number]] = metric if isinstance(metric, int | float) else None

        new = [number for number, root in roots.items() if root not in self._metrics]
        map_threads(read, new, self.store.lookups)
        found = {number: self._metrics.get(root) for number, root in roots.items()}
        return {number: metric for number, metric in found.items() if metric is not None}

    def is_whole(self, number: int, root: Root) -> bool:
        """Whether every file of the step is there at its size. None of the data is read."""
        store = self.step(number)
        if root in self._whole:
            sizes = self._whole[root]
            if sizes is None or sizes.items() <= _sizes(store, root).items():
                return True
        try:
            sizes = objects_of(SaveReader(store, root=root))
        except Error as error:
            self._report(number, error)
            return False
        self._whole[root] = None if self.remembers else sizes
        return True

    def commit_order(self, number: int, root: Root) -> tuple[str, float]:
        """The time in a save's id survives a copy. That of its root is finer."""
        times = [entry.modified for entry in self.step(number).entries(keys.ROOT)]
        return keys.time_of(root.save_id), max(times, default=0)

    def owns(self, number: int) -> bool:
        """A file with a step's name is someone else's, and so is what a symlink points to."""
        path = self.step(number).location
        return not (os.path.islink(path) or os.path.isfile(path))

    def linked(self) -> set[int]:
        """The steps that a link such as `best` leads to or into."""
        if self.remembers:
            return set()
        paths = filter(os.path.islink, map(self.store.locate, self.store.names()))
        top = os.path.realpath(self.store.location)
        names = (os.path.relpath(os.path.realpath(path), top).split("/")[0] for path in paths)
        return {int(match[1]) for match in map(STEP_FOLDER.fullmatch, names) if match}

    def forget(self, number: int, *, is_gone: bool = False) -> None:
        if commit := self._commits.pop(number, None):
            self._whole.pop(commit.root, None)
            self._metrics.pop(commit.root, None)
        (self._gone.add if is_gone and self.remembers else self._gone.discard)(number)

    def _look(self, number: int) -> Commit | Error | None:
        known = self._commits.get(number)
        if known and self.remembers:
            return known
        store = self.step(number)
        try:
            if (current := current_root(store)) is None:
                return None
            if known is None or known.root != current[0]:
                base, mark = base_of(store, current[0]), mark_of(number, current[1])
                known = self._commits[number] = Commit(current[0], base, mark)
        except Error as error:
            self._report(number, error)
            return error
        return known

    def _report(self, number: int, error: Error) -> None:
        if error.code not in DAMAGE:
            raise error
        if number not in self._reported:
            self._reported.add(number)
            log.warning("step %d is damaged, and is left as it is: %s", number, error)


def step_in(store: Store, number: int) -> Store:
    return open_store(store.locate(f"step-{number}"))


def numbers_in(names: Iterable[str]) -> list[int]:
    matches = map(STEP_FOLDER.fullmatch, names)
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def step_of(base: Base | None) -> int | None:
    """Its number, if it is a step of the same run as its delta."""
    match = base and STEP_FOLDER.fullmatch((base.locator or "").removeprefix("../"))
    return int(match[1]) if match else None


def mark_of(number: int, root: bytes) -> str:
    """The name of the file that says a save is abandoned. A copy pads its root in its own way."""
    return f"abandoned-step-{number}-{sha256(root.rstrip())[:16]}"


def marked_steps(marks: Iterable[str]) -> set[int]:
    return {int(match[1]) for match in map(MARK.fullmatch, marks) if match}


def _sizes(store: Store, root: Root) -> dict[str, int]:
    return {entry.key: entry.size for entry in store.entries(root.save_id)}
