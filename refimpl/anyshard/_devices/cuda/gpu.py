"""A CUDA GPU through CuPy. One kernel runs all its copies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from anyshard._devices.accelerator import AcceleratorDevice
from anyshard._devices.cuda.copy_table import WIDEST, Addressed, CopyTable, encode
from anyshard._devices.cuda.cupy_calls import Cuda, Resource
from anyshard._devices.cuda.lanes import CudaLane, LanePool
from anyshard._devices.device import CopyBetween, Memory
from anyshard._dtypes import Array, DType
from anyshard._layout.copies import Copy
from anyshard._layout.integers import Shape, c_strides

STAGING_BYTES = 4 * 2**20


class Span(NamedTuple):
    """`Memory.span` on a GPU."""

    address: int
    owner: object  # keeps the memory alive
    wait: Callable[[], None]  # blocks until the work queued by the array's library is done


class Gpu(AcceleratorDevice):
    """Work runs on private streams, and is complete when a method or its context returns."""

    def __init__(self, cuda: Cuda, staging_bytes: int = STAGING_BYTES) -> None:
        self.name = cuda.name
        self.cuda = cuda
        self._pool = LanePool(cuda, staging_bytes)
        self._zeros = cuda.allocate(WIDEST)
        with self._pool.lane() as lane:
            lane.data.pinned(WIDEST)[:] = 0
            lane.start_copy(lane.data.pinned_address, self._zeros.ptr, WIDEST)

    def lane(self) -> AbstractContextManager[CudaLane]:
        return self._pool.lane()

    def pinned(self, nbytes: int) -> Array:
        return self.cuda.allocate_pinned(nbytes)

    def wait_for_cupy(self) -> None:
        self.cuda.wait(self.cuda.current_stream())

    def empty(self, shape: Shape, dtype: DType) -> tuple[Any, Memory]:
        array = self.cuda.new_array(shape, dtype)
        self.wait_for_cupy()  # Its pool hands out memory that the stream may still be using.
        span = Span(array.data.ptr, array, self.wait_for_cupy)
        return array, Memory(self, span, 0, shape, c_strides(shape, dtype.itemsize), dtype)

    def address(self, memory: Memory) -> int:
        return int(memory.span.address + memory.offset)

    def clear(self, memory: Memory) -> None:
        self._run(self._zeroing([memory]))

    def copy(self, transfers: Iterable[CopyBetween]) -> None:
        self._run(_addressed(transfers))

    def prepare(
        self, cleared: Sequence[Memory], transfers: Sequence[CopyBetween]
    ) -> Callable[[], None]:
        """The tables stay on the device, so a run costs the host the same for any plan."""
        stages = self._zeroing(cleared), _addressed(transfers)
        tables = [encode(copies) for copies in stages if copies]
        launches = [(table, self.cuda.allocate(len(table.data))) for table in tables]
        for table, resident in launches:
            with self._pool.lane() as lane:
                lane.send_table(table, resident.ptr)
        spans = [memory.span for source, target, _ in transfers for memory in (source, target)]
        spans += [memory.span for memory in cleared]
        return _Prepared(self._pool, launches, spans, {span.wait for span in spans}).run

    def _run(self, copies: Sequence[Addressed]) -> None:
        if copies:
            with self._pool.lane() as lane:
                lane.start_copies(copies)

    def _zeroing(self, memories: Sequence[Memory]) -> list[Addressed]:
        copies = []
        for _, span, offset, shape, strides, dtype in memories:
            if all(shape):
                copy = Copy(0, offset, dtype.itemsize, shape, (0,) * len(shape), strides)
                copies.append((self._zeros.ptr, span.address, copy))
        return copies


class _Prepared(NamedTuple):
    pool: LanePool
    launches: list[tuple[CopyTable, Resource]]  # each table, and the device memory that holds it
    spans: list[Span]  # kept, as the tables have their addresses
    waits: set[Callable[[], None]]

    def run(self) -> None:
        for wait in self.waits:
            wait()
        with self.pool.lane() as lane:
            for table, resident in self.launches:
                lane.start_kernel(table, resident.ptr)


def _addressed(transfers: Iterable[CopyBetween]) -> list[Addressed]:
    return [(source.span.address, target.span.address, copy) for source, target, copy in transfers]
