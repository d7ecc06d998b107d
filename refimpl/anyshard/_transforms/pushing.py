"""From a stored region to the regions of an expression that its elements go to. No I/O.

The way from one leaf up to the result can be undone step by step, which gives the leaf as an
expression over the result. To trace a region through that is to push it forward.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from anyshard._layout.copies import packed_placement
from anyshard._layout.region import Interval, Intervals, Region, merge_intervals, whole
from anyshard._transforms.expressions import (
    Blank,
    Expression,
    Joined,
    Permuted,
    Reshaped,
    Sliced,
    Stored,
    joined,
    permuted,
    ranges_in,
    reshaped,
    sliced,
    stored,
    with_extents,
)
from anyshard._transforms.tracing import trace


def push(tensor: Expression, held: Mapping[str, Region], *, with_blanks: bool) -> list[Region]:
    """The elements of `tensor` that the `held` regions of stored tensors supply, in few regions."""
    found: list[tuple[Intervals, ...]] = []
    for leaf, inverse in _leaves(tensor, stored("result", tensor.shape)):
        if isinstance(leaf, Stored):
            region = held.get(leaf.name)
        else:
            region = whole(leaf.shape) if with_blanks else None
        if region is not None:
            traces = trace(inverse, packed_placement(region, 1), 1)
            found += [each.region.intervals for each in traces if each.name is not None]
    while len(fewer := _united(found, len(tensor.shape))) < len(found):
        found = fewer
    return [Region._unchecked(each) for each in sorted(found)]


def _leaves(tensor: Expression, inverse: Expression) -> Iterator[tuple[Expression, Expression]]:
    """Each leaf with its own inverse, in which the elements that the result omits are blank."""
    if not all(tensor.shape):
        return
    match tensor:
        case Permuted(operands=[operand], dims=dims):
            yield from _leaves(operand, permuted(inverse, [*map(dims.index, range(len(dims)))]))
        case Sliced(operands=[operand], dim=dim, start=start):
            margins = start, operand.shape[dim] - start - tensor.shape[dim]
            before, after = (Blank(with_extents(tensor.shape, dim, n), ()) for n in margins)
            yield from _leaves(operand, joined([before, inverse, after], dim))
        case Joined(operands=parts, dim=dim):
            for part, span in zip(parts, ranges_in(tensor), strict=True):
                yield from _leaves(part, sliced(inverse, dim, *span))
        case Reshaped(operands=[operand]):
            yield from _leaves(operand, reshaped(inverse, operand.shape))
        case _:
            yield tensor, inverse


def _united(products: Iterable[tuple[Intervals, ...]], ndim: int) -> list[tuple[Intervals, ...]]:
    """Disjoint products that differ in only one dimension become one."""
    for dim in reversed(range(ndim)):
        alike: defaultdict[tuple[Intervals, ...], list[Interval]] = defaultdict(list)
        for each in products:
            alike[each[:dim] + each[dim + 1 :]] += each[dim]
        products = [
            (*others[:dim], merge_intervals(sorted(intervals)), *others[dim:])
            for others, intervals in alike.items()
        ]
    return list(products)
