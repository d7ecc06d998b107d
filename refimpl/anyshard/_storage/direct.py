"""Read a disk past the page cache, whose filling takes more time than a fast disk does."""

from __future__ import annotations

import errno
import fcntl
import mmap
import os
import threading
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from anyshard._storage.buffers import regrouped, spread

_PAGE = 4096  # a multiple of every usual disk's block
_HUGE_PAGE = 2**21
_LEAST_BYTES = 2**20
_MOST_BYTES = 2 * _HUGE_PAGE + 4 * _PAGE  # a usual window, with its CRCs and its unaligned ends
_IS_POSSIBLE = hasattr(os, "O_DIRECT") and hasattr(os, "RWF_NOWAIT")
_own = threading.local()


def read_if_cold(descriptor: int, offset: int, buffers: Sequence[memoryview]) -> bool:
    """Whether it has filled the buffers. If not, an ordinary read does, or says what is wrong."""
    nbytes = sum(map(len, buffers))
    if not (_IS_POSSIBLE and nbytes >= _LEAST_BYTES and _is_cold(descriptor, offset)):
        return False
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        return _read_directly(descriptor, offset, buffers)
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


def _read_directly(descriptor: int, offset: int, buffers: Sequence[memoryview]) -> bool:
    """Through aligned memory, as neither a chunk's place in the file nor its target is aligned."""
    aligned = _aligned_memory()
    for run in regrouped(buffers, len(aligned) - 2 * _PAGE):
        start, skipped = offset - offset % _PAGE, offset % _PAGE
        offset += sum(map(len, run))
        pages = aligned[: offset - start + -offset % _PAGE]
        if os.preadv(descriptor, [pages], start) < offset - start:
            return False
        spread(pages[skipped:], run)
    return True


def _aligned_memory() -> memoryview:
    """This thread's, in huge pages. A disk takes a read into small ones as many small requests."""
    if not hasattr(_own, "memory"):
        mapping = mmap.mmap(-1, _HUGE_PAGE + _MOST_BYTES, mmap.MAP_PRIVATE)
        made = np.frombuffer(mapping, np.uint8)
        start = -made.ctypes.data % _HUGE_PAGE
        with suppress(OSError):  # The kernel has none.
            mapping.madvise(mmap.MADV_HUGEPAGE, start, _MOST_BYTES - _MOST_BYTES % _HUGE_PAGE)
        _own.memory = made[start:][:_MOST_BYTES].data
    memory: memoryview = _own.memory
    return memory
