"""From a caller's state to the content of its part. Every check comes before any write."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from anyshard._devices import intake
from anyshard._devices.device import CopyOut, Device
from anyshard._documents.catalog import (
    DEFAULT_OPTIMIZER,
    Catalog,
    Explicit,
    Optimizer,
    TensorInfo,
    check_catalog,
    everywhere,
)
from anyshard._documents.merge import differences
from anyshard._documents.values import decode_named, encode_named
from anyshard._errors import Code, Error, blame
from anyshard._layout.copies import (
    Copy,
    inner_padding,
    packed_placement,
    plan_copies,
    view_placement,
)
from anyshard._layout.holders import replica_count, replica_number, replica_sets
from anyshard._layout.integers import c_strides
from anyshard._layout.layout import Layout, as_layout
from anyshard._layout.region import Region
from anyshard._layout.view import View
from anyshard._options import BATCH_BYTES, WriteSettings
from anyshard._state.resolve import (
    Resolved,
    describe_tensor,
    is_another_region,
    resolve_state,
)
from anyshard._state.shards import State
from anyshard._storage.codecs import crc32c
from anyshard._threads import map_threads
from anyshard._write.packing import Feed, Piece, pieces_between
from anyshard._write.part_writer import PartContent, declare
from anyshard._write.replicas import spread_over_replicas

Optimizers = Optimizer | Mapping[str, Optimizer]
_PieceName = tuple[str, Region]
_dense_strides = lru_cache(maxsize=4096)(c_strides)


@dataclass(frozen=True, eq=False)
class ArrayFeed:
    """Feeds pieces from arrays on one device. A piece's origin is its Resolved."""

    device: Device

    @property
    def may_change(self) -> bool:
        return self.device.is_host

    def stream(self, batches: Iterable[Sequence[Piece]]) -> Iterator[Sequence[memoryview]]:
        return self.device.gather([_copy_out(piece) for piece in batch] for batch in batches)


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
    held = {r: resolve_state(state, r, intake.readable, world_size) for r, state in states.items()}
    tensors: dict[str, TensorInfo] = {}
    for own in held.values():
        tensors |= _tensors([t for t in own if t.name not in tensors], everywhere(world_size))
    pinned = {t.name for t in chain(*held.values()) if t.shard.source_rank is not None}
    if isinstance(optimizers, Optimizer):
        optimizers = {DEFAULT_OPTIMIZER: optimizers}
    catalog = Catalog(world_size, tensors, optimizers or {}, values or {}, world_size)
    check_catalog(catalog)
    if spread_replicas:  # WRI-9
        spread = spread_over_replicas(info for name, info in tensors.items() if name not in pinned)
        catalog = replace(catalog, tensors=tensors | spread)

    pieces = {rank: _pieces(own, rank, catalog) for rank, own in held.items()}
    own_values = decode_named({"": encode_named(rank_values or {})}, "")  # A checked copy.

    @cache
    def has_one_copy(layout: Any) -> bool:
        return len(states) > 1 and bool(np.isin(replica_sets(layout), [*states]).all())

    return [
        RankPieces(
            rank,
            catalog,
            stored,
            [p for p in own if p.tensor.name not in pinned and not has_one_copy(p.tensor.layout)],
            {rank: own_values} if own_values else {},
        )
        for rank, (stored, own) in pieces.items()
    ]


def _pieces(held: list[Resolved], rank: int, catalog: Catalog) -> tuple[list[Piece], list[Piece]]:
    """Those that the rank stores, and those of which other ranks have replicas."""
    stored, replicated = [], []
    feeds = {device: ArrayFeed(device) for device in {local.memory.device for local in held}}
    for local in held:
        info, region = catalog.tensors[local.name], local.view.region
        if local.view.box != region.shape and not local.shard.discard_padding:
            _check_padding(local)
        if not region.size:
            continue
        piece = Piece(info, region, feeds[local.memory.device], local)
        if not isinstance(info.layout, Layout) or replica_count(info.layout) == 1:
            stored.append(piece)
            continue
        if replica_number(info.layout, rank) == info.replica:
            stored.append(piece)
        replicated.append(piece)
    return stored, replicated


def _tensors(held: list[Resolved], default: Layout) -> dict[str, TensorInfo]:
    tensors: dict[str, TensorInfo] = {}
    with blame() as culprit:
        for number, local in enumerate(held):
            if number and is_another_region(held[number - 1], local):
                continue
            culprit.tensor = local.name
            info = _describe(local, default)
            known = tensors.setdefault(info.name, info)
            if known is not info and (isinstance(info.layout, Layout) or differences(known, info)):
                cause = "the state has it twice, and not as two regions of one tensor"
                raise Error(Code.INVALID_ARGUMENT, cause)
    return tensors


def _describe(local: Resolved, default: Layout) -> TensorInfo:
    shard = local.shard
    layout = default if shard.layout is None else as_layout(shard.layout)
    info = describe_tensor(local, layout if shard.region is None else Explicit())
    if shard.source_rank is None:
        return info
    replica = replica_number(layout, shard.source_rank) if shard.region is None else None
    if replica is None:
        raise Error(Code.INVALID_ARGUMENT, f"source_rank {shard.source_rank} holds no replica")
    return replace(info, replica=replica)


def _copy_out(piece: Piece) -> CopyOut:
    view, memory = piece.origin.view, piece.origin.memory
    region, itemsize = piece.region, memory.dtype.itemsize
    nbytes, is_whole = region.size * itemsize, region is view.region and view.window is None
    if is_whole and memory.strides == _dense_strides(region.shape, itemsize):
        return CopyOut(memory, (Copy(memory.offset, 0, nbytes),), nbytes)
    copies = _copies_out(view, memory.strides, memory.offset, region, itemsize)
    return CopyOut(memory, copies, nbytes)


@lru_cache(maxsize=4096)
def _copies_out(
    view: View, strides: tuple[int, ...], offset: int, region: Region, itemsize: int
) -> tuple[Copy, ...]:
    return plan_copies(
        view_placement(view, strides, offset), packed_placement(region, itemsize), itemsize
    )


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
