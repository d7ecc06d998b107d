"""Plan a save from the outlines of its states: its tensors, and each rank's share of each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from anyshard._devices.device import Memory
from anyshard._documents.catalog import Explicit, TensorInfo, TensorTable, everywhere
from anyshard._documents.merge import differences
from anyshard._errors import Code, Error, blame
from anyshard._layout.copies import Copy, packed_placement, plan_copies, view_placement
from anyshard._layout.holders import replica_count, replica_number, replica_sets
from anyshard._layout.integers import c_strides
from anyshard._layout.layout import Layout, as_layout
from anyshard._layout.region import Region
from anyshard._layout.view import View
from anyshard._memo import Memo
from anyshard._state.outline import StateOutline, Unbound
from anyshard._state.resolve import (
    BARE,
    Resolved,
    describe_tensor,
    is_another_region,
    resolve_state,
)
from anyshard._state.snapshot import copy_of
from anyshard._write.replicas import spread_over_replicas


class ArrayShare(NamedTuple):
    """What one array of a state holds of a tensor."""

    info: TensorInfo
    view: View
    place: Unbound
    is_plain: bool  # whether its elements are all the bytes of an array on the host, in order

    def bound(self, outline: StateOutline) -> Resolved:
        return Resolved(self.info.name, BARE, self.info.shape, self.view, outline.bind(self.place))


class RankPlan(NamedTuple):
    stored: list[ArrayShare]
    compared: list[ArrayShare]  # with other ranks' replicas (WRI-5)
    padded: list[ArrayShare]  # whose padding must be zero


class SavePlan(NamedTuple):
    tensors: TensorTable
    ranks: dict[int, RankPlan]


_plans = Memo[SavePlan]()
_dense_strides = lru_cache(maxsize=4096)(c_strides)


def plan_save(
    outlines: Mapping[int, StateOutline], world_size: int, spread_replicas: bool
) -> SavePlan:
    """For the ranks of one process."""
    keys = [(rank, outline.key) for rank, outline in outlines.items()]
    key = (world_size, bool(spread_replicas), keys) if all(own for _, own in keys) else None
    if (plan := _plans.recall(key)) is None:
        plan = _plan(outlines, world_size, spread_replicas)
        items = len(plan.tensors) + sum(map(len, chain(*plan.ranks.values()))) // 2
        _plans.remember(key, plan, items, 4 * sum(each.text_bytes for each in outlines.values()))
    return plan


def _plan(outlines: Mapping[int, StateOutline], world_size: int, spread_replicas: bool) -> SavePlan:
    held = {r: resolve_state(each.state, r, each.take, world_size) for r, each in outlines.items()}
    tensors: dict[str, TensorInfo] = {}
    for own in held.values():
        tensors |= _tensors([t for t in own if t.name not in tensors], everywhere(world_size))
    pinned = {t.name for t in chain(*held.values()) if t.shard.source_rank is not None}
    table = TensorTable.checked(tensors, world_size)
    unpinned = (info for name, info in tensors.items() if name not in pinned)
    if spread_replicas and (spread := spread_over_replicas(unpinned)):  # WRI-9
        table = TensorTable.checked(tensors | spread, world_size)

    @cache
    def replica_held(layout: Any, rank: int) -> tuple[int | None, bool]:
        """Which one the rank has, and whether any other lies in another array."""
        if not isinstance(layout, Layout) or replica_count(layout) == 1:
            return 0, False
        has_one_copy = len(held) > 1 and np.isin(replica_sets(layout), [*held]).all()
        return replica_number(layout, rank), not has_one_copy

    ranks = {rank: RankPlan([], [], []) for rank in held}
    for rank, own in held.items():
        places = outlines[rank].unbind(local.memory for local in own)
        for (name, shard, _, view, memory), place in zip(own, places, strict=True):
            share = ArrayShare(table[name], view, place, _is_plain(view, memory))
            replica, has_others = replica_held(share.info.layout, rank)
            if view.box != view.region.shape and not shard.discard_padding:
                ranks[rank].padded.append(share)
            if view.region.size and replica == share.info.replica:
                ranks[rank].stored.append(share)
            if view.region.size and has_others and name not in pinned:
                ranks[rank].compared.append(share)
    return SavePlan(table, ranks)


def _is_plain(view: View, memory: Memory) -> bool:
    if not memory.device.is_host or not view.region.size:
        return False
    is_whole = copies_out(view, memory, view.region) == (Copy(0, 0, len(memory.span)),)
    return is_whole and memory.offset == 0


def _tensors(held: list[Resolved], default: Layout) -> dict[str, TensorInfo]:
    tensors: dict[str, TensorInfo] = {}
    with blame() as culprit:
        for number, local in enumerate(held):
            if number and is_another_region(held[number - 1], local):
                continue
            culprit.tensor = local.name
            info = _describe(local, default)
            known = tensors.setdefault(info.name, info)
            if known is not info and (isinstance(info.layout, Layout) or differences(known, info)):
                cause = "the state has it twice, and not as two regions of one tensor"
                raise Error(Code.INVALID_ARGUMENT, cause)
    return tensors


def _describe(local: Resolved, default: Layout) -> TensorInfo:
    shard = local.shard
    layout = default if shard.layout is None else as_layout(shard.layout)
    attributes = copy_of(shard.attributes) if shard.attributes else {}  # A plan outlives the call.
    info = describe_tensor(local, layout if shard.region is None else Explicit(), attributes)
    if shard.source_rank is None:
        return info
    replica = replica_number(layout, shard.source_rank) if shard.region is None else None
    if replica is None:
        raise Error(Code.INVALID_ARGUMENT, f"source_rank {shard.source_rank} holds no replica")
    return replace(info, replica=replica)


def copies_out(view: View, memory: Memory, region: Region) -> tuple[Copy, ...]:
    """Those that put a region of an array end to end."""
    itemsize, is_whole = memory.dtype.itemsize, region is view.region and view.window is None
    if is_whole and memory.strides == _dense_strides(region.shape, itemsize):
        return (Copy(memory.offset, 0, region.size * itemsize),)
    return _copies_out(view, memory.strides, memory.offset, region, itemsize)


@lru_cache(maxsize=4096)
def _copies_out(
    view: View, strides: tuple[int, ...], offset: int, region: Region, itemsize: int
) -> tuple[Copy, ...]:
    return plan_copies(
        view_placement(view, strides, offset), packed_placement(region, itemsize), itemsize
    )
