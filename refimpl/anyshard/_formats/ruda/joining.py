"""Give each parameter a layout. Each has a group of ranks, and a world size, of its own.

Ranks that give one place in a group the same id hold copies, if their data is the same. If it is
not, they hold partitions, and only the user can say how those were cut.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import permutations, takewhile
from typing import Any, NamedTuple

from anyshard._documents.catalog import TensorInfo, everywhere
from anyshard._errors import list_some, option
from anyshard._formats.importing.request import Request
from anyshard._formats.importing.splits import flat_layout, split_into
from anyshard._formats.ruda.wire import Tensor
from anyshard._layout.holders import replica_count
from anyshard._layout.integers import Shape
from anyshard._layout.layout import Layout, Mesh, interned
from anyshard._layout.region import Region
from anyshard._layout.steps import Flatten, Split
from anyshard._layout.view import cuts_of, view_on_rank
from anyshard._sources.problems import malformed, refused

Held = dict[int, Tensor]  # by rank


class Seat(NamedTuple):
    """A rank's place in a parameter's group, if it has one. With no axis, the cut is flat."""

    shape: Shape | None
    rank: int | None
    world: int | None
    axis: int | None
    lengths: tuple[int, ...] | None


@dataclass(slots=True)
class Parameter:
    """All that a job's records hold under one id."""

    number: int
    names: tuple[str, ...] = ()
    seats: dict[int, Seat] = field(default_factory=dict)
    tensors: dict[tuple[str, str], Held] = field(default_factory=dict)  # by owner and slot
    states: dict[str, dict[int, Any]] = field(default_factory=dict)  # by optimizer and rank


class Share(NamedTuple):
    """A parameter, or one partition of it."""

    shape: Shape
    layout: Layout
    ranks: tuple[int, ...]
    suffix: str = ""


def shares_of(
    parameter: Parameter, world_size: int, request: Request, *, is_local: bool, is_shard: bool
) -> list[Share]:
    """`is_local`: some rank has such a record without it. `is_shard`: it is known to be a piece."""
    seats = tuple(parameter.seats.items())
    whole, partitions = _inferred(seats, world_size, is_local)
    if is_shard and seats[0][1].world is None:
        return partitions
    if (request.mesh or request.rules) and (told := _as_told(parameter, world_size, request)):
        whole = told[0]
        if told[1] and (ranks := _differing(parameter, whole)):
            raise refused(f"{whole.layout} makes copies of it, but {ranks} hold different data")
    return partitions if whole is None or _differing(parameter, whole) else [whole]


@lru_cache(maxsize=4096)
def _inferred(
    seats: tuple[tuple[int, Seat], ...], world_size: int, is_local: bool
) -> tuple[Share | None, list[Share]]:
    """As copies, if their shapes allow that, and as partitions."""
    alike: defaultdict[Seat, defaultdict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, seat in seats:
        alike[seat._replace(rank=None)][seat.rank or 0].append(rank)
    groups: list[tuple[Seat, tuple[int, ...]]] = []
    for seat, by_place in alike.items():
        copies = max(map(len, by_place.values()))
        if len(by_place) < (seat.world or 1) or min(map(len, by_place.values())) < copies:
            absent = (n for n in range(seat.world or 1) if len(by_place.get(n, ())) < copies)
            sides = (
                f"rank {min(each.values())[0]} has {s.shape} on {s.world}"
                for s, each in alike.items()
            )
            if len(alike) > 1:
                raise malformed(f"the records differ in shape or world size: {list_some(sides)}")
            cause = f"its group has {seat.world} ranks, and a record is missing for "
            raise malformed(cause + list_some(absent))
        groups += [
            (seat, ranks) for ranks in zip(*map(by_place.get, sorted(by_place)), strict=True)
        ]  # type: ignore[arg-type]
    partitions = [
        Share(
            seat.shape or (), _layout(seat, [ranks], world_size, True), ranks, f"@rank-{ranks[0]}"
        )
        for seat, ranks in groups
    ]
    known = [seat for seat in alike if seat.shape is not None] or list(alike)
    if len(known) > 1:
        return None, partitions
    is_local = is_local and len(seats) < world_size
    layout = _layout(known[0], [ranks for _, ranks in groups], world_size, is_local)
    return Share(known[0].shape or (), layout, tuple(dict(seats))), partitions


def _layout(seat: Seat, groups: Sequence[Sequence[int]], size: int, is_local: bool) -> Layout:
    ranks, everyone = [rank for group in groups for rank in group], list(range(size))
    if seat.world is None and is_local:
        return interned(Mesh(dp=size).own("dp", ranks))
    if seat.world is None or (seat.world == 1 and len(groups) == size > 1):
        return everywhere(size)
    copies = {"replica": len(groups)} if len(groups) > 1 else {}
    if copies and [rank for place in zip(*groups, strict=True) for rank in place] == everyone:
        mesh = Mesh(dp=seat.world, replica=len(groups))
    else:
        mesh = Mesh(copies, dp=seat.world, ranks=None if ranks == everyone else ranks)
    if seat.axis is None or seat.lengths is None:
        return interned(flat_layout(mesh))
    # Balanced comes first, as it leaves no rank without a row after a reshard.
    return interned(split_into(mesh, "dp", seat.axis, seat.lengths, ("balanced", "ceil")))


def _as_told(parameter: Parameter, world_size: int, request: Request) -> tuple[Share, bool] | None:
    """On the user's mesh, and whether a rule gave it. The records' own cut follows the rule's."""
    seats, (name, *aliases) = parameter.seats, parameter.names
    shape = next((seat.shape for seat in seats.values() if seat.shape is not None), ())
    info = TensorInfo(name, shape, None, None, aliases=tuple(aliases))  # type: ignore[arg-type]
    rule = request.rule_for(info)
    steps = list(takewhile(lambda step: type(step) is not Flatten, (rule and rule.steps) or ()))
    mesh = (rule and rule.mesh) or request.mesh
    if mesh is None and not steps:
        return None
    mesh = mesh or Mesh(dict.fromkeys(steps[0].axes[:1], world_size))  # type: ignore[union-attr]
    if mesh.ranks is None and mesh.size != world_size:
        raise refused(option("mesh") + f" has {mesh.size} ranks, and the job had {world_size}")
    found = next(_fitting(tuple(seats.items()), Layout(mesh, steps)), None)
    if found is None and steps:
        held = list_some(f"{seat.shape} on rank {rank}" for rank, seat in seats.items())
        raise refused(f"{Layout(mesh, steps)} does not give what the ranks hold: {held}")
    return found and (found, bool(steps))


def _fitting(seats: tuple[tuple[int, Seat], ...], cut: Layout) -> Iterator[Share]:
    mesh, first, ranks = cut.mesh, seats[0][1], tuple(dict(seats))
    places = {rank: cuts_of(cut, rank) for rank in mesh.ranks or range(mesh.size)}
    splits = [step for step in cut.steps if isinstance(step, Split)]
    boxes = {rank: seat.shape for rank, seat in seats if seat.shape is not None}
    shape = list(next(iter(boxes.values()), ()))
    is_same_rank = {len(box) for box in boxes.values()} == {len(shape)}
    if not is_same_rank or {r for r, place in places.items() if place is not None} != set(ranks):
        return
    for dim in range(len(shape)):
        along = [n for n, step in enumerate(splits) if step.dim in (dim, dim - len(shape))]
        extents = {tuple((places[r] or ())[n] for n in along): b[dim] for r, b in boxes.items()}
        shape[dim] = sum(extents.values())
    if any(view_on_rank(tuple(shape), cut, r).region.shape != box for r, box in boxes.items()):
        return
    if first.world in (None, 1) and (first.world is None or len(mesh.axes) == len(splits)):
        yield Share(tuple(shape), cut, ranks)
    free = [axis for axis in mesh.axes if not any(axis in step.axes for step in splits)]
    for axes in (each for n in range(len(free)) for each in permutations(free, n + 1)):
        spots = ((mesh._along(axes, mesh.coordinates(r) or {}), s) for r, s in seats)
        if all((place, mesh._size_of(axes)) == (seat.rank, seat.world) for place, seat in spots):
            layout = cut.flatten().pad(axis=axes).split(axes)
            if first.axis is not None and first.lengths is not None:
                own = split_into(Mesh(dp=len(first.lengths)), "dp", 0, first.lengths, ("balanced",))
                layout = cut.split(axes, first.axis, own.steps[0].rule)  # type: ignore[union-attr]
            yield Share(tuple(shape), interned(layout), ranks)
    if first.world == 1:
        yield Share(tuple(shape), cut, ranks)


@lru_cache(maxsize=4096)
def regions_of(share: Share) -> dict[int, tuple[Region, Shape]]:
    """What each rank holds, and the shape of the tensor that it holds it in."""
    views = ((rank, view_on_rank(share.shape, share.layout, rank)) for rank in share.ranks)
    return {rank: (view.region, view.shape) for rank, view in views}


def is_cut_as(share: Share, held: Held) -> bool:
    """Whether these are the ranks' own parts of a tensor of the parameter's shape."""
    regions = regions_of(share)
    return all(regions[rank][1] == tensor.shape for rank, tensor in held.items())


def _differing(parameter: Parameter, share: Share) -> str | None:
    if replica_count(share.layout) > 1:
        for held in parameter.tensors.values():
            if ranks := differing_copies(held, regions_of(share) if is_cut_as(share, held) else {}):
                return ranks
    return None


def differing_copies(held: Held, regions: Mapping[int, tuple[Region, Shape]]) -> str | None:
    """Padding may hold anything."""
    firsts: dict[Region | None, int] = {}
    for rank, tensor in held.items():
        region = regions[rank][0] if regions else None
        if (first := firsts.setdefault(region, rank)) != rank:
            if not tensor.equals(held[first], region and region.size):
                return f"ranks {first} and {rank}"
    return None
