"""Check another tool's bytes against their replica, or the CRC-32 that it stored for them."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fastcrc import crc32

from anyshard._errors import Code, Error
from anyshard._storage import files

_WINDOW_BYTES = 2**18  # stays in cache between the read and the CRC

_is_sampling = ContextVar("is_sampling", default=False)


@contextmanager
def without_crcs() -> Iterator[None]:
    """For samples that are only looked at: a CRC would take a read of all their neighbours."""
    token = _is_sampling.set(True)
    try:
        yield
    finally:
        _is_sampling.reset(token)


def zip_crc(data: bytes | memoryview, crc: int = 0) -> int:
    return crc32.iso_hdlc(data, crc)


def same_bytes(first: tuple[str, int], second: tuple[str, int], nbytes: int) -> bool:
    """Whether `nbytes` from two (path, offset) places are equal."""
    for done in range(0, nbytes, _WINDOW_BYTES):
        ours, theirs = (bytearray(min(_WINDOW_BYTES, nbytes - done)) for _ in range(2))
        files.read_into(first[0], first[1] + done, [memoryview(ours)])
        files.read_into(second[0], second[1] + done, [memoryview(theirs)])
        if ours != theirs:
            return False
    return True


class FileRun:
    """A run of bytes in a file, with the CRC of the whole run if there is one."""

    __slots__ = ("_checked", "_lock", "crc", "path", "size", "start")

    def __init__(self, path: str, start: int, size: int, crc: int | None) -> None:
        self.path, self.start, self.size, self.crc = path, start, size, crc
        self._checked = crc is None
        self._lock = threading.Lock()

    def check(self) -> None:
        """Read the run through, unless that has been done."""
        with self._lock:
            if self._checked or _is_sampling.get():
                return
            window, crc = memoryview(bytearray(min(self.size, _WINDOW_BYTES))), 0
            for at in range(0, self.size, _WINDOW_BYTES):
                files.read_into(self.path, self.start + at, [window[: self.size - at]])
                crc = zip_crc(window[: self.size - at], crc)
            self._compare(crc)

    def check_against(self, data: bytes | memoryview) -> None:
        """The same, for a caller that has just read all of the run."""
        if self.crc is not None:
            self._compare(zip_crc(data))

    def _compare(self, crc: int) -> None:
        if crc != self.crc:
            cause = f"bytes {self.start:,} to {self.start + self.size:,} do not match their CRC"
            raise Error(Code.CORRUPT, cause, file=self.path)
        self._checked = True
