"""Write one rank's part: its arrays, its index, and last the document that vouches for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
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
from anyshard._storage.store import Store
from anyshard._threads import call_all
from anyshard._write.packing import PackedArray, Piece, pack
from anyshard._write.pipeline import Pipeline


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


def check_unsaved(store: Store, save_id: str, rank: int) -> None:
    """Spare a rank that runs again the writing. Under a fresh save id there is nothing to find."""
    if read_if_present(store, keys.part(save_id, rank)) is not None:
        raise _already_saved(store, save_id, rank)


def write_part(
    store: Store, save_id: str, content: PartContent, settings: WriteSettings, meter: Meter
) -> Receipt:
    key, group = keys.part(save_id, content.rank), keys.rank_group(save_id, content.rank)
    arrays, index_name = pack(content.pieces, settings, store), keys.new_node_name("index")
    own_nodes = [*(array.name for array in arrays), index_name]
    try:
        pipeline = Pipeline(store, group, arrays, settings, meter)
        entries, index = _write_arrays(store, save_id, content, pipeline, index_name)
        document = Part(
            save_id,
            content.rank,
            sha256(content.declaration),
            [piece.tensor.name for array in arrays for piece in array.pieces],
            index,
            entries,
            content.replica_crcs,
            content.rank_values,
        ).encode()
        store.flush()  # WRI-7
    except BaseException:
        _remove(store, group, own_nodes)
        raise
    if not store.create(key, document) and read_if_present(store, key) != document:  # WRI-6
        _remove(store, group, own_nodes)
        raise _already_saved(store, save_id, content.rank)
    store.flush()
    return Receipt(save_id, content.rank, sha256(document))


def _write_arrays(
    store: Store, save_id: str, content: PartContent, pipeline: Pipeline, index_name: str
) -> tuple[tuple[ArrayEntry, ...], IndexEntry | None]:
    """And the declaration. WRI-7 asks for no order among them, so a bucket gets them at once."""
    group, arrays = keys.rank_group(save_id, content.rank), pipeline.arrays
    documents = {keys.array_metadata(group, each.name): each.metadata.encode() for each in arrays}
    indexes: list[IndexEntry] = []

    def write_index() -> None:
        indexes.append(_write_index(store, group, index_name, arrays, pipeline.crcs()))

    def write_declaration() -> None:
        pipeline.crcs()  # So that a rank which fails early leaves nothing.
        _declare(store, save_id, content)

    # One is created, so that a store which cannot commit says so before it has taken much.
    steps: list[Callable[[], object]] = [
        partial(_put, store, *each) if number else partial(store.create, *each)
        for number, each in enumerate(documents.items())
    ]
    steps += [pipeline.run, write_index, write_declaration] if arrays else [write_declaration]
    call_all(steps, _at_once(store))
    entries = [
        ArrayEntry(array.name, sha256(document), array.metadata.dtype, array.metadata.chunks, sizes)
        for array, document, sizes in zip(arrays, documents.values(), pipeline.sizes(), strict=True)
    ]
    return tuple(entries), indexes[0] if indexes else None


def _declare(store: Store, save_id: str, content: PartContent) -> None:
    key = keys.declaration(save_id, sha256(content.declaration))
    # Thousands of ranks have the same one, and need not all send it. The first does not ask.
    if is_url(store.location) and content.rank:
        with suppress(Error):
            store.size(key)
            return
    store.create(key, content.declaration)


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
    metadata = encode_index_metadata(length := len(index) // 8)
    files = {keys.array_metadata(group, name): metadata, keys.array_object(group, name, 0): index}
    call_all([partial(_put, store, *each) for each in files.items()], _at_once(store))
    return IndexEntry(name, sha256(metadata), length, sha256(index))


def _at_once(store: Store) -> int:
    return store.lookups if is_url(store.location) else 1


def _already_saved(store: Store, save_id: str, rank: int) -> Error:
    cause = f"rank {rank} is already in save {save_id}; each attempt needs a new save id"
    return Error(Code.EXISTS, cause, file=store.locate(keys.part(save_id, rank)))


def _put(store: Store, key: str, data: bytes) -> None:
    with store.write(key) as append:
        append([memoryview(data)])


def _remove(store: Store, group: str, nodes: list[str]) -> None:
    with suppress(Error):  # The first failure is the one to report, and gc clears what is left.
        store.delete([entry.key for node in nodes for entry in store.entries(f"{group}/{node}")])
