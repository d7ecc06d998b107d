"""Give flattened state its parameter's shape. No element moves; only its place is told anew."""

from __future__ import annotations

import math
import os
from bisect import bisect_right
from dataclasses import replace
from typing import NamedTuple

from anyshard._formats.dcp.items import METADATA
from anyshard._formats.importing.file_source import FilePiece, StoredTensor
from anyshard._formats.pytorch.allow_list import BUILDERS
from anyshard._formats.pytorch.inert import Instance, expect, expect_counts
from anyshard._formats.pytorch.unpickle import unpickle
from anyshard._layout.copies import Placement
from anyshard._layout.integers import Shape, c_strides
from anyshard._layout.region import Region, subrange
from anyshard._sources.problems import as_source, malformed
from anyshard._storage import files

_ORIGINAL_SHAPE = "nd_reformulated_orig_global_shape"


def flattened_shapes(folder: str) -> dict[str, Shape]:
    """Up to 0.13, Megatron notes in DCP's metadata the true shape of each flattened tensor."""
    with as_source(path := os.path.join(folder, METADATA)):
        data = files.read_small(path, 2**32)
        if _ORIGINAL_SHAPE.encode() not in data:
            return {}
        metadata = expect(unpickle(data, BUILDERS)[0], Instance, "its content")
        notes = expect(metadata.state.get("mcore_data", {}), dict, "'mcore_data'")
        return {
            key: expect_counts(note[_ORIGINAL_SHAPE], "a shape")
            for key, note in notes.items()
            if isinstance(note, dict) and _ORIGINAL_SHAPE in note
        }


def unflattened(stored: StoredTensor, shape: Shape) -> StoredTensor:
    """From a tensor whose last axis runs through one shard, and whose others count the shards."""
    counts, length = stored.shape[:-1], math.prod(stored.shape[-1:])
    box = [extent // max(count, 1) for extent, count in zip(shape, counts, strict=False)]
    if (
        len(stored.shape) != len(shape) + 1
        or math.prod(box) != length
        or math.prod(shape) != math.prod(stored.shape)
    ):
        raise malformed(f"with the shape {stored.shape}, it is not {shape} flattened")
    pieces = []
    for piece in stored.pieces:
        if not (region := piece.placement.region).size:
            continue
        if region.size != region.shape[-1]:
            raise malformed("it is flattened, and one of its chunks spans several shards")
        *index, start = [dimension[0][0] for dimension in region.intervals]
        shard = Region([(at * size, at * size + size) for at, size in zip(index, box, strict=True)])
        run = _FlatRun(start, start + region.size, piece.placement.offset, piece)
        pieces.append(run.placed(shard, 0))
    return replace(stored, shape=shape, pieces=tuple(pieces))


class _FlatRun(NamedTuple):
    """Elements `start` to `stop` of a sequence, the first of which is at byte `offset`."""

    start: int
    stop: int
    offset: int
    piece: FilePiece

    def placed(self, box: Region, first: int) -> FilePiece:
        """Its share of `box`, whose elements lie in the sequence from `first` on."""
        (step,) = self.piece.placement.strides[-1:]
        share = subrange(box, max(self.start - first, 0), min(self.stop - first, box.size))
        offset = self.offset + (first - self.start) * step
        return self.piece._replace(placement=Placement(share, offset, c_strides(box.shape, step)))


class FlatTensor:
    """A tensor of one dimension, from which others are cut."""

    def __init__(self, stored: StoredTensor) -> None:
        self.dtype, (self.size,) = stored.dtype, stored.shape
        self._runs = []
        for piece in stored.pieces:
            region, offset, (step,) = piece.placement
            if region.size:
                start = region.intervals[0][0][0] + region.flat[0]
                offset += region.flat[0] * step
                self._runs.append(_FlatRun(start, start + region.size, offset, piece))
        self._runs.sort(key=lambda run: run.start)
        self.starts = [run.start for run in self._runs]  # of its chunks

    def pieces(self, box: Region, first: int) -> list[FilePiece]:
        """Those of `box`, whose elements lie here from `first` on."""
        low, high = (bisect_right(self.starts, at) for at in (first, first + box.size - 1))
        return [run.placed(box, first) for run in self._runs[low - 1 : high]]

    def cut(self, start: int, stop: int) -> StoredTensor:
        pieces = self.pieces(Region([(0, stop - start)]), start)
        return StoredTensor((stop - start,), self.dtype, tuple(pieces))
