"""Write pickles that name PyTorch's classes, without PyTorch."""

from __future__ import annotations

import pickle
import struct
from collections import deque
from collections.abc import Iterator
from typing import Any

from anyshard._documents.catalog import TensorInfo
from anyshard._documents.packed import FP4, is_fp4
from anyshard._formats.pytorch.allow_list import STORAGE_DTYPES, Storage
from anyshard._formats.pytorch.inert import Call, Global, Instance
from anyshard._layout.integers import Shape, c_strides

PROTOCOL = 2  # what torch.load reads with weights_only

_STORAGES = {dtype: Global("torch", name) for name, dtype in STORAGE_DTYPES.items()}
_UNTYPED = Global("torch.storage", "UntypedStorage")
_HOOKS = Call(Global("collections", "OrderedDict"), ())


def pickled(value: Any) -> bytes:
    return b"".join([pickle.PROTO, bytes([PROTOCOL]), *_opcodes(value), pickle.STOP])


def torch_dtype(info: TensorInfo) -> Global:
    return Global("torch", FP4 if is_fp4(info) else info.dtype.name)


def torch_size(extents: Shape) -> Call:
    return Call(Global("torch", "Size"), (extents,))


def tensor_call(shape: Shape, info: TensorInfo, nbytes: int, key: str = "0") -> Call:
    """A contiguous tensor that is all of the storage `key`."""
    args = (Storage(key, info.dtype, nbytes), 0, shape, c_strides(shape), False, _HOOKS)
    if torch_dtype(info).name in _STORAGES:
        return Call(Global("torch._utils", "_rebuild_tensor_v2"), args)
    return Call(Global("torch._utils", "_rebuild_tensor_v3"), (*args, torch_dtype(info)))


def _opcodes(value: Any) -> Iterator[bytes]:
    match value:
        case None:
            yield pickle.NONE
        case bool():
            yield pickle.NEWTRUE if value else pickle.NEWFALSE
        case int() if abs(value) < 2**31:
            yield pickle.BININT + struct.pack("<i", value)
        case str():
            yield pickle.BINUNICODE + struct.pack("<I", len(text := value.encode())) + text
        case Global(module, name):
            yield pickle.GLOBAL + f"{module}\n{name}\n".encode()
        case Call(function, args):
            yield from _joined(b"", (function, args), pickle.REDUCE)
        case Instance(kind=kind, state=state):
            yield from _joined(b"", (kind, ()), pickle.NEWOBJ)
            yield from _joined(b"", (state,), pickle.BUILD)
        case Storage(key, dtype, nbytes):
            kind = _STORAGES.get(dtype.name, _UNTYPED)
            length = nbytes if kind is _UNTYPED else nbytes // dtype.itemsize
            yield from _joined(b"", (("storage", kind, key, "cpu", length),), pickle.BINPERSID)
        case tuple():
            yield from _joined(pickle.MARK, value, pickle.TUPLE)
        case list():
            yield from _joined(pickle.EMPTY_LIST + pickle.MARK, value, pickle.APPENDS)
        case dict():
            flat = [part for pair in value.items() for part in pair]
            yield from _joined(pickle.EMPTY_DICT + pickle.MARK, flat, pickle.SETITEMS)
        case set() | frozenset():
            yield from _opcodes(Call(Global("builtins", type(value).__name__), ([*value],)))
        case deque():
            yield from _opcodes(Call(Global("collections", "deque"), ([*value], value.maxlen)))
        case _:  # A number, bytes or an array, as the standard library writes it.
            yield pickle.dumps(value, PROTOCOL)[len(pickle.PROTO) + 1 : -len(pickle.STOP)]


def _joined(before: bytes, parts: Any, after: bytes) -> Iterator[bytes]:
    yield before
    for part in parts:
        yield from _opcodes(part)
    yield after
