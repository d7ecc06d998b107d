"""A checkpoint as a Source whose regions are put together on a GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anyshard._devices import intake
from anyshard._devices.cuda.gpu import Gpu
from anyshard._devices.device import CopyOut
from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._layout.copies import Copy, packed_placement
from anyshard._layout.region import Region
from anyshard._options import WriteSettings, within_budget
from anyshard._read.save_reader import SaveReader
from anyshard._sources.source import Read, Source
from anyshard._state.matching import Target


def on_device(
    reader: SaveReader, name: str, settings: WriteSettings, max_memory: int | str
) -> Source:
    """`reader`, working on the device `name` and holding at most `max_memory` there."""
    device = intake.device_named(name)
    if not isinstance(device, Gpu) or reader.has_patches:  # The host does the XOR.
        return reader
    _, batch_bytes = within_budget(max_memory, settings.threads, settings.chunk_bytes)
    return _DeviceSource(reader, device, batch_bytes)


class _DeviceSource:
    """A thread holds one batch on the device, and half a batch in each of two staging buffers."""

    def __init__(self, reader: SaveReader, gpu: Gpu, batch_bytes: int) -> None:
        self._reader = reader
        self._batch_bytes = batch_bytes
        self._step = batch_bytes // 2
        self._device = Gpu(gpu.cuda, staging_bytes=self._step)

    @property
    def catalog(self) -> Catalog:
        return self._reader.catalog

    def read_regions(self, reads: Sequence[Read], buffer: memoryview) -> None:
        # Always one size, so that CuPy's pool has the same block to give each time.
        size = max(len(buffer), self._batch_bytes)
        _, memory = self._device.empty((size,), np.dtype(np.uint8))
        targets, offset = [], 0
        for info, region in reads:
            targets.append(
                Target(info.name, packed_placement(region, info.dtype.itemsize, offset), memory)
            )
            offset += region.size * info.dtype.itemsize
        self._reader.fetch_stored(self._step, targets)

        parts = [Copy(at, 0, min(self._step, offset - at)) for at in range(0, offset, self._step)]
        done = 0
        for buffers in self._device.gather([CopyOut(memory, [part], part.width)] for part in parts):
            for data in buffers:
                np.asarray(buffer)[done : done + len(data)] = data
                done += len(data)

    def explicit_pieces(self, info: TensorInfo) -> Sequence[tuple[int, Region]]:
        return self._reader.explicit_pieces(info)

    def rank_values(self, rank: int) -> Mapping[str, Any]:
        return self._reader.rank_values(rank)
