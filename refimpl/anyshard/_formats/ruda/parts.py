"""What is carried as bytes: schedulers, samplers, and all that anyshard does not know.

A part that can follow a job to other ranks is kept once, in the value `ruda` if it is small. Any
other is a tensor for each rank, with the world size that it is good for.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import msgpack
import numpy as np

from anyshard._formats.importing.packed_source import PackedTensor
from anyshard._formats.importing.request import TWO_SAVES
from anyshard._formats.ruda import containers as table
from anyshard._formats.ruda.records import Record
from anyshard._formats.ruda.wire import with_gaps
from anyshard._sources.problems import malformed


def is_hollow(tree: Any) -> bool:
    inside = tree.values() if type(tree) is dict else tree
    return tree is None or (type(tree) in (dict, tuple) and all(map(is_hollow, inside)))


def can_follow(parts: Sequence[Record], *, is_shared: bool) -> bool:
    """What one rank alone has may be its own, as a seed is, unless it is in a file of the job's."""
    first, *others = parts
    for other in others:  # A map's order differs from rank to rank.
        if first.tree != other.tree and not (
            first.data and other.data and first.data.is_copy_of(other.data)
        ):
            if first.container is not table.SCHEDULER:
                return False
            cause = f"the scheduler is {first.tree!r:.80}, and in {other.path} {other.tree!r:.80}"
            raise malformed(f"{TWO_SAVES}: {cause}", file=first.path)
    if first.container.category == table.OPAQUE and not is_hollow(first.tree):
        has_tensors = first.container is not table.UNKNOWN or any(
            type(each) is PackedTensor for each in with_gaps(first.tree)[1]
        )
        return not has_tensors and (is_shared or bool(others))
    return first.container.category != table.SAMPLER


def check_group(records: Sequence[Record]) -> None:
    """Of records that each give their rank in the job, or in its data-parallel group."""
    first, ranks = records[0].facts, {record.facts["job_rank"] for record in records}
    for record in records:
        for name in first.keys() - {"job_rank", "indices", "committed"}:
            if record.facts[name] != first[name]:
                cause = f"the {name} of its {record.container.name} differs from {records[0].path}"
                raise malformed(f"{TWO_SAVES}: {cause}", file=record.path)
    if len(ranks) < first["job_size"]:
        cause = f"its {records[0].container.name} is of {first['job_size']} ranks, and only"
        raise malformed(f"{cause} {len(ranks)} are here", file=records[0].path)


class Epoch:
    """The samples that no rank has consumed, in their order. Position p was on rank p % world."""

    def __init__(self, samplers: Iterable[bytes]) -> None:
        shares, committed = {}, {}
        for state in map(msgpack.unpackb, samplers):
            indices, rank, self.state = state.pop("indices"), state["rank"], state
            length = len(range(rank, state["scope_size"], world := state["world_size"]))
            is_sound = all(type(index) is int and index >= 0 for index in indices)
            if not (is_sound and 0 <= (done := state.pop("committed")) <= len(indices) == length):
                raise malformed(f"the counts of rank {rank}'s sampler do not add up")
            if committed.setdefault(rank, done) != done:
                raise malformed(f"two copies of rank {rank}'s sampler differ")
            shares[rank] = np.array(indices, np.uint64)
        order, is_left = (
            np.empty(state["scope_size"], np.uint64),
            np.ones(state["scope_size"], bool),
        )
        for rank, share in shares.items():
            order[rank::world], is_left[rank : committed[rank] * world : world] = share, False
        if len(shares) < world or len(np.unique(order)) < len(order):
            raise malformed("the samplers lack a rank, or have one sample twice")
        self._left = order[is_left]
        state["carried_consumed"] += sum(committed.values())

    def dealt(self, rank: int, world: int) -> bytes:
        counts = {"rank": rank, "world_size": world, "scope_size": len(self._left)}
        own = {"indices": self._left[rank::world].tolist(), "committed": 0}
        return bytes(msgpack.packb(self.state | counts | own))
