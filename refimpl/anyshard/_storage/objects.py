"""Read and write the objects of a `sharding_indexed` array, straight from and into buffers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from threading import Lock

import numpy as np

from anyshard._documents import keys
from anyshard._documents.arrays import ArrayMetadata
from anyshard._documents.envelope import IS_LFS_POINTER, LFS_POINTER
from anyshard._documents.part import ArrayEntry
from anyshard._dtypes import Array
from anyshard._errors import Code, Error, blame
from anyshard._storage.codecs import (
    CRC_BYTES,
    Compressor,
    crc32c,
    crc_bytes,
    joined_crc,
    most_encoded_bytes,
)
from anyshard._storage.store import Store

_SLOT = np.dtype("<u8")
_ABSENT = 2**64 - 1
_LONG_COPY_BYTES = 2**16
_APPEND_BYTES = 2**19  # Written while their CRC has left them in the core's cache.


def write_object(
    store: Store,
    key: str,
    metadata: ArrayMetadata,
    batches: Iterable[Sequence[memoryview]],
    *,
    may_change: bool = False,
) -> tuple[int, list[int]]:
    """Write one object, and return its size and its chunks' payload CRCs.

    Each batch is a whole number of chunks, but for the last of the array. Where its buffers
    `may_change`, each chunk is copied first, so that the bytes written are those checksummed.
    """
    compressor = _compressor(metadata)
    slots = np.full((metadata.chunks_per_object, 2), _ABSENT, _SLOT)
    crcs: list[int] = []
    size = appended = 0
    copies = np.empty(may_change * (_APPEND_BYTES + metadata.chunk_bytes), np.uint8)
    with store.write(key) as append:
        for batch in batches:
            encoded: list[memoryview] = []
            for chunk in _chunks(batch, metadata.chunk_bytes):
                if may_change:
                    at = 0 if compressor else size - appended
                    chunk = [_joined(chunk, copies[at : at + metadata.chunk_bytes])]
                stored_crc = payload_crc = crc32c(chunk)
                nbytes = metadata.chunk_bytes
                if compressor:
                    chunk = [compressor.compress(chunk)]
                    stored_crc, nbytes = crc32c(chunk), len(chunk[0])
                encoded += (*chunk, crc_bytes(stored_crc))
                slots[len(crcs)] = size, nbytes + CRC_BYTES
                size += nbytes + CRC_BYTES
                crcs.append(payload_crc)
                if size - appended >= _APPEND_BYTES:
                    append(encoded)
                    encoded, appended = [], size
            if encoded:
                append(encoded)
                appended = size
        table = slots.data.cast("B")
        append([table, crc_bytes(crc32c([table]))])
    return size + slots.nbytes + CRC_BYTES, crcs


class DamagedChunk(Error):
    """Says which chunk failed, so that the caller can name the tensors in it."""

    chunk: int


class ArrayReader:
    """Reads chunks of one stored array. It keeps no file open."""

    def __init__(
        self, store: Store, group: str, entry: ArrayEntry, metadata: ArrayMetadata, crcs: Array
    ) -> None:
        self.metadata = metadata
        self._store = store
        self._group = group
        self._entry = entry
        self._crcs = crcs
        self._compressor = _compressor(metadata)
        self._slots: dict[int, Array] = {}
        self._locks: dict[int, Lock] = {}

    def locate(self, chunk: int) -> str:
        number = chunk // self.metadata.chunks_per_object
        return self._store.locate(keys.array_object(self._group, self._entry.name, number))

    def crc_of(self, chunk: int) -> int:
        return int(self._crcs[chunk])

    def read_unchecked(self, chunk: int, start: int, buffer: memoryview) -> None:
        """Some of a chunk's stored bytes."""
        key, slots = self._stored_at(range(chunk, chunk + 1))
        self._store.read_into(key, slots[0][0] + start, [buffer])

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
        key = keys.array_object(self._group, self._entry.name, number)
        if number not in self._slots:
            with self._locks.setdefault(number, Lock()), blame(file=self._store.locate(key)):
                if number not in self._slots:
                    self._slots[number] = self._read_slots(key, number)
        return key, self._slots[number][first : first + len(chunks)].tolist()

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
                self._store.read_into(key, start, run)
                start, run = offset, []
            run += (*body, trailer_bytes[number * CRC_BYTES : (number + 1) * CRC_BYTES])
            end = offset + nbytes
        self._store.read_into(key, start, run)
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

    def _read_slots(self, key: str, number: int) -> Array:
        """The shard index: each chunk's offset and length in the object."""
        size, recorded = self._store.size(key), self._entry.objects[number]
        if size != recorded:  # CORE-3
            if size < 1024 and self._store.read(key, 1024).startswith(LFS_POINTER):
                raise Error(Code.CORRUPT, IS_LFS_POINTER)
            raise Error(Code.CORRUPT, f"the file has {size:,} bytes, but {recorded:,} were written")
        slots = np.empty((self.metadata.chunks_per_object, 2), _SLOT)
        table, trailer = slots.data.cast("B"), memoryview(bytearray(CRC_BYTES))
        data_end = size - slots.nbytes - CRC_BYTES
        if data_end < 0:  # ARR-2
            raise Error(Code.CORRUPT, "the file is too short to hold its shard index")
        self._store.read_into(key, data_end, [table, trailer])
        if crc_bytes(crc32c([table])) != trailer:  # ARR-2
            raise Error(Code.CORRUPT, "the shard index does not match its CRC-32C")
        offsets, lengths = slots[: len(self.metadata.chunks_in(number))].T
        if (offsets == _ABSENT).any():  # CORE-3
            raise Error(Code.CORRUPT, "the shard index marks a chunk as absent")
        least = most = self.metadata.chunk_bytes + CRC_BYTES
        if self._compressor:
            least, most = CRC_BYTES + 1, most_encoded_bytes(self.metadata.chunk_bytes)
        misfits = (lengths < least) | (lengths > most) | (offsets > data_end)
        if (misfits | (offsets + lengths > data_end)).any():  # ARR-2
            raise Error(Code.CORRUPT, "the shard index gives a chunk an impossible place or size")
        return slots


def _compressor(metadata: ArrayMetadata) -> Compressor | None:
    return Compressor(metadata.compressor, metadata.dtype) if metadata.compressor else None


def _chunks(buffers: Sequence[memoryview], chunk_bytes: int) -> list[list[memoryview]]:
    """Regroup a byte stream into chunks without copying. Zeros complete the last one (ARR-3)."""
    chunks: list[list[memoryview]] = []
    room = 0  # in the last chunk
    for buffer in buffers:
        length = len(buffer)
        if room and length:
            chunks[-1].append(buffer if length <= room else buffer[:room])
        if length > room:
            chunks += [[buffer[at : at + chunk_bytes]] for at in range(room, length, chunk_bytes)]
        room = (room - length) % chunk_bytes
    if room:
        chunks[-1].append(memoryview(bytes(room)))
    return chunks


def _joined(buffers: list[memoryview], target: Array) -> memoryview:
    at, view = 0, target.data
    for buffer in buffers:
        if len(buffer) < _LONG_COPY_BYTES:
            view[at : at + len(buffer)] = buffer
        else:  # NumPy takes longer to start, and lets go of the GIL.
            target[at : at + len(buffer)] = np.asarray(buffer)
        at += len(buffer)
    return view


def spread(data: memoryview, buffers: Sequence[memoryview]) -> None:
    start = 0
    for buffer in buffers:
        buffer[:] = data[start : start + len(buffer)]
        start += len(buffer)
