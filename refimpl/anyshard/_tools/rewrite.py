"""Stream any Source into a new checkpoint, within a memory budget."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from anyshard._documents.catalog import Catalog, Explicit, TensorInfo, check_catalog
from anyshard._errors import option
from anyshard._layout.holders import replica_number, replica_sets
from anyshard._layout.layout import Layout
from anyshard._layout.region import Region
from anyshard._layout.view import view_on_rank
from anyshard._options import (
    LEAST_BATCH_BYTES,
    Meter,
    Progress,
    WriteOptions,
    WriteSettings,
    parse_size,
    within_budget,
)
from anyshard._read.save_reader import SaveReader
from anyshard._read.shared_chunks import times_read
from anyshard._sources.source import Source
from anyshard._storage.locations import is_url, open_store
from anyshard._storage.store import LEAST_UPLOAD_BYTES, UPLOAD_BYTES, Store, reading_threads
from anyshard._threads import map_threads
from anyshard._write.commit import commit_save, new_save
from anyshard._write.delta import Inheritance
from anyshard._write.packing import Piece
from anyshard._write.part_writer import PartContent, Receipt, declare, write_together
from anyshard._write.replicas import spread_over_replicas
from anyshard._write.source_feed import SourceFeed

_FEW_RANKS = 4
_MOST_RANKS = 16  # in a group
_MOST_FILES = 128  # open for writing, by all threads together
_LARGE_PART_BYTES = 2**30  # Long enough to hide a latency, and too long to write again.
_MOST_PIECES = 2**16  # in a group of several ranks, for the sake of memory
_OFTEN = 1.5  # Abreast, batches are shorter, and so more of their chunks lie across an edge.


def settings_for(reader: SaveReader, options: WriteOptions) -> WriteSettings:
    """Each thread has one read in flight, so by default a slow source gets more of them."""
    threads = reading_threads(reader.store, options.get("threads"))
    return replace(WriteSettings.of(options), threads=threads)


class Conversion:
    """The tensors of `source`, laid out as `catalog` says. Any parts can be a task."""

    def __init__(
        self, source: Source, catalog: Catalog, settings: WriteSettings, max_memory: int | str
    ) -> None:
        within_budget(max_memory, settings.threads, settings.chunk_bytes)  # Refuses too little.
        self._source, self._settings = source, settings
        self._feed = SourceFeed(source.read_regions)
        self._budget = parse_size(max_memory, option("max_memory"))
        self._regions: defaultdict[tuple[str, int], list[Region]] = defaultdict(list)
        stored = {}
        for name, info in catalog.tensors.items():
            if isinstance(info.layout, Explicit):
                stored[name] = replace(info, layout=Explicit())
                for rank, region in source.explicit_pieces(info):
                    self._regions[name, rank] += [region] if region.size else []
            elif info.layout is not None:
                stored[name] = info
        check_catalog(replace(catalog, tensors=stored))
        self.catalog = replace(catalog, tensors=stored | spread_over_replicas(stored.values()))
        self.declaration = declare(self.catalog, settings)

    @cached_property
    def _by_storer(self) -> dict[int | None, list[tuple[int, TensorInfo]]]:
        """In order. A tensor of few ranks is under those, as under ZeRO, and others under None."""
        stored: defaultdict[int | None, list[tuple[int, TensorInfo]]] = defaultdict(list)
        for each in enumerate(self.catalog.tensors.values()):
            layout, replica = each[1].layout, each[1].replica
            ranks = replica_sets(layout)[:, replica] if isinstance(layout, Layout) else ()
            for rank in map(int, ranks) if 0 < len(ranks) <= _FEW_RANKS else [None]:
                stored[rank].append(each)
        return dict(stored)

    def _pieces_of(self, rank: int) -> list[Piece]:
        feed, pieces, known = self._feed, [], dict[object, Region | None]()
        for _, info in sorted([*self._by_storer.get(None, ()), *self._by_storer.get(rank, ())]):
            if not isinstance(layout := info.layout, Layout):
                regions = self._regions.get((info.name, rank), ())
                pieces += [Piece(info, region, feed) for region in regions]
                continue
            if (key := (info.shape, id(layout), info.replica)) not in known:
                is_stored = replica_number(layout, rank) == info.replica
                known[key] = view_on_rank(info.shape, layout, rank).region if is_stored else None
            if (region := known[key]) is not None and region.size:
                pieces.append(Piece(info, region, feed))
        return pieces

    @property
    def nbytes(self) -> int:
        return sum(info.nbytes for info in self.catalog.tensors.values())

    def groups(self, store: Store, ranks: range) -> list[range]:
        """Those that are written together: to read what they share once, or to hide latency."""
        most = min(_MOST_RANKS, max(_MOST_PIECES // max(len(self.catalog.tensors), 1), 1))
        while most > 1 and not self._has_room(store, most):
            most -= 1
        # A mesh's axis divides the ranks, and those along the last one share the most.
        size = max(n for n in range(1, most + 1) if len(ranks) % n == 0)
        size = size if 2 * size > min(most, len(ranks)) else most
        return [ranks[at : at + size] for at in range(0, len(ranks), size)]

    def write_ranks(
        self, store: Store, save_id: str, ranks: Sequence[int], meter: Meter
    ) -> list[Receipt]:
        """One of `groups`, or some of it."""
        pieces = [self._pieces_of(rank) for rank in ranks]
        reads = ([piece[:2] for piece in own] for own in pieces)
        abreast = len(ranks) > 1 and times_read(self._source, list(reads)) > _OFTEN
        settings, upload_bytes = self._fitted(store, len(ranks) if abreast else 1)
        # A store of its own, since a flush answers only for what the one store has written.
        store = open_store(store.location, fsync=settings.fsync, upload_bytes=upload_bytes)
        values = map_threads(self._values_of, ranks, settings.threads)
        contents = [
            PartContent(rank, self.declaration, own, {}, found)
            for rank, own, found in zip(ranks, pieces, values, strict=True)
        ]
        write = partial(write_together, store, save_id, settings=settings, meter=meter)
        if abreast or self.nbytes < _LARGE_PART_BYTES * self.catalog.world_size:
            return write(contents, abreast=abreast)
        return [write([each])[0] for each in contents]

    def write(
        self,
        store: Store,
        *,
        overwrite: bool,
        inheritance: Inheritance | None = None,
        progress: Progress | None = None,
        confirm: Callable[[], None] = lambda: None,
    ) -> str:
        """Write every rank and commit. A failure, as of `confirm`, leaves nothing behind."""
        meter = Meter(progress, self.nbytes)
        with new_save(store, overwrite=overwrite) as save_id:
            receipts: list[Receipt] = []
            for ranks in self.groups(store, range(self.catalog.world_size)):
                receipts += self.write_ranks(store, save_id, ranks, meter)
            confirm()
            commit_save(store, save_id, receipts, inheritance, overwrite=overwrite)
        return save_id

    def _values_of(self, rank: int) -> dict[int, Mapping[str, Any]]:
        ranks = range(rank, self.catalog.value_ranks, self.catalog.world_size)  # RES-4
        return {each: found for each in ranks if (found := self._source.rank_values(each))}

    def _has_room(self, store: Store, abreast: int) -> bool:
        settings, _ = self._fitted(store, abreast)
        return settings.threads > 0 and settings.batch_bytes >= settings.chunk_bytes

    def _fitted(self, store: Store, abreast: int) -> tuple[WriteSettings, int]:
        """The settings that keep to the budget, and what each upload may hold of it."""
        settings, budget = self._settings, self._budget
        threads = min(settings.threads, _MOST_FILES // abreast) if abreast > 1 else settings.threads
        if not is_url(store.location):  # The objects of a stripe share one batch's memory.
            threads, batch_bytes = within_budget(budget, threads, settings.chunk_bytes)
            return replace(settings, threads=threads, batch_bytes=batch_bytes // abreast), 0
        uploads = max(min(threads * abreast, budget // (2 * LEAST_UPLOAD_BYTES)), 1)
        upload_bytes = min(budget // (2 * uploads), UPLOAD_BYTES)
        least = 4 * max(settings.chunk_bytes, LEAST_BATCH_BYTES)
        budget = max(budget - uploads * upload_bytes, least)
        if upload_bytes < LEAST_UPLOAD_BYTES:  # No room for parts: each object goes whole.
            most = min(settings.object_bytes or upload_bytes, upload_bytes)
            settings = replace(settings, object_bytes=most)
        uploads, batch_bytes = within_budget(budget, uploads, settings.chunk_bytes)
        return replace(settings, threads=uploads // abreast, batch_bytes=batch_bytes), upload_bytes
