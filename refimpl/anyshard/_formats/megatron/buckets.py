"""Find each parameter's state in the buckets that `dp_reshardable` saves.

No file says what a bucket holds. But each shard of a parameter lies in it end to end, from the
start of a chunk, and is saved a second time as a chunk of the weight: its master, rounded. So the
masters prove the places, wherever a chunk of the weights is equal to no other.
"""

from __future__ import annotations

import hashlib
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from anyshard._dtypes import DType
from anyshard._formats.importing.file_source import FilePiece, StoredTensor
from anyshard._formats.megatron.flattened import FlatTensor
from anyshard._formats.megatron.keys import OF_OPTIMIZER, slot_named
from anyshard._layout.integers import round_up
from anyshard._layout.region import Region, subrange, whole
from anyshard._sources.adapted import is_float

_BUCKET_KEY = re.compile(
    rf"(({OF_OPTIMIZER.pattern}distributed\.dp_group_idx_([0-9]{{1,9}})\.gbuf_idx_[0-9]+\.)"
    r".*bucket_idx_[0-9]+)\.([^.]+)"
)
_MASTER = "param"
_ALIGNMENT = 64  # Parameters start at multiples of it. Between them is uninitialised memory.
_HEAD, _SAMPLE, _BATCH = 16, 2**10, 2**19  # elements


@dataclass(eq=False)
class _WeightChunk:
    parameter: str
    tensor: StoredTensor  # with this chunk's piece alone
    places: list[tuple[_Bucket, int]] = field(default_factory=list)
    is_ambiguous: bool = False

    @property
    def region(self) -> Region:
        return self.tensor.pieces[0].placement.region


@dataclass(eq=False)
class _Bucket:
    key: str
    buffer: str
    model_rank: int
    slots: dict[str, FlatTensor] = field(default_factory=dict)


class BucketContents(NamedTuple):
    """Attributes:
    slots: by parameter and slot.
    rest: what is no parameter's for certain, by its key and range.
    ambiguous: the parameters that are unplaced because of equal weights.
    """

    slots: dict[str, dict[str, StoredTensor]]
    rest: dict[str, StoredTensor]
    ambiguous: list[str]


def is_bucket(key: str, stored: StoredTensor) -> bool:
    return len(stored.shape) == 1 and not stored.parts and bool(_BUCKET_KEY.fullmatch(key))


def place(
    tensors: Mapping[str, StoredTensor], weights: Mapping[str, StoredTensor]
) -> BucketContents:
    """`tensors` are those that are buckets, and `weights` the parameters."""
    buckets = _buckets(tensors)
    chunks = {
        name: [
            _WeightChunk(name, replace(stored, pieces=(piece,)))
            for piece in stored.pieces
            if piece.placement.region.size
        ]
        for name, stored in weights.items()
        if is_float(stored.dtype)
    }
    search = _ChunkSearch([chunk for own in chunks.values() for chunk in own])
    for bucket in filter(_can_be_placed, buckets):
        search.go_through(bucket)
    slots = {name: made for name, own in chunks.items() if (made := _slots(own))}
    used: defaultdict[_Bucket, list[tuple[int, int]]] = defaultdict(list)
    for chunk in (chunk for name in slots for chunk in chunks[name]):
        for bucket, start in chunk.places:
            used[bucket].append((start, start + chunk.region.size))
    # Once every weight has its state, all else is padding, or a replica that has drifted.
    unfinished = [] if slots and len(slots) == len(chunks) else buckets
    rest = dict(part for bucket in unfinished for part in _rest(bucket, used[bucket]))
    ambiguous = [name for name, own in chunks.items() if any(each.is_ambiguous for each in own)]
    return BucketContents(slots, rest, ambiguous)


def _buckets(tensors: Mapping[str, StoredTensor]) -> list[_Bucket]:
    """The lowest ranks come first: theirs is the replica that Megatron's other forms save."""
    found: dict[str, _Bucket] = {}
    for key, stored in tensors.items():
        match = _BUCKET_KEY.fullmatch(key)
        assert match is not None
        bucket = found.setdefault(match[1], _Bucket(match[1], match[2], int(match[3])))
        bucket.slots[match[4]] = FlatTensor(stored)
    return sorted(found.values(), key=lambda bucket: bucket.model_rank)


def _can_be_placed(bucket: _Bucket) -> bool:
    masters, sizes = bucket.slots.get(_MASTER), {flat.size for flat in bucket.slots.values()}
    return masters is not None and is_float(masters.dtype) and len(sizes) == 1


class _ChunkSearch:
    """Chunks are looked up by their first elements, and told apart by all, where it takes that."""

    def __init__(self, chunks: list[_WeightChunk]) -> None:
        # By dtype and size, the digest of the head, and then of the whole.
        self._by_head: defaultdict[tuple[DType, int], dict[bytes, list[_WeightChunk]]]
        self._by_head = defaultdict(dict)
        self._by_whole: dict[int, dict[bytes, list[_WeightChunk]]] = {}
        for chunk in chunks:
            dtype, region = chunk.tensor.dtype, chunk.region
            head = _digest(chunk.tensor, subrange(region, 0, min(region.size, _HEAD)), dtype)
            self._by_head[dtype, region.size].setdefault(head, []).append(chunk)

    def go_through(self, bucket: _Bucket) -> None:
        masters, at = bucket.slots[_MASTER], 0
        edges = [*masters.starts, masters.size]
        is_edge = set(edges).__contains__
        while at < masters.size:
            found = list(self._chunks_at(masters, at))
            if is_edge(at):  # In the middle of a chunk lies the second half of a gated weight.
                found = [
                    chunk for chunk in found if at + chunk.region.size > round_up(at, _ALIGNMENT)
                ]
            for chunk in found:
                # Another buffer may hold a replica, but no buffer holds a parameter twice.
                is_repeated = any(other.buffer == bucket.buffer for other, _ in chunk.places)
                chunk.is_ambiguous |= is_repeated or len(found) > 1
                chunk.places.append((bucket, at))
            sizes = [chunk.region.size for chunk in found]
            at = at + max(sizes) if found else edges[bisect_right(edges, at)]

    def _chunks_at(self, masters: FlatTensor, start: int) -> Iterator[_WeightChunk]:
        heads: dict[tuple[DType, int], bytes] = {}
        for (dtype, size), by_head in self._by_head.items():
            if start + size > masters.size:
                continue
            if (dtype, length := min(size, _HEAD)) not in heads:
                cut = masters.cut(start, start + length)
                heads[dtype, length] = _digest(cut, whole(cut.shape), dtype)
            if alike := by_head.get(heads[dtype, length]):
                yield from self._equal_to(masters.cut(start, start + size), alike)

    def _equal_to(self, run: StoredTensor, alike: list[_WeightChunk]) -> list[_WeightChunk]:
        first, all_of_it = alike[0], whole(run.shape)
        dtype, size = first.tensor.dtype, all_of_it.size
        if len(alike) == 1:  # No other can be meant, so samples will do.
            length = min(size, _SAMPLE)
            spans = [(at, at + length) for at in {0, (size - length) // 2, size - length}]
            is_equal = all(
                _digest(run, subrange(all_of_it, *span), dtype)
                == _digest(first.tensor, subrange(first.region, *span), dtype)
                for span in spans
            )
            return alike if is_equal else []
        if id(alike) not in self._by_whole:
            by_whole = self._by_whole.setdefault(id(alike), {})
            for chunk in alike:
                by_whole.setdefault(_digest(chunk.tensor, chunk.region, dtype), []).append(chunk)
        return self._by_whole[id(alike)].get(_digest(run, all_of_it, dtype), [])


def _digest(stored: StoredTensor, region: Region, dtype: DType) -> bytes:
    """Of its numbers when rounded to `dtype`."""
    digest = hashlib.blake2b()
    for start in range(0, region.size, _BATCH):
        numbers = stored.peek(subrange(region, start, min(start + _BATCH, region.size)))
        with np.errstate(all="ignore"):
            rounded = numbers.astype(dtype)
            rounded[np.isnan(rounded)] = np.nan  # Each device has its own bits for it.
        digest.update(rounded.tobytes())
    return digest.digest()


def _slots(chunks: list[_WeightChunk]) -> dict[str, StoredTensor]:
    """Nothing, unless every chunk of the parameter has its place, in buckets that are alike."""
    if not chunks or any(chunk.is_ambiguous or not chunk.places for chunk in chunks):
        return {}
    dtypes = [{key: flat.dtype for key, flat in c.places[0][0].slots.items()} for c in chunks]
    if any(each != dtypes[0] for each in dtypes):
        return {}
    pieces: defaultdict[str, list[FilePiece]] = defaultdict(list)
    for chunk in chunks:
        bucket, start = chunk.places[0]
        for key, flat in bucket.slots.items():
            pieces[key] += flat.pieces(chunk.region, start)
    shape = chunks[0].tensor.shape
    return {
        slot_named(key): StoredTensor(shape, dtype, tuple(pieces[key]))
        for key, dtype in dtypes[0].items()
    }


def _rest(bucket: _Bucket, used: list[tuple[int, int]]) -> Iterator[tuple[str, StoredTensor]]:
    for key, flat in bucket.slots.items():
        if not used:
            yield f"{bucket.key}.{key}", flat.cut(0, flat.size)
            continue
        start = 0
        for stop, after in sorted([*used, (flat.size, flat.size)]):
            if stop > round_up(start, _ALIGNMENT):
                yield f"{bucket.key}.{key}[{start}:{stop}]", flat.cut(start, stop)
            start = after
