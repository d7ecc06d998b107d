"""DCP's StorageWriter.

DCP shows a writer the state only in `write_data`, and a tensor's name depends on objects that other
ranks have. So the whole of a collective save runs there, and DCP's plans only say who takes part.
"""

from __future__ import annotations

import json
import os
import secrets
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple, Unpack

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor
from torch.futures import Future

from anyshard._documents.values import encode
from anyshard._errors import blame
from anyshard._formats.importing.inventory import Inventory
from anyshard._job.background import absolute_location
from anyshard._job.collective_save import CollectiveSave
from anyshard._job.framework import Described, Options
from anyshard._job.ownership import Layouts, RankShare, find_replica_sets
from anyshard._job.team import DEFAULT_TIMEOUT, Team
from anyshard._layout.integers import ceil_div
from anyshard._options import WriteOptions, WriteSettings, listing_options
from anyshard._sources.problems import refused
from anyshard._state.shards import Shard
from anyshard._storage.locations import Location
from anyshard.torch import _internals
from anyshard.torch._dcp.naming import (
    PlannedItem,
    described,
    details_in,
    may_be_a_value,
    take_inventory,
)
from anyshard.torch._dcp.objects import as_value
from anyshard.torch._dcp.plans import box_of, finished
from anyshard.torch._framework import PyTorch
from anyshard.torch._live.placements import Placements
from anyshard.torch._live.values import dtype_name, to_array
from anyshard.torch._team import AgreedTeam, TorchTeam, is_distributed

_MESSAGE_BYTES = 2**22  # A TCPStore refuses twice that.


class _Briefing(NamedTuple):
    """What DCP's coordinator tells each rank."""

    team: str
    rank: int
    global_ranks: list[int]
    headers: dict[str, PlannedItem]  # only for the first rank


class StorageWriter(storage.StorageWriter):
    """Makes `dcp.save` and `dcp.async_save` write an anyshard checkpoint."""

    @listing_options(WriteOptions)
    def __init__(
        self,
        path: Location,
        *,
        overwrite: bool = False,
        timeout: float | timedelta = DEFAULT_TIMEOUT,
        **options: Unpack[WriteOptions],
    ) -> None:
        """A `checkpoint_id` that is given to DCP takes the place of `path`.

        Args:
            overwrite: replace the checkpoint at the path. It stays whole until the new one is.
            timeout: how many seconds to wait for another rank before naming it in an error.
        """
        WriteSettings.of(options)
        self._path = absolute_location(path)
        self._options = {**options, "overwrite": overwrite, "timeout": timeout}

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._path = absolute_location(checkpoint_id) if checkpoint_id else self._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return bool(os.fspath(checkpoint_id))

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise refused("use_collectives=False is not supported: the ranks commit together")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        self._held = plan  # before DCP gives each replicated item to one rank
        return replace(plan, storage_data=dist.get_rank() if is_distributed() else 0)

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        team, ranks = secrets.token_hex(8), [plan.storage_data for plan in plans]
        return [
            replace(
                plan, storage_data=_Briefing(team, rank, ranks, {} if rank else _headers(plans))
            )
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[storage.WriteResult]]:
        if not isinstance(planner, DefaultSavePlanner):
            raise refused("the planner must be a DefaultSavePlanner: others pickle their objects")
        if _internals.caches_plans(planner):
            raise refused("enable_plan_caching=True is not supported: each save needs its own plan")
        name, rank, global_ranks, _ = plan.storage_data
        team = AgreedTeam("save", name, rank, global_ranks, self._options)
        with team.reporting(), torch.no_grad():
            state = planner, self._held, plan
            CollectiveSave(_ThroughDCP(), team, self._path, state, self._options).run()
        return finished([])

    def finish(self, metadata: Metadata, results: list[list[storage.WriteResult]]) -> None:
        """`write_data` has committed."""


def _headers(plans: list[SavePlan]) -> dict[str, PlannedItem]:
    """In the order of the state dicts, which only the paths keep."""
    paths = {key: path for plan in plans for key, path in _paths(plan).items()}
    found: dict[str, PlannedItem] = {}
    for rank, plan in enumerate(plans):
        for item in plan.items:
            key, tensor = item.index.fqn, item.tensor_data
            if key not in found:
                kind = (tuple(tensor.size), dtype_name(tensor.properties.dtype)) if tensor else ()
                found[key] = PlannedItem(paths.get(key, (key,)), rank, *kind)
    return {key: found[key] for key in paths if key in found} | found


def _paths(plan: SavePlan) -> Mapping[str, Any]:
    return plan.planner_data if isinstance(plan.planner_data, dict) else {}


class _ThroughDCP(PyTorch):
    def describe(self, team: TorchTeam, state: Any, options: Options) -> Any:
        return _PlannedSave(team, *state)


class _PlannedSave:
    """A rank's items. DTensors keep their meshes, and other shards are stored as DCP's boxes."""

    def __init__(
        self,
        team: TorchTeam,
        planner: DefaultSavePlanner,
        held: SavePlan,
        own: SavePlan,
    ) -> None:
        self._team, self._planner, self._placements = team, planner, Placements(team)
        self._headers: dict[str, PlannedItem] = own.storage_data.headers
        self._paths = _paths(held)
        self._contents: dict[str, Any] = {}
        self._shares: dict[str, RankShare] = {}
        self._boxes: defaultdict[str, list[Shard]] = defaultdict(list)
        chosen = {item.index for item in own.items}
        with blame() as culprit:
            for item in held.items:
                culprit.tensor = key = item.index.fqn
                if item.tensor_data is None:
                    self._contents[key] = encode(as_value(planner.lookup_object(item.index)))
                else:
                    self._add_tensor(item, is_chosen=item.index in chosen)

    def _add_tensor(self, item: WriteItem, *, is_chosen: bool) -> None:
        key, planned, array = item.index.fqn, item.tensor_data, self._planner.resolve_data(item)
        assert planned is not None and isinstance(array, torch.Tensor)
        shape, chunk, live = tuple(planned.size), planned.chunk, self._planner.state_dict.get(key)
        if item.type == WriteItemType.TENSOR:
            self._shares[key] = RankShare(array, shape, None)
        elif (share := self._share_of(live)) and (share.shape, share.array.shape) == (
            shape,
            array.shape,
        ):
            self._shares[key] = share._replace(array=array)
        elif is_chosen:
            self._boxes[key].append(Shard(array, shape, region=box_of(chunk.offsets, chunk.sizes)))
        path, size = self._paths.get(key, ()), array.numel()
        if is_chosen and array.shape == shape and may_be_a_value(key, path, size, array.itemsize):
            self._contents[key] = encode(to_array(array))

    def _share_of(self, live: Any) -> RankShare | None:
        share = self._placements.share_of(live) if isinstance(live, DTensor) else None
        return None if share is None or hasattr(share.array, "__create_write_items__") else share

    def agree(self) -> Described:
        team, inventory = self._team, Inventory()
        layouts = Layouts(team.size, team.rank)
        ballots = _gather(team, [self._contents, layouts.claims(self._shares)])

        def name_all() -> Any:
            nonlocal inventory
            contents, claims = zip(*ballots, strict=True)
            inventory = take_inventory(self._headers, contents)
            return described(inventory, self._headers), find_replica_sets(claims)

        named, replica_sets = team.ask_first("name the tensors", name_all)
        copies = {key: tuple(map(tuple, sets)) for sets, keys in replica_sets for key in keys}
        shards: dict[str, Shard | list[Shard]] = {}
        for key, description in named.items():
            name, writer, details = details_in(description)
            if key in self._shares:  # As in DCP, replicas are not compared.
                share = self._shares[key]
                shards[name] = layouts.shard(
                    share, copies.get(key, ()), source_rank=writer, **details
                )
            elif key in self._boxes:
                shards[name] = [replace(box, **details) for box in self._boxes[key]]
        return Described(shards, inventory.optimizers, inventory.values, {})


def _gather(team: Team, payload: Any) -> list[Any]:
    """As `Team.gather`, for a payload of any size."""
    stage, text = "describe its state", json.dumps(payload)
    count = team.meet(stage, ceil_div(len(text), _MESSAGE_BYTES), max)
    starts = range(0, count * _MESSAGE_BYTES, _MESSAGE_BYTES)
    rounds = [team.gather(stage, text[start : start + _MESSAGE_BYTES]) for start in starts]
    return [json.loads("".join(parts)) for parts in zip(*rounds, strict=True)]
