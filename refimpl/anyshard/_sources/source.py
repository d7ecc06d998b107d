"""Anything that holds logical tensors: a checkpoint, or another tool's files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._layout.region import Region, subrange, whole

Read = tuple[TensorInfo, Region]


class Source(Protocol):
    """What reshard, export and diff read from. Safe to use from several threads."""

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
    batches: list[list[Read]] = []
    room = 0
    for info in tensors:
        done, size = 0, info.size
        while done < size:
            if room < info.dtype.itemsize:
                batches.append([])
                room = batch_bytes
            count = min(size - done, room // info.dtype.itemsize)
            batches[-1].append((info, subrange(whole(info.shape), done, done + count)))
            done, room = done + count, room - count * info.dtype.itemsize
    return batches


def nbytes_of(reads: Sequence[Read]) -> int:
    return sum([region.size * info.dtype.itemsize for info, region in reads])
