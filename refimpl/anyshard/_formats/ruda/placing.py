"""For an export: each parameter's id, and each rank's place in that parameter's group."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from anyshard._documents.catalog import Catalog, TensorInfo, everywhere
from anyshard._documents.conventions import QUANTIZED, quantized_weights
from anyshard._documents.layouts import parse_layouts
from anyshard._documents.schemes import SCHEMES, check_component
from anyshard._dtypes import name_of
from anyshard._errors import Code, Error, blame
from anyshard._formats.importing.splits import flat_layout
from anyshard._layout.holders import replica_number
from anyshard._layout.integers import Shape, as_shape
from anyshard._layout.layout import Layout, Mesh, interned
from anyshard._layout.steps import Flatten, Own, Pad, Split
from anyshard._layout.view import cuts_of, view_on_rank
from anyshard._sources.origins import RUDA_ID, RUDA_PART
from anyshard._sources.problems import refused


@dataclass(eq=False, slots=True)
class Placed:
    """A parameter in ruda's terms. Partitions of one share its `number`."""

    number: int
    names: tuple[str, ...]
    shape: Shape
    dtype: str
    trainable: bool | None
    layout: Any
    info: TensorInfo | None  # None where the checkpoint does not hold its value


class Standing(NamedTuple):
    """One rank's part of a parameter. Under tensor parallelism, `shape` is the partition's."""

    local_shape: Shape
    shape: Shape
    rank: int
    world: int
    length: int


@lru_cache(maxsize=2**14)
def standing(shape: Shape, layout: Layout, rank: int) -> Standing | None:
    if (cuts := cuts_of(layout, rank)) is None:
        return None
    view, last = view_on_rank(shape, layout, rank), (None, *layout.steps)[-1]
    seat = (cuts[-1], layout.mesh._size_of(last.axes)) if isinstance(last, Split) else (0, 1)
    box = shape if view.window is None else view.box
    return Standing(view.shape, box, *seat, math.prod(view.shape))


def digest(names: Mapping[int, tuple[str, ...]]) -> str:
    return hashlib.sha256(json.dumps(sorted(names.items())).encode()).hexdigest()[:16]


def place_parameters(catalog: Catalog, details: Mapping[str, Any]) -> list[Placed]:
    """In ascending order of id."""
    infos = catalog.tensors.values()
    placed = [_stored(i) for i in infos if i.parameter is None and RUDA_PART not in i.attributes]
    state_of = {info.parameter: info for info in infos if not info.reduction}
    for name, described in details.get("parameters", {}).items():
        if catalog.find(name) is None and "shape" in described:
            guide = state_of.get(name) or catalog.find(described.get("like") or "")
            placed.append(_unstored(name, described, guide, catalog.world_size))
    _check_packed_layers(catalog, {each.names[0]: each for each in placed})
    return sorted(placed, key=lambda each: each.number)


def _check_packed_layers(catalog: Catalog, by_name: Mapping[str, Placed]) -> None:
    """ruda's AWQ and NF4 layers panic on any of these."""

    def group(each: Placed) -> list[Any]:
        layout, ranks = as_flat(each.layout, catalog.world_size), range(catalog.world_size)
        return [(at := standing(each.shape, layout, n)) and (at.rank, at.world) for n in ranks]

    for weight, tensors in quantized_weights(catalog.tensors.values()).values():
        parts = {part: by_name[info.name] for part, info in tensors.items() if not info.parameter}
        for part, each in parts.items() if weight.scheme in SCHEMES else ():
            with blame(tensor=each.names[0]):
                if math.prod(weight.shape[-2:]) >= 2**32:
                    raise refused("ruda's packed layers have fewer than 2^32 weights", weight.name)
                check_component(tensors[part])
                if each.trainable:
                    raise refused("the components of ruda's packed layers are frozen")
                if group(each) != group(first := next(iter(parts.values()))):
                    raise refused(f"ruda needs it on the same ranks as {first.names[0]!r}")
                if (weight.scheme, part) == ("awq", "bias") and each.dtype != parts["scales"].dtype:
                    raise refused("ruda needs an AWQ bias in the dtype of its scales")


def _stored(info: TensorInfo) -> Placed:
    hashed = int.from_bytes(hashlib.sha256(info.name.encode()).digest()[:8], "little")
    if type(number := info.attributes.get(RUDA_ID, hashed)) is not int or not 0 <= number < 2**64:
        raise refused(f"its {RUDA_ID}, {number!r:.80}, is not a 64-bit unsigned integer", info.name)
    trainable, dtype = info.trainable, name_of(info.dtype)
    is_fixed = info.role != "parameter" or QUANTIZED in info.attributes
    trainable = False if "float" not in dtype or (trainable is None and is_fixed) else trainable
    names = info.name, *info.aliases
    return Placed(number, names, info.shape, dtype, trainable, info.layout, info)


def _unstored(name: str, described: Any, guide: TensorInfo | None, size: int) -> Placed:
    """A reshard moves only tensors, so it follows its state, or one that shares its group."""
    layout: Any = guide.layout if guide else flat_layout(Mesh(dp=size))
    if "layout" in described:
        saved: Any = parse_layouts({**described, **json.loads(described["layout"])})[0]
        is_by_rule = [type(getattr(step, "rule", None)) for step in saved.steps] == [str]
        if not saved.steps and not (guide and is_flat(layout)):
            layout = everywhere(size)
        elif guide is None and described["world_size"] == size:
            layout = saved
        elif guide is None and is_by_rule and saved.mesh == Mesh(dp=described["world_size"]):
            layout = Layout(Mesh(dp=size), saved.steps)
        elif guide is None:
            cause = "only its signature is here, and no tensor shows where its group has moved"
            raise Error(Code.RESIZE_REFUSED, cause + "; import it with its value", tensor=name)
    names, shape = (name, *described["aliases"]), as_shape(described["shape"])
    facts = described.get("dtype", ""), described.get("trainable")
    return Placed(described["id"], names, shape, *facts, layout, None)


def splits_of(layout: Any) -> list[Split]:
    """Those that make partitions, before any flat cut."""
    steps = takewhile(lambda step: type(step) is not Flatten, getattr(layout, "steps", ()))
    return [step for step in steps if isinstance(step, Split)]


@lru_cache(maxsize=4096)
def is_flat(layout: Any) -> bool:
    """Whether it ends in ruda's own cut."""
    match layout.steps if isinstance(layout, Layout) else ():
        case [*before, Flatten(), Pad() as pad, Split() as split]:
            is_plain = (pad, split) == (Pad(0, 1, split.axes), Split(split.axes, 0))
            return is_plain and not any(isinstance(step, Pad) for step in before)
    return False


@lru_cache(maxsize=4096)
def as_flat(layout: Any, world_size: int, is_cut: bool = False) -> Layout:
    """ruda's own layouts stay, whole tensors stay whole, and the rest is cut over all ranks."""
    kinds = (Own, Split) if is_cut else Own
    if isinstance(layout, Layout) and all(isinstance(step, kinds) for step in layout.steps):
        return interned(layout.flatten())
    return interned(layout if is_flat(layout) else flat_layout(Mesh(dp=world_size)))


@lru_cache(maxsize=4096)
def as_box(layout: Any, world_size: int, is_cut: bool) -> Layout:
    """For the records that are not flat: whole on its holders, unless it is in partitions."""
    if not isinstance(layout, Layout):
        return everywhere(world_size)
    kept = splits_of(layout) if is_cut else []
    return interned(Layout(layout.mesh, [s for s in layout.steps if type(s) is Own] + kept))


def copy_numbers(cut: Iterable[Any], size: int) -> set[tuple[int | None, ...]]:
    """For each layout in partitions, which copy of its partition each rank has."""
    boxes = {as_box(each, size, True) for each in set(cut) if splits_of(each)} or {everywhere(size)}
    return {tuple(replica_number(box, rank) for rank in range(size)) for box in boxes}
