"""Read a file by offset, even if it is gzipped."""

from __future__ import annotations

import gzip
import os
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import IO

from anyshard._documents.envelope import invalid
from anyshard._options import MIB, Meter
from anyshard._storage.files import opened, storage_errors

ReadAt = Callable[[int, int], bytes]  # from a length and an offset


class Spool:
    """One nameless file for all that is unpacked, so that not even SIGKILL leaves it behind."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    @contextmanager
    def reading(self, path: str) -> Iterator[tuple[ReadAt, str, int]]:
        """Yields a reader, and the path and offset at which the plain bytes start.

        It unpacks only as far as is read, so damage is found early.
        """

        def read(nbytes: int, offset: int) -> bytes:
            while self._file.tell() < offset + nbytes and self._unpack(source, packed):
                pass
            return os.pread(self._file.fileno(), nbytes, offset)

        with opened(path) as (descriptor, _):
            if os.pread(descriptor, 2, 0) != b"\x1f\x8b":
                yield lambda nbytes, offset: os.pread(descriptor, nbytes, offset), path, 0
                return
            with open(descriptor, "rb", closefd=False) as packed, gzip.open(packed) as source:
                yield read, f"/dev/fd/{self._file.fileno()}", self._file.tell()

    @cached_property
    def _file(self) -> IO[bytes]:
        with storage_errors(tempfile.gettempdir(), "write"):
            file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _unpack(self, source: gzip.GzipFile, packed: IO[bytes]) -> bool:
        before = packed.tell()
        try:
            data = source.read(MIB // 4)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise invalid(f"its gzip stream is damaged: {error}") from None
        self._meter.advance(packed.tell() - before)
        with storage_errors(tempfile.gettempdir(), "write"):
            self._file.write(data)
            self._file.flush()
        return bool(data)
