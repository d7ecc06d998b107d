"""A Source that is open for loading, behind a `Checkpoint` or behind a job's load."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anyshard._errors import Code, Error
from anyshard._layout.integers import integer
from anyshard._options import Progress
from anyshard._read.fetch import Fetch
from anyshard._read.fill import Fill, fill, twin_faults
from anyshard._read.new_elements import keeping_new_elements
from anyshard._read.save_reader import SaveReader
from anyshard._sources.source import Source
from anyshard._state.matching import Matching, Padding, Wanted
from anyshard._storage.locations import Location, open_store
from anyshard._storage.store import reading_threads

_POLICIES = ("cycle", "fresh")


@dataclass(frozen=True)
class Loader:
    source: Source
    path: str
    id: str  # the same on all ranks only if they see the same content
    threads: int = 1
    verify: bool = True
    filler: Fill = field(default=fill, kw_only=True)  # A job may have its ranks fill together.

    @classmethod
    def of_checkpoint(
        cls,
        path: Location,
        base: Location | None = None,
        verify: bool = True,
        threads: int | None = None,
    ) -> Loader:
        reader = SaveReader(open_store(path), base=base)
        store, found = reader.store, reader.root.save_id
        list(reader.chain())  # A broken link is found before any array changes.
        return cls(reader, store.location, found, reading_threads(store, threads), verify)

    def fetch(self, progress: Progress | None = None) -> Fetch:
        return Fetch(self.threads, self.verify, progress=progress)

    def fill(
        self,
        wanted: Sequence[Wanted],
        padding: Sequence[Padding],
        progress: Progress | None,
        own: Container[str] | None = None,
    ) -> None:
        """`own` is as for `keeping_new_elements`."""
        with keeping_new_elements(self.source, wanted, own):
            self.filler(self.source, wanted, padding, self.fetch(progress))

    def check_twins(self, matching: Matching) -> None:
        """The one check that has to read tensors."""
        matching.problems += twin_faults(self.source, matching.twins, self.fetch())

    def rank_values(
        self, rank: int, world_size: int, policy: str | None
    ) -> Mapping[str, Any] | None:
        """None where the policy starts them afresh."""
        check_policy(policy)
        if not integer(rank, "rank", code=Code.INVALID_ARGUMENT) < world_size:
            raise Error(Code.INVALID_ARGUMENT, f"rank {rank} is not below world size {world_size}")
        saved = self.source.catalog.value_ranks
        if world_size != saved and policy == "fresh":
            return None
        if saved and world_size != saved and policy is None:  # READ-5
            raise Error(
                Code.RESIZE_REFUSED,
                f"{saved} ranks saved values of their own, and {world_size} are loading;"
                ' pass policy="cycle" or policy="fresh", or combine the saved ones yourself',
                file=self.path,
            )
        return self.source.rank_values(rank % saved) if saved else {}


def check_policy(policy: str | None) -> None:
    if policy not in (None, *_POLICIES):
        raise Error(Code.INVALID_ARGUMENT, f"policy is one of {_POLICIES}, not {policy!r}")
