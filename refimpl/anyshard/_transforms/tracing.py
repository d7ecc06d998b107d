"""From a wanted region of an expression to the stored regions behind it. No I/O.

A region is a few walks: strided sets of indexes, each step of which also has a stride in the
wanted buffer. A walk is pushed down through the expression, and cut where it must be.
A model's layers are alike, so the results that depend only on shapes are cached.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, product
from operator import mul
from typing import NamedTuple

from anyshard._layout.copies import Copy, Placement, simplified
from anyshard._layout.integers import Shape, c_strides, unravel
from anyshard._layout.region import (
    Box,
    Intervals,
    Region,
    flat_boxes,
    merge_intervals,
    slice_intervals,
)
from anyshard._transforms.expressions import (
    Expression,
    Joined,
    Permuted,
    Reshaped,
    Sliced,
    Stored,
    ranges_in,
)


class _Leg(NamedTuple):
    extent: int
    step: int  # in indexes
    stride: int  # in bytes of the target


class _Line(NamedTuple):
    """Indexes along one dimension. The legs are nested, outermost first, so the indexes ascend."""

    start: int
    legs: tuple[_Leg, ...]

    @property
    def last(self) -> int:
        return self.start + sum([(extent - 1) * step for extent, step, _ in self.legs])


class _Walk(NamedTuple):
    target: int
    lines: tuple[_Line, ...]  # one for each dimension


class Trace(NamedTuple):
    """A stored tensor's region, and the copy that takes its elements, end to end, to their places.

    With no name, the copy's targets are blank. Most regions lie there at one stride for each
    dimension, and those have a placement too.
    """

    name: str | None
    region: Region
    copy: Copy
    placement: Placement | None


def trace(tensor: Expression, wanted: Placement, itemsize: int) -> list[Trace]:
    """In the order of their first targets."""
    found = [each for walk in _walks_of(wanted) for each in _descend(tensor, walk, itemsize)]
    return sorted(found, key=lambda each: each.copy.target)


@lru_cache(maxsize=256)
def _walks_of(wanted: Placement) -> list[_Walk]:
    def runs(dim: Intervals, span: tuple[int, int], stride: int) -> Iterator[tuple[int, _Line]]:
        position = span[0]
        for start, stop in slice_intervals(dim, *span):
            yield position * stride, _line(start, [_Leg(stop - start, 1, stride)])
            position += stop - start

    return [
        _Walk(wanted.offset + sum([run[0] for run in chosen]), tuple([run[1] for run in chosen]))
        for box in flat_boxes(wanted.region.shape, *wanted.region.flat)
        for chosen in product(*map(runs, wanted.region.intervals, box, wanted.strides))
    ]


def _descend(tensor: Expression, walk: _Walk, itemsize: int) -> Iterator[Trace]:
    target, lines = walk
    match tensor:
        case Permuted(operands=[operand], dims=dims):
            restored = tuple([lines[dims.index(dim)] for dim in range(len(dims))])
            yield from _descend(operand, _Walk(target, restored), itemsize)
        case Sliced(operands=[operand], dim=dim, start=start):
            moved = lines[dim]._replace(start=lines[dim].start + start)
            yield from _descend(operand, _along(walk, dim, 0, moved), itemsize)
        case Joined(operands=parts, dim=dim):
            first, last = lines[dim].start, lines[dim].last
            for part, (low, high) in zip(parts, ranges_in(tensor), strict=True):
                if first < high and low <= last:
                    for offset, line in _within(lines[dim], low, high):
                        yield from _descend(part, _along(walk, dim, offset, line), itemsize)
        case Reshaped(operands=[operand]):
            for each in _before_reshape(walk, tensor.shape, operand.shape):
                yield from _descend(operand, each, itemsize)
        case _:
            name = tensor.name if isinstance(tensor, Stored) else None
            yield Trace(name, *_traced(walk, itemsize))


def _along(walk: _Walk, dim: int, offset: int, line: _Line) -> _Walk:
    return _Walk(walk.target + offset, (*walk.lines[:dim], line, *walk.lines[dim + 1 :]))


def _line(start: int, legs: Sequence[_Leg]) -> _Line:
    """With as few legs as will do."""
    kept: list[_Leg] = []
    for leg in legs:
        if kept and kept[-1][1:] == (leg.extent * leg.step, leg.extent * leg.stride):
            kept[-1] = leg._replace(extent=kept[-1].extent * leg.extent)
        elif leg.extent > 1:
            kept.append(leg)
    return _Line(start, tuple(kept))


def _part_of(line: _Line, box: Box, origin: int = 0) -> tuple[int, _Line]:
    """A range of each leg: how far on its targets start, and its line."""
    pairs = list(zip(line.legs, box, strict=True))
    start = line.start - origin + sum([leg.step * low for leg, (low, _) in pairs])
    legs = [leg._replace(extent=high - low) for leg, (low, high) in pairs]
    return sum([leg.stride * low for leg, (low, _) in pairs]), _line(start, legs)


def _within(line: _Line, low: int, high: int) -> list[tuple[int, _Line]]:
    """The parts of a line from index `low` to `high`, counted from `low`."""
    extents = [leg.extent for leg in line.legs]

    def count_below(index: int) -> int:
        rest, count = index - line.start, 0
        for (extent, step, _), inner in zip(line.legs, c_strides(extents), strict=True):
            digit = min(max(rest, 0) // step, extent - 1)
            rest, count = rest - digit * step, count + digit * inner
        return count + (rest > 0)

    boxes = flat_boxes(extents, count_below(low), count_below(high))
    return [_part_of(line, box, low) for box in boxes]


@lru_cache(maxsize=256)
def _before_reshape(walk: _Walk, new: Shape, old: Shape) -> list[_Walk]:
    while new and new[-1:] == old[-1:]:  # Most reshapes leave the last dimensions alone.
        new, old = new[:-1], old[:-1]
    flat, kept = _flattened(walk.lines[: len(new)], new), walk.lines[len(new) :]
    return [_Walk(start, lines + kept) for start, lines in _unflattened(walk.target, flat, old)]


def _flattened(lines: Sequence[_Line], shape: Shape) -> _Line:
    rows = c_strides(shape)
    legs = [
        leg._replace(step=leg.step * row)
        for line, row in zip(lines, rows, strict=True)
        for leg in line.legs
    ]
    return _line(sum(map(mul, [line.start for line in lines], rows)), legs)


def _unflattened(target: int, flat: _Line, shape: Shape) -> Iterator[_Walk]:
    """Walks over `shape` with the elements at these positions in C order."""
    if not flat.legs:
        yield _Walk(target, tuple([_Line(index, ()) for index in unravel(flat.start, shape)]))
        return
    for offset, outer, inner in _in_rows(flat, math.prod(shape[1:])):
        for walk in _unflattened(target + offset, inner, shape[1:]):
            yield _Walk(walk.target, (outer, *walk.lines))


def _in_rows(flat: _Line, row: int) -> Iterator[tuple[int, _Line, _Line]]:
    """Parts of a line that each take the same positions in some rows: offset, rows, positions."""
    waiting = [(0, flat)]
    while waiting:
        offset, line = waiting.pop()
        number, position = divmod(line.start, row)
        outer = [leg._replace(step=leg.step // row) for leg in line.legs if not leg.step % row]
        inner = _Line(position, tuple([leg for leg in line.legs if leg.step % row]))
        if inner.last < row:
            yield offset, _Line(number, tuple(outer)), inner
        else:
            waiting += [(offset + more, part) for more, part in _cut_at_rows(line, inner, row)]


def _cut_at_rows(line: _Line, inner: _Line, row: int) -> list[tuple[int, _Line]]:
    """One step towards that, for a line whose `inner` legs run past the end of a row."""
    extent, step, stride = leg = inner.legs[0]
    at = line.legs.index(leg)

    def with_legs(skipped: int, *legs: _Leg) -> tuple[int, _Line]:
        kept = [each for each in (*line.legs[:at], *legs, *line.legs[at + 1 :]) if each.extent > 1]
        return skipped * stride, _Line(line.start + skipped * step, tuple(kept))

    period = row // math.gcd(row, step)  # So many steps are a whole number of rows.
    if extent > period and inner.start < step:
        count = extent - extent % period
        rows = _Leg(count // period, period * step, period * stride)
        first = with_legs(0, rows, _Leg(period, step, stride))
    else:
        count = max(extent - 1 - (inner.last - row) // step, 1)
        first = with_legs(0, _Leg(count, step, stride))
    return [first] + [with_legs(count, _Leg(extent - count, step, stride))] * (count < extent)


@lru_cache(maxsize=256)
def _traced(walk: _Walk, itemsize: int) -> tuple[Region, Copy, Placement | None]:
    legs = [leg for line in walk.lines for leg in line.legs]
    extents, strides = [leg.extent for leg in legs], [leg.stride for leg in legs]
    copy = simplified(0, walk.target, itemsize, extents, c_strides(extents, itemsize), strides)
    region = Region._unchecked(tuple(map(_intervals, walk.lines)))
    pairs = (pair for line in walk.lines for pair in pairwise(line.legs))
    if any(outer.stride != inner.extent * inner.stride for outer, inner in pairs):
        return region, copy, None
    dense = c_strides(region.shape, itemsize)
    along = [line.legs[-1].stride if line.legs else dense[n] for n, line in enumerate(walk.lines)]
    return region, copy, Placement(region, walk.target, tuple(along))


def _intervals(line: _Line) -> Intervals:
    legs, width = list(line.legs), 1
    while legs and legs[-1].step == width:
        width *= legs.pop().extent
    steps = product(*[range(0, extent * step, step) for extent, step, _ in legs])
    return merge_intervals([(line.start + at, line.start + at + width) for at in map(sum, steps)])
