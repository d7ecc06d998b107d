"""One process's share of a pytree, as the parts of its devices.

A host view of a JAX array keeps the bytes that it shows: JAX leaves such a buffer alone even if
the array is donated. So taking the views is all the snapshot that an async save needs.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from anyshard import _dtypes
from anyshard._documents.catalog import TensorInfo
from anyshard._dtypes import Array
from anyshard._errors import Code, Error, blame
from anyshard._formats.importing.file_source import StoredTensor
from anyshard._formats.importing.inventory import dotted
from anyshard._formats.orbax.train_state import read_state
from anyshard._job.framework import Described, Options
from anyshard._job.team import Team
from anyshard._layout.region import Box
from anyshard._state.shards import Shard
from anyshard._state.snapshot import SnapshotBuffer
from anyshard.jax._leaves import ARRAYS, FlatTree, is_key
from anyshard.jax._shardings import DeviceRanks, box_of, boxes_by_device, slices_of, whole_box


@dataclass(frozen=True, eq=False, kw_only=True)
class _HeldArray(StoredTensor):
    """What this process has of an array: each distinct shard once."""

    name: str
    shards: dict[Box, Any]  # on their devices, until `fetch`
    sharding: Sharding | None  # None for one that each process has whole, by itself

    def fetch(self) -> None:
        self.shards.update({box: np.asarray(shard) for box, shard in self.shards.items()})

    def read(self) -> Array:
        if (whole := self.shards.get(whole_box(self.shape))) is not None:
            return np.asarray(whole)
        whole = np.empty(self.shape, self.dtype)
        if sum(shard.size for shard in self.shards.values()) < whole.size:
            cause = "other processes hold some of it, so this one cannot save it alone"
            advice = "" if self.shape else "; a step or a count must be in every process"
            raise Error(Code.INVALID_ARGUMENT, cause + advice, tensor=self.name)
        for box, shard in self.shards.items():
            whole[slices_of(box)] = shard
        return whole


class TreeDescription:
    def __init__(self, team: Team, tree: Any, options: Options) -> None:
        is_delta = options.get("base") is not None
        if is_delta and options.get("inherit") is None:
            cause = "base= needs inherit=, since a pytree does not say which parameters are frozen"
            raise Error(Code.INVALID_ARGUMENT, cause)
        self._team, self._mutable = team, []
        flat, leaves = FlatTree(tree), {}
        with blame() as culprit:
            for number, (path, leaf) in enumerate(flat.leaves.items()):
                culprit.tensor = dotted(path)
                if isinstance(leaf, jax.Array) and is_key(leaf):
                    flat.form.keys[path] = str(jax.random.key_impl(leaf))
                    leaf = jax.random.key_data(leaf)
                leaves[path] = (
                    _held(dotted(path), leaf, number) if isinstance(leaf, ARRAYS) else leaf
                )
                if isinstance(leaf, np.ndarray):
                    self._mutable.append(leaves[path])
        self._inventory = read_state(leaves, flat.form, warns=False, is_delta=is_delta)
        self._arrays = cast(dict[str, _HeldArray], self._inventory.stored)
        with blame() as culprit:
            for culprit.tensor, array in self._arrays.items():
                array.fetch()

    def snapshot(
        self, buffer: SnapshotBuffer, threads: int, skipped: Container[str]
    ) -> Callable[[], None]:
        places = [(array.shards, box) for array in self._mutable for box in array.shards]
        copies = buffer.copy([("", shards[box]) for shards, box in places], threads)
        for (shards, box), copy in zip(places, copies, strict=True):
            shards[box] = copy
        return lambda: None

    def started(self) -> None:
        pass

    def agree(self) -> Described:
        spread = self._spread()
        processes = range(self._team.size) if self._team.size > 1 else [jax.process_index()]
        ranks = DeviceRanks(spread.values(), processes)
        ours = [
            rank for each, rank in ranks.of.items() if each.process_index == jax.process_index()
        ]
        states: dict[int, dict[str, Any]] = {rank: {} for rank in ours}
        with blame() as culprit:
            for name, info in self._inventory.tensors.items():
                culprit.tensor, array = name, self._arrays[name]
                if name in spread:
                    shares = dict(_shares(info, array, spread[name], ranks))
                else:
                    shares = dict.fromkeys(ours, _shard(info, array.read()))
                for rank, shard in shares.items():
                    states[rank][name] = shard
        optimizers, values = self._inventory.optimizers, self._inventory.values
        return Described({}, optimizers, values, {}, states, len(ranks.of))

    def _spread(self) -> dict[str, Sharding]:
        """The arrays that are one array for the whole team. Of any other, each has its own copy."""
        absent = [name for name, array in self._arrays.items() if not array.shards]
        elsewhere = self._team.meet(
            "begin the save", absent, lambda all_: dict.fromkeys(chain(*all_))
        )
        spread = {}
        for name, array in self._arrays.items():
            if (sharding := array.sharding) is None:
                continue
            if self._team.size > 1:
                is_spread = name in elsewhere or not sharding.is_fully_addressable
            else:
                is_plain = sharding.is_fully_replicated and not isinstance(sharding, NamedSharding)
                is_spread = sharding.is_fully_addressable and not is_plain
            if is_spread:
                spread[name] = sharding
        return spread


def _held(name: str, leaf: Any, number: int) -> _HeldArray:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise Error(Code.INVALID_ARGUMENT, "a ShapeDtypeStruct has no data; save real arrays")
    dtype = _dtypes.named(_dtypes.name_of(leaf.dtype.newbyteorder("=")))
    if isinstance(leaf, np.ma.MaskedArray):
        raise Error(Code.INVALID_ARGUMENT, "its mask would be lost; save its data and its mask")
    if isinstance(leaf, np.ndarray):
        whole = {whole_box(leaf.shape): np.asarray(leaf, dtype)}
        return _HeldArray(leaf.shape, dtype, (), name=name, shards=whole, sharding=None)
    if leaf.is_deleted():
        cause = "the array was deleted or donated; save the tree that the last step returned"
        raise Error(Code.INVALID_ARGUMENT, cause)
    if isinstance(leaf.sharding, NamedSharding) and leaf.sharding.spec.unreduced:
        raise Error(Code.INVALID_ARGUMENT, "the array is unreduced; reshard it to its sum first")
    own = leaf.addressable_shards
    turn = number % max(len(own), 1)  # So that replicas leave through every device's link.
    shards = {box_of(each.index, leaf.shape): each.data for each in own[turn:] + own[:turn]}
    for shard in shards.values():
        shard.copy_to_host_async()
    return _HeldArray(leaf.shape, dtype, (), name=name, shards=shards, sharding=leaf.sharding)


def _shares(
    info: TensorInfo, array: _HeldArray, sharding: Sharding, ranks: DeviceRanks
) -> Iterator[tuple[int, Shard]]:
    if layout := ranks.layout(sharding):
        shards = {box: _shard(info, data, layout=layout) for box, data in array.shards.items()}
        for device, box in boxes_by_device(sharding, info.shape).items():
            yield ranks.of[device], shards[box]
        return
    everywhere = boxes_by_device(sharding, info.shape, own=False)
    storers = {everywhere[each]: each for each in sorted(everywhere, key=lambda d: -d.id)}
    for box, device in storers.items():
        if device.process_index == jax.process_index():
            yield ranks.of[device], _shard(info, array.shards[box], region=slices_of(box))


def _shard(info: TensorInfo, data: Array, **place: Any) -> Shard:
    return Shard(
        data,
        info.shape,
        role=info.role,
        parameter=info.parameter,
        slot=info.slot,
        trainable=info.trainable,
        attributes=info.attributes,
        **place,
    )
