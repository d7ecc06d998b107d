"""The suite's own writer: from a content to the files of a checkpoint.

It uses the freedoms that spec/storage.md gives a writer, so that a reader cannot pass by leaning on
the habits of the reference implementation. It can also put in one fault, behind valid checksums.
"""

import copy
import hashlib
import json
import struct
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numcodecs
from fastcrc import crc32

from anyshard_conformance import oracle
from anyshard_conformance.content import WIDTHS, carrier, elements, entry, stored_pieces
from anyshard_conformance.oracle import Json
from anyshard_conformance.tables import Tables

Files = dict[str, bytes]
# By stage, a function that changes its argument in place or returns new bytes. The stages are the
# names that `_Encoder` passes to `_edit`. Each edit is made once: `part` where that stage first
# comes up, `part_2` the second time, and so on.
Edits = Mapping[str, Callable[[Any], Any]]
T = TypeVar("T")

EMPTY_SLOT = 2**64 - 1
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}
_COMPRESSORS: dict[str, Json] = {
    "zstd": {"level": 3, "checksum": False},
    "blosc": {"cname": "lz4", "clevel": 5, "shuffle": "noshuffle", "typesize": 1, "blocksize": 0},
}


@dataclass(frozen=True)
class Storage:
    """The choices that are a writer's to make."""

    chunk_length: int = 4
    chunks_per_object: int = 2
    compression: str | None = None
    array_per_tensor: bool = False
    scattered: bool = False  # Pieces and chunks go in reverse, and with gaps between them.
    save: str = "s1"


def encode(
    content: Json, storage: Storage | None = None, edits: Edits | None = None, base: Json = None
) -> Files:
    """The files of a checkpoint by key. `base` is the manifest's member of that name.

    A `depth` in it calls for the feature `patch`. Each tensor's `data` is stored as it is, so
    `chains.encode_chain` first takes the XOR.
    """
    return _Encoder(content, storage or Storage(), edits or {}, base).run()


def under(folder: str, files: Files) -> Files:
    return {f"{folder}/{key}": data for key, data in files.items()}


def base_pin(base: Files, locator: str = "../base") -> Json:
    """What a delta's manifest says of that base."""
    root = json.loads(base["zarr.json"])["attributes"]["anyshard"]
    return {"manifest_sha256": root["manifest_sha256"], "locator": locator}


def version_for(features: list[str]) -> str:  # VER-4
    return "1.1" if "patch" in features else "1.0"


def crc(data: bytes) -> int:
    return crc32.iscsi(data)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def with_crc(data: bytes) -> bytes:
    return data + struct.pack("<I", crc(data))


class _Encoder:
    def __init__(self, content: Json, storage: Storage, edits: Edits, base: Json) -> None:
        self._content = content
        self._storage = storage
        self._edits = dict(edits)
        self._times: Counter[str] = Counter()
        self._base = base
        self._files: Files = {}

    def run(self) -> Files:
        save, tensors = self._storage.save, self._content["tensors"]
        features = ["compression"] if self._storage.compression else []
        features += ["patch"] if "depth" in (self._base or {}) else []
        version = version_for(features)
        pieces = self._edit(
            "pieces",
            [
                {"tensor": tensor, "rank": rank, "region": region}
                for tensor in tensors
                for rank, region in stored_pieces(tensor)
            ],
        )
        declared = self._catalog([each for each in tensors if "layout" in each], declaring=True)
        text = self._document("declaration", {"version": version, "features": features} | declared)
        self._files[f"{save}/declaration-{digest(text)}/zarr.json"] = text
        parts = [
            self._part(rank, [piece for piece in pieces if piece["rank"] == rank], digest(text))
            for rank in range(self._content["world_size"])
        ]
        manifest = {"save": save, **self._catalog(tensors), "parts": parts}
        if self._base:
            manifest["base"], features = self._base, [*features, "base"]
        pinned = self._put(f"{save}/zarr.json", self._document("manifest", manifest))
        root = {"version": version, "features": features, "save": save, "manifest_sha256": pinned}
        self._put("zarr.json", self._document("root", root))
        files = self._edit("files", self._files)
        if self._edits:
            raise ValueError(f"no stage is called {min(self._edits)}")
        return files

    def _catalog(self, tensors: list[Json], declaring: bool = False) -> Json:
        tables, entries = Tables(), []
        for tensor in tensors:
            entries.append(entry(tensor))
            if layout := tensor.get("layout"):
                if "regions" in layout:
                    ranks = {rank for rank, _ in stored_pieces(tensor)}
                    layout = {"ranks": [] if declaring else sorted(ranks)}
                entries[-1]["layout"] = tables.position(layout)
            entries[-1] |= {key: tensor[key] for key in ("replica", "patch") if tensor.get(key)}
        optional = tables.members | {
            "optimizers": self._content.get("optimizers"),
            "values": self._content.get("values"),
            "value_ranks": len(self._content.get("rank_values", [])),
        }
        given = {name: value for name, value in optional.items() if value}
        return {"world_size": self._content["world_size"], "tensors": entries, **given}

    def _part(self, rank: int, pieces: list[Json], declaration: str) -> str:
        folder = f"{self._storage.save}/rank-{rank:05d}"
        gap = int(self._storage.scattered)
        pieces = pieces[::-1] if gap else pieces
        packed: dict[tuple[str, str], bytearray] = {}
        rows, intervals = [], []
        for piece in pieces:
            tensor, region = piece["tensor"], piece["region"]
            key = tensor["name" if self._storage.array_per_tensor else "role"], tensor["dtype"]
            width, data = WIDTHS[tensor["dtype"]], packed.setdefault(key, bytearray())
            data += b"\1" * (gap * width)
            mine = [[dim, *each] for dim, some in enumerate(region["intervals"]) for each in some]
            rows.append([list(packed).index(key), len(data) // width, *region["flat"], len(mine)])
            intervals += sorted(mine, key=lambda row: -row[0]) if gap else mine
            data += elements(tensor)[oracle.region_view(tensor["shape"], region)].tobytes()
        crcs: list[int] = []
        body = {
            "save": self._storage.save,
            "rank": rank,
            "declaration": declaration,
            "pieces": [piece["tensor"]["name"] for piece in pieces],
            "arrays": [
                self._array(folder, f"a{number}", dtype, bytes(data), crcs)
                for number, ((_, dtype), data) in enumerate(packed.items())
            ],
        }
        if pieces:
            body["index"] = self._index(
                folder, {"rows": rows, "intervals": intervals, "crcs": crcs}
            )
        if own := [
            {"rank": owner, "values": values}
            for owner, values in enumerate(self._content.get("rank_values", []))
            if values and owner % self._content["world_size"] == rank
        ]:
            body["rank_values"] = own
        return self._put(f"{folder}/zarr.json", self._document("part", body))

    def _array(self, folder: str, name: str, dtype: str, data: bytes, crcs: list[int]) -> Json:
        storage = self._storage
        size, slots = storage.chunk_length * WIDTHS[dtype], storage.chunks_per_object
        payloads = [data[at : at + size].ljust(size, b"\0") for at in range(0, len(data), size)]
        payloads = self._edit("payloads", payloads)
        crcs += map(crc, payloads)
        sizes = []
        for number, first in enumerate(range(0, len(payloads), slots)):
            stored = self._object(payloads[first : first + slots])
            self._files[f"{folder}/{name}/c.{number}"] = stored
            sizes.append(len(stored))
        kind = storage.compression
        middle = [{"name": kind, "configuration": _COMPRESSORS[kind]}] if kind else []
        sharding = {
            "chunk_shape": [storage.chunk_length],
            "codecs": [_BYTES, *middle, _CRC],
            "index_codecs": [_BYTES, _CRC],
            "index_location": "end",
        }
        codec = {"name": "sharding_indexed", "configuration": sharding}
        length = len(data) // WIDTHS[dtype]
        metadata = _metadata(length, storage.chunk_length * slots, carrier(dtype), codec)
        text = self._edit("array_text", _text(self._edit("array", metadata)))
        pinned = self._put(f"{folder}/{name}/zarr.json", text)
        return {
            "name": name,
            "metadata_sha256": pinned,
            "dtype": dtype,
            "chunks": len(payloads),
            "objects": sizes,
        }

    def _object(self, payloads: list[bytes]) -> bytes:
        chunks = self._edit("chunks", [with_crc(self._compressed(each)) for each in payloads])
        slots = [[EMPTY_SLOT, EMPTY_SLOT] for _ in range(self._storage.chunks_per_object)]
        body, numbered = b"", list(enumerate(chunks))
        for slot, chunk in numbered[::-1] if self._storage.scattered else numbered:
            body += b"gap" if self._storage.scattered else b""
            slots[slot] = [len(body), len(chunk)]
            body += chunk
        table = b"".join(struct.pack("<QQ", *slot) for slot in self._edit("slots", slots))
        return body + with_crc(table)

    def _compressed(self, payload: bytes) -> bytes:
        match self._storage.compression:
            case "zstd":
                return bytes(numcodecs.Zstd(level=3).encode(payload))
            case "blosc":
                return bytes(numcodecs.Blosc("lz4", clevel=5, shuffle=0).encode(payload))
        return payload

    def _index(self, folder: str, tables: Json) -> Json:
        tables = self._edit("index", tables)
        numbers = [number for row in tables["rows"] + tables["intervals"] for number in row]
        numbers += tables["crcs"]
        metadata = _metadata(len(numbers), len(numbers), "int64", _BYTES)
        text = self._edit("index_text", _text(self._edit("index_metadata", metadata)))
        data = self._edit("index_bytes", struct.pack(f"<{len(numbers)}q", *numbers))
        return {
            "name": "index",
            "metadata_sha256": self._put(f"{folder}/index/zarr.json", text),
            "length": len(numbers),
            "sha256": self._put(f"{folder}/index/c.0", data),
        }

    def _document(self, kind: str, body: Json) -> bytes:
        attributes = {"anyshard": self._edit(kind, {"document": kind} | body)}
        group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
        return self._edit(f"{kind}_text", _text(group))

    def _put(self, key: str, data: bytes) -> str:
        self._files[key] = data
        return digest(data)

    def _edit(self, stage: str, value: T) -> T:
        self._times[stage] += 1
        stage += f"_{self._times[stage]}" * (self._times[stage] > 1)
        if stage not in self._edits:
            return value
        value = copy.deepcopy(value)
        changed = self._edits.pop(stage)(value)
        return changed if isinstance(changed, bytes) else value  # type: ignore[return-value]


def _metadata(length: int, object_length: int, data_type: str, codec: Json) -> Json:
    zeros: Json = {"bool": False, "complex64": [0, 0], "complex128": [0, 0]}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [length],
        "data_type": data_type,
        "fill_value": zeros.get(data_type, 0),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [object_length]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [codec],
    }


def _text(document: Json) -> bytes:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()
