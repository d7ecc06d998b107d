"""Copy arrays of any device into host memory, so that the originals are free to change.

The training loop waits for this, so it does nothing else. Checks and layouts come later.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from anyshard._devices import intake
from anyshard._devices.device import Device, Extract, Memory
from anyshard._devices.host import HOST
from anyshard._documents.catalog import Optimizer, ParameterGroup
from anyshard._dtypes import Array
from anyshard._engine.options import BATCH_BYTES
from anyshard._engine.shards import FlatShard, Shard, State, as_shards, entries_of
from anyshard._errors import blame
from anyshard._layout.copies import Copy, Placement, packed, plan_copies
from anyshard._layout.integers import c_strides
from anyshard._layout.region import subrange, whole
from anyshard._threads import share_out

_HOST_BATCH_BYTES = 8 * BATCH_BYTES  # Nothing is staged there, and fewer copies are quicker.
_PLAIN_DTYPES = frozenset(map(np.dtype, "?bhiqBHIQefdFD"))


class _Batch(NamedTuple):
    start: int  # in the buffer
    extracts: list[Extract]


class SnapshotBuffer:
    """Holds one snapshot at a time. Its pages are kept, since new ones cost more than the copy."""

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        self._bytes = np.empty(0, np.uint8)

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
        plain: list[tuple[int, Array]] = []
        by_device: defaultdict[Device, list[tuple[int, Memory]]] = defaultdict(list)
        needed = 0
        for number, (name, array) in enumerate(arrays):
            if type(array) is np.ndarray and array.dtype in _PLAIN_DTYPES:
                plain.append((number, array))
                needed += array.nbytes
                continue
            with blame(tensor=name):
                memory = intake.readable(array)
            by_device[memory.device].append((number, memory))
            needed += math.prod(memory.shape) * memory.dtype.itemsize
        if len(self._bytes) < needed:
            self.release()
            self._bytes, _ = HOST.empty((needed,), self._bytes.dtype)

        copies: dict[int, Array] = {}
        at = 0
        for number, array in plain:
            copies[number] = np.ndarray(array.shape, array.dtype, self._bytes, at)
            at += array.nbytes
        _copy_plain([(copies[number], array) for number, array in plain], threads)
        for device, own in by_device.items():
            most = _HOST_BATCH_BYTES if device.is_host else BATCH_BYTES
            batches = [_Batch(at, [])]
            for number, memory in own:
                copies[number] = np.ndarray(memory.shape, memory.dtype, self._bytes, at)
                for extract in _extracts(memory, most):
                    if at + extract.nbytes > batches[-1].start + most:
                        batches.append(_Batch(at, []))
                    batches[-1].extracts.append(extract)
                    at += extract.nbytes
            self._fill(device, [batch for batch in batches if batch.extracts], threads)
        return [copies[number] for number in range(len(arrays))]

    def _fill(self, device: Device, batches: Sequence[_Batch], threads: int) -> None:
        def worker(taken: Iterator[_Batch]) -> None:
            starts = []  # A device asks for batches ahead of the one that it gives.

            def extracts() -> Iterator[list[Extract]]:
                for batch in taken:
                    starts.append(batch.start)
                    yield batch.extracts

            for number, buffers in enumerate(device.gather(extracts())):
                at = starts[number]
                for buffer in buffers:
                    self._bytes[at : at + len(buffer)] = buffer
                    at += len(buffer)

        share_out(batches, worker, threads)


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


def _extracts(memory: Memory, most_bytes: int) -> Iterator[Extract]:
    """The array's elements in C order."""
    size, itemsize = math.prod(memory.shape), memory.dtype.itemsize
    is_contiguous = memory.strides == c_strides(memory.shape, itemsize)
    for start in range(0, size, most_bytes // itemsize):
        count = min(most_bytes // itemsize, size - start)
        if is_contiguous:
            copies: Sequence[Copy] = [Copy(memory.offset + start * itemsize, 0, count * itemsize)]
        else:
            source = Placement(whole(memory.shape), memory.offset, memory.strides)
            part = subrange(source.region, start, start + count)
            copies = plan_copies(source, packed(part, itemsize), itemsize)
        yield Extract(memory, copies, count * itemsize)


def _with_array(shard: Shard | FlatShard, array: Array) -> Shard | FlatShard:
    if isinstance(shard, FlatShard):
        return replace(shard, array=array, overrides=copy_of(shard.overrides))
    return replace(shard, array=array, attributes=copy_of(shard.attributes))


def copy_of(value: Any) -> Any:
    """A value that later changes cannot reach. What cannot be stored is for the save to refuse."""
    if isinstance(value, Mapping):
        return {key: copy_of(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        members = map(copy_of, value)
        return list(members) if isinstance(value, list) else tuple(members)
    if isinstance(value, Optimizer | ParameterGroup):
        return replace(value, **copy_of(vars(value)))
    return deepcopy(value) if isinstance(value, np.ndarray | bytearray) else value
