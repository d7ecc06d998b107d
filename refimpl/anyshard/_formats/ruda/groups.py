"""Join the ranks' records, parameter by parameter: each has a group and a world size of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anyshard._documents.catalog import everywhere
from anyshard._documents.values import same
from anyshard._errors import Error, list_some
from anyshard._formats.importing.checksums import same_bytes
from anyshard._formats.importing.splits import flat_layout, split_into
from anyshard._formats.ruda.record import Parameter, Record, RecordedTensor
from anyshard._layout.layout import Layout, Mesh
from anyshard._sources.problems import malformed


class Ranked(NamedTuple):
    rank: int  # in the job
    record: Record


@dataclass(frozen=True)
class Group:
    """The records that list one parameter, checked to be one whole group or copies of one."""

    number: int
    members: Sequence[Ranked]  # one for each rank of the group, in its order
    layout: Layout

    @property
    def record(self) -> Record:
        return self.members[0].record

    @property
    def parameter(self) -> Parameter:
        return self.record.parameters[self.number]

    @property
    def slots(self) -> dict[str, list[RecordedTensor]]:
        held = [member.record.tensors.get(self.number, {}) for member in self.members]
        return {slot: [each[slot] for each in held] for slot in held[0]}


def holders_by_id(records: Sequence[Ranked]) -> dict[int, list[Ranked]]:
    holders: defaultdict[int, list[Ranked]] = defaultdict(list)
    for ranked in sorted(records, key=lambda ranked: ranked.rank):
        for number in ranked.record.parameters:
            holders[number].append(ranked)
    return holders


def shared_facts(records: Sequence[Ranked]) -> dict[str, Any]:
    facts: dict[str, tuple[Any, Record]] = {}
    for _, record in records:
        for name, value in {"record": record.kind, **record.facts}.items():
            known, first = facts.setdefault(name, (value, record))
            if not same(known, value):
                raise difference_error(name, (first, known), (record, value))
    return {name: value for name, (value, _) in facts.items()}


def check_alike(number: int, holders: Sequence[Ranked]) -> None:
    """All that is not a rank's own share must be the same on every rank."""
    first = holders[0].record
    for what, aspect in _ASPECTS.items():
        expected = aspect(first, number)
        for _, record in holders[1:]:
            if (found := aspect(record, number)) != expected:
                raise difference_error(what, (first, expected), (record, found))


def join(number: int, holders: Sequence[Ranked], world_size: int, is_on_all: bool) -> Group:
    """`is_on_all` says that no rank has a record of this kind without the parameter."""
    check_alike(number, holders)
    seat = holders[0].record.parameters[number].seat
    by_seat: list[list[Ranked]] = [[] for _ in range(seat.world if seat else 1)]
    for holder in holders:
        own = holder.record.parameters[number].seat
        by_seat[own.rank if own else 0].append(holder)
    copies = max(map(len, by_seat))
    if absent := [rank for rank, found in enumerate(by_seat) if len(found) < copies]:
        cause = (
            f"its group has {len(by_seat)} ranks, and a record is missing for {list_some(absent)}"
        )
        raise malformed(cause, file=holders[0].record.path)
    for first, *others in by_seat:
        for other in others:
            _check_copy(number, first.record, other.record)

    members = [found[0] for found in by_seat]
    ranks = [found[copy].rank for copy in range(copies) for found in by_seat]
    if seat is None and not is_on_all:
        return Group(number, members, Mesh(dp=world_size).own("dp", sorted(set(ranks))))
    if seat is None or (seat.world == 1 and copies == world_size > 1):
        return Group(number, members, everywhere(world_size))
    if len(set(ranks)) < len(ranks):
        paths = list_some(holder.record.path for holder in holders)
        cause = f"one rank has it twice, in {paths}; put rank-<number> in each file's path"
        raise malformed(cause)
    axes = {"replica": copies} if copies > 1 else {}
    mesh = Mesh(axes, dp=seat.world, ranks=None if ranks == list(range(world_size)) else ranks)
    if seat.axis is None:
        return Group(number, members, flat_layout(mesh))
    # Balanced comes first, as it leaves no rank without a row after a reshard.
    layout = split_into(mesh, "dp", seat.axis, seat.lengths, ("balanced", "ceil"))
    return Group(number, members, layout)


def difference_error(what: str, first: tuple[Record, Any], second: tuple[Record, Any]) -> Error:
    sides = " but ".join(f"{record.path} has {value!s:.200}" for record, value in (first, second))
    return malformed(f"the records differ in {what}: {sides}")


def _check_copy(number: int, first: Record, second: Record) -> None:
    shape, _, _, seat = first.parameters[number]
    for slot, held in first.tensors.get(number, {}).items():
        ours, theirs = held.payload.blob, second.tensors[number][slot].payload.blob
        nbytes = ours.nbytes
        if seat and seat.axis is None and shape is not None:  # Padding may hold anything.
            real = flat_layout(Mesh(dp=seat.world)).region(shape, seat.rank).size
            nbytes = real * held.payload.dtype.itemsize
        if not same_bytes((ours.path, ours.offset), (theirs.path, theirs.offset), nbytes):
            raise malformed(
                f"{first.path} and {second.path} hold different data for the same part of it;"
                " if they are of different saves or data groups, import each by itself",
            )


def _seat(record: Record, number: int) -> Any:
    seat = record.parameters[number].seat
    return seat and seat[1:]


def _buffers(record: Record, number: int) -> Any:
    return {slot: held.dtype for slot, held in record.tensors.get(number, {}).items()}


def _precisions(record: Record, number: int) -> Any:
    return {held.payload.dtype for held in record.tensors.get(number, {}).values()}


_ASPECTS: dict[str, Callable[[Record, int], Any]] = {
    "shape, dtype or trainability": lambda record, number: record.parameters[number][:3],
    "world size or cut": _seat,
    "which tensors exist": _buffers,
    "the recorder's precision": _precisions,
    "time or branch": lambda record, number: record.scalars.get(number),
    "parameter group": lambda record, number: record.groups.get(number),
}
