"""Vectored file I/O that finishes short transfers and turns an OSError into an Error."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from operator import itemgetter
from typing import Any

from anyshard import _limits
from anyshard._errors import Code, Error, blame
from anyshard._storage.direct import read_if_cold
from anyshard._storage.versions import watcher

_MOST_BUFFERS = 1024  # IOV_MAX on Linux and macOS
_MOST_SKIPPED = 2**15  # It takes as long to copy as another call would take.
_WITHOUT_WAITING = 2  # SYNC_FILE_RANGE_WRITE
_ABSENT = (errno.ENOENT, errno.ENOTDIR)
_READING = os.O_RDONLY | os.O_NONBLOCK  # A FIFO in a file's place is refused, not waited for.


class storage_errors:  # noqa: N801  (reads as a statement, as `blame` does)
    """Turn an OSError from the block into an Error.

    A generator would tie each error to its own traceback, and that cycle would keep the callers'
    arrays alive until the next collection.
    """

    def __init__(self, path: str, action: str) -> None:
        self._path = path
        self._action = action

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if not isinstance(error, OSError):
            return
        if self._action == "read" and error.errno in _ABSENT:  # CORE-3
            raise Error(Code.MISSING_OBJECT, "the file is missing", file=self._path) from None
        cause = f"cannot {self._action} it: {error.strerror}"
        raise Error(Code.STORAGE, cause, file=self._path) from error


@contextmanager
def opened(path: str) -> Iterator[tuple[int, int]]:
    """The descriptor and size of a regular file."""
    with storage_errors(path, "read"):
        descriptor = os.open(path, _READING)
        try:
            yield descriptor, _regular_size(descriptor, path)
        finally:
            os.close(descriptor)


def read_into(
    path: str, offset: int, buffers: Sequence[memoryview], *, may_bypass_cache: bool = False
) -> None:
    with storage_errors(path, "read"):  # Not `opened`: a load would pay for a generator per window.
        descriptor = os.open(path, _READING)
        try:
            size = _regular_size(descriptor, path)
            is_read = may_bypass_cache and read_if_cold(descriptor, offset, buffers)
            if not is_read and not _transfer(
                lambda some, at: os.preadv(descriptor, some, offset + at), buffers
            ):
                raise Error(Code.CORRUPT, f"the file is cut short, at {size:,} bytes", file=path)
            if versions := watcher.get():  # Again, since a write in place may have begun meanwhile.
                versions.note(path, os.fstat(descriptor))
        finally:
            os.close(descriptor)


def read_scattered(path: str, wanted: list[tuple[int, memoryview]]) -> None:
    """Fill each buffer from its offset. Those with little between them take one call."""
    wanted.sort(key=itemgetter(0))
    skipped, buffers = memoryview(bytearray(_MOST_SKIPPED)), list[memoryview]()
    start = end = 0
    for offset, buffer in wanted:
        if buffers and 0 <= offset - end <= _MOST_SKIPPED:
            buffers += (skipped[: offset - end], buffer)
        else:
            if buffers:
                read_into(path, start, buffers)
            start, buffers = offset, [buffer]
        end = offset + len(buffer)
    read_into(path, start, buffers)


def read_small(path: str, limit: int) -> bytes:
    with opened(path) as (descriptor, size), blame(file=path):
        _limits.check("the size of the file", size, limit)
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(size)


def write_all(descriptor: int, buffers: Sequence[memoryview | bytes]) -> None:
    if not _transfer(lambda some, _: os.writev(descriptor, some), buffers):
        raise OSError(errno.EIO, "the write made no progress")


def start_sync(descriptor: int, start: int, stop: int) -> None:
    """Have the disk begin on these bytes, where Linux can. Any failure comes with `sync`."""
    if begin := _sync_file_range():
        begin(descriptor, start, stop - start, _WITHOUT_WAITING)


def sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # Its fsync leaves the data in the drive's cache.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_directory(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems.
            raise
    finally:
        os.close(descriptor)


@cache
def _sync_file_range() -> Callable[[int, int, int, int], int] | None:
    if found := getattr(ctypes.CDLL(None), "sync_file_range", None):
        found.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
    return found


def _regular_size(descriptor: int, path: str) -> int:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise Error(Code.MISSING_OBJECT, "it is not a regular file", file=path)
    if versions := watcher.get():
        versions.note(path, status)
    return status.st_size


def _transfer(call: Callable[[list[Any], int], int], buffers: Sequence[memoryview | bytes]) -> bool:
    """Repeat `call` until all of `buffers` has moved, or say that it stopped moving."""
    pending, total = list(filter(len, buffers)), sum(map(len, buffers))
    first = done = 0
    while done < total:
        moved = call(pending[first : first + _MOST_BUFFERS], done)
        if not moved:
            return False
        done += moved
        if done == total:
            break
        while moved >= len(pending[first]):
            moved -= len(pending[first])
            first += 1
        if moved:
            pending[first] = pending[first][moved:]
    return True
