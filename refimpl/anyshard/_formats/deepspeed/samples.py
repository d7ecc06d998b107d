"""Look at a few elements of tensors, to tell which are copies of one another."""

from __future__ import annotations

import math
import os

import numpy as np

from anyshard._dtypes import Array
from anyshard._formats.importing.file_source import StoredTensor
from anyshard._layout.region import Region, subrange, whole
from anyshard._sources.adapted import is_float
from anyshard._sources.problems import mixed

SAMPLE_ELEMENTS = 64
_ROUNDING = 2**-7  # of bfloat16


def sample(stored: StoredTensor) -> Array:
    """Its first, middle and last elements."""
    size = math.prod(stored.shape)
    count = min(size, SAMPLE_ELEMENTS)
    starts = dict.fromkeys([0, (size - count) // 2, size - count])
    regions = [subrange(whole(stored.shape), start, start + count) for start in starts]
    return np.concatenate([stored.peek(region) for region in regions])


def checksum(stored: StoredTensor) -> tuple[object, ...]:
    """Equal for two copies, if each has a storage of its own and the file has CRCs."""
    crcs = [piece.extent and piece.extent.crc for piece in stored.pieces]
    return stored.shape, stored.dtype, *crcs, sample(stored).tobytes()


def is_rounded(master: StoredTensor, weight: StoredTensor, region: Region | None = None) -> bool:
    """Whether, at the start of `region`, the weight is its master rounded."""
    if not (is_float(master.dtype) and is_float(weight.dtype)) or weight.dtype.itemsize == 1:
        return True  # For float8, the check that every importer gets must do.
    region = region or whole(weight.shape)
    start = subrange(region, 0, min(region.size, SAMPLE_ELEMENTS))
    with np.errstate(all="ignore"):
        exact, rounded = (stored.peek(start).astype(np.float32) for stored in (master, weight))
        return bool(np.allclose(exact, rounded, rtol=_ROUNDING, atol=2**-23, equal_nan=True))


def are_replicas(first: StoredTensor, second: StoredTensor) -> bool:
    """Ranks that each compute their own copy may differ in the last bits, and no further."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if not (first.pieces and second.pieces):
        return True
    ours, theirs = sample(first), sample(second)
    if ours.tobytes() == theirs.tobytes():
        return True
    if not is_float(first.dtype):
        return False
    with np.errstate(all="ignore"):
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        return bool(np.abs(ours - theirs).max() <= _ROUNDING * np.abs(ours).max())


def check_replicas(name: str, first: StoredTensor, second: StoredTensor) -> None:
    if not are_replicas(first, second):
        ours, theirs = (each.pieces[0].path if each.pieces else "" for each in (first, second))
        error = mixed(f"its copy is not the one in {os.path.basename(ours)}", file=theirs or None)
        error.tensor = name
        raise error
