"""Read a disk past the page cache, whose filling takes more time than a fast disk does."""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Sequence

import numpy as np

_PAGE = 4096  # a multiple of every usual disk's block
_LEAST_BYTES, _MOST_BYTES = 2**20, 5 * 2**20
_IS_POSSIBLE = hasattr(os, "O_DIRECT") and hasattr(os, "RWF_NOWAIT")


def read_if_cold(descriptor: int, offset: int, buffers: Sequence[memoryview]) -> bool:
    """Whether it has filled the buffers. If not, an ordinary read does, or says what is wrong."""
    nbytes = sum(map(len, buffers))
    if not (_IS_POSSIBLE and nbytes >= _LEAST_BYTES and _is_cold(descriptor, offset)):
        return False
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        return _read_directly(descriptor, offset, buffers, nbytes)
    except OSError as error:
        if error.errno != errno.EINVAL:  # The file system has no direct reads, or none like these.
            raise
        return False
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)


def _is_cold(descriptor: int, offset: int) -> bool:
    """Asking for a page brings it in. So what is read again, as by other ranks, does get cached."""
    try:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # Only that page.
        try:
            os.preadv(descriptor, [bytearray(1)], offset + -offset % _LEAST_BYTES, os.RWF_NOWAIT)
        finally:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_NORMAL)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False


def _read_directly(
    descriptor: int, offset: int, buffers: Sequence[memoryview], nbytes: int
) -> bool:
    """Through aligned memory, as neither a chunk's place in the file nor its target is aligned."""
    start, stop = offset - offset % _PAGE, offset + nbytes
    room = min(stop - start + -stop % _PAGE, _MOST_BYTES)
    made = np.empty(room + _PAGE, np.uint8)
    aligned = made[-made.ctypes.data % _PAGE :][:room]
    ready = aligned[:0]
    for target in map(np.asarray, buffers):
        while len(target):
            if not len(ready):
                wanted = min(room, stop - start)
                if (
                    os.preadv(descriptor, [aligned[: wanted + -wanted % _PAGE].data], start)
                    < wanted
                ):
                    return False
                ready, start = aligned[max(offset - start, 0) : wanted], start + wanted
            count = min(len(target), len(ready))
            target[:count] = ready[:count]
            target, ready = target[count:], ready[count:]
    return True
