"""Take a part's objects from their feeds, through their CRCs, to the store."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from threading import Condition

from anyshard._documents import keys
from anyshard._options import Meter, WriteSettings
from anyshard._storage.objects import write_object
from anyshard._storage.overlap import Quota, wait_until
from anyshard._storage.store import Store
from anyshard._threads import map_threads
from anyshard._write.packing import PackedArray


class Pipeline:
    """Encodes `threads` objects at a time, and streams each batch exactly once.

    An object that only waits for a bucket's reply gives up its turn to the next. All of them
    together hold no more than one upload for each thread would.
    """

    def __init__(
        self,
        store: Store,
        group: str,
        arrays: list[PackedArray],
        settings: WriteSettings,
        meter: Meter,
    ) -> None:
        self.arrays = arrays
        self._store, self._group, self._settings, self._meter = store, group, settings, meter
        self._objects = [(each, n) for each in arrays for n in range(each.metadata.objects)]
        self._turns = Quota(settings.threads)
        # Or the little that an object has shrunk to would keep the next from starting.
        spare = store.upload_bytes // 2 if settings.compression else 0
        self._memory = Quota(settings.threads * store.upload_bytes + spare)
        self._encoded: dict[tuple[str, int], tuple[int, list[int]]] = {}
        self._changed = Condition()

    def run(self) -> None:
        map_threads(self._write, self._objects, self._depth())

    def crcs(self) -> list[list[int]]:
        """Each object's, as soon as all are known, which is before all are stored."""
        with self._changed:
            wait_until(self._changed, lambda: len(self._encoded) == len(self._objects))
        return [self._encoded[array.name, number][1] for array, number in self._objects]

    def sizes(self) -> list[tuple[int, ...]]:
        """Of each array's objects, after `run`."""
        return [
            tuple(self._encoded[each.name, number][0] for number in range(each.metadata.objects))
            for each in self.arrays
        ]

    def _depth(self) -> int:
        """As many threads as memory has room for. Each keeps the heap of a batch and its source."""
        settings, upload_bytes = self._settings, self._store.upload_bytes
        if not (upload_bytes and self._objects):
            return settings.threads
        array, number = sorted(self._objects, key=lambda at: _nbytes(*at))[len(self._objects) // 2]
        batch = 0 if array.pieces[0].feed.may_change else settings.batch_bytes  # Views take none.
        nbytes = _nbytes(array, number)
        usual = 2 * min(batch, nbytes) + (1 if settings.compression else nbytes)
        room = settings.threads * upload_bytes // usual
        return min(max(room, settings.threads), settings.threads + self._store.lookups)

    def _write(self, job: tuple[PackedArray, int]) -> None:
        array, number = job
        metadata, feed = array.metadata, array.pieces[0].feed
        chunks = metadata.chunks_in(number)

        def metered() -> Iterator[Sequence[memoryview]]:
            for buffers in feed.stream(array.batches(chunks, self._settings.batch_bytes)):
                yield buffers
                self._meter.advance(sum(map(len, buffers)))

        def note(size: int, crcs: list[int]) -> None:
            keep_memory(size)
            keep_turns(0)
            with self._changed:
                self._encoded[array.name, number] = size, crcs
                self._changed.notify_all()

        key = keys.array_object(self._group, array.name, number)
        held = min(_nbytes(array, number), self._store.upload_bytes)
        with self._turns.borrowing(1) as keep_turns, self._memory.borrowing(held) as keep_memory:
            write_object(
                self._store, key, metadata, metered(), may_change=feed.may_change, on_encoded=note
            )


def _nbytes(array: PackedArray, number: int) -> int:
    return len(array.metadata.chunks_in(number)) * array.metadata.chunk_bytes
