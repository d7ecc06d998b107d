"""Notice when a file changes between two reads. Other tools' files have no digests to tell."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from anyshard._errors import Code, Error

watcher: ContextVar[FileVersions | None] = ContextVar("watcher", default=None)


class _Version(NamedTuple):
    size: int
    inode: int
    modified: int
    changed: int  # `cp -p` and rsync put the other time back

    @classmethod
    def of(cls, status: os.stat_result) -> _Version:
        return cls(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


class FileVersions:
    """Each file that this thread reads while it is `watching`, as it was when first read."""

    def __init__(self) -> None:
        self._seen: dict[str, _Version] = {}
        self.opened: set[str] = set()  # without those that a library may have read

    @property
    def paths(self) -> list[str]:
        return list(self._seen)

    @property
    def nbytes(self) -> int:
        return sum(version.size for version in self._seen.values())

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = watcher.set(self)
        try:
            yield
        except Error:  # What looks like damage may be the work of a writer.
            self.check_all()
            raise
        finally:
            watcher.reset(token)

    def note(self, path: str, status: os.stat_result) -> None:
        if not status.st_nlink and path.startswith("/dev/fd/"):  # Nameless, so it is our own.
            return
        self.opened.add(path)
        if self._seen.setdefault(path, version := _Version.of(status)) != version:
            raise _changed(path)

    def note_folder(self, folder: str) -> None:
        """For a library that opens the files itself."""
        for parent, _, names in os.walk(folder):
            for path in (os.path.join(parent, name) for name in names):
                if (version := _version_at(path)) is not None:
                    self._seen.setdefault(path, version)

    def check(self, path: str) -> None:
        """A file that was never seen must still be absent."""
        if _version_at(path) != self._seen.get(path):
            raise _changed(path)

    def check_all(self) -> None:
        for path in self.paths:
            self.check(path)


def current_versions() -> FileVersions:
    versions = watcher.get()
    assert versions is not None  # The registry opens and reads every import under one.
    return versions


def _version_at(path: str) -> _Version | None:
    try:
        return _Version.of(os.stat(path))
    except OSError:
        return None


def _changed(path: str) -> Error:
    cause = "it changed while it was being read; try again when nothing is writing to it"
    return Error(Code.CONFLICT, cause, file=path)
