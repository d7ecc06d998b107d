"""Which rank stores which elements of a tensor, as rectangles in a plane through it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

from anyshard._cli.notation import axes_text, layout_text, shape_text
from anyshard._documents.catalog import Explicit, TensorInfo
from anyshard._dtypes import name_of
from anyshard._errors import printable
from anyshard._layout.holders import replica_count, replica_sets, stored_pieces
from anyshard._layout.layout import Layout
from anyshard._layout.region import Interval, Intervals, Region, products
from anyshard._read.save_reader import SaveReader
from anyshard._sources.source import Source
from anyshard._state.names import require_tensor

Colour = tuple[int, int, int]

_FEW_COLOURS = (
    *((141, 211, 199), (253, 180, 98), (190, 186, 218), (251, 128, 114)),
    *((128, 177, 211), (179, 222, 105), (252, 205, 229), (255, 237, 111)),
)  # from ColorBrewer's Set3, by Cynthia Brewer
_RAMP = ((110, 160, 220), (141, 211, 199), (255, 237, 111), (251, 128, 114))


class Rectangle(NamedTuple):
    rank: int
    rows: Interval
    columns: Interval


@dataclass(frozen=True)
class OwnershipMap:
    info: TensorInfo
    pieces: Sequence[tuple[int, Region]]

    @classmethod
    def of(cls, reader: Source, name: str, path: str) -> OwnershipMap:
        info = require_tensor(reader.catalog, name, path)
        if isinstance(info.layout, Layout):
            pieces = list(stored_pieces(info.shape, info.layout, info.replica))
        elif isinstance(info.layout, Explicit):
            pieces = list(reader.explicit_pieces(info))
        else:
            base = reader.base() if isinstance(reader, SaveReader) else None
            assert base is not None
            return cls.of(base, info.name, base.store.location)
        return cls(info, sorted(pieces, key=lambda piece: piece[0]))

    @cached_property
    def dims(self) -> list[int]:
        """The two dimensions to draw, or fewer if it has fewer: the first that are cut."""
        shape = self.info.shape
        by_interest = sorted(range(len(shape)), key=lambda d: (d not in self._cut, shape[d] == 1))
        return sorted(by_interest[:2])

    @property
    def extents(self) -> tuple[int, int]:
        """Rows and columns. A vector is one row."""
        *_, rows, columns = (1, 1, *(self.info.shape[dim] for dim in self.dims))
        return rows, columns

    @cached_property
    def rectangles(self) -> list[Rectangle]:
        """They tile the plane, which lies at index 0 of the other dimensions."""
        found = []
        others = [dim for dim in range(len(self.info.shape)) if dim not in self.dims]
        for rank, box in self._boxes:
            if all(min(box[dim])[0] == 0 for dim in others):
                *_, rows, columns = (((0, 1),), ((0, 1),), *(box[dim] for dim in self.dims))
                found += [Rectangle(rank, *spans) for spans in product(rows, columns)]
        return found

    @cached_property
    def colours(self) -> dict[int, Colour]:
        """A colour for each of a few ranks, and a ramp from first to last for many."""
        ranks = sorted({rank for rank, _ in self.pieces})
        if len(ranks) <= len(_FEW_COLOURS):
            return dict(zip(ranks, _FEW_COLOURS, strict=False))
        return {rank: _on_ramp(number / len(ranks)) for number, rank in enumerate(ranks)}

    def replicas(self) -> dict[int, list[int]]:
        """For each rank that stores a piece, the others that held it."""
        if not isinstance(self.info.layout, Layout):
            return {}
        sets = replica_sets(self.info.layout).tolist()
        return {holders.pop(self.info.replica): holders for holders in sets}

    def caption(self) -> Iterator[str]:
        info, layout = self.info, self.info.layout
        yield f"{printable(info.name)}: {shape_text(info.shape)}, {name_of(info.dtype)}"
        mesh = f"mesh {axes_text(layout.mesh)}: " if isinstance(layout, Layout) else ""
        yield printable(mesh + layout_text([layout]))
        if isinstance(layout, Layout) and (count := replica_count(layout)) > 1:
            yield f"{count:,} ranks held each piece. This shows the one that stores it."
        if len(info.shape) > 2 and self.pieces:
            index = [":" if dim in self.dims else "0" for dim in range(len(info.shape))]
            alike = "" if self._cut - set(self.dims) else ", and every other is the same"
            yield f"This is the slice [{', '.join(index)}]{alike}."

    @cached_property
    def _boxes(self) -> list[tuple[int, tuple[Intervals, ...]]]:
        return [(rank, box) for rank, region in self.pieces for box in products(region)]

    @cached_property
    def _cut(self) -> set[int]:
        return {
            dim
            for _, box in self._boxes
            for dim, extent in enumerate(self.info.shape)
            if box[dim] != ((0, extent),)
        }


def _on_ramp(position: float) -> Colour:
    stop, share = divmod(position * (len(_RAMP) - 1), 1)
    ends = zip(_RAMP[int(stop)], _RAMP[int(stop) + 1], strict=True)
    red, green, blue = (round(low + (high - low) * share) for low, high in ends)
    return red, green, blue
