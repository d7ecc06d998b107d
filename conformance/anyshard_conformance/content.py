"""A checkpoint's *content*: all that it holds as plain JSON, apart from how it is stored.

spec/conformance.md defines the form. In short, it is a manifest with inline layouts, in which each
tensor also has its `data`, and `rank_values` lists the values of each rank.
"""

import base64
import hashlib
import json
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyshard_conformance import oracle
from anyshard_conformance.oracle import Json

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
WIDTHS = {
    "uint8": 1,
    "int8": 1,
    "bool": 1,
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint", "float") for bits in (16, 32, 64)},
    "complex64": 8,
    "complex128": 16,
    "bfloat16": 2,
    **{f"float8_{name}": 1 for name in _FLOAT8},
}

# Bit patterns that arithmetic would change: -0.0, a quiet NaN with a payload, a signalling NaN,
# the smallest subnormal, and all ones.
_FRAGILE = {
    "float16": (0x8000, 0x7E55, 0x7C01, 1, 0xFFFF),
    "bfloat16": (0x8000, 0x7FD5, 0x7F81, 1, 0xFFFF),
    "float32": (0x8000_0000, 0x7FC5_5555, 0x7F80_0001, 1, 2**32 - 1),
    "float64": (1 << 63, 0x7FF8_5555 << 32, 0x7FF << 52 | 1, 1, 2**64 - 1),
}

_DEFAULTS: dict[str, Json] = {
    "rule": "ceil",
    "unit": 1,
    "sections": 1,
    "multiple": 1,
    "per_rank": 1,
    "align": 1,
    "axis": [],
}
_STORAGE_MEMBERS = ("layout", "replica", "data", "inherited", "patch")
_TENSOR_MEMBERS = ("name", "shape", "dtype", "role", "parameter", "optimizer", "slot", "reduction")


def carrier(dtype: str) -> str:
    """The Zarr data type that carries a dtype."""
    return {"bfloat16": "uint16"}.get(dtype, "uint8" if dtype.startswith("float8_") else dtype)


def elements(tensor: Json) -> NDArray[np.void]:
    """A tensor's elements in C order, as opaque items that no operation can take for numbers."""
    return np.frombuffer(bytes.fromhex(tensor["data"]), f"V{WIDTHS[tensor['dtype']]}")


def counting(dtype: str, count: int, first: int = 1) -> str:
    """Data whose elements have the bits of the integers from `first` on."""
    modulus = 2 if dtype == "bool" else 256 ** WIDTHS[dtype]
    numbers = (number % modulus for number in range(first, first + count))
    return b"".join(number.to_bytes(WIDTHS[dtype], "little") for number in numbers).hex()


def noise(dtype: str, count: int, seed: int) -> str:
    """Data of any bits at all. A bool is 0 or 1."""
    data = hashlib.shake_128(str(seed).encode()).digest(count * WIDTHS[dtype])
    return (bytes(byte & 1 for byte in data) if dtype == "bool" else data).hex()


def fragile(dtype: str, count: int, first: int = 0) -> str:
    """Data that goes round the bit patterns which a copy by value would most likely change."""
    if dtype.startswith("complex"):
        return fragile(f"float{WIDTHS[dtype] * 4}", 2 * count, first)
    top = 1 << 8 * WIDTHS[dtype] - 1
    patterns = (1, 0) if dtype == "bool" else _FRAGILE.get(dtype, (top, top - 1, 2 * top - 1, 1))
    numbers = (patterns[(first + n) % len(patterns)] for n in range(count))
    return b"".join(number.to_bytes(WIDTHS[dtype], "little") for number in numbers).hex()


def entry(tensor: Json) -> Json:
    """What a tensor is, without where it lies or what its elements are."""
    return {key: value for key, value in tensor.items() if key not in _STORAGE_MEMBERS}


def inherited(tensor: Json) -> Json:
    """The same tensor in a delta that leaves it to the base."""
    return entry(tensor) | {"data": tensor["data"], "inherited": True}


def patched(tensor: Json) -> Json:
    """The same tensor in a link that stores it as a patch."""
    return tensor | {"patch": True}


def xor(first: str, second: str) -> str:
    pairs = zip(bytes.fromhex(first), bytes.fromhex(second), strict=True)
    return bytes(a ^ b for a, b in pairs).hex()


def product_size(intervals: Json) -> int:
    """The number of elements in a region, before its flat range applies."""
    return math.prod(sum(stop - start for start, stop in some) for some in intervals)


def member_layout(buffer: Json, index: int) -> Json:
    """The layout of a tensor that fills that member."""
    layout = buffer["members"][index]["layout"]
    step = {"step": "member", "buffer": buffer, "index": index}
    return layout | {"steps": [*layout["steps"], step]}


def buffer_of(layout: Json) -> Json:
    """The flat buffer that a layout ends in, or None."""
    return (layout.get("steps") or [{}])[-1].get("buffer")


def stored_pieces(tensor: Json) -> list[tuple[int, Json]]:
    """The rank and the region of each piece that is stored of a tensor."""
    layout = tensor.get("layout")
    if layout is None:
        return []
    if "regions" in layout:
        regions = (each for each in layout["regions"] if each["flat"][0] < each["flat"][1])
        return [(r["rank"], {"intervals": r["intervals"], "flat": r["flat"]}) for r in regions]
    return list(oracle.stored_regions(tensor["shape"], layout, tensor.get("replica", 0)).items())


def canonical(content: Json) -> Json:
    """A form in which two spellings of one content are equal."""
    rank_values = [canonical_values(values) for values in content.get("rank_values", [])]
    return {
        "world_size": content["world_size"],
        "tensors": _by_name(content["tensors"], _canonical_tensor),
        "optimizers": _by_name(content.get("optimizers", []), _canonical_optimizer),
        "values": canonical_values(content.get("values", {})),
        "rank_values": rank_values if any(rank_values) else [],
    }


def canonical_layout(layout: Json, shape: list[int]) -> Json:
    if "regions" in layout:  # A writer is free to cut a rank's elements into other regions.
        held: dict[int, list[int]] = {}
        for region in layout["regions"]:
            held.setdefault(region["rank"], []).extend(oracle.region_view(shape, region).tolist())
        return {"elements by rank": {rank: sorted(some) for rank, some in held.items() if some}}
    steps = [_without_defaults(step) for step in layout["steps"]]
    for step in steps:
        if "indices" in step:
            step["indices"] = sorted(step["indices"])
    if buffer := buffer_of(layout):
        members = [
            member | {"layout": canonical_layout(member["layout"], member["shape"])}
            for member in buffer["members"]
        ]
        steps[-1]["buffer"] = _without_defaults(buffer) | {"members": members}
    return {"mesh": layout["mesh"], "steps": steps}


def canonical_values(values: Json) -> dict[str, str]:
    return {name: json.dumps(_canonical_value(value)) for name, value in values.items()}


def _canonical_value(value: Json) -> Json:  # MOD-7
    match value:
        case None | bool() | str():
            return value
        case int() if abs(value) < 2**53:
            return value
        case list():
            return [_canonical_value(item) for item in value]
        case {"int": str(digits)}:
            return int(digits)
        case {"float": str(text)}:
            return {"float": "nan" if math.isnan(float(text)) else repr(float(text))}
        case {"bytes": str(text)}:
            return {"bytes": base64.b64decode(text, validate=True).hex()}
        case {"tuple": list(items)}:
            return {"tuple": _canonical_value(items)}
        case {"map": list(pairs)}:
            return {"map": _canonical_value(pairs)}
        case {"array": {"dtype": dtype, "shape": shape, "data": data}}:
            return {"array": [dtype, shape, base64.b64decode(data, validate=True).hex()]}
    raise ValueError(f"{value!r} is not one of the forms of a value (MOD-7)")


def _canonical_tensor(tensor: Json) -> Json:
    result = {key: tensor[key] for key in (*_TENSOR_MEMBERS, "trainable", "data") if key in tensor}
    if "layout" in tensor:
        result["layout"] = canonical_layout(tensor["layout"], tensor["shape"])
    return result | {
        "aliases": tensor.get("aliases", []),
        "attributes": canonical_values(tensor.get("attributes", {})),
        "inherited": tensor.get("inherited", False),
        "patch": tensor.get("patch", False),
    }


def _canonical_optimizer(optimizer: Json) -> Json:
    def group(each: Json) -> Json:
        values = canonical_values(each.get("hyperparameters", {}))
        return {"parameters": each["parameters"], "hyperparameters": values}

    state = optimizer.get("state", {})
    return {
        "algorithm": optimizer.get("algorithm", ""),
        "groups": _by_name(optimizer.get("groups", []), group),
        "order of groups": [each["name"] for each in optimizer.get("groups", [])],
        "state": {parameter: canonical_values(values) for parameter, values in state.items()},
        "attributes": canonical_values(optimizer.get("attributes", {})),
    }


def _by_name(entries: list[Json], convert: Any) -> dict[str, Json]:
    named = {each["name"]: convert(each) for each in entries}
    if len(named) < len(entries):
        raise ValueError(f"a name is used twice among {[each['name'] for each in entries]} (MOD-1)")
    return named


def _without_defaults(settings: Json) -> Json:
    return {key: value for key, value in settings.items() if _DEFAULTS.get(key, ...) != value}
