"""Each tensor's norm, range, and counts of NaNs and infinities, read a batch at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from anyshard._devices.host import Scratch
from anyshard._dtypes import Array
from anyshard._options import BATCH_BYTES, Meter, Progress
from anyshard._sources.source import Source, in_batches, nbytes_of
from anyshard._threads import share_out

_BLOCK = 2**16  # elements, which as float64 stay in cache
_SAFE_TO_SQUARE = 2.0**-400, 2.0**400


class Statistics(NamedTuple):
    """The norm and range are of the finite elements; a complex one's range, of both its parts."""

    norm: float
    min: float | None
    max: float | None
    nans: int
    infinities: int


def measure(source: Source, threads: int, progress: Progress | None) -> dict[str, Statistics]:
    tensors = list(source.catalog.tensors.values())
    batches = in_batches(tensors, BATCH_BYTES)
    meter = Meter(progress, sum(info.nbytes for info in tensors))
    found: dict[str, dict[int, Statistics]] = {info.name: {} for info in tensors}

    def worker(numbers: Iterator[int]) -> None:
        scratch = Scratch()
        for number in numbers:
            data, at = scratch.take(nbytes_of(reads := batches[number])), 0
            source.read_regions(reads, data.data)
            for read in reads:
                elements = data[at : (at := at + nbytes_of([read]))].view(read[0].dtype)
                blocks = [elements[n : n + _BLOCK] for n in range(0, len(elements), _BLOCK)]
                found[read[0].name][number] = _combined(list(map(_of_block, blocks)))
            meter.advance(at)

    share_out(range(len(batches)), worker, threads)
    return {name: _combined([own[n] for n in sorted(own)]) for name, own in found.items()}


def _of_block(elements: Array) -> Statistics:
    nans = infinities = 0
    with np.errstate(all="ignore"):
        wide = elements.astype(np.complex128 if elements.dtype.kind == "c" else np.float64)
        if not (is_finite := np.isfinite(wide)).all():
            nans = int(np.count_nonzero(np.isnan(wide)))
            infinities = len(wide) - int(np.count_nonzero(is_finite)) - nans
            wide = wide[is_finite]
        if not len(wide := wide.view(np.float64)):
            return Statistics(0.0, None, None, nans, infinities)
        exact, kind = (elements, int) if elements.dtype.kind in "iub" else (wide, float)
        least, most = kind(exact.min()), kind(exact.max())
        scale = max(-least, most)
        if not scale or _SAFE_TO_SQUARE[0] < scale < _SAFE_TO_SQUARE[1]:
            scale = 1.0
        else:
            wide /= scale
        norm = scale * math.sqrt(np.square(wide, out=wide).sum())
    return Statistics(norm, least, most, nans, infinities)


def _combined(parts: Sequence[Statistics]) -> Statistics:
    return Statistics(
        math.hypot(*[part.norm for part in parts]),
        min((part.min for part in parts if part.min is not None), default=None),
        max((part.max for part in parts if part.max is not None), default=None),
        sum(part.nans for part in parts),
        sum(part.infinities for part in parts),
    )
