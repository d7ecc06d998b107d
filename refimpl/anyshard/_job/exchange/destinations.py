"""Where a rank wants the elements that it is sent, and how they get there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anyshard._devices.device import CopyIn, Device
from anyshard._devices.host import memory_of, run_copy
from anyshard._dtypes import Array
from anyshard._layout.copies import Placement, packed_placement, plan_copies
from anyshard._layout.region import Region
from anyshard._read.save_reader import SaveReader
from anyshard._sources.source import Source
from anyshard._state.deliver import in_target_dtype
from anyshard._state.matching import Wanted
from anyshard._transforms.source import TransformedSource
from anyshard._transforms.tracing import trace


class Destination(NamedTuple):
    """A region of a Source's tensor, and its place in the memory of a target."""

    tensor: str
    placement: Placement
    wanted: Wanted


Arrival = tuple[Region, Array, Destination]  # some of its region, and those elements in order


def by_source(
    source: Source, wanted: Sequence[Wanted]
) -> Iterator[tuple[Source, list[Destination]]]:
    """Each destination with the innermost Source that has it, whose layouts say how it is stored.

    All ranks get the same Sources, whatever they want.
    """
    destinations = [Destination(each.info.name, each.target.placement, each) for each in wanted]
    while (inner := _beneath(source)) is not None:
        moved = [(each, _moved_down(source, each)) for each in destinations]
        yield source, [each for each, parts in moved if parts is None]
        source, destinations = inner, [part for _, parts in moved for part in parts or ()]
    yield source, destinations


def deliver_arrivals(arrivals: Sequence[Arrival]) -> None:
    """Those for one accelerator cross together."""
    crossing: defaultdict[Device, list[tuple[Array, list[CopyIn]]]] = defaultdict(list)
    for region, elements, (_, placement, wanted) in arrivals:
        memory, data = wanted.memory, memory_of(in_target_dtype(elements, wanted)).span
        itemsize = memory.dtype.itemsize
        copies = plan_copies(packed_placement(region, itemsize), placement, itemsize)
        if memory.device.is_host:
            for copy in copies:
                run_copy(data, memory.span, copy)
        else:
            crossing[memory.device].append((data, [CopyIn(c, memory, wanted.name) for c in copies]))
    for device, parts in crossing.items():
        with device.receiver() as receiver:
            buffer, moves, at = receiver.buffer(sum(len(data) for data, _ in parts)), [], 0
            for data, own in parts:
                buffer[at : at + len(data)] = data.data
                moves += [move._replace(copy=move.copy.shifted(at, 0)) for move in own]
                at += len(data)
            receiver.scatter(moves)


def _beneath(source: Source) -> Source | None:
    if isinstance(source, TransformedSource):
        return source.inner
    return source.base() if isinstance(source, SaveReader) else None


def _moved_down(source: Source, destination: Destination) -> list[Destination] | None:
    """The same places as destinations of the Source beneath, if that can fill them."""
    tensor, placement, wanted = destination
    if not isinstance(source, TransformedSource):
        return [destination] if source.catalog.tensors[tensor].layout is None else None
    parts = []
    for each in trace(source.expressions[tensor], placement, wanted.memory.dtype.itemsize):
        if each.name is None or each.placement is None:
            return None
        parts.append(Destination(each.name, each.placement, wanted))
    return parts
