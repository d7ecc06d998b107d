"""From (shape, layout, rank) to what the rank holds: push a view through the steps."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from anyshard._errors import Code, Error
from anyshard._layout.integers import Shape, c_strides, unravel
from anyshard._layout.region import (
    Interval,
    Intervals,
    Region,
    merge_intervals,
    slice_intervals,
    total_length,
    whole,
)
from anyshard._layout.steps import Flatten, Member, Own, Pad, Split, Step, padded_extent

if TYPE_CHECKING:
    from anyshard._layout.layout import Layout, Mesh


class View(NamedTuple):
    """A rank's local array: which elements it has, and where they sit among the padding.

    The region's product fills the low corner of `box`, and the rest of the box is padding. A flat
    array holds the positions `window` of the box in C order, then more padding.
    """

    region: Region
    shape: Shape
    box: Shape
    window: Interval | None

    @classmethod
    def of(cls, region: Region) -> View:
        if region.is_flat:
            return cls(region, (region.size,), region.shape, region.flat)
        return cls(region, region.shape, region.shape, None)

    @classmethod
    def whole(cls, shape: Shape) -> View:
        return _whole_view(shape)

    @property
    def is_padded(self) -> bool:
        return math.prod(self.shape) != self.region.size


@lru_cache(maxsize=4096)
def _whole_view(shape: Shape) -> View:
    return View(whole(shape), shape, shape, None)


class Extent(NamedTuple):
    """One dimension of a view. The intervals ascend, and padding only ever follows them."""

    intervals: Intervals
    length: int

    @classmethod
    def of(cls, length: int) -> Extent:
        return cls(((0, length),) if length else (), length)

    def cut(self, ranges: Sequence[Interval]) -> Extent:
        kept = merge_intervals(
            part for span in ranges for part in slice_intervals(self.intervals, *span)
        )
        return Extent(kept, total_length(tuple(ranges)))

    def count_below(self, index: int) -> int:
        return sum([max(min(stop, index) - start, 0) for start, stop in self.intervals])


class Partial(NamedTuple):
    """A view after some of the steps. Once `flat` is set, the steps act on it alone."""

    dims: tuple[Extent, ...]
    flat: Extent | None = None

    @classmethod
    def of(cls, shape: Shape) -> Partial:
        return cls(tuple(map(Extent.of, shape)))

    @property
    def box(self) -> Shape:
        return tuple([extent.length for extent in self.dims])

    def extent(self, dim: int) -> Extent:
        return self.dims[dim] if self.flat is None else self.flat

    def with_extent(self, dim: int, extent: Extent) -> Partial:
        if self.flat is not None:
            return Partial(self.dims, extent)
        dims = list(self.dims)
        dims[dim] = extent
        return Partial(tuple(dims))

    def after(self, step: Split | Pad | Flatten, mesh: Mesh, cut: int = 0) -> Partial:
        if isinstance(step, Flatten):
            return Partial(self.dims, Extent.of(math.prod(self.box)))
        extent, size = self.extent(step.dim), mesh._size_of(step.axes)
        if isinstance(step, Pad):
            length = padded_extent(extent.length, step.multiple, step.per_rank, size)
            return self.with_extent(step.dim, Extent(extent.intervals, length))
        ranges = step.ranges(extent.length, step.cut_count(size), cut)
        return self.with_extent(step.dim, extent.cut(ranges))

    def finished(self) -> View:
        intervals, box = tuple([extent.intervals for extent in self.dims]), self.box
        if self.flat is None:
            return View(Region._unchecked(intervals), box, box, None)
        window = self.flat.intervals[0] if self.flat.intervals else (0, 0)
        real = tuple(map(total_length, intervals))
        flat = (_real_before(window[0], box, real), _real_before(window[1], box, real))
        return View(Region._unchecked(intervals, flat), (self.flat.length,), box, window)


def empty_view(shape: Shape) -> View:
    """The view of a rank that is not among the holders: an array of shape (0,)."""
    return View(Region._unchecked(whole(shape).intervals, (0, 0)), (0,), shape, (0, 0))


@lru_cache(maxsize=16384)
def view_on_rank(shape: Shape, layout: Layout, rank: int) -> View:
    check_fit(shape, layout)
    cuts = cuts_of(layout, rank)
    if cuts is None:
        return empty_view(shape)
    view, remaining = Partial.of(shape), iter(cuts)
    for step in layout.steps:
        if isinstance(step, Member):
            view = view.with_extent(0, view.extent(0).cut([step.buffer._held(step.index, rank)]))
        elif not isinstance(step, Own):
            view = view.after(step, layout.mesh, next(remaining) if isinstance(step, Split) else 0)
    return view.finished()


@lru_cache(maxsize=16384)
def cuts_of(layout: Layout, rank: int) -> tuple[int, ...] | None:
    """The number of the cut that `rank` takes at each split and member step, if it is a holder."""
    mesh = layout.mesh
    coordinates = mesh.coordinates(rank)
    if coordinates is None:
        return None
    cuts = []
    for step in layout.steps:
        if isinstance(step, Own):
            if mesh._along(step.axes, coordinates) not in step.indices:
                return None
        elif isinstance(step, Split | Member):
            sharing = mesh._size_of(step.axes) // cut_count(step, mesh)
            cuts.append(mesh._along(step.axes, coordinates) // sharing)
    return tuple(cuts)


def cut_count(step: Split | Member, mesh: Mesh) -> int:
    size = mesh._size_of(step.axes)
    return step.cut_count(size) if isinstance(step, Split) else size


@lru_cache(maxsize=16384)
def check_fit(shape: Shape, layout: Layout) -> None:
    """Refuse a layout that does not fit `shape` on every one of its ranks."""
    ndim = len(shape)
    for step in layout.steps:
        if isinstance(step, Flatten):
            ndim = 1
        elif isinstance(step, Split | Pad) and not -ndim <= step.dim < ndim:  # LAY-7
            raise Error(
                Code.INVALID_LAYOUT,
                f"{layout} names dimension {step.dim}, but shape {shape} has {ndim} at that step",
            )
        elif isinstance(step, Member):
            member = step.buffer.members[step.index]
            if (shape, layout.mesh, layout.steps[:-1]) != (  # LAY-9
                member.shape,
                member.layout.mesh,
                member.layout.steps,
            ):
                raise Error(
                    Code.INVALID_LAYOUT,
                    f"buffer {step.buffer.name!r} has member {member.name!r} as shape"
                    f" {member.shape} in {member.layout}, not shape {shape} in {layout}",
                )
    _check_extents(shape, layout)


def _check_extents(shape: Shape, layout: Layout) -> None:
    """Follow the distinct local shapes, which are few, as far as the last step that can refuse."""
    steps = list(layout.steps)
    while steps and not (isinstance(steps[-1], Split) and steps[-1].can_refuse):
        steps.pop()
    shapes: Iterable[Shape] = [shape]
    for number, step in enumerate(steps, start=1):
        if isinstance(step, Split):
            for local in shapes:
                step.check_extent(local[step.dim], cut_count(step, layout.mesh))
        if number < len(steps):
            shapes = {
                after for local in shapes for after in _shapes_after(local, step, layout.mesh)
            }


def _shapes_after(shape: Shape, step: Step, mesh: Mesh) -> Iterable[Shape]:
    if isinstance(step, Own | Member):
        return [shape]
    if isinstance(step, Flatten):
        return [(math.prod(shape),)]
    view = Partial.of(shape)
    cuts = cut_count(step, mesh) if isinstance(step, Split) else 1
    if isinstance(step, Split) and not isinstance(step.rule, str):
        one_of_each = {size: cut for cut, size in enumerate(step.rule)}
        return [view.after(step, mesh, cut).box for cut in one_of_each.values()]

    def shape_at(cut: int) -> Shape:
        return view.after(step, mesh, cut).box

    # Under a rule, no cut is longer than the one before it, so bisection finds each length.
    shapes, cut = [], 0
    while cut < cuts:
        shapes.append(shape_at(cut))
        cut = bisect_left(range(cuts), True, cut + 1, key=lambda at: shape_at(at) != shapes[-1])
    return shapes


def _real_before(position: int, box: Shape, real: Shape) -> int:
    """How many of the first `position` elements of `box` are not padding."""
    if box == real or not position:
        return position
    count = 0
    for digit, extent, stride in zip(unravel(position, box), real, c_strides(real), strict=True):
        count += min(digit, extent) * stride
        if digit >= extent:
            break
    return count
