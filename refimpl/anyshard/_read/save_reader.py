"""One committed save: find the stored pieces behind any region, and plan their reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy as shallow_copy
from operator import itemgetter
from threading import Lock
from typing import Any

import numpy as np

from anyshard import _limits
from anyshard._devices.device import CopyIn, Memory
from anyshard._devices.host import memory_of
from anyshard._documents import keys
from anyshard._documents.catalog import Explicit, TensorInfo
from anyshard._documents.envelope import parsing
from anyshard._documents.index import StoredPiece
from anyshard._documents.manifest import COMPRESSION, PATCH, Manifest, Root
from anyshard._documents.part import Part
from anyshard._errors import Code, Error, blame
from anyshard._layout.copies import Copy, Placement, packed_placement, plan_copies
from anyshard._layout.coverage import check_cover
from anyshard._layout.finder import Finder
from anyshard._layout.holders import pieces_near
from anyshard._layout.region import Region
from anyshard._options import BATCH_BYTES
from anyshard._read.bases import open_base
from anyshard._read.documents import read_pinned, require_root
from anyshard._read.fetch import Fetch, ReadPlan
from anyshard._read.other_saves import warn_of_newer_save
from anyshard._read.part_reader import PartReader
from anyshard._read.whole_pieces import plan_whole_pieces
from anyshard._sources.source import Read
from anyshard._state.matching import Target
from anyshard._storage.kept import KeptObjects
from anyshard._storage.large_chunks import LargeChunks
from anyshard._storage.locations import Location, is_url
from anyshard._storage.objects import ArrayReader
from anyshard._storage.store import Store
from anyshard._threads import map_threads

_TAKEN_ON_TRUST = 2**26
_MANY_READS = 16

_PieceCopies = list[tuple[int, Region, tuple[Copy, ...]]]
_Geometry = dict[
    object, _PieceCopies
]  # for one plan, in which many tensors differ only in their names


# A stored piece's rank, save, tensor and region; the copies from its start to that of a placement;
# and that placement's memory and offset.
_PieceOverlap = tuple[int, "SaveReader", TensorInfo, Region, tuple[Copy, ...], Memory, int]


class SaveReader:
    """Reads the root and the manifest at once, and a part only when it is needed (READ-6).

    Everything hangs from the root that was read, so a later commit cannot mix in (CORE-7).
    """

    def __init__(
        self, store: Store, *, base: Location | None = None, root: Root | None = None
    ) -> None:
        """Given a `root`, it reads that save, whichever is committed."""
        self.root, self.root_bytes = (root, b"") if root else require_root(store)
        self._start_in(store)
        key = keys.manifest(self.root.save_id)
        with parsing(store.locate(key)):
            self.manifest = Manifest.parse(
                read_pinned(store, key, self.root.manifest_sha256), self.root
            )
        self.catalog = self.manifest.catalog
        self._base_location = base
        if root is None and not is_url(store.location):
            warn_of_newer_save(store, self.root, self.root_bytes)

    def look_for_newer_save(self) -> None:
        """Opening does this in a folder. In a bucket it would cost every rank a listing."""
        if is_url(self.store.location):
            warn_of_newer_save(self.store, self.root, self.root_bytes)

    def as_if_in(self, store: Store) -> SaveReader:
        """This save in a copy that has no root or manifest yet."""
        moved = shallow_copy(self)
        moved._start_in(store)
        return moved

    def _start_in(self, store: Store) -> None:
        self.store = store
        self._base: SaveReader | None = None
        self._parts: dict[int, PartReader] = {}
        self._part_locks: dict[int, Lock] = {}
        self.kept = KeptObjects()
        self._explicit: dict[str, dict[Region, tuple[int, StoredPiece]]] = {}
        self._finders: dict[str, Finder[tuple[int, Region]]] = {}
        self._large_chunks = LargeChunks()

    def base(self) -> SaveReader | None:
        if self._base is None and self.manifest.base is not None:
            self._base = open_base(self, self._base_location)
        return self._base

    def chain(self) -> Iterator[SaveReader]:
        """This save, its base, and so on. Each is opened only when it is asked for."""
        link: SaveReader | None = self
        while link is not None:
            yield link
            link = link.base()

    @property
    def has_patches(self) -> bool:
        """Whether any tensor may be the XOR of what several saves store."""
        return PATCH in self.root.features

    def layers(self, name: str) -> list[SaveReader]:
        """The saves that store patches of a tensor, and last the one that stores it whole."""
        found = []
        for link in self.chain():
            if link.catalog.tensors[name].layout is not None:
                found.append(link)
                if name not in link.manifest.patched:
                    break
        return found

    def part(self, rank: int) -> PartReader:
        if rank not in self._parts:
            with self._part_locks.setdefault(rank, Lock()):
                if rank not in self._parts:
                    self._parts[rank] = self._read_part(rank)
        return self._parts[rank]

    def prefetch(self) -> None:
        """For a caller that will read all of this save, a little at a time, from a slow store.

        Fetches every document side by side, and then every object's shard index.
        """

        def objects_of(rank: int) -> list[tuple[ArrayReader, int]]:
            (part := self.part(rank)).fetch_documents()
            arrays = map(part.array, range(len(part.part.arrays)))
            return [(array, number) for array in arrays for number in range(array.metadata.objects)]

        if (depth := self.store.lookups) > 1:
            found = map_threads(objects_of, range(self.catalog.world_size), depth)
            objects = [each for some in found for each in some]
            map_threads(lambda at: at[0].open(at[1]), objects, 2 * depth)

    def plan_stored(self, targets: Iterable[Target]) -> ReadPlan:
        """Read and check every document that the targets need. No array changes yet.

        The plan gives what the tensor's first layer stores, which may be only a patch.
        """
        known: _Geometry = {}
        overlaps: list[_PieceOverlap] = []
        for name, (wanted, offset, strides), memory in targets:
            save, info, pieces = self._pieces_behind(name, wanted, strides, known)
            for rank, region, copies in pieces:
                overlaps.append((rank, save, info, region, copies, memory, offset))
        overlaps.sort(key=itemgetter(0))  # A rank has few distinct regions; all ranks, many.
        if self.store.lookups > 1:
            needed = {each[:2]: each for each in overlaps}.values()
            unfetched = [each for each in needed if not each[1]._has_fetched(each[0])]
            map_threads(_fetch_documents, unfetched, self.store.lookups)
        return _moves(overlaps)

    def opened_arrays(self) -> dict[ArrayReader, tuple[int, int]]:
        """The rank and number of each array of this save that has been asked for."""
        parts = self._parts.copy().items()
        return {array: (rank, n) for rank, part in parts for n, array in part.opened_arrays()}

    def check_claims(self) -> None:
        """Refuse a manifest that claims far more data than the indexes have chunks for.

        Work on a whole checkpoint is shared out before any is read, at a cost that follows the
        claim. An honest checkpoint passes after a few of its parts.
        """
        infos = self.catalog.tensors.values()
        unbacked = sum(info.nbytes for info in infos if info.layout is not None) - _TAKEN_ON_TRUST
        for rank in range(self.catalog.world_size):
            if unbacked > 0:
                unbacked -= sum(map(len, self.part(rank).index().crcs)) * _limits.CHUNK_BYTES
        if unbacked > 0:
            cause = "the manifest lists far more tensor data than the parts hold"
            raise Error(Code.GAP, cause, file=self.store.locate(keys.manifest(self.root.save_id)))
        if (base := self.base()) is not None:
            base.check_claims()

    def stored_piece(self, info: TensorInfo, rank: int, region: Region) -> StoredPiece:
        """Where the piece that the manifest expects of `rank` is stored."""
        if isinstance(info.layout, Explicit):
            return self._explicit_pieces(info)[region][1]
        part = self.part(rank)
        pieces = part.pieces(info)
        if len(pieces) != 1 or pieces[0].region != region:  # IDX-3
            found = " and ".join(str(piece.region) for piece in pieces[:3]) or "nothing"
            cause = f"its layout has rank {rank} store {region}, but the index lists {found}"
            raise Error(Code.INVALID_DOCUMENT if pieces else Code.GAP, cause, file=part.index_file)
        return pieces[0]

    def read_regions(self, reads: Sequence[Read], buffer: memoryview) -> None:
        if self.has_patches:
            return read_layers(self.layers, reads, buffer)
        if len(reads) >= _MANY_READS and self.store.lookups == 1:
            with suppress(Error):  # The long way says better which tensors a fault touches.
                return self._read_many(reads, buffer)
        return read_layers(lambda _: [self], reads, buffer)

    def _read_many(self, reads: Sequence[Read], buffer: memoryview) -> None:
        memory, window_bytes = memory_of(np.asarray(buffer)), min(len(buffer), BATCH_BYTES)
        plan, others = plan_whole_pieces(self.catalog, self.part, reads, memory)
        for array, moves in self.plan_stored(others).items():
            plan.setdefault(array, []).extend(moves)
        Fetch(window_bytes=window_bytes, large_chunks=self._large_chunks).run(plan)

    def fetch_stored(self, nbytes: int, targets: Iterable[Target], xor: bool = False) -> None:
        """For a batch of `nbytes`. It holds one window, or half a batch if that is more."""
        window_bytes = min(nbytes, BATCH_BYTES)
        fetch = Fetch(window_bytes=window_bytes, large_chunks=self._large_chunks, xor=xor)
        fetch.run_within(self.plan_stored(targets), max(window_bytes, nbytes // 2))

    def explicit_pieces(self, info: TensorInfo) -> list[tuple[int, Region]]:
        pieces = self._explicit_pieces(self.catalog.tensors[info.name])
        return [(rank, region) for region, (rank, _) in pieces.items()]

    def rank_values(self, rank: int) -> Mapping[str, Any]:
        return self.part(rank % self.catalog.world_size).part.rank_values.get(rank, {})

    def _read_part(self, rank: int) -> PartReader:
        key = keys.part(self.root.save_id, rank)
        with parsing(self.store.locate(key)):
            data = read_pinned(self.store, key, self.manifest.parts[rank])
            part = Part.parse(data, self.root.save_id, rank)
            part.check_rank_values(self.catalog.world_size, self.catalog.value_ranks)
        may_compress = COMPRESSION in self.root.features
        return PartReader(self.store, part, may_compress=may_compress, kept=self.kept)

    def _has_fetched(self, rank: int) -> bool:
        return rank in self._parts and self._parts[rank].is_fetched

    def _pieces_behind(
        self, name: str, wanted: Region, strides: tuple[int, ...], known: _Geometry
    ) -> tuple[SaveReader, TensorInfo, _PieceCopies]:
        """With no offset, a placement is one that many tensors share."""
        info = self.catalog.tensors[name]
        if info.layout is None:
            base = self.base()
            assert base is not None  # The parser has seen to that.
            return base._pieces_behind(name, wanted, strides, known)
        itemsize = info.dtype.itemsize
        if isinstance(info.layout, Explicit):
            if name not in self._finders:
                pieces = self.explicit_pieces(info)
                self._finders[name] = Finder(info.shape, ((each[1], each) for each in pieces))
            around = self._finders[name].near(wanted)
            return self, info, _copies_from(around, wanted, strides, itemsize)
        key = info.shape, id(info.layout), info.replica, wanted, strides, itemsize
        if (found := known.get(key)) is None:
            near = pieces_near(info.shape, info.layout, info.replica, wanted)
            found = known[key] = _copies_from(near, wanted, strides, itemsize)
        return self, info, found

    def _explicit_pieces(self, info: TensorInfo) -> dict[Region, tuple[int, StoredPiece]]:
        if info.name not in self._explicit:
            assert isinstance(info.layout, Explicit)
            with blame(tensor=info.name, file=self.store.locate(self.root.save_id)):
                ranks = info.layout.ranks
                unread = [rank for rank in ranks if rank not in self._parts]
                map_threads(lambda rank: self.part(rank).index(), unread, self.store.lookups)
                found = [(rank, piece) for rank in ranks for piece in self.part(rank).pieces(info)]
                check_cover(info.shape, [(rank, piece.region) for rank, piece in found])  # CORE-5
            self._explicit[info.name] = {piece.region: (rank, piece) for rank, piece in found}
        return self._explicit[info.name]


def read_layers(
    layers_of: Callable[[str], Sequence[SaveReader]], reads: Sequence[Read], buffer: memoryview
) -> None:  # MOD-13
    """Fill `buffer` with the XOR of what each tensor's layers store. With none, it is zeros."""
    memory, offset = memory_of(np.asarray(buffer)), 0
    work: defaultdict[tuple[bool, SaveReader], list[Target]] = defaultdict(list)
    for info, region in reads:
        target = Target(info.name, packed_placement(region, info.dtype.itemsize, offset), memory)
        start, offset = offset, offset + region.size * info.dtype.itemsize
        if not (layers := layers_of(info.name)):
            memory.span[start:offset] = 0
        for number, layer in enumerate(layers):
            work[number > 0, layer].append(target)
    for xor, layer in sorted(work, key=itemgetter(0)):
        layer.fetch_stored(len(buffer), work[xor, layer], xor=xor)


def _copies_from(
    pieces: Iterable[tuple[int, Region]], wanted: Region, strides: tuple[int, ...], itemsize: int
) -> _PieceCopies:
    target = Placement(wanted, 0, strides)
    return [
        (rank, region, copies)
        for rank, region in pieces
        if (copies := plan_copies(packed_placement(region, itemsize), target, itemsize))
    ]


def _fetch_documents(overlap: _PieceOverlap) -> None:
    rank, save, info, *_ = overlap
    with blame(tensor=info.name):
        save.part(rank).fetch_documents()


def _moves(overlaps: Iterable[_PieceOverlap]) -> ReadPlan:
    plan: defaultdict[ArrayReader, list[CopyIn]] = defaultdict(list)
    with blame() as culprit:
        for rank, save, info, region, copies, memory, offset in overlaps:
            culprit.tensor = info.name
            piece = save.stored_piece(info, rank, region)
            moves, start = plan[save.part(rank).array_of(piece)], piece.offset * info.dtype.itemsize
            for copy in copies:
                moves.append(CopyIn(copy.shifted(start, offset), memory, info.name))
    return plan
