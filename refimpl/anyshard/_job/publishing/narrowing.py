"""A rank's weights in a narrower float dtype, each batch cast as it is written."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import tee

import numpy as np

from anyshard._casting import cast_into
from anyshard._devices.host import Scratch
from anyshard._documents.catalog import TensorInfo
from anyshard._documents.conventions import QUANTIZED
from anyshard._dtypes import Array, DType
from anyshard._sources.adapted import is_float, report_overflow
from anyshard._sources.selection import WEIGHT_ROLES
from anyshard._write.packing import Feed, Piece
from anyshard._write.prepare import Holdings


def narrowed(held: Holdings, dtype: DType) -> Holdings:
    tensors = held.catalog.tensors
    cast = {n: replace(info, dtype=dtype) for n, info in tensors.items() if _is_cast(info, dtype)}
    feeds = {feed: _CastFeed(feed) for feed in {p.feed for p in (*held.stored, *held.compared)}}

    def of(piece: Piece) -> Piece:
        info = cast.get(piece.tensor.name)
        return piece if info is None else Piece(info, piece.region, feeds[piece.feed], piece)

    return held._replace(
        catalog=replace(held.catalog, tensors={**tensors, **cast}),
        stored=[*map(of, held.stored)],
        compared=[*map(of, held.compared)],
    )


def _is_cast(info: TensorInfo, dtype: DType) -> bool:
    is_weight = info.role in WEIGHT_ROLES and QUANTIZED not in info.attributes
    return is_weight and info.dtype.itemsize > dtype.itemsize and is_float(info.dtype)


@dataclass(frozen=True, eq=False)
class _CastFeed:
    """A piece's origin is the wide piece, which `inner` feeds."""

    inner: Feed
    overflowed: set[str] = field(default_factory=set)
    may_change = False

    def stream(self, batches: Iterable[Sequence[Piece]]) -> Iterator[Sequence[memoryview]]:
        ours, theirs = tee(batches)  # A GPU's feed works one batch ahead.
        wide = ([piece.origin._replace(region=piece.region) for piece in each] for each in theirs)
        scratch = Scratch()
        for buffers, batch in zip(self.inner.stream(wide), ours, strict=True):
            filled = free = scratch.take(sum([piece.nbytes for piece in batch]))
            for piece, numbers in _runs(batch, buffers):
                info, nbytes = piece.tensor, numbers.size * piece.tensor.dtype.itemsize
                target, free = free[:nbytes].view(info.dtype), free[nbytes:]
                if not _round_into(target, numbers) and info.name not in self.overflowed:
                    self.overflowed.add(info.name)
                    report_overflow(info)
            yield [filled.data]


def _runs(batch: Sequence[Piece], buffers: Sequence[memoryview]) -> Iterator[tuple[Piece, Array]]:
    """The wide numbers where they lie, cut wherever a piece or a buffer ends."""
    waiting, buffer = iter(buffers), memoryview(b"")
    for piece in batch:
        dtype = piece.origin.tensor.dtype
        remaining = piece.region.size * dtype.itemsize
        while remaining:
            buffer = buffer or next(waiting)
            taken, buffer = buffer[:remaining], buffer[remaining:]
            remaining -= len(taken)
            yield piece, np.frombuffer(taken, dtype)


def _round_into(target: Array, numbers: Array) -> bool:
    """As PyTorch does, which rounds float64 to float32 first. Whether all were within range."""
    if numbers.itemsize > 4 > target.itemsize:
        single = np.empty(numbers.size, np.float32)
        return cast_into(single, numbers) & cast_into(target, single)
    return cast_into(target, numbers)
