"""What two regions have in common, and a region around several."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, product

from anyshard._layout.region import Interval, Intervals, Region, merge_intervals, products


@lru_cache(maxsize=16384)
def common_regions(first: Region, second: Region) -> tuple[Region, ...]:
    """Regions, none of them empty, that hold each element of both once."""
    found = (
        tuple(map(_in_both, ours, theirs))
        for ours, theirs in product(products(first), products(second))
    )
    return tuple([Region._unchecked(intervals) for intervals in found if all(intervals)])


def hull_of(regions: Iterable[Region]) -> Region:
    """The least product of intervals that holds all of them. One at least must have elements."""
    dims = zip(*chain.from_iterable(map(products, regions)), strict=True)
    return Region._unchecked(tuple([merge_intervals(_once(chain(*dim))) for dim in dims]))


def _in_both(first: Intervals, second: Intervals) -> Intervals:
    ours, theirs = sorted(first), sorted(second)
    common, i, j = [], 0, 0
    while i < len(ours) and j < len(theirs):
        common.append((max(ours[i][0], theirs[j][0]), min(ours[i][1], theirs[j][1])))
        i, j = (i + 1, j) if ours[i][1] <= theirs[j][1] else (i, j + 1)
    return merge_intervals(common)


def _once(intervals: Iterable[Interval]) -> Iterator[Interval]:
    """In order, and each without what those before it hold."""
    reach = 0
    for start, stop in sorted(intervals):
        yield max(start, reach), stop
        reach = max(reach, stop)
