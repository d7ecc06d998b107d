"""Write a plain Zarr v3 hierarchy, with one array per tensor."""

from __future__ import annotations

import os
from collections.abc import Iterator

from anyshard._errors import Code, Error
from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.exporting.staging import staged_folder, write_whole
from anyshard._formats.zarr_arrays.hierarchy import METADATA, Hierarchy, chunk_name, group_metadata
from anyshard._read.documents import current_root
from anyshard._storage.codecs import crc32c, crc_bytes
from anyshard._storage.files import sync_directory
from anyshard._storage.locations import open_store
from anyshard._threads import share_out


def export(job: ExportJob) -> None:
    hierarchy = Hierarchy(job.tensors, raw=job.raw, chunk_bytes=job.batch_bytes)
    arrays = hierarchy.arrays
    meter = job.meter(array.info for array in arrays.values())

    def is_stale(name: str) -> bool:
        return _is_node(job.destination) and _is_plain_node(os.path.join(job.destination, name))

    with staged_folder(job.destination, overwrite=job.overwrite, is_stale=is_stale) as folder:
        documents = dict.fromkeys(hierarchy.groups, group_metadata())
        documents |= {path: array.metadata(checksums=True) for path, array in arrays.items()}
        for path, document in documents.items():
            os.makedirs(os.path.join(folder, path), exist_ok=True)
            write_whole(os.path.join(folder, path, METADATA), document)

        def worker(taken: Iterator[tuple[str, tuple[int, ...]]]) -> None:
            for path, index in taken:
                data = arrays[path].chunk(job.source, index)
                file = os.path.join(folder, path, chunk_name(index))
                write_whole(file, data, crc_bytes(crc32c([data])))
                meter.advance(arrays[path].region(index).size * arrays[path].info.dtype.itemsize)

        chunks = [(path, index) for path, array in arrays.items() for index in array.indexes()]
        share_out(chunks, worker, job.threads)
        for path in documents:
            sync_directory(os.path.join(folder, path))


def _is_node(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, METADATA))


def _is_plain_node(folder: str) -> bool:
    """A checkpoint is a Zarr group too, but no export wrote it."""
    if not _is_node(folder):
        return False
    try:
        current_root(open_store(folder))
    except Error as error:
        return error.code == Code.NOT_A_CHECKPOINT
    return False
