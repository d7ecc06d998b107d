"""Write one file from start to end, reading its payloads in bounded batches."""

from __future__ import annotations

import gzip
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import msgpack
import numpy as np

from anyshard import _dtypes
from anyshard._devices.host import Scratch
from anyshard._documents.catalog import TensorInfo
from anyshard._dtypes import DType
from anyshard._errors import Code, Error
from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.ruda.placing import CODE_ATTRIBUTE
from anyshard._formats.ruda.wire import CODES, convert, with_gaps
from anyshard._layout.integers import Shape
from anyshard._layout.region import Region
from anyshard._options import Meter
from anyshard._sources.source import cut_into_batches
from anyshard._storage.files import sync, write_all

# How a float is written: in the recorder's precision unless that is native, in that precision
# whatever it is, or as it is. A bare payload is MessagePack already.
CONVERTED, WIDENED, EXACT, BARE = "converted", "widened", "exact", "bare"

_RUDA_MODEL_VERSION = "0.21.27"  # ruda shows it when a file does not parse, and never checks it.
_MARK = os.urandom(16)  # stands for each payload while the rest is packed


@dataclass(slots=True)
class Payload:
    """A tensor of `shape` that holds the elements of `region`, and then zeros."""

    info: TensorInfo
    region: Region
    shape: Shape
    precision: str


def write_record(
    path: str, item: Any, metadata: Mapping[str, str] | None, job: ExportJob, meter: Meter
) -> None:
    packed, leaves = with_gaps(item, _MARK)
    metadata = dict(metadata or _usual_metadata(leaves))
    if "format" in metadata:
        recorder = "NamedMpk" + "Gz" * path.endswith(".gz")
        metadata["format"] = re.sub("NamedMpk(Gz)?", recorder, metadata["format"])
    bits = re.search("16|32|64|$", metadata["float"][-2:])
    recorded = _dtypes.named(f"float{(bits and bits[0]) or 32}")
    is_native = "Native" in metadata.get("settings", "")
    head = msgpack.packb({"metadata": metadata, "item": None, "_b": []}).removesuffix(
        b"\xc0\xa2_b\x90"
    )
    texts = (head + packed + b"\xa2_b\x90").split(msgpack.packb(_MARK))

    payloads: list[tuple[Payload, DType, bytes]] = []  # each with what comes before it
    before = texts[0]
    for leaf, text in zip(leaves, texts[1:], strict=True):
        if isinstance(leaf, Packed):
            before += leaf.data + text
            continue
        dtype, start, end = leaf.info.dtype, b"", b""
        if leaf.precision != BARE:
            is_kept = leaf.precision == EXACT or (is_native and leaf.precision == CONVERTED)
            dtype = dtype if is_kept or dtype.kind in "iub" else recorded
            code = leaf.info.attributes.get(CODE_ATTRIBUTE) if dtype is leaf.info.dtype else None
            start, end = _around(leaf.shape, leaf.region.size, dtype, code and msgpack.packb(code))
        if not start and leaf.precision != BARE:
            cause = "a rank's share is 4 GiB or more, past MessagePack's limit; use more ranks"
            raise Error(Code.LIMIT_EXCEEDED, cause, tensor=leaf.info.name)
        if leaf.region.size:
            payloads.append((leaf, dtype, before + start))
        before = (b"" if leaf.region.size else before + start) + end + text

    with open(path, "xb") as file:
        with ExitStack() as stack:
            write: Callable[[Sequence[Any]], None] = partial(write_all, file.fileno())
            if path.endswith(".gz"):
                write = stack.enter_context(gzip.GzipFile("", "wb", 1, file, mtime=0)).writelines
            for buffers in _batches(payloads, job, meter):
                write(buffers)
            write([before])
        file.flush()
        sync(file.fileno())


@dataclass(slots=True)
class Packed:
    """A value that is MessagePack already."""

    data: bytes


def _usual_metadata(leaves: Sequence[Any]) -> dict[str, str]:
    """Full precision, or double where that would round a float64."""
    dtypes = {each.info.dtype.name for each in leaves if each.precision != EXACT}
    bits, settings = (64, "Double") if "float64" in dtypes else (32, "Full")
    settings += "PrecisionSettings"
    recorder = f"NamedMpkFileRecorder<ruda_model::record::settings::{settings}>"
    kinds = {
        "float": f"f{bits}",
        "int": f"i{bits}",
        "format": f"ruda_model::record::file::{recorder}",
    }
    return kinds | {"version": _RUDA_MODEL_VERSION, "settings": settings}


@lru_cache(maxsize=4096)
def _around(shape: Shape, size: int, dtype: DType, code: bytes | None) -> tuple[bytes, bytes]:
    """What comes before a tensor's `size` elements, and after. Nothing, if it is too large."""
    if (nbytes := math.prod(shape) * dtype.itemsize) >= 2**32:
        return b"", b""
    size_class = (nbytes >= 2**8) + (nbytes >= 2**16)  # The library packs only whole strings.
    start = b"\x83\xa5bytes" + bytes([0xC4 + size_class]) + nbytes.to_bytes(2**size_class, "big")
    end = b"\xa5shape" + msgpack.packb(shape) + b"\xa5dtype"
    end += code or msgpack.packb(CODES[dtype.name])
    return start, bytes(nbytes - size * dtype.itemsize) + end


def _batches(
    payloads: Sequence[tuple[Payload, DType, bytes]], job: ExportJob, meter: Meter
) -> Iterator[list[Any]]:
    read, widened, begun = Scratch(), Scratch(), -1
    growth = max(
        (dtype.itemsize // each.info.dtype.itemsize for each, dtype, _ in payloads), default=1
    )
    reads = [(each.info, each.region) for each, _, _ in payloads]
    for batch in cut_into_batches(reads, job.batch_bytes // max(growth, 1)):
        sizes = [part.size * reads[number][0].dtype.itemsize for number, part in batch]
        buffer, room = (
            read.take(sum(sizes)).data,
            widened.take(sum(sizes) * growth * (growth > 1) or sum(sizes)),
        )
        job.source.read_regions([(reads[number][0], part) for number, part in batch], buffer)
        buffers, at = [], 0
        for (number, part), size in zip(batch, sizes, strict=True):
            (payload, dtype, before), data = payloads[number], buffer[at : at + size]
            if dtype != payload.info.dtype:
                made, room = room[: part.size * dtype.itemsize], room[part.size * dtype.itemsize :]
                convert(np.frombuffer(data, payload.info.dtype), made.view(dtype))
                data = made.data
            buffers += [data] if number == begun else [before, data]
            at, begun = at + size, number
        yield buffers
        meter.advance(at)
