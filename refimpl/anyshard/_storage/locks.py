"""Locks that machines share. NFS and Lustre do so only for a regular file opened for writing."""

from __future__ import annotations

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_MOST_TRIES = 1000
_NO_LOCKS = (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)


@contextmanager
def lock_beside(path: str) -> Iterator[None]:
    folder, name = os.path.split(path)
    with locked(os.path.join(folder, f".{name}.lock")):
        yield


@contextmanager
def locked(path: str, *, wait: bool = True) -> Iterator[None]:
    """Hold the file `path`, which is there only meanwhile. A process that dies lets go.

    Without `wait`, a lock that another holds is a BlockingIOError. Where the file system has no
    locks, the block runs all the same.
    """
    tries = (_acquire(path, wait) for _ in range(_MOST_TRIES))
    if (descriptor := next((each for each in tries if each is not None), None)) is None:
        raise OSError(errno.ENOLCK, "its lock file keeps vanishing")
    try:
        yield
    finally:
        try:
            with suppress(OSError):
                os.unlink(path)
        finally:
            with suppress(OSError):  # Closing would not unlock it if the process has forked since.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _acquire(path: str, wait: bool) -> int | None:
    """None if the holder that it waited for has removed the file, so that it locks nothing."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except PermissionError:
        if not os.path.exists(path):
            raise
        descriptor = os.open(path, os.O_RDONLY)  # Another user's. One machine still shares this.
    is_held = False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        is_held = os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError as error:
        is_held = error.errno in _NO_LOCKS
        if not is_held and error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
    finally:
        if not is_held:
            os.close(descriptor)
    return descriptor if is_held else None
