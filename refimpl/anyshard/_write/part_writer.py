"""Write ranks' parts: the arrays, the index, and last the document that vouches for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from anyshard import _limits
from anyshard._documents import keys
from anyshard._documents.arrays import encode_index_metadata
from anyshard._documents.catalog import Catalog, one_of_each_kind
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
from anyshard._threads import call_all, map_threads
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

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)


def declare(
    catalog: Catalog, settings: WriteSettings, patched: frozenset[str] | None = None
) -> bytes:
    """With `patched`, even if that is empty, the save is the next link of a chain."""
    with blame() as culprit:
        for info in one_of_each_kind(catalog.tensors):
            if isinstance(info.layout, Layout):
                culprit.tensor = info.name
                check_padded_size(info.shape, info.layout)  # LIM-2
    features = [COMPRESSION] * bool(settings.compression) + [PATCH] * (patched is not None)
    return Declaration(catalog, frozenset(features), patched or frozenset()).encode()


def check_unsaved(store: Store, save_id: str, rank: int) -> None:
    """Spare a rank that runs again the writing. Under a fresh save id there is nothing to find."""
    if read_if_present(store, keys.part(save_id, rank)) is not None:
        raise _already_saved(store, save_id, rank)


class _PackedPart(NamedTuple):
    content: PartContent
    group: str
    arrays: list[PackedArray]
    index_name: str


def write_together(
    store: Store,
    save_id: str,
    contents: Sequence[PartContent],
    settings: WriteSettings,
    meter: Meter,
    *,
    abreast: bool = False,
) -> list[Receipt]:
    """Parts of one declaration, which share a Pipeline. `abreast` is as for that."""
    shared_bytes = sum(each.nbytes for each in contents) if contents[1:] and not abreast else 0
    parts = [
        _PackedPart(
            each,
            keys.rank_group(save_id, each.rank),
            pack(each.pieces, settings, store, shared_bytes),
            keys.new_node_name("index"),
        )
        for each in contents
    ]
    try:
        arrays = {part.group: part.arrays for part in parts}
        pipeline = Pipeline(store, arrays, settings, meter, abreast=abreast)
        written = _write_arrays(store, save_id, parts, pipeline)
        documents = [each.encode() for each in written]
        store.flush()  # WRI-7
    except BaseException:
        _remove(store, parts)
        raise

    def is_beaten(number: int) -> bool:  # WRI-6
        key, document = keys.part(save_id, contents[number].rank), documents[number]
        return not store.create(key, document) and read_if_present(store, key) != document

    beaten = list(compress(parts, map_threads(is_beaten, range(len(parts)), store.lookups)))
    _remove(store, beaten)
    store.flush()
    if beaten:
        raise _already_saved(store, save_id, beaten[0].content.rank)
    digests = map(sha256, documents)
    return [Receipt(save_id, each.rank, own) for each, own in zip(contents, digests, strict=True)]


def _write_arrays(
    store: Store, save_id: str, parts: list[_PackedPart], pipeline: Pipeline
) -> list[Part]:
    """And the declaration. WRI-7 asks for no order among them, so a bucket gets them at once."""
    documents = {
        keys.array_metadata(part.group, each.name): each.metadata.encode()
        for part in parts
        for each in part.arrays
    }
    indexes: dict[str, IndexEntry] = {}

    def write_index(part: _PackedPart) -> None:
        indexes[part.group] = _write_index(store, part, pipeline.crcs(part.group))

    def write_declaration() -> None:
        pipeline.crcs(parts[0].group)  # So that a rank which fails early leaves nothing.
        _declare(store, save_id, parts[0].content)

    def entry(group: str, array: PackedArray) -> ArrayEntry:
        digest, shape = sha256(documents[keys.array_metadata(group, array.name)]), array.metadata
        sizes = pipeline.sizes(group, array)
        return ArrayEntry(array.name, digest, shape.dtype, shape.chunks, sizes)

    # One is created, so that a store which cannot commit says so before it has taken much.
    steps: list[Callable[[], object]] = [
        partial(_put, store, *each) if number else partial(store.create, *each)
        for number, each in enumerate(documents.items())
    ]
    steps += [pipeline.run, *(partial(write_index, each) for each in parts if each.arrays)]
    call_all([*steps, write_declaration], store.lookups if parts[1:] else _at_once(store))
    declaration = sha256(parts[0].content.declaration)
    return [
        Part(
            save_id,
            content.rank,
            declaration,
            [piece.tensor.name for array in arrays for piece in array.pieces],
            indexes.get(group),
            tuple(entry(group, array) for array in arrays),
            content.replica_crcs,
            content.rank_values,
        )
        for content, group, arrays, _ in parts
    ]


def _declare(store: Store, save_id: str, content: PartContent) -> None:
    key = keys.declaration(save_id, sha256(content.declaration))
    # Thousands of ranks have the same one, and need not all send it. The first does not ask.
    if is_url(store.location) and content.rank:
        with suppress(Error):
            store.size(key)
            return
    store.create(key, content.declaration)


def _write_index(store: Store, part: _PackedPart, crcs: list[list[int]]) -> IndexEntry:
    _, group, arrays, name = part
    pieces = [([piece.region for piece in each.pieces], each.offsets[:-1]) for each in arrays]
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


def _remove(store: Store, parts: list[_PackedPart]) -> None:
    for _, group, arrays, index_name in parts:
        nodes = [f"{group}/{name}" for name in (*(each.name for each in arrays), index_name)]
        with suppress(Error):  # The first failure is the one to report, and gc clears what is left.
            store.delete([entry.key for node in nodes for entry in store.entries(node)])
