"""One GPU, through CuPy 13 or 14. Every call into CuPy is here."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from anyshard._devices.copy_table import KERNEL, THREADS, CopyTable, kernel_source
from anyshard._dtypes import Array, DType
from anyshard._errors import Code, Error
from anyshard._layout.integers import Shape

LEGACY_STREAM = 1  # cudaStreamLegacy: how DLPack names the default stream
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        cause = 'CUDA needs CuPy: pip install "anyshard[cuda12]" or "anyshard[cuda13]"'
        raise Error(Code.DEVICE, f"{cause} ({str(error).strip():.300})") from None
    return cupy


@contextmanager
def _found() -> Iterator[Any]:
    try:
        yield _cupy().cuda.runtime
    except RuntimeError as error:
        raise Error(Code.DEVICE, f"no CUDA device can be used: {error}") from None


def current_number() -> int:
    with _found() as runtime:
        return int(runtime.getDevice())


def number_holding(address: int) -> int:
    with _found() as runtime:
        attributes = runtime.pointerGetAttributes(address)
    if not attributes.devicePointer:
        raise Error(Code.DEVICE, "the array is not in memory that a CUDA device can reach")
    return int(attributes.device)


class Cuda:
    """The calls that start work return at once. A failure of any call is an anyshard.Error."""

    def __init__(self, number: int) -> None:
        with _found() as runtime:
            count = runtime.getDeviceCount()
        if number >= count:
            raise Error(Code.DEVICE, f"there is no cuda:{number}; this process sees {count} GPUs")
        self.number = number
        self.name = f"cuda:{number}"
        self._cupy = _cupy()
        self._runtime = runtime
        with self._current():  # Compiled now, so that a broken CUDA install changes no data.
            self._kernel = self._cupy.RawKernel(kernel_source(), KERNEL)
            self._kernel.compile()

    def new_array(self, shape: Shape, dtype: DType) -> Any:
        """Given its memory, CuPy makes an array of any dtype, even one it cannot compute with."""
        with self._current():
            memory = self._cupy.cuda.alloc(math.prod(shape) * dtype.itemsize)
            return self._cupy.ndarray(shape, dtype, memory)

    def allocate(self, nbytes: int) -> Any:
        """Device memory at `.ptr`. Not from CuPy's pool, where a stream may still be using it."""
        with self._current():
            return self._cupy.cuda.Memory(nbytes)

    def allocate_pinned(self, nbytes: int) -> Array:
        with self._current():
            pointer = self._cupy.cuda.PinnedMemoryPointer(self._cupy.cuda.PinnedMemory(nbytes), 0)
        return np.frombuffer(pointer, np.uint8, nbytes)

    def new_stream(self) -> Any:
        """A stream, with its handle at `.ptr`, that does not wait for the default stream."""
        with self._current():
            return self._cupy.cuda.Stream(non_blocking=True)

    def current_stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream(self.number).ptr)

    def wait(self, stream: int) -> None:
        with self._current():
            self._runtime.streamSynchronize(stream)

    def start_copy(self, source: int, target: int, nbytes: int, stream: int) -> None:
        with self._current():
            self._runtime.memcpyAsync(target, source, nbytes, self._runtime.memcpyDefault, stream)

    def start_kernel(self, table: CopyTable, address: int, stream: Any) -> None:
        """Run the copy of `table` that is in device memory at `address`."""
        arguments = np.uint64(address), np.uint64(table.copies)
        with self._current(), stream:
            self._kernel((table.tiles,), (THREADS,), arguments, shared_mem=table.shared_bytes)

    @contextmanager
    def _current(self) -> Iterator[None]:
        try:
            before = self._runtime.getDevice()
            if before != self.number:
                self._runtime.setDevice(self.number)
            try:
                yield
            finally:
                # A new thread starts on GPU 0. Going back would give every rank a context there.
                ours = threading.current_thread().name.startswith("anyshard")
                if before != self.number and not ours:
                    self._runtime.setDevice(before)
        except Exception as error:  # CuPy's exceptions have no base class of their own.
            full = isinstance(error, MemoryError) or getattr(error, "status", 0) == _OUT_OF_MEMORY
            fault = "is out of memory" if full else "has failed"
            raise Error(Code.DEVICE, f"{self.name} {fault}: {error}") from error
