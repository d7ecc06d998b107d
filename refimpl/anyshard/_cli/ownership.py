"""Which rank stores which elements of a tensor, on a grid small enough to draw."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anyshard._documents.catalog import Explicit, TensorInfo
from anyshard._dtypes import Array
from anyshard._engine.reader import SaveReader
from anyshard._layout.holders import replica_count, stored_pieces
from anyshard._layout.layout import Layout
from anyshard._layout.region import Region, products


@dataclass(frozen=True)
class OwnershipMap:
    """The tensor as a matrix: its last dimension across, and all the others down.

    A cell shows the owner of the element in its middle.
    """

    info: TensorInfo
    pieces: Sequence[tuple[int, Region]]

    @classmethod
    def of(cls, reader: SaveReader, name: str) -> OwnershipMap:
        info = reader.tensor(name)
        if isinstance(info.layout, Layout):
            pieces = stored_pieces(info.shape, info.layout, info.replica)
            return cls(info, sorted(pieces, key=lambda piece: piece[0]))
        if isinstance(info.layout, Explicit):
            return cls(info, reader.explicit_pieces(info))
        base = reader.base()
        assert base is not None
        return cls.of(base, info.name)

    @property
    def extents(self) -> tuple[int, int]:
        *others, last = self.info.shape or (1,)
        return math.prod(others), last

    @property
    def replicas(self) -> int:
        return replica_count(self.info.layout) if isinstance(self.info.layout, Layout) else 1

    def owners(self, most_rows: int, most_columns: int) -> Array:
        height, width = self.extents
        positions = _middles(height, most_rows)[:, None] * width + _middles(width, most_columns)
        index = np.unravel_index(positions, self.info.shape) if self.info.shape else ()
        owners = np.full(positions.shape, -1)
        for rank, region in self.pieces:
            for product in products(region):
                inside = np.ones(positions.shape, bool)
                for at, intervals in zip(index, product, strict=True):
                    inside &= np.searchsorted(np.ravel(sorted(intervals)), at, "right") % 2 == 1
                owners[inside] = rank
        return owners


def describe_region(region: Region) -> str:
    dims = ("+".join(f"{start}:{stop}" for start, stop in dim) for dim in region.intervals)
    return f"[{', '.join(dims)}]" + (" flat {}:{}".format(*region.flat) if region.is_flat else "")


def _middles(extent: int, most: int) -> Array:
    cells = min(extent, most)
    return np.array([(2 * cell + 1) * extent // (2 * cells) for cell in range(cells)], np.int64)
