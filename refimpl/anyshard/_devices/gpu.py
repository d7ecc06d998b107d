"""The CUDA device: pipelined transfers through pinned memory, and copies by one kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any, NamedTuple

from anyshard._devices.copy_table import Addressed, CopyTable, encode
from anyshard._devices.cuda import Cuda
from anyshard._devices.device import Extract, Memory, Move, Receiver, Transfer
from anyshard._devices.lanes import Lane, LanePool
from anyshard._dtypes import DType
from anyshard._layout.copies import Copy, clip
from anyshard._layout.integers import Shape, c_strides

STAGING_BYTES = 4 * 2**20
# Up to this many plain copies go straight between the host and the arrays, with no kernel.
_MOST_DIRECT = 4
_LARGEST_ITEM = 16


class Span(NamedTuple):
    """`Memory.span` on a GPU."""

    address: int
    owner: object  # keeps the memory alive
    wait: Callable[[], None]  # blocks until the work queued by the array's library is done


class Gpu:
    """Work runs on private streams, and is complete when a method or its context returns."""

    is_host = False

    def __init__(self, cuda: Cuda, staging_bytes: int = STAGING_BYTES) -> None:
        self.name = cuda.name
        self.cuda = cuda
        self._staging_bytes = staging_bytes
        self._pool = LanePool(cuda, staging_bytes)
        self._zeros = cuda.allocate(_LARGEST_ITEM)
        with self._pool.lane() as lane:
            lane.data.pinned(_LARGEST_ITEM)[:] = 0
            lane.start_copy(lane.data.pinned_address, self._zeros.ptr, _LARGEST_ITEM)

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

    def gather(self, batches: Iterable[Sequence[Extract]]) -> Iterator[Sequence[memoryview]]:
        """Each batch is on its way while the caller works on the one before."""
        with self._pool.lane() as first, self._pool.lane() as second:
            ahead: tuple[Lane, memoryview] | None = None
            for lane, batch in zip(cycle((first, second)), batches):
                ready, ahead = ahead, (lane, _start_download(lane, batch))
                if ready:
                    yield _arrived(*ready)
            if ahead:
                yield _arrived(*ahead)

    @contextmanager
    def receiver(self) -> Iterator[Receiver]:
        with self._pool.lane() as first, self._pool.lane() as second:
            yield _GpuReceiver(first, second, self._staging_bytes)

    def copy(self, transfers: Iterable[Transfer]) -> None:
        self._run(_addressed(transfers))

    def prepare(
        self, cleared: Sequence[Memory], transfers: Sequence[Transfer]
    ) -> Callable[[], None]:
        """The tables stay on the device, so a run costs the host the same for any plan."""
        stages = self._zeroing(cleared), _addressed(transfers)
        tables = [encode(copies) for copies in stages if copies]
        launches = [(table, self.cuda.allocate(len(table.data))) for table in tables]
        for table, resident in launches:
            with self._pool.lane() as lane:
                lane.start_upload(table, resident.ptr)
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
    launches: list[tuple[CopyTable, Any]]  # each table, and the device memory that holds it
    spans: list[Span]  # kept, as the tables have their addresses
    waits: set[Callable[[], None]]

    def run(self) -> None:
        for wait in self.waits:
            wait()
        with self.pool.lane() as lane:
            for table, resident in self.launches:
                lane.start_kernel(table, resident.ptr)


class _GpuReceiver:
    """The caller fills one lane's buffer while the other's is on its way."""

    def __init__(self, first: Lane, second: Lane, staging_bytes: int) -> None:
        self._lane, self._other = second, first
        self._staging_bytes = staging_bytes

    def buffer(self, nbytes: int) -> memoryview:
        self._lane, self._other = self._other, self._lane
        self._lane.wait()
        return self._lane.data.pinned(nbytes).data

    def scatter(self, moves: Sequence[Move]) -> None:
        lane = self._lane
        copies = [(move.memory.span.address, move.copy) for move in moves]
        if _is_direct(copies):
            for address, copy in copies:
                source = lane.data.pinned_address + copy.source
                lane.start_copy(source, address + copy.target, copy.width)
            return
        first = min([copy.source for _, copy in copies])
        first -= first % _LARGEST_ITEM  # Keeps the sources' alignment.
        last = max([copy.source_stop for _, copy in copies])
        for start in range(first, last, self._staging_bytes):
            stop = min(start + self._staging_bytes, last)
            parts = copies
            if (start, stop) != (first, last):
                parts = [(to, part) for to, copy in copies for part in clip(copy, start, stop)]
            if parts:
                lane.wait()
                staged = lane.data.device_address(stop - start)
                lane.start_copy(lane.data.pinned_address + start, staged, stop - start)
                lane.start_copies([(staged - start, to, part) for to, part in parts])


def _addressed(transfers: Iterable[Transfer]) -> list[Addressed]:
    return [(source.span.address, target.span.address, copy) for source, target, copy in transfers]


def _is_direct(copies: Sequence[tuple[Any, ...]]) -> bool:
    return len(copies) <= _MOST_DIRECT and not any(each[-1].shape for each in copies)


def _start_download(lane: Lane, batch: Sequence[Extract]) -> memoryview:
    """Pack the batch on the device, so that many small tensors are one large transfer."""
    copies, nbytes = [], 0
    for extract in batch:
        copies += [(extract.memory.span.address, nbytes, copy) for copy in extract.copies]
        nbytes += extract.nbytes
    buffer, host = lane.data.pinned(nbytes).data, lane.data.pinned_address
    if _is_direct(copies):
        for address, at, copy in copies:
            lane.start_copy(address + copy.source, host + at + copy.target, copy.width)
    else:
        packed = lane.data.device_address(nbytes)
        lane.start_copies([(address, packed + at, copy) for address, at, copy in copies])
        lane.start_copy(packed, host, nbytes)
    return buffer


def _arrived(lane: Lane, buffer: memoryview) -> list[memoryview]:
    lane.wait()
    return [buffer]
