"""A part's index: where each piece lies, and each chunk's CRC (spec/storage.md, "The index")."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from anyshard._documents.envelope import invalid
from anyshard._documents.part import CRC_LIMIT, Part
from anyshard._layout.integers import Shape
from anyshard._layout.region import Interval, Region, check_within

_WORD = np.dtype("<i8")
_PIECE_WORDS = 5  # array, offset, flat start, flat stop, number of intervals
_INTERVAL_WORDS = 3  # dimension, start, stop
_INTERVAL_BYTES = _INTERVAL_WORDS * _WORD.itemsize


class StoredPiece(NamedTuple):
    array: int
    offset: int  # in elements
    region: Region


def encode_index(pieces: Sequence[StoredPiece], crcs: Iterable[Sequence[int]]) -> bytes:
    rows: list[int] = []
    intervals: list[int] = []
    for array, offset, region in pieces:
        words = _interval_words(region)
        rows += (array, offset, *region.flat, len(words) // _INTERVAL_WORDS)
        intervals += words
    return np.array(rows + intervals + [crc for each in crcs for crc in each], _WORD).tobytes()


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

    def pieces(self, tensor: str, shape: Shape) -> list[StoredPiece]:
        pieces = []
        for number in self._numbers.get(tensor, ()):
            array, offset, start, stop, intervals, end = self._rows[number].tolist()
            words = self._data[end - intervals * _INTERVAL_BYTES : end]
            pieces.append(StoredPiece(array, offset, _parse_region(words, (start, stop), shape)))
        return pieces


@lru_cache(maxsize=4096)
def _interval_words(region: Region) -> tuple[int, ...]:
    return tuple(
        word for dim, each in enumerate(region.intervals) for span in each for word in (dim, *span)
    )


@lru_cache(maxsize=4096)
def _parse_region(words: bytes, flat: Interval, shape: Shape) -> Region:
    ndim = len(shape)
    intervals: list[list[Interval]] = [[] for _ in range(ndim)]
    for dim, start, stop in np.frombuffer(words, _WORD).reshape(-1, _INTERVAL_WORDS).tolist():
        if dim >= ndim:  # IDX-2
            raise invalid(f"a piece has an interval in dimension {dim}, of {ndim}")
        intervals[dim].append((start, stop))
    check_within(region := Region(intervals, flat), shape)  # IDX-2
    return region
