"""One GPU, through CuPy 13 or 14. Every call into CuPy is here."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from anyshard._devices.cuda.copy_table import KERNEL, THREADS, CopyTable, kernel_source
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
    except OSError as error:  # It makes its cache folder as it is imported.
        cause = f"CuPy cannot be imported: {error}; set CUPY_CACHE_DIR to a folder that is writable"
        raise Error(Code.DEVICE, cause) from None
    return cupy


def _primary_context(number: int) -> int:
    """The context that all libraries share on a GPU. CuPy does not wrap this call."""
    driver, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
    status = driver.cuDeviceGet(ctypes.byref(device), number)
    status = status or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    if not context.value:
        fault = "is out of memory" if status == _OUT_OF_MEMORY else f"gives CUDA error {status}"
        raise Error(Code.DEVICE, f"cuda:{number} {fault}, and cannot be opened")
    return context.value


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
        self._context = _primary_context(number)
        with self.current():  # Compiled now, so that a broken CUDA install changes no data.
            self._kernel = self._cupy.RawKernel(kernel_source(), KERNEL)
            self._kernel.compile()

    def new_array(self, shape: Shape, dtype: DType) -> Any:
        """Given its memory, CuPy makes an array of any dtype, even one it cannot compute with."""
        with self.current():
            memory = self._cupy.cuda.alloc(math.prod(shape) * dtype.itemsize)
            return self._cupy.ndarray(shape, dtype, memory)

    def allocate(self, nbytes: int) -> Resource:
        """Device memory. Not from CuPy's pool, where a stream may still be using it."""
        with self.current():
            return Resource(self, self._cupy.cuda.Memory(nbytes), nbytes)

    def allocate_pinned(self, nbytes: int) -> Array:
        with self.current():
            return np.asarray(_Pinned(self, self._cupy.cuda.PinnedMemory(nbytes), nbytes))

    def new_stream(self) -> Resource:
        """A stream that does not wait for the default stream."""
        with self.current():
            return Resource(self, self._cupy.cuda.Stream(non_blocking=True))

    def current_stream(self) -> int:
        return int(self._cupy.cuda.get_current_stream(self.number).ptr)

    def wait(self, stream: int) -> None:
        with self.current():
            self._runtime.streamSynchronize(stream)

    def start_copy(self, source: int, target: int, nbytes: int, stream: int) -> None:
        with self.current():
            self._runtime.memcpyAsync(target, source, nbytes, self._runtime.memcpyDefault, stream)

    def start_kernel(self, table: CopyTable, address: int, stream: Resource) -> None:
        """Run the copy of `table` that is in device memory at `address`."""
        arguments = np.uint64(address), np.uint64(table.copies)
        with self.current(), stream.owner:
            self._kernel((table.tiles,), (THREADS,), arguments, shared_mem=table.shared_bytes)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Swaps contexts, as going back by `setDevice` would make one on a GPU that has none."""
        driver = self._cupy.cuda.driver
        try:
            before = driver.ctxGetCurrent()
            if not before or self._runtime.getDevice() != self.number:
                driver.ctxSetCurrent(self._context)
            try:
                yield
            finally:
                driver.ctxSetCurrent(before)
        except Exception as error:  # CuPy's exceptions have no base class of their own.
            full = isinstance(error, MemoryError) or getattr(error, "status", 0) == _OUT_OF_MEMORY
            fault = "is out of memory" if full else "has failed"
            raise Error(Code.DEVICE, f"{self.name} {fault}: {error}") from error


class Resource:
    """Memory or a stream. It is freed on its own GPU: a new thread would open GPU 0 to free it."""

    def __init__(self, cuda: Cuda, owner: Any, size: int = 0) -> None:
        self.owner = owner
        self.ptr = int(owner.ptr)
        self.size = size
        self._cuda = cuda

    def __del__(self) -> None:
        with suppress(Exception), self._cuda.current():  # CUDA may be gone, as after a fork.
            del self.owner


class _Pinned(Resource):
    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": (self.ptr, False)}
