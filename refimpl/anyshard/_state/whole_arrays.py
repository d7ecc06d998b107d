"""From whole arrays in memory to a rank's shards, with no checkpoint in between."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from anyshard._devices import intake
from anyshard._devices.device import Access, CopyOut, Memory
from anyshard._devices.host import HOST
from anyshard._documents.catalog import TensorInfo, as_names
from anyshard._dtypes import Array
from anyshard._errors import Code, Error, blame
from anyshard._layout.copies import packed_placement, plan_copies, view_placement
from anyshard._layout.layout import Layout, Mesh
from anyshard._layout.view import View
from anyshard._state.deliver import Staged, batches_of, deliver_staged, untied_error
from anyshard._state.matching import (
    LoadReport,
    Matching,
    require_match,
)
from anyshard._state.resolve import (
    view_of,
)
from anyshard._state.shards import Shard, State


def cut(array: Any, layout: Layout | Mesh, *, rank: int, **details: Any) -> Shard:
    """What `rank` holds of a whole array, as a Shard with a new array on the same device.

    The padding is zero. `details` are the other keyword arguments of Shard.
    """
    source = intake.for_copier(array, Access.READ)
    device = intake.copier_of(source)
    view, itemsize = view_of(source.shape, layout, None, rank), source.dtype.itemsize
    local, target = device.empty(view.shape, source.dtype)
    if view.is_padded:
        device.clear(target)
    copies = plan_copies(
        view_placement(View.whole(source.shape), source.strides, source.offset),
        view_placement(view, target.strides, target.offset),
        itemsize,
    )
    device.copy([(source, target, copy) for copy in copies])
    return Shard(local, source.shape, layout, **details)


def load_arrays(
    state: State,
    arrays: Mapping[str, Any] | Iterable[tuple[str, Any]],
    *,
    rank: int | None = None,
    strict: bool = True,
    partial: bool = False,
    cast: bool = False,
) -> LoadReport:
    """Fill a rank's shards from whole arrays that come one at a time: all of them, or none.

    This is for unsharded state from elsewhere, such as a single-process optimizer's. The rank's
    share of each array is set aside on the host, and the array is let go before the next is asked
    for. `state` changes only once the last has come and all have fitted.

    Args:
        arrays: whole arrays by the names of their targets: a dict, or a generator of pairs.
        state, rank, strict, partial, cast: as in `Checkpoint.load_into`.
    """
    matching, given = Matching(rank, cast=cast or False), dict[str, None]()
    targets: defaultdict[str, list[tuple[str, Shard, Memory]]] = defaultdict(list)
    is_matched: dict[str, bool] = {}
    for name, shard, memory in matching.targets_in(state):
        is_matched[name] = False
        with blame(tensor=name):
            for each in (name, *as_names(shard.aliases, "an alias")):
                targets[each].append((name, shard, memory))
    require_match(matching.report(()), matching.problems, strict=False, partial=True, file=None)

    staged: dict[int, Staged] = {}

    def set_aside(name: str, source: Memory) -> None:
        if name in given:
            raise Error(Code.INVALID_ARGUMENT, "it was given twice")
        given[name], info = None, TensorInfo(name, source.shape, source.dtype, None)
        for target in targets.get(name, ()):
            is_matched[target[0]] = True
            if wanted := matching.add(*target, info):
                staged[id(wanted)] = wanted, _elements_on_host(source, wanted.view)

    for name, array in arrays.items() if isinstance(arrays, Mapping) else arrays:
        with blame(tensor=name):
            set_aside(name, intake.readable(array))
        del array  # Or it would outlive the making of the next one.
    for first, second in matching.twins:
        if staged[id(first)][1].tobytes() != staged[id(second)][1].tobytes():
            matching.problems.append(untied_error(first, second))
    report = LoadReport(
        tuple(name for name, matched in is_matched.items() if matched),
        tuple(name for name, matched in is_matched.items() if not matched),
        matching.report(given).unused,
    )
    require_match(report, matching.problems, strict=strict, partial=partial, file=None)
    deliver_staged([*staged.values()], matching.padding)
    return report


def stream_to_host(memory: Memory, held: View, wanted: View) -> Iterator[Array]:
    """The elements of `wanted` out of an array that holds `held`, each valid until the next."""
    source, itemsize = view_placement(held, memory.strides, memory.offset), memory.dtype.itemsize
    batches = (
        [
            CopyOut(
                memory,
                plan_copies(source, packed_placement(part, itemsize), itemsize),
                part.size * itemsize,
            )
        ]
        for part in batches_of(wanted.region, memory.dtype)
    )
    for buffers in memory.device.gather(batches):
        data = buffers[0] if len(buffers) == 1 else b"".join(buffers)
        yield np.frombuffer(data, memory.dtype)


def _elements_on_host(source: Memory, wanted: View) -> Array:
    elements, done = HOST.empty((wanted.region.size,), source.dtype)[0], 0
    for batch in stream_to_host(source, View.whole(source.shape), wanted):
        elements[done : done + len(batch)] = batch
        done += len(batch)
    return elements
