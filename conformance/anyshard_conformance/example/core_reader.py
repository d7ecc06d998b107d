"""A complete core reader of anyshard checkpoints, to read beside spec/core-reader.md and to copy.

It needs only zarr, NumPy and the standard library. `read_tensor` is the reader. `serve` is the
few lines that let the conformance suite drive it:

    anyshard-conformance run --impl "python core_reader.py"
"""

import hashlib
import json
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

FEATURES = ["compression"]  # The Zarr library decompresses.
SAVE_ID = r"[0-9a-z][0-9a-z_-]{0,63}"
ARRAY_NAME = r"(?!zarr\.json\Z)[a-z][0-9a-z_.-]{0,127}"


class Refusal(Exception):
    """Raised with one of the spec's error codes, and a message."""


def read_tensor(location: Path, name: str) -> tuple[str, NDArray[Any]]:
    """The tensor's dtype, and its elements in the Zarr data type that carries that dtype."""
    root = read_root(location)  # CORE-7: read once, so all that follows is of one save.
    save = location / checked_name(root["save"], SAVE_ID)
    manifest = read_document(save, root["manifest_sha256"])
    tensor = find_tensor(manifest, name)
    shape, size = tensor["shape"], math.prod(tensor["shape"])

    elements = np.zeros(size, carrier(tensor["dtype"]))
    written = np.zeros(size, bool)
    for rank in range(manifest["world_size"]):
        folder = save / f"rank-{rank:05d}"
        part = read_document(folder, manifest["parts"][rank])
        if tensor["name"] not in part["pieces"]:
            continue
        for owner, array, crcs, offset, flat, intervals in read_index(folder, part):
            if owner != tensor["name"]:
                continue
            if array["dtype"] != tensor["dtype"]:
                raise Refusal("invalid_document", f"{folder}: {name} is in an array of other dtype")
            positions = positions_of(shape, intervals, flat)
            if written[positions].any() or len(np.unique(positions)) < len(positions):
                raise Refusal("overlap", f"{folder}: elements of {name} are stored twice")  # CORE-5
            written[positions] = True
            elements[positions] = read_elements(folder, array, crcs, offset, len(positions))
    if not written.all():  # CORE-5
        raise Refusal("gap", f"{location}: no piece has element {written.argmin()} of {name}")
    return tensor["dtype"], elements.reshape(shape)


def read_root(location: Path) -> Any:
    if not (location / "zarr.json").is_file():  # CORE-1
        raise Refusal("not_a_checkpoint" if location.exists() else "not_found", str(location))
    document = json.loads((location / "zarr.json").read_text("utf-8"))
    match document:
        case {"attributes": {"anyshard": {"document": "root"} as root}}:
            if not root["version"].startswith("1."):  # VER-1
                raise Refusal("unsupported_version", f"version {root['version']}, not 1.x")
            if unknown := set(root["features"]) - set(FEATURES):  # VER-2
                raise Refusal("unsupported_feature", ", ".join(sorted(unknown)))
            return root
    raise Refusal("not_a_checkpoint", f"{location}/zarr.json is not a root")  # CORE-1


def find_tensor(manifest: Any, name: str) -> Any:
    for tensor in manifest["tensors"]:
        if name == tensor["name"] or name in tensor.get("aliases", []):
            return tensor
    raise Refusal("unknown_tensor", name)  # CORE-8


def read_index(folder: Path, part: Any) -> Iterator[tuple[Any, ...]]:
    """Each piece's tensor, array, that array's CRCs, offset, flat range and intervals."""
    index = folder / checked_name(part["index"]["name"], ARRAY_NAME)
    numbers = np.frombuffer(read_object(index / "c.0", part["index"]["sha256"]), "<i8")
    rows = numbers[: 5 * len(part["pieces"])].reshape(len(part["pieces"]), 5)
    intervals = numbers[rows.size :][: 3 * sum(rows[:, 4].tolist())].reshape(-1, 3)
    crcs = numbers[rows.size + intervals.size :]
    firsts = np.cumsum([0] + [array["chunks"] for array in part["arrays"]])
    if (numbers < 0).any() or len(crcs) != firsts[-1]:  # CORE-9
        raise Refusal("invalid_document", f"{index} is not the three tables")
    for name, (n, offset, start, stop, count) in zip(part["pieces"], rows.tolist(), strict=True):
        mine, intervals = intervals[:count].tolist(), intervals[count:]
        yield name, part["arrays"][n], crcs[firsts[n] : firsts[n + 1]], offset, (start, stop), mine


def positions_of(shape: list[int], intervals: Any, flat: tuple[int, int]) -> NDArray[np.int64]:
    """Where a region's elements are in the flattened tensor, in the region's order."""
    indices: list[list[int]] = [[] for _ in shape]
    for dim, start, stop in intervals:
        if not start <= stop <= shape[dim]:  # CORE-9
            raise Refusal("invalid_document", f"[{start}, {stop}) is outside the shape {shape}")
        indices[dim] += range(start, stop)
    positions = np.zeros((), np.int64)
    for extent, along in zip(shape, indices, strict=True):
        positions = positions[..., None] * extent + np.array(along, np.int64)
    if not flat[0] <= flat[1] <= positions.size:  # CORE-9
        raise Refusal("invalid_document", f"the flat range {flat} is outside its intervals")
    return positions.ravel()[flat[0] : flat[1]]


def read_elements(folder: Path, entry: Any, crcs: Any, offset: int, count: int) -> NDArray[Any]:
    """`count` elements of a data array, with each chunk that they lie in checked."""
    folder = folder / checked_name(entry["name"], ARRAY_NAME)
    metadata = json.loads(read_object(folder / "zarr.json", entry["metadata_sha256"]))
    (object_length,) = metadata["chunk_grid"]["configuration"]["chunk_shape"]
    (chunk_length,) = metadata["codecs"][0]["configuration"]["chunk_shape"]
    if offset + count > metadata["shape"][0]:  # CORE-9
        raise Refusal("invalid_document", f"{folder}: a piece runs past the array's end")
    start = offset // chunk_length * chunk_length
    stop = -(-(offset + count) // chunk_length) * chunk_length

    # CORE-3: Zarr would read an absent object as zeros.
    for number in range(start // object_length, -(-stop // object_length)):
        file = folder / f"c.{number}"
        if not file.is_file():
            raise Refusal("missing_object", str(file))
        if file.stat().st_size != entry["objects"][number]:
            raise Refusal("corrupt", f"{file} does not have {entry['objects'][number]} bytes")

    array = zarr.open_array(folder, mode="r", zarr_format=3)
    payloads = np.zeros(stop - start, array.dtype)  # Zarr leaves off the last chunk's zeros.
    try:
        found = np.asarray(array[start:stop])  # CORE-4: this library checks the stored CRCs.
    except Exception as error:  # Each codec fails with a type of its own.
        raise Refusal("corrupt", f"{folder}: {error}") from error
    payloads[: len(found)] = found
    for number, payload in enumerate(payloads.reshape(-1, chunk_length), start // chunk_length):
        if crc32c(little_endian(payload)) != crcs[number]:  # CORE-4
            raise Refusal("corrupt", f"{folder}: chunk {number} is not the one in the index")
    return payloads[offset - start :][:count]


def read_document(folder: Path, digest: str) -> Any:
    return json.loads(read_object(folder / "zarr.json", digest))["attributes"]["anyshard"]


def read_object(file: Path, digest: str) -> bytes:
    if not file.is_file():  # CORE-3
        raise Refusal("missing_object", str(file))
    data = file.read_bytes()
    if hashlib.sha256(data).hexdigest() != digest:  # CORE-2
        raise Refusal("corrupt", f"{file} does not match its digest")
    return data


def checked_name(name: str, pattern: str) -> str:
    if not re.fullmatch(pattern, name):  # CORE-9: no document may lead outside the checkpoint.
        raise Refusal("invalid_document", f"{name!r} cannot be part of a key")
    return name


def carrier(dtype: str) -> str:
    return "uint16" if dtype == "bfloat16" else "uint8" if dtype.startswith("float8_") else dtype


def little_endian(array: NDArray[Any]) -> bytes:
    return array.astype(array.dtype.newbyteorder("<")).tobytes()  # CORE-6: bits, not numbers.


def crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


CRC_TABLE = [crc_of_byte(byte) for byte in range(256)]


def crc32c(data: bytes) -> int:
    """Plain, and slow: for real checkpoints, call a library that uses the CPU's instruction."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ CRC_TABLE[(crc ^ byte) & 0xFF]
    return crc ^ 0xFFFFFFFF


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """The reply to one request of spec/conformance.md."""
    if request["op"] == "hello":
        return {"status": "accepted", "levels": ["core"], "features": FEATURES}
    if request["op"] != "read":
        return {"status": "unsupported"}
    try:
        dtype, array = read_tensor(Path(request["path"]), request["name"])
    except Refusal as refusal:
        return {"status": "rejected", "code": refusal.args[0], "message": refusal.args[1]}
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        # CORE-9: a document is not JSON, or lacks a member, or has one of the wrong type.
        return {"status": "rejected", "code": "invalid_document", "message": repr(error)}
    data = little_endian(array).hex()
    return {"status": "accepted", "dtype": dtype, "shape": list(array.shape), "data": data}


def serve() -> None:
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), flush=True)


if __name__ == "__main__":
    serve()
