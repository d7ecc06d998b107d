"""Take the objects of some parts from their feeds, through their CRCs, to the store."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import accumulate, chain, pairwise
from threading import Condition
from typing import NamedTuple

from anyshard._documents import keys
from anyshard._layout.integers import ceil_div
from anyshard._options import Meter, WriteSettings
from anyshard._storage.objects import ObjectEncoder
from anyshard._storage.overlap import Quota, wait_until
from anyshard._storage.store import Store
from anyshard._threads import map_threads
from anyshard._write.packing import PackedArray, Piece


class _PackedObject(NamedTuple):
    key: str
    array: PackedArray
    chunks: range

    @property
    def nbytes(self) -> int:
        return len(self.chunks) * self.array.metadata.chunk_bytes


_Stripe = list[_PackedObject]  # those that one thread writes together


class Pipeline:
    """Encodes `threads` stripes at a time, and streams each batch exactly once.

    A stripe is one object. Of parts that go `abreast`, it is the matching object of each, and
    their one SourceFeed is asked for a batch of each at once.

    A stripe that only waits for a bucket's replies gives up its turn to the next. All of them
    together hold no more than the uploads of one for each thread would.
    """

    def __init__(
        self,
        store: Store,
        parts: Mapping[str, list[PackedArray]],  # by group
        settings: WriteSettings,
        meter: Meter,
        *,
        abreast: bool = False,
    ) -> None:
        self._store, self._settings, self._meter = store, settings, meter
        self._keys: defaultdict[str, list[str]] = defaultdict(list)  # by group
        stripes: defaultdict[object, _Stripe] = defaultdict(list)
        for group, arrays in parts.items():
            for array in arrays:
                kind = array.pieces[0].tensor.role, array.metadata.dtype
                for number in range(array.metadata.objects):
                    self._keys[group].append(key := keys.array_object(group, array.name, number))
                    made = _PackedObject(key, array, array.metadata.chunks_in(number))
                    stripes[(kind, number) if abreast else key].append(made)
        self._stripes = list(stripes.values())
        self._turns = Quota(settings.threads)
        # Or the little that an object has shrunk to would keep the next from starting.
        spare = store.upload_bytes // 2 if settings.compression else 0
        width = len(parts) if abreast else 1
        self._memory = Quota((settings.threads * store.upload_bytes + spare) * width)
        self._encoded: dict[str, tuple[int, list[int]]] = {}
        self._changed = Condition()

    def run(self) -> None:
        map_threads(self._write, self._stripes, self._depth())

    def crcs(self, group: str) -> list[list[int]]:
        """Each object's, as soon as all of the part's are known, which is before all are stored."""
        own = self._keys[group]
        with self._changed:
            wait_until(self._changed, lambda: all(key in self._encoded for key in reversed(own)))
        return [self._encoded[key][1] for key in own]

    def sizes(self, group: str, array: PackedArray) -> tuple[int, ...]:
        """Of its objects, after `run`."""
        numbers = range(array.metadata.objects)
        return tuple(self._encoded[keys.array_object(group, array.name, n)][0] for n in numbers)

    def _depth(self) -> int:
        """As many threads as memory has room for. Each keeps the heap of a batch and its source."""
        settings, upload_bytes = self._settings, self._store.upload_bytes
        if not (upload_bytes and self._stripes):
            return settings.threads
        objects = sorted(chain(*self._stripes), key=lambda each: each.nbytes)
        median = objects[len(objects) // 2]
        are_views = median.array.pieces[0].feed.may_change
        batch = 0 if are_views else min(settings.batch_bytes, median.nbytes)
        usual = 2 * batch + (1 if settings.compression else median.nbytes)
        room = settings.threads * upload_bytes // usual
        return min(max(room, settings.threads), settings.threads + self._store.lookups)

    def _write(self, stripe: _Stripe) -> None:
        store, may_change = self._store, stripe[0].array.pieces[0].feed.may_change
        held = sum(min(each.nbytes, store.upload_bytes) for each in stripe)
        with (
            self._turns.borrowing(1) as keep_turns,
            self._memory.borrowing(held) as keep_memory,
            ExitStack() as unfinished,
        ):
            files, encoders = [unfinished.enter_context(ExitStack()) for _ in stripe], []
            for file, (key, array, _) in zip(files, stripe, strict=True):
                append = file.enter_context(store.write(key))
                encoders.append(ObjectEncoder(append, array.metadata, may_change=may_change))
            self._encode(stripe, encoders)
            encoded = {each.key: own.finish() for each, own in zip(stripe, encoders, strict=True)}
            keep_memory(sum(size for size, _ in encoded.values()))
            keep_turns(0)
            with self._changed:
                self._encoded |= encoded
                self._changed.notify_all()
            map_threads(ExitStack.close, files, store.lookups)

    def _encode(self, stripe: _Stripe, encoders: list[ObjectEncoder]) -> None:
        """Each object goes in as many batches, so that they keep pace whatever their sizes."""
        count = max(_batch_count(each, self._settings.batch_bytes) for each in stripe)
        rounds = list(
            zip(*(each.array.batches(each.chunks, count) for each in stripe), strict=True)
        )
        stream = stripe[0].array.pieces[0].feed.stream([[*chain(*each)] for each in rounds])
        for buffers, batches in zip(stream, rounds, strict=True):
            shares = _parted(buffers, batches) if stripe[1:] else [buffers]
            for encoder, share in zip(encoders, shares, strict=True):
                encoder.add(share)
            self._meter.advance(sum(map(len, buffers)))


def _batch_count(each: _PackedObject, batch_bytes: int) -> int:
    return ceil_div(len(each.chunks), max(batch_bytes // each.array.metadata.chunk_bytes, 1))


def _parted(
    buffers: Sequence[memoryview], batches: Sequence[list[Piece]]
) -> list[Sequence[memoryview]]:
    (whole,) = buffers
    ends = accumulate((sum(piece.nbytes for piece in batch) for batch in batches), initial=0)
    return [[whole[start:stop]] for start, stop in pairwise(ends)]
