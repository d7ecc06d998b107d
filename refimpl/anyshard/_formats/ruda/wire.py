"""ruda's encodings of ids, dtypes and trees."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import msgpack
import numpy as np

from anyshard._documents.envelope import invalid
from anyshard._dtypes import Array, name_of
from anyshard._sources.problems import unsupported

DETAILS = "ruda"  # the value in which an import keeps what only an export to ruda needs
SPELLING = "ruda_dtype"  # a tensor's attribute, where ruda has several words for its dtype
NAMES_FILE = "names.json"

FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
PACKED = {"U8": "uint8", "I32": "int32", "I64": "int64"}
DTYPES = {"Flex32": "float32", **FLOATS}
DTYPES |= {f"{k[0].upper()}{n}": f"{k}{n}" for k in ("int", "uint") for n in (8, 16, 32, 64)}
CODES: dict[str, Any] = {name: code for code, name in DTYPES.items()} | {"bool": {"Bool": "Native"}}
GAP = msgpack.ExtType(0, b"\0")  # ruda writes no extension types, so one can mark a place.

_ID = re.compile(r"[0-9a-v]{2,13}")
_UUID = re.compile(r"[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}")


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


def parse_dtype(allowed: dict[str, str], code: Any) -> str:
    if type(code) is str and code in allowed:
        return allowed[code]
    raise invalid(f"the dtype {code!r:.80} is not one of {', '.join(allowed)}")


def convert(source: Array, target: Array) -> None:
    """Between a real dtype and a recorder's. bfloat16 is shifted, so NaNs keep their bits."""
    kinds = name_of(source.dtype), name_of(target.dtype)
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
    return gap_packer(taken, gap)(tree), taken


def gap_packer(taken: list[Any], gap: Any = GAP) -> Callable[[Any], bytes]:
    def take(leaf: Any) -> Any:
        taken.append(leaf)
        return gap

    pack: Callable[[Any], bytes] = msgpack.Packer(default=take, buf_size=256).pack
    return pack


def filled(packed: bytes | bytearray, leaves: Iterable[Any], **hooks: Any) -> Any:
    """The inverse of `with_gaps`, with tuples for arrays."""
    rest = iter(leaves)
    hooks |= {"ext_hook": lambda _, __: next(rest), "use_list": False, "strict_map_key": False}
    return msgpack.unpackb(packed, **hooks)
