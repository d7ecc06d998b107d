"""A Source whose tensors are another's, under other names or in other dtypes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from anyshard._casting import cast_into
from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._dtypes import Array, DType
from anyshard._layout.region import Region
from anyshard._sources.problems import report
from anyshard._sources.source import Read, Source, cut_into_batches, nbytes_of

_LEAST_BYTES = 2**16


def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


def report_overflow(tensor: str, dtype: DType) -> None:
    report(f"tensor {tensor!r} has numbers that are too large for {dtype}")


@dataclass(frozen=True)
class AdaptedSource:
    """`origins` has, for each tensor of `catalog`, the tensor of `inner` that it is read from."""

    inner: Source
    catalog: Catalog
    origins: Mapping[str, TensorInfo]
    _overflowed: set[str] = field(default_factory=set, init=False, repr=False)

    def read_regions(self, reads: Sequence[Read], buffer: memoryview) -> None:
        for is_cast, group in groupby(reads, self._is_cast):
            run = list(group)
            share, buffer = buffer[: nbytes_of(run)], buffer[nbytes_of(run) :]
            if is_cast:
                self._read_cast(run, share)
            else:
                self.inner.read_regions([(self.origins[i.name], at) for i, at in run], share)

    def explicit_pieces(self, info: TensorInfo) -> Sequence[tuple[int, Region]]:
        return self.inner.explicit_pieces(self.origins[info.name])

    def rank_values(self, rank: int) -> Mapping[str, Any]:
        return self.inner.rank_values(rank)

    def _is_cast(self, read: Read) -> bool:
        return self.origins[read[0].name].dtype != read[0].dtype

    def _read_cast(self, reads: Sequence[Read], buffer: memoryview) -> None:
        scratch = np.empty(max(len(buffer) // 2, _LEAST_BYTES), np.uint8)
        wanted = [(self.origins[info.name], region) for info, region in reads]
        for batch in cut_into_batches(wanted, len(scratch)):
            saved = scratch[: nbytes_of(inner := [(wanted[n][0], part) for n, part in batch])]
            self.inner.read_regions(inner, saved.data)
            for number, part in batch:
                info, dtype = reads[number][0], wanted[number][0].dtype
                own, saved = (
                    saved[: part.size * dtype.itemsize],
                    saved[part.size * dtype.itemsize :],
                )
                self._cast(info, own.view(dtype), np.frombuffer(buffer, info.dtype, part.size))
                buffer = buffer[part.size * info.dtype.itemsize :]

    def _cast(self, info: TensorInfo, saved: Array, target: Array) -> None:
        if not cast_into(target, saved) and info.name not in self._overflowed:
            self._overflowed.add(info.name)
            report_overflow(info.name, target.dtype)
