"""Fill matched targets: straight from storage, or through the host where that will not do."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from anyshard._devices.device import Memory, Move
from anyshard._devices.host import HOST, memory_of
from anyshard._documents.catalog import TensorInfo
from anyshard._dtypes import Array, DType
from anyshard._engine.casting import cast_into
from anyshard._engine.fetch import Fetch
from anyshard._engine.matching import Padding, Wanted, mismatch
from anyshard._engine.options import BATCH_BYTES
from anyshard._engine.reader import SaveReader, Target
from anyshard._errors import Code, Error
from anyshard._layout.copies import packed, plan_copies
from anyshard._layout.region import Region, subrange

Staged = tuple[Wanted, Array]  # a target, and its region's elements on the host


def fill(
    reader: SaveReader, wanted: Sequence[Wanted], padding: Sequence[Padding], fetch: Fetch
) -> None:
    """Read into the targets. A failure says which of them it may have changed."""
    plan = reader.plan(each.target for each in wanted if each.is_plain_copy)
    changed: set[str] = set()
    try:
        for name, memory in all_padding(wanted, padding):
            changed.add(name)
            memory.device.clear(memory)  # READ-2
        fetch.run(plan)
        for each in wanted:
            if not each.is_plain_copy:
                elements = elements_of(reader, each.info, each.view.region, fetch, each.reduced)
                _deliver(each, elements)
    except Error as error:
        changed.update(each.name for each in wanted if each.info.name in fetch.touched)
        error.touched = tuple(sorted(changed))
        raise


def stage(reader: SaveReader, wanted: Sequence[Wanted], fetch: Fetch) -> list[Staged]:
    """Read what the targets want into new host arrays."""
    staged, targets = [], []
    for each in wanted:
        if each.reduced:
            array = elements_of(reader, each.info, each.view.region, fetch, reduced=True)
        else:
            array, target = _new_target(each.info, each.view.region)
            targets.append(target)
        staged.append((each, array))
    fetch.run(reader.plan(targets))
    return staged


def apply(staged: Sequence[Staged], padding: Sequence[Padding]) -> None:
    """Copy staged elements into their targets. Only a failing device can stop this halfway."""
    for _, memory in all_padding([wanted for wanted, _ in staged], padding):
        memory.device.clear(memory)  # READ-2
    for wanted, elements in staged:
        _deliver(wanted, elements)


def elements_of(
    reader: SaveReader, info: TensorInfo, region: Region, fetch: Fetch, reduced: bool = False
) -> Array:
    """A region's elements in order. If `reduced`, those of the sum or mean of the saved rows."""
    if not reduced:
        array, target = _new_target(info, region)
        fetch.run(reader.plan([target]))
        return array
    if info.dtype.kind == "b" or (info.dtype.kind in "iu" and info.reduction == "mean"):
        cause = f"a {info.reduction} of {info.dtype} rows is not defined"
        raise Error(Code.INVALID_ARGUMENT, cause, tensor=info.name)
    rows = (
        elements_of(
            reader, info, Region._unchecked((((n, n + 1),), *region.intervals), region.flat), fetch
        )
        for n in range(info.shape[0])
    )
    is_narrow_float = info.dtype.itemsize < 4 and info.dtype.kind not in "iu"
    total = next(rows).astype(np.float32 if is_narrow_float else info.dtype, copy=False)
    with np.errstate(all="ignore"):
        for row in rows:
            total += row.astype(total.dtype, copy=False)
        if info.reduction == "mean":
            total /= info.shape[0]
    return total  # Rounded once, to the dtype of its target.


def twin_faults(
    reader: SaveReader, twins: Iterable[tuple[Wanted, Wanted]], fetch: Fetch
) -> Iterator[Error]:
    """One array can take two saved tensors only where they are equal, as copies of a tie are."""
    for first, second in twins:
        if (first.view, first.info.dtype) != (second.view, second.info.dtype) or any(
            elements_of(reader, first.info, part, fetch, first.reduced).tobytes()
            != elements_of(reader, second.info, part, fetch, second.reduced).tobytes()
            for part in batches_of(first.view.region, first.info.dtype)
        ):
            yield not_tied(first, second)


def not_tied(first: Wanted, second: Wanted) -> Error:
    cause = f"its target is also that of {first.name!r}, but they were not saved as tied"
    return mismatch(cause + ", and they differ", second.name)


def batches_of(region: Region, dtype: DType) -> list[Region]:
    step = BATCH_BYTES // dtype.itemsize
    return [subrange(region, at, min(at + step, region.size)) for at in range(0, region.size, step)]


def _new_target(info: TensorInfo, region: Region) -> tuple[Array, Target]:
    array, memory = HOST.empty((region.size,), info.dtype)
    return array, Target(info.name, packed(region, info.dtype.itemsize), memory)


def _deliver(wanted: Wanted, elements: Array) -> None:
    memory, placement, done = wanted.memory, wanted.target.placement, 0
    itemsize = memory.dtype.itemsize
    with memory.device.receiver() as receiver:
        for part in batches_of(wanted.view.region, memory.dtype):
            data = memory_of(_cast(elements[done : done + part.size], wanted)).span
            receiver.buffer(len(data))[:] = data.data
            copies = plan_copies(packed(part, itemsize), placement, itemsize)
            receiver.scatter([Move(copy, memory, wanted.name) for copy in copies])
            done += part.size


def _cast(elements: Array, wanted: Wanted) -> Array:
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
