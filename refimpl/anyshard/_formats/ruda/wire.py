"""ruda's encodings of ids, dtypes and tensors."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgpack
import numpy as np

from anyshard import _dtypes
from anyshard._documents.envelope import invalid
from anyshard._dtypes import Array
from anyshard._formats.importing.checksums import same_bytes
from anyshard._layout.integers import Shape
from anyshard._sources.problems import unsupported

FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
PACKED = {"U8": "uint8", "I32": "int32", "I64": "int64"}
DTYPES = {
    "Flex32": "float32",
    **FLOATS,
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
CODES: dict[str, Any] = {name: code for code, name in DTYPES.items()} | {"bool": {"Bool": "Native"}}
GAP = msgpack.ExtType(0, b"\0")  # ruda writes no extension types, so one can mark a place.

_ID = re.compile(r"[0-9a-v]{2,13}")
_UUID = re.compile(r"[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}")


@dataclass(slots=True)
class Blob:
    """Bytes that are left in their file: a payload, or a long list of `count` numbers."""

    path: str
    offset: int
    nbytes: int
    count: int = 0

    def equals(self, other: Blob, nbytes: int | None = None) -> bool:
        places = (self.path, self.offset), (other.path, other.offset)
        size = self.nbytes if nbytes is None else nbytes
        return self.nbytes == other.nbytes and same_bytes(*places, size)


@dataclass(slots=True)
class Tensor:
    blob: Blob
    shape: Shape
    dtype: str  # of the payload, which a recorder may have converted from the real one
    real: str
    code: Any

    def equals(self, other: Tensor, size: int | None = None) -> bool:
        """In its first `size` elements."""
        nbytes = size and size * _dtypes.named(self.dtype).itemsize
        is_alike = (self.shape, self.dtype) == (other.shape, other.dtype)
        return is_alike and self.blob.equals(other.blob, nbytes)


@lru_cache(maxsize=2**16)
def id_text(number: int) -> str:
    return base64.b32hexencode(number.to_bytes(8, "little")).decode().rstrip("=").lower()


@lru_cache(maxsize=2**16)
def parse_id(text: str) -> int:
    """Legacy ids are shorter."""
    if _UUID.fullmatch(text):
        raise unsupported(f"the id {text} is a legacy UUID; save it again")
    if _ID.fullmatch(text) and len(text) % 8 not in (1, 3, 6):
        data = base64.b32hexdecode(text.upper() + "=" * (-len(text) % 8))
        if id_text(number := int.from_bytes(data, "little")).startswith(text):
            return number
    raise invalid(f"{text!r:.80} is not a parameter id")


def parse_dtype(code: Any, allowed: dict[str, str] = DTYPES) -> str:
    if type(code) is str and code in allowed:
        return allowed[code]
    raise invalid(f"the dtype {code!r:.80} is not one of {', '.join(allowed)}")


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


def with_gaps(tree: Any, gap: Any = GAP) -> tuple[bytes, list[Any]]:
    """The tree as MessagePack, and the objects in it that have no such form, in order."""
    taken: list[Any] = []

    def take(leaf: Any) -> Any:
        taken.append(leaf)
        return gap

    return msgpack.packb(tree, default=take, buf_size=256), taken


def filled(packed: bytes | bytearray, leaves: Iterable[Any], **hooks: Any) -> Any:
    """The inverse of `with_gaps`, with tuples for arrays."""
    rest = iter(leaves)
    hooks |= {"ext_hook": lambda *_: next(rest), "use_list": False, "strict_map_key": False}
    return msgpack.unpackb(packed, **hooks)
