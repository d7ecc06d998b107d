"""For an export: each parameter's id, and each rank's place in that parameter's group."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from anyshard import _dtypes
from anyshard._documents.catalog import Catalog, Explicit, TensorInfo, everywhere
from anyshard._documents.conventions import QUANTIZED, quantized_weights
from anyshard._documents.layouts import parse_layouts
from anyshard._documents.schemes import SCHEMES, check_component
from anyshard._errors import Code, Error, blame
from anyshard._formats.importing.splits import flat_layout
from anyshard._formats.ruda.wire import FLOATS
from anyshard._layout.integers import Shape, as_shape
from anyshard._layout.layout import Layout, Mesh, interned
from anyshard._layout.region import Region
from anyshard._layout.steps import Flatten, Own, Pad, Split, Step
from anyshard._layout.view import cuts_of, view_on_rank
from anyshard._sources.origins import RUDA_ID, RUDA_PART
from anyshard._sources.problems import refused

DETAILS = "ruda"  # the value in which an import keeps what only an export to ruda needs
CODE_ATTRIBUTE = "ruda_dtype"  # where ruda has several spellings of a dtype
NAMES_FILE = "names.json"


@dataclass(eq=False, slots=True)
class Placed:
    """A parameter in ruda's terms. Partitions of one share its `number`."""

    number: int
    names: tuple[str, ...]
    shape: Shape
    dtype: str | None
    trainable: bool | None
    layout: Layout | Explicit | None
    info: TensorInfo | None  # None where the checkpoint does not hold its value

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS.values()


class Standing(NamedTuple):
    """One rank's part of a parameter. Under tensor parallelism, `shape` is the partition's."""

    region: Region
    local_shape: Shape
    shape: Shape
    rank: int
    world: int


@lru_cache(maxsize=2**14)
def standing(shape: Shape, layout: Layout, rank: int) -> Standing | None:
    if (cuts := cuts_of(layout, rank)) is None:
        return None
    view, last = view_on_rank(shape, layout, rank), layout.steps[-1:]
    is_cut = last and isinstance(last[0], Split)
    seat = (cuts[-1], layout.mesh._size_of(last[0].axes)) if is_cut else (0, 1)  # type: ignore[union-attr]
    return Standing(view.region, view.shape, view.box, *seat)


def details_of(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """What an import from ruda left in a checkpoint's values or an optimizer's attributes."""
    details = values.get(DETAILS)
    return details if isinstance(details, dict) else {}


def digest(content: Any) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def holdings(catalog: Catalog) -> list[str]:
    """For each rank, a label that it shares with those that hold the same partitions."""
    cuts = {
        (each.shape, Layout(each.layout.mesh, before_flatten(each.layout)))
        for each in catalog.tensors.values()
        if each.parameter is None and isinstance(each.layout, Layout)
    }
    cuts = {cut for cut in cuts if any(isinstance(step, Split) for step in cut[1].steps)}
    ranks = range(catalog.world_size)
    return [digest(sorted({repr(view_on_rank(*cut, n).region) for cut in cuts})) for n in ranks]


def place_parameters(catalog: Catalog) -> dict[str, Placed]:
    """By every name of each parameter."""
    placed = []
    with blame() as culprit:
        for info in catalog.tensors.values():
            if info.parameter is None and RUDA_PART not in info.attributes:
                culprit.tensor = info.name
                placed.append(_stored(info))
        state_of = {i.parameter: i for i in catalog.tensors.values() if not i.reduction}
        for name, described in details_of(catalog.values).get("parameters", {}).items():
            if catalog.find(name) is None and "shape" in described:
                culprit.tensor = name
                placed.append(_unstored(name, described, state_of.get(name), catalog))
    by_name = {name: each for each in placed for name in each.names}
    _check_packed_layers(catalog, by_name)
    return by_name


def _check_packed_layers(catalog: Catalog, by_name: Mapping[str, Placed]) -> None:
    """ruda's AWQ and NF4 layers panic on any of these."""

    def group(each: Placed) -> list[Any]:
        layout = as_flat(each.layout, catalog.world_size)
        found = (standing(each.shape, layout, rank) for rank in range(catalog.world_size))
        return [place and (place.rank, place.world) for place in found]

    for weight, tensors in quantized_weights(catalog.tensors.values()).values():
        if weight.scheme not in SCHEMES:
            continue
        if math.prod(weight.shape[-2:]) >= 2**32:
            raise refused("ruda's packed layers have fewer than 2^32 weights", weight.name)
        parts = {part: by_name[info.name] for part, info in tensors.items() if not info.parameter}
        first = next(iter(parts.values()), None)
        for part, each in parts.items():
            with blame(tensor=each.names[0]):
                check_component(tensors[part])
                if each.trainable:
                    raise refused("the components of ruda's packed layers are frozen")
                if first and group(each) != group(first):
                    raise refused(f"ruda needs it on the same ranks as {first.names[0]!r}")
                if (weight.scheme, part) == ("awq", "bias") and each.dtype != parts["scales"].dtype:
                    raise refused("ruda needs an AWQ bias in the dtype of its scales")


def _stored(info: TensorInfo) -> Placed:
    number = info.attributes.get(RUDA_ID)
    if number is None:
        number = int.from_bytes(hashlib.sha256(info.name.encode()).digest()[:8], "little")
    if type(number) is not int or not 0 <= number < 2**64:
        raise refused(f"its {RUDA_ID}, {number!r:.80}, is not a 64-bit unsigned integer")
    trainable, dtype = info.trainable, _dtypes.name_of(info.dtype)
    is_fixed = info.role != "parameter" or QUANTIZED in info.attributes
    if "float" not in dtype or (trainable is None and is_fixed):
        trainable = False
    names = (info.name, *info.aliases)
    return Placed(number, names, info.shape, dtype, trainable, info.layout, info)


def _unstored(
    name: str, described: Mapping[str, Any], state: TensorInfo | None, catalog: Catalog
) -> Placed:
    """A reshard moves only tensors, so it follows its state, or one that shares its group."""
    guide, size = state or catalog.find(described.get("like") or ""), catalog.world_size
    layout: Any = guide.layout if guide else flat_layout(Mesh(dp=size))
    if "layout" in described:
        saved = parse_layouts(json.loads(described["layout"]))[0]
        if not saved.steps and not (guide and is_flat(layout)):  # type: ignore[union-attr]
            layout = everywhere(size)
        elif guide is None:
            layout = saved if described["world_size"] == size else _resized(saved, described, size)
    names, shape = (name, *described["aliases"]), as_shape(described["shape"])
    facts = described.get("dtype"), described.get("trainable")
    return Placed(described["id"], names, shape, *facts, layout, None)


def _resized(layout: Any, described: Mapping[str, Any], size: int) -> Layout:
    """Only a cut by rule over all ranks can follow without a choice."""
    match layout.steps:
        case [Split(rule=str())] if layout.mesh == Mesh(dp=described["world_size"]):
            return Layout(Mesh(dp=size), layout.steps)
    cause = "only its signature is here, and no tensor shows where its group has moved"
    raise Error(Code.RESIZE_REFUSED, cause + "; import it together with its value")


def before_flatten(layout: Layout) -> list[Step]:
    return list(takewhile(lambda step: not isinstance(step, Flatten), layout.steps))


@lru_cache(maxsize=4096)
def is_flat(layout: Any) -> bool:
    """Whether it ends in ruda's own cut."""
    match layout.steps if isinstance(layout, Layout) else ():
        case [*before, Flatten(), Pad() as pad, Split() as split]:
            is_plain = (pad, split) == (Pad(0, 1, split.axes), Split(split.axes, 0))
            return is_plain and not any(isinstance(step, Pad) for step in before)
    return False


@lru_cache(maxsize=4096)
def as_flat(layout: Any, world_size: int) -> Layout:
    """ruda's own layouts stay, whole tensors stay whole, and the rest is cut over all ranks."""
    if isinstance(layout, Layout) and all(isinstance(step, Own) for step in layout.steps):
        return interned(layout.flatten())
    return interned(layout if is_flat(layout) else flat_layout(Mesh(dp=world_size)))


@lru_cache(maxsize=4096)
def as_box(layout: Any, world_size: int, is_cut: bool) -> Layout:
    """For the records that are not flat: whole on its holders, unless it came in partitions."""
    if not isinstance(layout, Layout):
        return everywhere(world_size)
    kinds = (Own, Split) if is_cut else Own
    return interned(
        Layout(layout.mesh, [s for s in before_flatten(layout) if isinstance(s, kinds)])
    )
