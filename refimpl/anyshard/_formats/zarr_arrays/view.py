"""A read-only Zarr store whose chunks are read from a checkpoint when they are asked for."""

from __future__ import annotations

import asyncio
import builtins
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from anyshard._errors import Code, Error
from anyshard._formats.zarr_arrays.hierarchy import METADATA, Hierarchy, chunk_name, group_metadata
from anyshard._options import BATCH_BYTES
from anyshard._read.save_reader import SaveReader
from anyshard._sources.source import Source
from anyshard._storage.locations import Location, open_store


class CheckpointView(Store):
    """From `anyshard.zarr_view`. It pickles as its path and save id, so Dask can send it."""

    supports_writes = False
    supports_deletes = False
    supports_listing = True

    def __init__(self, path: Location, base: Location | None, raw: bool) -> None:
        super().__init__(read_only=True)
        reader = SaveReader(open_store(path), base=base)
        base_reader = reader.base()
        base = base_reader.store.location if base_reader else None
        self._identity = (reader.store.location, base, reader.root.save_id, raw)
        self._opened = _with_hierarchy(reader, raw)

    @cached_property
    def _opened(self) -> tuple[Source, Hierarchy]:
        return _reopened(*self._identity)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_opened"}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CheckpointView) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"anyshard.zarr_view({self._identity[0]!r})"

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if not await self.exists(key):
            return None
        data = await asyncio.to_thread(self._value, key)
        return prototype.buffer.from_bytes(data[_as_slice(byte_range, len(data))])

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> builtins.list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, at) for key, at in key_ranges))

    async def exists(self, key: str) -> bool:
        hierarchy, (path, _, name) = self._opened[1], key.rpartition("/")
        if path in hierarchy.arrays:
            return name == METADATA or hierarchy.arrays[path].index_of(name) is not None
        return name == METADATA and path in hierarchy.groups

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        hierarchy = self._opened[1]
        for path in (*hierarchy.groups, *hierarchy.arrays):
            folder = f"{path}/".lstrip("/")
            if folder.startswith(prefix) or prefix.startswith(folder):
                for name in self._files(path):
                    if (folder + name).startswith(prefix):
                        yield folder + name

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        path = prefix.strip("/")
        for name in (*self._files(path), *self._opened[1].groups.get(path, ())):
            yield name

    def _files(self, path: str) -> Iterator[str]:
        hierarchy = self._opened[1]
        if path in hierarchy.groups or path in hierarchy.arrays:
            yield METADATA
        if path in hierarchy.arrays:
            yield from map(chunk_name, hierarchy.arrays[path].indexes())

    def _value(self, key: str) -> Any:
        (source, hierarchy), (path, _, name) = self._opened, key.rpartition("/")
        if path not in hierarchy.arrays:
            return group_metadata()
        array = hierarchy.arrays[path]
        index = array.index_of(name)
        return array.metadata(checksums=False) if index is None else array.chunk(source, index)


def _with_hierarchy(reader: SaveReader, raw: bool) -> tuple[Source, Hierarchy]:
    tensors = list(reader.catalog.tensors.values())
    return reader, Hierarchy(tensors, raw=raw, chunk_bytes=BATCH_BYTES)


@lru_cache(maxsize=8)  # A worker is sent the view again with every task.
def _reopened(path: str, base: str | None, save_id: str, raw: bool) -> tuple[Source, Hierarchy]:
    reader = SaveReader(open_store(path), base=base)
    if reader.root.save_id != save_id:  # CORE-7
        cause = f"the committed save is {reader.root.save_id}, not {save_id}"
        raise Error(Code.CONFLICT, cause, file=path)
    return _with_hierarchy(reader, raw)


def _as_slice(request: ByteRequest | None, length: int) -> slice:
    if request is None:
        return slice(None)
    if isinstance(request, RangeByteRequest):
        return slice(request.start, request.end)
    if isinstance(request, OffsetByteRequest):
        return slice(request.offset, None)
    return slice(max(length - request.suffix, 0), None)
