"""From an unpickled object to plain data that a checkpoint's values can hold."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from anyshard import _dtypes, _limits
from anyshard._documents.tags import CLASS_KEY
from anyshard._formats.importing.file_source import StoredPart, StoredTensor
from anyshard._formats.importing.inventory import as_values
from anyshard._formats.pytorch.allow_list import ShardedView, Storage, SubclassView, TensorView
from anyshard._formats.pytorch.inert import Global, Instance, expect, expect_counts
from anyshard._formats.pytorch.saved import Saved
from anyshard._formats.pytorch.shards import local_shards
from anyshard._layout.integers import as_shape
from anyshard._sources.problems import as_source, malformed, report, unsupported

_MOST_DEPTH = _limits.VALUE_DEPTH - 8  # The caller may nest the result a little further.
_LEAST_PARTS, _PARTS_PER_BYTE = 2**12, 4
_TENSOR_BYTES = 512
_BYTES_PER_PART = 64
_NUMPY_CODES = {"b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"}
_NUMPY_MODULES = ("numpy.core.", "numpy._core.")
_NOT_DENSE = re.compile(r"torch\._utils\._rebuild_|torch\.distributed\..*\.ShardedTensor$")


def to_plain_tree(value: Any, saved: Saved, rank: int | None = None) -> Any:
    """A tree of values and StoredTensors. An object becomes a dict that names its class.

    With `rank`, the file is one of several, and a tensor may have only that rank's pieces.
    """
    with as_source(saved.path):
        return _Simplifier(saved, rank).tree(value)


class _Simplifier:
    def __init__(self, saved: Saved, rank: int | None) -> None:
        self._saved, self._rank = saved, rank
        # A pickle can mention one list many times, at each of many levels.
        self._parts_left = _LEAST_PARTS + _PARTS_PER_BYTE * saved.pickled_bytes
        self._open: set[int] = set()

    def tree(self, value: Any) -> Any:
        self._spend(len(value) if isinstance(value, str | bytes) else 0)
        if value is None or isinstance(value, str | bytes | int | float):
            return value
        if isinstance(value, Storage):
            value = TensorView(value, value.dtype, 0, (value.nbytes // value.dtype.itemsize,), (1,))
        if isinstance(value, TensorView):
            self._spend(_TENSOR_BYTES)
            stored = self._saved.tensor(value)
            if self._rank:
                return replace(stored, pieces=(stored.pieces[0]._replace(rank=self._rank),))
            return stored
        if isinstance(value, ShardedView):
            return self._sharded(value)
        if isinstance(value, Global):
            return self.tree(str(value))
        if id(value) in self._open:
            report(f"{self._saved.path}: an object holds itself; None stands in its place")
            return None
        _limits.check("the depth of a value", len(self._open), _MOST_DEPTH)
        self._open.add(id(value))
        try:
            return self._container(value)
        finally:
            self._open.remove(id(value))

    def _container(self, value: Any) -> Any:
        if isinstance(value, dict):
            made = {self._key(key): self.tree(item) for key, item in value.items()}
            if len(made) < len(value):
                raise unsupported("a dict has keys that are objects, which look the same")
            return made
        if isinstance(value, list | tuple):
            return type(value)([self.tree(item) for item in value])
        if isinstance(value, SubclassView):
            return self._subclass(value)
        if _NOT_DENSE.match(str(value.kind)):
            raise unsupported(f"it holds a tensor that is not dense, from {value.kind}")
        if (array := _numpy(value)) is not None:
            self._spend(array.nbytes)
            return array.item() if value.kind.name == "scalar" else array
        parts = {"args": value.args, "state": value.state}
        parts |= {"items": value.items, "entries": value.entries}
        return {CLASS_KEY: self.tree(value.kind)} | {
            name: self.tree(part) for name, part in parts.items() if part not in (None, (), [], {})
        }

    def _sharded(self, view: ShardedView) -> StoredTensor:
        shards = local_shards(view)
        self._spend(_TENSOR_BYTES * len(shards))
        pieces = [self._saved.piece(local, region, self._rank or 0) for region, local in shards]
        is_whole = [region.shape for region, _ in shards] == [view.shape] or not all(view.shape)
        if self._rank is None and not is_whole:
            cause = f"it holds one rank's shard of a {view.kind.name}; import the folder with every"
            raise unsupported(
                f"{cause} rank's file, each of which has 'rank' and its number in its name"
            )
        return StoredTensor(view.shape, view.dtype, tuple(pieces))

    def _subclass(self, view: SubclassView) -> StoredTensor:
        inner: dict[str, Any] = {}
        attributes: dict[str, Any] = {}
        tensors: dict[str, StoredTensor] = {}
        for name, each in self._container(view.attributes).items():
            if not isinstance(each, StoredTensor):
                attributes[name] = as_values(each)
            elif each.parts:
                inner[name] = {**each.parts[0].structure, "shape": list(each.shape)}
                tensors |= {f"{name}.{part.component}": part.tensor for part in each.parts}
            else:
                inner[name], tensors[name] = None, each
        structure = {"class": str(view.kind), "dtype": view.dtype.name}
        whole = {**structure, "attributes": attributes, "inner": inner}
        parts = tuple(StoredPart("", key, whole, view.shape, each) for key, each in tensors.items())
        return StoredTensor(view.shape, view.dtype, (), parts=parts)

    def _key(self, key: Any) -> Any:
        if isinstance(key, tuple):
            return tuple([self._key(part) for part in key])
        made = self.tree(key)
        return repr(made) if isinstance(made, dict | np.ndarray) else made

    def _spend(self, nbytes: int) -> None:
        self._parts_left -= 1 + nbytes // _BYTES_PER_PART
        if self._parts_left < 0:
            raise malformed("its pickle expands to many times its own size")


def _numpy(value: Instance) -> _dtypes.Array | None:
    """A NumPy array or scalar of little-endian real numbers. Other kinds stay inert."""
    if not value.kind.module.startswith(_NUMPY_MODULES):
        return None
    match value.kind.name, value.args, value.state:
        case "scalar", (dtype, data), _:
            shape, fortran = (), False
        case "_reconstruct", _, (_, shape, dtype, fortran, data):
            pass
        case "_frombuffer", (data, dtype, shape, order), _:
            fortran = order == "F"
        case _:
            return None
    match dtype:
        case Instance(args=(str(code), *_), state=(_, "<" | "|", *_)) if code in _NUMPY_CODES:
            extents = as_shape(expect_counts(shape, "an array's shape"))
            if len(expect(data, bytes, "an array's data")) != math.prod(extents) * int(code[1:]):
                raise malformed(f"an array of shape {extents} has {len(data):,} bytes")
            return np.frombuffer(data, code).reshape(extents, order="F" if fortran else "C")
    return None
