"""The suite's own validator: from the files that an implementation wrote to their content."""

import json
import math
import os
import struct
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import NoReturn

import numcodecs
import numpy as np

from anyshard_conformance import oracle
from anyshard_conformance.content import WIDTHS, carrier, elements, entry, stored_pieces, xor
from anyshard_conformance.encoder import crc, digest, with_crc
from anyshard_conformance.oracle import Json
from anyshard_conformance.resources import schema_fault
from anyshard_conformance.tables import inline

_ZSTD_MAGIC = bytes.fromhex("28b52ffd")


class Breach(Exception):
    """What was written breaks a requirement, which the message names."""


def decode(path: Path, *, schemas: bool = True, replica_crcs: bool = False) -> Json:
    """Check every byte of a checkpoint and of the bases below it, and return its content.

    That also has the root's `version` and `features`, the manifest's `base` and `replaces`, and
    `compressed`: whether each rank that stores anything has a compressed array.

    Args:
        schemas: also check the documents against their schemas, which is slow.
        replica_crcs: the ranks were given their replicas separately, so WRI-5 applies, as does
            the commit's rule for `value_ranks`.
    """
    try:
        return _Decoder(path, schemas).run(replica_crcs)
    except (LookupError, TypeError, ValueError, RuntimeError, struct.error, oracle.Misfit) as error:
        raise Breach(f"the checkpoint is malformed: {error!r} (DOC-3)") from error


def _require(condition: object, message: str) -> None:
    if not condition:
        raise Breach(message)


def _supplied(base: dict[str, Json], listed: Json) -> str:
    """The data of the base's tensor that an entry patches or inherits."""
    theirs = base.get(listed["name"], {})
    is_alike = all(theirs.get(key) == listed[key] for key in ("shape", "dtype"))
    _require(is_alike, f"no base has {listed['name']!r} with its shape and dtype (MOD-8, READ-8)")
    return str(theirs["data"])


def _is_portable(tree: Json, depth: int) -> bool:
    if isinstance(tree, dict | list):
        items = [*tree, *tree.values()] if isinstance(tree, dict) else tree
        return depth > 0 and all(_is_portable(item, depth - 1) for item in items)
    if isinstance(tree, str):
        return tree.encode(errors="replace").decode() == tree
    return not isinstance(tree, Decimal) or math.isfinite(tree)


def _is_one_frame(data: bytes) -> bool:
    """Walk the blocks of a Zstandard frame (RFC 8878), to see that it ends where the data does."""
    flags = data[4]
    is_single_segment = flags >> 5 & 1
    at = 6 - is_single_segment + (is_single_segment, 2, 4, 8)[flags >> 6]
    while at < len(data):
        block = int.from_bytes(data[at : at + 3], "little")
        at += 3 + (1 if block >> 1 & 3 == 1 else block >> 3)
        if block & 1:
            break
    has_dictionary, checksum_bytes = flags & 3, flags & 4
    return data[:4] == _ZSTD_MAGIC and not has_dictionary and at + checksum_bytes == len(data)


class _Decoder:
    def __init__(self, path: Path, schemas: bool) -> None:
        self._path = path
        self._schemas = schemas
        self._may_patch = False
        self._root = self._json("zarr.json", "root", None)
        self._save = self._root["save"]
        self._may_patch = "patch" in self._root["features"]
        self._manifest = self._json(
            f"{self._save}/zarr.json", "manifest", self._root["manifest_sha256"]
        )
        self._declared: dict[str, set[str]] = {}
        self._compresses: defaultdict[str, bool] = defaultdict(bool)  # by the part's folder

    def run(self, replica_crcs: bool) -> Json:
        manifest = self._manifest
        _require(manifest["save"] == self._save, "the manifest names another save (DOC-3)")
        _require(len(manifest["parts"]) == manifest["world_size"], "not one part a rank (DOC-3)")
        parts, pieces = [], defaultdict(list)
        for rank, pinned in enumerate(manifest["parts"]):
            folder = f"{self._save}/rank-{rank:05d}"
            parts.append(part := self._json(f"{folder}/zarr.json", "part", pinned))
            _require((part["save"], part["rank"]) == (self._save, rank), f"{folder} (DOC-3)")
            self._declaration(part["declaration"])
            for name, piece in self._pieces(folder, part):
                pieces[name].append(piece)
        is_idle = manifest.get("value_ranks") and not any(x.get("rank_values") for x in parts)
        _require(not (replica_crcs and is_idle), "`value_ranks` counts no values (COM-12)")
        base = self._base()
        tensors = []
        for each in manifest["tensors"]:
            is_patch = self._is_patch(each)
            if "layout" in each:
                tensor = self._tensor(each, pieces.pop(each["name"], []))
                if is_patch:
                    tensor |= {"data": xor(tensor["data"], _supplied(base, each)), "patch": True}
                self._check_holders(tensor, parts, replica_crcs)
            else:
                tensor = entry(each) | {"data": _supplied(base, each), "inherited": True}
            tensors.append(tensor)
        _require(not pieces, f"pieces of {list(pieces)}, which have no layout (IDX-2, IDX-4)")
        return {
            "world_size": manifest["world_size"],
            "tensors": tensors,
            "optimizers": manifest.get("optimizers", []),
            "values": manifest.get("values", {}),
            "rank_values": self._rank_values(parts),
            "version": self._root["version"],
            "features": self._root["features"],
            "base": manifest.get("base"),
            "replaces": manifest.get("replaces"),
            "compressed": all(self._compresses.values()),
        }

    def _is_patch(self, listed: Json) -> bool:
        if self._root["version"] == "1.0" and not self._may_patch:  # It is an unknown field.
            return False
        is_patch = listed.get("patch", False) is not False
        _require(self._may_patch or not is_patch, "the root does not list `patch` (DOC-5)")
        _require("layout" in listed or not is_patch, "a patch has no layout (MOD-13)")
        return is_patch

    def _tensor(self, listed: Json, pieces: list[Json]) -> Json:
        name, shape = listed["name"], listed["shape"]
        tensor = listed | {"layout": inline(self._manifest, listed["layout"])}
        # Each number is checked before it sizes anything, so that a wild one takes no memory.
        size, stored = math.prod(shape), sum(len(piece["data"]) for piece in pieces)
        _require(size <= stored, f"{name!r} has {size} elements, and {stored} are stored (MOD-9)")
        whole = np.zeros(size, f"V{WIDTHS[listed['dtype']]}")
        times, found = np.zeros(len(whole), int), []
        for piece in pieces:
            _require(piece["dtype"] == listed["dtype"], f"{name!r} has another dtype (IDX-2)")
            intervals: list[Json] = [[] for _ in shape]
            for dim, start, stop in piece["intervals"]:
                _require(start <= stop <= shape[dim], f"an interval of {name!r} (LAY-11)")
                intervals[dim].append([start, stop])
            found.append((piece["rank"], region := {"intervals": intervals, "flat": piece["flat"]}))
            positions = oracle.region_view(shape, region)
            _require(0 < len(positions) == len(piece["data"]), f"a piece of {name!r} (IDX-2)")
            whole[positions] = piece["data"]
            np.add.at(times, positions, 1)
        _require((times == 1).all(), f"{name!r} has its elements {times.tolist()} times (MOD-9)")
        if mesh := tensor["layout"].get("mesh"):
            count = math.prod(axis["size"] for axis in mesh["axes"])
            _require(count <= self._manifest["world_size"], f"the mesh of {name!r} (LAY-1)")
            wanted = sorted(stored_pieces(tensor), key=lambda piece: piece[0])
            _require(found == wanted, f"{name!r} has the pieces {found}, not {wanted} (IDX-3)")
        else:
            ranks = tensor["layout"]["ranks"]
            is_listed = ranks == sorted(ranks) and all(rank in ranks for rank, _ in found)
            _require(is_listed, f"the layout of {name!r} lists the ranks {ranks} (LAY-2, IDX-4)")
            tensor["layout"] = {"regions": [{"rank": rank} | region for rank, region in found]}
        return entry(tensor) | {"layout": tensor["layout"], "data": whole.tobytes().hex()}

    def _check_holders(self, tensor: Json, parts: list[Json], replica_crcs: bool) -> None:
        name, shape, layout = tensor["name"], tensor["shape"], tensor["layout"]
        if "regions" in layout:
            sets = [[region["rank"]] for region in layout["regions"]]
        else:
            sets = oracle.replica_sets(shape, layout)
        for replicas in sets:
            for rank in replicas:
                declared = name in self._declaration(parts[rank]["declaration"])
                _require(declared, f"rank {rank} holds {name!r} and has not declared it (WRI-4)")
                held = oracle.view(shape, layout, rank) if replica_crcs and replicas[1:] else None
                if held is not None and (held >= 0).any():
                    wanted = crc(elements(tensor)[held[held >= 0]].tobytes())
                    _require(
                        parts[rank].get("replica_crcs", {}).get(name) == wanted,
                        f"rank {rank} lacks the replica CRC {wanted} of {name!r} (WRI-5)",
                    )

    def _declaration(self, pinned: str) -> set[str]:
        if pinned not in self._declared:
            body = self._json(f"{self._save}/declaration-{pinned}/zarr.json", "declaration", pinned)
            is_patch = body["version"] != "1.0" and any(x.get("patch") for x in body["tensors"])
            _require("patch" in body["features"] or not is_patch, "undeclared patches (DOC-5)")
            self._declared[pinned] = {tensor["name"] for tensor in body["tensors"]}
        return self._declared[pinned]

    def _pieces(self, folder: str, part: Json) -> Iterator[tuple[str, Json]]:
        if not part["pieces"] and not part["arrays"]:
            return
        index, names = part["index"], part["pieces"]
        key = f"{folder}/{index['name']}"
        metadata = self._json(f"{key}/zarr.json", "index", index["metadata_sha256"])
        lengths = metadata["shape"], metadata["chunk_grid"]["configuration"]["chunk_shape"]
        _require(lengths == ([index["length"]],) * 2, f"{key} has other lengths (ARR-4)")
        numbers = struct.unpack(f"<{index['length']}q", self._bytes(f"{key}/c.0", index["sha256"]))
        _require(min(numbers) >= 0, f"{key} has a negative number (IDX-1)")
        crcs: list[int] = []
        arrays = [self._array(f"{folder}/{each['name']}", each, crcs) for each in part["arrays"]]
        at = 5 * len(names)
        for number, name in enumerate(names):
            array, offset, start, stop, count = numbers[5 * number : 5 * number + 5]
            _require(at + 3 * count <= len(numbers), f"{key} lacks intervals (IDX-1)")
            piece = {
                "rank": part["rank"],
                "dtype": part["arrays"][array]["dtype"],
                "intervals": [numbers[row : row + 3] for row in range(at, at + 3 * count, 3)],
                "flat": [start, stop],
                "data": arrays[array][offset : offset + stop - start],
            }
            yield name, piece
            at += 3 * count
        _require(list(numbers[at:]) == crcs, f"{key} does not end in the chunks' CRCs (IDX-1)")

    def _array(self, key: str, listed: Json, crcs: list[int]) -> Json:
        metadata = self._json(f"{key}/zarr.json", "array", listed["metadata_sha256"])
        sharding, width = metadata["codecs"][0]["configuration"], WIDTHS[listed["dtype"]]
        (length,), (chunk_length,) = metadata["shape"], sharding["chunk_shape"]
        slots, odd = divmod(metadata["chunk_grid"]["configuration"]["chunk_shape"][0], chunk_length)
        _require(not odd and metadata["data_type"] == carrier(listed["dtype"]), f"{key} (ARR-1)")
        fill, is_float = str(metadata["fill_value"]), metadata["data_type"][0] in "fc"
        _require("-" not in fill and (is_float or fill in ("0", "False")), f"{key}: {fill} (LIM-2)")
        chunks = math.ceil(length / chunk_length)
        counts = listed["chunks"], len(listed["objects"])
        _require(counts == (chunks, math.ceil(chunks / slots)), f"{key} is miscounted (DOC-3)")
        compressors = [codec["name"] for codec in sharding["codecs"][1:-1]]
        self._compresses[key.rpartition("/")[0]] |= bool(compressors)
        is_announced = not compressors or "compression" in self._root["features"]
        _require(is_announced, f"{key} is compressed, and the root does not say so (DOC-4)")
        data = b""
        for number, size in enumerate(listed["objects"]):
            file = f"{key}/c.{number}"
            stored = self._bytes(file, None)
            _require(len(stored) == size, f"{file} does not have {size} bytes (COM-6)")
            body, table = stored[: -16 * slots - 4], stored[-16 * slots - 4 :]
            _require(with_crc(table[:-4]) == table, f"{file}: the shard index's CRC (ARR-2)")
            for slot in range(min(slots, chunks - number * slots)):
                offset, count = struct.unpack_from("<QQ", table, 16 * slot)
                _require(offset + count <= len(body), f"{file} lacks chunk {slot} (ARR-2)")
                _require(count <= 2 * chunk_length * width + 1024, f"{file}: a long chunk (ARR-2)")
                payload = body[offset : offset + count - 4]
                _require(body.startswith(with_crc(payload), offset), f"{file}: a CRC (ARR-2)")
                for name in compressors:
                    _require(name != "zstd" or _is_one_frame(payload), f"{file}: a frame (ARR-5)")
                    payload = bytes(numcodecs.get_codec({"id": name}).decode(payload))
                _require(len(payload) == chunk_length * width, f"{file}: a chunk's size (ARR-2)")
                crcs.append(crc(payload))
                data += payload
        _require(not any(data[length * width :]), f"{key} does not end in zeros (ARR-3)")
        return np.frombuffer(data, f"V{width}", length)

    def _rank_values(self, parts: list[Json]) -> list[Json]:
        values: list[Json] = [{} for _ in range(self._manifest.get("value_ranks", 0))]
        for part in parts:
            for each in part.get("rank_values", []):
                belongs = each["rank"] % len(parts) == part["rank"]
                _require(belongs, f"rank {each['rank']}'s values are in another part (DOC-3)")
                values[each["rank"]] = each.get("values", {})
        return values

    def _depth(self) -> int:
        return self._manifest["base"]["depth"] if self._may_patch else int("base" in self._manifest)

    def _base(self) -> dict[str, Json]:
        if not (pin := self._manifest.get("base")):
            _require(not self._may_patch, "the root lists `patch`, and there is no base (DOC-5)")
            return {}
        _require("base" in self._root["features"], "the root does not list `base` (DOC-4)")
        place = os.path.normpath(self._path.resolve() / pin["locator"])
        base = _Decoder(Path(place), self._schemas)
        is_pinned = base._root["manifest_sha256"] == pin["manifest_sha256"]
        _require(is_pinned, f"{place} is not the base that is pinned (READ-4, READ-8)")
        _require(self._depth() == base._depth() + 1, f"the depth above {place} (MOD-8, MOD-14)")
        return {tensor["name"]: tensor for tensor in base.run(False)["tensors"]}

    def _json(self, key: str, kind: str, pinned: str | None) -> Json:
        def refuse(constant: str) -> NoReturn:
            raise Breach(f"{key} has {constant}, which is not JSON (DOC-1)")

        def unique(pairs: list[tuple[str, Json]]) -> Json:
            _require(len(result := dict(pairs)) == len(pairs), f"{key} repeats a key (DOC-1)")
            return result

        def integer(digits: str) -> int:
            _require(digits != "-0" and abs(int(digits)) < 2**53, f"{key} has {digits} (LIM-2)")
            return int(digits)

        text = self._bytes(key, pinned).decode()
        # A schema takes the float 2.0 for an integer, but not a Decimal (DOC-1).
        hooks: Json = {"parse_constant": refuse, "parse_float": Decimal, "parse_int": integer}
        document = json.loads(text, object_pairs_hook=unique, **hooks)
        _require(_is_portable(document, 127), f"{key} is beyond some JSON parsers (LIM-2)")
        _require(type(document["zarr_format"]) is int, f"{key}: its format is no integer (DOC-1)")
        is_array = kind in ("array", "index")
        if self._schemas and (fault := schema_fault(kind, document)):
            raise Breach(f"{key} breaks its schema at {fault} ({'ARR-1' if is_array else 'DOC-2'})")
        if self._schemas and (fault := schema_fault("portable", document)):
            raise Breach(f"{key} is not valid Zarr at {fault} (LIM-2)")
        if is_array:
            return document
        body = document["attributes"]["anyshard"]
        may_patch = self._may_patch if kind == "manifest" else "patch" in body.get("features", ())
        if self._schemas and may_patch and (fault := schema_fault("patch", document)):
            raise Breach(f"{key} breaks the schema of patches at {fault} (DOC-5)")
        return body

    def _bytes(self, key: str, pinned: str | None) -> bytes:
        try:
            with open(f"{self._path}/{key}", "rb") as file:
                data = file.read()
        except OSError as error:
            raise Breach(f"cannot read {key}: {error.strerror}") from None
        _require(pinned in (None, digest(data)), f"{key} does not match its digest (DOC-3)")
        return data
