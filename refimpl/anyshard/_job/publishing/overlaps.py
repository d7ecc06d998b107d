"""Find the arrays that share memory. A patch that is applied twice undoes itself."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from anyshard._devices.device import Memory

_MOST_WORK = 10_000


def overlapping(memories: Sequence[Memory]) -> set[int]:
    """The numbers of those that may have a byte in common with another, or with themselves."""
    found = {number for number, each in enumerate(memories) if _may_repeat_a_byte(each)}
    open_: list[tuple[str, int, int]] = []
    extents = [(each.device.name, *_extent(each), number) for number, each in enumerate(memories)]
    for device, start, stop, number in sorted(extents):
        open_ = [each for each in open_ if each[0] == device and each[1] > start]
        for _, _, other in open_:
            if _share_a_byte(memories[number], memories[other]):
                found |= {number, other}
        open_.append((device, stop, number))
    return found


def _may_repeat_a_byte(memory: Memory) -> bool:
    """None is repeated if each stride passes over all that the smaller ones reach."""
    reach = memory.dtype.itemsize
    for stride, length in sorted(zip(map(abs, memory.strides), memory.shape, strict=True)):
        if length > 1 and stride < reach:
            return True
        reach += (length - 1) * stride
    return False


def _extent(memory: Memory) -> tuple[int, int]:
    reaches = [(n - 1) * stride for n, stride in zip(memory.shape, memory.strides, strict=True)]
    start = memory.device.address(memory) + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + memory.dtype.itemsize


def _share_a_byte(*pair: Memory) -> bool:
    """The halves of a fused weight may interleave. NumPy can tell from the addresses alone."""
    first, second = (
        np.asarray(
            SimpleNamespace(
                __array_interface__={
                    "version": 3,
                    "data": (each.device.address(each), True),
                    "shape": each.shape,
                    "strides": each.strides,
                    "typestr": f"|V{each.dtype.itemsize}",
                }
            )
        )
        for each in pair
    )
    try:
        return bool(np.shares_memory(first, second, max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
