"""Orbax's Zarr arrays as a Source.

A chunk is a compressed shard, which decodes only as a whole. So each thread keeps the chunks of
its last read, and threads that want the same chunk share it.
"""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from anyshard import _dtypes, _limits
from anyshard._devices.host import run_copy
from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._errors import Code, Error, blame
from anyshard._formats.importing.claims import CHUNKS, check_claim
from anyshard._formats.importing.file_source import MOST_VALUE_BYTES, FileSource, StoredTensor
from anyshard._formats.importing.markers import is_inside
from anyshard._layout.copies import Placement, packed_placement, plan_copies
from anyshard._layout.integers import Shape, as_shape, ceil_div
from anyshard._layout.region import Box, Region, products
from anyshard._sources.problems import malformed, unsupported
from anyshard._sources.source import Read
from anyshard._storage.versions import current_versions

_LARGE_CHUNK_BYTES = 2**24


@dataclass(frozen=True, eq=False, kw_only=True)
class ChunkedTensor(StoredTensor):
    folder: str
    store: Any  # a tensorstore.TensorStore
    chunk_shape: Shape
    files_behind: Callable[[Box], list[str]]  # those that must not change under a chunk's read

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * self.dtype.itemsize

    def read(self) -> _dtypes.Array:
        _limits.check("the size of a tensor in a value", self.nbytes, MOST_VALUE_BYTES)
        everything = self.decode(tuple((0, extent) for extent in self.shape))
        return everything.view(self.dtype).reshape(self.shape)

    def decode(self, box: Box) -> _dtypes.Array:
        with _reading(self.folder):
            if self.chunk_bytes > _LARGE_CHUNK_BYTES:
                # TensorStore aborts the process where it cannot allocate. NumPy raises.
                np.empty(self.chunk_bytes, np.uint8)
            array = self.store[tuple(slice(*span) for span in box)].read(order="C").result()
        for file in self.files_behind(box):  # A chunk that is deleted meanwhile reads as zeros.
            current_versions().check(file)
        flat: _dtypes.Array = array.reshape(-1).view(np.uint8)
        return flat

    def chunks_over(self, region: Region) -> list[Box]:
        boxes: dict[Box, None] = {}
        for intervals in products(region):
            spans = [
                [
                    (at, min(at + step, extent))
                    for start, stop in dim
                    for at in range(start - start % step, stop, step)
                ]
                for dim, step, extent in zip(intervals, self.chunk_shape, self.shape, strict=True)
            ]
            boxes |= dict.fromkeys(product(*spans))
        return list(boxes)


class ArrayOpener:
    def __init__(self, folder: str, *, ocdbt: bool, zarr3: bool, every_chunk: bool) -> None:
        """`every_chunk`: whether chunks of zeros were stored too, so that none may be absent."""
        try:
            import tensorstore
        except ImportError:
            cause = "reading Orbax needs TensorStore: pip install 'anyshard[formats]'"
            raise unsupported(cause, file=folder) from None
        self._tensorstore, self._folder, self._ocdbt = tensorstore, folder, ocdbt
        self._chunks = 0
        current_versions().note_folder(folder)
        # This cache is for OCDBT's index, which would otherwise be read again for every chunk.
        self._context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": 2**23}})
        self._spec: dict[str, Any] = {
            "driver": "zarr3" if zarr3 else "zarr",
            "fill_missing_data_reads": not every_chunk,
        }

    def open(self, name: str) -> ChunkedTensor:
        if not is_inside(name):
            raise malformed("its name leads outside the folder", tensor=name)
        files = {"driver": "file", "path": os.path.join(self._folder, "")}
        keys: dict[str, Any] = {**files, "path": os.path.join(self._folder, name, "")}
        if self._ocdbt:
            keys = {"driver": "ocdbt", "base": files, "path": f"{name}/"}
            keys["cache_pool"] = "cache_pool#index"
        with blame(tensor=name), _reading(self._folder):
            spec = self._spec | {"kvstore": keys}
            store = self._tensorstore.open(spec, read=True, context=self._context).result()
            if store.dtype.name not in _dtypes.NAMES:
                raise unsupported(f"dtype {store.dtype.name} is not supported")
            tensor = ChunkedTensor(
                as_shape(store.shape),
                _dtypes.named(store.dtype.name),
                (),
                folder=self._folder,
                store=store,
                chunk_shape=as_shape(store.chunk_layout.read_chunk.shape or ()),
                files_behind=partial(
                    self._files_behind, name, store.chunk_layout.write_chunk.shape
                ),
            )
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            _limits.check("a chunk's size, which must fit in memory,", tensor.chunk_bytes, memory)
            self._chunks += math.prod(map(ceil_div, tensor.shape, tensor.chunk_shape))
            check_claim(CHUNKS, self._chunks)
        return tensor

    def _files_behind(self, name: str, file_shape: Any, box: Box) -> list[str]:
        """OCDBT's other files never change, and one that is missing is an error."""
        if self._ocdbt:
            return [os.path.join(self._folder, "manifest.ocdbt")]
        index = [str(at // step) for (at, _), step in zip(box, file_shape or (), strict=True)]
        if self._spec["driver"] == "zarr3":
            keys = ["zarr.json", "/".join(["c", *index])]
        else:
            keys = [".zarray", ".".join(index) or "0"]
        return [os.path.join(self._folder, name, key) for key in keys]


class OrbaxSource:
    def __init__(self, catalog: Catalog, tensors: Mapping[str, StoredTensor]) -> None:
        self.catalog = catalog
        self.versions = current_versions()
        self._tensors = tensors
        self._decoded: WeakValueDictionary[tuple[str, Box], _dtypes.Array] = WeakValueDictionary()
        self._one_at_a_time = threading.Lock()
        self._own = threading.local()
        self._aggregated = FileSource(catalog, {n: each.pieces for n, each in tensors.items()})

    def read_regions(self, reads: Sequence[Read], buffer: memoryview) -> None:
        target, offset = np.asarray(buffer), 0
        for info, region in reads:
            start, offset = offset, offset + region.size * info.dtype.itemsize
            if not isinstance(self._tensors[info.name], ChunkedTensor):
                self._aggregated.read_regions([(info, region)], buffer[start:offset])
                continue
            with self.versions.watching(), blame(tensor=info.name):
                self._read(info.name, packed_placement(region, info.dtype.itemsize, start), target)

    def explicit_pieces(self, info: TensorInfo) -> Sequence[tuple[int, Region]]:
        return ()  # Every tensor has a layout.

    def rank_values(self, rank: int) -> Mapping[str, Any]:
        return {}

    def _read(self, name: str, wanted: Placement, target: _dtypes.Array) -> None:
        tensor = self._tensors[name]
        assert isinstance(tensor, ChunkedTensor)
        boxes, itemsize = tensor.chunks_over(wanted.region), tensor.dtype.itemsize
        self._own.held = [self._decoded.get((name, box)) for box in boxes]  # The others can go.
        for box in boxes:
            with self._one_at_a_time if tensor.chunk_bytes > _LARGE_CHUNK_BYTES else nullcontext():
                if (chunk := self._decoded.get((name, box))) is None:
                    self._decoded[name, box] = chunk = tensor.decode(box)
            self._own.held.append(chunk)
            for copy in plan_copies(packed_placement(Region(box), itemsize), wanted, itemsize):
                run_copy(chunk, target, copy)


@contextmanager
def _reading(folder: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError, OSError, MemoryError) as error:
        cause = str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0]
        code = Code.MISSING_OBJECT if cause.startswith("NOT_FOUND") else Code.CORRUPT
        raise Error(code, f"TensorStore cannot read it: {cause:.500}", file=folder) from None
