"""From a caller's state to the content of its part. Every check comes before any write."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from anyshard._devices import intake
from anyshard._devices.device import CopyOut, Device, Memory
from anyshard._documents.catalog import (
    DEFAULT_OPTIMIZER,
    Catalog,
    Optimizer,
    check_catalog,
)
from anyshard._documents.values import decode_named, encode_named
from anyshard._errors import Code, Error
from anyshard._layout.copies import (
    inner_padding,
)
from anyshard._layout.region import Region
from anyshard._options import BATCH_BYTES, WriteSettings
from anyshard._state.outline import StateOutline
from anyshard._state.shards import State
from anyshard._storage.codecs import crc32c
from anyshard._threads import map_threads
from anyshard._write.packing import Feed, Piece, pieces_between
from anyshard._write.part_writer import PartContent, declare
from anyshard._write.shares import RankPlan, Share, copies_out, plan_save

Optimizers = Optimizer | Mapping[str, Optimizer]
_PieceName = tuple[str, Region]


@dataclass(frozen=True, eq=False)
class ArrayFeed:
    """Feeds pieces from a state's arrays on one device. A piece's origin is its Share."""

    device: Device
    outline: StateOutline

    @property
    def may_change(self) -> bool:
        return self.device.is_host

    def stream(self, batches: Iterable[Sequence[Piece]]) -> Iterator[Sequence[memoryview]]:
        return self.device.gather(list(map(self._copy_out, batch)) for batch in batches)

    def _copy_out(self, piece: Piece) -> CopyOut:
        memory = self.outline.bind(piece.origin.place)
        return CopyOut(memory, copies_out(piece.origin.view, memory, piece.region), piece.nbytes)


class PlainArrayFeed(ArrayFeed):
    """For Shares that are all plain. Only a piece that is cut needs its copies planned."""

    def stream(self, batches: Iterable[Sequence[Piece]]) -> Iterator[Sequence[memoryview]]:
        for batch in batches:
            buffers: list[memoryview] = []
            for piece in batch:
                if piece.region is piece.origin.view.region:
                    buffers.append(self.outline.bytes_of(piece.origin.place[0]))
                else:
                    buffers += next(super().stream([[piece]]))
            yield buffers


class Holdings(NamedTuple):
    """What one rank has to save. None of it has been read, apart from its padding."""

    rank: int
    catalog: Catalog  # the tensors that its process knows of
    stored: list[Piece]
    compared: list[Piece]  # those whose CRCs the commit compares with other ranks' (WRI-5)
    rank_values: Mapping[int, Mapping[str, Any]]

    def content(self, declaration: bytes, crcs: Mapping[_PieceName, int]) -> PartContent:
        own = {p.tensor.name: crcs[p.tensor.name, p.region] for p in self.compared}
        return PartContent(self.rank, declaration, self.stored, own, self.rank_values)


def prepare_parts(
    states: Mapping[int, State],
    world_size: int,
    settings: WriteSettings,
    optimizers: Optimizers | None,
    values: Mapping[str, Any] | None,
    rank_values: Mapping[str, Any] | None,
    *,
    spread_replicas: bool = True,
) -> list[PartContent]:
    """For each rank of one process. Those that hold the same piece must give the same array."""
    ranks = holdings_of(states, world_size, optimizers, values, rank_values, spread_replicas)
    if not ranks:
        return []
    declaration = declare(ranks[0].catalog, settings)
    distinct = {(p.tensor.name, p.region): p for each in ranks for p in each.compared}
    crcs = replica_crcs([*distinct.values()], settings.threads)
    return [each.content(declaration, crcs) for each in ranks]


def holdings_of(
    states: Mapping[int, State],
    world_size: int,
    optimizers: Optimizers | None,
    values: Mapping[str, Any] | None,
    rank_values: Mapping[str, Any] | None,
    spread_replicas: bool = True,
) -> list[Holdings]:
    outlines = {rank: StateOutline(state, intake.readable) for rank, state in states.items()}
    plan = plan_save(outlines, world_size, spread_replicas)
    if isinstance(optimizers, Optimizer):
        optimizers = {DEFAULT_OPTIMIZER: optimizers}
    catalog = Catalog(world_size, plan.tensors, optimizers or {}, values or {}, world_size)
    check_catalog(catalog)
    pieces = {rank: _pieces(plan.ranks[rank], outline) for rank, outline in outlines.items()}
    own_values = decode_named({"": encode_named(rank_values or {})}, "")  # A checked copy.
    return [
        Holdings(rank, catalog, stored, compared, {rank: own_values} if own_values else {})
        for rank, (stored, compared) in pieces.items()
    ]


def _pieces(plan: RankPlan, outline: StateOutline) -> tuple[list[Piece], list[Piece]]:
    """Those that the rank stores, and those that it compares with other ranks'."""
    for share in plan.padded:
        _check_padding(share, outline.bind(share.place))
    shares = plan.stored + plan.compared
    kind = PlainArrayFeed if all(share.is_plain for share in shares) else ArrayFeed
    feeds = {device: kind(device, outline) for device in {share.device for share in shares}}
    pieces = [Piece(each.info, each.view.region, feeds[each.device], each) for each in shares]
    return pieces[: len(plan.stored)], pieces[len(plan.stored) :]


def replica_crcs(pieces: list[Piece], threads: int) -> dict[_PieceName, int]:
    crcs = zip(pieces, piece_crcs(pieces, threads), strict=True)
    return {(piece.tensor.name, piece.region): crc for piece, crc in crcs}


def piece_crcs(pieces: list[Piece], threads: int) -> list[int]:
    """Small pieces go together, as a GPU would otherwise be waited for once for each."""
    jobs: list[list[int]] = []
    filling: dict[Feed, tuple[list[int], int]] = {}
    for number, piece in enumerate(pieces):
        job, room = filling.get(piece.feed, ([], 0))
        if piece.nbytes > room:
            job, room = [], BATCH_BYTES
            jobs.append(job)
        job.append(number)
        filling[piece.feed] = job, room - piece.nbytes
    found = map_threads(lambda job: _crcs_of([pieces[number] for number in job]), jobs, threads)
    return [crc for _, crc in sorted(zip(chain(*jobs), chain(*found), strict=True))]


def _crcs_of(pieces: list[Piece]) -> list[int]:
    """For one piece of any size, or several that fit in a batch."""
    batches = [pieces]
    if pieces[0].nbytes > BATCH_BYTES:
        size, step = pieces[0].region.size, BATCH_BYTES // pieces[0].tensor.dtype.itemsize
        batches = [
            list(pieces_between(pieces, [0, size], at, at + step)) for at in range(0, size, step)
        ]
    buffers = chain.from_iterable(pieces[0].feed.stream(batches))
    crcs, buffer = [], memoryview(b"")
    for piece in pieces:
        crc, remaining = 0, piece.nbytes
        while remaining:
            buffer = buffer or next(buffers)
            taken, buffer = buffer[:remaining], buffer[remaining:]
            crc, remaining = crc32c([taken], crc), remaining - len(taken)
        crcs.append(crc)
    return crcs


def _check_padding(share: Share, memory: Memory) -> None:  # WRI-3
    copies = inner_padding(share.view, memory.strides, memory.offset, memory.dtype.itemsize)
    batches = [[CopyOut(memory, [copy], copy.nbytes)] for copy in copies]
    for buffers in memory.device.gather(batches):
        if any(np.frombuffer(buffer, np.uint8).any() for buffer in buffers):
            raise Error(
                Code.NONZERO_PADDING,
                f"its padding beyond shape {share.info.shape} is not zero, and would be lost;"
                " save the padded shape, or pass discard_padding=True",
                tensor=share.info.name,
            )
