"""DCP records no mesh. Find one, and layouts on it, under which each rank held what it wrote.

A layout says only where the imported tensor is stored, so a poor fit cannot change its elements.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from anyshard._formats.importing.file_source import StoredTensor
from anyshard._formats.importing.inventory import Inventory
from anyshard._layout.integers import Shape
from anyshard._layout.layout import Layout, Mesh
from anyshard._layout.region import Region
from anyshard._layout.steps import Split

Splits = tuple[Split, ...]

_OUTER, _INNER = ("dp",), ("tp",)


class _Holding(NamedTuple):
    shape: Shape
    pieces: tuple[tuple[int, Region], ...]


class _Fit(NamedTuple):
    score: int
    sizes: dict[str, int]
    steps: dict[_Holding, Splits | None]


def lay_out(inventory: Inventory, writers: int, *, lone_axis: str = "dp") -> int:
    """Give the tensors layouts, and return the world size.

    An axis that cuts no tensor is left out, so HSDP comes as FSDP2 over one replica. A tensor that
    no layout fits is cut by rows over all ranks, which any reshard can follow.
    """
    holdings = {name: _holding(stored) for name, stored in inventory.stored.items()}
    counts = Counter(holding for holding in holdings.values() if len(holding.pieces) > 1)
    best = _fit(counts, writers, 1)
    if best.score < writers * counts.total():
        inners = [inner for inner in range(2, writers // 2 + 1) if not writers % inner]
        fits = [best, *(_fit(counts, writers // inner, inner) for inner in inners)]
        best = max(fits, key=lambda fit: fit.score)
    used = {step.axes[0] for steps in best.steps.values() for step in steps or ()}
    sizes = {axis: size for axis, size in best.sizes.items() if axis in used} or {"dp": writers}
    names = {axis: lone_axis if len(used) == 1 else axis for axis in sizes}
    mesh = Mesh({names[axis]: size for axis, size in sizes.items()})
    layouts = {
        holding: Layout(mesh, [replace(step, axes=(names[step.axes[0]],)) for step in steps])
        if steps is not None
        else mesh.split(tuple(mesh.axes))
        for holding, steps in best.steps.items()
        if holding.shape
    }
    for name, holding in holdings.items():
        inventory.change(name, layout=layouts.get(holding))
    return mesh.size


def _holding(stored: StoredTensor) -> _Holding:
    pieces = [(piece.rank, piece.placement.region) for piece in stored.pieces]
    return _Holding(stored.shape, tuple(sorted(pieces, key=lambda piece: piece[0])))


def _fit(counts: Counter[_Holding], outer: int, inner: int) -> _Fit:
    """The score is how many ways the tensors are cut, in all."""
    mesh = Mesh(dp=outer, tp=inner)
    found: dict[_Holding, Splits | None] = {}
    score = 0
    for holding, count in counts.items():
        candidates = _candidates(holding.shape, inner > 1)
        steps = next((each for each in candidates if _holds(Layout(mesh, each), holding)), None)
        found[holding] = steps
        score += count * math.prod(mesh.axes[step.axes[0]] for step in steps) if steps else 0
    return _Fit(score, dict(mesh.axes), found)


def _candidates(shape: Shape, two_axes: bool) -> Iterator[Splits]:
    """Those that cut most come first. Two sections are a fused gate and up projection."""
    dims = range(len(shape))

    def cuts(axes: tuple[str, ...]) -> list[Split]:
        fused = [Split(axes, dim, sections=2) for dim in dims if not shape[dim] % 2]
        return [Split(axes, dim) for dim in dims] + fused

    if two_axes:
        for first in cuts(_INNER):
            yield from ((first, Split(_OUTER, dim)) for dim in dims)
        yield from ((Split(_OUTER, dim), Split(_INNER, dim)) for dim in dims)
        yield from ((cut,) for cut in cuts(_INNER))
    yield from ((cut,) for cut in cuts(_OUTER))


def _holds(layout: Layout, holding: _Holding) -> bool:
    for rank, piece in holding.pieces:
        if piece.size and not all(
            any(low <= start and stop <= high for low, high in held)
            for ((start, stop),), held in zip(
                piece.intervals, layout.region(holding.shape, rank).intervals, strict=True
            )
        ):
            return False
    return True
