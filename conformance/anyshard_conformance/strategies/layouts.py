"""Meshes, layouts, flat buffers and regions. Each is built to fit, so nothing is filtered out."""

import itertools
import math
from collections.abc import Sequence

from hypothesis import strategies as st

from anyshard_conformance import oracle
from anyshard_conformance.content import member_layout, product_size
from anyshard_conformance.oracle import Json
from anyshard_conformance.strategies.choices import between, one_in, pick, several, sizes_of

# Mostly small, since each rank costs a part. The larger have room for four axes.
WORLD_SIZES = (1, 2, 2, 3, 3, 4, 4, 4, 4, 5, 6, 6, 6, 7, 8, 8, 9, 12, 16)
_AXES = ("dp", "tp", "pp", "ep")


@st.composite
def meshes(draw: st.DrawFn, world_size: int | None = None, *, listed: bool = False) -> Json:
    """Of one to four axes, over a whole job or, if `listed`, over any of its ranks in any order."""
    world_size = world_size or pick(draw, WORLD_SIZES)
    size = between(draw, 1, world_size) if listed else world_size
    mesh = mesh_over(draw, _AXES[: pick(draw, (1, 2, 2, 3, 4))], size)
    return mesh | {"ranks": several(draw, range(world_size), size)} if listed else mesh


def mesh_over(draw: st.DrawFn, names: Sequence[str], positions: int) -> Json:
    sizes = dict.fromkeys(names, 1)
    while (left := positions // math.prod(sizes.values())) > 1:
        short = [name for name in names if sizes[name] == 1]
        sizes[pick(draw, [*names, *short, *short])] *= _divisors(left)[1]
    return {"axes": [{"name": name, "size": size} for name, size in sizes.items()]}


@st.composite
def layouts(draw: st.DrawFn, shape: Sequence[int], mesh: Json) -> Json:
    """With every step but `member`, and every option. For that step, see `buffers`."""
    return _Builder(draw, shape, mesh, taken=[]).layout(flatten=one_in(draw, 3))


@st.composite
def buffers(draw: st.DrawFn, shapes: Sequence[Sequence[int]], mesh: Json) -> list[Json]:
    """The layout of each member of one flat buffer."""
    names = [axis["name"] for axis in mesh["axes"]]
    axis = several(draw, names, min(pick(draw, (1, 1, 0, 2)), len(names)))
    members: list[Json] = [
        {"name": f"m{n}", "shape": shape, "layout": _Builder(draw, shape, mesh, axis).layout(True)}
        for n, shape in enumerate(shapes)
    ]
    buffer = {"name": "bucket0", "members": members, "axis": axis, **_multiples(draw)}
    if one_in(draw, 4):
        end, buffer["offsets"] = 0, []
        for member in members:
            buffer["offsets"].append(end := end + between(draw, 0, 3))
            end += max(_extents(member["shape"], member["layout"], 0))
        if one_in(draw, 2):
            buffer["length"] = end + between(draw, 0, 3)
    elif one_in(draw, 2):
        buffer["align"] = between(draw, 1, 8)
    return [member_layout(buffer, index) for index in range(len(members))]


@st.composite
def regions(draw: st.DrawFn, shape: Sequence[int]) -> Json:
    """Any region, perhaps empty, with intervals in any order."""
    intervals = []
    for extent in shape:
        spans = _spans(draw, extent, between(draw, 1, 4))
        intervals.append(several(draw, spans, between(draw, 1, len(spans))))
    size = product_size(intervals)
    flat = pick(draw, _spans(draw, size, 3)) if one_in(draw, 2) else [0, size]
    return {"intervals": intervals, "flat": flat}


@st.composite
def partitions(draw: st.DrawFn, shape: Sequence[int], world_size: int) -> Json:
    """An explicit layout: regions that hold each element once, each on any rank."""
    blocks: list[Json] = [[[[0, extent]] for extent in shape]]
    for dim in several(draw, range(len(shape)), between(draw, 0, min(len(shape), 2))):
        spans = _spans(draw, shape[dim], between(draw, 2, 4))
        spans = several(draw, spans, len(spans))
        blocks = [
            [*block[:dim], half, *block[dim + 1 :]]
            for block in blocks
            for half in (spans[::2], spans[1::2])
        ]
    return {
        "regions": [
            {"rank": between(draw, 0, world_size - 1), "intervals": block, "flat": flat}
            for block in blocks
            for flat in _spans(draw, product_size(block), between(draw, 1, 2))
        ]
    }


class _Builder:
    def __init__(self, draw: st.DrawFn, shape: Sequence[int], mesh: Json, taken: list[str]) -> None:
        self._draw = draw
        self._shape = shape
        self._sizes = {axis["name"]: axis["size"] for axis in mesh["axes"]}
        self._free = [name for name in self._sizes if name not in taken]
        self._layout: Json = {"mesh": mesh, "steps": []}

    def layout(self, flatten: bool) -> Json:
        draw, steps = self._draw, self._layout["steps"]
        while self._free and one_in(draw, 7):
            axis, n = self._take_axis()
            indices = several(draw, range(n), between(draw, 1, min(n, 3)))
            steps.append({"step": "own", "axis": axis, "indices": indices})
        if self._shape:
            self._pads_and_splits(
                len(self._shape), (0, 1, 1, 2) if flatten else (0, 1, 1, 2, 2, 2, 3, 3, 4)
            )
        if flatten:
            steps.append({"step": "flatten"})
            self._pads_and_splits(1, (0, 1, 1, 2, 2, 3))
        return self._layout

    def _pads_and_splits(self, ndim: int, counts: Sequence[int]) -> None:
        draw, pads = self._draw, 0
        for _ in range(pick(draw, counts)):
            dim = between(draw, 0, ndim - 1) - (ndim if one_in(draw, 6) else 0)
            if self._free and not one_in(draw, 4):
                self._layout["steps"].append(self._split(dim))
            elif (pads := pads + 1) <= 2:
                axis = {"axis": [pick(draw, list(self._sizes))]} if one_in(draw, 2) else {}
                self._layout["steps"].append(
                    {"step": "pad", "dim": dim, **axis, **_multiples(draw)}
                )

    def _split(self, dim: int) -> Json:
        draw = self._draw
        axis, n = self._take_axis()
        step: Json = {"step": "split", "axis": axis, "dim": dim}
        if between(draw, 0, 3) == 0:
            return step
        extents = _extents(self._shape, self._layout, dim)
        if len(extents) == 1 and one_in(draw, 5):
            return step | {"rule": sizes_of(draw, extents[0], n)}
        if one_in(draw, 3):
            step["unit"] = between(draw, 1, 4)
        if one_in(draw, 3):
            step["parts"] = pick(draw, [*_divisors(n), n + 1])
        if {"step": "flatten"} not in self._layout["steps"] and one_in(draw, 2):
            if len(extents) == 1 and one_in(draw, 2):
                extents = step["sections"] = sizes_of(draw, extents[0], pick(draw, (1, 2, 2, 3)))
            else:
                step["sections"] = pick(draw, _divisors(math.gcd(*extents) or 2)[-3:])
                extents = [extent // step["sections"] for extent in extents]
        is_even = math.gcd(*extents) % (step.get("unit", 1) * min(step.get("parts", n), n)) == 0
        return step | {"rule": pick(draw, ("ceil", "balanced", "even" if is_even else "balanced"))}

    def _take_axis(self) -> tuple[list[str], int]:
        count = 2 if len(self._free) > 1 and one_in(self._draw, 3) else 1
        # An axis of size 1 cuts nothing, so it comes up less often.
        long = [name for name in self._free if self._sizes[name] > 1]
        options = long if len(long) >= count and not one_in(self._draw, 8) else self._free
        axis = several(self._draw, options, count)
        self._free = [name for name in self._free if name not in axis]
        return axis, math.prod(self._sizes[name] for name in axis)


def _extents(shape: Sequence[int], layout: Json, dim: int) -> list[int]:
    """The distinct extents of the holders' views."""
    views = (oracle.view(shape, layout, rank) for rank in oracle.ranks_of(layout["mesh"]))
    return sorted({view.shape[dim] for view in views if view is not None})


def _multiples(draw: st.DrawFn) -> Json:
    multiple = {"multiple": between(draw, 1, 4)} if one_in(draw, 2) else {}
    return multiple | ({"per_rank": between(draw, 1, 3)} if one_in(draw, 4) else {})


def _spans(draw: st.DrawFn, total: int, count: int) -> list[list[int]]:
    edges = [0, *itertools.accumulate(sizes_of(draw, total, count))]
    return [list(pair) for pair in itertools.pairwise(edges)]


def _divisors(n: int) -> list[int]:
    return [k for k in range(1, n + 1) if n % k == 0]
