"""Run planned reads: from stored chunks, through their CRCs, into arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from anyshard._devices.device import CopyIn, Device, Receiver
from anyshard._devices.xor import scatter_xor
from anyshard._errors import Error, list_some
from anyshard._options import BATCH_BYTES, Meter, Progress
from anyshard._read.windows import Window, plan_windows
from anyshard._storage.large_chunks import BLOCK_BYTES, BlockReader, LargeChunks
from anyshard._storage.objects import ArrayReader, DamagedChunk
from anyshard._storage.overlap import Quota
from anyshard._threads import map_threads, share_out

ReadPlan = Mapping[ArrayReader, Sequence[CopyIn]]
_Chunked = ArrayReader | BlockReader


@dataclass
class Fetch:
    """One load's settings, and the tensors whose targets it has begun to change."""

    threads: int = 1
    verify: bool = True
    window_bytes: int = BATCH_BYTES
    progress: Progress | None = None
    large_chunks: LargeChunks | None = None  # With it, no chunk is held that exceeds a window.
    xor: bool = False  # Whether what is read is XORed into the targets, which must not overlap.
    touched: set[str] = field(default_factory=set)

    def run(self, plan: ReadPlan) -> None:
        jobs = self._jobs(plan)
        total = sum(_nbytes(*job) for each in jobs.values() for job in each)
        meter = Meter(self.progress, total)
        for device, each in jobs.items():
            self._run_on(device, each, meter)

    def run_within(self, plan: ReadPlan, nbytes: int) -> None:
        """For one thread of a budget. From a slow store, `nbytes` of windows are read at a time."""
        depth = max((array.lookups for array in plan), default=1)
        # Bytes that do not start at a chunk's edge reach into one chunk more.
        edge = min((array.metadata.chunk_bytes for array in plan), default=0)
        memory = Quota(nbytes + edge)

        def read(device: Device, job: tuple[_Chunked, Window]) -> None:
            with memory.borrowing(_nbytes(*job)):
                self._run_on(device, [job], Meter())

        for device, jobs in self._jobs(plan).items():
            if depth > 1 and device.is_host:
                map_threads(partial(read, device), jobs, depth)
            else:
                self._run_on(device, jobs, Meter())

    def _jobs(self, plan: ReadPlan) -> dict[Device, list[tuple[_Chunked, Window]]]:
        jobs: dict[Device, list[tuple[_Chunked, Window]]] = {}
        for stored, moves in plan.items():
            array: _Chunked = stored
            most = max(self.window_bytes, BLOCK_BYTES)
            if self.large_chunks and stored.metadata.chunk_bytes > most:
                array = BlockReader(stored, self.large_chunks)
            for device in {move.memory.device for move in moves}:
                own = [move for move in moves if move.memory.device is device]
                windows = plan_windows(array.metadata, own, self.window_bytes)
                jobs.setdefault(device, []).extend((array, window) for window in windows)
        if (depth := max((array.lookups for array in plan), default=1)) > 1:
            self._open_objects([job for each in jobs.values() for job in each], depth)
        return jobs

    def _open_objects(self, jobs: list[tuple[_Chunked, Window]], depth: int) -> None:
        """All shard indexes first, or the threads that share an object would all wait for its."""
        closed: dict[tuple[ArrayReader, int], Window] = {}
        for array, window in jobs:
            number = window.chunks.start // array.metadata.chunks_per_object
            if isinstance(array, ArrayReader) and array.lookups > 1 and not array.is_open(number):
                closed.setdefault((array, number), window)
        for array, _ in closed:
            array.kept.most_bytes = max(array.kept.most_bytes, self.window_bytes)
        if self.xor:  # Patches come whole as they are reached, while others are decoded.
            return
        whole, nbytes = set(), 0
        for array, number in closed:  # No more of them than can be kept until they are read.
            if 0 < (size := array.bytes_to_keep(number)) <= array.kept.most_bytes - nbytes:
                whole.add((array, number))
                nbytes += size

        def open_object(place: tuple[ArrayReader, int]) -> None:
            try:
                place[0].open(place[1], whole=place in whole)
            except Error as error:
                raise _naming_tensors(error, place[0], closed[place]) from error.__cause__

        map_threads(open_object, list(closed), 2 * depth)  # These hold next to no memory.

    def _run_on(self, device: Device, jobs: list[tuple[_Chunked, Window]], meter: Meter) -> None:
        def worker(taken: Iterator[tuple[_Chunked, Window]]) -> None:
            with device.receiver() as receiver:
                for array, window in taken:
                    self.touched.update([move.tensor for move in window.moves])
                    try:
                        self._read(array, window, receiver, device.is_host)
                    except Error as error:
                        raise _naming_tensors(error, array, window) from error.__cause__
                    meter.advance(_nbytes(array, window))

        share_out(jobs, worker, self.threads)

    def _read(self, array: _Chunked, window: Window, receiver: Receiver, is_host: bool) -> None:
        start = window.chunks.start * array.metadata.chunk_bytes
        staging = receiver.buffer(_nbytes(array, window))
        direct = _in_place(window.moves, start, staging) if is_host and not self.xor else None
        array.read(window.chunks, direct or [staging], verify=self.verify)
        if direct is None:
            moves = [CopyIn(m.copy.shifted(-start, 0), *m[1:]) for m in window.moves]
            self.put(receiver, staging, moves)

    def put(self, receiver: Receiver, buffer: memoryview, moves: Sequence[CopyIn]) -> None:
        """Run copies out of the receiver's last buffer."""
        if self.xor:
            scatter_xor(receiver, buffer, moves)
        else:
            receiver.scatter(moves)


def _nbytes(array: _Chunked, window: Window) -> int:
    return len(window.chunks) * array.metadata.chunk_bytes


def _in_place(moves: list[CopyIn], start: int, staging: memoryview) -> list[memoryview] | None:
    """Buffers that take the window straight into its targets, if each byte has one plain place.

    What the chunks hold beyond the wanted bytes goes to `staging`, for the sake of the CRC.
    """
    buffers, at = [], 0
    for copy, memory, _ in moves:
        source = copy.source - start
        if copy.shape or source < at:
            return None
        if source > at:
            buffers.append(staging[at:source])
        buffers.append(memory.span.data[copy.target : copy.target + copy.width])
        at = source + copy.width
    return [*buffers, staging[at:]]


def _naming_tensors(error: Error, array: _Chunked, window: Window) -> Error:
    moves = window.moves
    if isinstance(error, DamagedChunk):
        start = error.chunk * array.metadata.chunk_bytes
        stop = start + array.metadata.chunk_bytes
        moves = [
            move for move in moves if move.copy.source < stop and start < move.copy.source_stop
        ]
    first, *others = dict.fromkeys(move.tensor for move in moves)
    also = f" (this also affects {list_some(map(repr, others))})" if others else ""
    return Error(error.code, error.cause + also, tensor=first, file=error.file)
