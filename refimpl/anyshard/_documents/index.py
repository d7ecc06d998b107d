"""A part's index: where each piece lies, and each chunk's CRC (spec/storage.md, "The index")."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from anyshard._documents.envelope import invalid
from anyshard._documents.part import CRC_LIMIT, Part
from anyshard._layout.integers import Shape
from anyshard._layout.region import Interval, Region, check_within, plain_box

_WORD = np.dtype("<i8")
_PIECE_WORDS = 5  # array, offset, flat start, flat stop, number of intervals
_INTERVAL_WORDS = 3  # dimension, start, stop
_INTERVAL_BYTES = _INTERVAL_WORDS * _WORD.itemsize
_INTERVAL = struct.Struct(f"<{_INTERVAL_WORDS}q")


class StoredPiece(NamedTuple):
    array: int
    offset: int  # in elements
    region: Region


def encode_index(pieces: Iterable[tuple[int, int, Region]], crcs: Iterable[Sequence[int]]) -> bytes:
    """Each piece is a StoredPiece, or a tuple like one."""
    rows: list[int] = []
    intervals = []
    for array, offset, region in pieces:
        start, stop, words = spelled(region)
        rows += (array, offset, start, stop, len(words) // _INTERVAL_BYTES)
        intervals.append(words)
    tables = (np.array(each, _WORD).tobytes() for each in (rows, [*chain.from_iterable(crcs)]))
    return b"".join(intervals).join(tables)


class Index:
    """The tables are checked at once; a piece is decoded only when it is asked for."""

    def __init__(self, data: bytes, part: Part) -> None:  # IDX-1
        words = np.frombuffer(data, _WORD, len(data) // _WORD.itemsize)
        table_end = len(part.pieces) * _PIECE_WORDS
        crcs_start = len(words) - sum(array.chunks for array in part.arrays)
        if crcs_start < table_end or (len(words) and words.min() < 0):
            raise invalid("the index is too short for its tables, or holds a negative number")
        self._rows = words[:table_end].reshape(-1, _PIECE_WORDS)
        if sum(self._rows[:, -1].tolist()) * _INTERVAL_WORDS != crcs_start - table_end:
            raise invalid("the length of the index is not that of its three tables")
        if self._rows[:, 0].max(initial=-1) >= len(part.arrays):
            raise invalid("a piece lies in an array that the part does not have")
        if words[crcs_start:].max(initial=0) > CRC_LIMIT:
            raise invalid("a chunk's CRC is not below 2^32")
        ends = np.cumsum(self._rows[:, -1]) * _INTERVAL_BYTES
        self._rows = np.column_stack([self._rows, ends + table_end * _WORD.itemsize])
        self._data = data
        self.crcs = np.split(words[crcs_start:], np.cumsum([a.chunks for a in part.arrays])[:-1])
        self._numbers: dict[str, list[int]] = {}
        for number, name in enumerate(part.pieces):
            self._numbers.setdefault(name, []).append(number)

    def place_of(self, tensor: str, region: tuple[int, int, bytes]) -> tuple[int, int] | None:
        """Its array and offset, if the tensor has just one piece here, of the `spelled` region."""
        if len(numbers := self._numbers.get(tensor, [])) != 1:
            return None
        array, offset, start, stop, intervals, end = self._rows[numbers[0]].tolist()
        words = self._data[end - intervals * _INTERVAL_BYTES : end]
        return (array, offset) if (start, stop, words) == region else None

    def pieces(self, tensor: str, shape: Shape) -> list[StoredPiece]:
        pieces = []
        for number in self._numbers.get(tensor, ()):
            array, offset, start, stop, intervals, end = self._rows[number].tolist()
            words = self._data[end - intervals * _INTERVAL_BYTES : end]
            pieces.append(StoredPiece(array, offset, _parse_region(words, (start, stop), shape)))
        return pieces


@lru_cache(maxsize=4096)
def spelled(region: Region) -> tuple[int, int, bytes]:
    """Its flat range, and its rows in the table of intervals."""
    dims = enumerate(region.intervals)
    return *region.flat, b"".join(
        [_INTERVAL.pack(dim, *span) for dim, each in dims for span in each]
    )


@lru_cache(maxsize=4096)
def _parse_region(words: bytes, flat: Interval, shape: Shape) -> Region:
    rows, ndim = [*_INTERVAL.iter_unpack(words)], len(shape)
    box = [row[1:] for dim, row in enumerate(rows) if row[0] == dim]
    if len(rows) == ndim and (plain := plain_box(box, shape)) and plain.flat == flat:
        return plain
    intervals: list[list[Interval]] = [[] for _ in range(ndim)]
    for dim, start, stop in rows:
        if dim >= ndim:  # IDX-2
            raise invalid(f"a piece has an interval in dimension {dim}, of {ndim}")
        intervals[dim].append((start, stop))
    check_within(region := Region(intervals, flat), shape)  # IDX-2
    return region
