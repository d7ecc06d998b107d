"""Read arrays whose chunks are larger than a memory budget allows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from threading import Lock

import numpy as np

from anyshard._errors import Code, Error
from anyshard._storage.buffers import spread
from anyshard._storage.codecs import crc32c
from anyshard._storage.objects import ArrayReader

BLOCK_BYTES = 2**18


class LargeChunks:
    """What the threads of one reader share.

    A plain chunk is streamed through once for its CRC, and the CRC so far is kept at each block's
    edge. Any block can then be read and checked by itself. A compressed chunk decodes only as a
    whole, so one at a time is held.
    """

    def __init__(self) -> None:
        self._running: dict[tuple[ArrayReader, int], dict[int, int]] = {}
        self._locks: dict[tuple[ArrayReader, int] | None, Lock] = {}
        self._decoded: dict[tuple[ArrayReader, int], memoryview] = {}

    def read(self, array: ArrayReader, chunk: int, start: int, target: memoryview) -> None:
        """Fill `target` from byte `start` of the chunk. Both its ends are edges of blocks."""
        key, stop = (array, chunk), start + len(target)
        if array.metadata.compressor:
            with self._locks.setdefault(None, Lock()):
                if key not in self._decoded:
                    self._decoded.clear()
                    whole = np.empty(array.metadata.chunk_bytes, np.uint8).data
                    array.read(range(chunk, chunk + 1), [whole], verify=True)
                    self._decoded[key] = whole
                target[:] = self._decoded[key][start:stop]
            return
        with self._locks.setdefault(key, Lock()):
            if key not in self._running:
                self._running[key] = _running_crcs(array, chunk, len(target))
        array.read_unchecked(chunk, start, target)
        if crc32c([target], self._running[key][start]) != self._running[key][stop]:  # CORE-4
            raise _damaged(array, chunk)


class BlockReader:
    """Stands in for an ArrayReader, as if its array were one object of small chunks."""

    def __init__(self, array: ArrayReader, shared: LargeChunks) -> None:
        self._array, self._shared = array, shared
        small = replace(array.metadata, chunk_length=BLOCK_BYTES // array.metadata.dtype.itemsize)
        self.metadata = replace(small, chunks_per_object=small.chunks)

    def read(self, chunks: range, buffers: Sequence[memoryview], *, verify: bool) -> None:
        real = self._array.metadata
        data = np.empty(len(chunks) * BLOCK_BYTES, np.uint8).data
        at = first = chunks.start * BLOCK_BYTES
        while at < min(first + len(data), real.chunks * real.chunk_bytes):
            chunk, start = divmod(at, real.chunk_bytes)
            target = data[at - first :][: real.chunk_bytes - start]
            self._shared.read(self._array, chunk, start, target)
            at += len(target)
        spread(data, buffers)


def _running_crcs(array: ArrayReader, chunk: int, window_bytes: int) -> dict[int, int]:
    size = array.metadata.chunk_bytes
    edges = [0, *range(-chunk * size % BLOCK_BYTES or BLOCK_BYTES, size, BLOCK_BYTES), size]
    step = max(window_bytes // BLOCK_BYTES, 1)
    window, crcs = np.empty(step * BLOCK_BYTES, np.uint8).data, {0: 0}
    for number in range(0, len(edges) - 1, step):
        first, *others = edges[number : number + step + 1]
        array.read_unchecked(chunk, first, window[: others[-1] - first])
        for start, stop in zip([first, *others], others, strict=False):
            crcs[stop] = crc32c([window[start - first : stop - first]], crcs[start])
    trailer = memoryview(bytearray(4))
    array.read_unchecked(chunk, size, trailer)
    if not crcs[size] == array.crc_of(chunk) == int.from_bytes(trailer, "little"):  # CORE-4
        raise _damaged(array, chunk)
    return crcs


def _damaged(array: ArrayReader, chunk: int) -> Error:
    cause = f"chunk {chunk}: its bytes do not match their CRC-32C"
    return Error(Code.CORRUPT, cause, file=array.locate(chunk))
