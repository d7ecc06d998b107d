"""Vectored file I/O that finishes short transfers and turns an OSError into an Error."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from anyshard._errors import Code, Error

_MOST_BUFFERS = 1024  # IOV_MAX on Linux and macOS
_ABSENT = (errno.ENOENT, errno.ENOTDIR)


@contextmanager
def reporting(path: str, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if action == "read" and error.errno in _ABSENT:  # CORE-3
            raise Error(Code.MISSING_OBJECT, "the file is missing", file=path) from None
        raise Error(Code.STORAGE, f"cannot {action} it: {error.strerror}", file=path) from error


@contextmanager
def opened(path: str) -> Iterator[tuple[int, int]]:
    """The descriptor and size of a regular file. A FIFO in its place is refused, not waited for."""
    with reporting(path, "read"):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise Error(Code.MISSING_OBJECT, "it is not a regular file", file=path)
            yield descriptor, status.st_size
        finally:
            os.close(descriptor)


def read_into(path: str, offset: int, buffers: Sequence[memoryview]) -> None:
    with opened(path) as (descriptor, size):
        if not _transfer(lambda some, done: os.preadv(descriptor, some, offset + done), buffers):
            raise Error(Code.CORRUPT, f"the file is cut short, at {size:,} bytes", file=path)


def write_all(descriptor: int, buffers: Sequence[memoryview]) -> None:
    if not _transfer(lambda some, _: os.writev(descriptor, some), buffers):
        raise OSError(errno.EIO, "the write made no progress")


def sync_directory(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems.
            raise
    finally:
        os.close(descriptor)


def _transfer(call: Callable[[list[memoryview], int], int], buffers: Sequence[memoryview]) -> bool:
    """Repeat `call` until all of `buffers` has moved, or say that it stopped moving."""
    pending = [buffer for buffer in buffers if len(buffer)]
    first = done = 0
    while first < len(pending):
        moved = call(pending[first : first + _MOST_BUFFERS], done)
        if not moved:
            return False
        done += moved
        while moved and moved >= len(pending[first]):
            moved -= len(pending[first])
            first += 1
        if moved:
            pending[first] = pending[first][moved:]
    return True
