"""A Source over ruda's payloads, which a recorder may have widened from their real dtypes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anyshard._devices.host import Scratch
from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._dtypes import DType
from anyshard._engine.source import Read
from anyshard._formats.file_source import FileSource
from anyshard._formats.ruda.wire import convert
from anyshard._layout.region import Region, subrange


@dataclass(frozen=True)
class RudaSource:
    files: FileSource
    payload_dtypes: Mapping[str, DType]
    spool: object  # Decompressed files last as long as this does.

    @property
    def catalog(self) -> Catalog:
        return self.files.catalog

    def read_regions(self, reads: Sequence[Read], buffer: memoryview) -> None:
        scratch, offset = Scratch(), 0
        for info, region in reads:
            stored = self.payload_dtypes[info.name]
            target = buffer[offset : offset + region.size * info.dtype.itemsize]
            offset += len(target)
            if stored == info.dtype:
                self.files.read_regions([(info, region)], target)
                continue
            step = max(len(buffer) // stored.itemsize, 1)
            for start in range(0, region.size, step):
                part = subrange(region, start, min(start + step, region.size))
                raw = scratch.take(part.size * stored.itemsize)
                self.files.read_regions([(replace(info, dtype=stored), part)], raw.data)
                convert(raw.view(stored), np.frombuffer(target, info.dtype)[start:][: part.size])

    def explicit_pieces(self, info: TensorInfo) -> Sequence[tuple[int, Region]]:
        return self.files.explicit_pieces(info)

    def rank_values(self, rank: int) -> Mapping[str, Any]:
        return self.files.rank_values(rank)
