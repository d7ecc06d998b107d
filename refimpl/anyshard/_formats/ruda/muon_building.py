"""For an export: the tree of one rank's Muon record, of any of the three kinds."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from anyshard._errors import Code, Error, option
from anyshard._formats.ruda.building import StatesById, state_tree
from anyshard._formats.ruda.optimizers import FLAT_MUON, MUON, SPLIT_MUON, STATE_DTYPE
from anyshard._formats.ruda.placing import Placed
from anyshard._formats.ruda.record import Seat
from anyshard._formats.ruda.states import MASTER
from anyshard._formats.ruda.wire import CODES, id_text
from anyshard._layout.integers import ceil_div
from anyshard._sources.problems import refused


def muon_item(
    details: Mapping[str, Any],
    parameters: Sequence[Placed],
    routes: Mapping[int, str],
    states: StatesById,
    rank: int,
) -> Any:
    """`parameters` are in the manifest's order. ruda compares that, and the placement's too."""
    chosen = {each.number for each in parameters if routes.get(each.number) == MUON}
    if not chosen:
        raise refused(f"ruda's Muon needs a matrix on every rank, and rank {rank} has none")
    build = _flat if details["record"] == FLAT_MUON else _by_axis
    manifest, placement, *trees = build(details, parameters, chosen, states, rank)
    head = [1, details["config_key"], manifest]
    if "placement" not in details:
        return [*head, *trees]
    return [*head, [placement[n] for n in details["placement"] if n in placement], *trees]


def _flat(
    details: Mapping[str, Any],
    parameters: Sequence[Placed],
    chosen: set[int],
    states: StatesById,
    rank: int,
) -> tuple[Any, ...]:
    manifest, placement, trees = [], {}, {}
    for each in parameters:
        shape, position, world = seat = each.seat(rank)
        use_muon, length = each.number in chosen, ceil_div(math.prod(shape), world)
        manifest.append([each.number, length, each.trainable, _dtype_name(details, each)])
        placement[each.number] = [each.number, *seat, use_muon]
        if each.number not in states:
            continue
        slots, scalars = states[each.number]
        tree = state_tree(each, slots, scalars, rank)
        master, inner = tree if MASTER in slots else (None, tree)
        if use_muon and inner is not None:
            code = CODES[next(iter(slots.values())).dtype.name]
            inner = [1, position, world, {"shape": shape}, code, inner]
        variants: list[Any] = [None] * 4
        variants[(not use_muon) + 2 * (MASTER in slots)] = [master, inner] if master else inner
        own = scalars.get(STATE_DTYPE, CODES[each.dtype.name])
        trees[id_text(each.number)] = [own, *variants]
    return manifest, placement, trees


def _by_axis(
    details: Mapping[str, Any],
    parameters: Sequence[Placed],
    chosen: set[int],
    states: StatesById,
    rank: int,
) -> tuple[Any, ...]:
    """Matrices are cut into rows or columns where the record has a placement. The rest is whole."""
    manifest, placement = [], {}
    muon: dict[str, Any] = {}
    adamw: dict[str, Any] = {}
    for each in parameters:
        number, seat = each.number, None
        if number in details.get("placement", ()):
            seat = _seat(each, details["placement"][number], rank)
            cut = {"axis": seat.axis, "lengths": list(seat.lengths)}
            placement[number] = [number, seat.rank, seat.world, cut]
        is_local = seat is not None and not details.get("lists_whole_shapes")
        shape = seat.local_shape(each.shape) if seat and is_local else each.shape
        manifest.append([number, list(shape), number in chosen, _dtype_name(details, each)])
        if number not in states:
            continue
        tree = state_tree(each, *states[number], rank)
        if seat and number in chosen and details["record"] == SPLIT_MUON:
            muon[id_text(number)] = [1, seat.rank, *cut.values(), list(each.shape), tree]
        else:
            adapted = {"V1": {f"Rank{len(each.shape)}": tree}}
            (muon if number in chosen else adamw)[id_text(number)] = adapted
    return manifest, placement, muon, adamw


def _seat(matrix: Placed, imported_axis: int, rank: int) -> Seat:
    seat = matrix.axis_seat(rank) or Seat(0, 1, imported_axis, (matrix.shape[imported_axis],))
    if not all(seat.lengths):
        cause = (
            f"ruda's Muon takes no empty piece, and its cut is {list(seat.lengths)};"
            " reshard it to fewer ranks, or to another cut with " + option("layout")
        )
        raise Error(Code.RESIZE_REFUSED, cause, tensor=matrix.names[0])
    return seat


def _dtype_name(details: Mapping[str, Any], parameter: Placed) -> str:
    spelling = details.get(f"name of {parameter.dtype}", CODES[parameter.dtype.name].lower())
    return str(spelling)
