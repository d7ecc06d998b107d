"""The steps of a layout, and the arithmetic of each along one dimension (spec/layouts.md)."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from anyshard import _limits
from anyshard._errors import Code, Error
from anyshard._layout.integers import ceil_div, integer, integers, round_up
from anyshard._layout.region import Interval

if TYPE_CHECKING:
    from anyshard._layout.buffer import FlatBuffer

Axes = tuple[str, ...]
RULES = ("ceil", "balanced", "even")


def as_axes(axis: Any) -> Axes:
    if axis is None:
        return ()
    axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not all(isinstance(name, str) for name in axes):
        raise Error(Code.INVALID_LAYOUT, f"an axis is a name or a tuple of names, not {axis!r}")
    return axes


def padded_extent(extent: int, multiple: int, per_rank: int, axis_size: int) -> int:
    return round_up(extent, math.lcm(multiple, per_rank * axis_size))


@dataclass(frozen=True)
class Own:
    axes: Axes
    indices: tuple[int, ...]

    @classmethod
    def of(cls, axis: Any, indices: Any) -> Own:
        given = integers(indices if isinstance(indices, Iterable) else [indices], "an owner")
        if not given or len(set(given)) < len(given):  # LAY-5
            raise Error(Code.INVALID_LAYOUT, f"own needs distinct indices, not {list(given)}")
        return cls(as_axes(axis), tuple(sorted(given)))


@dataclass(frozen=True)
class Split:
    axes: Axes
    dim: int
    rule: str | tuple[int, ...] = "ceil"  # a name from RULES, or explicit sizes
    unit: int = 1
    parts: int | None = None
    sections: int | tuple[int, ...] = 1

    @classmethod
    def of(cls, axis: Any, dim: Any, rule: Any, unit: Any, parts: Any, sections: Any) -> Split:
        step = cls(
            as_axes(axis),
            integer(dim, "dim", least=-_limits.DIMENSIONS),
            rule if isinstance(rule, str) else integers(rule, "the sizes of a split"),
            integer(unit, "unit", least=1),
            None if parts is None else integer(parts, "parts", least=1),
            integers(sections, "sections")
            if isinstance(sections, Iterable)
            else integer(sections, "sections", least=1),
        )
        if isinstance(rule, str) and rule not in RULES:  # LAY-6
            raise Error(Code.INVALID_LAYOUT, f"rule {rule!r} is not one of {', '.join(RULES)}")
        if not isinstance(rule, str) and step != cls(step.axes, step.dim, step.rule):  # LAY-6
            raise Error(Code.INVALID_LAYOUT, "explicit sizes go with no unit, parts or sections")
        if not step.sections:  # LAY-6
            raise Error(Code.INVALID_LAYOUT, "the list of sections is empty")
        return step

    @property
    def can_refuse(self) -> bool:
        """Whether there are extents that this split does not fit."""
        return self.sections != 1 or self.rule not in ("ceil", "balanced")

    def cut_count(self, axis_size: int) -> int:
        return axis_size if self.parts is None else min(self.parts, axis_size)

    def check_extent(self, extent: int, cuts: int) -> None:  # LAY-7
        lengths = [stop - start for start, stop in self._sections(extent)]
        if sum(lengths) != extent:
            problem = f"does not consist of the sections {self.sections}"
        elif not isinstance(self.rule, str) and sum(self.rule) != extent:
            problem = f"is not the sum of the sizes {list(self.rule)}"
        elif self.rule == "even" and any(length % (cuts * self.unit) for length in lengths):
            units = f" in units of {self.unit}" if self.unit > 1 else ""
            sections = f"has sections {lengths} and " if len(lengths) > 1 else ""
            problem = f"{sections}does not split evenly {cuts} ways{units}"
        else:
            return
        raise Error(Code.INVALID_LAYOUT, f"dimension {self.dim}, of extent {extent}, {problem}")

    def ranges(self, extent: int, cuts: int, cut: int) -> list[Interval]:
        """The positions that make up cut number `cut`: one range per section."""
        return [
            (
                start + self._edge(stop - start, cuts, cut),
                start + self._edge(stop - start, cuts, cut + 1),
            )
            for start, stop in self._sections(extent)
        ]

    def cuts_over(self, extent: int, cuts: int, wanted: Interval) -> list[int]:
        """The cuts that may hold a position in `wanted`, found by bisection."""
        found: set[int] = set()
        for start, stop in self._sections(extent):
            low, high = max(wanted[0], start), min(wanted[1], stop)
            if low < high:
                found.update(self._cuts_in_section(stop - start, cuts, low - start, high - start))
        return sorted(found)

    def _cuts_in_section(self, length: int, cuts: int, low: int, high: int) -> range:
        def edge(cut: int) -> int:
            return self._edge(length, cuts, cut)

        every = range(cuts)
        return range(bisect_right(every, low, key=edge) - 1, bisect_left(every, high, key=edge))

    def _sections(self, extent: int) -> Iterator[Interval]:
        sections = self.sections
        start = 0
        for length in (extent // sections,) * sections if isinstance(sections, int) else sections:
            yield start, start + length
            start += length

    def _edge(self, length: int, cuts: int, cut: int) -> int:
        """Where cut number `cut` starts in a section of `length`."""
        if not isinstance(self.rule, str):
            return self._explicit_edges[cut]
        units = ceil_div(length, self.unit)
        if self.rule == "balanced":
            before = cut * (units // cuts) + min(cut, units % cuts)
        else:
            before = cut * ceil_div(units, cuts)
        return min(before * self.unit, length)

    @cached_property
    def _explicit_edges(self) -> tuple[int, ...]:
        assert not isinstance(self.rule, str)
        return (0, *accumulate(self.rule))


@dataclass(frozen=True)
class Pad:
    dim: int
    multiple: int = 1
    axes: Axes = ()
    per_rank: int = 1

    @classmethod
    def of(cls, dim: Any, multiple: Any, axis: Any, per_rank: Any) -> Pad:
        return cls(
            integer(dim, "dim", least=-_limits.DIMENSIONS),
            integer(multiple, "multiple", least=1),
            as_axes(axis),
            integer(per_rank, "per_rank", least=1),
        )


@dataclass(frozen=True)
class Flatten:
    pass


@dataclass(frozen=True)
class Member:
    buffer: FlatBuffer
    index: int

    @property
    def axes(self) -> Axes:
        return self.buffer.axes


Step = Own | Split | Pad | Flatten | Member
