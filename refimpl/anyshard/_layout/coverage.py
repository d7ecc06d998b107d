"""Check that explicit regions hold each element exactly once, with no search over pairs.

The indicator function of a box is a signed sum of steps, one at each corner. Regions tile a tensor
exactly when their signed corners cancel against the tensor's own, and the first corner left over
is the first element that is held too often or not at all.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import product

from anyshard import _limits
from anyshard._errors import Code, Error, list_some
from anyshard._layout.integers import Shape
from anyshard._layout.region import Box, Interval, Intervals, Region, products

Product = tuple[Intervals, ...]


def check_cover(shape: Shape, pieces: Sequence[tuple[int, Region]]) -> None:
    """Refuse a gap or an overlap among `pieces`, each a rank and a region in `shape` (MOD-9)."""
    if not math.prod(shape):
        return
    held = [(rank, each) for rank, region in pieces for each in products(region)]
    excess = _signed_corners(shape, [each for _, each in held])
    excess[(0,) * len(shape)] -= 1
    index = min((corner for corner, count in excess.items() if count), default=None)
    if index is None:
        return
    if excess[index] < 0:
        gap = _grown(index, shape, [each for _, each in held])
        raise Error(Code.GAP, f"no rank stores {describe_box(gap)} of shape {shape}")
    point = tuple((at, at + 1) for at in index)
    ranks = [rank for rank, each in held if _meets(each, point)]
    raise Error(
        Code.OVERLAP,
        f"element {list(index)} is stored {len(ranks)} times, by ranks {list_some(ranks)}",
    )


def _signed_corners(shape: Shape, held: list[Product]) -> defaultdict[tuple[int, ...], int]:
    """Products that differ only in their rows go together, as most of those edges cancel."""
    excess: defaultdict[tuple[int, ...], int] = defaultdict(int)
    if not shape:
        excess[()] = len(held)
        return excess
    stacks: defaultdict[Product, list[Interval]] = defaultdict(list)
    for each in held:
        stacks[each[1:]] += each[0]
    corners = 0
    for others, rows in stacks.items():
        edges = list(map(_edges, (rows, *others), shape))
        corners += math.prod(map(len, edges))
        _limits.check("the number of region corners", corners, _limits.REGION_CORNERS)
        steps: defaultdict[int, int] = defaultdict(int)
        for at, sign in edges[0]:
            steps[at] += sign
        for corner in product([step for step in steps.items() if step[1]], *edges[1:]):
            excess[tuple([at for at, _ in corner])] += math.prod([sign for _, sign in corner])
    return excess


def _edges(intervals: Sequence[Interval], extent: int) -> list[tuple[int, int]]:
    starts = [(start, 1) for start, _ in intervals]
    return starts + [(stop, -1) for _, stop in intervals if stop < extent]


def describe_box(box: Box) -> str:
    if not box:
        return "the one element"
    slices = ", ".join(f"{start}:{stop}" for start, stop in box)
    return f"[{slices}] ({'rows' if len(box) > 1 else 'elements'} {box[0][0]}-{box[0][1] - 1})"


def _meets(intervals: Product, box: Box) -> bool:
    return all(
        any(start < high and low < stop for start, stop in dim)
        for dim, (low, high) in zip(intervals, box, strict=True)
    )


def _grown(index: tuple[int, ...], shape: Shape, held: list[Product]) -> Box:
    """A large box, from the missing element `index` on, that meets nothing in `held`."""
    box = [(at, at + 1) for at in index]
    for dim in reversed(range(len(shape))):
        box[dim] = (index[dim], shape[dim])
        blockers = [each[dim] for each in held if _meets(each, tuple(box))]
        starts = [start for intervals in blockers for start, _ in intervals if start > index[dim]]
        box[dim] = (index[dim], min(starts, default=shape[dim]))
    return tuple(box)
