"""Stream any Source into a new checkpoint, one rank at a time, within a memory budget."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from anyshard._devices.host import Scratch
from anyshard._documents.catalog import Catalog, Explicit, check_catalog
from anyshard._layout.holders import replica_number
from anyshard._layout.layout import Layout
from anyshard._layout.region import Region
from anyshard._layout.view import view_on_rank
from anyshard._options import Meter, Progress, WriteSettings, within_budget
from anyshard._sources.source import Source
from anyshard._storage.store import Store
from anyshard._write.commit import commit_save, new_save
from anyshard._write.delta import Inheritance
from anyshard._write.packing import Piece
from anyshard._write.part_writer import PartContent, Receipt, declare, write_part
from anyshard._write.replicas import spread_over_replicas


@dataclass(frozen=True, eq=False)
class _SourceFeed:
    source: Source

    def stream(self, batches: Iterable[Sequence[Piece]]) -> Iterator[Sequence[memoryview]]:
        scratch = Scratch()
        for batch in batches:
            buffer = scratch.take(sum([piece.nbytes for piece in batch])).data
            self.source.read_regions([(piece.tensor, piece.region) for piece in batch], buffer)
            yield [buffer]


class Conversion:
    """The tensors of `source`, laid out as `catalog` says. Each part is a task of its own."""

    def __init__(
        self, source: Source, catalog: Catalog, settings: WriteSettings, max_memory: int | str
    ) -> None:
        threads, batch_bytes = within_budget(max_memory, settings.threads, settings.chunk_bytes)
        self._source = source
        self._settings = replace(settings, threads=threads, batch_bytes=batch_bytes)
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

    @property
    def nbytes(self) -> int:
        return sum(info.nbytes for info in self.catalog.tensors.values())

    def write_rank(self, store: Store, save_id: str, rank: int, meter: Meter) -> Receipt:
        feed = _SourceFeed(self._source)
        pieces = []
        for name, info in self.catalog.tensors.items():
            if not isinstance(info.layout, Layout):
                pieces += [
                    Piece(info, region, feed) for region in self._regions.get((name, rank), ())
                ]
            elif replica_number(info.layout, rank) == info.replica:
                region = view_on_rank(info.shape, info.layout, rank).region
                pieces += [Piece(info, region, feed)] if region.size else []
        value_ranks = range(rank, self.catalog.value_ranks, self.catalog.world_size)  # RES-4
        values = {each: found for each in value_ranks if (found := self._source.rank_values(each))}
        content = PartContent(rank, self.declaration, pieces, {}, values)
        return write_part(store, save_id, content, self._settings, meter)

    def write(
        self,
        store: Store,
        *,
        overwrite: bool,
        inheritance: Inheritance | None = None,
        progress: Progress | None = None,
    ) -> str:
        """Write every rank and commit. A failure leaves nothing behind."""
        meter = Meter(progress, self.nbytes)
        with new_save(store, overwrite=overwrite) as save_id:
            ranks = range(self.catalog.world_size)
            receipts = [self.write_rank(store, save_id, rank, meter) for rank in ranks]
            commit_save(store, save_id, receipts, inheritance, overwrite=overwrite)
        return save_id
