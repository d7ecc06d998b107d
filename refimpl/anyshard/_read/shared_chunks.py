"""Tell whether ranks want the same chunks of a checkpoint, as column shards do of rows."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from anyshard._devices.device import CopyIn
from anyshard._devices.host import memory_of
from anyshard._documents.catalog import TensorInfo
from anyshard._layout.copies import packed_placement
from anyshard._layout.integers import ceil_div
from anyshard._layout.region import Region, subrange
from anyshard._options import BATCH_BYTES
from anyshard._read.fetch import ReadPlan
from anyshard._read.fill import stored_targets
from anyshard._read.save_reader import SaveReader
from anyshard._read.windows import plan_windows
from anyshard._sources.source import Read, Source
from anyshard._state.matching import Target
from anyshard._storage.objects import ArrayReader
from anyshard._transforms.source import TransformedSource

_SAMPLES = 16
_NOWHERE = memory_of(np.empty(0, np.uint8))


def times_read(source: Source, ranks: Sequence[Sequence[Read]]) -> float:
    """About how often a chunk is read if each rank reads by itself. It reads only documents."""
    names = _sample([info for reads in ranks for info, _ in reads])
    alone, together = 0, defaultdict[ArrayReader, list[CopyIn]](list)
    for reads in ranks:
        targets = [_start_of(info, region) for info, region in reads if info.name in names]
        alone += _bytes_read(plan := _plan(source, targets))
        for array, moves in plan.items():
            together[array] += moves
    return alone / _bytes_read(together) if alone else 1


def _sample(tensors: Sequence[TensorInfo]) -> set[str]:
    """Those at even steps through the bytes."""
    sizes = {info.name: info.nbytes for info in tensors}
    names, ends = list(sizes), list(accumulate(sizes.values()))
    steps = range(_SAMPLES if names else 0)
    return {names[bisect_left(ends, ends[-1] * (n + 0.5) / _SAMPLES)] for n in steps}


def _start_of(info: TensorInfo, region: Region) -> Target:
    """The same fraction of each rank's region, so that a large tensor is quick to plan."""
    size = ceil_div(region.size, max(info.nbytes // BATCH_BYTES, 1))
    placement = packed_placement(subrange(region, 0, size), info.dtype.itemsize)
    return Target(info.name, placement, _NOWHERE)


def _plan(source: Source, targets: list[Target]) -> ReadPlan:
    if isinstance(source, TransformedSource):
        return _plan(source.inner, stored_targets(source, targets) or [])
    return source.plan_stored(targets) if isinstance(source, SaveReader) else {}


def _bytes_read(plan: ReadPlan) -> int:
    return sum(
        len(window.chunks) * array.metadata.chunk_bytes
        for array, moves in plan.items()
        for window in plan_windows(array.metadata, moves, BATCH_BYTES)
    )
