"""From a DTensor's placements to its cuts, and to this rank's share of it."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor import Shard as ShardPlacement

from anyshard._errors import Code, Error
from anyshard._job.ownership import RankShare, Spread
from anyshard._layout.steps import Split
from anyshard.torch._team import TorchTeam


class Placements:
    """Reads tensors in a team's ranks. A model has few distinct placements, so all are kept."""

    def __init__(self, team: TorchTeam) -> None:
        self._rank_of = {rank: number for number, rank in enumerate(team.global_ranks)}
        self._spreads: dict[object, Spread] = {}

    def share_of(self, tensor: torch.Tensor) -> RankShare:
        if not isinstance(tensor, DTensor):
            return RankShare(tensor, tensor.shape, None)
        key = tensor.device_mesh, tensor.placements
        if (spread := self._spreads.get(key)) is None:
            spread = self._spreads[key] = self._spread(*key)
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


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements, sharing their memory. Gradient mode must be off."""
    if not isinstance(tensor, DTensor):
        return tensor
    shard = tensor.to_local()
    return shard.wait() if hasattr(shard, "wait") else shard  # A collective may still be writing.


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
        factor = getattr(placement, "split_factor", None)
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


def new_like(model: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Laid out as `model` if it has its shape, and otherwise whole on each of its ranks."""
    if tuple(model.shape) == shape:
        return torch.empty_like(model, dtype=dtype)
    whole = torch.empty(shape, dtype=dtype, device=model.device)
    if not isinstance(model, DTensor):
        return whole
    # That moves it to the mesh's device, where an offloaded parameter is not.
    return DTensor.from_local(whole, model.device_mesh).to(model.device)
