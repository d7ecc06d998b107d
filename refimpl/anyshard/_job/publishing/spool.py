"""Hold regions of tensors for later: only their non-zero words where those are few."""

from __future__ import annotations

import errno
import tempfile
import threading
import weakref
from bisect import insort
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anyshard._documents.catalog import TensorInfo
from anyshard._dtypes import Array, DType
from anyshard._options import MIB
from anyshard._sources.source import Read, split_by_read
from anyshard._storage.files import storage_errors

_IN_MEMORY_BYTES = 4 * MIB  # Beyond that, it moves to a temporary file that has no name.
_POSITION = np.dtype(np.uint32)


class _Stretch(NamedTuple):
    start: int  # in words, within the product of a region's intervals
    stop: int
    offset: int  # in the file
    positions: int | None  # how many stand before the words, if the zeros are left out


class SparseSpool:
    """Any flat range of what was added can be read. Safe to use from several threads."""

    def __init__(self, *, on_disk: bool = False) -> None:
        most_in_memory = 1 if on_disk else _IN_MEMORY_BYTES
        self._file = tempfile.SpooledTemporaryFile(most_in_memory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._size = 0
        self._records: defaultdict[object, list[_Stretch]] = defaultdict(list)

    def add(self, reads: Sequence[Read], buffers: Sequence[memoryview]) -> None:
        """`buffers` have the regions end to end, and are no more than a batch."""
        for (info, region), data in zip(reads, split_by_read(reads, buffers), strict=True):
            words, positions = data.view(word_of(info)), None
            stored = [data]
            if np.count_nonzero(is_set := words != 0) * 4 < len(words):
                found = is_set.nonzero()[0]
                stored, positions = [found.astype(_POSITION), words.take(found)], len(found)
            start = region.flat[0] * info.dtype.itemsize // words.itemsize
            with self._lock, _blaming_the_folder():
                record = _Stretch(start, start + len(words), self._size, positions)
                self._file.seek(self._size)
                self._size += sum(self._file.write(each.data) for each in stored)
                insort(self._records[info.name, region.intervals], record)

    def read_regions(self, reads: Sequence[Read], buffer: memoryview) -> None:
        for (info, region), data in zip(reads, split_by_read(reads, [buffer]), strict=True):
            words = data.view(word_of(info))
            at = region.flat[0] * info.dtype.itemsize // words.itemsize
            for record in self._records[info.name, region.intervals]:
                if len(words) and record.start <= at < record.stop:
                    filled, words = words[: record.stop - at], words[record.stop - at :]
                    self._fill(filled, record, at - record.start)
                    at = record.stop
            if len(words):
                raise LookupError(f"{region} of {info.name!r} was never spooled")

    def _fill(self, words: Array, record: _Stretch, skipped: int) -> None:
        if record.positions is None:
            self._read(record.offset + skipped * words.itemsize, words)
            return
        positions = self._read(record.offset, np.empty(record.positions, _POSITION))
        values = self._read(record.offset + positions.nbytes, np.empty(len(positions), words.dtype))
        low, high = positions.searchsorted([skipped, skipped + len(words)])
        words.view(np.uint8).fill(0)
        words[positions[low:high].astype(np.intp) - skipped] = values[low:high]

    def _read(self, offset: int, array: Array) -> Array:
        with self._lock, _blaming_the_folder():
            self._file.seek(offset)
            if self._file.readinto(array.view(np.uint8).data) != array.nbytes:
                raise OSError(errno.EIO, "it ends too soon")
        return array


def _blaming_the_folder() -> storage_errors:
    return storage_errors(tempfile.gettempdir(), "keep a temporary file in")


def word_of(info: TensorInfo) -> DType:
    """Unsigned integers that hold its bits, since NaN is unequal to itself and -0 equal to 0."""
    return np.dtype(f"u{min(info.dtype.itemsize, 8)}")
