"""One rank's part of the next step. Making it brings the rank's snapshot to that step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from anyshard._devices.host import Scratch
from anyshard._job.publishing.comparing import Ballot, PatchPlan, batches_by_feed, tally
from anyshard._job.publishing.snapshot import Snapshot
from anyshard._job.publishing.spool import SparseSpool
from anyshard._job.team import Team
from anyshard._options import WriteSettings
from anyshard._sources.source import split_by_read
from anyshard._state.snapshot import copy_of
from anyshard._threads import map_threads
from anyshard._write.packing import Feed, Piece, with_bytes
from anyshard._write.part_writer import PartContent, declare
from anyshard._write.prepare import RankPieces, replica_crcs
from anyshard._write.source_feed import SourceFeed


@dataclass(frozen=True, eq=False)
class _XorFeed:
    """Gives the XOR of another feed with the snapshot, and applies it there. So only once."""

    inner: Feed
    snapshot: Snapshot
    may_change = False

    def stream(self, batches: Iterable[Sequence[Piece]]) -> Iterator[Sequence[memoryview]]:
        scratch, batches = Scratch(), list(batches)
        for batch, buffers in zip(batches, self.inner.stream(batches), strict=True):
            patch = scratch.take(sum(map(len, buffers))).data
            parts = split_by_read([piece[:2] for piece in batch], [patch])
            for (piece, new), part in zip(with_bytes(batch, buffers), parts, strict=True):
                kept = self.snapshot.bytes_of(piece.tensor, piece.region)
                np.bitwise_xor(new, kept, out=part)
                kept ^= part  # Not a copy of `new`, which another thread may have changed since.
            yield [patch]


class NextStep:
    """Making one compares the arrays with the snapshot, and meets the other ranks.

    Attributes:
        plan: None if the ranks have chosen a full step.
    """

    def __init__(
        self, team: Team, snapshot: Snapshot, held: RankPieces, threads: int, *, may_patch: bool
    ) -> None:
        self._crcs = replica_crcs(held.compared, threads)
        crcs = {name: crc for (name, _), crc in self._crcs.items()}
        ballot = snapshot.ballot(held, crcs, threads) if may_patch else Ballot(None)
        agreed = team.meet("compare its state with the last step", ballot, tally)
        self.plan = None if agreed is None else PatchPlan(*agreed)
        snapshot.make_room(held, crcs)
        catalog = held.catalog
        own = {"values": copy_of(catalog.values), "optimizers": copy_of(catalog.optimizers)}
        self._held = held._replace(catalog=replace(catalog, tensors=snapshot.tensors, **own))
        self.snapshot, self._threads = snapshot, threads
        self._whole, self._patches = held.stored, list[Piece]()
        if self.plan is not None:
            whole = set(self.plan.whole)
            self._patched = frozenset(catalog.tensors.keys() - whole - {*self.plan.unchanged})
            self._whole = [piece for piece in held.stored if piece.tensor.name in whole]
            xor = {feed: _XorFeed(feed, snapshot) for feed in {piece.feed for piece in held.stored}}
            self._patches = [
                piece._replace(feed=xor[piece.feed])
                for piece in held.stored
                if piece.tensor.name in self._patched
            ]
        self._drain(self._whole, self._keep)
        self._is_spooled = False

    def spool(self) -> None:
        """Read what is still needed of the arrays, so that they are free to change."""
        spool = SparseSpool()
        self._drain(self._patches, lambda batch, data: spool.add([p[:2] for p in batch], data))
        self._patches, self._is_spooled = (
            _fed_by(SourceFeed(spool.read_regions), self._patches),
            True,
        )

    def as_patch(self, settings: WriteSettings) -> PartContent:
        assert self.plan is not None
        catalog, unchanged = self._held.catalog, set(self.plan.unchanged)
        stored = {name: info for name, info in catalog.tensors.items() if name not in unchanged}
        held = self._held._replace(
            stored=self._patches + _fed_by(SourceFeed(self.snapshot.read_regions), self._whole),
            compared=[piece for piece in self._held.compared if piece.tensor.name in stored],
        )
        declaration = declare(replace(catalog, tensors=stored), settings, self._patched)
        return held.content(declaration, self._crcs)

    def as_whole(self, settings: WriteSettings) -> PartContent:
        if not self._is_spooled:
            self._drain(self._patches, lambda batch, data: None)
        pieces = _fed_by(SourceFeed(self.snapshot.read_regions), self._held.stored)
        declaration = declare(self._held.catalog, settings)
        return self._held._replace(stored=pieces).content(declaration, self._crcs)

    def _keep(self, batch: list[Piece], buffers: Sequence[memoryview]) -> None:
        for piece, data in with_bytes(batch, buffers):
            self.snapshot.bytes_of(piece.tensor, piece.region)[:] = data

    def _drain(
        self, pieces: list[Piece], take: Callable[[list[Piece], Sequence[memoryview]], None]
    ) -> None:
        def run(batch: list[Piece]) -> None:
            for buffers in batch[0].feed.stream([batch]):
                take(batch, buffers)

        map_threads(run, batches_by_feed(pieces), self._threads)


def _fed_by(feed: Feed, pieces: list[Piece]) -> list[Piece]:
    return [Piece(piece.tensor, piece.region, feed) for piece in pieces]
