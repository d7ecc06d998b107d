"""Write a file in which tensors lie between other bytes, from start to end, in bounded batches."""

from __future__ import annotations

import gzip
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from anyshard._devices.host import Scratch
from anyshard._documents.catalog import TensorInfo
from anyshard._dtypes import Array, DType
from anyshard._formats.exporting.job import ExportJob
from anyshard._layout.region import Region
from anyshard._options import Meter
from anyshard._sources.source import cut_into_batches, nbytes_of
from anyshard._storage.files import sync, write_all

Frame = tuple[bytes, TensorInfo, Region, DType]  # what comes first, and then these elements
Recoder = Callable[[Array, Array], None]


def write_stream(
    path: str, frames: Sequence[Frame], end: bytes, job: ExportJob, meter: Meter, convert: Recoder
) -> None:
    """Gzipped, if the path says so."""
    with open(path, "xb") as file:
        if path.endswith(".gz"):
            with gzip.GzipFile("", "wb", 1, file, mtime=0) as packed:
                for buffers in _batches(frames, end, job, meter, convert):
                    packed.writelines(buffers)
            file.flush()
        else:
            for buffers in _batches(frames, end, job, meter, convert):
                write_all(file.fileno(), buffers)
        sync(file.fileno())


def _batches(
    frames: Sequence[Frame], end: bytes, job: ExportJob, meter: Meter, convert: Recoder
) -> Iterator[list[memoryview | bytes]]:
    read, converted, begun = Scratch(), Scratch(), 0
    casts = {(info.dtype, dtype) for _, info, _, dtype in frames if dtype != info.dtype}
    growth = max((max(new.itemsize // old.itemsize, 1) for old, new in casts), default=0)
    wanted = [(info, region) for _, info, region, _ in frames]
    for batch in cut_into_batches(wanted, job.batch_bytes // max(growth, 1)):
        reads = [(wanted[number][0], part) for number, part in batch]
        buffer = read.take(nbytes := nbytes_of(reads)).data
        job.source.read_regions(reads, buffer)
        buffers, at, room = list[memoryview | bytes](), 0, converted.take(nbytes * growth)
        for number, part in batch:
            while begun <= number:  # Those between have no elements.
                buffers.append(frames[begun][0])
                begun += 1
            _, info, _, dtype = frames[number]
            data = buffer[at : (at := at + part.size * info.dtype.itemsize)]
            if casts and dtype != info.dtype:
                made, room = room[: part.size * dtype.itemsize], room[part.size * dtype.itemsize :]
                convert(np.frombuffer(data, info.dtype), made.view(dtype))
                data = made.data
            buffers.append(data)
        yield buffers
        meter.advance(nbytes)
    yield [*(frame[0] for frame in frames[begun:]), end]
