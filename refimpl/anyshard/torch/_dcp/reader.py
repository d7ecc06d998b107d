"""DCP's StorageReader. DCP sees each tensor as one chunk, and the reader finds its pieces."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from operator import setitem
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.tensor import DTensor
from torch.futures import Future

from anyshard._documents.catalog import TensorInfo
from anyshard._documents.tags import TreePath
from anyshard._dtypes import DType
from anyshard._errors import Code, Error, blame
from anyshard._formats.importing.inventory import children
from anyshard._formats.opening import open_loader
from anyshard._job.collective_save import saver
from anyshard._job.load_plan import ABSENT
from anyshard._job.ownership import Layouts
from anyshard._layout.region import whole
from anyshard._read.fill import fill, read_elements
from anyshard._sources.problems import refused
from anyshard._state.matching import Matching, mismatch, require_match
from anyshard._state.names import require_tensor
from anyshard._state.shards import Shard
from anyshard._storage.locations import Location
from anyshard.torch import _internals
from anyshard.torch._dcp.keys import FlatItem, SavedKeys
from anyshard.torch._dcp.objects import as_object
from anyshard.torch._dcp.plans import box_of, finished
from anyshard.torch._live.placements import Placements, local_tensor
from anyshard.torch._live.values import to_tensor, torch_dtype
from anyshard.torch._team import AgreedTeam, is_distributed

_Later = Callable[[], object]


class StorageReader(storage.StorageReader):
    """Makes `dcp.load` read any anyshard checkpoint."""

    def __init__(
        self,
        path: Location,
        *,
        model_key: str | None = None,
        optimizer_key: str | None = None,
        base: Location | None = None,
        verify: bool = True,
        threads: int | None = None,
        format: str | None = None,  # noqa: A002
    ) -> None:
        """A `checkpoint_id` that is given to DCP takes the place of `path`.

        Args:
            model_key: where the state dict has the model, such as "app.model". It is not needed
                for the key that it was saved under, for "model", or for the top level.
            optimizer_key: likewise, for the checkpoint's one optimizer and "optimizer".
            base, verify, threads, format: as for `anyshard.open`.
        """
        self._path, self._roots = path, (model_key, optimizer_key)
        self._options = format, base, verify, threads

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._path = checkpoint_id or self._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return bool(os.fspath(checkpoint_id))

    def read_metadata(self) -> Metadata:  # With **kwargs, DCP would try a failure again.
        saver.wait()
        self._loader = open_loader(self._path, *self._options)
        source, (rank, size) = self._loader.source, _place_in_job()
        own = source.rank_values(rank) if source.catalog.value_ranks == size else {}
        self._keys = SavedKeys(source.catalog, own, *self._roots)
        paths = {key: item.path for key, item in self._keys.listed.items()}
        return Metadata(_MetadataByKey(self._keys), planner_data=paths)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """`read_metadata` has opened the checkpoint."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        with blame(file=self._loader.path):
            self._keys.check_one_spelling(item.storage_index.fqn for item in plan.items)
        return replace(plan, storage_data=self._loader.id)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        for rank, plan in enumerate(plans):
            if (found := plan.storage_data) != (first := plans[0].storage_data):
                cause = f"rank 0 found save {first}, but rank {rank} found {found}"
                raise Error(Code.CONFLICT, cause, file=self._loader.path)
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        tensors = [item for item in plan.items if item.type == LoadItemType.TENSOR]
        objects = [item for item in plan.items if item.type == LoadItemType.BYTE_IO]
        if objects and type(planner).load_bytes is not DefaultLoadPlanner.load_bytes:
            cause = "the planner has a load_bytes of its own, and there is no pickle to give it"
            raise refused(cause, objects[0].dest_index.fqn)
        afterwards: list[_Later] = []
        with torch.no_grad(), blame(file=self._loader.path):
            with blame() as culprit:
                for item in objects:
                    culprit.tensor = item.dest_index.fqn
                    self._plan_value(item, planner, afterwards)
            # A planner that acts on each tensor may have only one in hand at a time.
            is_plain = type(planner).commit_tensor is DefaultLoadPlanner.commit_tensor
            for items in [tensors] if is_plain else [[item] for item in tensors]:
                self._read_tensors(items, planner)
            for step in afterwards:
                step()
        return finished(None)

    def _read_tensors(self, items: Sequence[ReadItem], planner: Any) -> None:
        loader, matching = self._loader, Matching(_place_in_job()[0], cast=True)
        targets, live = list(map(planner.resolve_tensor, items)), getattr(planner, "state_dict", {})
        for item, target in zip(items, targets, strict=True):
            key, saved = item.dest_index.fqn, self._keys.find(item.storage_index.fqn)
            assert saved is not None
            shard = _strided(live.get(key)) or Shard(
                target, region=box_of(item.storage_offsets, item.lengths)
            )
            for _, _, memory in matching.targets_in({key: shard}):
                matching.add(key, shard, memory, saved.content)
        loader.check_twins(matching)
        require_match(matching.report(()), matching.problems, strict=True, partial=True, file=None)
        fill(loader.source, matching.wanted, (), loader.fetch())
        for item, target in zip(items, targets, strict=True):
            planner.commit_tensor(item, target)

    def _plan_value(self, item: ReadItem, planner: Any, afterwards: list[_Later]) -> None:
        key, flat = item.dest_index.fqn, planner.state_dict
        if (value := self._keys.value(item.storage_index.fqn, flat)) is ABSENT:
            return
        live = flat.get(key)
        value = as_object(value, live, partial(self._whole_tensor, live))
        if isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor):
            own = local_tensor(live)
            if own.shape != value.shape and not own.numel() == value.numel() == 1:
                saved = tuple(value.shape)
                raise mismatch(f"the target has shape {tuple(own.shape)}, but {saved} was saved")
            afterwards.append(partial(own.copy_, value.reshape(own.shape)))
        else:
            place = _place_in(planner.original_state_dict, planner.mappings.get(key, (key,)))
            afterwards.append(partial(setitem, *place, value))

    def _whole_tensor(self, live: Any, path: TreePath, name: str) -> torch.Tensor:
        if _has_dtensor(live):
            raise mismatch("DCP cannot load a DTensor that is in a tuple")
        source = self._loader.source
        info = require_tensor(source.catalog, name)
        elements = read_elements(source, info, whole(info.shape), self._loader.fetch())
        return to_tensor(elements.reshape(info.shape))


class _MetadataByKey(dict[str, Any]):
    """DCP's metadata by key. It also answers to keys that it does not list."""

    def __init__(self, keys: SavedKeys) -> None:
        self._saved = keys
        for key, item in keys.listed.items():
            with suppress(Error):  # for a dtype that PyTorch lacks
                self[key] = _entry(item)

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self._saved.find(str(key)) is not None

    def __missing__(self, key: str) -> Any:
        if (item := self._saved.find(key)) is None:
            raise KeyError(key)
        with blame(tensor=key):
            return _entry(item)


def _entry(item: FlatItem) -> TensorStorageMetadata | BytesStorageMetadata:
    if not isinstance(info := item.content, TensorInfo):
        return BytesStorageMetadata()
    size = torch.Size(info.shape)
    chunk = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(_properties(info.dtype), size, [chunk])


@lru_cache
def _properties(dtype: DType) -> TensorProperties:
    return TensorProperties(torch_dtype(dtype))


def _place_in_job() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if is_distributed() else (0, 1)


def _strided(live: Any) -> Shard | None:
    """DCP takes every shard for one box, and a strided shard need not be."""
    if not isinstance(live, DTensor) or not any(map(_internals.split_factor, live.placements)):
        return None
    rank, size = _place_in_job()
    team = AgreedTeam("load", "unused", rank, list(range(size)), {})
    return Layouts(size, rank).shard(Placements(team).share_of(live))


def _has_dtensor(tree: Any) -> bool:
    return isinstance(tree, DTensor) or any(_has_dtensor(each) for _, each in children(tree))


def _place_in(tree: Any, path: TreePath) -> tuple[Any, Any]:
    """The container and the key at the end of `path`, in which DCP has made text of every key."""
    key = path[0]
    if isinstance(tree, Mapping) and key not in tree:
        key = next((each for each in tree if str(each) == key), key)
    return _place_in(tree[key], path[1:]) if path[1:] else (tree, key)
