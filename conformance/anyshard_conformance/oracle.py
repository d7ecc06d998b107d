"""What each rank holds, found the slow and obvious way.

An array of element numbers is pushed through the steps of spec/layouts.md. Nothing here is shared
with the reference implementation. Layouts are the spec's JSON, written *inline*: each position in
a table is replaced by the mesh, buffer or layout that it refers to.

    layout = {"mesh": {"axes": [{"name": "dp", "size": 2}]},
              "steps": [{"step": "split", "axis": ["dp"], "dim": 0}]}
    view([3], layout, rank=1)                       # array([2])
    take(whole_tensor, view([3], layout, rank=1))   # rank 1's local array
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Json = Any
Positions = NDArray[np.int64]

PADDING = -1  # Added before any flatten, so a writer must find it zero (WRI-3).
LATE_PADDING = -2  # Added later or by a buffer, so a writer drops it unread.


class Misfit(Exception):
    """A step does not fit the view that it is applied to (LAY-6, LAY-7, LAY-8)."""


def view(shape: Sequence[int], layout: Json, rank: int) -> Positions | None:
    """The number of the element at each place of a rank's view, or None if it is not a holder.

    Padding has a negative number.
    """
    at = coordinates(layout["mesh"], rank)
    if at is None:
        return None
    held = np.arange(math.prod(shape), dtype=np.int64).reshape(shape)
    filler = PADDING
    for step in layout["steps"]:
        c, n = coordinate(layout["mesh"], at, step.get("axis", []))
        if "dim" in step and not -held.ndim <= step["dim"] < held.ndim:
            raise Misfit(f"a view of shape {held.shape} has no dimension {step['dim']}")
        match step["step"]:
            case "own":
                if c not in step["indices"]:
                    return None
            case "split":
                held = held.take(_cut(step, held.shape[step["dim"]], c, n), axis=step["dim"])
            case "pad":
                extra = list(held.shape)
                extra[step["dim"]] = -extra[step["dim"]] % _multiple(step, n)
                held = np.concatenate([held, np.full(extra, filler, np.int64)], axis=step["dim"])
            case "flatten":
                held, filler = held.reshape(-1), LATE_PADDING
            case "member":
                members, elements = flat_view(step["buffer"], rank)
                held = elements[members == step["index"]]
    return held


def flat_view(buffer: Json, rank: int) -> tuple[Positions, Positions]:
    """For each place of a rank's flat array: which member is there, and which of its elements.

    Both are negative where no member is.
    """
    mesh = buffer["members"][0]["layout"]["mesh"]
    at = coordinates(mesh, rank)
    if at is None:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    places: list[tuple[int, int]] = []

    def fill_to(end: int) -> None:
        if end < len(places):
            raise Misfit(f"a member of {buffer['name']} runs past position {end}")
        places.extend([(LATE_PADDING, LATE_PADDING)] * (end - len(places)))

    for number, member in enumerate(buffer["members"]):
        if "offsets" in buffer:
            fill_to(buffer["offsets"][number])
        held = view(member["shape"], member["layout"], rank)
        places += [] if held is None else [(number, element) for element in held.tolist()]
        fill_to(_round_up(len(places), buffer.get("align", 1)))
    fill_to(buffer.get("length", len(places)))
    c, n = coordinate(mesh, at, buffer.get("axis", []))
    fill_to(_round_up(len(places), _multiple(buffer, n)))
    members, elements = np.array(places, np.int64).reshape(n, len(places) // n, 2)[c].T
    return members, elements


def region_view(shape: Sequence[int], region: Json) -> Positions:
    """The numbers of a region's elements, in order. A region has `intervals` and `flat`."""
    indices = [
        [index for start, stop in intervals for index in range(start, stop)]
        for intervals in region["intervals"]
    ]
    numbers = np.arange(math.prod(shape)).reshape(shape)
    product = np.array([numbers[index] for index in itertools.product(*indices)], np.int64)
    return product[region["flat"][0] : region["flat"][1]]


def take(whole: NDArray[Any], positions: Positions) -> NDArray[Any]:
    """The elements at those positions, bit for bit, with zero bytes for padding."""
    width = whole.dtype.itemsize
    rows = np.frombuffer(whole.tobytes() + bytes(width), np.uint8).reshape(-1, width)
    picked = rows[np.maximum(positions.reshape(-1), -1)]
    return picked.view(whole.dtype).reshape(positions.shape)


def region(shape: Sequence[int], layout: Json, rank: int) -> Json:
    """A rank's view as a region, or None if it holds no element."""
    held = view(shape, layout, rank)
    if held is None or not (held >= 0).any():
        return None
    steps = itertools.takewhile(lambda step: step["step"] != "flatten", layout["steps"])
    block = view(shape, {"mesh": layout["mesh"], "steps": list(steps)}, rank)
    assert block is not None
    product, mine = block[block >= 0], held[held >= 0]
    indices = np.unravel_index(product, shape) if shape else ()
    start = product.tolist().index(mine[0])
    return {"intervals": [_runs(along) for along in indices], "flat": [start, start + len(mine)]}


def replica_sets(shape: Sequence[int], layout: Json) -> list[list[int]]:
    """The holders, grouped with their replicas, each group in the order of its replica numbers."""
    mesh = layout["mesh"]
    sets: dict[tuple[int, ...], list[int]] = {}
    for rank in ranks_of(mesh):
        at = coordinates(mesh, rank)
        if at is None or view(shape, layout, rank) is None:
            continue
        cuts = []
        for step in layout["steps"]:
            if step["step"] == "split":
                cuts.append(_cut_number(step, *coordinate(mesh, at, step["axis"]))[0])
            elif step["step"] == "member":
                cuts.append(coordinate(mesh, at, step["buffer"].get("axis", []))[0])
        sets.setdefault(tuple(cuts), []).append(rank)
    return list(sets.values())


def stored_regions(shape: Sequence[int], layout: Json, replica: int = 0) -> dict[int, Json]:
    """The region that each storing rank stores."""
    storers = [replicas[replica] for replicas in replica_sets(shape, layout)]
    return {rank: found for rank in storers if (found := region(shape, layout, rank))}


def ranks_of(mesh: Json) -> list[int]:
    """The rank at each position of a mesh."""
    return list(mesh.get("ranks") or range(math.prod(axis["size"] for axis in mesh["axes"])))


def coordinates(mesh: Json, rank: int) -> dict[str, int] | None:
    """A rank's coordinate on each axis, or None if it is outside the mesh."""
    grid = itertools.product(*(range(axis["size"]) for axis in mesh["axes"]))
    for there, point in zip(ranks_of(mesh), grid, strict=True):
        if there == rank:
            return {axis["name"]: c for axis, c in zip(mesh["axes"], point, strict=True)}
    return None


def coordinate(mesh: Json, at: dict[str, int], names: Sequence[str]) -> tuple[int, int]:
    """The spec's `c` and `n`, for axes that act as one."""
    sizes = {axis["name"]: axis["size"] for axis in mesh["axes"]}
    c, n = 0, 1
    for name in names:
        c, n = c * sizes[name] + at[name], n * sizes[name]
    return c, n


def _cut_number(step: Json, c: int, n: int) -> tuple[int, int]:
    k = min(step.get("parts", n), n)
    if n % k:
        raise Misfit(f"{k} cuts do not divide an axis of {n}")
    return c // (n // k), k


def _cut(step: Json, extent: int, c: int, n: int) -> Positions:
    """The indices that a rank keeps. Units are dealt out here, in place of the spec's formulas."""
    i, k = _cut_number(step, c, n)
    rule, unit, sections = step.get("rule", "ceil"), step.get("unit", 1), step.get("sections", 1)
    lengths = [extent // sections] * sections if isinstance(sections, int) else sections
    if sum(lengths) != extent:
        raise Misfit(f"the sections {sections} do not make up {extent}")
    kept: list[int] = []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths)]):
        units = [range(first, min(first + unit, stop)) for first in range(start, stop, unit)]
        if rule == "balanced":
            shares = [len(units[cut::k]) for cut in range(k)]
        elif rule == "ceil" or (rule == "even" and (stop - start) % (unit * k) == 0):
            shares = [math.ceil(len(units) / k)] * k
        elif rule != "even" and len(rule) == n and sum(rule) == extent:
            shares = rule
        else:
            raise Misfit(f"the rule {rule} does not cut {stop - start} into {k}")
        kept += itertools.chain(*units[sum(shares[:i]) : sum(shares[: i + 1])])
    return np.array(kept, np.int64)


def _multiple(settings: Json, n: int) -> int:
    return math.lcm(settings.get("multiple", 1), settings.get("per_rank", 1) * n)


def _round_up(length: int, multiple: int) -> int:
    return length + -length % multiple


def _runs(indices: NDArray[Any]) -> list[list[int]]:
    runs: list[list[int]] = []
    for index in sorted(set(indices.tolist())):
        if runs and runs[-1][1] == index:
            runs[-1][1] += 1
        else:
            runs.append([index, index + 1])
    return runs
