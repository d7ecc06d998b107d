"""Find, among many regions of a tensor, those around another, at a cost that follows the answer."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul
from typing import Generic, TypeVar

from anyshard._layout.integers import Shape, c_strides
from anyshard._layout.region import Interval, Region, products

Item = TypeVar("Item")

_FEW = 4


class Finder(Generic[Item]):
    """Bisects along each dimension and in C order, and goes by whichever leaves the fewest."""

    def __init__(self, shape: Shape, items: Iterable[tuple[Region, Item]]) -> None:
        self._strides = c_strides(shape)
        held = [(region, item) for region, item in items if region.size]
        self._items = [item for _, item in held]
        extents = [self._extents(region) for region, _ in held] if len(held) > _FEW else []
        self._orders = [_Order(spans) for spans in zip(*extents, strict=True)]

    def near(self, region: Region) -> Sequence[Item]:
        """Every item whose region meets `region`, and perhaps some others."""
        if not self._orders or not region.size:
            return self._items if region.size else ()
        runs = map(_Order.around, self._orders, self._extents(region))
        run, order = min(zip(runs, self._orders, strict=True), key=lambda each: len(each[0]))
        return [self._items[order.numbers[at]] for at in run]

    def _extents(self, region: Region) -> list[Interval]:
        """The first and last index in each dimension, and then the first and last position."""
        boxes = products(region)
        firsts = [[min(dim)[0] for dim in box] for box in boxes]
        lasts = [[max(dim)[1] - 1 for dim in box] for box in boxes]
        for corner in (*firsts, *lasts):
            corner.append(sum(map(mul, corner, self._strides)))
        lows, highs = map(min, zip(*firsts, strict=True)), map(max, zip(*lasts, strict=True))
        return list(zip(lows, highs, strict=True))


class _Order:
    def __init__(self, spans: Sequence[Interval]) -> None:
        self.numbers = sorted(range(len(spans)), key=spans.__getitem__)
        self._firsts = [spans[number][0] for number in self.numbers]
        self._reaches = list(accumulate((spans[number][1] for number in self.numbers), max))

    def around(self, span: Interval) -> range:
        return range(bisect_left(self._reaches, span[0]), bisect_right(self._firsts, span[1]))
