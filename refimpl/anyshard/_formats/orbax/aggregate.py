"""The msgpack file in which Orbax once kept a pytree's outline, and any arrays it was told to.

It may hold a whole model, so arrays are only located. msgpack's own reader would load each.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import msgpack

from anyshard import _dtypes
from anyshard._documents.values import check_text
from anyshard._errors import blame
from anyshard._formats.importing.file_source import MOST_VALUE_BYTES, FilePiece, StoredTensor
from anyshard._formats.importing.inventory import dotted
from anyshard._formats.orbax.naming import MOST_KEYS
from anyshard._layout.copies import packed_placement
from anyshard._layout.integers import as_shape
from anyshard._layout.region import subrange, whole
from anyshard._sources.problems import as_source, malformed, unsupported
from anyshard._storage import files

AGGREGATE = "checkpoint"

_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4  # its types of extension
_CHUNKED = "__msgpack_chunked_array__"
_MAPS, _LISTS = {*range(0x80, 0x90), 0xDE, 0xDF}, {*range(0x90, 0xA0), 0xDC, 0xDD}
# By a first byte, how many bytes of length follow it.
_EXTENSIONS = {0xC7: 1, 0xC8: 2, 0xC9: 4} | dict.fromkeys(range(0xD4, 0xD9), 0)
_BINARIES = {0xC4: 1, 0xC5: 2, 0xC6: 4}


def is_aggregate(path: str) -> bool:
    """TensorFlow's file of this name is text, and a pickle starts as an empty map would."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:  # A look at it is no read of the save, so it goes unwatched.
        return bool({*file.read(1)} & (_MAPS | _LISTS) - {0x80})


def read_aggregate(path: str) -> dict[tuple[str, ...], Any]:
    """Its leaves that are not empty, by their keys."""
    with (
        as_source(path),
        files.opened(path) as (descriptor, size),
        open(descriptor, "rb", closefd=False) as file,
    ):
        try:
            tree = _Walker(path, file, size).node(())
        except (ValueError, TypeError, IndexError, msgpack.UnpackException):
            raise malformed(f"it is cut short or damaged, near byte {file.tell():,}") from None
        if file.tell() != size or not isinstance(tree, dict):
            raise malformed("it is not one tree in msgpack")
        return dict(_leaves(tree, ()))


def _leaves(node: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _leaves(child, (*keys, key))
    elif node is not None:
        yield keys, node


class _Walker:
    def __init__(self, path: str, file: IO[bytes], size: int) -> None:
        self._path, self._file, self._size = path, file, size

    def node(self, keys: tuple[str, ...]) -> Any:
        """A list comes as a dict by index, as `_METADATA` has it."""
        if len(keys) > MOST_KEYS:
            raise malformed(f"a leaf has over {MOST_KEYS} keys")
        first = self._peek()
        if first in _EXTENSIONS:
            return self._extension(keys)
        if first in _LISTS:
            count = self._take("read_array_header")
            return {str(at): self.node((*keys, str(at))) for at in range(count)}
        if first not in _MAPS:
            return self._take("unpack")
        made = {}
        for _ in range(self._take("read_map_header")):
            if (key := check_text(str(self._take("unpack")), "a key")) in made:
                raise malformed("it is listed twice", tensor=dotted((*keys, key)))
            made[key] = self.node((*keys, key))
        return _unchunked(made, dotted(keys)) if _CHUNKED in made else made

    def _extension(self, keys: tuple[str, ...]) -> Any:
        first = self._file.read(1)[0]
        length = self._number(_EXTENSIONS[first]) or 2 ** (first - 0xD4)
        kind = self._number(1)
        end = self._file.tell() + length
        with blame(tensor=dotted(keys)):
            if end > self._size:
                raise malformed(f"the file is cut short, at {self._size:,} bytes")
            made: Any
            if kind in (_ARRAY, _SCALAR):
                made = self._array()
            elif kind == _TUPLE:
                made = self.node((*keys, ""))  # A key more, so that no nest of them is endless.
            elif kind == _COMPLEX:
                raise unsupported("it is a complex number of Python's, which no value can be")
            else:
                raise unsupported(f"it has msgpack's extension {kind}, which Orbax does not write")
            if self._file.tell() != end:
                raise malformed("its length is not that of its content")
        return made

    def _array(self) -> StoredTensor:
        if self._take("read_array_header") != 3:
            raise ValueError
        shape, name = as_shape(self._take("unpack")), self._take("unpack")
        if name not in _dtypes.NAMES:
            raise unsupported(f"dtype {name!r:.80} is not supported")
        dtype = _dtypes.named(name)
        nbytes = self._number(_BINARIES.get(self._file.read(1)[0], 0))
        if nbytes != math.prod(shape) * dtype.itemsize:
            raise malformed(f"it is {name} {shape}, and has {nbytes:,} bytes")
        placement = packed_placement(whole(shape), dtype.itemsize, self._file.tell())
        self._file.seek(nbytes, os.SEEK_CUR)
        return StoredTensor(shape, dtype, (FilePiece(self._path, placement),))

    def _peek(self) -> int:
        first = self._file.read(1)[0]
        self._file.seek(-1, os.SEEK_CUR)
        return first

    def _number(self, nbytes: int) -> int:
        return int.from_bytes(self._file.read(nbytes), "big")

    def _take(self, method: str) -> Any:
        start = self._file.tell()
        unpacker = msgpack.Unpacker(self._file, read_size=256, max_buffer_size=MOST_VALUE_BYTES)
        taken = getattr(unpacker, method)()
        self._file.seek(start + unpacker.tell())
        return taken


def _unchunked(node: dict[str, Any], name: str) -> StoredTensor:
    """An array of over 1 GiB is flattened and cut, since msgpack has a limit."""
    extents, chunks = node.get("shape"), node.get("chunks")
    if not (isinstance(extents, dict) and isinstance(chunks, dict) and chunks):
        raise malformed("it lacks its shape or its chunks", tensor=name)
    shape = as_shape([extents.get(str(at)) for at in range(len(extents))])
    parts = [chunks.get(str(at)) for at in range(len(chunks))]
    tensors = [each for each in parts if isinstance(each, StoredTensor) and len(each.pieces) == 1]
    sizes = [math.prod(each.shape) for each in tensors]
    is_whole = len(tensors) == len(parts) and sum(sizes) == math.prod(shape)
    if not is_whole or len({each.dtype for each in tensors}) != 1:
        raise malformed(f"its chunks do not make up the shape {shape}", tensor=name)
    pieces, start = [], 0
    for tensor, size in zip(tensors, sizes, strict=True):
        (piece,), region = tensor.pieces, subrange(whole(shape), start, start := start + size)
        placement = packed_placement(region, tensor.dtype.itemsize, piece.placement.offset)
        pieces.append(piece._replace(placement=placement))
    return replace(tensors[0], shape=shape, pieces=tuple(pieces))
