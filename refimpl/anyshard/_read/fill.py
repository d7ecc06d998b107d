"""Fill matched targets from a Source: directly, or through the host where that will not do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from anyshard._devices.host import HOST, memory_of
from anyshard._documents.catalog import TensorInfo
from anyshard._dtypes import Array
from anyshard._errors import Code, Error
from anyshard._layout.copies import packed_placement
from anyshard._layout.region import Region
from anyshard._read.fetch import Fetch
from anyshard._read.rereading import plan_load
from anyshard._read.save_reader import SaveReader
from anyshard._read.streaming import stream_into
from anyshard._sources.source import Read, Source, cut_into_batches, nbytes_of
from anyshard._state.deliver import (
    Staged,
    all_padding,
    batches_of,
    deliver,
    untied_error,
)
from anyshard._state.matching import Padding, Target, Wanted
from anyshard._threads import map_threads
from anyshard._transforms.expressions import Stored
from anyshard._transforms.source import TransformedSource, made_of_any
from anyshard._transforms.tracing import trace

Fill = Callable[[Source, Sequence[Wanted], Sequence[Padding], Fetch], None]  # such as `fill`


def fill(
    source: Source, wanted: Sequence[Wanted], padding: Sequence[Padding], fetch: Fetch
) -> None:
    """Read into the targets. A failure says which of them it may have changed."""
    converted = [each for each in wanted if not each.is_plain_copy]
    plain = [each for each in wanted if each.is_plain_copy] if converted else wanted
    if isinstance(source, SaveReader) and not source.has_patches:
        read: Callable[[Fetch], None] = partial(Fetch.run, plan=plan_load(source, plain))
    else:
        read = _plan_reads(source, (each.target for each in plain))
    changed: set[str] = set()
    try:
        for name, memory in all_padding(wanted, padding):
            changed.add(name)
            memory.device.clear(memory)  # READ-2
        read(fetch)
        for each in converted:
            elements = read_elements(source, each.info, each.view.region, fetch, each.reduced)
            deliver(each, elements)
    except Error as error:
        touched = fetch.touched | made_of_any(source, fetch.touched)
        changed.update(each.name for each in wanted if each.info.name in touched)
        error.touched = tuple(sorted(changed))
        raise


def read_staged(source: Source, wanted: Sequence[Wanted], fetch: Fetch) -> list[Staged]:
    """Read what the targets want into new host arrays."""
    staged, targets = [], []
    for each in wanted:
        if each.reduced:
            array = read_elements(source, each.info, each.view.region, fetch, reduced=True)
        else:
            array, target = _new_target(each.info, each.view.region)
            targets.append(target)
        staged.append((each, array))
    _plan_reads(source, targets)(fetch)
    return staged


def read_end_to_end(source: Source, reads: Sequence[Read], buffer: Array, fetch: Fetch) -> None:
    """As `Source.read_regions`, on a load's threads. Neighbours that share a chunk go together."""
    if isinstance(source, SaveReader) and not source.has_patches:
        targets, memory, at = [], memory_of(buffer), 0
        for info, region in reads:
            placement = packed_placement(region, info.dtype.itemsize, at)
            targets.append(Target(info.name, placement, memory))
            at += region.size * info.dtype.itemsize
        fetch.run(source.plan_stored(targets))
        return
    jobs, share = [], max(len(buffer) // fetch.threads, fetch.window_bytes)
    for batch in cut_into_batches(reads, share):
        nbytes = nbytes_of(parts := [(reads[number][0], part) for number, part in batch])
        jobs.append((parts, buffer[:nbytes].data))
        buffer = buffer[nbytes:]
    map_threads(lambda job: source.read_regions(*job), jobs, fetch.threads)


def read_elements(
    source: Source, info: TensorInfo, region: Region, fetch: Fetch, reduced: bool = False
) -> Array:
    """A region's elements in order. If `reduced`, those of the sum or mean of the saved rows."""
    if not reduced:
        array, target = _new_target(info, region)
        _plan_reads(source, [target])(fetch)
        return array
    if info.dtype.kind == "b" or (info.dtype.kind in "iu" and info.reduction == "mean"):
        cause = f"a {info.reduction} of {info.dtype} rows is not defined"
        raise Error(Code.INVALID_ARGUMENT, cause, tensor=info.name)
    rows = (
        read_elements(
            source, info, Region._unchecked((((n, n + 1),), *region.intervals), region.flat), fetch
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
    source: Source, twins: Iterable[tuple[Wanted, Wanted]], fetch: Fetch
) -> Iterator[Error]:
    """One array can take two saved tensors only where they are equal, as copies of a tie are."""
    for first, second in twins:
        if (first.view, first.info.dtype) != (second.view, second.info.dtype) or any(
            read_elements(source, first.info, part, fetch, first.reduced).tobytes()
            != read_elements(source, second.info, part, fetch, second.reduced).tobytes()
            for part in batches_of(first.view.region, first.info.dtype)
        ):
            yield untied_error(first, second)


def _plan_reads(source: Source, targets: Iterable[Target]) -> Callable[[Fetch], None]:
    """A checkpoint of our own goes straight from its chunks. Its documents are checked here."""
    if isinstance(source, SaveReader) and not source.has_patches:
        plan = source.plan_stored(targets)
        return lambda fetch: fetch.run(plan)
    targets = list(targets)
    if isinstance(source, TransformedSource) and (inner := stored_targets(source, targets)):
        return _plan_reads(source.inner, inner)
    # Patches are put together in a buffer: in place, two targets that are one array would cancel.
    return partial(stream_into, source, targets)


def stored_targets(source: TransformedSource, targets: Sequence[Target]) -> list[Target] | None:
    """The same places as targets for the stored tensors, which are then read in their own order."""
    found = []
    for name, wanted, memory in targets:
        if isinstance(expression := source.expressions[name], Stored):
            found.append(Target(expression.name, wanted, memory))
            continue
        for origin, _, _, placement in trace(expression, wanted, memory.dtype.itemsize):
            if origin is None or placement is None:
                return None
            found.append(Target(origin, placement, memory))
    return found


def _new_target(info: TensorInfo, region: Region) -> tuple[Array, Target]:
    array, memory = HOST.empty((region.size,), info.dtype)
    return array, Target(info.name, packed_placement(region, info.dtype.itemsize), memory)
