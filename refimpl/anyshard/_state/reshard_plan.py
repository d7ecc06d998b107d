"""Reshard from arrays to arrays, with no checkpoint in between and no change of device."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from anyshard._devices import intake
from anyshard._devices.device import Access, Copier, CopyBetween, Device, Memory
from anyshard._documents.catalog import Catalog, Explicit, TensorInfo
from anyshard._errors import Code, Error, blame, list_some
from anyshard._layout.copies import Placement, packed_placement, plan_copies, view_placement
from anyshard._layout.coverage import check_cover
from anyshard._layout.holders import pieces_near, replica_number
from anyshard._layout.integers import integer
from anyshard._layout.layout import Layout, as_layout
from anyshard._layout.region import Region
from anyshard._state.deliver import all_padding
from anyshard._state.matching import Matching, Padding, Wanted, mismatch, require_match
from anyshard._state.names import Rename, SavedNames, report_idle_renames
from anyshard._state.resolve import (
    Resolved,
    describe_tensor,
    place_of,
    resolve_state,
)
from anyshard._state.shards import Shard, State

StatesByRank = Sequence[State] | Mapping[int, State]


class ReshardPlan:
    """The copies that fill the arrays of `targets` from those of `sources`. `run` makes them.

    Making a plan checks everything and changes nothing. It keeps the arrays, and can run again
    whenever the sources have new values. On a GPU, a run is one kernel launch, or two if there is
    padding to clear.

    Args:
        sources: states as for `save_part`: a list by rank, or a dict of some ranks' states.
            Ranks and tensors that no target needs may be left out. Replicas are not compared.
        targets: states as for `Checkpoint.load_into`, likewise by rank. Each array is on the
            device of its sources, and shares no memory with any source.
        rename: from a target's name to its source's: a dict or a function.
    """

    def __init__(
        self, sources: StatesByRank, targets: StatesByRank, *, rename: Rename | None = None
    ) -> None:
        held = _Sources(sources)
        work: defaultdict[Copier, _Work] = defaultdict(_Work)
        names = SavedNames(held.catalog, rename)
        matchings = [_matched(names, rank, state) for rank, state in _by_rank(targets, "targets")]
        report_idle_renames(key for key, matched in names.rename_keys().items() if not matched)
        for matching in matchings:
            for first, second in matching.twins:
                if held.origins(first) != held.origins(second):
                    cause = f"its target is also that of {first.name!r}, but its source is not"
                    raise mismatch(cause, second.name)
            wanted = [each for each in matching.wanted if not held.is_in_place(each)]
            for name, memory in all_padding(wanted, matching.padding):
                work[intake.copier_of(memory)].clear(name, memory)
            for each in wanted:
                work[intake.copier_of(each.memory)].copy(each, held.transfers(each))
        for device, each_work in work.items():
            each_work.check_apart(device)
        self._runs = [device.prepare(each.cleared, each.transfers) for device, each in work.items()]

    def run(self) -> None:
        """Fill the targets, padding included. They are complete when this returns."""
        for run in self._runs:
            run()


class _SourceArray(NamedTuple):
    rank: int
    memory: Memory
    placement: Placement


class _Sources:
    """One array for each distinct region of each tensor."""

    def __init__(self, states: StatesByRank) -> None:
        self._tensors: dict[str, TensorInfo] = {}
        self._held: defaultdict[str, dict[Region, _SourceArray]] = defaultdict(dict)
        for rank, state in _by_rank(states, "sources"):
            for tensor in resolve_state(
                state, rank, partial(intake.for_copier, access=Access.VIEW)
            ):
                with blame(tensor=tensor.name):
                    self._add(tensor, rank)
        for name, info in self._tensors.items():
            if isinstance(info.layout, Explicit):
                with blame(tensor=name):
                    pieces = [(held.rank, region) for region, held in self._held[name].items()]
                    check_cover(info.shape, pieces)
        self.catalog = Catalog(1, self._tensors, {}, {}, 0)

    def transfers(self, wanted: Wanted) -> list[CopyBetween]:
        info, target, held = wanted.info, wanted.target.placement, self._held[wanted.info.name]
        itemsize = info.dtype.itemsize
        candidates: Iterable[tuple[int, Region]]
        if isinstance(info.layout, Layout):
            candidates = pieces_near(info.shape, info.layout, 0, target.region)
        else:
            candidates = [(each.rank, region) for region, each in held.items()]
        transfers: list[CopyBetween] = []
        for rank, region in candidates:
            source = held.get(region)
            ours = source.placement if source else packed_placement(region, itemsize)
            if not (copies := plan_copies(ours, target, itemsize)):
                continue
            if source is None:
                cause = f"the sources lack {region}, which rank {rank} holds in {info.layout}"
                raise Error(Code.GAP, cause, tensor=wanted.name)
            if source.memory.device is not wanted.memory.device:
                cause = (
                    f"its source is on {source.memory.device.name} and its target on"
                    f" {wanted.memory.device.name}; a plan copies within a device"
                )
                raise Error(Code.DEVICE, cause, tensor=wanted.name)
            transfers += [(source.memory, wanted.memory, copy) for copy in copies]
        return transfers

    def origins(self, wanted: Wanted) -> list[object]:
        return [(place_of(source), copy) for source, _, copy in self.transfers(wanted)]

    def is_in_place(self, wanted: Wanted) -> bool:
        """Whether the target is its own source, as an array that both layouts replicate may be."""
        source = self._held[wanted.info.name].get(wanted.view.region)
        return (
            source is not None
            and source.placement == wanted.target.placement
            and place_of(source.memory) == place_of(wanted.memory)
        )

    def _add(self, tensor: Resolved, rank: int) -> None:
        name, shard, _, view, memory = tensor
        layout = None if shard.layout is None else as_layout(shard.layout)
        info = describe_tensor(tensor, layout or Explicit(), tensor.shard.attributes)
        known = self._tensors.setdefault(name, info)
        for what in ("shape", "dtype", "layout"):
            if (ours := getattr(info, what)) != (theirs := getattr(known, what)):
                cause = f"rank {rank} has {what} {ours}, but an earlier source has {theirs}"
                raise Error(Code.DISAGREEMENT, cause)
        if view.region.size and _counts(shard, layout, rank):
            placement = view_placement(view, memory.strides, memory.offset)
            self._held[name].setdefault(view.region, _SourceArray(rank, memory, placement))


class _Work:
    """What one device has to do."""

    def __init__(self) -> None:
        self.cleared: list[Memory] = []
        self.transfers: list[CopyBetween] = []
        self._written: list[Padding] = []

    def clear(self, name: str, memory: Memory) -> None:
        if all(memory.shape):
            self.cleared.append(memory)
            self._written.append((name, memory))

    def copy(self, wanted: Wanted, transfers: list[CopyBetween]) -> None:
        if transfers:
            self.transfers += transfers
            self._written.append((wanted.name, wanted.memory))

    def check_apart(self, device: Device) -> None:
        """The copies run in no order, so none may write where another reads."""
        sources = {id(source): source for source, _, _ in self.transfers}
        read = sorted(_extent(device, source) for source in sources.values())
        starts = [start for start, _ in read]
        reaches = list(accumulate((stop for _, stop in read), max, initial=0))
        for name, memory in self._written:
            start, stop = _extent(device, memory)
            if reaches[bisect_left(starts, stop)] > start:
                cause = "its target lies in the memory of a source"
                raise Error(Code.INVALID_ARGUMENT, cause, tensor=name)


def _by_rank(states: StatesByRank, what: str) -> list[tuple[int, State]]:
    if isinstance(states, list | tuple):
        return list(enumerate(states))
    if not isinstance(states, Mapping) or any(isinstance(key, str) for key in states):
        raise Error(Code.INVALID_ARGUMENT, f"{what} must be states by rank, such as [state]")
    return [(integer(rank, "rank", code=Code.INVALID_ARGUMENT), states[rank]) for rank in states]


def _matched(names: SavedNames, rank: int, state: State) -> Matching:
    take = partial(intake.for_copier, access=Access.WRITE)
    matching = Matching(rank, cast=None, take=take, origin="is its source's")
    matching.add_state(state, names)
    if matching.missing:
        raise mismatch(f"no source for {list_some(map(repr, dict.fromkeys(matching.missing)))}")
    require_match(matching.report(()), matching.problems, strict=False, partial=True, file=None)
    return matching


def _counts(shard: Shard, layout: Layout | None, rank: int) -> bool:
    """Whether this replica may be read: any may, unless `source_rank` picks one."""
    if shard.source_rank is None:
        return True
    if layout is None:
        return rank == shard.source_rank
    return replica_number(layout, rank) == replica_number(layout, shard.source_rank)


def _extent(device: Device, memory: Memory) -> tuple[int, int]:
    start = device.address(memory)
    stop = start + memory.dtype.itemsize
    for extent, stride in zip(memory.shape, memory.strides, strict=True):
        if stride < 0:
            start += (extent - 1) * stride
        else:
            stop += (extent - 1) * stride
    return start, stop
