"""A rank's copy of what it last published."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from anyshard._devices.host import HOST
from anyshard._documents.catalog import TensorInfo
from anyshard._documents.merge import differences
from anyshard._dtypes import Array
from anyshard._job.publishing.comparing import Ballot, changed_bytes
from anyshard._layout.region import Region
from anyshard._sources.source import Read, nbytes_of, split_by_read
from anyshard._state.snapshot import copy_of
from anyshard._write.packing import Piece
from anyshard._write.prepare import RankPieces


class Snapshot:
    """Attributes:
    tensors: as they were described, out of the caller's reach.
    save_id: the committed save whose elements it holds. None while it may hold any others.
    """

    def __init__(self) -> None:
        self.save_id: str | None = None
        self.tensors: dict[str, TensorInfo] = {}
        self._crcs: Mapping[str, int] = {}
        self._world_size = 0
        self._arrays: dict[str, dict[Region, Array]] = {}
        self._runs: dict[object, list[tuple[int, int, Array]]] = {}

    def ballot(self, held: RankPieces, crcs: Mapping[str, int], threads: int) -> Ballot:
        """A tensor counts as changed if anything of it has, so that the commit checks it again."""
        if held.catalog.world_size != self._world_size:  # No one would speak for a lost rank.
            return Ballot(None)
        regions, tensors = _regions_by_name(held.stored), held.catalog.tensors
        new = {name for name, info in tensors.items() if not self._fits(info, regions[name])}
        known = [piece for piece in held.stored if piece.tensor.name not in new]
        amounts = changed_bytes(known, lambda piece: self.bytes_of(*piece[:2]), threads)
        unchanged = [
            name
            for name, info in tensors.items()
            if not (name in new or name in amounts or differences(info, self.tensors[name]))
            and crcs.get(name) == self._crcs.get(name)
        ]
        changed = {*tensors, *self.tensors}.difference(unchanged)
        nbytes = nbytes_of([piece[:2] for piece in held.stored])
        estimate = sum(amounts.values()) + nbytes - nbytes_of([piece[:2] for piece in known])
        return Ballot(self.save_id, [*new], [*changed], unchanged, estimate, nbytes)

    def make_room(self, held: RankPieces, crcs: Mapping[str, int]) -> None:
        """For the next step's pieces. Those that it has already keep their elements."""
        self.save_id, regions = None, _regions_by_name(held.stored)
        tensors = held.catalog.tensors
        fitting = (name for name, info in tensors.items() if self._fits(info, regions[name]))
        self._arrays, self._runs = {name: self._arrays[name] for name in fitting}, {}
        self.tensors = {
            name: replace(info, attributes=copy_of(info.attributes)) if info.attributes else info
            for name, info in tensors.items()
        }
        self._crcs, self._world_size = crcs, held.catalog.world_size
        for name, info in tensors.items():
            if name not in self._arrays:
                self._arrays[name] = {
                    region: HOST.empty((region.size,), info.dtype)[1].span
                    for region in regions[name]
                }
            for region, array in self._arrays[name].items():
                self._runs.setdefault((name, region.intervals), []).append((*region.flat, array))

    def bytes_of(self, info: TensorInfo, region: Region) -> Array:
        """Of a piece, or of a flat range of one."""
        (start, stop), itemsize = region.flat, info.dtype.itemsize
        runs = self._runs[info.name, region.intervals]
        first, _, array = next(run for run in runs if run[0] <= start < run[1])
        return array[(start - first) * itemsize : (stop - first) * itemsize]

    def read_regions(self, reads: Sequence[Read], buffer: memoryview) -> None:
        for read, data in zip(reads, split_by_read(reads, [buffer]), strict=True):
            data[:] = self.bytes_of(*read)

    def _fits(self, info: TensorInfo, regions: set[Region]) -> bool:
        old = self.tensors.get(info.name)
        is_alike = old is not None and (old.shape, old.dtype) == (info.shape, info.dtype)
        return is_alike and info.name in self._arrays and self._arrays[info.name].keys() == regions


def _regions_by_name(pieces: Iterable[Piece]) -> defaultdict[str, set[Region]]:
    regions: defaultdict[str, set[Region]] = defaultdict(set)
    for piece in pieces:
        regions[piece.tensor.name].add(piece.region)
    return regions
