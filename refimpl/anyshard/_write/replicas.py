"""Which replica stores each tensor. Every holder reaches the same answer, with no communication."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from anyshard._documents.catalog import TensorInfo
from anyshard._documents.envelope import sha256
from anyshard._layout.holders import replica_count, replica_sets
from anyshard._layout.layout import Layout


def spread_over_replicas(tensors: Iterable[TensorInfo]) -> dict[str, TensorInfo]:
    """The tensors whose storing replica changes: largest first, each goes to the least loaded.

    Only tensors with the same replica sets are weighed together, because those are the ones that
    all of their holders know of.
    """
    groups: defaultdict[tuple[int, str], list[TensorInfo]] = defaultdict(list)
    for info in tensors:
        if isinstance(info.layout, Layout) and (key := _sets_of(info.layout))[0] > 1:
            groups[key].append(info)
    changed = {}
    for (count, _), group in groups.items():
        loads = [(0, replica) for replica in range(min(count, len(group)))]
        for info in sorted(group, key=lambda info: (-info.nbytes, info.name)):
            load, replica = loads[0]
            heapq.heapreplace(loads, (load + info.nbytes, replica))
            if replica != info.replica:
                changed[info.name] = replace(info, replica=replica)
    return changed


@lru_cache(maxsize=4096)
def _sets_of(layout: Layout) -> tuple[int, str]:
    count, sets = replica_count(layout), replica_sets(layout)
    return count, sha256(sets[sets[:, 0].argsort()].tobytes()) if count > 1 else ""
