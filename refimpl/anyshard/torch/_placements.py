"""From DTensor placements, and from which ranks have a tensor at all, to layouts."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor import Shard as ShardPlacement

from anyshard._errors import Code, Error
from anyshard._layout.layout import Layout, Mesh
from anyshard._layout.steps import Split
from anyshard._state.shards import Shard
from anyshard.torch._team import Team

ReplicaSets = tuple[tuple[int, ...], ...]  # each set of ranks that holds a whole copy between them


class Spread(NamedTuple):
    """A DTensor's mesh, in a team's ranks, and the cuts that its placements stand for."""

    ranks: tuple[int, ...]
    axes: tuple[tuple[str, int], ...]
    steps: tuple[Split, ...]


class RankShare(NamedTuple):
    """A rank's share of a tensor, with no reference to anything else that is live."""

    array: Any
    shape: tuple[int, ...]
    spread: Spread | None


class Layouts:
    """Describes tensors in a team's ranks. A model has few distinct layouts, so all are kept."""

    def __init__(self, team: Team) -> None:
        self._size = team.size
        self._rank_of = {rank: number for number, rank in enumerate(team.global_ranks)}
        self._spreads: dict[object, Spread] = {}
        self._layouts: dict[object, Layout] = {}

    def held(self, tensor: torch.Tensor) -> RankShare:
        if not isinstance(tensor, DTensor):
            return RankShare(tensor, tensor.shape, None)
        key = tensor.device_mesh, tensor.placements
        if (spread := self._spreads.get(key)) is None:
            spread = self._spreads[key] = self._spread(*key)
        return RankShare(local_tensor(tensor), tensor.shape, spread)

    def shard(self, held: RankShare, copies: ReplicaSets = (), **details: Any) -> Shard:
        """A save needs `copies` for a tensor that not all ranks have, or have on one mesh."""
        key = held.spread, copies
        if any(key) and key not in self._layouts:
            self._layouts[key] = self._derive(*key)
        return Shard(held.array, held.shape, self._layouts.get(key), **details)

    def claims(self, tensors: Mapping[str, RankShare]) -> list[Any]:
        """This rank's side of `find_copies`: its names, by the ranks that share its copy."""
        names: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, held in tensors.items():
            ranks = held.spread.ranks if held.spread else ()
            if len(ranks) < self._size:
                names[ranks].append(name)
        return list(names.items())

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

    def _derive(self, spread: Spread | None, copies: ReplicaSets) -> Layout:
        if spread is None:
            return Mesh(world=self._size).own("world", [rank for (rank,) in copies])
        axes, copies, everyone = dict(spread.axes), copies or (spread.ranks,), [*range(self._size)]
        ranks = [rank for copy in copies for rank in copy]
        if len(copies) > 1:  # Tensor parallel within data parallel: the mesh shows only the first.
            name = "replica" if "replica" not in axes else max(axes, key=len) + "_replica"
            interleaved = [rank for same in zip(*copies, strict=True) for rank in same]
            if interleaved == everyone != ranks:
                axes, ranks = {**axes, name: len(copies)}, interleaved
            else:
                axes = {name: len(copies), **axes}
        return Layout(Mesh(axes, ranks=None if ranks == everyone else ranks), spread.steps)


def find_replica_sets(claims: Sequence[list[Any]]) -> list[tuple[ReplicaSets, list[str]]]:
    """Join all ranks' claims. A plain tensor that every rank has is left out."""
    ranks_by_claim: defaultdict[tuple[tuple[int, ...], tuple[str, ...]], list[int]]
    ranks_by_claim = defaultdict(list)
    for rank, claim in enumerate(claims):
        for mesh, names in claim:
            ranks_by_claim[tuple(mesh), tuple(names)].append(rank)
    claimants: defaultdict[str, list[int]] = defaultdict(list)
    for number, (_, names) in enumerate(ranks_by_claim):
        for name in names:
            claimants[name].append(number)
    alike: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
    for name, claimed_in in claimants.items():
        alike[tuple(claimed_in)].append(name)

    distinct, found = [(mesh, ranks) for (mesh, _), ranks in ranks_by_claim.items()], []
    for numbers, same in alike.items():
        own = [distinct[number] for number in numbers]
        if len({len(mesh) for mesh, _ in own}) > 1:
            first, second = min(own, key=lambda c: len(c[0])), max(own, key=lambda c: len(c[0]))
            cause = f"ranks {first[1][0]} and {second[1][0]} spread it over meshes of unlike sizes"
            raise Error(Code.DISAGREEMENT, cause, tensor=same[0])
        copies = sorted({mesh or (rank,) for mesh, ranks in own for rank in ranks})
        if own[0][0] or len(copies) < len(claims):
            found.append((tuple(copies), same))
    return found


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
