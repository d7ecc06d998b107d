"""The copy planner: two placed regions in, a short list of strided byte copies out."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from operator import mul
from typing import NamedTuple

from anyshard._layout.integers import Shape, c_strides
from anyshard._layout.region import Box, Intervals, Region, flat_boxes, slice_intervals, whole
from anyshard._layout.view import View


class Placement(NamedTuple):
    """A region in memory: index `i` of its product is at byte `offset + i . strides`."""

    region: Region
    offset: int
    strides: tuple[int, ...]


class Copy(NamedTuple):
    """For each index of `shape`, copy `width` adjacent bytes. With shape (), it is one memcpy."""

    source: int
    target: int
    width: int
    shape: Shape = ()
    source_strides: tuple[int, ...] = ()
    target_strides: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return self.width * math.prod(self.shape)

    @property
    def source_stop(self) -> int:
        """One past the last source byte, where the source strides are positive."""
        if not self.shape:
            return self.source + self.width
        last = [extent - 1 for extent in self.shape]
        return self.source + _dot(last, self.source_strides) + self.width

    def shifted(self, source: int, target: int) -> Copy:
        return Copy(self.source + source, self.target + target, *self[2:])

    def reversed(self) -> Copy:
        strides = self.target_strides, self.source_strides
        return Copy(self.target, self.source, self.width, self.shape, *strides)


class _Run(NamedTuple):
    """Adjacent tensor indices along one dimension, and where they start in a region's product."""

    start: int
    stop: int
    position: int


def packed_placement(region: Region, itemsize: int, offset: int = 0) -> Placement:
    """The placement of a piece: the region's elements end to end, from byte `offset`."""
    return Placement(region, offset - region.flat[0] * itemsize, c_strides(region.shape, itemsize))


def view_placement(view: View, strides: Sequence[int], offset: int = 0) -> Placement:
    """The placement of a local array of shape `view.shape`, given its byte strides."""
    if view.window is None:
        return Placement(view.region, offset, tuple(strides))
    (stride,) = strides
    return Placement(view.region, offset - view.window[0] * stride, c_strides(view.box, stride))


@lru_cache(maxsize=4096)
def plan_copies(source: Placement, target: Placement, itemsize: int) -> tuple[Copy, ...]:
    """The copies that move each element common to both regions, once."""
    if (plain := _between_rows(source, target, itemsize)) is not None:
        return plain
    copies = []
    for source_runs, target_runs in product(_runs(source.region), _runs(target.region)):
        for common in product(*map(_common, source_runs, target_runs)):
            copies.append(
                simplified(
                    source.offset + _dot([each[0] for each in common], source.strides),
                    target.offset + _dot([each[1] for each in common], target.strides),
                    itemsize,
                    [each[2] for each in common],
                    source.strides,
                    target.strides,
                )
            )
    return _chained(copies)


def inner_padding(view: View, strides: Sequence[int], offset: int, itemsize: int) -> list[Copy]:
    """Copies from a local array that each pack, at byte 0, some padding from before any flatten."""
    real = view.region.shape
    held = Region._unchecked(whole(view.box).intervals, view.window)
    local = view_placement(view._replace(region=held), strides, offset)
    copies = []
    for dim in range(len(real)):
        if real[dim] == view.box[dim]:
            continue
        slab = Region(
            [*((0, n) for n in real[:dim]), (real[dim], view.box[dim])]
            + [(0, n) for n in view.box[dim + 1 :]]
        )
        for copy in plan_copies(local, packed_placement(slab, itemsize), itemsize):
            copies.append(copy._replace(target=0, target_strides=c_strides(copy.shape, copy.width)))
    return copies


def clip(copy: Copy, start: int, stop: int) -> list[Copy]:
    """The part of `copy` whose source lies in bytes `start` to `stop`. The source must ascend."""
    if not copy.shape:
        low, high = max(start, copy.source), min(stop, copy.source + copy.width)
        return [Copy(low, copy.target + low - copy.source, high - low)] if low < high else []
    shape = (*copy.shape, copy.width)
    boxes = flat_boxes(shape, _bytes_before(copy, start), _bytes_before(copy, stop))
    return [_box_of(copy, box) for box in boxes]


def without_gaps(copy: Copy, gap: int) -> Iterator[Copy]:
    """Cut `copy` wherever its ascending source skips `gap` bytes or more."""
    span, widest = copy.width, 0
    for extent, stride in zip(copy.shape[::-1], copy.source_strides[::-1], strict=True):
        widest = max(widest, stride - span)
        span += (extent - 1) * stride
    if widest < gap:
        yield copy
        return
    inner = [(0, extent) for extent in (*copy.shape[1:], copy.width)]
    for row in range(copy.shape[0]):
        yield from without_gaps(_box_of(copy, ((row, row + 1), *inner)), gap)


def _between_rows(source: Placement, target: Placement, itemsize: int) -> tuple[Copy, ...] | None:
    """The usual case, quickly: both are dense, and differ only in their rows and flat ranges."""
    ours, theirs = source.region, target.region
    if not source.strides == target.strides == c_strides(ours.shape, itemsize):
        return None
    if ours.intervals == theirs.intervals:
        ahead = 0  # elements from the start of the source's product to that of the target's
    elif ours.intervals[1:] == theirs.intervals[1:] and all(
        len(each.intervals[0]) == 1 for each in (ours, theirs)
    ):
        ahead = (theirs.intervals[0][0][0] - ours.intervals[0][0][0]) * math.prod(ours.shape[1:])
    else:
        return None
    first = max(ours.flat[0], ahead + theirs.flat[0])
    width = (min(ours.flat[1], ahead + theirs.flat[1]) - first) * itemsize
    starts = source.offset + first * itemsize, target.offset + (first - ahead) * itemsize
    return (Copy(*starts, width),) if width > 0 else ()


def _dot(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(map(mul, index, strides))


def _runs(region: Region) -> list[list[list[_Run]]]:
    """For each box of the region's flat range, the sorted runs along each dimension."""
    return [
        [_runs_along(dim, *span) for dim, span in zip(region.intervals, box, strict=True)]
        for box in flat_boxes(region.shape, *region.flat)
    ]


def _runs_along(intervals: Intervals, position: int, end: int) -> list[_Run]:
    runs = []
    for start, stop in slice_intervals(intervals, position, end):
        runs.append(_Run(start, stop, position))
        position += stop - start
    return sorted(runs)


def _common(source: list[_Run], target: list[_Run]) -> list[tuple[int, int, int]]:
    """Merge two sorted lists of runs into (source position, target position, length)."""
    common, i, j = [], 0, 0
    while i < len(source) and j < len(target):
        ours, theirs = source[i], target[j]
        start, stop = max(ours.start, theirs.start), min(ours.stop, theirs.stop)
        if start < stop:
            common.append(
                (
                    ours.position + start - ours.start,
                    theirs.position + start - theirs.start,
                    stop - start,
                )
            )
        if ours.stop <= theirs.stop:
            i += 1
        else:
            j += 1
    return common


def simplified(
    source: int,
    target: int,
    width: int,
    shape: Sequence[int],
    source_strides: Sequence[int],
    target_strides: Sequence[int],
) -> Copy:
    """A Copy with as few dimensions, and as great a width, as these strides allow."""
    dims: list[tuple[int, int, int]] = []  # innermost first
    for extent, ours, theirs in zip(
        shape[::-1], source_strides[::-1], target_strides[::-1], strict=True
    ):
        if extent == 1:
            continue
        if not dims and ours == theirs == width:
            width *= extent
        elif dims and (ours, theirs) == (dims[-1][0] * dims[-1][1], dims[-1][0] * dims[-1][2]):
            dims[-1] = (dims[-1][0] * extent, *dims[-1][1:])
        else:
            dims.append((extent, ours, theirs))
    return Copy(source, target, width, *zip(*dims[::-1], strict=True))


def _chained(copies: list[Copy]) -> tuple[Copy, ...]:
    """Join plain copies that continue each other, as the boxes of a flat range do."""
    chained: list[Copy] = []
    for copy in sorted(copies):
        last = chained[-1] if chained and not (copy.shape or chained[-1].shape) else None
        if last and copy.source - last.source == copy.target - last.target == last.width:
            chained[-1] = Copy(last.source, last.target, last.width + copy.width)
        else:
            chained.append(copy)
    return tuple(chained)


def _bytes_before(copy: Copy, address: int) -> int:
    """How many of the bytes that `copy` moves come from below source byte `address`."""
    remaining, count = max(address - copy.source, 0), 0
    rows = c_strides(copy.shape, copy.width)
    for extent, stride, row in zip(copy.shape, copy.source_strides, rows, strict=True):
        digit = min(remaining // stride, extent - 1)
        count += digit * row
        remaining -= digit * stride
    return count + min(remaining, copy.width)


def _box_of(copy: Copy, box: Box) -> Copy:
    """The part of `copy` in `box`, whose last dimension runs along the width."""
    starts, lengths = [start for start, _ in box], [stop - start for start, stop in box]
    return simplified(
        copy.source + _dot(starts, (*copy.source_strides, 1)),
        copy.target + _dot(starts, (*copy.target_strides, 1)),
        lengths[-1],
        lengths[:-1],
        copy.source_strides,
        copy.target_strides,
    )
