"""The Zarr metadata of data arrays and indexes (spec/storage.md, "Arrays").

The profile is narrow, and importing zarr takes longer than opening a checkpoint, so this module
writes and reads it directly. The tests hold it against zarr-python and TensorStore.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from anyshard import _dtypes, _limits
from anyshard._documents import envelope
from anyshard._documents.envelope import Object, count, expect_type, invalid, list_of, member
from anyshard._documents.part import ArrayEntry
from anyshard._errors import Code, Error
from anyshard._layout.integers import ceil_div

COMPRESSORS = ("zstd", "blosc")

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC32C = {"name": "crc32c"}
_DOTTED_KEYS = {"name": "default", "configuration": {"separator": "."}}
_MEMBERS = {
    *("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding"),
    *("fill_value", "codecs", "attributes", "dimension_names", "storage_transformers"),
}


@dataclass(frozen=True)
class ArrayMetadata:
    """A one-dimensional sharded array. Lengths are in elements."""

    dtype: _dtypes.DType
    length: int
    chunk_length: int
    chunks_per_object: int
    compressor: str | None

    @cached_property
    def chunk_bytes(self) -> int:
        return self.chunk_length * self.dtype.itemsize

    @property
    def chunks(self) -> int:
        return ceil_div(self.length, self.chunk_length)

    @property
    def objects(self) -> int:
        return ceil_div(self.chunks, self.chunks_per_object)

    def chunks_in(self, number: int) -> range:
        first = number * self.chunks_per_object
        return range(first, min(first + self.chunks_per_object, self.chunks))

    def encode(self) -> bytes:
        compression = [compressor_codec(self.compressor, self.dtype)] if self.compressor else []
        sharding = {
            "chunk_shape": [self.chunk_length],
            "codecs": [_BYTES, *compression, _CRC32C],
            "index_codecs": [_BYTES, _CRC32C],
            "index_location": "end",
        }
        codec = {"name": "sharding_indexed", "configuration": sharding}
        object_length = self.chunk_length * self.chunks_per_object
        return _encode(self.length, _dtypes.carrier_of(self.dtype), object_length, codec)

    @classmethod
    def parse(cls, data: bytes, entry: ArrayEntry) -> ArrayMetadata:  # ARR-1
        length, object_length, codec = _parse(data, _dtypes.carrier_of(entry.dtype))
        sharding = _configuration(codec, "sharding_indexed")
        chunk_length = _only(sharding, "chunk_shape")
        codecs = list_of(sharding, "codecs", dict)
        if object_length % chunk_length:
            raise invalid("the inner chunk does not divide the object")
        if sharding.get("index_location", "end") != "end":
            raise invalid("the shard index must be at the end")
        if _codec_names(list_of(sharding, "index_codecs", dict), 8) != ["bytes", "crc32c"]:
            raise invalid("the shard index's codecs must be bytes and crc32c")
        match _codec_names(codecs, entry.dtype.itemsize):
            case ["bytes", "crc32c"]:
                compressor = None
            case ["bytes", name, "crc32c"] if name in COMPRESSORS:
                compressor = name
                _configuration(codecs[1], name)
            case names:
                raise invalid(f"the codecs {names} are not bytes, zstd or blosc if any, and crc32c")
        metadata = cls(entry.dtype, length, chunk_length, object_length // chunk_length, compressor)
        _limits.check("the size of a chunk", metadata.chunk_bytes, _limits.CHUNK_BYTES)
        _limits.check("chunks per object", metadata.chunks_per_object, _limits.CHUNKS_PER_OBJECT)
        if (metadata.chunks, metadata.objects) != (entry.chunks, len(entry.objects)):  # DOC-3
            raise invalid("its numbers of chunks and objects are not those in the part")
        return metadata


def compressor_codec(name: str, dtype: _dtypes.DType) -> Object:
    """Set for speed. Shuffling groups the exponent bytes, which are what compresses."""
    if name == "zstd":
        return {"name": name, "configuration": {"level": 1, "checksum": False}}
    # In its own choice of 32 KiB blocks, Blosc compresses bfloat16 no better than plain zstd.
    settings = {"cname": "zstd", "clevel": 1, "shuffle": "shuffle", "blocksize": 2**18}
    return {"name": name, "configuration": settings | {"typesize": dtype.itemsize}}


def check_compressor(name: str | None) -> None:
    if name is not None and name not in COMPRESSORS:
        choices = " or ".join(map(repr, COMPRESSORS))
        raise Error(Code.INVALID_ARGUMENT, f"compression is None, {choices}, not {name!r}")


def encode_index_metadata(length: int) -> bytes:
    return _encode(length, "int64", length, _BYTES)


def check_index_metadata(data: bytes, length: int) -> None:  # ARR-4
    found, object_length, codec = _parse(data, "int64")
    if (found, object_length, _codec_names([codec], 8)) != (length, length, ["bytes"]):
        raise invalid(f"the index must be one uncompressed chunk of {length} integers")


def _encode(length: int, carrier: str, object_length: int, codec: Object) -> bytes:
    return envelope.dump_json(
        {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [length],
            "data_type": carrier,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [object_length]}},
            "chunk_key_encoding": _DOTTED_KEYS,
            "fill_value": _zero(carrier),
            "codecs": [codec],
        }
    )


def _zero(carrier: str) -> Any:
    return False if carrier == "bool" else [0, 0] if carrier.startswith("complex") else 0


def _parse(data: bytes, carrier: str) -> tuple[int, int, Object]:
    """The array's length, its object's length, and its one codec."""
    body = expect_type(envelope.parse_json(data), dict, "array metadata")
    envelope.expect_only(body, _MEMBERS, "array metadata")
    expected = {
        "zarr_format": 3,
        "node_type": "array",
        "data_type": carrier,
        "chunk_key_encoding": _DOTTED_KEYS,
        "fill_value": _zero(carrier),
    }
    for name, value in expected.items():
        if body.get(name) != value or isinstance(body[name], bool) != isinstance(value, bool):
            raise invalid(f"{name!r} must be {envelope.dump_json(value).decode()}")
    member(body, "zarr_format", int)  # DOC-1: 3.0 equals 3.
    envelope.optional(body, "attributes", dict)
    codecs = list_of(body, "codecs", dict)
    if len(codecs) != 1 or list_of(body, "storage_transformers", dict):
        raise invalid("the array must have exactly one codec, and no storage transformer")
    grid = _configuration(member(body, "chunk_grid", dict), "regular")
    return _only(body, "shape"), _only(grid, "chunk_shape"), codecs[0]


def _configuration(extension: Object, name: str) -> Object:
    if extension.get("name") != name:
        raise invalid(f"expected {name!r}, not {extension.get('name')!r}")
    return member(extension, "configuration", dict)


def _only(body: Object, name: str) -> int:
    extents = member(body, name, list)
    if len(extents) != 1:
        raise invalid(f"{name!r} must have one dimension")
    return count(extents[0], repr(name), 1)


def _codec_names(codecs: list[Object], itemsize: int) -> list[str]:
    for codec in codecs:
        settings: Object = envelope.optional(codec, "configuration", dict) or {}
        endian = settings.get("endian", "little" if itemsize == 1 else None)
        if codec.get("name") == "bytes" and endian != "little":
            raise invalid("the bytes codec must be little-endian")
    return [member(codec, "name", str) for codec in codecs]
