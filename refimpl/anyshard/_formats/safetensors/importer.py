"""Read safetensors: one file, or a Hugging Face folder with an index.

The header is parsed here because the library's NumPy reader has no bfloat16 or float8, and maps
whole files where an import has to stream. The tests hold both directions against the library.
"""

from __future__ import annotations

import os
import re
from typing import Any

from anyshard import _dtypes
from anyshard._documents.catalog import Catalog, TensorInfo, everywhere
from anyshard._documents.envelope import Object, expect_type, invalid, list_of, member, parse_json
from anyshard._documents.packed import fp4_attributes
from anyshard._errors import blame, list_some
from anyshard._formats.huggingface.folder import check_listed, config_values, read_weight_map
from anyshard._formats.importing.file_source import FilePiece, FileSource
from anyshard._formats.importing.markers import names_in
from anyshard._layout.copies import packed_placement
from anyshard._layout.integers import as_shape
from anyshard._layout.region import whole
from anyshard._sources.problems import as_source, malformed, unsupported
from anyshard._storage import files

SUFFIX, INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
METADATA_VALUE = "safetensors_metadata"  # the value that keeps a file's __metadata__
DTYPES = {
    "BOOL": "bool",
    **{
        f"{kind[0].upper()}{bits}": f"{kind}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
FP4_CODE = "F4"  # Its shapes count numbers, and ours count bytes.

_MOST_HEADER_BYTES = 100_000_000  # as in the library
_USUAL_NAMES = (f"model{SUFFIX}", f"model{INDEX_SUFFIX}")
_SHARD = re.compile(r"[0-9]-of-[0-9]+\.safetensors$")
_LAYOUT = everywhere(1)

Header = dict[str, tuple[TensorInfo, FilePiece]]


def recognises(path: str) -> bool:
    if os.path.isdir(path):
        return any(name.endswith((SUFFIX, INDEX_SUFFIX)) for name in names_in(path))
    if path.endswith((SUFFIX, INDEX_SUFFIX)):
        return True
    with files.opened(path) as (descriptor, _):  # The Hugging Face cache names files by hash.
        return os.pread(descriptor, 2, 8) == b'{"'


def open_source(path: str) -> FileSource:
    values: dict[str, Any] = {}
    if os.path.isdir(path):
        path, values = _entry_point(path), config_values(path)
    tensors, metadata = _read_index(path) if path.endswith(".json") else read_header(path)
    catalog = Catalog(
        1,
        {name: info for name, (info, _) in tensors.items()},
        values=values | ({METADATA_VALUE: metadata} if metadata else {}),
    )
    return FileSource(catalog, {name: [piece] for name, (_, piece) in tensors.items()})


def read_header(path: str) -> tuple[Header, dict[str, str]]:
    """The file's tensors, in the order of their bytes, and its metadata."""
    with as_source(path), files.opened(path) as (descriptor, size):
        length = int.from_bytes(os.pread(descriptor, 8, 0), "little")
        if size < 8 or length > min(size - 8, _MOST_HEADER_BYTES):
            raise invalid("it is cut short, or not safetensors")
        header = expect_type(parse_json(os.pread(descriptor, length, 8)), dict, "the header")
        metadata: Object = expect_type(
            header.pop("__metadata__", None) or {}, dict, "'__metadata__'"
        )
        entries = []
        for name, body in header.items():
            with blame(tensor=name):
                entries.append(_parse_entry(name, expect_type(body, dict, "its entry")))
        tensors, end = {}, 0
        for start, info in sorted(entries, key=lambda entry: (entry[0], entry[1].nbytes)):
            with blame(tensor=info.name):
                if start != end:
                    raise invalid(
                        f"its bytes start at {start}, and the tensor before ends at {end}"
                    )
                end += info.nbytes
                if 8 + length + end > size:
                    raise invalid(f"the file is cut short, at {size:,} bytes")
            placement = packed_placement(whole(info.shape), info.dtype.itemsize, 8 + length + start)
            tensors[info.name] = info, FilePiece(path, placement)
        if 8 + length + end != size:
            raise invalid(f"{size - 8 - length - end:,} bytes follow the last tensor")
        return tensors, {
            key: expect_type(value, str, f"metadata {key!r}") for key, value in metadata.items()
        }


def _parse_entry(name: str, body: Object) -> tuple[int, TensorInfo]:
    code = member(body, "dtype", str)
    if code not in DTYPES and code != FP4_CODE:
        raise unsupported(f"dtype {code!r} is not supported")
    shape = as_shape(member(body, "shape", list))
    if code != FP4_CODE:
        info = TensorInfo(name, shape, _dtypes.named(DTYPES[code]), _LAYOUT)
    elif shape and not shape[-1] % 2:
        words = (*shape[:-1], shape[-1] // 2)
        label = fp4_attributes(name, words)
        info = TensorInfo(name, words, _dtypes.named("uint8"), _LAYOUT, attributes=label)
    else:
        raise unsupported(f"its rows do not fill whole bytes, since it is {code} {shape}")
    offsets = list_of(body, "data_offsets", int, required=True)
    if len(offsets) != 2 or offsets[1] - offsets[0] != info.nbytes:
        raise invalid(f"offsets {offsets} do not span the {info.nbytes:,} bytes of {code} {shape}")
    return offsets[0], info


def _entry_point(folder: str) -> str:
    names = [name for name in names_in(folder) if name.endswith((SUFFIX, INDEX_SUFFIX))]
    found = [name for name in names if not _SHARD.search(name)]
    usual = [name for name in found if name in _USUAL_NAMES]
    if len(usual) == 1:  # as beside an adapter, or a copy for another library
        found = usual
    if len(found) > 1:
        raise malformed(f"it holds {list_some(found)}; name the one to import", file=folder)
    if not found:
        raise malformed(f"it has no *{INDEX_SUFFIX if names else SUFFIX} file", file=folder)
    return os.path.join(folder, found[0])


def _read_index(path: str) -> tuple[Header, dict[str, str]]:
    with as_source(path):
        places = read_weight_map(path)
        tensors: Header = {}
        metadata: dict[str, str] = {}
        for file in sorted(set(places.values())):
            held, own_metadata = read_header(os.path.join(os.path.dirname(path), file))
            if twice := held.keys() & tensors.keys():
                raise malformed(f"it is in {file} and in another file", tensor=min(twice))
            tensors |= held
            metadata = own_metadata | metadata
        check_listed(places, tensors)
        return tensors, metadata
