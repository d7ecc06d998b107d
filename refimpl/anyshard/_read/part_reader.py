"""One rank's stored part. Its index and its arrays' metadata are read when first needed."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from threading import Lock

from anyshard import _limits
from anyshard._documents import keys
from anyshard._documents.arrays import ArrayMetadata, check_index_metadata
from anyshard._documents.catalog import TensorInfo
from anyshard._documents.envelope import invalid, parsing
from anyshard._documents.index import Index, StoredPiece
from anyshard._documents.part import Part
from anyshard._errors import Code, Error
from anyshard._read.documents import read_pinned
from anyshard._storage.kept import KeptObjects
from anyshard._storage.objects import ArrayReader
from anyshard._storage.store import Store
from anyshard._threads import call_all


class PartReader:
    def __init__(
        self,
        store: Store,
        part: Part,
        *,
        may_compress: bool = True,
        kept: KeptObjects | None = None,
    ) -> None:
        self.part = part
        self._store = store
        self._may_compress = may_compress
        self._group = keys.rank_group(part.save_id, part.rank)
        self._index: Index | None = None
        self._arrays: dict[int, ArrayReader] = {}
        self._kept = kept or KeptObjects()
        self._documents: dict[int, bytes] = {}
        self._fetching = Lock()
        self.is_fetched = False
        index_key = keys.array_object(self._group, part.index.name, 0) if part.index else None
        self.index_file = store.locate(index_key or keys.part(part.save_id, part.rank))

    def fetch_documents(self) -> None:
        """Where requests are slow, get the arrays' metadata side by side with the index."""

        def fetch(number: int) -> None:
            with suppress(Error):  # Whoever needs that array meets it again.
                self._array_document(number)

        with self._fetching:
            if not self.is_fetched:
                numbers = range(len(self.part.arrays))[: self._store.lookups - 1]
                call_all([self.index, *(partial(fetch, each) for each in numbers)])
                self.is_fetched = True

    def index(self) -> Index:
        if self._index is None:
            entry, data = self.part.index, b""
            with parsing(self.index_file):
                if entry is not None:
                    key = keys.array_object(self._group, entry.name, 0)
                    data = read_pinned(self._store, key, entry.sha256, _limits.INDEX_BYTES)
                    if len(data) != 8 * entry.length:  # IDX-1
                        raise invalid(f"the index has {len(data)} bytes, not {8 * entry.length}")
                self._index = Index(data, self.part)
        return self._index

    def array(self, number: int) -> ArrayReader:
        if number not in self._arrays:
            entry = self.part.arrays[number]
            key = keys.array_metadata(self._group, entry.name)
            with parsing(self._store.locate(key)):
                metadata = ArrayMetadata.parse(self._array_document(number), entry)
                if metadata.compressor and not self._may_compress:  # DOC-4
                    raise invalid("it is compressed, but the root does not list that feature")
            crcs = self.index().crcs[number]
            reader = ArrayReader(self._store, self._group, entry, metadata, crcs, self._kept)
            self._arrays.setdefault(number, reader)
        return self._arrays[number]

    def opened_arrays(self) -> list[tuple[int, ArrayReader]]:
        return list(self._arrays.copy().items())

    def pieces(self, info: TensorInfo) -> list[StoredPiece]:
        """The pieces of a tensor that this part stores."""
        index = self.index()
        try:
            pieces = index.pieces(info.name, info.shape)
            for piece in pieces:  # IDX-2
                if self.part.arrays[piece.array].dtype != info.dtype or not piece.region.size:
                    raise invalid("a piece is empty, or lies in an array of another dtype")
        except Error as error:
            code = Code.INVALID_DOCUMENT if error.code == Code.INVALID_LAYOUT else error.code
            raise Error(code, error.cause, tensor=info.name, file=self.index_file) from None
        return pieces

    def array_of(self, piece: StoredPiece) -> ArrayReader:
        itemsize = self.part.arrays[piece.array].dtype.itemsize
        return self.array_reaching(piece.array, (piece.offset + piece.region.size) * itemsize)

    def array_reaching(self, number: int, nbytes: int) -> ArrayReader:
        array = self.array(number)
        if nbytes > array.metadata.length * array.metadata.dtype.itemsize:  # IDX-2
            raise Error(Code.INVALID_DOCUMENT, "a piece runs past its array", file=self.index_file)
        return array

    def check_index_metadata(self) -> None:
        """Only readers that use a Zarr library need this document."""
        if entry := self.part.index:
            key = keys.array_metadata(self._group, entry.name)
            with parsing(self._store.locate(key)):
                check_index_metadata(self._metadata(key, entry.metadata_sha256), entry.length)

    def _array_document(self, number: int) -> bytes:
        if number not in self._documents:
            entry = self.part.arrays[number]
            key = keys.array_metadata(self._group, entry.name)
            self._documents[number] = self._metadata(key, entry.metadata_sha256)
        return self._documents[number]

    def _metadata(self, key: str, digest: str) -> bytes:
        return read_pinned(self._store, key, digest, _limits.SMALL_DOCUMENT_BYTES)
