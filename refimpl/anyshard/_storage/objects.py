"""Read and write the objects of a `sharding_indexed` array, straight from and into buffers."""

from __future__ import annotations

from collections.abc import Sequence
from threading import Lock

import numpy as np

from anyshard._devices.host import Scratch
from anyshard._documents import keys
from anyshard._documents.arrays import ArrayMetadata
from anyshard._documents.envelope import IS_LFS_POINTER, LFS_POINTER
from anyshard._documents.part import ArrayEntry
from anyshard._dtypes import Array
from anyshard._errors import Code, Error, blame
from anyshard._storage.buffers import joined, regrouped, spread
from anyshard._storage.codecs import (
    CRC_BYTES,
    Compressor,
    crc32c,
    crc_bytes,
    joined_crc,
    most_encoded_bytes,
)
from anyshard._storage.kept import KeptObjects
from anyshard._storage.store import Append, Store

_SLOT = np.dtype("<u8")
_ABSENT = 2**64 - 1
_APPEND_BYTES = 2**20  # Written while their CRC has left them in the cache.
_SMALL_OBJECT_BYTES = 2**18  # Takes about as long to fetch as its shard index alone.


class ObjectEncoder:
    """Writes one object, a batch at a time.

    Where the buffers `may_change`, each chunk is copied first, so that the bytes written are those
    checksummed.
    """

    def __init__(self, append: Append, metadata: ArrayMetadata, *, may_change: bool) -> None:
        self._append = append
        self._compressor = _compressor(metadata)
        self._chunk_bytes = chunk_bytes = metadata.chunk_bytes
        self._run_bytes = max(_APPEND_BYTES // chunk_bytes, 1) * chunk_bytes
        self._copies = Scratch().take(self._run_bytes).data if may_change else None
        self._slots = np.full((metadata.chunks_per_object, 2), _ABSENT, _SLOT)
        self._crcs: list[int] = []
        self._size = 0

    def add(self, batch: Sequence[memoryview]) -> None:
        """A whole number of chunks, but for the last of the array."""
        copies, crcs = self._copies, self._crcs
        for run in regrouped(batch, self._run_bytes):
            encoded: list[memoryview] = []
            for chunk in _chunks([joined(run, copies)] if copies else run, self._chunk_bytes):
                stored_crc = payload_crc = crc32c(chunk)
                nbytes = self._chunk_bytes
                if self._compressor:
                    chunk = [self._compressor.compress(chunk)]
                    stored_crc, nbytes = crc32c(chunk), len(chunk[0])
                encoded += (*chunk, crc_bytes(stored_crc))
                self._slots[len(crcs)] = self._size, nbytes + CRC_BYTES
                self._size += nbytes + CRC_BYTES
                crcs.append(payload_crc)
            self._append(encoded)

    def finish(self) -> tuple[int, list[int]]:
        """Write the shard index. Returns the object's size, and the CRC of each payload."""
        table, self._copies = self._slots.data.cast("B"), None
        self._append([table, crc_bytes(crc32c([table]))])
        return self._size + len(table) + CRC_BYTES, self._crcs


class DamagedChunk(Error):
    """Says which chunk failed, so that the caller can name the tensors in it."""

    chunk: int


class ArrayReader:
    """Reads chunks of one stored array. It keeps no file open."""

    def __init__(
        self,
        store: Store,
        group: str,
        entry: ArrayEntry,
        metadata: ArrayMetadata,
        crcs: Array,
        kept: KeptObjects,
    ) -> None:
        self.lookups = store.lookups
        self.metadata = metadata
        self._store = store
        self._group = group
        self._entry = entry
        self._crcs = crcs
        self._compressor = _compressor(metadata)
        self._opened: dict[int, tuple[str, Array]] = {}  # each object's key and shard index
        self._locks: dict[int, Lock] = {}
        self.kept = kept

    def locate(self, chunk: int) -> str:
        number = chunk // self.metadata.chunks_per_object
        return self._store.locate(keys.array_object(self._group, self._entry.name, number))

    def crc_of(self, chunk: int) -> int:
        return int(self._crcs[chunk])

    def is_open(self, number: int) -> bool:
        return number in self._opened

    def bytes_to_keep(self, number: int) -> int:
        """An object's size, if it would take fewer requests whole than by ranges. Otherwise 0."""
        size = self._entry.objects[number]
        return size if self._compressor or size <= _SMALL_OBJECT_BYTES else 0

    def open(self, number: int, *, whole: bool = False) -> None:
        """Fetch an object's shard index, or all of it, if no one has yet."""
        key = keys.array_object(self._group, self._entry.name, number)
        with self._locks.setdefault(number, Lock()), blame(file=self._store.locate(key)):
            if number not in self._opened:
                self._opened[number] = key, self._read_slots(key, number, whole=whole)

    def read_unchecked(self, chunk: int, start: int, buffer: memoryview) -> None:
        """Some of a chunk's stored bytes."""
        key, slots = self._stored_at(range(chunk, chunk + 1))
        self._read_into(key, slots[0][0] + start, [buffer])

    def read(self, chunks: range, buffers: Sequence[memoryview], *, verify: bool) -> None:
        """Fill `buffers`, end to end, with adjacent chunks of one object."""
        key, slots = self._stored_at(chunks)
        payloads = _chunks(buffers, self.metadata.chunk_bytes)
        if self._compressor:
            bodies = [[memoryview(bytearray(nbytes - CRC_BYTES))] for _, nbytes in slots]
        else:
            bodies = payloads
        trailers = self._read_stored(key, slots, bodies)
        expected = self._crcs[chunks.start : chunks.stop].tolist()
        if not self._compressor and (not verify or self._intact(buffers, trailers, expected)):
            return
        for at, chunk in enumerate(chunks):
            try:
                self._finish(payloads[at], bodies[at], trailers[at], expected[at], verify=verify)
            except Error as error:
                cause = f"chunk {chunk}: {error.cause}"
                damaged = DamagedChunk(error.code, cause, file=self._store.locate(key))
                damaged.chunk = chunk
                raise damaged from None

    def _stored_at(self, chunks: range) -> tuple[str, list[list[int]]]:
        """The key of the chunks' object, and each one's offset and length in it."""
        number, first = divmod(chunks.start, self.metadata.chunks_per_object)
        if number not in self._opened:
            self.open(number, whole=0 < self.bytes_to_keep(number) <= self.kept.most_bytes // 4)
        key, slots = self._opened[number]
        return key, slots[first : first + len(chunks)].tolist()

    def _read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        if (whole := self.kept.get(key)) is not None:
            spread(whole[offset:], buffers)
        else:
            self._store.read_into(key, offset, buffers)

    def _intact(
        self, buffers: Sequence[memoryview], trailers: list[int], expected: list[int]
    ) -> bool:  # CORE-4
        """Check all the chunks in one pass: a call for each has threads queueing for the GIL."""
        whole = joined_crc(expected, self.metadata.chunk_bytes) if expected[1:] else expected[0]
        return trailers == expected and crc32c(buffers) == whole

    def _read_stored(
        self, key: str, slots: list[list[int]], bodies: list[list[memoryview]]
    ) -> list[int]:
        """One read for each run of chunks that lie end to end. Returns the CRCs after them."""
        trailers = np.empty(len(slots), "<u4")
        trailer_bytes = trailers.data.cast("B")
        start = end = slots[0][0]
        run: list[memoryview] = []
        for number, ((offset, nbytes), body) in enumerate(zip(slots, bodies, strict=True)):
            if offset != end:
                self._read_into(key, start, run)
                start, run = offset, []
            run += (*body, trailer_bytes[number * CRC_BYTES : (number + 1) * CRC_BYTES])
            end = offset + nbytes
        self._read_into(key, start, run)
        found: list[int] = trailers.tolist()
        return found

    def _finish(
        self,
        payload: list[memoryview],
        body: list[memoryview],
        trailer: int,
        expected: int,
        *,
        verify: bool,
    ) -> None:
        # A decompressor is never given unchecked bytes.
        if (verify or self._compressor) and crc32c(body) != trailer:  # CORE-4
            raise Error(Code.CORRUPT, "its bytes do not match their CRC-32C")
        if self._compressor:
            chunk = (
                payload[0]
                if len(payload) == 1
                else memoryview(bytearray(self.metadata.chunk_bytes))
            )
            self._compressor.decompress(body[0], chunk)
            if len(payload) > 1:
                spread(chunk, payload)
        if verify and (crc32c(payload) if self._compressor else trailer) != expected:  # CORE-4
            raise Error(
                Code.CORRUPT, "it belongs to another place or save: its CRC is not the index's"
            )

    def _read_slots(self, key: str, number: int, *, whole: bool) -> Array:
        """The shard index: each chunk's offset and length in the object."""
        size = self._entry.objects[number]
        index_bytes = self.metadata.chunks_per_object * 2 * _SLOT.itemsize + CRC_BYTES
        data_end = size - index_bytes
        if data_end < 0 and self._store.size(key) == size:  # ARR-2
            raise Error(Code.CORRUPT, "the file is too short to hold its shard index")
        end = None if data_end < 0 else self._store.read_end(key, 0 if whole else data_end, size)
        if end is None:  # CORE-3
            found = self._store.size(key)
            if found < 1024 and self._store.read(key, 1024).startswith(LFS_POINTER):
                raise Error(Code.CORRUPT, IS_LFS_POINTER)
            raise Error(Code.CORRUPT, f"the file has {found:,} bytes, but {size:,} were written")
        table, trailer = end[-index_bytes:-CRC_BYTES], end[-CRC_BYTES:]
        if crc_bytes(crc32c([table])) != trailer:  # ARR-2
            raise Error(Code.CORRUPT, "the shard index does not match its CRC-32C")
        # A copy, since a small reply can hold on to a large buffer of the client's.
        slots = np.frombuffer(table, _SLOT).reshape(-1, 2).copy()
        offsets, lengths = slots[: len(self.metadata.chunks_in(number))].T
        if (offsets == _ABSENT).any():  # CORE-3
            raise Error(Code.CORRUPT, "the shard index marks a chunk as absent")
        least = most = self.metadata.chunk_bytes + CRC_BYTES
        if self._compressor:
            least, most = CRC_BYTES + 1, most_encoded_bytes(self.metadata.chunk_bytes)
        misfits = (lengths < least) | (lengths > most) | (offsets > data_end)
        if (misfits | (offsets + lengths > data_end)).any():  # ARR-2
            raise Error(Code.CORRUPT, "the shard index gives a chunk an impossible place or size")
        if whole:
            self.kept.add(key, end if size > _SMALL_OBJECT_BYTES else memoryview(bytes(end)))
        return slots


def _compressor(metadata: ArrayMetadata) -> Compressor | None:
    return Compressor(metadata.compressor, metadata.dtype) if metadata.compressor else None


def _chunks(buffers: Sequence[memoryview], chunk_bytes: int) -> list[list[memoryview]]:
    """Zeros complete the last one (ARR-3)."""
    chunks = regrouped(buffers, chunk_bytes)
    if chunks and (room := chunk_bytes - sum(map(len, chunks[-1]))):
        chunks[-1].append(memoryview(bytes(room)))
    return chunks
