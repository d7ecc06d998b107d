"""XOR bytes from the host into arrays on any device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anyshard._devices.device import CopyIn, CopyOut, Receiver
from anyshard._devices.host import ends_of
from anyshard._dtypes import Array
from anyshard._layout.copies import Copy
from anyshard._layout.integers import c_strides


def scatter_xor(receiver: Receiver, buffer: memoryview, moves: Sequence[CopyIn]) -> None:
    """As `receiver.scatter` from `buffer`. An accelerator's bytes come to the host, and go back."""
    given = np.asarray(buffer)
    if not moves or (device := moves[0].memory.device).is_host:
        for copy, memory, _ in moves:
            _xor(given, memory.span, copy)
        return
    batch = [CopyOut(memory, [_packing(copy.reversed())], copy.nbytes) for copy, memory, _ in moves]
    for buffers in device.gather([batch]):
        present, at = np.concatenate([np.asarray(each) for each in buffers]), 0
        for copy, _, _ in moves:
            _xor(present, given, _packing(copy).reversed().shifted(at, 0))
            at += copy.nbytes
    receiver.scatter(moves)


def _packing(copy: Copy) -> Copy:
    """The same bytes of its source, put end to end."""
    return copy._replace(target=0, target_strides=c_strides(copy.shape, copy.width))


def _xor(source: Array, target: Array, copy: Copy) -> None:
    taken, changed = ends_of(source, target, copy)
    changed ^= taken
