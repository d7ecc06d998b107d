"""Write a checkpoint that torch.distributed.checkpoint loads, on any number of ranks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from anyshard._devices.host import Scratch
from anyshard._documents.catalog import TensorInfo
from anyshard._documents.tags import TreePath
from anyshard._formats.dcp.items import DATA_SUFFIX, METADATA, files_listed
from anyshard._formats.dcp.state_dict import flat_state
from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.exporting.staging import staged_folder, write_whole
from anyshard._formats.importing.groups import check_members_are_known
from anyshard._formats.pytorch.archive import ArchiveWriter
from anyshard._formats.pytorch.inert import Call, Global, Instance
from anyshard._formats.pytorch.pickling import (
    pickled,
    tensor_call,
    torch_dtype,
    torch_size,
)
from anyshard._formats.pytorch.saving import SmallTensor, with_storages
from anyshard._layout.boxes import box_at, box_shape, grid_indexes, runs
from anyshard._layout.integers import Shape, ceil_div
from anyshard._layout.region import Region, whole
from anyshard._options import Meter
from anyshard._sources.problems import refused
from anyshard._storage.files import sync
from anyshard._threads import map_threads

_PACKAGE = "torch.distributed.checkpoint"
_CHUNK_BYTES = 2**26  # A loading rank reads whole chunks, however little of one it wants.
_NOT_IN_TORCH = ("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz")


class _Zip(NamedTuple):
    """One zip in a data file. A tied tensor's keys all lead to the same."""

    keys: list[str]
    item: Any
    region: Region | None = None  # None for a value

    @property
    def info(self) -> TensorInfo:
        item: TensorInfo | SmallTensor = self.item
        return item if isinstance(item, TensorInfo) else item.info

    @property
    def nbytes(self) -> int:
        return 0 if self.region is None else self.region.size * self.info.dtype.itemsize

    @property
    def offsets(self) -> Shape:
        assert self.region is not None
        return tuple(dim[0][0] if dim else 0 for dim in self.region.intervals)


def export(job: ExportJob) -> None:
    check_members_are_known(job.source.catalog)
    write_folder(job, flat_state(job))


def write_folder(
    job: ExportJob,
    flat: dict[str, tuple[TreePath, Any]],
    beside: Mapping[str, Callable[[str], None]] = MappingProxyType({}),
) -> None:
    """`beside` has, by name, a function to write each file that a format adds to DCP's."""
    files = _dealt(list(_records(flat)), job)
    names = [f"__0_{number}{DATA_SUFFIX}" for number in range(len(files))]
    meter = job.meter(job.tensors)

    def earlier(folder: str) -> list[str]:
        return [*files_listed(folder), *beside]

    with staged_folder(job, earlier, [*names, *beside]) as folder:

        def write(number: int) -> list[int]:
            return _write_file(os.path.join(folder, names[number]), files[number], job, meter)

        lengths = map_threads(write, range(len(files)), job.threads)
        metadata = _metadata(flat, list(zip(names, files, lengths, strict=True)))
        write_whole(os.path.join(folder, METADATA), pickled(metadata))
        for name, write_beside in beside.items():
            write_beside(os.path.join(folder, name))


def _records(flat: dict[str, tuple[TreePath, Any]]) -> Iterator[_Zip]:
    keys_of: dict[str, list[str]] = {}
    for key, (_, item) in flat.items():
        if not isinstance(item, TensorInfo):
            yield _Zip(
                [key], item, whole(item.array.shape) if isinstance(item, SmallTensor) else None
            )
        elif item.name in keys_of:
            keys_of[item.name].append(key)
        elif item.dtype.name in _NOT_IN_TORCH:
            raise refused(f"PyTorch has no {item.dtype}", tensor=item.name)
        else:
            keys_of[item.name] = keys = [key]
            box = box_shape(item.shape, _CHUNK_BYTES // item.dtype.itemsize)
            regions = [box_at(item.shape, box, at) for at in grid_indexes(item.shape, box)]
            yield from (_Zip(keys, item, region) for region in regions or [whole(item.shape)])


def _dealt(records: list[_Zip], job: ExportJob) -> list[list[_Zip]]:
    """Files of about equal size, enough to keep every thread busy."""
    total = sum(record.nbytes for record in records)
    count = max(ceil_div(total, job.max_file_bytes), min(job.threads, total // _CHUNK_BYTES), 1)
    files: dict[int, list[_Zip]] = {}
    before = 0
    for record in records:
        files.setdefault(before * count // (total + 1), []).append(record)
        before += record.nbytes
    return list(files.values())


def _write_file(path: str, records: Sequence[_Zip], job: ExportJob, meter: Meter) -> list[int]:
    """Returns the length of each record."""
    scratch, lengths, end = Scratch(), [], 0

    def batches(info: TensorInfo, region: Region) -> Iterator[memoryview]:
        for part in runs(region, job.batch_bytes // info.dtype.itemsize):
            buffer = scratch.take(part.size * info.dtype.itemsize).data
            job.source.read_regions([(info, part)], buffer)
            yield buffer
            meter.advance(len(buffer))

    with open(path, "xb") as file:
        for record in records:
            archive, (_, item, region) = ArchiveWriter(file.fileno(), end), record
            if region is None:
                _add_value(archive, item)
            else:
                call = tensor_call(region.shape, record.info, record.nbytes)
                archive.add("data.pkl", [pickled(call)])
                is_small = isinstance(item, SmallTensor)
                archive.add("data/0", [item.array.tobytes()] if is_small else batches(item, region))
            archive.add("byteorder", [b"little"])
            archive.add("version", [b"3\n"])
            lengths.append(archive.finish())
            end += lengths[-1]
        sync(file.fileno())
    return lengths


def _add_value(archive: ArchiveWriter, value: Any) -> None:
    pickle, keys = with_storages(value)
    archive.add("data.pkl", [pickle])
    for tensor, key in keys.items():
        assert isinstance(tensor, SmallTensor)
        archive.add(f"data/{key}", [tensor.array.tobytes()])


def _metadata(
    flat: dict[str, tuple[TreePath, Any]], files: Sequence[tuple[str, list[_Zip], list[int]]]
) -> Instance:
    entries: dict[str, Instance] = {}
    places: dict[Instance, Instance] = {}
    for name, records, lengths in files:
        offset = 0
        for record, length in zip(records, lengths, strict=True):
            place = _new(
                "filesystem._StorageInfo", relative_path=name, offset=offset, length=length
            )
            offset += length
            for key in record.keys:
                index = _new("metadata.MetadataIndex", fqn=key, offset=None, index=None)
                places[index] = place
                if record.region is None:
                    entries[key] = _new("metadata.BytesStorageMetadata")
                    continue
                offsets, sizes = torch_size(record.offsets), torch_size(record.region.shape)
                chunks = entries.setdefault(key, _tensor_entry(record.info)).state["chunks"]
                index.state.update(offset=offsets, index=len(chunks))
                chunks.append(_new("metadata.ChunkStorageMetadata", offsets=offsets, sizes=sizes))
    return _new(
        "metadata.Metadata",
        state_dict_metadata={key: entries[key] for key in flat},
        planner_data={key: path for key, (path, _) in flat.items()},
        storage_data=places,
        storage_meta=None,
        version="1.0.0",
    )


def _tensor_entry(info: TensorInfo) -> Instance:
    strided = Call(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Call(Global(f"{_PACKAGE}.metadata", "_MEM_FORMAT_ENCODING"), (0,))
    properties = _new("metadata.TensorProperties")
    properties.state = (torch_dtype(info), strided, False, contiguous, False)
    size = torch_size(info.shape)
    return _new("metadata.TensorStorageMetadata", properties=properties, size=size, chunks=[])


def _new(kind: str, **attributes: Any) -> Instance:
    module, name = kind.split(".")
    return Instance(Global(f"{_PACKAGE}.{module}", name), state=attributes)
