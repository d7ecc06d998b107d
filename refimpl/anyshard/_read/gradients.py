"""The global gradient norm, with each element counted once whatever its replicas."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from anyshard._devices import intake
from anyshard._dtypes import Array
from anyshard._errors import Code, Error, blame
from anyshard._layout.holders import replica_number
from anyshard._layout.integers import as_shape, integer
from anyshard._layout.layout import as_layout
from anyshard._layout.region import whole
from anyshard._read.fetch import Fetch
from anyshard._read.fill import read_elements
from anyshard._read.save_reader import SaveReader
from anyshard._state.deliver import batches_of
from anyshard._state.matching import check_tied_state
from anyshard._state.shards import (
    State,
    check_local_shape,
    entries_of,
    place_of,
    tensors_of_entry,
    view_of,
)
from anyshard._state.whole_arrays import stream_to_host


def squared_norm(state: State, *, rank: int) -> float:
    """This rank's share of the squared L2 norm of all the tensors in `state`.

    Add the shares of all ranks and take the root. Padding counts for nothing, and of the ranks
    that hold the same elements in a layout only one counts them. A Shard with a region always
    counts. The sum is taken on the host, in float64.
    """
    rank = integer(rank, "rank", code=Code.INVALID_ARGUMENT)
    shares, seen = [], set()
    for key, value in entries_of(state):
        with blame(tensor=key):
            for _, shard, memory in tensors_of_entry(key, value, rank, intake.readable):
                if shard.reduction is not None:
                    raise Error(Code.INVALID_ARGUMENT, "an unreduced gradient has no norm yet")
                is_cut = shard.region is not None or bool(getattr(shard.layout, "steps", ()))
                if is_cut and shard.shape is None:
                    raise Error(Code.INVALID_ARGUMENT, "a sharded tensor needs its logical shape")
                shape = memory.shape if shard.shape is None else as_shape(shard.shape)
                view = view_of(shape, shard.layout, shard.region, rank)
                memory = check_local_shape(memory, view, shard, rank)
                if shard.layout is not None:
                    is_ours = replica_number(as_layout(shard.layout), rank) == 0
                else:
                    is_ours = shard.region is not None or rank == 0
                if is_ours and view.region.size and place_of(memory) not in seen:
                    seen.add(place_of(memory))  # A tied gradient counts once.
                    shares.append(_sum_of_squares(stream_to_host(memory, view, view)))
    return sum(shares, 0.0)


def saved_norm(reader: SaveReader, fetch: Fetch) -> float:
    pending = [info for info in reader.catalog.tensors.values() if info.role == "gradient"]
    check_tied_state(reader.catalog, pending)
    batches = (
        read_elements(reader, info, part, fetch, reduced)
        for info in pending
        for reduced in [info.reduction is not None]
        for part in batches_of(whole(info.shape[reduced:]), info.dtype)
    )
    return math.sqrt(_sum_of_squares(batches))


def _sum_of_squares(batches: Iterable[Array]) -> float:
    total = 0.0
    for batch in batches:
        wide = batch.astype(np.complex128 if batch.dtype.kind == "c" else np.float64)
        numbers = wide.view(np.float64)
        total += float(np.einsum("i,i", numbers, numbers))
    return total
