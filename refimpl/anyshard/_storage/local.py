"""A Store in a folder of a POSIX file system."""

from __future__ import annotations

import errno
import os
import secrets
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby

from anyshard._errors import Code, Error
from anyshard._storage import files
from anyshard._storage.files import storage_errors
from anyshard._storage.locks import lock_beside
from anyshard._storage.mounts import NETWORK_LOOKUPS, is_on_network, look_up
from anyshard._storage.store import Append, StoredObject
from anyshard._threads import map_threads

_SYNC_BYTES = 2**25  # The disk writes so much while the next is encoded, and not all at the end.
_UNSUPPORTED = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
_CANNOT_COMMIT = (
    "this file system cannot rename a file, which a commit needs; if it is a mounted bucket, give"
    " the bucket's URL instead"
)


class LocalStore:
    server = ""
    upload_bytes = 0

    def __init__(self, location: str, *, fsync: bool = True) -> None:
        self.location = location
        self._fsync = fsync
        self._unsynced_folders: set[str] = set()
        self.lookups = NETWORK_LOOKUPS if is_on_network(location) else 1

    def locate(self, key: str) -> str:
        return os.path.join(self.location, key)

    def read(self, key: str, limit: int) -> bytes:
        return files.read_small(self.locate(key), limit)

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        files.read_into(self.locate(key), offset, buffers, may_bypass_cache=self.lookups == 1)

    def read_end(self, key: str, offset: int, size: int) -> memoryview | None:
        if self.size(key) != size:
            return None
        self.read_into(key, offset, [end := memoryview(bytearray(size - offset))])
        return end

    def size(self, key: str) -> int:
        with files.opened(self.locate(key)) as (_, size):
            return size

    @contextmanager
    def write(self, key: str) -> Iterator[Append]:
        path = self.locate(key)

        def append(buffers: Sequence[memoryview]) -> None:
            with storage_errors(path, "write"):  # Or another file that is open would be blamed.
                write(buffers)

        with storage_errors(path, "write"), self._new_file(path) as write:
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
                    if error.errno not in _UNSUPPORTED:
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
        if self._fsync:
            map_threads(_sync_folder, sorted(folders, reverse=True), self.lookups)

    def adopt(self, key: str) -> None:
        self._will_sync(os.path.dirname(path := self.locate(key)))
        if self._fsync:
            with files.opened(path) as (descriptor, _):
                files.sync(descriptor)

    def names(self) -> list[str]:
        return self.children() or []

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
        """A level of folders at a time, so that calls to a server can overlap."""
        level = [] if os.path.islink(self.locate(prefix)) else [(prefix, 0.0)]
        while level:
            statuses = look_up(self._status, [key for key, _ in level], self.lookups)
            folders = []
            for (key, around), status in zip(level, statuses, strict=True):
                if status is not None and stat.S_ISDIR(status.st_mode):
                    folders.append((key, max(around, status.st_mtime)))
                elif status is not None:
                    yield StoredObject(key, status.st_size, max(around, status.st_mtime))
            listings = look_up(self._listing, [key for key, _ in folders], self.lookups)
            level = [
                (f"{key}/{name}", modified)
                for (key, modified), names in zip(folders, listings, strict=True)
                for name in names
            ]

    def delete(self, keys: Iterable[str]) -> None:
        def unlink(key: str) -> None:
            with storage_errors(self.locate(key), "delete"), suppress(FileNotFoundError):
                os.unlink(self.locate(key))

        def remove_folder(key: str) -> None:
            with suppress(OSError):  # It holds something else.
                os.rmdir(self.locate(key))

        folders = set()
        for _, alike in groupby(keys, _depth):  # A caller orders its keys by depth (GC-2).
            map_threads(unlink, some := list(alike), self.lookups)
            for key in some:
                while key := os.path.dirname(key):
                    folders.add(key)
        self._unsynced_folders.update([self.location, *map(self.locate, folders)])
        for _, alike in groupby(sorted(folders, key=_depth, reverse=True), _depth):
            map_threads(remove_folder, sorted(alike), self.lookups)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.location)

    def _status(self, key: str) -> os.stat_result | None:
        """A link stands for the file that it leads to, but never for a folder."""
        path = self.locate(key)
        with storage_errors(path, "list"), suppress(FileNotFoundError, NotADirectoryError):
            status = os.lstat(path)
            return (
                os.stat(path)
                if stat.S_ISLNK(status.st_mode) and not os.path.isdir(path)
                else status
            )
        return None

    def _listing(self, key: str) -> list[str]:
        path = self.locate(key)
        with storage_errors(path, "list"), suppress(FileNotFoundError, NotADirectoryError):
            return os.listdir(path)
        return []

    @contextmanager
    def _new_file(self, path: str) -> Iterator[Append]:
        folder = os.path.dirname(path)
        self._will_sync(folder)
        descriptor, size = _open_new(path), 0

        def append(buffers: Sequence[memoryview]) -> None:
            nonlocal size
            files.write_all(descriptor, buffers)
            start = size - size % _SYNC_BYTES
            size += sum(map(len, buffers))
            if self._fsync and (stop := size - size % _SYNC_BYTES) > start:
                files.start_sync(descriptor, start, stop)

        try:
            yield append
            if self._fsync:
                files.sync(descriptor)
        finally:
            os.close(descriptor)

    @contextmanager
    def _staged(self, path: str, data: bytes) -> Iterator[str]:  # WRI-8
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


def _rename_if(staged: str, path: str, expected: bytes | None) -> bool:  # WRI-8
    """Compare and rename under a lock, where the file system has locks."""
    with lock_beside(path):
        current = None
        with suppress(FileNotFoundError), open(path, "rb") as file:
            current = file.read(len(expected or b"") + 1)
        if current != expected:
            return False
        try:
            os.replace(staged, path)
        except OSError as error:
            if error.errno in _UNSUPPORTED and expected is None:
                raise Error(Code.STORAGE, _CANNOT_COMMIT, file=path) from error
            raise
        return True


def _sync_folder(folder: str) -> None:
    # It may have been emptied and removed, or be above the checkpoint and unreadable.
    with storage_errors(folder, "sync"), suppress(FileNotFoundError, PermissionError):
        files.sync_directory(folder)


def _depth(key: str) -> int:
    return key.count("/")
