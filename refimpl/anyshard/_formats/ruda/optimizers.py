"""Parse the records of the elementwise optimizers and of Muon."""

from __future__ import annotations

import math
from typing import Any

from anyshard import _dtypes
from anyshard._documents.envelope import count, expect_type, invalid
from anyshard._dtypes import DType
from anyshard._formats.ruda.record import (
    OPTIMIZER,
    Parameter,
    Record,
    by_id,
    fields,
    fields_after_version,
    rows,
    seat_of,
    sharded_parameter,
)
from anyshard._formats.ruda.states import (
    MASTER,
    STEP,
    VELOCITY,
    ParameterState,
    parse_state,
    working_dtype,
)
from anyshard._formats.ruda.wire import FLOATS, id_text, parse_dtype, parse_id, parse_tensor
from anyshard._layout.integers import as_shape, ceil_div

ELEMENTWISE, GROUPED = "FullyShardedElementwiseRecord", "FullyShardedGroupedElementwiseRecord"
FLAT_MUON, SPLIT_MUON = "FullyShardedMuonAdamWRecord", "MuonShardedAdamWRecord"
WHOLE_MUON, ADAPTOR = "MuonAdamWRecord", "AdaptorRecord"
AXIS_MUON = (SPLIT_MUON, WHOLE_MUON)  # These go with a plain module, and not a fully sharded one.
MUON, ADAMW = "muon", "adamw"  # the groups of a Muon record
STATE_DTYPE = "ruda_dtype"  # a Muon state's own dtype, kept where it is not the parameter's

_MOST_GROUPS = 2**16
_ADAM_SLOTS = {"exp_avg", "exp_avg_sq"}


def parse_elementwise(item: Any) -> Record:
    record = Record(ELEMENTWISE, OPTIMIZER)
    placement, states, listed = fields_after_version(item, 3, ELEMENTWISE)
    record.declare_all(placement)
    dtypes = by_id(listed, "the dtype list")
    for number, tree in by_id(expect_type(states, dict, "the states"), "the states").items():
        state = parse_state(tree)
        codes, working = dtypes.get(number), _working_dtype(record, number, state)
        if type(codes) is not list or len(codes) != len(state.slots):
            raise invalid(f"its dtype list does not match the state of {id_text(number)}")
        if any(parse_dtype(code, FLOATS) != working for code in codes):
            raise invalid(f"the state of {id_text(number)} is {codes}, and must be {working}")
        _add_state(record, number, state, working)
    return record


def parse_grouped(item: Any) -> Record:
    inner, routes, groups = fields_after_version(item, 3, GROUPED)
    record = parse_elementwise(inner)
    record.kind = GROUPED
    record.facts["group_count"] = count(groups, "the number of groups", 1, _MOST_GROUPS)
    for number, group in by_id(expect_type(routes, list, "the routes"), "the routes").items():
        if number not in record.parameters or count(group, "a route") >= groups:
            raise invalid(f"the route of {id_text(number)} to group {group} is out of range")
        record.groups[number] = str(group)
    for number, parameter in record.parameters.items():
        if number not in record.groups and (parameter.trainable or number in record.scalars):
            raise invalid(f"parameter {id_text(number)} has no route to a group")
    return record


def parse_adaptor(item: Any) -> Record:
    """An unsharded optimizer. It lists no dtypes, so its buffers keep the recorder's."""
    record = Record(ADAPTOR, OPTIMIZER)
    for number, state in _adapted(item).items():
        shapes = (parse_tensor(tensor).shape for tensor in state.slots.values())
        record.declare(number, Parameter(next(shapes, None), None, None, None))
        _add_state(record, number, state, None)
    return record


def parse_flat_muon(item: Any) -> Record:
    key, manifest, placement, states = fields_after_version(item, 4, FLAT_MUON)
    record = Record(FLAT_MUON, OPTIMIZER, {"config_key": key})
    local, seats = _rows_by_id(manifest, 4, "the manifest"), _rows_by_id(placement, 5)
    if local.keys() != seats.keys():
        raise invalid("its manifest and its placement list different parameters")
    record.placement = dict.fromkeys(seats)
    for number, (length, trainable, name) in local.items():
        shape, rank, world, use_muon = seats[number]
        parameter = sharded_parameter(shape, rank, world, _named_dtype(record, name), trainable)
        if length != ceil_div(math.prod(shape), world):
            raise invalid(f"its manifest gives {length!r:.80} slots for {shape} on {world} ranks")
        _declare_routed(record, number, parameter, use_muon)

    for number, tree in by_id(expect_type(states, dict, "the states"), "the states").items():
        parameter = record.parameter(number)
        code, *variants = fields(tree, 5, "a Muon state")
        chosen = [n for n, variant in enumerate(variants) if variant is not None]
        if len(chosen) != 1 or not parameter.trainable:
            raise invalid(f"the state of {id_text(number)} is frozen, or has not just one variant")
        variant, dtype = variants[chosen[0]], parse_dtype(code, FLOATS)
        master, inner = fields(variant, 2, "a master") if chosen[0] > 1 else (None, variant)
        working = dtype if master is None else _dtypes.named("float32")
        if (chosen[0] % 2 == 0) != (record.groups[number] == MUON):
            raise invalid(f"the state of {id_text(number)} contradicts its role")
        if inner is not None and record.groups[number] == MUON:
            inner = _flat_muon_state(inner, parameter, working)
        state = parse_state(inner if master is None else [master, inner])
        if dtype != parameter.dtype:
            state.scalars[STATE_DTYPE] = code
        _add_routed_state(record, number, state, working)
    return _checked_muon(record)


def parse_whole_muon(item: Any) -> Record:
    key, manifest, muon, adamw = fields_after_version(item, 4, WHOLE_MUON)
    record = Record(WHOLE_MUON, OPTIMIZER, {"config_key": key})
    for number, parameter, use_muon in _manifest(record, manifest):
        _declare_routed(record, number, parameter, use_muon)
    for number, state in (*_adapted(muon).items(), *_adapted(adamw).items()):
        _add_routed_state(record, number, state)
    return _checked_muon(record)


def parse_split_muon(item: Any) -> Record:
    """Muon over rows or columns. Its AdamW parameters are whole on every rank."""
    key, manifest, placement, muon, adamw = fields_after_version(item, 5, SPLIT_MUON)
    record = Record(SPLIT_MUON, OPTIMIZER, {"config_key": key})
    cuts = _rows_by_id(placement, 4)
    for number, parameter, use_muon in _manifest(record, manifest):
        if number in cuts:
            parameter = _split(record, parameter, *cuts[number])
        _declare_routed(record, number, parameter, use_muon)
    if not cuts.keys() <= record.parameters.keys():
        raise invalid("its placement lists a parameter that its manifest does not")
    record.placement = {number: cut["axis"] for number, (_, _, cut) in cuts.items()}
    for number, tree in by_id(expect_type(muon, dict, "the states"), "the states").items():
        *found, inner = fields_after_version(tree, 5, "a MuonShardedState")
        shape, _, _, seat = record.parameter(number)
        if seat is None or found != [seat.rank, seat.axis, list(seat.lengths), list(shape or ())]:
            raise invalid(f"the state of {id_text(number)} contradicts its placement")
        _add_routed_state(record, number, parse_state(inner))
    for number, state in _adapted(adamw).items():
        _add_routed_state(record, number, state)
    return _checked_muon(record)


def _rows_by_id(tree: Any, length: int, what: str = "the placement") -> dict[int, Any]:
    return by_id([[number, rest] for number, *rest in rows(tree, length, what)], what)


def _working_dtype(record: Record, number: int, state: ParameterState) -> DType:
    dtype = record.parameter(number).dtype
    assert dtype is not None  # Placements and manifests give it.
    return working_dtype(state.slots, dtype)


def _add_state(record: Record, number: int, state: ParameterState, dtype: DType | None) -> None:
    if record.scalars.setdefault(number, state.scalars) is not state.scalars:
        raise invalid(f"it holds the state of {id_text(number)} twice")
    for slot, tree in state.slots.items():
        payload = parse_tensor(tree)
        if payload.dtype.name not in FLOATS.values():
            raise invalid(f"the {slot} of {id_text(number)} is {payload.dtype}, and not a float")
        record.hold(number, slot, payload, payload.dtype if dtype is None else dtype)


def _adapted(tree: Any) -> dict[int, ParameterState]:
    states = {}
    for number, entry in by_id(expect_type(tree, dict, "the states"), "the states").items():
        match entry:
            case {"V1": dict() as ranked} if len(ranked) == 1:
                ((label, inner),) = ranked.items()
                states[number] = parse_state(inner)
            case _:
                raise invalid(f"the state of {id_text(number)} is not of version V1")
        for tensor in states[number].slots.values():
            if label != f"Rank{len(parse_tensor(tensor).shape)}":
                raise invalid(f"the state of {id_text(number)} does not have {label:.20} tensors")
    return states


def _named_dtype(record: Record, name: Any) -> DType:
    """The spelling is kept, because ruda compares manifests as text."""
    dtype = parse_dtype(expect_type(name, str, "a dtype's name").upper(), FLOATS)
    record.facts[f"name of {dtype}"] = name
    return dtype


def _manifest(record: Record, tree: Any) -> list[tuple[int, Parameter, Any]]:
    return [
        (
            parse_id(number),
            Parameter(
                as_shape(expect_type(shape, list, "a shape")),
                _named_dtype(record, name),
                None,
                None,
            ),
            use_muon,
        )
        for number, shape, use_muon, name in rows(tree, 4, "the manifest")
    ]


def _split(record: Record, parameter: Parameter, rank: Any, world: Any, cut: Any) -> Parameter:
    """The manifest's shape may be the rank's or the whole matrix's."""
    seat, shape = seat_of(rank, world), list(parameter.shape or ())
    axis = count(expect_type(cut, dict, "a cut").get("axis"), "a split axis")
    lengths = tuple(
        count(n, "a length", 1) for n in expect_type(cut.get("lengths"), list, "'lengths'")
    )
    if not (axis < len(shape) == 2 and len(lengths) == world) or (
        shape[axis] not in (lengths[rank], sum(lengths))
    ):
        raise invalid(f"the cut {cut} of rank {rank} of {world} does not fit shape {shape}")
    if world > 1:
        is_whole = shape[axis] == sum(lengths)
        if record.facts.setdefault("lists_whole_shapes", is_whole) != is_whole:
            raise invalid("its manifest has whole shapes for some matrices and not for others")
    shape[axis] = sum(lengths)
    return parameter._replace(shape=tuple(shape), seat=seat._replace(axis=axis, lengths=lengths))


def _declare_routed(record: Record, number: int, parameter: Parameter, use_muon: Any) -> None:
    record.declare(number, parameter)
    record.groups[number] = MUON if expect_type(use_muon, bool, "'use_muon'") else ADAMW
    shape = parameter.shape or ()
    if use_muon and (parameter.trainable is False or len(shape) != 2 or not all(shape)):
        raise invalid(f"Muon has {id_text(number)}, which is frozen, empty or not a matrix")


def _flat_muon_state(tree: Any, parameter: Parameter, working: DType) -> Any:
    rank, world, matrix, code, inner = fields_after_version(tree, 5, "a MuonFlatShardedState")
    found = seat_of(rank, world), matrix, parse_dtype(code, FLOATS)
    if found != (parameter.seat, {"shape": list(parameter.shape or ())}, working):
        raise invalid(f"a Muon state for {code} {matrix!r:.80} contradicts its placement")
    return inner


def _add_routed_state(
    record: Record, number: int, state: ParameterState, dtype: DType | None = None
) -> None:
    working = _working_dtype(record, number, state) if dtype is None else dtype
    slots = state.slots.keys() - {MASTER}
    if not slots:
        fits = MASTER in state.slots
    elif record.groups[number] == MUON:
        fits = slots == {VELOCITY}
    else:
        fits = slots - {"max_exp_avg_sq"} == _ADAM_SLOTS and state.scalars[STEP] > 0
    if not fits:
        raise invalid(f"the state of {id_text(number)} contradicts its role, or its time is 0")
    _add_state(record, number, state, working)


def _checked_muon(record: Record) -> Record:
    if MUON not in record.groups.values():
        raise invalid("it gives no parameter to Muon")
    return record
