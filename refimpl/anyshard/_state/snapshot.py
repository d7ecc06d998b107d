"""Copy arrays of any device into host memory, so that the originals are free to change.

The training loop waits for this, so it does nothing else. Checks and layouts come later.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from anyshard import _limits
from anyshard._devices import intake
from anyshard._devices.accelerator import AcceleratorDevice
from anyshard._devices.device import CopyOut, Memory, copies_out_of
from anyshard._devices.host import HOST, run_copy
from anyshard._devices.pinned import PinnedSlabs
from anyshard._documents.catalog import Optimizer, ParameterGroup
from anyshard._dtypes import Array
from anyshard._errors import blame
from anyshard._options import BATCH_BYTES
from anyshard._state.resolve import as_shards, entries_of
from anyshard._state.shards import FlatShard, Shard, State
from anyshard._threads import share_out

_HOST_BATCH_BYTES = 8 * BATCH_BYTES  # Nothing is staged there, and fewer copies are quicker.
_PLAIN_DTYPES = frozenset(map(np.dtype, "?bhiqBHIQefdFD"))


class SnapshotBuffer:
    """Holds one snapshot at a time. Its pages are kept, since new ones cost more than the copy."""

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        self._bytes = np.empty(0, np.uint8)
        self._pinned: defaultdict[str, PinnedSlabs] = defaultdict(PinnedSlabs)

    def copy_state(self, state: State, threads: int) -> dict[str, Any]:
        entries = {}
        for key, value in entries_of(state):
            with blame(tensor=key):
                entries[key] = [value] if isinstance(value, FlatShard) else as_shards(value)
        arrays = [(key, shard.array) for key, shards in entries.items() for shard in shards]
        copies, copied = iter(self.copy(arrays, threads)), {}
        for key, shards in entries.items():
            own = [_with_array(shard, next(copies)) for shard in shards]
            copied[key] = own if len(own) > 1 else own[0]
        return copied

    def copy(self, arrays: Sequence[tuple[str, Any]], threads: int) -> list[Array]:
        """Copies of named arrays, valid until the next snapshot."""
        for slabs in self._pinned.values():
            slabs.clear()
        return self.add(arrays, threads)

    def add(self, arrays: Sequence[tuple[str, Any]], threads: int) -> list[Array]:
        """As `copy`, but for arrays on accelerators that join the last snapshot."""
        on_host: dict[int, Array | Memory] = {}
        elsewhere: defaultdict[AcceleratorDevice, dict[int, Memory]] = defaultdict(dict)
        with blame() as culprit:
            for number, (name, array) in enumerate(arrays):
                culprit.tensor = name
                if type(array) is np.ndarray and array.dtype in _PLAIN_DTYPES:
                    on_host[number] = array
                elif isinstance((memory := intake.readable(array)).device, AcceleratorDevice):
                    elsewhere[memory.device][number] = memory
                else:
                    on_host[number] = memory
        copies = dict(zip(on_host, self._copy_on_host([*on_host.values()], threads), strict=True))
        for device, own in elsewhere.items():
            copied = self._pinned[device.name].copy(device, [*own.values()])
            copies.update(zip(own, copied, strict=True))
        return [copies[number] for number in range(len(arrays))]

    def _copy_on_host(self, sources: list[Array | Memory], threads: int) -> list[Array]:
        sizes = [math.prod(source.shape) * source.dtype.itemsize for source in sources]
        if len(self._bytes) < sum(sizes):
            self._bytes = np.empty(0, np.uint8)
            self._bytes, _ = HOST.empty((sum(sizes),), self._bytes.dtype)
        copies: list[Array] = []
        plain: list[tuple[Array, Array]] = []
        parts: list[tuple[int, CopyOut]] = []
        at = 0
        for source, nbytes in zip(sources, sizes, strict=True):
            copies.append(np.ndarray(source.shape, source.dtype, self._bytes, at))
            if isinstance(source, Memory):
                starts = range(at, at + nbytes, _HOST_BATCH_BYTES)
                parts += zip(starts, copies_out_of(source, _HOST_BATCH_BYTES), strict=True)
            else:
                plain.append((copies[-1], source))
            at += nbytes

        def worker(taken: Iterator[tuple[int, CopyOut]]) -> None:
            for start, (memory, own, _) in taken:
                for copy in own:
                    run_copy(memory.span, self._bytes, copy.shifted(0, start))

        _copy_plain(plain, threads)
        share_out(parts, worker, threads)
        return copies


def _copy_plain(pairs: list[tuple[Array, Array]], threads: int) -> None:
    """NumPy's own arrays need no plan, which would add a tenth to the pause of a typical model."""
    # As long as the threads allow: memcpy bypasses the cache, and is faster, only on long copies.
    most = max(sum([source.nbytes for _, source in pairs]) // (4 * threads), _HOST_BATCH_BYTES)
    jobs = []
    for target, source in pairs:
        if source.nbytes <= most:
            jobs.append((target, source))
            continue
        if source.flags.c_contiguous:
            target, source = target.reshape(-1), source.reshape(-1)
        rows = max(len(source) * most // source.nbytes, 1)
        jobs += [(target[n : n + rows], source[n : n + rows]) for n in range(0, len(source), rows)]
    jobs.sort(key=lambda job: -job[0].nbytes)  # So that the threads end together.

    def worker(taken: Iterator[tuple[Array, Array]]) -> None:
        for target, source in taken:
            target[...] = source

    share_out(jobs, worker, threads)


def _with_array(shard: Shard | FlatShard, array: Array) -> Shard | FlatShard:
    if isinstance(shard, FlatShard):
        return replace(shard, array=array, overrides=copy_of(shard.overrides))
    return replace(shard, array=array, attributes=copy_of(shard.attributes))


def copy_of(value: Any, depth: int = 0) -> Any:
    """A value that later changes cannot reach. What cannot be stored is for the save to refuse."""
    if depth > 2 * _limits.VALUE_DEPTH:  # With room for the options that hold a value.
        _limits.check("the depth of a value", depth, _limits.VALUE_DEPTH)
    if isinstance(value, Mapping):
        return {key: copy_of(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        members = [copy_of(each, depth + 1) for each in value]
        return members if isinstance(value, list) else tuple(members)
    if isinstance(value, Optimizer | ParameterGroup):
        return replace(value, **copy_of(vars(value), depth))
    return deepcopy(value) if isinstance(value, np.ndarray | bytearray) else value
