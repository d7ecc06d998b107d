"""Plan a rank's arrays: which pieces go where, in which objects and batches. No I/O."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

from anyshard import _dtypes, _limits
from anyshard._devices.host import CACHE_LINE
from anyshard._documents import keys
from anyshard._documents.arrays import ArrayMetadata
from anyshard._documents.catalog import TensorInfo
from anyshard._layout.integers import ceil_div, round_up
from anyshard._layout.region import Region, subrange
from anyshard._options import MIB, WriteSettings
from anyshard._sources.source import split_by_read
from anyshard._storage.store import Store, single_request_bytes

_OBJECT_BYTES = (16 * MIB, 256 * MIB)
_LEAST_BUCKET_OBJECT_BYTES = 4 * MIB  # So that a small save, too, goes over several connections.
_BUCKET_OBJECTS = 32  # for each process, since a commit lists them all
_MOST_OBJECT_BYTES = 2**35  # S3 takes 10,000 parts, and ours may be of 5 MiB.


class Feed(Protocol):
    """Where the bytes of pieces come from: the caller's arrays, or another checkpoint."""

    @property
    def may_change(self) -> bool:
        """Whether it gives views of the caller's memory, which another thread could write to."""

    def stream(self, batches: Iterable[Sequence[Piece]]) -> Iterator[Sequence[memoryview]]:
        """Each batch's pieces end to end, valid until the next batch is asked for."""


class Piece(NamedTuple):
    tensor: TensorInfo
    region: Region
    feed: Feed
    origin: Any = None  # for the feed's own use

    @property
    def nbytes(self) -> int:
        return self.region.size * self.tensor.dtype.itemsize


def with_bytes(
    batch: Sequence[Piece], buffers: Sequence[memoryview]
) -> Iterator[tuple[Piece, _dtypes.Array]]:
    """Each piece with its share of what a feed has given for the batch."""
    return zip(batch, split_by_read([piece[:2] for piece in batch], buffers), strict=True)


@dataclass(frozen=True)
class PackedArray:
    name: str
    metadata: ArrayMetadata
    pieces: list[Piece]
    offsets: list[int]  # each piece's first element, and then the array's length

    def batches(self, chunks: range, count: int) -> list[list[Piece]]:
        """The content of `chunks` in `count` batches of whole chunks, with pieces cut to fit."""
        # Rounded up, so that none is larger than the first, whose memory they reuse.
        firsts = (chunks.start + ceil_div(len(chunks) * n, count) for n in range(count + 1))
        edges = (min(first * self.metadata.chunk_length, self.metadata.length) for first in firsts)
        return [
            list(pieces_between(self.pieces, self.offsets, start, stop)) if start < stop else []
            for start, stop in pairwise(edges)
        ]


def pieces_between(
    pieces: Sequence[Piece], offsets: Sequence[int], start: int, stop: int
) -> Iterator[Piece]:
    """Elements `start` to `stop` of pieces that lie end to end at `offsets`."""
    for number in range(bisect_right(offsets, start) - 1, len(pieces)):
        piece, first, last = pieces[number], offsets[number], offsets[number + 1]
        if first >= stop:
            return
        if first < start or last > stop:
            region = subrange(piece.region, max(start - first, 0), min(stop, last) - first)
            piece = piece._replace(region=region)
        yield piece


def pack(
    pieces: Iterable[Piece], settings: WriteSettings, store: Store, shared_bytes: int = 0
) -> list[PackedArray]:
    """One array per role and dtype, so that a load of the weights reads no optimizer state.

    `shared_bytes` is the size of all the parts, where several share the threads.
    """
    groups: defaultdict[tuple[str, _dtypes.DType, Feed], list[Piece]] = defaultdict(list)
    for piece in pieces:
        groups[piece.tensor.role, piece.tensor.dtype, piece.feed].append(piece)
    ends = [[0, *accumulate([piece.region.size for piece in group])] for group in groups.values()]
    total = sum(own[-1] * dtype.itemsize for (_, dtype, _), own in zip(groups, ends, strict=True))
    usual = _usual_object_bytes(shared_bytes or total, settings.threads, store)
    object_bytes = min(settings.object_bytes or usual, _MOST_OBJECT_BYTES)
    # Or one thread would write the last file while the others wait.
    multiple = 1 if settings.object_bytes or store.upload_bytes else settings.threads
    arrays = []
    for ((role, dtype, _), group), offsets in zip(groups.items(), ends, strict=True):
        name = keys.new_node_name(f"{role}.{_dtypes.name_of(dtype)}")
        metadata = _shaped(dtype, offsets[-1], object_bytes, settings, multiple)
        arrays.append(PackedArray(name, metadata, group, offsets))
    return arrays


def _usual_object_bytes(total: int, threads: int, store: Store) -> int:
    least, most = _OBJECT_BYTES
    if not store.upload_bytes:  # A file system lets one thread write to a file at a time.
        return min(max(total // (3 * threads), least), most)
    whole = single_request_bytes(store.upload_bytes) * 63 // 64  # The rest is for CRCs and index.
    if total <= 2 * _BUCKET_OBJECTS * whole:
        return max(min(total // _BUCKET_OBJECTS, whole), _LEAST_BUCKET_OBJECT_BYTES)
    return min(max(total // threads, least), most)  # An upload in parts is slow to start and end.


def _shaped(
    dtype: _dtypes.DType, length: int, object_bytes: int, settings: WriteSettings, multiple: int
) -> ArrayMetadata:
    """Chunks and objects as equal as can be, so the last chunk needs little padding.

    A `multiple` of objects is made, if that leaves each a quarter of `object_bytes`.
    """
    longest = max(min(settings.chunk_bytes, object_bytes) // dtype.itemsize, 1)
    aligned = round_up(_even_share(length, longest), CACHE_LINE // dtype.itemsize)
    chunk_length = min(aligned, longest, length)
    most = min(max(object_bytes // (chunk_length * dtype.itemsize), 1), _limits.CHUNKS_PER_OBJECT)
    objects = ceil_div(chunks := ceil_div(length, chunk_length), most)
    if 4 * length * dtype.itemsize >= multiple * object_bytes:
        objects = round_up(objects, multiple)
    chunks_per_object = ceil_div(chunks, objects)
    return ArrayMetadata(dtype, length, chunk_length, chunks_per_object, settings.compression)


def _even_share(total: int, most: int) -> int:
    return ceil_div(total, ceil_div(total, most))
