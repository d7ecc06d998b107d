"""Write one record: its structure first, with gaps, and then its payloads in bounded batches."""

from __future__ import annotations

import gzip
import math
import os
import shutil
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from anyshard._devices.host import Scratch
from anyshard._documents.catalog import TensorInfo
from anyshard._dtypes import DType
from anyshard._errors import Code, Error
from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.ruda.wire import CODES, convert
from anyshard._layout.integers import Shape
from anyshard._layout.region import Region, subrange
from anyshard._options import Meter
from anyshard._sources.problems import refused
from anyshard._storage.files import sync
from anyshard._threads import share_out

_RUDA_MODEL_VERSION = "0.21.27"  # ruda shows it when a file does not parse, and never checks it.


class Payload(NamedTuple):
    """A tensor of `shape` that holds the elements of `region`, and then zeros."""

    info: TensorInfo
    region: Region
    shape: Shape
    is_exact: bool = False  # or else it is converted to the recorder's precision


class _Gap(NamedTuple):
    offset: int
    info: TensorInfo
    region: Region
    dtype: DType


def _payloads_in(tree: Any) -> Iterator[Payload]:
    if isinstance(tree, Payload):
        yield tree
    elif isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _payloads_in(child)


def write_record(path: str, item: Any, job: ExportJob, meter: Meter) -> None:
    """At full precision, or at double precision where that would round a float64."""
    converted = (each.info.dtype for each in _payloads_in(item) if not each.is_exact)
    bits, settings = (64, "Double") if np.dtype("float64") in converted else (32, "Full")
    is_gzip = path.endswith(".gz")
    recorder = f"NamedMpk{'Gz' * is_gzip}FileRecorder"
    settings += "PrecisionSettings"
    metadata = {
        "float": f"f{bits}",
        "int": f"i{bits}",
        "format": f"ruda_model::record::file::{recorder}<ruda_model::record::settings::{settings}>",
        "version": _RUDA_MODEL_VERSION,
        "settings": settings,
    }
    plain = path.removesuffix(".gz")
    with open(plain, "xb+") as file:
        outline = _Outline(file, np.dtype(f"float{bits}"))
        outline.write({"metadata": metadata, "item": item, "_b": []})
        file.flush()
        _fill(plain, outline.gaps, job, meter)
        if not is_gzip:
            sync(file.fileno())
            return
    with open(plain, "rb") as source, open(path, "xb") as target:
        with gzip.GzipFile("", "wb", compresslevel=1, fileobj=target, mtime=0) as compressed:
            shutil.copyfileobj(source, compressed)
        target.flush()
        sync(target.fileno())
    os.remove(plain)


class _Outline:
    def __init__(self, file: BinaryIO, precision: DType) -> None:
        try:
            import msgpack
        except ImportError:
            cause = "writing ruda's records needs msgpack: pip install 'anyshard[formats]'"
            raise refused(cause) from None
        self.gaps: list[_Gap] = []
        self._file, self._precision, self._packer = file, precision, msgpack.Packer()

    def write(self, tree: Any) -> None:
        if isinstance(tree, Payload):
            self._write_tensor(tree)
        elif isinstance(tree, dict):
            self._file.write(self._packer.pack_map_header(len(tree)))
            for key, child in tree.items():
                self._file.write(self._packer.pack(key))
                self.write(child)
        elif isinstance(tree, list):
            self._file.write(self._packer.pack_array_header(len(tree)))
            for child in tree:
                self.write(child)
        else:
            self._file.write(self._packer.pack(tree))

    def _write_tensor(self, payload: Payload) -> None:
        dtype = payload.info.dtype if payload.is_exact else self._precision
        nbytes = math.prod(payload.shape) * dtype.itemsize
        if nbytes >= 2**32:
            cause = "a rank's share is 4 GiB or more, past MessagePack's limit; use more ranks"
            raise Error(Code.LIMIT_EXCEEDED, cause, tensor=payload.info.name)
        size_class = (nbytes >= 2**8) + (nbytes >= 2**16)  # The library packs only whole strings.
        self._file.write(self._packer.pack_map_header(3) + self._packer.pack("bytes"))
        self._file.write(bytes([0xC4 + size_class]) + nbytes.to_bytes(2**size_class, "big"))
        offset = self._file.seek(nbytes, os.SEEK_CUR) - nbytes  # What stays unwritten is zero.
        self.gaps.append(_Gap(offset, payload.info, payload.region, dtype))
        for each in ("shape", payload.shape, "dtype", CODES[dtype.name]):
            self._file.write(self._packer.pack(each))


def _fill(path: str, gaps: Sequence[_Gap], job: ExportJob, meter: Meter) -> None:
    def worker(taken: Iterator[list[_Gap]]) -> None:
        read, widened = Scratch(), Scratch()
        with open(path, "r+b") as file:
            for batch in taken:
                sizes = [gap.region.size * gap.info.dtype.itemsize for gap in batch]
                buffer = read.take(sum(sizes))
                job.source.read_regions([(gap.info, gap.region) for gap in batch], buffer.data)
                for gap, size in zip(batch, sizes, strict=True):
                    data, buffer = buffer[:size], buffer[size:]
                    if gap.dtype != gap.info.dtype:
                        real, data = data, widened.take(gap.region.size * gap.dtype.itemsize)
                        convert(real.view(gap.info.dtype), data.view(gap.dtype))
                    file.seek(gap.offset)
                    file.write(data.data)
                meter.advance(sum(sizes))

    share_out(_batched(gaps, job.batch_bytes), worker, job.threads)


def _batched(gaps: Sequence[_Gap], batch_bytes: int) -> list[list[_Gap]]:
    batches: list[list[_Gap]] = []
    room = 0
    for gap in gaps:
        done, width = 0, gap.dtype.itemsize
        while done < gap.region.size:
            if room < width:
                batches.append([])
                room = batch_bytes
            count = min(gap.region.size - done, room // width)
            part = subrange(gap.region, done, done + count)
            batches[-1].append(gap._replace(offset=gap.offset + done * width, region=part))
            done, room = done + count, room - count * width
    return batches
