"""A Source as the keys of a Zarr v3 hierarchy, each of whose values is made when asked for."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from anyshard import _dtypes
from anyshard._documents.catalog import TensorInfo
from anyshard._documents.envelope import dump_json, sha256
from anyshard._layout.boxes import box_at, box_shape, grid_indexes
from anyshard._layout.integers import Shape, ceil_div
from anyshard._layout.region import Region
from anyshard._sources.source import Source

METADATA = "zarr.json"

_MOST_SEGMENT_BYTES = 240  # A file's name has 255.
_UNSAFE = re.compile(r"[%\\\x00-\x1f\x7f]|^\.(?=\.*$)|^_(?=_)|^z(?=arr\.json$)")
CHUNK = re.compile(r"c(\.(0|[1-9][0-9]{0,15}))*")
_DETAILS = ("role", "parameter", "optimizer", "slot", "reduction", "trainable")


@dataclass(frozen=True)
class TensorArray:
    info: TensorInfo
    name: str
    dtype: _dtypes.DType  # as Zarr has it
    chunk_shape: Shape

    def metadata(self, *, checksums: bool) -> bytes:
        attributes: dict[str, Any] = {"name": self.name, "dtype": self.info.dtype.name}
        attributes |= {key: getattr(self.info, key) for key in _DETAILS}
        attributes["alias_of"] = None if self.name == self.info.name else self.info.name
        codecs: list[Any] = [{"name": "bytes", "configuration": {"endian": "little"}}]
        grid = {"name": "regular", "configuration": {"chunk_shape": self.chunk_shape}}
        return dump_json(
            {
                "zarr_format": 3,
                "node_type": "array",
                "shape": self.info.shape,
                "data_type": self.dtype.name,
                "chunk_grid": grid,
                "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
                "fill_value": {"b": False, "c": [0.0, 0.0], "f": 0.0}.get(self.dtype.kind, 0),
                "codecs": [*codecs, {"name": "crc32c"}] if checksums else codecs,
                "attributes": {key: item for key, item in attributes.items() if item is not None},
            }
        )

    def indexes(self) -> Iterator[tuple[int, ...]]:
        return grid_indexes(self.info.shape, self.chunk_shape)

    def region(self, index: tuple[int, ...]) -> Region:
        return box_at(self.info.shape, self.chunk_shape, index)

    def index_of(self, name: str) -> tuple[int, ...] | None:
        if not CHUNK.fullmatch(name):
            return None
        index = tuple(map(int, name.split(".")[1:]))
        counts = list(map(ceil_div, self.info.shape, self.chunk_shape))
        inside = len(index) == len(counts) and all(map(int.__lt__, index, counts))
        return index if inside else None

    def chunk(self, source: Source, index: tuple[int, ...]) -> memoryview:
        """Boxes are contiguous in the tensor, so what a chunk lacks at an edge is its end."""
        region = self.region(index)
        saved = np.zeros(math.prod(self.chunk_shape), self.info.dtype)
        source.read_regions([(self.info, region)], saved[: region.size].view(np.uint8).data)
        with np.errstate(invalid="ignore"):
            made = saved if saved.itemsize == self.dtype.itemsize else saved.astype(self.dtype)
        return made.view(np.uint8).data


class Hierarchy:
    """A `/` in a tensor's name makes a group. Each of a tied tensor's names is an array."""

    def __init__(self, tensors: Sequence[TensorInfo], *, raw: bool, chunk_bytes: int) -> None:
        named = {name: info for info in tensors for name in (info.name, *info.aliases)}
        paths = {name: path_of(name) for name in named}
        taken = {group for path in paths.values() for group in groups_above(path)}
        self.arrays: dict[str, TensorArray] = {}
        for name, info in named.items():
            dtype = _dtypes.named(_dtypes.carrier_of(info.dtype))
            if dtype != info.dtype and not raw:
                dtype = np.dtype(np.float32)
            chunk_shape = box_shape(info.shape, chunk_bytes // dtype.itemsize)
            path = paths[name] + ("%" if paths[name] in taken else "")  # An array has no children.
            self.arrays[path] = TensorArray(info, name, dtype, chunk_shape)

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        """Each group's path, and the names of its children."""
        children: dict[str, dict[str, None]] = {"": {}}
        for path in self.arrays:
            for group, child in zip(groups_above(path), path.split("/"), strict=True):
                children.setdefault(group, {})[child] = None
        return {group: list(names) for group, names in children.items()}


def chunk_name(index: tuple[int, ...]) -> str:
    return ".".join(["c", *map(str, index)])


def group_metadata() -> bytes:
    return dump_json({"zarr_format": 3, "node_type": "group", "attributes": {}})


def path_of(name: str) -> str:
    return "/".join(map(_segment, name.split("/")))


def groups_above(path: str) -> list[str]:
    segments = path.split("/")
    return ["/".join(segments[:count]) for count in range(len(segments))]


def _segment(text: str) -> str:
    """What Zarr or a file system would not take is escaped as in a URL."""
    safe = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", text) or "%2F"
    if len(safe.encode()) <= _MOST_SEGMENT_BYTES:
        return safe
    return f"{safe[:40]}%~{sha256(text.encode())}"
