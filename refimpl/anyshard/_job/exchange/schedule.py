"""Which rank reads what, in which round. Every rank works out the same schedule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from anyshard._documents.catalog import Explicit, TensorInfo
from anyshard._errors import Error
from anyshard._job.team import Team
from anyshard._layout.coverage import check_cover
from anyshard._layout.finder import Finder
from anyshard._layout.holders import pieces_near
from anyshard._layout.integers import Shape, ceil_div
from anyshard._layout.layout import Layout
from anyshard._layout.overlaps import common_regions, hull_of
from anyshard._layout.region import Region, whole
from anyshard._options import MIB
from anyshard._sources.source import Read, Source, cut_into_batches, nbytes_of

# The most that a rank reads in a round. The chunk at each end of that may be read twice.
ROUND_BYTES = 32 * MIB
_WIDEST_ELEMENT = 16

Round = Mapping[int, Sequence[Read]]  # what each rank reads, if it reads anything


class Demand:
    """The regions that the ranks want of a tensor. A model's layers are alike, and share one."""

    def __init__(self, shape: Shape, regions_by_rank: Sequence[Sequence[Region]]) -> None:
        self.regions_by_rank = regions_by_rank
        ranks: defaultdict[Region, list[int]] = defaultdict(list)
        for rank, regions in enumerate(regions_by_rank):
            for region in regions:
                ranks[region].append(rank)
        self._finder = Finder(shape, ((each[0], each) for each in ranks.items()))
        self._hull = hull_of(ranks)
        self._is_all = self._hull == whole(shape)

    def parts_of(self, piece: Region) -> Sequence[Region]:
        """The piece, without the rows or columns that no rank wants."""
        return (piece,) if self._is_all else common_regions(piece, self._hull)

    def ranks_for(self, part: Region) -> Iterator[int]:
        for region, ranks in self._finder.near(part):
            if common_regions(part, region):
                yield from ranks


def learn_demands(
    team: Team, source: Source, own: Mapping[str, Collection[Region]]
) -> dict[str, Demand]:
    """A meeting. Each distinct region and demand is sent once, since tensors repeat a few."""

    def merge(ballots: list[Any]) -> list[Any]:
        wishes: defaultdict[str, list[tuple[int, ...]]] = defaultdict(lambda: [()] * len(ballots))
        for rank, (_, tensors) in enumerate(ballots):
            for name, numbers in tensors.items():
                wishes[name][rank] = tuple(numbers)
        alike = defaultdict(list)
        for name, by_rank in wishes.items():
            alike[source.catalog.tensors[name].shape, *by_rank].append(name)
        return [[table for table, _ in ballots], [[names, *key] for key, names in alike.items()]]

    numbers: dict[Region, int] = {}
    tensors = {
        name: [numbers.setdefault(region, len(numbers)) for region in regions]
        for name, regions in own.items()
    }
    ballot = [[[region.intervals, region.flat] for region in numbers], tensors]
    spelled, kinds = team.meet("say what it wants", ballot, merge)
    tables = [[Region(*each) for each in table] for table in spelled]
    demands: dict[str, Demand] = {}
    for names, shape, *by_rank in kinds:
        regions = [[table[n] for n in each] for table, each in zip(tables, by_rank, strict=True)]
        demands |= dict.fromkeys(names, Demand(tuple(shape), regions))
    return demands


def plan_rounds(source: Source, demands: Mapping[str, Demand], size: int) -> list[Round]:
    """A batch goes to the least busy of the ranks that want its largest part."""
    rounds: list[dict[int, Sequence[Read]]] = []
    counts = [0] * size
    for batch in _batches(source, demands):
        info, largest = max(batch, key=lambda read: read[1].size)
        takers = sorted(demands[info.name].ranks_for(largest)) or range(size)
        reader = min(takers, key=counts.__getitem__)
        if counts[reader] == len(rounds):
            rounds.append({})
        rounds[counts[reader]][reader] = batch
        counts[reader] += 1
    return [*rounds]


def _batches(source: Source, demands: Mapping[str, Demand]) -> Iterator[list[Read]]:
    """A rank stores its pieces of one role and dtype end to end, so those are read together."""
    arrays: defaultdict[tuple[int, str, str], list[Read]] = defaultdict(list)
    for name, info in source.catalog.tensors.items():
        if (demand := demands.get(name)) is not None:
            for rank, piece in _stored_pieces(source, info):
                reads = arrays[rank, info.role, info.dtype.name]
                reads += [(info, part) for part in demand.parts_of(piece)]
    for _, reads in sorted(arrays.items()):
        if nbytes := nbytes_of(reads):
            even_share = ceil_div(nbytes, ceil_div(nbytes, ROUND_BYTES)) + _WIDEST_ELEMENT
            for batch in cut_into_batches(reads, even_share):
                yield [(reads[number][0], part) for number, part in batch]


def _stored_pieces(source: Source, info: TensorInfo) -> Sequence[tuple[int, Region]]:
    """Regions that hold each element once. Any such give the same tensor, at some cost in reads."""
    if isinstance(info.layout, Layout):
        return pieces_near(info.shape, info.layout, info.replica, whole(info.shape))
    if isinstance(info.layout, Explicit):
        pieces = source.explicit_pieces(info)
        with suppress(Error):  # Whether they may overlap or leave gaps is for the Source to say.
            check_cover(info.shape, pieces)
            return pieces
    return [(0, whole(info.shape))]
