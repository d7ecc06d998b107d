"""The global gradient norm, with each element counted once whatever its replicas."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from anyshard._devices import intake
from anyshard._dtypes import Array
from anyshard._errors import Code, Error, blame
from anyshard._layout.holders import replica_number
from anyshard._layout.integers import integer
from anyshard._layout.layout import as_layout
from anyshard._layout.region import whole
from anyshard._read.fetch import Fetch
from anyshard._read.fill import read_elements
from anyshard._sources.source import Source
from anyshard._state.deliver import batches_of
from anyshard._state.names import check_tied_state
from anyshard._state.resolve import (
    place_of,
    resolve_state,
)
from anyshard._state.shards import State
from anyshard._state.whole_arrays import stream_to_host


def squared_norm(state: State, *, rank: int) -> float:
    """This rank's share of the squared L2 norm of all the tensors in `state`.

    Add the shares of all ranks and take the root. Padding counts for nothing, and of the ranks
    that hold the same elements in a layout only one counts them. A Shard with a region always
    counts. The sum is taken on the host, in float64.
    """
    rank = integer(rank, "rank", code=Code.INVALID_ARGUMENT)
    shares, seen = [], set()
    for name, shard, _, view, memory in resolve_state(state, rank, intake.readable):
        with blame(tensor=name):
            if shard.reduction is not None:
                raise Error(Code.INVALID_ARGUMENT, "an unreduced gradient has no norm yet")
            if shard.layout is not None:
                is_ours = replica_number(as_layout(shard.layout), rank) == 0
            else:
                is_ours = shard.region is not None or rank == 0
            if is_ours and view.region.size and place_of(memory) not in seen:
                seen.add(place_of(memory))  # A tied gradient counts once.
                shares.append(_sum_of_squares(stream_to_host(memory, view, view)))
    return sum(shares, 0.0)


def saved_norm(source: Source, fetch: Fetch) -> float:
    pending = [info for info in source.catalog.tensors.values() if info.role == "gradient"]
    check_tied_state(source.catalog, pending)
    batches = (
        read_elements(source, info, part, fetch, reduced)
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
