"""Read a file's structure, and leave its payloads where they lie.

msgpack cannot say where a byte string lies without loading it, and an import has to stream. So
each payload is found by the key before it and cut out, and the library parses what is left.
"""

from __future__ import annotations

import gzip
import math
import os
import re
import tempfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from io import BytesIO
from typing import IO, Any

import msgpack

from anyshard import _dtypes
from anyshard._documents.envelope import invalid
from anyshard._errors import Code, Error, option
from anyshard._formats.ruda.wire import GAP, Blob, Tensor, filled, parse_dtype
from anyshard._layout.integers import as_shape
from anyshard._options import MIB, Meter
from anyshard._storage.files import opened, storage_errors

ReadAt = Callable[[int, int], bytes]  # from a length and an offset

_WINDOW, _LONGEST_HEADER = 2**16, 16
_BULK = re.compile(rb"\xa5bytes[\xc4-\xc6]|(?:\xa7indices|\xa7lengths|\xa9remaining|\xa4data)\xdd")
_NUMBERS = rb"(?s)(?:[\0-\x7f]|\xcc.|\xcd..|\xce.{4}|\xcf.{8}){%d}+"
_GAP_BYTES = msgpack.packb(GAP)
_PARSED_PER_BYTE = 64  # the most memory that a byte of structure takes once it is parsed
_BYTES_PER_PAYLOAD = 512  # of structure, far more than any of ruda's records has


class Spool:
    """One nameless file for all that is unpacked, so that not even SIGKILL leaves it behind."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    @cached_property
    def file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    @contextmanager
    def unpacking(self, packed: IO[bytes]) -> Iterator[tuple[ReadAt, str, int]]:
        """It unpacks only as far as is read, so damage is found early."""

        def read(nbytes: int, offset: int) -> bytes:
            while self.file.tell() < offset + nbytes:
                before = packed.tell()
                try:
                    data = source.read(MIB // 4)
                except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                    raise invalid(f"its gzip stream is damaged: {error}") from None
                self._meter.advance(packed.tell() - before)
                with storage_errors(tempfile.gettempdir(), "write"):
                    self.file.write(data)
                    self.file.flush()
                if not data:
                    break
            return os.pread(self.file.fileno(), nbytes, offset)

        with gzip.open(packed) as source:
            yield read, f"/dev/fd/{self.file.fileno()}", self.file.tell()


class Structure:
    """A file without its payloads and its long lists of numbers."""

    def __init__(self, path: str, spool: Spool, max_memory: int) -> None:
        self._packed, self._blobs, self._gap_ends = bytearray(), list[Blob](), list[int]()
        self._allowed = max(max_memory // _PARSED_PER_BYTE, MIB)
        with opened(path) as (descriptor, _), open(descriptor, "rb", closefd=False) as file:
            if os.pread(descriptor, 2, 0) == b"\x1f\x8b":
                with spool.unpacking(file) as unpacked:
                    self._scan(*unpacked)
            else:
                self._scan(lambda nbytes, offset: os.pread(descriptor, nbytes, offset), path, 0)

    def _scan(self, read: ReadAt, path: str, start: int) -> None:
        self._path, self._start, packed = path, start, self._packed
        while window := read(_WINDOW, start):
            at, sure = 0, len(window) - _LONGEST_HEADER * (len(window) == _WINDOW)
            while (found := _BULK.search(window, at)) and found.start() < sure:
                header = found.end() - 1
                packed += window[at:header]
                is_list = window[header] == 0xDD
                at = header + 1 + (4 if is_list else 1 << window[header] - 0xC4)
                length = int.from_bytes(window[header + 1 : at], "big")
                nbytes = _numbers_bytes(read, start + at, length) if is_list else length
                if nbytes is None:  # a list of other things
                    packed += window[header:at]
                    continue
                packed += _GAP_BYTES
                self._blobs.append(Blob(path, start + at, nbytes, length))
                self._gap_ends.append(len(packed))
                at += nbytes
            packed += window[at:sure]
            start += max(at, sure)
            if len(packed) > (most := self._allowed + _BYTES_PER_PAYLOAD * len(self._blobs)):
                cause = f"it has over {most:,} bytes that are no tensor's. It is damaged, or needs"
                raise Error(Code.LIMIT_EXCEEDED, f"{cause} a larger " + option("max_memory"))

    def parse(self) -> Any:
        blobs = iter(self._blobs)
        try:
            tree = filled(self._packed, blobs, object_pairs_hook=_map_or_tensor)
        except msgpack.ExtraData:
            raise invalid("it is not one MessagePack value") from None
        except (ValueError, TypeError, StopIteration) as error:
            what = _FAULTS.get(type(error), "it is cut short, or damaged")
            raise invalid(what) from None
        if next(blobs, None):
            raise invalid("it holds a tensor's bytes inside a string")
        return tree

    def bytes_at(self, route: Sequence[int]) -> Blob:
        """Of the value that is reached by taking the nth item of each container in turn."""
        walker = msgpack.Unpacker(BytesIO(self._packed), max_buffer_size=0, strict_map_key=False)
        for position in route:
            is_map = self._packed[walker.tell()] in (*range(0x80, 0x90), 0xDE, 0xDF)
            (walker.read_map_header if is_map else walker.read_array_header)()
            for _ in range(2 * position + 1 if is_map else position):
                walker.skip()
        first = self._in_file(walker.tell())
        walker.skip()
        return Blob(self._path, first, self._in_file(walker.tell()) - first)

    def _in_file(self, at: int) -> int:
        if not (before := bisect_right(self._gap_ends, at)):
            return self._start + at
        blob = self._blobs[before - 1]
        return blob.offset + blob.nbytes + at - self._gap_ends[before - 1]


_FAULTS = {
    msgpack.StackError: "its values nest too deep",
    msgpack.FormatError: "it has a byte that starts no value",
    UnicodeDecodeError: "it holds text that is not UTF-8",
}


def _numbers_bytes(read: ReadAt, start: int, count: int) -> int | None:
    nbytes = 0
    for done in range(0, count, step := _WINDOW // 16):
        found = re.match(_NUMBERS % min(step, count - done), read(_WINDOW, start + nbytes))
        if found is None:
            return None
        nbytes += found.end()
    return nbytes


def _map_or_tensor(pairs: list[tuple[Any, Any]]) -> Any:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise invalid(f"a map has a key twice: {[key for key, _ in pairs]!r:.120}")
    if "bytes" not in members or members.keys() != {"bytes", "shape", "dtype"}:
        return members
    blob, shape, code = members["bytes"], as_shape(members["shape"]), members["dtype"]
    if type(code) is dict and code.get("Bool") not in ("Native", "U8"):
        return members  # Quantized, so it is carried and not read.
    dtype = "bool" if type(code) is dict else parse_dtype(code)
    if type(blob) is not Blob:
        raise invalid(f"a {code} tensor of shape {shape} has {blob!r:.40} for its bytes")
    if blob.nbytes != math.prod(shape) * _dtypes.named(dtype).itemsize:
        raise invalid(f"a {code} tensor of shape {shape} has {blob.nbytes:,} bytes")
    return Tensor(blob, shape, dtype, dtype, code)
