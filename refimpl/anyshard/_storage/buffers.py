"""A stream of bytes that lies in many buffers: regroup it, join it, or fill it. No I/O."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

_LONG_COPY_BYTES = 2**16  # NumPy takes longer to start a copy, and lets go of the GIL.


def regrouped(buffers: Sequence[memoryview], nbytes: int) -> list[list[memoryview]]:
    """In runs of `nbytes`, without copying. The last may be shorter."""
    runs: list[list[memoryview]] = []
    room = 0  # in the last run
    for buffer in buffers:
        length = len(buffer)
        if room and length:
            runs[-1].append(buffer if length <= room else buffer[:room])
        if length > room:
            runs += [[buffer[at : at + nbytes]] for at in range(room, length, nbytes)]
        room = (room - length) % nbytes
    return runs


def joined(buffers: Sequence[memoryview], target: memoryview) -> memoryview:
    """Copy them end to end. Returns as much of `target` as they fill."""
    at = 0
    for buffer in buffers:
        _copy(buffer, target[at : (at := at + len(buffer))])
    return target[:at]


def spread(data: memoryview, buffers: Sequence[memoryview]) -> None:
    """Fill them from the start of `data`."""
    at = 0
    for buffer in buffers:
        _copy(data[at : (at := at + len(buffer))], buffer)


def _copy(source: memoryview, target: memoryview) -> None:
    if len(source) < _LONG_COPY_BYTES:
        target[:] = source
    else:
        np.asarray(target)[:] = np.asarray(source)
