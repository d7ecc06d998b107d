"""Stream any Source into a new checkpoint, within a memory budget."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

from anyshard._documents.catalog import Catalog, Explicit, TensorInfo, check_catalog
from anyshard._errors import option
from anyshard._layout.holders import replica_number, replica_sets
from anyshard._layout.integers import ceil_div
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
from anyshard._sources.source import Source
from anyshard._storage.locations import is_url, open_store
from anyshard._storage.store import LEAST_UPLOAD_BYTES, UPLOAD_BYTES, Store, reading_threads
from anyshard._threads import map_threads
from anyshard._write.commit import commit_save, new_save
from anyshard._write.delta import Inheritance
from anyshard._write.packing import Piece, usual_object_bytes
from anyshard._write.part_writer import PartContent, Receipt, declare, write_part
from anyshard._write.replicas import spread_over_replicas
from anyshard._write.source_feed import SourceFeed

_FEW_RANKS = 4


def settings_for(reader: SaveReader, options: WriteOptions) -> WriteSettings:
    """Each thread has one read in flight, so by default a slow source gets more of them."""
    threads = reading_threads(reader.store, options.get("threads"))
    return replace(WriteSettings.of(options), threads=threads)


class Conversion:
    """The tensors of `source`, laid out as `catalog` says. Each part is a task of its own."""

    def __init__(
        self, source: Source, catalog: Catalog, settings: WriteSettings, max_memory: int | str
    ) -> None:
        within_budget(max_memory, settings.threads, settings.chunk_bytes)  # Refuses too little.
        self._source, self._settings = source, settings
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
        feed, pieces, known = (
            SourceFeed(self._source.read_regions),
            [],
            dict[object, Region | None](),
        )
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

    def ranks_at_once(self, store: Store, count: int) -> int:
        """Small parts have too few files to hide a store's latency, so they go side by side."""
        origin = self._source.store if isinstance(self._source, SaveReader) else store
        if store.lookups == origin.lookups == 1:  # Threads would only queue for the GIL.
            return 1
        threads = self._fitted(store)[0].threads
        nbytes = self.nbytes // self.catalog.world_size
        files = ceil_div(max(nbytes, 1), usual_object_bytes(nbytes, threads, store))
        return max(min(count, ceil_div(threads, files)), 1)

    def write_rank(
        self, store: Store, save_id: str, rank: int, meter: Meter, at_once: int = 1
    ) -> Receipt:
        """With its share of the threads and memory, where ranks are written `at_once`."""
        settings, upload_bytes = self._fitted(store)
        settings = replace(settings, threads=settings.threads // at_once)
        # A store of its own, since a flush answers only for what the one store has written.
        store = open_store(store.location, fsync=settings.fsync, upload_bytes=upload_bytes)
        value_ranks = range(rank, self.catalog.value_ranks, self.catalog.world_size)  # RES-4
        values = {each: found for each in value_ranks if (found := self._source.rank_values(each))}
        content = PartContent(rank, self.declaration, self._pieces_of(rank), {}, values)
        return write_part(store, save_id, content, settings, meter)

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
            ranks = range(self.catalog.world_size)
            at_once = self.ranks_at_once(store, len(ranks))
            write = partial(self.write_rank, store, save_id, meter=meter, at_once=at_once)
            receipts = map_threads(write, ranks, at_once)
            confirm()
            commit_save(store, save_id, receipts, inheritance, overwrite=overwrite)
        return save_id

    def _fitted(self, store: Store) -> tuple[WriteSettings, int]:
        """The settings that keep to the budget, and what each thread's upload may hold of it."""
        settings, budget, upload_bytes = self._settings, self._budget, 0
        threads, least = settings.threads, 4 * max(settings.chunk_bytes, LEAST_BATCH_BYTES)
        if is_url(store.location):
            threads = max(min(threads, budget // (2 * LEAST_UPLOAD_BYTES)), 1)
            upload_bytes = min(budget // (2 * threads), UPLOAD_BYTES)
            budget = max(budget - threads * upload_bytes, least)
            if upload_bytes < LEAST_UPLOAD_BYTES:  # No room for parts: each object goes whole.
                most = min(settings.object_bytes or upload_bytes, upload_bytes)
                settings = replace(settings, object_bytes=most)
        threads, batch_bytes = within_budget(budget, threads, settings.chunk_bytes)
        return replace(settings, threads=threads, batch_bytes=batch_bytes), upload_bytes
