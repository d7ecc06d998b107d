"""CuPy's lanes, each a stream with its own staging memory, and the pool that keeps them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from anyshard._devices.accelerator import is_direct, lay_end_to_end
from anyshard._devices.cuda.copy_table import WIDEST, Addressed, CopyTable, encode
from anyshard._devices.cuda.cupy_calls import Cuda, Resource
from anyshard._devices.device import CopyIn, CopyOut
from anyshard._dtypes import Array
from anyshard._layout.copies import clip

_LEAST_BYTES = 2**14
_MOST_IDLE = 16  # Two for each of the default number of threads.


class LaneMemory:
    """Pinned memory and device memory, each made on first use and grown when it has to be.

    Growing frees the old memory, so nothing may be in flight then.
    """

    def __init__(self, cuda: Cuda, kept_bytes: int) -> None:
        self._cuda = cuda
        self._kept_bytes = kept_bytes
        self._pinned: Array = np.empty(0, np.uint8)
        self._device: Resource | None = None
        self.pinned_address = 0

    def pinned(self, nbytes: int) -> Array:
        if len(self._pinned) < nbytes:
            self._pinned = np.empty(0, np.uint8)
            self._pinned = self._cuda.allocate_pinned(self._roomy(nbytes))
            self.pinned_address = self._pinned.ctypes.data
        return self._pinned[:nbytes]

    def device_address(self, nbytes: int) -> int:
        if self._device is None or self._device.size < nbytes:
            self._device = None
            self._device = self._cuda.allocate(self._roomy(nbytes))
        return self._device.ptr

    def trim(self) -> None:
        if len(self._pinned) > self._kept_bytes:
            self._pinned = np.empty(0, np.uint8)
        if self._device is not None and self._device.size > self._kept_bytes:
            self._device = None

    def _roomy(self, nbytes: int) -> int:
        """Allocation takes milliseconds, so sizes double up to the size that is kept."""
        doubled = max(1 << (nbytes - 1).bit_length(), _LEAST_BYTES)
        return max(min(doubled, self._kept_bytes), nbytes)


class CudaLane:
    """Work starts in order on one stream. `wait` must come between two uses of its memory."""

    def __init__(self, cuda: Cuda, kept_bytes: int) -> None:
        self.data = LaneMemory(cuda, kept_bytes)
        self._table = LaneMemory(cuda, kept_bytes)
        self._cuda = cuda
        self._stream = cuda.new_stream()
        self._kept_bytes = kept_bytes
        self._is_busy = False

    def buffer(self, nbytes: int) -> Array:
        return self.data.pinned(nbytes)

    def start_download(self, batch: Sequence[CopyOut], target: Array) -> None:
        sources, copies = lay_end_to_end(batch)
        addressed = zip([memory.span.address for memory in sources], copies, strict=True)
        host = target.ctypes.data
        if is_direct(copies):
            for address, copy in addressed:
                self.start_copy(address + copy.source, host + copy.target, copy.width)
            return
        packed = self.data.device_address(len(target))
        self.start_copies([(address, packed, copy) for address, copy in addressed])
        self.start_copy(packed, host, len(target))

    def start_upload(self, moves: Sequence[CopyIn]) -> None:
        host = self.data.pinned_address
        copies = [(move.memory.span.address, move.copy) for move in moves]
        if is_direct([copy for _, copy in copies]):
            for address, copy in copies:
                self.start_copy(host + copy.source, address + copy.target, copy.width)
            return
        first = min([copy.source for _, copy in copies])
        first -= first % WIDEST  # Keeps the sources' alignment.
        last = max([copy.source_stop for _, copy in copies])
        for start in range(first, last, self._kept_bytes):
            stop = min(start + self._kept_bytes, last)
            parts = copies
            if (start, stop) != (first, last):
                parts = [(to, part) for to, copy in copies for part in clip(copy, start, stop)]
            if parts:
                self.wait()
                staged = self.data.device_address(stop - start)
                self.start_copy(host + start, staged, stop - start)
                self.start_copies([(staged - start, to, part) for to, part in parts])

    def start_copy(self, source: int, target: int, nbytes: int) -> None:
        self._is_busy = True
        self._cuda.start_copy(source, target, nbytes, self._stream.ptr)

    def start_kernel(self, table: CopyTable, address: int) -> None:
        self._is_busy = True
        self._cuda.start_kernel(table, address, self._stream)

    def send_table(self, table: CopyTable, address: int) -> None:
        self._table.pinned(len(table.data))[:] = table.data
        self.start_copy(self._table.pinned_address, address, len(table.data))

    def start_copies(self, copies: Sequence[Addressed]) -> None:
        """Run copies between device addresses, all in one launch."""
        table = encode(copies)
        address = self._table.device_address(len(table.data))
        self.send_table(table, address)
        self.start_kernel(table, address)

    def wait(self) -> None:
        if self._is_busy:
            self._cuda.wait(self._stream.ptr)
            self._is_busy = False

    def trim(self) -> None:
        self.data.trim()
        self._table.trim()


class LanePool:
    """Keeps a bounded number of idle lanes, of bounded size. Taking one never blocks.

    It has no lock, because the collector can close a generator, and so return a lane, at any time.
    """

    def __init__(self, cuda: Cuda, kept_bytes: int) -> None:
        self._cuda = cuda
        self._kept_bytes = kept_bytes
        self._idle: deque[CudaLane] = deque(maxlen=_MOST_IDLE)

    @contextmanager
    def lane(self) -> Iterator[CudaLane]:
        """A lane, whose work is complete when the context ends, even by an exception."""
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = CudaLane(self._cuda, self._kept_bytes)
        try:
            yield lane
        finally:
            lane.wait()
            lane.trim()
            self._idle.append(lane)
