"""Cut a tensor into boxes or runs, each of which is contiguous in C order."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from anyshard._layout.integers import Shape, ceil_div
from anyshard._layout.region import Region, subrange


def box_shape(shape: Shape, most_elements: int) -> Shape:
    """Whole trailing dimensions, and then cuts as equal as can be. No extent is 0."""
    extents: list[int] = []
    room = max(most_elements, 1)
    for extent in reversed(shape):
        extent = max(extent, 1)
        extents.append(ceil_div(extent, ceil_div(extent, room)))
        room = max(room // extent, 1)
    return tuple(extents[::-1])


def grid_indexes(shape: Shape, box: Shape) -> Iterator[tuple[int, ...]]:
    if not all(shape):  # `product` would first list the other ranges, however long.
        return iter(())
    return product(*(range(ceil_div(n, step)) for n, step in zip(shape, box, strict=True)))


def runs(region: Region, most_elements: int) -> Iterator[Region]:
    """A region's elements in order, so many at a time."""
    for start in range(0, region.size, most_elements):
        yield subrange(region, start, min(start + most_elements, region.size))


def box_at(shape: Shape, box: Shape, index: tuple[int, ...]) -> Region:
    return Region(
        (at * step, min((at + 1) * step, extent))
        for at, step, extent in zip(index, box, shape, strict=True)
    )
