"""Write one rank's file from start to end, reading its payloads in bounded batches."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack

from anyshard._documents.catalog import TensorInfo
from anyshard._dtypes import DType, named
from anyshard._errors import Code, Error
from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.exporting.streaming import write_stream
from anyshard._formats.ruda.wire import CODES, FLOATS, SPELLING, convert, with_gaps
from anyshard._layout.layout import Layout
from anyshard._layout.view import view_on_rank
from anyshard._options import Meter

# How a float is written: in the recorder's precision unless that is native, in that precision
# whatever it is, or as it is. A bare payload is MessagePack already.
CONVERTED, WIDENED, EXACT, BARE = "converted", "widened", "exact", "bare"

_RECORD = "ruda_model::record"
_RUDA_MODEL_VERSION = "0.21.27"  # ruda shows it when a file does not parse, and never checks it.
_MARK = os.urandom(16)  # stands for each payload while the rest is packed


@dataclass(slots=True)
class Payload:
    """On each rank, its part of a tensor. Without one, it is the bare `data`."""

    info: TensorInfo | None
    layout: Layout
    precision: str
    data: bytes = b""


def write_record(
    path: str, item: Any, rank: int, metadata: Mapping[str, str], job: ExportJob, meter: Meter
) -> None:
    packed, leaves = with_gaps(item, _MARK)
    metadata, is_gzip = dict(metadata or _usual_metadata(leaves)), path.endswith(".gz")
    metadata["format"] = re.sub("Mpk(Gz)?", "Mpk" + "Gz" * is_gzip, metadata.get("format", ""))
    recorded = named(FLOATS.get(metadata["float"].rpartition(":")[2].upper(), "float32"))
    kept = (EXACT, BARE, CONVERTED) if "Native" in metadata.get("settings", "") else (EXACT, BARE)
    whole = b"\x83\xa8metadata%b\xa4item%b\xa2_b\x90" % (msgpack.packb(metadata), packed)
    before, *texts = whole.split(msgpack.packb(_MARK))
    frames, known = [], {}
    for leaf, text in zip(leaves, texts, strict=True):
        if (info := leaf.info) is None:
            before += leaf.data + text
            continue
        own = info.name if SPELLING in info.attributes else info.reduction
        if (key := (info.shape, info.dtype, id(leaf.layout), leaf.precision, own)) not in known:
            dtype = info.dtype if leaf.precision in kept or info.dtype.kind in "iub" else recorded
            known[key] = _framing(leaf, rank, dtype)
        start, region, dtype, end = known[key]
        frames.append((before + start, info, region, dtype))
        before = end + text
    write_stream(path, frames, before, job, meter, convert)


def _usual_metadata(leaves: Sequence[Any]) -> dict[str, str]:
    """Full precision, or double where that would round a float64."""
    is_wide = any(each.info.dtype == "float64" for each in leaves if each.precision != EXACT)
    bits, settings = (64, "DoublePrecisionSettings") if is_wide else (32, "FullPrecisionSettings")
    recorder = f"{_RECORD}::file::NamedMpkFileRecorder<{_RECORD}::settings::{settings}>"
    kinds = {"float": f"f{bits}", "int": f"i{bits}", "format": recorder}
    return kinds | {"version": _RUDA_MODEL_VERSION, "settings": settings}


def _framing(payload: Any, rank: int, dtype: DType) -> tuple[bytes, Any, DType, bytes]:
    """What comes before the elements of the rank's region, and what comes after."""
    info, view = payload.info, view_on_rank(payload.info.shape, payload.layout, rank)
    if payload.precision == BARE:
        return b"", view.region, dtype, b""
    if (nbytes := math.prod(view.shape) * dtype.itemsize) >= 2**32:
        cause = "a rank's share is 4 GiB or more, past MessagePack's limit; use more ranks"
        raise Error(Code.LIMIT_EXCEEDED, cause, tensor=info.name)
    size_class = (nbytes >= 2**8) + (nbytes >= 2**16)  # The library packs only whole strings.
    start = b"\x83\xa5bytes" + bytes([0xC4 + size_class]) + nbytes.to_bytes(2**size_class, "big")
    code = (dtype == info.dtype and info.attributes.get(SPELLING)) or CODES[dtype.name]
    rest = msgpack.packb({"shape": view.shape[bool(info.reduction) :], "dtype": code})[1:]
    return start, view.region, dtype, bytes(nbytes - view.region.size * dtype.itemsize) + rest
