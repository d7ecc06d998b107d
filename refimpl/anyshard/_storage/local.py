"""A Store in a folder of a POSIX file system."""

from __future__ import annotations

import errno
import fcntl
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from anyshard import _limits
from anyshard._errors import Code, Error, blame
from anyshard._storage import files
from anyshard._storage.files import storage_errors
from anyshard._storage.store import Append, StoredObject

_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
_NO_LOCKS = (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)


class LocalStore:
    lookups = 1

    def __init__(self, location: str, *, fsync: bool = True) -> None:
        self.location = location
        self._fsync = fsync
        self._unsynced_folders: set[str] = set()

    def locate(self, key: str) -> str:
        return os.path.join(self.location, key)

    def read(self, key: str, limit: int) -> bytes:
        path = self.locate(key)
        with files.opened(path) as (descriptor, size), blame(file=path):
            _limits.check("the size of the file", size, limit)
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(size)

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        files.read_into(self.locate(key), offset, buffers)

    def size(self, key: str) -> int:
        with files.opened(self.locate(key)) as (_, size):
            return size

    @contextmanager
    def write(self, key: str) -> Iterator[Append]:
        path = self.locate(key)
        with storage_errors(path, "write"), self._new_file(path) as append:
            yield append

    def create(self, key: str, data: bytes) -> bool:
        path = self.locate(key)
        with storage_errors(path, "write"):
            if os.path.lexists(path):
                self._will_sync(os.path.dirname(path))  # Its writer may not have done so yet.
                return False
            with self._staged(path, data) as staged:
                try:
                    os.link(staged, path)
                except FileExistsError:
                    return False
                except OSError as error:
                    if error.errno not in _NO_LINKS:
                        raise
                    return _rename_if(staged, path, None)
        return True

    def swap(self, key: str, expected: bytes, data: bytes) -> bool:
        path = self.locate(key)
        with storage_errors(path, "write"), self._staged(path, data) as staged:
            return _rename_if(staged, path, expected)

    def flush(self, others: Iterable[str] = ()) -> None:
        for key in others:  # A created object's content is durable before its name appears.
            self._will_sync(os.path.dirname(self.locate(key)))
        folders, self._unsynced_folders = self._unsynced_folders, set()
        for folder in sorted(folders if self._fsync else (), reverse=True):
            # A folder may have been emptied and removed, or be above the checkpoint and unreadable.
            with storage_errors(folder, "sync"), suppress(FileNotFoundError, PermissionError):
                files.sync_directory(folder)

    def children(self) -> list[str] | None:
        with storage_errors(self.location, "list"):
            try:
                return sorted(os.listdir(self.location))
            except FileNotFoundError:
                return None
            except NotADirectoryError:
                raise Error(
                    Code.NOT_A_CHECKPOINT,
                    "it is a file, and a checkpoint is a folder",
                    file=self.location,
                ) from None

    def entries(self, prefix: str) -> Iterator[StoredObject]:
        folders = [] if os.path.islink(self.locate(prefix)) else [prefix]
        if folders and os.path.isfile(self.locate(prefix)):  # A temporary file, for gc to age.
            with suppress(FileNotFoundError):
                status = os.stat(self.locate(prefix))
                yield StoredObject(prefix, status.st_size, status.st_mtime)
        while folders:
            folder = folders.pop()
            path = self.locate(folder)
            with storage_errors(path, "list"), suppress(FileNotFoundError, NotADirectoryError):
                for child in list(os.scandir(path)):
                    if child.is_dir(follow_symlinks=False):
                        folders.append(f"{folder}/{child.name}")
                        continue
                    with suppress(FileNotFoundError):
                        status = child.stat()
                        yield StoredObject(
                            f"{folder}/{child.name}", status.st_size, status.st_mtime
                        )

    def delete(self, keys: Iterable[str]) -> None:
        folders = set()
        for key in keys:
            with storage_errors(self.locate(key), "delete"), suppress(FileNotFoundError):
                os.unlink(self.locate(key))
            while key := os.path.dirname(key):
                folders.add(key)
        self._unsynced_folders.update([self.location, *map(self.locate, folders)])
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # It holds something else.
                os.rmdir(self.locate(folder))

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.location)

    @contextmanager
    def _new_file(self, path: str) -> Iterator[Append]:
        folder = os.path.dirname(path)
        self._will_sync(folder)
        descriptor = _open_new(path)
        try:
            yield partial(files.write_all, descriptor)
            if self._fsync:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)

    @contextmanager
    def _staged(self, path: str, data: bytes) -> Iterator[str]:
        folder, name = os.path.split(path)
        staged = os.path.join(folder, f".{name}.{secrets.token_hex(6)}.tmp")
        try:
            with self._new_file(staged) as append:
                append([memoryview(data)])
            yield staged
        finally:
            with suppress(OSError):
                os.unlink(staged)

    def _will_sync(self, folder: str) -> None:
        """Note each folder whose entries lead to `folder`: ours, and any about to be made."""
        while True:
            self._unsynced_folders.add(folder)
            if folder == "/" or (len(folder) < len(self.location) and os.path.isdir(folder)):
                return
            folder = os.path.dirname(folder)


def _open_new(path: str) -> int:
    def attempt() -> int:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    for _ in range(3):
        with suppress(FileNotFoundError):  # Another process cleared away the still empty folder.
            return attempt()
    return attempt()


def _rename_if(staged: str, path: str, expected: bytes | None) -> bool:
    """Compare and rename under a lock on the folder, where the file system has locks."""
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        current = None
        with suppress(FileNotFoundError), open(path, "rb") as file:
            current = file.read(len(expected or b"") + 1)
        if current != expected:
            return False
        os.replace(staged, path)
        return True
    finally:
        with suppress(OSError):  # Closing would not unlock it if the process has forked since.
            fcntl.flock(folder, fcntl.LOCK_UN)
        os.close(folder)
