"""Find a tensor's layout from what each rank holds, where the files do not give one.

Ranks that claim one place in a group hold copies, if their data is the same. If it is not, they
hold partitions, and only the user can say how those were cut.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import permutations, takewhile
from typing import NamedTuple

from anyshard._documents.catalog import everywhere
from anyshard._errors import list_some, option
from anyshard._formats.importing.packed_source import PackedTensor
from anyshard._formats.importing.request import Request
from anyshard._formats.importing.splits import flat_layout, split_into
from anyshard._layout.holders import replica_count
from anyshard._layout.integers import Shape
from anyshard._layout.layout import Layout, Mesh, interned
from anyshard._layout.region import Region
from anyshard._layout.steps import Flatten, Split
from anyshard._layout.view import cuts_of, view_on_rank
from anyshard._sources.problems import malformed, refused

HeldByRank = Mapping[int, PackedTensor]

_EVEN_FIRST = ("balanced", "ceil")  # The first leaves no rank without a row after a reshard.


class Seat(NamedTuple):
    """A rank's place in a tensor's group, if it has one. With no axis, the cut is flat."""

    shape: Shape | None  # of the tensor, or of the partition that the group shares
    rank: int | None
    world: int | None
    axis: int | None
    lengths: tuple[int, ...] | None


Seats = tuple[tuple[int, Seat], ...]  # by rank


class Share(NamedTuple):
    """A tensor, or one partition of it, which has a suffix for its name."""

    shape: Shape
    layout: Layout
    ranks: tuple[int, ...]
    suffix: str = ""


class Sighting(NamedTuple):
    """All that a job's files hold of one parameter."""

    names: Sequence[str]
    seats: Seats
    tensors: Collection[HeldByRank]  # its value and its state, which are cut alike
    is_local: bool  # whether a rank that lacks it would have had it, were it replicated
    is_piece: bool  # whether it is known not to be whole


def shares_of(sighting: Sighting, world_size: int, request: Request) -> list[Share]:
    names, seats, tensors, is_local, is_piece = sighting
    whole, partitions = _inferred(seats, world_size, is_local)
    if is_piece and seats[0][1].world is None:
        return partitions
    if request.mesh or request.rules:
        shape = next((seat.shape for _, seat in seats if seat.shape is not None), ())
        cut = _as_told(names, shape, world_size, request)
        told = cut and next(_fitting(seats, cut), None)
        if cut and cut.steps and not told:
            held = list_some(f"{seat.shape} on rank {rank}" for rank, seat in seats)
            raise refused(f"{cut} does not give what the ranks hold: {held}")
        if cut and cut.steps and told and (ranks := _differing(tensors, told)):
            raise refused(f"{told.layout} makes copies of it, but {ranks} hold different data")
        whole = told or whole
    return partitions if whole is None or _differing(tensors, whole) else [whole]


@lru_cache(maxsize=4096)
def _inferred(seats: Seats, world_size: int, is_local: bool) -> tuple[Share | None, list[Share]]:
    """As copies, if their shapes allow that, and as partitions."""
    alike: defaultdict[Seat, defaultdict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, seat in seats:
        alike[seat._replace(rank=None)][seat.rank or 0].append(rank)
    groups: list[tuple[Seat, tuple[int, ...]]] = []
    for seat, by_place in alike.items():
        copies, world = max(map(len, by_place.values())), seat.world or 1
        if len(by_place) == world and min(map(len, by_place.values())) == copies:
            groups += [(seat, g) for g in zip(*(by_place[n] for n in range(world)), strict=True)]
        elif len(alike) > 1:
            sides = (
                f"rank {min(r.values())[0]} has {s.shape} on {s.world}" for s, r in alike.items()
            )
            raise malformed(f"the records differ in shape or world size: {list_some(sides)}")
        else:
            absent = list_some(n for n in range(world) if len(by_place.get(n, ())) < copies)
            raise malformed(f"its group has {world} ranks, and a record is missing for {absent}")
    partitions = [
        Share(seat.shape or (), _layout(seat, [own], world_size, True), own, f"@rank-{own[0]}")
        for seat, own in groups
    ]
    known = [seat for seat in alike if seat.shape is not None] or list(alike)
    if len(known) > 1:
        return None, partitions
    is_local = is_local and len(seats) < world_size
    layout = _layout(known[0], [own for _, own in groups], world_size, is_local)
    return Share(known[0].shape or (), layout, tuple(dict(seats))), partitions


def _layout(seat: Seat, groups: Sequence[Sequence[int]], size: int, is_local: bool) -> Layout:
    if seat.world is None and not is_local:
        return everywhere(size)
    ranks = [rank for group in groups for rank in group]
    if seat.world is None:
        return interned(Mesh(dp=size).own("dp", ranks))
    if seat.world == 1 and len(groups) == size > 1:
        return everywhere(size)
    copies = {"replica": len(groups)} if len(groups) > 1 else {}
    if copies and _are_all([rank for place in zip(*groups, strict=True) for rank in place], size):
        mesh = Mesh(dp=seat.world, replica=len(groups))
    else:
        mesh = Mesh(copies, dp=seat.world, ranks=None if _are_all(ranks, size) else ranks)
    if seat.axis is None or seat.lengths is None:
        return interned(flat_layout(mesh))
    return interned(split_into(mesh, "dp", seat.axis, seat.lengths, _EVEN_FIRST))


def _are_all(ranks: list[int], size: int) -> bool:
    return len(ranks) == size and ranks == list(range(size))


def _as_told(names: Sequence[str], shape: Shape, size: int, request: Request) -> Layout | None:
    """The user's mesh, and the steps that come before the files' own cut."""
    rule = request.rule_for(names, shape)
    steps = list(takewhile(lambda step: type(step) is not Flatten, (rule and rule.steps) or ()))
    axes = [axis for step in steps if not isinstance(step, Flatten) for axis in step.axes]
    mesh = (rule and rule.mesh) or request.mesh or (Mesh({axes[0]: size}) if axes else None)
    if mesh is not None and mesh.ranks is None and mesh.size != size:
        raise refused(option("mesh") + f" has {mesh.size} ranks, and the job had {size}")
    return None if mesh is None else Layout(mesh, steps)


def _fitting(seats: Seats, cut: Layout) -> Iterator[Share]:
    """Each way in which the ranks' groups could lie along the axes that `cut` leaves free."""
    mesh, first, ranks = cut.mesh, seats[0][1], tuple(dict(seats))
    splits = [step for step in cut.steps if isinstance(step, Split)]
    boxes = {rank: seat.shape for rank, seat in seats if seat.shape is not None}
    places = {rank: cuts_of(cut, rank) for rank in mesh.ranks or range(mesh.size)}
    holders = {rank: place for rank, place in places.items() if place is not None}
    if len(set(map(len, boxes.values()))) != 1 or holders.keys() != set(ranks):
        return
    shape, steps = list(next(iter(boxes.values()))), list(cut.steps)
    for dim in range(len(shape)):
        along = [n for n, step in enumerate(splits) if step.dim in (dim, dim - len(shape))]
        extents = {tuple(holders[rank][n] for n in along): box[dim] for rank, box in boxes.items()}
        shape[dim] = sum(extents.values())
        if len(along) == 1 and (step := splits[along[0]]) == Split(step.axes, step.dim):
            sizes = tuple(extents[place] for place in sorted(extents))  # The user need not say.
            rule = _rule_of(sizes, ("ceil", "balanced"))
            steps[cut.steps.index(step)] = Split.of(step.axes, step.dim, rule, 1, None, 1)
    cut = Layout(mesh, steps)
    if any(cut.region(shape, rank).shape != box for rank, box in boxes.items()):
        return
    free = [axis for axis in mesh.axes if not any(axis in step.axes for step in splits)]
    for axes in (each for n in range(len(free)) for each in permutations(free, n + 1)):
        spots = ((mesh._along(axes, mesh.coordinates(rank) or {}), seat) for rank, seat in seats)
        if all((place, mesh._size_of(axes)) == (seat.rank, seat.world) for place, seat in spots):
            layout = cut.flatten().pad(axis=axes).split(axes)
            if first.axis is not None and first.lengths is not None:
                layout = cut.split(axes, first.axis, _rule_of(first.lengths, _EVEN_FIRST))
            yield Share(tuple(shape), interned(layout), ranks)
    if first.world in (None, 1):
        yield Share(tuple(shape), interned(cut), ranks)


def _rule_of(lengths: tuple[int, ...], rules: Sequence[str]) -> str | tuple[int, ...]:
    (step,) = split_into(Mesh(dp=len(lengths)), "dp", 0, lengths, rules).steps
    assert isinstance(step, Split)
    return step.rule


@lru_cache(maxsize=4096)
def regions_of(share: Share) -> tuple[dict[int, Region], dict[int, Shape]]:
    """What each rank holds, and the shape of the tensor that it holds it in."""
    views = {rank: view_on_rank(share.shape, share.layout, rank) for rank in share.ranks}
    return {r: view.region for r, view in views.items()}, {r: v.shape for r, v in views.items()}


def is_cut_as(share: Share, held: HeldByRank) -> bool:
    """Whether these are the ranks' own parts of a tensor of the share's shape."""
    shapes = regions_of(share)[1]
    return [*map(shapes.get, held)] == [tensor.shape for tensor in held.values()]


def _differing(tensors: Collection[HeldByRank], share: Share) -> str | None:
    for held in tensors if replica_count(share.layout) > 1 else ():
        if ranks := differing_copies(held, regions_of(share)[0] if is_cut_as(share, held) else {}):
            return ranks
    return None


def differing_copies(held: HeldByRank, regions: Mapping[int, Region]) -> str | None:
    """Two ranks that should hold the same, and do not. Padding may hold anything."""
    firsts: dict[Region | None, int] = {}
    for rank, tensor in held.items():
        first = firsts.setdefault(region := regions.get(rank), rank)
        if first != rank and not tensor.equals(held[first], region.size if region else None):
            return f"ranks {first} and {rank}"
    return None
