"""Labels for a framework's tensors that are stored as other tensors (MOD-10).

FP4 is stored as bytes of two numbers each. A tensor subclass is stored as the tensors inside it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from anyshard._documents.catalog import TensorInfo
from anyshard._documents.conventions import QUANTIZED, Quantized
from anyshard._documents.tags import PART
from anyshard._layout.region import Region

FP4 = "float4_e2m1fn_x2"
_WORDS, _STRUCTURE = "packed", "structure"


def fp4_attributes(name: str, shape: Sequence[int]) -> dict[str, Any]:
    """For the uint8 tensor of this shape."""
    return Quantized(name, FP4, unpacked_shape(shape), [_WORDS]).attributes(_WORDS)


def unpacked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-1], 2 * shape[-1]) if shape else (2,)


def is_fp4(info: TensorInfo) -> bool:
    label = info.attributes.get(QUANTIZED)
    return isinstance(label, dict) and label.get("scheme") == FP4 and info.dtype.name == "uint8"


def shard_suffix(region: Region) -> str:
    """Such as `[0:4,0:8]`. It ends the name of a shard that is stored by itself."""
    dims = ("+".join(f"{start}:{stop}" for start, stop in dim) for dim in region.intervals)
    return f"[{','.join(dims)}]"


def subclass_attributes(
    name: str, structure: Mapping[str, Any], shape: Sequence[int], component: str, shard: str = ""
) -> dict[str, Any]:
    """For the tensor `name + shard + "." + component`.

    A structure has the subclass's `class` and `dtype`, what else it takes to make one, and under
    `inner` each of its tensors: None for a plain one, or else that one's structure and `shape`.
    """
    components = list(components_of(structure))
    label = Quantized(name + shard, structure["class"], shape, components, {_STRUCTURE: structure})
    return label.attributes(component) | {PART: f"{shard}.{component}"}


def structure_of(info: TensorInfo) -> dict[str, Any] | None:
    label = info.attributes.get(QUANTIZED) if PART in info.attributes else None
    return None if label is None else label["settings"].get(_STRUCTURE)


def labelled(details: Mapping[str, Any], label: Mapping[str, Any], suffix: str) -> dict[str, Any]:
    """A whole tensor's details, for the part of it whose name ends with `suffix`."""
    own = {**details, "attributes": {**details.get("attributes", {}), **label}}
    own["aliases"] = tuple(alias + suffix for alias in details.get("aliases", ()))
    return own | ({"slot": details["slot"] + suffix} if "slot" in details else {})


def components_of(structure: Mapping[str, Any]) -> Iterator[str]:
    for name, inner in structure["inner"].items():
        yield from [name] if inner is None else (f"{name}.{each}" for each in components_of(inner))
