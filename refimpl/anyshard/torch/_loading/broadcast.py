"""Read each replicated tensor on one of the ranks that hold it, and send it to the others."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

from anyshard._documents.catalog import TensorInfo
from anyshard._job.ownership import digest_of
from anyshard.torch._collectives import BUCKET_BYTES, broadcast_tensors
from anyshard.torch._live.placements import local_tensor
from anyshard.torch._team import TorchTeam


class ReadingOnce:
    """Shares out the reading. Making one is the last meeting before any target changes.

    Attributes:
        received: the names that this rank need not read.
    """

    def __init__(
        self,
        team: TorchTeam,
        tensors: Mapping[str, torch.Tensor],
        sources: Mapping[str, TensorInfo],
    ) -> None:
        self._team = team
        self._sends: list[tuple[dist.ProcessGroup, int, list[torch.Tensor]]] = []
        self.received: set[str] = set()
        groups = {name: self._replicas(tensor) for name, tensor in tensors.items()}
        # A group goes by a digest, or the claims would grow with the square of the job.
        labels = {
            group: (digest_of(dist.get_process_group_ranks(group)), group.size())
            for group in set(groups.values())
            if group is not None
        }
        claim = [
            (
                name,
                f"{sources[name].name} {tensors[name].dtype}",
                *labels[group],
            )  # Ranks may differ.
            for name, group in groups.items()
            if group is not None
        ]
        by_group: defaultdict[dist.ProcessGroup, list[str]] = defaultdict(list)
        for name in sorted(_own_share(team, claim)):  # One order on all ranks, for the groups too.
            by_group[groups[name]].append(name)  # type: ignore[index]
        for group, names in by_group.items():
            total, done = sum(local_tensor(tensors[name]).nbytes for name in names) or 1, 0
            readers: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
            for name in names:  # Neighbours by name mostly lie together, and share chunks.
                shard = local_tensor(tensors[name])
                reader = min(done * group.size() // total, group.size() - 1)
                readers[reader].append(shard)
                done += shard.nbytes
                if reader != group.rank():
                    self.received.add(name)
            self._sends += [(group, reader, shards) for reader, shards in readers.items()]

    def send(self) -> None:
        for group, reader, shards in self._sends:
            broadcast_tensors(shards, reader, group, BUCKET_BYTES)

    def _replicas(self, tensor: torch.Tensor) -> dist.ProcessGroup | None:
        """A group whose ranks all hold these same elements, if they hold the tensor at all."""
        group = self._team.group
        if isinstance(tensor, DTensor):
            mesh, placements = tensor.device_mesh, enumerate(tensor.placements)
            dims = [dim for dim, placement in placements if isinstance(placement, Replicate)]
            is_member = mesh.get_coordinate() is not None
            group = mesh.get_group(max(dims, key=mesh.size)) if dims and is_member else None
        if group is None or group.size() == 1:
            return None
        return group if f"{tensor.device.type}:" in dist.get_backend_config(group) else None


def _own_share(team: TorchTeam, claim: list[Any]) -> set[str]:
    """The names claimed for which all of their group wants the same elements."""

    def incomplete(claims: list[Any]) -> list[str]:
        counts = Counter(tuple(wish) for each in claims for wish in each)
        return sorted({name for (name, *_, size), count in counts.items() if count != size})

    return {name for name, *_ in claim}.difference(team.meet("check its state", claim, incomplete))
