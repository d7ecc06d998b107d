"""Write a whole torch.save file, of any size, whose tensors are streamed from a Source."""

from __future__ import annotations

import struct
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from anyshard._devices.host import Scratch
from anyshard._documents.catalog import TensorInfo
from anyshard._dtypes import Array
from anyshard._formats.importing.inventory import children, map_children
from anyshard._formats.pytorch.inert import Instance
from anyshard._formats.pytorch.pickling import pickled, tensor_call
from anyshard._layout.integers import Shape
from anyshard._options import Meter
from anyshard._sources.source import Source, in_batches, nbytes_of
from anyshard._storage.files import sync

ZEROS = ""  # as the name of a part that is not read; no tensor has it

_ALIGNMENT = 64  # as torch.save has it, since DeepSpeed maps these files into memory
_HEADER_BYTES, _FIELD_BYTES, _ZIP64_BYTES = 30, 4, 20
_MOST_PLAIN_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class SmallTensor:
    """A value that PyTorch keeps as a tensor, such as a step count."""

    array: Array

    @property
    def info(self) -> TensorInfo:
        return TensorInfo("", self.array.shape, self.array.dtype, None)


@dataclass(frozen=True, eq=False)
class StreamedTensor:
    """Tensors of the source, end to end. If it is in a file twice, the two share a storage."""

    shape: Shape
    parts: tuple[TensorInfo, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


def streamed_in(content: Any) -> Iterator[StreamedTensor]:
    if isinstance(content, StreamedTensor):
        yield content
    for _, child in children(content):
        yield from streamed_in(child)


def with_storages(content: Any) -> tuple[bytes, dict[StreamedTensor | SmallTensor, str]]:
    """Its pickle, and the key under which that looks for each tensor's bytes."""
    keys: dict[StreamedTensor | SmallTensor, str] = {}

    def as_calls(tree: Any) -> Any:
        if isinstance(tree, SmallTensor | StreamedTensor):
            key = keys.setdefault(tree, str(len(keys)))
            if isinstance(tree, SmallTensor):
                return tensor_call(tree.array.shape, tree.info, tree.array.nbytes, key)
            return tensor_call(tree.shape, tree.parts[0], tree.nbytes, key)
        if isinstance(tree, Instance):
            return replace(tree, state=as_calls(tree.state))
        return map_children(as_calls, tree)

    return pickled(as_calls(content)), keys


def save(path: str, content: Any, source: Source, batch_bytes: int, meter: Meter) -> None:
    def batches(tensor: StreamedTensor) -> Iterator[memoryview]:
        for part in tensor.parts:
            for reads in in_batches([part], batch_bytes):
                buffer = scratch.take(nbytes_of(reads))
                if part.name == ZEROS:
                    buffer.fill(0)
                else:
                    source.read_regions(reads, buffer.data)
                yield buffer.data
                meter.advance(len(buffer))

    def add(record: str, nbytes: int, buffers: Iterable[bytes | memoryview]) -> None:
        entry, is_large = zipfile.ZipInfo(f"archive/{record}"), nbytes > _MOST_PLAIN_BYTES
        header = _HEADER_BYTES + len(entry.filename) + _FIELD_BYTES + _ZIP64_BYTES * is_large
        padding = -(file.tell() + header) % _ALIGNMENT
        entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
        with archive.open(entry, "w", force_zip64=is_large) as target:
            for buffer in buffers:
                target.write(buffer)

    scratch, (pickle, keys) = Scratch(), with_storages(content)
    with open(path, "xb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            for record, data in {
                "data.pkl": pickle,
                "byteorder": b"little",
                "version": b"3\n",
            }.items():
                add(record, len(data), [data])
            for tensor, key in keys.items():
                if isinstance(tensor, SmallTensor):
                    add(f"data/{key}", tensor.array.nbytes, [tensor.array.tobytes()])
                else:
                    add(f"data/{key}", tensor.nbytes, batches(tensor))
        file.flush()
        sync(file.fileno())
