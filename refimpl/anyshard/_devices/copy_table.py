"""Encode copies as the table that batched_copy.cu runs in one launch."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from anyshard._dtypes import Array
from anyshard._layout.copies import Copy

KERNEL = "batched_copy"
THREADS = 256
_TILE_UNITS = 4 * THREADS
_COPY_WORDS = 8
_WIDEST = 16
# Realigning costs a few single bytes at each end of a row, which a row of this many words repays.
_WORDS_TO_REALIGN = 128

Addressed = tuple[int, int, Copy]  # the addresses that its source and target count from


class CopyTable(NamedTuple):
    data: Array  # bytes
    copies: int
    tiles: int


def kernel_source() -> str:
    return files("anyshard._devices").joinpath(f"{KERNEL}.cu").read_text()


def encode(copies: Iterable[Addressed]) -> CopyTable:
    """The table for copies that each move at least one byte."""
    records: list[int] = []
    dimensions: list[int] = []
    tiles = 0
    for source, target, (start, to, width, shape, source_strides, target_strides) in copies:
        source, target = source + start, target + to
        bits, rows, first_dimension = _WIDEST | source | target | width, 1, len(dimensions)
        for dim in reversed(range(len(shape))):
            dimensions += shape[dim], source_strides[dim], target_strides[dim]
            bits |= source_strides[dim] | target_strides[dim]
            rows *= shape[dim]
        word = bits & -bits  # The greatest power of two that divides them all.
        row_units = width // word
        if word < _WIDEST and row_units >= _WORDS_TO_REALIGN:
            # A row may start anywhere in its first unit.
            word, row_units = 0, (width + 2 * (_WIDEST - 1)) // _WIDEST
        units = rows * row_units
        records += tiles, source, target, width, word, row_units, units, first_dimension
        tiles += -(-units // _TILE_UNITS)
    data = np.array(records + dimensions, np.int64).view(np.uint8)
    return CopyTable(data, len(records) // _COPY_WORDS, tiles)
