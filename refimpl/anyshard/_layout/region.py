"""Regions: the one form that every layout resolves to (spec/layouts.md, "Regions")."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, repeat
from typing import Any

from anyshard import _limits
from anyshard._errors import Code, Error
from anyshard._layout.integers import Shape, integer, integers, unravel

Interval = tuple[int, int]
Intervals = tuple[Interval, ...]
Box = tuple[Interval, ...]


class Region:
    """Some elements of a tensor, in an order.

    Each dimension has a list of half-open intervals, or a single `(start, stop)`. The region is
    the C-order product of the dimensions, cut down to the positions in `flat` if that is given.

        Region([[(0, 2), (4, 6)], (0, 3)])      # rows 0, 1, 4, 5 of three columns
        Region([(0, 4), (0, 3)], flat=(5, 12))  # the last seven elements of a 4 x 3 tensor

    Attributes:
        intervals: for each dimension, its intervals.
        shape: that of the product, before `flat` applies.
        flat, size: the positions that it takes of the product, and how many those are.
    """

    __slots__ = ("_hash", "flat", "intervals", "shape", "size")

    intervals: tuple[Intervals, ...]
    flat: Interval
    shape: Shape
    size: int
    _hash: int

    def __init__(self, intervals: Iterable[Any], flat: Sequence[int] | None = None) -> None:
        self._set(tuple(map(_dimension, intervals)), None if flat is None else _interval(flat))
        _limits.check("the number of dimensions", len(self.shape), _limits.DIMENSIONS)
        if self.flat[1] > math.prod(self.shape):  # LAY-11
            raise Error(Code.INVALID_LAYOUT, f"the flat range of {self} runs past its end")

    def _set(self, intervals: tuple[Intervals, ...], flat: Interval | None) -> None:
        self.intervals = intervals
        self.shape = tuple([total_length(dimension) for dimension in intervals])
        self.flat = (0, math.prod(self.shape)) if flat is None else flat
        self.size = self.flat[1] - self.flat[0]
        self._hash = hash((intervals, self.flat))

    @classmethod
    def _unchecked(cls, intervals: tuple[Intervals, ...], flat: Interval | None = None) -> Region:
        region = cls.__new__(cls)
        region._set(intervals, flat)
        return region

    @property
    def is_flat(self) -> bool:
        """Whether the flat range leaves out part of the product."""
        return self.size != math.prod(self.shape)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Region):
            return NotImplemented
        return self.flat == other.flat and self.intervals == other.intervals

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        flat = f", flat={self.flat}" if self.is_flat else ""
        return f"Region({[list(dimension) for dimension in self.intervals]}{flat})"


@lru_cache(maxsize=4096)
def whole(shape: Shape) -> Region:
    return Region._unchecked(tuple(((0, extent),) if extent else () for extent in shape))


def subrange(region: Region, start: int, stop: int) -> Region:
    """The elements of `region` at its positions `start` to `stop`."""
    if stop - start == region.size:
        return region
    first = region.flat[0]
    return Region._unchecked(region.intervals, (first + start, first + stop))


def as_region(selection: Any, shape: Shape) -> Region:
    """A Region, or a NumPy-style index of slices, integers and lists of slices, within `shape`."""
    if isinstance(selection, Region):
        check_within(selection, shape)
        return selection
    if (plain := _of_plain_slices(selection, shape)) is not None:
        return plain
    index = list(selection) if isinstance(selection, tuple) else [selection]
    at = next((dim for dim, item in enumerate(index) if item is ...), len(index))
    index[at : at + 1] = [slice(None)] * (len(shape) - len(index) + (at < len(index)))
    if len(index) != len(shape):
        raise Error(Code.INVALID_LAYOUT, f"{selection!r} has more dimensions than shape {shape}")
    region = Region(
        [_select(choice, extent) for choice in (item if isinstance(item, list) else [item])]
        for item, extent in zip(index, shape, strict=True)
    )
    check_within(region, shape)
    return region


def plain_box(box: Sequence[Interval], shape: Shape) -> Region | None:
    """The usual region, quickly: in each dimension, one interval with elements, within `shape`.

    None for anything else, which `Region` and `check_within` then accept or refuse.
    """
    if len(box) != len(shape):
        return None
    intervals, lengths = [*whole(shape).intervals], [*shape]
    for dim, (start, stop) in enumerate(box):
        if not (type(start) is type(stop) is int and 0 <= start < stop <= shape[dim]):
            return None
        if stop - start < shape[dim]:
            intervals[dim], lengths[dim] = ((start, stop),), stop - start
    # Thousands of regions then share most of their tuples, which spares Python's collector.
    like, region = whole(tuple(lengths)), Region.__new__(Region)
    region.shape, region.flat, region.size = like.shape, like.flat, like.size
    region.intervals = tuple(intervals)
    region._hash = hash((region.intervals, region.flat))
    return region


@lru_cache(maxsize=4096)
def check_within(region: Region, shape: Shape) -> None:
    if len(region.shape) != len(shape) or any(  # LAY-11
        stop > extent
        for dimension, extent in zip(region.intervals, shape, strict=True)
        for _, stop in dimension
    ):
        raise Error(Code.INVALID_LAYOUT, f"{region} does not lie within shape {shape}")


def total_length(intervals: Intervals) -> int:
    return sum([stop - start for start, stop in intervals])


def merge_intervals(intervals: Iterable[Interval]) -> Intervals:
    """The same sequence of indices, with no interval empty and none continuing the one before."""
    result: list[Interval] = []
    for start, stop in intervals:
        if start >= stop:
            continue
        if result and result[-1][1] == start:
            result[-1] = (result[-1][0], stop)
        else:
            result.append((start, stop))
    return tuple(result)


def slice_intervals(intervals: Intervals, start: int, stop: int) -> Iterator[Interval]:
    """The intervals that hold positions `start` to `stop` of the sequence `intervals`."""
    position = 0
    for low, high in intervals:
        if position >= stop:
            return
        first, last = max(start - position, 0), min(stop - position, high - low)
        if first < last:
            yield low + first, low + last
        position += high - low


def flat_boxes(shape: Sequence[int], start: int, stop: int) -> list[Box]:
    """Cut a C-order range of `shape` into at most 2 * ndim - 1 boxes, in order."""
    if start >= stop:
        return []
    if not shape:
        return [()]
    inner = shape[1:]
    row = math.prod(inner)
    (first, head), (last, tail) = divmod(start, row), divmod(stop, row)
    if first == last:
        return [((first, first + 1), *box) for box in flat_boxes(inner, head, tail)]
    boxes: list[Box] = []
    if head:
        boxes += [((first, first + 1), *box) for box in flat_boxes(inner, head, row)]
        first += 1
    if first < last:
        boxes.append(((first, last), *[(0, extent) for extent in inner]))
    return boxes + [((last, last + 1), *box) for box in flat_boxes(inner, 0, tail)]


def products(region: Region) -> list[tuple[Intervals, ...]]:
    """`region` as a few plain products of intervals, which need no flat range."""
    if region.size and not region.is_flat:
        return [region.intervals]
    return [
        tuple(
            tuple(slice_intervals(dim, *span))
            for dim, span in zip(region.intervals, box, strict=True)
        )
        for box in flat_boxes(region.shape, *region.flat)
    ]


def index_at(region: Region, position: int) -> tuple[int, ...]:
    """The tensor index of the element at `position` in `region`."""
    digits = unravel(region.flat[0] + position, region.shape)
    return tuple(
        next(slice_intervals(dimension, digit, digit + 1))[0]
        for dimension, digit in zip(region.intervals, digits, strict=True)
    )


def _of_plain_slices(selection: Any, shape: Shape) -> Region | None:
    box = [*zip(repeat(0), shape)]
    for dim, item in enumerate(selection if type(selection) is tuple else (selection,)):
        if type(item) is int and dim < len(box):
            box[dim] = item, item + 1
        elif type(item) is slice and item.step is None and dim < len(box):
            start, stop = item.start, item.stop
            box[dim] = 0 if start is None else start, shape[dim] if stop is None else stop
        else:
            return None
    return plain_box(box, shape)


def _interval(pair: Any) -> Interval:
    bounds = integers(pair, "an interval")
    if len(bounds) != 2 or bounds[0] > bounds[1]:  # LAY-11
        raise Error(Code.INVALID_LAYOUT, f"an interval is (start, stop) in order, not {pair!r}")
    return bounds


def _dimension(given: Any) -> Intervals:
    match given:  # The usual forms, quickly.
        case (int(start), int(stop)) | [(int(start), int(stop))] if (
            type(start) is type(stop) is int and 0 <= start < stop <= _limits.INTEGER
        ):
            return ((start, stop),)
    if not isinstance(given, Iterable):
        raise Error(Code.INVALID_LAYOUT, f"a region's dimension lists intervals, not {given!r}")
    items = list(given)
    pairs = [items] if items and not isinstance(items[0], Iterable) else items
    intervals = merge_intervals(map(_interval, pairs))
    for before, after in pairwise(sorted(intervals)):
        if after[0] < before[1]:  # LAY-11
            raise Error(Code.INVALID_LAYOUT, f"intervals {before} and {after} of a region overlap")
    return intervals


def _select(choice: Any, extent: int) -> Interval:
    """Like NumPy indexing, but a bound past the end is kept so that it is refused, not clipped."""

    def position(value: Any) -> int:
        index = integer(value, "an index", least=-extent)
        return index + extent if index < 0 else index

    if not isinstance(choice, slice):
        return position(choice), position(choice) + 1
    if choice.step not in (None, 1):
        raise Error(Code.INVALID_LAYOUT, f"a region's slices take no step, as {choice} does")
    return position(choice.start or 0), extent if choice.stop is None else position(choice.stop)
