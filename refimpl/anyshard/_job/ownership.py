"""From what each rank says that it holds, to layouts and group names that all ranks share."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from anyshard._documents.catalog import as_names
from anyshard._errors import Code, Error
from anyshard._layout.holders import replica_sets
from anyshard._layout.layout import Layout, Mesh, as_layout
from anyshard._layout.steps import Split
from anyshard._state.shards import Shard

ReplicaSets = tuple[tuple[int, ...], ...]  # each set of ranks that holds a whole copy between them


class Spread(NamedTuple):
    """A sharded tensor's mesh, in a team's ranks, and its cuts on that mesh."""

    ranks: tuple[int, ...]
    axes: tuple[tuple[str, int], ...]
    steps: tuple[Split, ...]


class RankShare(NamedTuple):
    """A rank's share of a tensor, with no reference to anything else that is live.

    `placed` is what the caller has said of it, in a Shard with no array.
    """

    array: Any
    shape: tuple[int, ...]
    spread: Spread | None
    placed: Shard | None = None

    @property
    def is_placed(self) -> bool:
        given = self.placed
        return given is not None and not (given.layout is None and given.region is None)


class Layouts:
    """Describes tensors in a team's ranks. A model has few distinct layouts, so all are kept."""

    def __init__(self, size: int, rank: int) -> None:
        self._size, self._rank = size, rank
        self._layouts: dict[object, Layout] = {}

    def shard(self, held: RankShare, copies: ReplicaSets = (), **details: Any) -> Shard:
        """A save needs `copies` for a tensor that not all ranks have, or have on one mesh."""
        key = held.spread, copies
        if any(key) and key not in self._layouts:
            self._layouts[key] = self._derive(*key)
        shard = Shard(held.array, held.shape, self._layouts.get(key), **details)
        if (given := held.placed) is None:
            return shard
        said = {key: each for key, each in vars(given).items() if each is not None}
        said["aliases"] = list(
            dict.fromkeys([*shard.aliases, *as_names(given.aliases, "an alias")])
        )
        said["attributes"] = {**shard.attributes, **given.attributes}
        return replace(shard, **said)

    def claims(self, tensors: Mapping[str, RankShare]) -> list[Any]:
        """This rank's side of `find_replica_sets`: its names, by the ranks that share its copy.

        Only a mesh's first rank lists the others, or the claims would grow with the job's square.
        """
        names: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, held in tensors.items():
            ranks = held.spread.ranks if held.spread else ()
            if len(ranks) < self._size and not held.is_placed:
                names[ranks].append(name)
        return [
            (digest_of(ranks), ranks if ranks[:1] in ((), (self._rank,)) else None, own)
            for ranks, own in names.items()
        ]

    def sharers(self, whole: RankShare, copies: ReplicaSets) -> ReplicaSets:
        """The ranks whose share of a sharded tensor is the same as ours, each as a set of one."""
        layout = self.shard(whole, copies).layout
        if layout is None:
            return ((self._rank,),)
        sets = replica_sets(as_layout(layout))
        return tuple((rank,) for rank in sets[(sets == self._rank).any(1)].ravel().tolist())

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
    meshes = {key: tuple(mesh) for claim in claims for key, mesh, _ in claim if mesh is not None}
    ranks_by_claim: defaultdict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
    for rank, claim in enumerate(claims):
        for key, _, names in claim:
            if key not in meshes:
                cause = f"rank {rank} has a shard of it, but the first rank of its mesh has none"
                raise Error(Code.GAP, cause, tensor=names[0])
            ranks_by_claim[key, tuple(names)].append(rank)
    claimants: defaultdict[str, list[int]] = defaultdict(list)
    for number, (_, names) in enumerate(ranks_by_claim):
        for name in names:
            claimants[name].append(number)
    alike: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
    for name, claimed_in in claimants.items():
        alike[tuple(claimed_in)].append(name)

    distinct, found = [(meshes[key], ranks) for (key, _), ranks in ranks_by_claim.items()], []
    for numbers, same in alike.items():
        own = [distinct[number] for number in numbers]
        if len({len(mesh) for mesh, _ in own}) > 1:
            first, second = min(own, key=lambda c: len(c[0])), max(own, key=lambda c: len(c[0]))
            cause = f"ranks {first[1][0]} and {second[1][0]} spread it over meshes of unlike sizes"
            raise Error(Code.DISAGREEMENT, cause, tensor=same[0])
        alone = {(rank,) for mesh, ranks in own if not mesh for rank in ranks}
        copies = sorted({mesh for mesh, _ in own if mesh} | alone)
        if own[0][0] or len(copies) < len(claims):
            found.append((tuple(copies), same))
    return found


def digest_of(ranks: Sequence[int]) -> str:
    return hashlib.blake2b(repr(list(ranks)).encode(), digest_size=8).hexdigest()


def name_groups(claims: Iterator[Sequence[tuple[str, str | None]]]) -> dict[str, str]:
    """Groups with the same settings are one group, in whatever order each rank lists them."""
    labels = {key: label for claim in claims for key, label in claim}
    if all(labels.values()) and len(set(labels.values())) == len(labels):
        return {key: str(label) for key, label in labels.items()}
    return {key: str(number) for number, key in enumerate(labels)}
