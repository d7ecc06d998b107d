"""From a caller's state to the content of its part. Every check comes before any write."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from anyshard._devices import intake
from anyshard._devices.device import CopyOut, Device
from anyshard._devices.host import HOST
from anyshard._documents.catalog import DEFAULT_OPTIMIZER, Catalog, Optimizer, check_catalog
from anyshard._documents.values import decode_named, encode_named
from anyshard._errors import Code, Error
from anyshard._layout.copies import inner_padding
from anyshard._layout.region import Region
from anyshard._options import BATCH_BYTES, WriteSettings
from anyshard._state.outline import StateOutline
from anyshard._state.resolve import Resolved
from anyshard._state.shards import State
from anyshard._storage.codecs import crc32c
from anyshard._threads import map_threads
from anyshard._write.packing import Feed, Piece, pieces_between
from anyshard._write.part_writer import PartContent, declare
from anyshard._write.shares import RankPlan, copies_out, plan_save

Optimizers = Optimizer | Mapping[str, Optimizer]
_PieceName = tuple[str, Region]


@dataclass(frozen=True, eq=False)
class ArrayFeed:
    """Feeds pieces from arrays on one device. A piece's origin is its Resolved."""

    device: Device

    @property
    def may_change(self) -> bool:
        return self.device.is_host

    def stream(self, batches: Iterable[Sequence[Piece]]) -> Iterator[Sequence[memoryview]]:
        return self.device.gather([_copy_out(p.origin, p) for p in batch] for batch in batches)


@dataclass(frozen=True, eq=False)
class PlainArrayFeed:
    """Feeds pieces whose origins are plain ArrayShares. Only one that is cut needs any planning."""

    outline: StateOutline
    may_change = True

    def stream(self, batches: Iterable[Sequence[Piece]]) -> Iterator[Sequence[memoryview]]:
        for batch in batches:
            buffers: list[memoryview] = []
            for piece in batch:
                if piece.region is (share := piece.origin).view.region:
                    buffers.append(self.outline.bytes_of(share.place[0]))
                else:
                    buffers += next(HOST.gather([[_copy_out(share.bound(self.outline), piece)]]))
            yield buffers


class RankPieces(NamedTuple):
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
    ranks = pieces_by_rank(states, world_size, optimizers, values, rank_values, spread_replicas)
    if not ranks:
        return []
    declaration = declare(ranks[0].catalog, settings)
    distinct = {(p.tensor.name, p.region): p for each in ranks for p in each.compared}
    crcs = replica_crcs([*distinct.values()], settings.threads)
    return [each.content(declaration, crcs) for each in ranks]


def pieces_by_rank(
    states: Mapping[int, State],
    world_size: int,
    optimizers: Optimizers | None,
    values: Mapping[str, Any] | None,
    rank_values: Mapping[str, Any] | None,
    spread_replicas: bool = True,
) -> list[RankPieces]:
    outlines = {rank: StateOutline(state, intake.readable) for rank, state in states.items()}
    plan = plan_save(outlines, world_size, spread_replicas)
    if isinstance(optimizers, Optimizer):
        optimizers = {DEFAULT_OPTIMIZER: optimizers}
    catalog = Catalog(world_size, plan.tensors, optimizers or {}, values or {}, world_size)
    check_catalog(catalog)
    pieces = {rank: _pieces(plan.ranks[rank], outline) for rank, outline in outlines.items()}
    own_values = decode_named({"": encode_named(rank_values or {})}, "")  # A checked copy.
    return [
        RankPieces(rank, catalog, stored, compared, {rank: own_values} if own_values else {})
        for rank, (stored, compared) in pieces.items()
    ]


def _pieces(plan: RankPlan, outline: StateOutline) -> tuple[list[Piece], list[Piece]]:
    """Those that the rank stores, and those that it compares with other ranks'."""
    for share in plan.padded:
        _check_padding(share.bound(outline))
    shares = plan.stored + plan.compared
    if all(share.is_plain for share in shares):
        feed = PlainArrayFeed(outline)
        pieces = [Piece(share.info, share.view.region, feed, share) for share in shares]
    else:
        held = [share.bound(outline) for share in shares]
        feeds = {device: ArrayFeed(device) for device in {local.memory.device for local in held}}
        pieces = [
            Piece(share.info, share.view.region, feeds[local.memory.device], local)
            for share, local in zip(shares, held, strict=True)
        ]
    return pieces[: len(plan.stored)], pieces[len(plan.stored) :]


def _copy_out(local: Resolved, piece: Piece) -> CopyOut:
    return CopyOut(local.memory, copies_out(local.view, local.memory, piece.region), piece.nbytes)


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


def _check_padding(local: Resolved) -> None:  # WRI-3
    memory = local.memory
    copies = inner_padding(local.view, memory.strides, memory.offset, memory.dtype.itemsize)
    batches = [[CopyOut(memory, [copy], copy.nbytes)] for copy in copies]
    for buffers in memory.device.gather(batches):
        if any(np.frombuffer(buffer, np.uint8).any() for buffer in buffers):
            raise Error(
                Code.NONZERO_PADDING,
                f"its padding beyond shape {local.shape} is not zero, and would be lost;"
                " save the padded shape, or pass discard_padding=True",
                tensor=local.name,
            )
