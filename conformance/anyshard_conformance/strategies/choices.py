"""Small draws that shrink towards their first option. They build no new strategy, which is slow."""

from collections.abc import Sequence
from functools import cache
from typing import TypeVar

from hypothesis import strategies as st

T = TypeVar("T")

_integers = cache(st.integers)


def between(draw: st.DrawFn, least: int, most: int) -> int:
    return least if least == most else draw(_integers(least, most))


def one_in(draw: st.DrawFn, n: int) -> bool:
    return between(draw, 1, n) == n


def pick(draw: st.DrawFn, options: Sequence[T]) -> T:
    return options[between(draw, 0, len(options) - 1)]


def several(draw: st.DrawFn, options: Sequence[T], count: int) -> list[T]:
    """That many distinct options, in any order."""
    left = list(options)
    return [left.pop(between(draw, 0, len(left) - 1)) for _ in range(count)]


def sizes_of(draw: st.DrawFn, total: int, count: int) -> list[int]:
    """That many sizes, some perhaps 0, that add up to `total`."""
    edges = [0, *sorted(between(draw, 0, total) for _ in range(count - 1)), total]
    return [edges[n + 1] - edges[n] for n in range(count)]
