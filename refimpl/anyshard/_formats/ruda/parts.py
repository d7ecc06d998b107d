"""What is carried as bytes: schedulers, samplers, and all that anyshard does not know.

A part that can follow a job to other ranks is kept once, in the value `ruda` if it is small. Any
other is a tensor for each rank, with the world size that it is good for.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgpack
import numpy as np

from anyshard._errors import list_some
from anyshard._formats.importing.packed_source import PackedTensor
from anyshard._formats.importing.ranks import RANK
from anyshard._formats.ruda import containers as table
from anyshard._formats.ruda.accounts import Hole
from anyshard._formats.ruda.records import Record
from anyshard._formats.ruda.wire import with_gaps
from anyshard._sources.problems import malformed, mixed, report


def _is_hollow(tree: Any) -> bool:
    inside = tree.values() if type(tree) is dict else tree
    return tree is None or (type(tree) in (dict, tuple) and all(map(_is_hollow, inside)))


def can_follow(hole: Hole, *, is_shared: bool) -> bool:
    """What one rank alone has may be its own, as a seed is, unless it is in a file of the job's."""
    kind, (first, *others) = hole.container, hole.records.values()
    for other in others:  # A map's order differs from rank to rank.
        is_copy = first.data and other.data and first.data.is_copy_of(other.data)
        if not is_copy and first.tree != other.tree:
            if kind is not table.SCHEDULER:
                return False
            cause = f"the scheduler is {first.tree!r:.80}, and in {other.path} {other.tree!r:.80}"
            raise mixed(cause, file=first.path)
    if kind is not table.UNKNOWN:
        return kind.category == table.SHARED
    has_tensors = any(type(each) is PackedTensor for each in with_gaps(first.tree)[1])
    return _is_hollow(first.tree) or (not has_tensors and (is_shared or bool(others)))


def report_unknown(entries: Mapping[Hole, Mapping[str, Any]]) -> None:
    unknown = []
    for hole, entry in entries.items():
        if hole.container.category == table.OPAQUE and not _is_hollow(hole.first.tree):
            fate = "the same ranks only" if "job_size" in entry else "any ranks"
            unknown.append(f"{RANK.sub('*', entry['part'])}, a {entry['record']}, for {fate}")
    if listed := list_some(unknown, separator="; "):
        report(f"anyshard does not read these, and carries them as bytes: {listed}")


def check_group(records: Sequence[Record]) -> None:
    """Of records that each give their rank in the job, or in its data-parallel group."""
    first, ranks = records[0].facts, {record.facts["job_rank"] for record in records}
    for record in records:
        for name in first.keys() - {"job_rank", "indices", "committed"}:
            if record.facts[name] != first[name]:
                cause = f"the {name} of its {record.container.name} differs from {records[0].path}"
                raise mixed(cause, file=record.path)
    if len(ranks) < first["job_size"]:
        cause = f"its {records[0].container.name} is of {first['job_size']} ranks, and only"
        raise malformed(f"{cause} {len(ranks)} are here", file=records[0].path)


class Epoch:
    """The samples that no rank has consumed, in their order. Position p was on rank p % world."""

    def __init__(self, samplers: Iterable[bytes]) -> None:
        shares, committed = {}, dict[int, int]()
        for state in map(msgpack.unpackb, samplers):
            indices, rank, self.state = state.pop("indices"), state["rank"], state
            length = len(range(rank, state["scope_size"], world := state["world_size"]))
            is_sound = all(type(index) is int and index >= 0 for index in indices)
            if not (is_sound and 0 <= (done := state.pop("committed")) <= len(indices) == length):
                raise malformed(f"the counts of rank {rank}'s sampler do not add up")
            if committed.setdefault(rank, done) != done:
                raise malformed(f"two copies of rank {rank}'s sampler differ")
            shares[rank] = np.array(indices, np.uint64)
        order, is_left = np.empty(size := state["scope_size"], np.uint64), np.ones(size, bool)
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
