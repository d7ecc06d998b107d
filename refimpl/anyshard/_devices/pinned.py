"""Copy whole arrays from an accelerator into pinned memory that is kept for the next time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from anyshard._devices.accelerator import LONG_RUN, AcceleratorDevice
from anyshard._devices.device import CopyOut, Memory, copies_out_of
from anyshard._devices.host import HOST
from anyshard._dtypes import Array
from anyshard._errors import Error
from anyshard._layout.integers import c_strides

_SLAB_BYTES = (2**20, 2**30)
_PACKED_BYTES = 4 * 2**20  # A batch that is packed takes this much memory on the device.
_DIRECT_BYTES = 32 * 2**20


class PinnedSlabs:
    """Holds copies until it is cleared.

    PyTorch rounds pinned memory up to a power of two, so one block could waste as much as it holds.
    Slabs of such sizes are filled instead, from the largest array down.
    """

    def __init__(self) -> None:
        self._slabs: list[Array] = []
        self._free: list[Array] = []  # the end of each slab

    def clear(self) -> None:
        self._free = self._slabs[:]

    def copy(self, device: AcceleratorDevice, memories: Sequence[Memory]) -> list[Array]:
        copies: dict[int, Array] = {}
        batches: list[Iterator[tuple[list[CopyOut], Array]]] = []
        sizes = [math.prod(memory.shape) * memory.dtype.itemsize for memory in memories]
        for slab, numbers in self._share_out(device, sizes):
            at = 0
            for number in numbers:
                memory = memories[number]
                copies[number] = np.ndarray(memory.shape, memory.dtype, slab, at)
                at += sizes[number]
            batches.append(_batches([memories[number] for number in numbers], slab))
        device.download(batch for own in batches for batch in own)
        return [copies[number] for number in range(len(memories))]

    def _share_out(
        self, device: AcceleratorDevice, sizes: list[int]
    ) -> list[tuple[Array, list[int]]]:
        """Stretches of the slabs, and the numbers of the arrays that go in each."""
        waiting, shares = sorted(range(len(sizes)), key=lambda number: -sizes[number]), []
        while waiting:
            largest = sizes[waiting[0]]
            found = next((n for n, free in enumerate(self._free) if len(free) >= largest), -1)
            if found < 0:
                self._slabs.append(_new_slab(device, largest, sum([sizes[n] for n in waiting])))
                self._free.append(self._slabs[-1])
            free, used, taken, left = self._free[found], 0, [], []
            for number in waiting:
                if used + sizes[number] <= len(free):
                    used += sizes[number]
                    taken.append(number)
                else:
                    left.append(number)
            shares.append((free, taken))
            self._free[found], waiting = free[used:], left
        return shares


def _new_slab(device: AcceleratorDevice, largest: int, total: int) -> Array:
    least, most = _SLAB_BYTES
    filled = min(1 << total.bit_length() >> 1, most)
    nbytes = max(1 << (largest - 1).bit_length(), filled, least)
    try:
        return device.pinned(nbytes)
    except Error:  # The system limits pinned memory. Other memory is only slower.
        slab: Array = HOST.empty((nbytes,), np.dtype(np.uint8))[0]
        return slab


def _batches(memories: list[Memory], slab: Array) -> Iterator[tuple[list[CopyOut], Array]]:
    """Long runs cross as they lie, in long batches. The others are packed, in short ones."""
    batch: list[CopyOut] = []
    start = stop = limit = 0
    for memory in memories:
        itemsize = memory.dtype.itemsize
        is_long = math.prod(memory.shape) * itemsize >= LONG_RUN
        is_run = memory.strides == c_strides(memory.shape, itemsize)
        most = _DIRECT_BYTES if is_long and is_run else _PACKED_BYTES
        for extract in copies_out_of(memory, most):
            if batch and (most != limit or stop + extract.nbytes > start + most):
                yield batch, slab[start:stop]
                batch, start = [], stop
            batch.append(extract)
            stop, limit = stop + extract.nbytes, most
    if batch:
        yield batch, slab[start:stop]
