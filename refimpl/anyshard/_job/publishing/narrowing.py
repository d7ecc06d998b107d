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
from anyshard._write.packing import Feed, Piece, with_bytes
from anyshard._write.prepare import RankPieces


def narrowed(held: RankPieces, dtype: DType) -> RankPieces:
    tensors = held.catalog.tensors
    cast = {n: replace(info, dtype=dtype) for n, info in tensors.items() if _is_cast(info, dtype)}
    feeds = {p.feed for p in (*held.stored, *held.compared)}
    casting = {feed: _CastFeed(feed, dtype) for feed in feeds}

    def of(piece: Piece) -> Piece:
        info = cast.get(piece.tensor.name)
        return piece if info is None else Piece(info, piece.region, casting[piece.feed], piece)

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
    dtype: DType
    overflowed: set[str] = field(default_factory=set)
    may_change = False

    def stream(self, batches: Iterable[Sequence[Piece]]) -> Iterator[Sequence[memoryview]]:
        wide = ([piece.origin._replace(region=piece.region) for piece in each] for each in batches)
        ours, theirs = tee(wide)  # A GPU's feed works one batch ahead.
        scratch, dtype = Scratch(), self.dtype
        for buffers, batch in zip(self.inner.stream(theirs), ours, strict=True):
            filled = scratch.take(sum([piece.region.size for piece in batch]) * dtype.itemsize)
            free = filled.view(dtype)
            for piece, data in with_bytes(batch, buffers):
                info, numbers = piece.tensor, data.view(piece.tensor.dtype)
                target, free = free[: numbers.size], free[numbers.size :]
                if not _round_into(target, numbers) and info.name not in self.overflowed:
                    self.overflowed.add(info.name)
                    report_overflow(info.name, dtype)
            yield [filled.data]


def _round_into(target: Array, numbers: Array) -> bool:
    """As PyTorch does, which rounds float64 to float32 first. Whether all were within range."""
    if numbers.itemsize > 4 > target.itemsize:
        single = np.empty(numbers.size, np.float32)
        return cast_into(single, numbers) & cast_into(target, single)
    return cast_into(target, numbers)
