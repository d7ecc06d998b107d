"""A Source whose tensors are the means of several others'."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._documents.conventions import QUANTIZED
from anyshard._documents.tags import EXTRA_STATE
from anyshard._dtypes import Array, DType
from anyshard._errors import Code, Error
from anyshard._layout.region import Region
from anyshard._sources.adapted import is_float
from anyshard._sources.source import Read, Source, cut_into_batches, nbytes_of

_LEAST_BYTES, _BLOCK = 2**14, 2**14
_SHARE = 6  # A sum is up to four times as wide as a batch, and a source takes one batch more.
_MEAN, _LAST, _EQUAL = "mean", "last", "equal"


class Addend(NamedTuple):
    path: str
    source: Source
    tensors: Mapping[str, TensorInfo]  # by the names of the result


@dataclass(frozen=True)
class AveragedSource:
    """It reads one addend at a time, so their number does not add to its memory."""

    addends: Sequence[Addend]
    catalog: Catalog

    def read_regions(self, reads: Sequence[Read], buffer: memoryview) -> None:
        target, most = np.asarray(buffer), max(len(buffer) // _SHARE, _LEAST_BYTES)
        for (how, dtype), group in groupby(reads, lambda r: (_treatment(r[0]), r[0].dtype)):
            for batch in cut_into_batches(run := list(group), most):
                parts = [(run[number][0], part) for number, part in batch]
                own, target = target[: nbytes_of(parts)], target[nbytes_of(parts) :]
                if how == _MEAN:
                    self._average(parts, own, dtype)
                    continue
                _read(self.addends[-1], parts, own)
                if how == _EQUAL:
                    self._check_equal(parts, own)

    def explicit_pieces(self, info: TensorInfo) -> Sequence[tuple[int, Region]]:
        last = self.addends[-1]
        return last.source.explicit_pieces(last.tensors[info.name])

    def rank_values(self, rank: int) -> Mapping[str, Any]:
        return {}

    def _average(self, reads: Sequence[Read], target: Array, dtype: DType) -> None:
        numbers = target.view(dtype).real.dtype if dtype.kind == "c" else dtype
        elements = target.view(numbers)
        # Minus zero is what changes no sum, not even one of minus zeros.
        total: Array = np.full(
            len(elements), -0.0, np.longdouble if numbers.itemsize > 4 else float
        )
        with np.errstate(all="ignore"):
            for addend in self.addends:
                _read(addend, reads, target)
                np.add(total, elements, out=total, dtype=total.dtype)
            total /= len(self.addends)
            for block in _blocks(len(total)):
                elements[block] = _to_odd(total[block]) if numbers.itemsize < 4 else total[block]

    def _check_equal(self, reads: Sequence[Read], last: Array) -> None:
        other = np.empty_like(last)
        for addend in self.addends[:-1]:
            _read(addend, reads, other)
            at = 0
            for read in reads:
                span = slice(at, at := at + nbytes_of([read]))
                if not np.array_equal(other[span], last[span]):
                    cause = f"it differs from that in {self.addends[-1].path}, and quantized or"
                    cause += f" {read[0].dtype} weights cannot be averaged"
                    raise Error(Code.INVALID_ARGUMENT, cause, tensor=read[0].name, file=addend.path)


def is_extra_state(info: TensorInfo) -> bool:
    return EXTRA_STATE in info.name.split(".")


def _treatment(info: TensorInfo) -> str:
    """Files seldom mark quantized weights, so any float8 or packed word is taken for one."""
    if is_extra_state(info):
        return _LAST
    if QUANTIZED in info.attributes:
        return _EQUAL
    if info.dtype.kind == "c" or is_float(info.dtype):
        return _MEAN if info.dtype.itemsize > 1 else _EQUAL
    return _LAST if info.dtype.name in ("bool", "int64") or info.size == 1 else _EQUAL


def _read(addend: Addend, reads: Sequence[Read], target: Array) -> None:
    addend.source.read_regions([(addend.tensors[i.name], at) for i, at in reads], target.data)


def _blocks(size: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, size, _BLOCK))


def _to_odd(wide: Array) -> Array:
    """As float32, whose last bit is set if any was lost. Rounding that is like rounding once."""
    narrow = wide.astype(np.float32)
    is_inexact, has_grown = narrow != wide, np.abs(narrow) > np.abs(wide)
    bits = narrow.view(np.uint32)
    bits -= has_grown
    bits |= is_inexact
    return narrow
