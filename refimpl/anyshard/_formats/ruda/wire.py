"""ruda's encodings of ids, dtypes and tensors, and a MessagePack reader that skips payloads.

The msgpack library cannot say where a byte string lies without loading it, and an import has to
stream. The tests hold this reader against files that the library writes.
"""

from __future__ import annotations

import base64
import math
import re
import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from anyshard import _dtypes
from anyshard._documents.envelope import invalid
from anyshard._dtypes import Array, DType
from anyshard._layout.integers import Shape, as_shape
from anyshard._sources.problems import unsupported

FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
PACKED = {"U8": "uint8", "I32": "int32", "I64": "int64"}
DTYPES = {
    "Flex32": "float32",
    **FLOATS,
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
CODES = {name: code for code, name in DTYPES.items()}

_ID = re.compile(r"[0-9a-v]{2,13}")
_UUID = re.compile(r"[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}")
_MOST_DEPTH = 100
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + n: struct.Struct(">" + code) for n, code in enumerate("fdBHIQbhiq")}
_LENGTHS = {  # the kind that each marker starts, and the width of its length
    **{0xC4 + n: (bytes, 2**n) for n in range(3)},
    **{0xD9 + n: (str, 2**n) for n in range(3)},
    **{0xDC + n: (list, 2 * 2**n) for n in range(2)},
    **{0xDE + n: (dict, 2 * 2**n) for n in range(2)},
}


class Blob(NamedTuple):
    """A byte string, left in its file."""

    path: str
    offset: int
    nbytes: int


class Tensor(NamedTuple):
    blob: Blob
    shape: Shape
    dtype: DType  # of the payload, which a recorder may have converted from the real one


def id_text(number: int) -> str:
    return base64.b32hexencode(number.to_bytes(8, "little")).decode().rstrip("=").lower()


def parse_id(value: Any) -> int:
    """An id as tuples hold it (a number) or as maps do (text, which may be short)."""
    if type(value) is int and 0 <= value < 2**64:
        return value
    if isinstance(value, str) and _UUID.fullmatch(value):
        raise unsupported(f"the id {value} is a legacy UUID; save it again")
    if isinstance(value, str) and _ID.fullmatch(value) and len(value) % 8 not in (1, 3, 6):
        data = base64.b32hexdecode(value.upper() + "=" * (-len(value) % 8))
        if id_text(number := int.from_bytes(data, "little")).startswith(value):
            return number
    raise invalid(f"{value!r:.80} is not a parameter id")


def parse_dtype(code: Any, allowed: dict[str, str] = DTYPES) -> DType:
    match code:
        case str() if code in allowed:
            return _dtypes.named(allowed[code])
        case {"Bool": "Native" | "U8"} if allowed is DTYPES:
            return _dtypes.named("bool")
        case {"Bool": "U32"} | {"QFloat": _}:
            raise unsupported(f"the dtype {code!r:.80} is not supported")
    raise invalid(f"the dtype {code!r:.80} is not one of {', '.join(allowed)}")


def parse_tensor(tree: Any) -> Tensor:
    match tree:
        case {"bytes": Blob() as blob, "shape": list(extents), "dtype": code}:
            tensor = Tensor(blob, as_shape(extents), parse_dtype(code))
            if blob.nbytes != math.prod(tensor.shape) * tensor.dtype.itemsize:
                raise invalid(f"a {code} tensor of shape {extents} has {blob.nbytes:,} bytes")
            return tensor
    raise invalid(f"expected a tensor, and found {tree!r:.80}")


def convert(source: Array, target: Array) -> None:
    """Between a real dtype and a recorder's. bfloat16 is shifted, so NaNs keep their bits."""
    kinds = _dtypes.name_of(source.dtype), _dtypes.name_of(target.dtype)
    if kinds == ("bfloat16", "float32"):
        np.left_shift(source.view("u2"), 16, out=target.view("u4"), dtype="u4")
    elif kinds == ("float32", "bfloat16") and not source.view("u2")[::2].any():
        target.view("u2")[:] = source.view("u2")[1::2]
    else:
        with np.errstate(all="ignore"):
            np.copyto(target, source, casting="unsafe")


def read_tree(file: BinaryIO, path: str, size: int) -> Any:
    """The file's one value. Its byte strings are Blobs in `path`."""

    def take(nbytes: int) -> bytes:
        if nbytes > size or len(data := file.read(nbytes)) < nbytes:
            raise invalid(f"the file is cut short, at {size:,} bytes")
        return data

    def value(depth: int) -> Any:
        (marker,) = take(1)
        kind: type
        if marker < 0x80 or marker >= 0xE0:
            return marker - 2 * (marker & 0x80)
        if marker < 0xA0:
            kind, length = dict if marker < 0x90 else list, marker & 0x0F
        elif marker < 0xC0:
            kind, length = str, marker & 0x1F
        elif marker in _CONSTANTS:
            return _CONSTANTS[marker]
        elif number := _NUMBERS.get(marker):
            return number.unpack(take(number.size))[0]
        elif marker in _LENGTHS:
            kind, width = _LENGTHS[marker]
            length = int.from_bytes(take(width), "big")
        else:
            raise invalid(f"byte {file.tell() - 1:,} starts no value that ruda writes")

        if kind is str:
            return take(length).decode()
        if kind is bytes:
            if (end := file.seek(length, 1)) > size:
                raise invalid(f"the file is cut short, at {size:,} bytes")
            return Blob(path, end - length, length)
        if depth > _MOST_DEPTH:
            raise invalid(f"its values nest more than {_MOST_DEPTH} deep")
        if kind is list:
            return [value(depth + 1) for _ in range(length)]
        members = {}
        for _ in range(length):
            key = value(depth + 1)
            if type(key) is not str or key in members:
                raise invalid(f"a map has the key {key!r:.80} twice, or it is not text")
            members[key] = value(depth + 1)
        return members

    try:
        tree = value(0)
    except UnicodeDecodeError:
        raise invalid("it holds text that is not UTF-8") from None
    if file.tell() != size:
        raise invalid("it is not one MessagePack value")
    return tree
