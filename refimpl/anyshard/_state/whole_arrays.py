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
    Padding,
    Wanted,
    dtype_faults,
    flat_padding,
    require_match,
    view_in,
)
from anyshard._state.shards import (
    Shard,
    State,
    check_local_shape,
    entries_of,
    place_of,
    tensors_of_entry,
    view_of,
)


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
    staging = _Staging(state, rank, cast)
    for name, array in arrays.items() if isinstance(arrays, Mapping) else arrays:
        with blame(tensor=name):
            staging.add(name, intake.readable(array))
        del array  # Or it would outlive the making of the next one.
    report = staging.report()
    require_match(report, staging.problems, strict=strict, partial=partial, file=None)
    deliver_staged(staging.staged, staging.padding)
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


class _Staging:
    def __init__(self, state: State, rank: int | None, cast: bool) -> None:
        self.staged: list[Staged] = []
        self.padding: list[Padding] = []
        self.problems: list[Error] = []
        self._rank, self._cast = rank, cast
        self._targets: defaultdict[str, list[tuple[str, Shard, Memory]]] = defaultdict(list)
        self._matched: dict[str, bool] = {}  # by the name of each target
        self._given: dict[str, None] = {}
        self._places: dict[object, Staged] = {}
        for key, value in entries_of(state):
            with blame(tensor=key):
                for name, shard, memory in tensors_of_entry(key, value, rank, intake.writable):
                    self._matched[name] = False
                    for each in (name, *as_names(shard.aliases, "an alias")):
                        self._targets[each].append((name, shard, memory))
                self.padding += flat_padding(key, value, rank, intake.writable)

    def add(self, name: str, source: Memory) -> None:
        if name in self._given:
            raise Error(Code.INVALID_ARGUMENT, "it was given twice")
        self._given[name] = None
        info = TensorInfo(name, source.shape, source.dtype, None)
        for target, shard, memory in self._targets.get(name, ()):
            self._matched[target] = True
            self.problems += dtype_faults(target, info, memory, self._cast)
            try:
                with blame(tensor=target):
                    view = view_in(source.shape, shard, self._rank)
                    wanted = Wanted(
                        target, info, view, check_local_shape(memory, view, shard, self._rank)
                    )
            except Error as error:
                if error.code != Code.MISMATCH:
                    raise
                self.problems.append(error)
            else:
                self._set_aside(wanted, source)

    def report(self) -> LoadReport:
        return LoadReport(
            tuple(name for name, matched in self._matched.items() if matched),
            tuple(name for name, matched in self._matched.items() if not matched),
            tuple(name for name in self._given if name not in self._targets),
        )

    def _set_aside(self, wanted: Wanted, source: Memory) -> None:
        elements, done = HOST.empty((wanted.view.region.size,), source.dtype)[0], 0
        for batch in stream_to_host(source, View.whole(source.shape), wanted.view):
            elements[done : done + len(batch)] = batch
            done += len(batch)
        self.staged.append((wanted, elements))
        if done:
            first, earlier = self._places.setdefault(place_of(wanted.memory), self.staged[-1])
            if first is not wanted and earlier.tobytes() != elements.tobytes():
                self.problems.append(untied_error(first, wanted))
