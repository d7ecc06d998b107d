"""Read a file's structure, and leave its payloads where they lie.

msgpack cannot say where a byte string lies without loading it, and an import has to stream. So
each payload is found by the key before it and cut out, and the library parses what is left.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from io import BytesIO
from typing import Any

import msgpack

from anyshard import _dtypes
from anyshard._documents.envelope import invalid
from anyshard._errors import Code, Error, option
from anyshard._formats.importing.packed_source import FileBytes, PackedTensor
from anyshard._formats.importing.unpacking import ReadAt
from anyshard._formats.ruda.wire import DTYPES, GAP, filled, parse_dtype
from anyshard._layout.integers import Shape, as_shape

_WINDOW, _LONGEST_HEADER = 2**16, 16
# A payload's key, or that of a long list: a sampler's, or the bincode of a reparameterization.
_BULK = re.compile(rb"\xa5bytes[\xc4-\xc6]|(?:\xa7indices|\xa7lengths|\xa9remaining|\xa4data)\xdd")
_NUMBER = rb"(?:[\0-\x7f]|\xcc.|\xcd..|\xce.{4}|\xcf.{8})"
_REST = re.compile(rb"(?s)\xa5shape[\x90-\x98]%b*\xa5dtype(?:\xa3[FIU]..|\xa4BF16)" % _NUMBER)
_GAP_BYTES = msgpack.packb(GAP)
_PARSED_PER_BYTE = 64  # the most memory that a byte of structure takes once it is parsed
_BYTES_PER_PAYLOAD = 512  # of structure, far more than any of ruda's records has
_FAULTS = {
    msgpack.ExtraData: "it is not one MessagePack value",
    msgpack.StackError: "it nests too deep",
    msgpack.FormatError: "a byte starts no value",
    UnicodeDecodeError: "its text is not UTF-8",
}


class Skeleton:
    """A file without its payloads and its long lists of numbers."""

    def __init__(self, read: ReadAt, path: str, start: int, max_memory: int) -> None:
        # `ends` has where the text after each gap starts: in `packed`, and in the file.
        packed, cut, ends = bytearray(), list[FileBytes](), [(0, start)]
        self._path, self._packed, self._cut, self._ends = path, packed, cut, ends
        allowed = max(max_memory // _PARSED_PER_BYTE, 2**20)
        while window := read(_WINDOW, start):
            at, sure = 0, len(window) - _LONGEST_HEADER * (len(window) == _WINDOW)
            while (found := _BULK.search(window, at)) and (key := found.start()) < sure:
                marker = window[(header := found.end()) - 1]
                data = header + (4 if marker == 0xDD else 1 << marker - 0xC4)
                nbytes = int.from_bytes(window[header:data])
                is_map = marker != 0xDD and key > at and window[key - 1] == 0x83
                if is_map and (rest := _REST.match(window, data + nbytes)):  # Most are this short.
                    shape, dtype, code = _kind_of(rest[0], nbytes)
                    cut.append(PackedTensor(path, start + data, nbytes, shape, dtype, dtype, code))
                    header, stop = key, rest.end()
                elif marker != 0xDD or (nbytes := _numbers_bytes(read, start + data, nbytes)):
                    cut.append(FileBytes(path, start + data, nbytes))
                    stop = data + nbytes
                else:
                    packed += window[at : (at := data)]
                    continue
                packed += window[at : header - 1] + _GAP_BYTES
                ends.append((len(packed), start + (at := stop)))
            packed += window[at:sure]
            start += max(at, sure)
            if len(packed) > (most := allowed + _BYTES_PER_PAYLOAD * len(cut)):
                cause = f"it has over {most:,} bytes that are no tensor's. It is damaged, or needs"
                raise Error(Code.LIMIT_EXCEEDED, f"{cause} a larger " + option("max_memory"))

    def parse(self) -> Any:
        payloads = iter(self._cut)
        try:
            tree = filled(self._packed, payloads, object_pairs_hook=_map_or_tensor)
        except (ValueError, TypeError, StopIteration) as error:
            raise invalid(_FAULTS.get(type(error), "it is cut short, or damaged")) from None
        if next(payloads, None):
            raise invalid("it holds a tensor's bytes inside a string")
        return tree

    def bytes_at(self, route: Sequence[int]) -> FileBytes:
        """Of the value that is reached by taking the nth item of each container in turn."""
        walker = msgpack.Unpacker(BytesIO(self._packed), max_buffer_size=0, strict_map_key=False)
        for position in route:
            is_map = self._packed[walker.tell()] in (*range(0x80, 0x90), 0xDE, 0xDF)
            (walker.read_map_header if is_map else walker.read_array_header)()
            for _ in range(2 * position + 1 if is_map else position):
                walker.skip()
        first = self._in_file(walker.tell())
        walker.skip()
        return FileBytes(self._path, first, self._in_file(walker.tell()) - first)

    def _in_file(self, at: int) -> int:
        end, offset = self._ends[bisect_right(self._ends, (at, math.inf)) - 1]
        return offset + at - end


def _numbers_bytes(read: ReadAt, start: int, count: int) -> int:
    """The bytes that `count` whole numbers take, or 0 if the list holds other things."""
    nbytes = 0
    for done in range(0, count, step := _WINDOW // 16):
        numbers = rb"(?s)%b{%d}+" % (_NUMBER, min(step, count - done))
        if not (found := re.match(numbers, read(_WINDOW, start + nbytes))):
            return 0
        nbytes += found.end()
    return nbytes


def _map_or_tensor(pairs: list[tuple[Any, Any]]) -> Any:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise invalid(f"a map has a key twice: {[key for key, _ in pairs]!r:.120}")
    if "bytes" not in members or members.keys() != {"bytes", "shape", "dtype"}:
        return members
    data, code = members["bytes"], members["dtype"]
    if type(code) is dict and code.get("Bool") not in ("Native", "U8"):
        return members  # Quantized, so it is carried and not read.
    if type(data) is not FileBytes:
        raise invalid(f"a {code} tensor has {data!r:.40} for its bytes")
    shape, dtype = _checked(members["shape"], code, data.nbytes)
    return PackedTensor(data.path, data.offset, data.nbytes, shape, dtype, dtype, code)


@lru_cache(maxsize=4096)
def _kind_of(rest: bytes, nbytes: int) -> tuple[Shape, str, str]:
    try:
        members = msgpack.unpackb(b"\x82" + rest)
        return *_checked(members["shape"], members["dtype"], nbytes), members["dtype"]
    except (ValueError, KeyError, TypeError):
        raise invalid("a tensor's shape or dtype is damaged") from None


def _checked(extents: Any, code: Any, nbytes: int) -> tuple[Shape, str]:
    shape, dtype = as_shape(extents), "bool" if type(code) is dict else parse_dtype(DTYPES, code)
    if nbytes != math.prod(shape) * _dtypes.named(dtype).itemsize:
        raise invalid(f"a {code} tensor of shape {shape} has {nbytes:,} bytes")
    return shape, dtype
