"""Anything that holds logical tensors: a checkpoint, or another tool's files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._dtypes import Array
from anyshard._layout.region import Region, subrange, whole

Read = tuple[TensorInfo, Region]


class Source(Protocol):
    """What a load, reshard, export and diff read from. Safe to use from several threads."""

    @property
    def catalog(self) -> Catalog: ...

    def read_regions(self, reads: Sequence[Read], buffer: memoryview) -> None:
        """Fill `buffer` with the regions end to end, using no more memory than its size again.

        Tensors are looked up by name: their layouts in `reads` may be those of a destination.
        """

    def explicit_pieces(self, info: TensorInfo) -> Sequence[tuple[int, Region]]:
        """For a tensor with explicit regions, each rank with a region that it stores."""

    def rank_values(self, rank: int) -> Mapping[str, Any]:
        """The per-rank values of one of `catalog.value_ranks` ranks."""


def in_batches(tensors: Sequence[TensorInfo], batch_bytes: int) -> list[list[Read]]:
    """Whole tensors end to end, as reads of at most `batch_bytes` each."""
    batches = cut_into_batches([(info, whole(info.shape)) for info in tensors], batch_bytes)
    return [[(tensors[number], part) for number, part in batch] for batch in batches]


def cut_into_batches(reads: Sequence[Read], batch_bytes: int) -> list[list[tuple[int, Region]]]:
    """The reads end to end, in parts: each a read's number, and a run of its region."""
    batches: list[list[tuple[int, Region]]] = []
    room = 0
    for number, (info, region) in enumerate(reads):
        done, size = 0, region.size
        while done < size:
            if room < info.dtype.itemsize:
                batches.append([])
                room = batch_bytes
            count = min(size - done, room // info.dtype.itemsize)
            batches[-1].append((number, subrange(region, done, done + count)))
            done, room = done + count, room - count * info.dtype.itemsize
    return batches


def split_by_read(reads: Iterable[Read], buffers: Iterable[memoryview]) -> Iterator[Array]:
    """Each read's bytes, from buffers that have them end to end. Any that lie in two are copied."""
    waiting, rest = map(np.asarray, buffers), np.empty(0, np.uint8)
    for info, region in reads:
        nbytes = region.size * info.dtype.itemsize
        while len(rest) < nbytes:
            rest = np.concatenate([rest, next(waiting)]) if len(rest) else next(waiting)
        yield rest[:nbytes]
        rest = rest[nbytes:]


def read_whole(source: Source, info: TensorInfo) -> Array:
    """For the little that an exporter must look at, such as a step count."""
    array = np.empty(info.size, info.dtype)
    source.read_regions([(info, whole(info.shape))], array.view(np.uint8).data)
    return array.reshape(info.shape)


def nbytes_of(reads: Sequence[Read]) -> int:
    return sum([region.size * info.dtype.itemsize for info, region in reads])
