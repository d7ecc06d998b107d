"""What is carried as bytes: schedulers, samplers, and all that anyshard does not know.

A part that can follow a job to other ranks is kept once, in the value `ruda` if it is small. Any
other is a tensor for each rank, with the world size that it is good for.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgpack
import numpy as np

from anyshard._documents.envelope import invalid
from anyshard._errors import blame
from anyshard._formats.importing.request import TWO_SAVES
from anyshard._formats.ruda import containers as table
from anyshard._formats.ruda.records import Record
from anyshard._formats.ruda.wire import Blob, with_gaps
from anyshard._sources.problems import malformed
from anyshard._storage import files

_MOST_IN_A_VALUE = 2**16
_OWN = ("world_rank", "indices", "committed")


def is_hollow(tree: Any) -> bool:
    inside = tree.values() if type(tree) is dict else tree
    return tree is None or (type(tree) in (dict, tuple) and all(map(is_hollow, inside)))


def can_follow(parts: Sequence[Record], *, is_shared: bool) -> bool:
    """What one rank alone has may be its own, such as a seed, unless it is in a file of the job's."""
    first, *others = parts
    has_tensors = any(not getattr(each, "count", 0) for each in with_gaps(first.tree)[1])
    for other in others:
        is_same = first.blob and other.blob and first.blob.equals(other.blob)
        if not is_same and first.tree != other.tree:  # A map's order differs from rank to rank.
            if first.container is table.SCHEDULER:
                cause = (
                    f"the scheduler is {first.tree!r:.80}, and in {other.path} {other.tree!r:.80}"
                )
                raise malformed(f"{TWO_SAVES}: {cause}", file=first.path)
            return False
    if first.container.category == table.OPAQUE:
        return is_hollow(first.tree) or (not has_tensors and (is_shared or bool(others)))
    return first.container.category == table.SHARED


def small_bytes(blob: Blob) -> bytes | None:
    if blob.nbytes > _MOST_IN_A_VALUE:
        return None
    files.read_into(blob.path, blob.offset, [data := memoryview(bytearray(blob.nbytes))])
    return bytes(data)


def check_samplers(records: Sequence[Record]) -> None:
    first, seen = records[0].facts, set()
    for record in records:
        facts = record.facts
        rank, indices, committed = (facts[name] for name in _OWN)
        for name in facts.keys() - _OWN:
            if facts[name] != first[name]:
                cause = f"the sampler's {name} is {facts[name]}, and {first[name]} in"
                raise malformed(f"{TWO_SAVES}: {cause} {records[0].path}", file=record.path)
        length = indices.count if isinstance(indices, Blob) else len(indices)
        scope, world = facts["scope_size"], facts["world_size"]
        adds_up = 0 <= rank < world and 0 <= committed <= length == len(range(rank, scope, world))
        if not adds_up or facts["carried_consumed"] + scope != facts["epoch_size"]:
            raise malformed("the sampler's counts do not add up", file=record.path)
        seen.add(rank)
    if len(seen) < first["world_size"]:
        cause = f"the sampler has {first['world_size']} ranks, and only {len(seen)} are here"
        raise malformed(cause, file=records[0].path)


class Epoch:
    """The samples that no rank has consumed, in their order. Position p was on rank p % world."""

    def __init__(self, states: Mapping[int, Any], read: Any) -> None:
        committed: dict[int, int] = {}
        for info in states.values():
            self.state = state = msgpack.unpackb(read(info))
            if not committed:
                order = np.empty(state["scope_size"], np.uint64)
                is_left = np.ones(len(order), bool)
            rank, world = state["rank"], state["world_size"]
            with blame(tensor=info.name):
                if committed.setdefault(rank, state["committed"]) != state["committed"]:
                    raise invalid(f"two copies of rank {rank}'s sampler differ")
                if not set(map(type, state["indices"])) <= {int} or min([0, *state["indices"]]):
                    raise invalid("its indices are not all positions in a data set")
            order[rank::world] = state.pop("indices")
            is_left[rank : committed[rank] * world : world] = False
        if len(np.unique(order)) < len(order):
            raise invalid("the ranks' samplers have the same sample twice")
        self._left = order[is_left]

    def dealt(self, rank: int, world: int) -> bytes:
        counts = {"carried_consumed": self.state["epoch_size"] - len(self._left)}
        counts |= {"rank": rank, "world_size": world, "scope_size": len(self._left)}
        own = {"indices": self._left[rank::world].tolist(), "committed": 0}
        head = {name: value for name, value in self.state.items() if name not in own}
        return bytes(msgpack.packb(head | counts | own))
