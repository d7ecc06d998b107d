"""Which ranks hold a tensor, which of them store it, and which store a wanted region."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from anyshard._layout.integers import Shape, c_strides
from anyshard._layout.layout import Layout, Mesh
from anyshard._layout.region import Box, Interval, Region, products
from anyshard._layout.steps import Axes, Member, Own, Split
from anyshard._layout.view import Partial, cut_count, cuts_of, view_on_rank

Ranks = NDArray[np.int64]


@lru_cache(maxsize=4096)
def holder_grid(layout: Layout) -> Ranks:
    """The holders' ranks, indexed by their cut at each split and member step, then by replica."""
    owns = tuple(step for step in layout.steps if isinstance(step, Own))
    cuts = tuple(
        (step.axes, cut_count(step, layout.mesh))
        for step in layout.steps
        if isinstance(step, Split | Member)
    )
    return _grid(layout.mesh, owns, cuts)


def replica_sets(layout: Layout) -> Ranks:
    """One row per piece, listing the ranks that hold it in the order of their replica numbers."""
    grid = holder_grid(layout)
    return grid.reshape(-1, grid.shape[-1])


@lru_cache(maxsize=4096)
def replica_count(layout: Layout) -> int:
    """Worked out without the grid, so that opening a checkpoint costs nothing per rank."""
    count = layout.mesh.size
    for step in layout.steps:
        if isinstance(step, Own):
            count = count // layout.mesh._size_of(step.axes) * len(step.indices)
        elif isinstance(step, Split | Member):
            count //= cut_count(step, layout.mesh)
    return count


@lru_cache(maxsize=16384)
def replica_number(layout: Layout, rank: int) -> int | None:
    """Which replica of its piece `rank` holds, or None if it is not a holder."""
    cuts = cuts_of(layout, rank)
    return None if cuts is None else int(np.argmax(holder_grid(layout)[cuts] == rank))


def stored_pieces(shape: Shape, layout: Layout, replica: int) -> Iterator[tuple[int, Region]]:
    """Every rank that stores elements of the tensor, with its region."""
    for rank in replica_sets(layout)[:, replica].tolist():
        if (region := view_on_rank(shape, layout, rank).region).size:
            yield rank, region


@lru_cache(maxsize=4096)
def pieces_near(
    shape: Shape, layout: Layout, replica: int, wanted: Region
) -> tuple[tuple[int, Region], ...]:
    """The stored pieces that may meet `wanted`: all that do, and few that do not.

    Each step is bisected, so the cost follows the answer and not the size of the mesh.
    """
    storers = holder_grid(layout)[..., replica]
    ranks: set[int] = set()
    for product in products(wanted):
        hull = tuple((min(dim)[0], max(dim)[1]) for dim in product)
        ranks.update(_search(Partial.of(shape), layout, 0, storers, hull))
    pieces = ((rank, view_on_rank(shape, layout, rank).region) for rank in sorted(ranks))
    return tuple(piece for piece in pieces if piece[1].size)


def _search(view: Partial, layout: Layout, first: int, ranks: Ranks, hull: Box) -> Iterator[int]:
    """Apply the steps from number `first` on, following only the cuts that reach into `hull`."""
    mesh = layout.mesh
    for number, step in enumerate(layout.steps[first:], start=first):
        if isinstance(step, Split):
            wanted = _positions(view, step.dim, hull)
            for cut in step.cuts_over(view.extent(step.dim).length, len(ranks), wanted):
                yield from _search(
                    view.after(step, mesh, cut), layout, number + 1, ranks[cut], hull
                )
            return
        if isinstance(step, Member):
            wanted = _positions(view, 0, hull)
            if wanted[0] < wanted[1]:
                cuts = step.buffer._cuts_over(step.index, int(ranks[0]), wanted)
                yield from ranks[cuts.start : cuts.stop].tolist()
            return
        if not isinstance(step, Own):
            view = view.after(step, mesh)
    yield int(ranks)


def _positions(view: Partial, dim: int, hull: Box) -> Interval:
    """The range of positions along `dim` of the view within which its share of `hull` lies."""
    spans = [
        (extent.count_below(start), extent.count_below(stop))
        for extent, (start, stop) in zip(view.dims, hull, strict=True)
    ]
    if any(start == stop for start, stop in spans):
        return 0, 0
    if view.flat is None:
        return spans[dim]
    strides = c_strides(view.box)
    first = sum(start * stride for (start, _), stride in zip(spans, strides, strict=True))
    last = sum((stop - 1) * stride for (_, stop), stride in zip(spans, strides, strict=True))
    return view.flat.count_below(first), view.flat.count_below(last + 1)


@lru_cache(maxsize=256)
def _grid(mesh: Mesh, owns: tuple[Own, ...], cuts: tuple[tuple[Axes, int], ...]) -> Ranks:
    names = list(mesh.axes)
    groups = [own.axes for own in owns] + [axes for axes, _ in cuts]
    named = [name for axes in groups for name in axes]
    order = [names.index(name) for name in dict.fromkeys(named + names)]
    positions = np.arange(mesh.size).reshape(list(mesh.axes.values())).transpose(order)

    # One dimension per own step, two per cutting step (its cut, and who shares it), then the rest.
    shape = [mesh._size_of(own.axes) for own in owns]
    for axes, count in cuts:
        shape += [count, mesh._size_of(axes) // count]
    positions = positions.reshape([*shape, -1])
    for dim, own in enumerate(owns):
        positions = positions.take(own.indices, axis=dim)
    positions = np.moveaxis(positions, range(len(owns), len(shape), 2), range(len(cuts)))
    grid = np.sort(positions.reshape([*(count for _, count in cuts), -1]))
    grid = grid if mesh.ranks is None else np.array(mesh.ranks)[grid]
    grid.flags.writeable = False
    return grid
