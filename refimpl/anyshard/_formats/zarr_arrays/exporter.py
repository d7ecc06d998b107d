"""Write a plain Zarr v3 hierarchy, with one array per tensor."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.exporting.staging import staged_folder, write_whole
from anyshard._formats.zarr_arrays.earlier import earlier_files
from anyshard._formats.zarr_arrays.hierarchy import (
    METADATA,
    Hierarchy,
    TensorArray,
    chunk_name,
    group_metadata,
)
from anyshard._sources.problems import refused
from anyshard._storage.codecs import crc32c, crc_bytes
from anyshard._storage.files import sync_directory
from anyshard._threads import share_out

_MOST_DEPTH, _MOST_PATH_BYTES = 500, 3500


def export(job: ExportJob) -> None:
    hierarchy = Hierarchy(job.tensors, raw=job.raw, chunk_bytes=job.batch_bytes)
    arrays = hierarchy.arrays
    for path, array in arrays.items():
        if path.count("/") > _MOST_DEPTH or len(path.encode()) > _MOST_PATH_BYTES:
            raise refused("its name is too long or too deep for a file's path", array.name)
    documents = dict.fromkeys(hierarchy.groups, group_metadata())
    documents |= {path: array.metadata(checksums=True) for path, array in arrays.items()}
    planned = [os.path.join(path, METADATA) for path in documents]
    with staged_folder(job, earlier_files, planned) as folder:
        for path, document in documents.items():
            os.makedirs(os.path.join(folder, path), exist_ok=True)
            write_whole(os.path.join(folder, path, METADATA), document)
        write_chunks(folder, arrays, job)
        for path in documents:
            sync_directory(os.path.join(folder, path))


def write_chunks(folder: str, arrays: Mapping[str, TensorArray], job: ExportJob) -> None:
    meter = job.meter(array.info for array in arrays.values())

    def worker(taken: Iterator[tuple[str, tuple[int, ...]]]) -> None:
        for path, index in taken:
            write_chunk(os.path.join(folder, path), index, arrays[path].chunk(job.source, index))
            meter.advance(arrays[path].region(index).size * arrays[path].info.dtype.itemsize)

    chunks = [(path, index) for path, array in arrays.items() for index in array.indexes()]
    share_out(chunks, worker, job.threads)


def write_chunk(array: str, index: tuple[int, ...], data: memoryview) -> None:
    write_whole(os.path.join(array, chunk_name(index)), data, crc_bytes(crc32c([data])))
