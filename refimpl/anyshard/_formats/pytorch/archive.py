"""The zip files of torch.save: uncompressed records, whose bytes are read where they lie.

DCP has one zip for each chunk of each tensor, so opening one must cost little, and a record's
place in the file is what is wanted. `zipfile` gives neither.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable
from typing import NamedTuple

from anyshard._errors import Code, Error
from anyshard._formats.importing.checksums import FileRun, zip_crc
from anyshard._sources.problems import malformed, unsupported

MAGIC = b"PK\x03\x04"

_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_END = struct.Struct("<4s4H2IH")
_END64 = struct.Struct("<4sQ2H2I4Q")
_LOCATOR_BYTES = 20
_CENTRAL_MAGIC, _END_MAGIC, _END64_MAGIC = b"PK\x01\x02", b"PK\x05\x06", b"PK\x06\x06"
_IN_EXTRA = 0xFFFFFFFF
_VERSION, _FIRST_DATE = 20, 33


class _ZipEntry(NamedTuple):
    header: int
    size: int
    crc: int
    method: int


class Archive:
    """The zip in bytes `start` to `start + length` of an open file.

    Attributes:
        name: the folder that its records are in. torch.save takes it from the file's name.
    """

    def __init__(self, path: str, descriptor: int, start: int, length: int) -> None:
        self._path, self._descriptor, self._start, self._length = path, descriptor, start, length
        self.name = ""
        self._entries: dict[bytes, _ZipEntry] = {}
        try:
            self._read_directory()
        except struct.error:
            raise malformed("its zip directory is damaged") from None

    def __contains__(self, record: str) -> bool:
        return record.encode(errors="replace") in self._entries

    def extent(self, record: str) -> FileRun:
        key = record.encode(errors="replace")
        if key not in self._entries:
            raise malformed(f"its zip has no record {record!r:.80}")
        header, size, crc, method = self._entries[key]
        if method:
            raise unsupported("its zip is compressed, which torch.save never does")
        magic, *_, name_bytes, extra_bytes = _LOCAL.unpack(self._bytes(header, _LOCAL.size))
        start = header + _LOCAL.size + name_bytes + extra_bytes
        if magic != MAGIC or start + size > self._length:
            raise malformed(f"the zip header of record {record!r:.80} is damaged")
        # torch.serialization.set_crc32_options(False) leaves zeros.
        return FileRun(self._path, self._start + start, size, crc or None)

    def read(self, record: str) -> bytes:
        extent = self.extent(record)
        data = self._bytes(extent.start - self._start, extent.size)
        extent.check_against(data)
        return data

    def _bytes(self, offset: int, count: int) -> bytes:
        data = b""
        if 0 <= offset <= self._length - count:
            data = os.pread(self._descriptor, count, self._start + offset)
        if len(data) != count:
            raise malformed("it is cut short, or its zip directory is damaged")
        return data

    def _read_directory(self) -> None:
        end = self._length - _END.size
        magic, *_, size, offset, _ = _END.unpack(self._bytes(end, _END.size))
        if magic != _END_MAGIC:
            raise malformed("it is cut short, or was not written by torch.save")
        if _IN_EXTRA in (size, offset):
            end -= _LOCATOR_BYTES + _END64.size
            magic, *_, size, offset = _END64.unpack(self._bytes(end, _END64.size))
            if magic != _END64_MAGIC:
                raise struct.error
        directory, at = self._bytes(offset, size), 0
        while at < size:
            fields = _CENTRAL.unpack_from(directory, at)
            if fields[0] != _CENTRAL_MAGIC:
                raise struct.error
            name_at, extra_at = at + _CENTRAL.size, at + _CENTRAL.size + fields[10]
            at = extra_at + fields[11] + fields[12]
            numbers = [fields[9], fields[8], fields[16]]  # size, compressed size, header
            if _IN_EXTRA in numbers:
                numbers = _widened(numbers, directory[extra_at : extra_at + fields[11]])
            folder, _, record = directory[name_at:extra_at].partition(b"/")
            if record in self._entries:
                raise malformed(f"its zip has the record {record!r:.80} twice")
            self._entries[record] = _ZipEntry(numbers[2], numbers[0], fields[7], fields[4])
            self.name = self.name or folder.decode(errors="replace")


def _widened(numbers: list[int], extra: bytes) -> list[int]:
    """Those of an entry's numbers that need 64 bits are in its extra field number 1."""
    at = 0
    while (field := struct.unpack_from("<2H", extra, at))[0] != 1:
        at += 4 + field[1]
    wide = iter(struct.unpack_from(f"<{numbers.count(_IN_EXTRA)}Q", extra, at + 4))
    return [next(wide) if number == _IN_EXTRA else number for number in numbers]


class ArchiveWriter:
    """Writes one zip of under 4 GiB into an open file, from byte `start`."""

    def __init__(self, descriptor: int, start: int) -> None:
        self._descriptor, self._start = descriptor, start
        self._length = 0
        self._directory: list[bytes] = []

    def add(self, record: str, buffers: Iterable[bytes | memoryview]) -> None:
        name = f"archive/{record}".encode()
        header, size, crc = self._length, 0, 0
        self._length += _LOCAL.size + len(name)
        for buffer in buffers:
            self._append(buffer)
            size, crc = size + len(buffer), zip_crc(buffer, crc)
        if self._length >= _IN_EXTRA // 2:
            raise Error(Code.LIMIT_EXCEEDED, "an item of over 2 GiB cannot be written")
        common = (_VERSION, 0, 0, 0, _FIRST_DATE, crc, size, size, len(name), 0)
        self._write(header, _LOCAL.pack(MAGIC, *common) + name)
        self._directory.append(
            _CENTRAL.pack(_CENTRAL_MAGIC, _VERSION, *common, 0, 0, 0, 0, header) + name
        )

    def finish(self) -> int:
        """Write the directory, and return the zip's length."""
        directory, count = b"".join(self._directory), len(self._directory)
        end = _END.pack(_END_MAGIC, 0, 0, count, count, len(directory), self._length, 0)
        self._append(directory + end)
        return self._length

    def _append(self, data: bytes | memoryview) -> None:
        self._write(self._length, data)
        self._length += len(data)

    def _write(self, offset: int, data: bytes | memoryview) -> None:
        view, done = memoryview(data), 0
        while done < len(view):
            done += os.pwrite(self._descriptor, view[done:], self._start + offset + done)
