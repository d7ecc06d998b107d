"""Encode copies as the table that batched_copy.cu runs in one launch."""

from __future__ import annotations

import math
from collections.abc import Iterable
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from anyshard._dtypes import Array
from anyshard._layout.copies import Copy
from anyshard._layout.integers import ceil_div

KERNEL = "batched_copy"
THREADS = 256
_TILE_UNITS = 4 * THREADS
_COPY_WORDS = 8
WIDEST = 16
# Realigning costs a few single bytes at each end of a row, which a row of this many words repays.
_WORDS_TO_REALIGN = 128
_REALIGNED, _TURNED, _TURNED_WIDE = 0, 32, 33
_SQUARE_SIDES = {1: 128, 2: 128, 4: 64, 8: 64}  # in elements, by their size
_LEAST_SIDE = 16  # A thinner plane would leave most of each square's threads idle.

_Dimension = tuple[int, int, int]  # an extent, and its strides in the source and the target
_ONE_ROW = [(1, 0, 0)]  # The kernel reads a first dimension of every copy.
Addressed = tuple[int, int, Copy]  # the addresses that its source and target count from


class CopyTable(NamedTuple):
    data: Array  # bytes
    copies: int
    tiles: int
    shared_bytes: int  # for each block


def kernel_source() -> str:
    return files("anyshard._devices.cuda").joinpath(f"{KERNEL}.cu").read_text()


def encode(copies: Iterable[Addressed]) -> CopyTable:
    """The table for copies that each move at least one byte."""
    records: list[int] = []
    dimensions: list[int] = []
    tiles = shared_bytes = 0
    for source, target, (start, to, width, shape, source_strides, target_strides) in copies:
        source, target = source + start, target + to
        dims = (
            [*zip(shape, source_strides, target_strides, strict=True)][::-1] if shape else _ONE_ROW
        )
        word = _widest_word(source, target, width, *source_strides, *target_strides)
        if shape and word == width and (turned := _as_transposed(dims, width)):
            dims, side = turned, _SQUARE_SIDES[width]
            word = _TURNED_WIDE if _has_wide_lines(source, target, width, dims) else _TURNED
            row_units = ceil_div(dims[0][0], side) * ceil_div(dims[1][0], side)
            units = own_tiles = row_units * math.prod([dim[0] for dim in dims[2:]])
            shared_bytes = max(shared_bytes, side * (side * width + max(width, 4)))
        else:
            row_units = width // word
            if word < WIDEST and row_units >= _WORDS_TO_REALIGN:
                # A row may start anywhere in its first unit.
                word, row_units = _REALIGNED, (width + 2 * (WIDEST - 1)) // WIDEST
            units = math.prod(shape) * row_units
            own_tiles = ceil_div(units, _TILE_UNITS)
        records += tiles, source, target, width, word, row_units, units, len(dimensions)
        for dim in dims:
            dimensions += dim
        tiles += own_tiles
    data = np.array(records + dimensions, np.int64).view(np.uint8)
    return CopyTable(data, len(records) // _COPY_WORDS, tiles, shared_bytes)


def _widest_word(*numbers: int) -> int:
    return math.gcd(WIDEST, *numbers)


def _as_transposed(dims: list[_Dimension], width: int) -> list[_Dimension] | None:
    """The dimensions, led by a long one that is adjacent in the source and one in the target."""
    if width not in _SQUARE_SIDES:
        return None
    long = [dim for dim in dims if dim[0] >= _LEAST_SIDE]
    across = next((dim for dim in long if dim[1] == width), None)
    down = next((dim for dim in long if dim[2] == width and dim is not across), None)
    if across is None or down is None:
        return None
    return [across, down, *(dim for dim in dims if dim is not across and dim is not down)]


def _has_wide_lines(source: int, target: int, width: int, dims: list[_Dimension]) -> bool:
    (columns, _, target_pitch), (rows, source_pitch, _), *outer = dims
    strides = [source_pitch, target_pitch, *(stride for dim in outer for stride in dim[1:])]
    return _widest_word(source, target, columns * width, rows * width, *strides) == WIDEST
