"""Write one rank's part: its arrays, its index, and last the document that vouches for them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from anyshard import _limits
from anyshard._documents import keys
from anyshard._documents.arrays import encode_index_metadata
from anyshard._documents.catalog import Catalog
from anyshard._documents.envelope import sha256
from anyshard._documents.index import encode_index
from anyshard._documents.manifest import COMPRESSION, PATCH, Declaration
from anyshard._documents.part import ArrayEntry, IndexEntry, Part
from anyshard._errors import Code, Error, blame
from anyshard._layout.layout import Layout
from anyshard._layout.padded_sizes import check_padded_size
from anyshard._options import Meter, WriteSettings
from anyshard._read.documents import read_if_present
from anyshard._storage.locations import is_url
from anyshard._storage.objects import write_object
from anyshard._storage.store import Store
from anyshard._threads import map_threads
from anyshard._write.packing import PackedArray, Piece, pack


class Receipt(NamedTuple):
    """Proof of one rank's part. Given these, `commit` accepts no other parts."""

    save_id: str
    rank: int
    sha256: str


@dataclass(frozen=True)
class PartContent:
    rank: int
    declaration: bytes
    pieces: Sequence[Piece]
    replica_crcs: Mapping[str, int]
    rank_values: Mapping[int, Mapping[str, Any]]


def declare(
    catalog: Catalog, settings: WriteSettings, patched: frozenset[str] | None = None
) -> bytes:
    """With `patched`, even if that is empty, the save is the next link of a chain."""
    with blame() as culprit:
        for info in catalog.tensors.values():
            if isinstance(info.layout, Layout):
                culprit.tensor = info.name
                check_padded_size(info.shape, info.layout)  # LIM-2
    features = [COMPRESSION] * bool(settings.compression) + [PATCH] * (patched is not None)
    return Declaration(catalog, frozenset(features), patched or frozenset()).encode()


def write_part(
    store: Store, save_id: str, content: PartContent, settings: WriteSettings, meter: Meter
) -> Receipt:
    key, group = keys.part(save_id, content.rank), keys.rank_group(save_id, content.rank)
    already_saved = Error(
        Code.EXISTS,
        f"rank {content.rank} is already in save {save_id}; each attempt needs a new save id",
        file=store.locate(key),
    )
    if read_if_present(store, key) is not None:
        raise already_saved
    arrays, index_name = pack(content.pieces, settings), keys.new_node_name("index")
    own_nodes = [*(array.name for array in arrays), index_name]
    try:
        entries, crcs = _write_arrays(store, group, arrays, settings, meter)
        document = Part(
            save_id,
            content.rank,
            sha256(content.declaration),
            [piece.tensor.name for array in arrays for piece in array.pieces],
            _write_index(store, group, index_name, arrays, crcs) if arrays else None,
            entries,
            content.replica_crcs,
            content.rank_values,
        ).encode()
        _declare(store, save_id, content.declaration)
        store.flush()  # WRI-7
    except BaseException:
        _remove(store, group, own_nodes)
        raise
    if not store.create(key, document) and read_if_present(store, key) != document:  # WRI-6
        _remove(store, group, own_nodes)
        raise already_saved
    store.flush()
    return Receipt(save_id, content.rank, sha256(document))


def _declare(store: Store, save_id: str, declaration: bytes) -> None:
    key = keys.declaration(save_id, sha256(declaration))
    if is_url(store.location):  # Thousands of ranks have the same one, and need not all send it.
        with suppress(Error):
            store.size(key)
            return
    store.create(key, declaration)


def _write_arrays(
    store: Store, group: str, arrays: list[PackedArray], settings: WriteSettings, meter: Meter
) -> tuple[tuple[ArrayEntry, ...], list[list[int]]]:
    def write(job: tuple[PackedArray, int]) -> tuple[int, list[int]]:
        array, number = job
        feed = array.pieces[0].feed
        batches = array.batches(array.metadata.chunks_in(number), settings.batch_bytes)

        def metered() -> Iterator[Sequence[memoryview]]:
            for buffers in feed.stream(batches):
                yield buffers
                meter.advance(sum(map(len, buffers)))

        key = keys.array_object(group, array.name, number)
        return write_object(store, key, array.metadata, metered(), may_change=feed.may_change)

    documents = {keys.array_metadata(group, each.name): each.metadata.encode() for each in arrays}
    # One is created, so that a store which cannot commit says so before the data.
    for number, (key, document) in enumerate(documents.items()):
        if number:
            _put(store, key, document)
        else:
            store.create(key, document)
    digests = list(map(sha256, documents.values()))
    jobs = [(array, number) for array in arrays for number in range(array.metadata.objects)]
    written = iter(map_threads(write, jobs, settings.threads))
    entries = []
    crcs: list[list[int]] = []
    for array, digest in zip(arrays, digests, strict=True):
        metadata = array.metadata
        sizes, object_crcs = zip(*(next(written) for _ in range(metadata.objects)), strict=True)
        entries.append(ArrayEntry(array.name, digest, metadata.dtype, metadata.chunks, sizes))
        crcs += object_crcs
    return tuple(entries), crcs


def _write_index(
    store: Store, group: str, name: str, arrays: list[PackedArray], crcs: list[list[int]]
) -> IndexEntry:
    pieces = [
        (number, offset, piece.region)
        for number, array in enumerate(arrays)
        for piece, offset in zip(array.pieces, array.offsets, strict=False)
    ]
    index = encode_index(pieces, crcs)
    _limits.check("the size of the index", len(index), _limits.INDEX_BYTES)
    length = len(index) // 8
    metadata_digest = _put(store, keys.array_metadata(group, name), encode_index_metadata(length))
    return IndexEntry(
        name, metadata_digest, length, _put(store, keys.array_object(group, name, 0), index)
    )


def _put(store: Store, key: str, data: bytes) -> str:
    with store.write(key) as append:
        append([memoryview(data)])
    return sha256(data)


def _remove(store: Store, group: str, nodes: list[str]) -> None:
    with suppress(Error):  # The first failure is the one to report, and gc clears what is left.
        store.delete([entry.key for node in nodes for entry in store.entries(f"{group}/{node}")])
