"""From a DTensor's placements to its cuts, and to this rank's share of it."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor import Shard as ShardPlacement

from anyshard._devices.torch_intake import PLAIN_TYPES
from anyshard._documents.packed import shard_suffix
from anyshard._errors import Code, Error
from anyshard._job.ownership import Layouts, RankShare, Spread
from anyshard._layout.layout import Layout
from anyshard._layout.steps import Split
from anyshard._state.resolve import as_shards, view_of
from anyshard._state.shards import Shard
from anyshard._state.snapshot import copy_of
from anyshard.torch import _internals
from anyshard.torch._team import TorchTeam

EMPTY_SHARD = "[empty "
_USUAL_TYPES = frozenset([*PLAIN_TYPES, DTensor])


class Placements:
    """Reads tensors in a team's ranks. A model has few distinct placements, so all are kept."""

    def __init__(self, team: TorchTeam) -> None:
        self._rank_of = {rank: number for number, rank in enumerate(team.global_ranks)}
        self._spreads: dict[object, Spread] = {}
        self._rank, self._layouts = team.rank, Layouts(team.size, team.rank)

    def shares_of(self, tensor: Any) -> list[RankShare]:
        """For a Shard, a list of them or a ShardedTensor too. Some have several on one rank."""
        if is_dense(tensor):
            return [self.share_of(tensor)]
        if _internals.is_sharded_tensor(tensor):
            tensor = _as_shards(tensor)
        return [
            RankShare(each.array, getattr(each.array, "shape", ()), None, _without_array(each))
            for each in as_shards(tensor)
        ]

    def local_shape(self, share: RankShare) -> tuple[int, ...]:
        layout = self._layouts.shard(share).layout
        assert isinstance(layout, Layout)
        return layout.local_shape(share.shape, self._rank)

    def shard_name(self, share: RankShare) -> str:
        """Such as `[0:4,0:8]`, for a DTensor's or a Shard's share. It is "" if nothing is cut."""
        _, axes, steps = share.spread or ((), (), ())
        if not share.is_placed and all(dict(axes)[step.axes[0]] == 1 for step in steps):
            return ""
        shard = self._layouts.shard(share)
        region = view_of(tuple(shard.shape or ()), shard.layout, shard.region, self._rank).region
        # Ranks whose shards are empty are not each other's replicas.
        return shard_suffix(region) if region.size else f"{EMPTY_SHARD}{self._rank}]"

    def share_of(self, tensor: torch.Tensor) -> RankShare:
        if not isinstance(tensor, DTensor):
            return RankShare(tensor, tensor.shape, None)
        key = tensor.device_mesh, tensor.placements
        if (spread := self._spreads.get(key)) is None:
            spread = self._spreads[key] = self._spread(*key)
        for step in spread.steps:
            if step.sections != 1:
                _check_sections(tensor, step, dict(spread.axes)[step.axes[0]])
        return RankShare(local_tensor(tensor), tensor.shape, spread)

    def _spread(self, mesh: DeviceMesh, placements: Sequence[Placement]) -> Spread:
        ranks, names = mesh.mesh.flatten().tolist(), _axis_names(mesh)
        if outside := [rank for rank in ranks if rank not in self._rank_of]:
            cause = f"its mesh has rank {outside[0]}, which is not in the group"
            raise Error(Code.INVALID_ARGUMENT, cause)
        return Spread(
            tuple(self._rank_of[rank] for rank in ranks),
            tuple(zip(names, mesh.shape, strict=True)),
            tuple(_splits(names, mesh.shape, placements)),
        )


def is_tensor(item: Any) -> bool:
    """Whether it stands for one tensor, as a Shard does, or a list of Shards with regions."""
    if isinstance(item, list | tuple):
        return bool(item) and all(isinstance(s, Shard) and s.region is not None for s in item)
    return isinstance(item, torch.Tensor | Shard)


def is_dense(item: Any) -> bool:
    """Whether it is a tensor or a DTensor, and not a ShardedTensor, which few operations take."""
    if type(item) in _USUAL_TYPES:
        return True
    return isinstance(item, torch.Tensor) and not _internals.is_sharded_tensor(item)


def placed_like(given: Any, tensor: Any) -> Any:
    """State that has the shape of a parameter which is sharded by hand is sharded as that is."""
    if not (isinstance(given, Shard) and is_dense(tensor) and tensor.shape == given.array.shape):
        return tensor
    return Shard(tensor, given.shape, given.layout, region=given.region)


def _as_shards(tensor: Any) -> list[Shard]:
    shape, shards = tuple(tensor.size()), []
    for each in tensor.local_shards():
        boxes = zip(each.metadata.shard_offsets, each.metadata.shard_sizes, strict=True)
        shards.append(Shard(each.tensor, shape, region=tuple(slice(a, a + n) for a, n in boxes)))
    nothing = torch.empty((0,) * len(shape), dtype=tensor.dtype)
    return shards or [Shard(nothing, shape, region=(slice(0, 0),) * len(shape))]


def _without_array(shard: Shard) -> Shard:
    return replace(shard, array=None, attributes=copy_of(shard.attributes))


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements, sharing their memory. Gradient mode must be off."""
    if not isinstance(tensor, DTensor):
        return tensor
    shard = tensor.to_local()
    return shard.wait() if hasattr(shard, "wait") else shard  # A collective may still be writing.


def _check_sections(tensor: DTensor, step: Split, cuts: int) -> None:
    assert isinstance(step.sections, int)
    strided = next(each for each in tensor.placements if _internals.split_factor(each))
    is_even = not tensor.shape[step.dim] % (step.sections * cuts)
    if not is_even and not _internals.strides_by_sections():
        cause = f"torch {torch.__version__} cuts the uneven sections of {strided!r} its own way"
        raise Error(Code.INVALID_ARGUMENT, f"{cause}; redistribute() it first")


def _axis_names(mesh: DeviceMesh) -> list[str]:
    names = list(mesh.mesh_dim_names or ())
    if names and all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,47}", name) for name in names):
        return names
    return ["dp"] if mesh.ndim == 1 else [f"axis{number}" for number in range(mesh.ndim)]


def _splits(names: list[str], sizes: Sequence[int], placements: Sequence[Placement]) -> list[Split]:
    """The cuts in the order that they were made.

    Placements apply from left to right, but a strided shard comes after the cuts to its right
    whose sizes multiply to its split factor. That is how FSDP2 marks having cut a TP shard.
    """
    orders: defaultdict[int, list[tuple[int, Split]]] = defaultdict(list)
    for name, size, placement in reversed(list(zip(names, sizes, placements, strict=True))):
        if isinstance(placement, Replicate):
            continue
        factor = _internals.split_factor(placement)
        if factor is None and not isinstance(placement, ShardPlacement):
            cause = f"its placement {placement!r} is not a cut of it; redistribute() it first"
            raise Error(Code.INVALID_ARGUMENT, cause)
        dim = placement.dim  # type: ignore[attr-defined]
        order = orders[dim]
        factors = [math.prod(size for size, _ in order[:at]) for at in range(len(order) + 1)]
        if (factor or 1) in factors:
            order.insert(factors.index(factor or 1), (size, Split((name,), dim)))
        elif not order:  # By itself it takes its cut of each of so many sections.
            order.append((size, Split((name,), dim, sections=int(factor or 1))))
        else:
            cause = f"the placements {tuple(placements)} are not an order of cuts"
            raise Error(Code.INVALID_ARGUMENT, cause)
    return [step for dim in sorted(orders, reverse=True) for _, step in orders[dim]]
