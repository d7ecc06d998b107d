"""A short way for a conversion's reads, most of which are each one whole stored piece."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from anyshard._devices.device import CopyIn, Memory
from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._documents.index import spelled
from anyshard._layout.copies import Copy, packed_placement
from anyshard._layout.holders import pieces_near
from anyshard._layout.layout import Layout
from anyshard._layout.region import Region
from anyshard._read.part_reader import PartReader
from anyshard._sources.source import Read
from anyshard._state.matching import Target
from anyshard._storage.objects import ArrayReader

_Indexed = tuple[PartReader, tuple[int, int, bytes]]  # a part, and a region as its index spells it


def plan_whole_pieces(
    catalog: Catalog, part_of: Callable[[int], PartReader], reads: Sequence[Read], memory: Memory
) -> tuple[dict[ArrayReader, list[CopyIn]], list[Target]]:
    """The moves for those, joined where they adjoin, and targets for all the other reads."""
    known: dict[object, _Indexed | None] = {}
    runs: defaultdict[tuple[PartReader, int], list[list[int]]] = defaultdict(list)
    others, end = [], 0
    for number, (given, region) in enumerate(reads):
        info, start = catalog.tensors[given.name], end
        end += region.size * (itemsize := info.dtype.itemsize)
        if (key := (info.shape, id(info.layout), info.replica, region)) not in known:
            rank = _rank_storing(info, region)
            known[key] = None if rank is None else (part_of(rank), spelled(region))
        stored = known[key]
        place = stored and stored[0].index().place_of(info.name, stored[1])
        if not (stored and place and stored[0].part.arrays[place[0]].dtype is info.dtype):
            others.append(Target(info.name, packed_placement(region, itemsize, start), memory))
            continue
        own, source = runs[stored[0], place[0]], place[1] * itemsize
        if own and (last := own[-1])[0] + last[2] == source and last[1] + last[2] == start:
            last[2] += end - start
        else:
            own.append([source, start, end - start, number])
    plan = {}
    for (part, array), own in runs.items():
        reader = part.array_reaching(array, max(source + width for source, _, width, _ in own))
        plan[reader] = [
            CopyIn(Copy(a, b, n), memory, reads[first][0].name) for a, b, n, first in own
        ]
    return plan, others


def _rank_storing(info: TensorInfo, region: Region) -> int | None:
    if isinstance(info.layout, Layout) and region.size:
        near = pieces_near(info.shape, info.layout, info.replica, region)
        return next((rank for rank, stored in near if stored == region), None)
    return None
