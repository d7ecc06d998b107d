"""Put elements that are on the host into their targets, on any device and in any dtype."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from anyshard._casting import cast_into
from anyshard._devices.device import CopyIn, Memory
from anyshard._devices.host import memory_of
from anyshard._dtypes import Array, DType
from anyshard._errors import Error
from anyshard._layout.boxes import runs
from anyshard._layout.copies import packed_placement, plan_copies
from anyshard._layout.region import Region
from anyshard._options import BATCH_BYTES
from anyshard._state.matching import Padding, Wanted, mismatch

Staged = tuple[Wanted, Array]  # a target, and its region's elements on the host


def deliver_staged(staged: Sequence[Staged], padding: Sequence[Padding]) -> None:
    """Copy staged elements into their targets. Only a failing device can stop this halfway."""
    for _, memory in all_padding([wanted for wanted, _ in staged], padding):
        memory.device.clear(memory)  # READ-2
    for wanted, elements in staged:
        deliver(wanted, elements)


def untied_error(first: Wanted, second: Wanted) -> Error:
    cause = f"its target is also that of {first.name!r}, but they were not saved as tied"
    return mismatch(cause + ", and they differ", second.name)


def batches_of(region: Region, dtype: DType) -> Iterator[Region]:
    return runs(region, BATCH_BYTES // dtype.itemsize)


def deliver(wanted: Wanted, elements: Array) -> None:
    memory, placement, done = wanted.memory, wanted.target.placement, 0
    itemsize = memory.dtype.itemsize
    with memory.device.receiver() as receiver:
        for part in batches_of(wanted.view.region, memory.dtype):
            data = memory_of(in_target_dtype(elements[done : done + part.size], wanted)).span
            receiver.buffer(len(data))[:] = data.data
            copies = plan_copies(packed_placement(part, itemsize), placement, itemsize)
            receiver.scatter([CopyIn(copy, memory, wanted.name) for copy in copies])
            done += part.size


def in_target_dtype(elements: Array, wanted: Wanted) -> Array:
    if elements.dtype == wanted.memory.dtype:
        return elements
    converted = np.empty(elements.shape, wanted.memory.dtype)
    if not cast_into(converted, elements):
        cause = f"tensor {wanted.name!r} has numbers that {converted.dtype} cannot hold"
        warnings.warn(cause, stacklevel=1)
    return converted


def all_padding(wanted: Sequence[Wanted], padding: Sequence[Padding]) -> list[Padding]:
    padded = [each for each in wanted if each.view.is_padded]
    return [*padding, *((each.name, memory) for each in padded for memory in _padding(each))]


def _padding(wanted: Wanted) -> Iterator[Memory]:
    """Parts of the target that cover its padding. They are cleared before the read."""
    view, memory = wanted.view, wanted.memory
    if view.window is None:
        for dim, (real, padded) in enumerate(zip(view.region.shape, view.box, strict=True)):
            yield memory.sliced(real, padded, dim)
    elif view.box == view.region.shape:
        yield memory.sliced(view.region.size, view.shape[0])
    else:
        yield memory
