"""The NumPy device."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.lib.stride_tricks import as_strided

from anyshard._devices.device import CopyBetween, CopyIn, CopyOut, Memory, Receiver
from anyshard._dtypes import Array, DType
from anyshard._errors import Code, Error
from anyshard._layout.copies import Copy
from anyshard._layout.integers import Shape

_WORDS = {width: np.dtype(f"u{width}") for width in (1, 2, 4, 8)}
_BYTE = _WORDS[1]
CACHE_LINE = 64


class Scratch:
    """Host memory that is reused, and grows when it has to."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)

    def take(self, nbytes: int, file_offset: int = 0) -> Array:
        """It starts as far into a cache line as the offset that it is read from or written to.

        On AMD's Zen 3, the kernel copies up to five times as slowly if the target is 1 to 31 bytes
        further into its page than the source, and a large array starts 16 bytes into one.
        """
        skipped = file_offset % CACHE_LINE
        if len(self._bytes) < skipped + nbytes:
            made = np.empty(nbytes + 2 * CACHE_LINE, np.uint8)
            self._bytes = made[-made.ctypes.data % CACHE_LINE :]
        return self._bytes[skipped : skipped + nbytes]


class _HostReceiver:
    def __init__(self) -> None:
        self._scratch = Scratch()
        self._filled = self._scratch.take(0)

    def buffer(self, nbytes: int) -> memoryview:
        self._filled = self._scratch.take(nbytes)
        return self._filled.data

    def scatter(self, moves: Sequence[CopyIn]) -> None:
        for move in moves:
            run_copy(self._filled, move.memory.span, move.copy)


class Host:
    name = "cpu"
    is_host = True

    def empty(self, shape: Shape, dtype: DType) -> tuple[Array, Memory]:
        try:
            array = np.empty(shape, dtype)
        except (MemoryError, ValueError):
            raise Error(Code.DEVICE, f"no memory for shape {shape} of {dtype}") from None
        return array, memory_of(array)

    def address(self, memory: Memory) -> int:
        try:  # Quicker than NumPy's way.
            start = ctypes.addressof(ctypes.c_char.from_buffer(memory.span))
        except (TypeError, ValueError):  # It is read-only, or empty.
            start = int(memory.span.ctypes.data)
        return start + memory.offset

    def clear(self, memory: Memory) -> None:
        if all(memory.shape):
            shape, strides = (*memory.shape, memory.dtype.itemsize), (*memory.strides, 1)
            np.ndarray(shape, np.uint8, memory.span, memory.offset, strides)[...] = 0

    def gather(self, batches: Iterable[Sequence[CopyOut]]) -> Iterator[Sequence[memoryview]]:
        scratch = Scratch()
        for batch in batches:
            buffers, free = [], None
            for memory, copies, nbytes in batch:
                if len(copies) == 1 and not copies[0].shape:  # Contiguous: no need to copy.
                    buffers.append(memory.span.data[copies[0].source : copies[0].source + nbytes])
                    continue
                if free is None:
                    free = scratch.take(sum(extract.nbytes for extract in batch))
                packed, free = free[:nbytes], free[nbytes:]
                for copy in copies:
                    run_copy(memory.span, packed, copy)
                buffers.append(packed.data)
            yield buffers

    def receiver(self) -> AbstractContextManager[Receiver]:
        return nullcontext(_HostReceiver())

    def copy(self, transfers: Iterable[CopyBetween]) -> None:
        for source, target, copy in transfers:
            run_copy(source.span, target.span, copy)

    def prepare(
        self, cleared: Sequence[Memory], transfers: Sequence[CopyBetween]
    ) -> Callable[[], None]:
        def run() -> None:
            for memory in cleared:
                self.clear(memory)
            self.copy(transfers)

        return run


HOST = Host()


def memory_of(array: Array) -> Memory:
    if array.flags.c_contiguous or not array.size:
        span, offset = array.ravel().view(_BYTE), 0
    else:
        reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        offset = -sum(reach for reach in reaches if reach < 0)
        lowest = array[tuple(slice(-1, None) if reach < 0 else slice(1) for reach in reaches)]
        extent = sum(map(abs, reaches)) + array.itemsize
        span = as_strided(lowest.reshape(1).view(np.uint8), (extent,), (1,))
    return Memory(HOST, span, offset, array.shape, array.strides, array.dtype)


def run_copy(source: Array, target: Array, copy: Copy) -> None:
    """Run `copy` between two uint8 arrays."""
    if not copy.shape:
        target[copy.target : copy.target + copy.width] = source[
            copy.source : copy.source + copy.width
        ]
        return
    taken, filled = ends_of(source, target, copy)
    filled[...] = taken


def ends_of(source: Array, target: Array, copy: Copy) -> tuple[Array, Array]:
    """What `copy` reads of one uint8 array and writes of another, as two views of one shape."""
    # NumPy's inner loop is slow over a few bytes, so a narrow run moves as one word.
    word = _WORDS.get(copy.width, _WORDS[1])
    shape = (*copy.shape, copy.width // word.itemsize)
    return (
        np.ndarray(shape, word, source, copy.source, (*copy.source_strides, word.itemsize)),
        np.ndarray(shape, word, target, copy.target, (*copy.target_strides, word.itemsize)),
    )
