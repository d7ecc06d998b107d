"""For an export: each parameter's id, and each rank's seat in that parameter's group."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from anyshard import _dtypes
from anyshard._documents.catalog import Catalog, Explicit, TensorInfo, everywhere
from anyshard._documents.conventions import QUANTIZED, quantized_weights
from anyshard._documents.layouts import parse_layouts
from anyshard._documents.schemes import SCHEMES, check_component
from anyshard._dtypes import DType
from anyshard._errors import Code, Error, blame, option
from anyshard._formats.importing.splits import flat_layout
from anyshard._formats.ruda.record import DETAILS, ID_ATTRIBUTE, Seat
from anyshard._formats.ruda.wire import CODES, FLOATS, PACKED
from anyshard._formats.ruda.writing import Payload
from anyshard._layout.integers import Shape, as_shape
from anyshard._layout.layout import Layout, Mesh
from anyshard._layout.steps import Flatten, Own, Pad, Split
from anyshard._layout.view import cuts_of, view_on_rank
from anyshard._sources.problems import refused


@dataclass(frozen=True)
class Placed:
    """A parameter in ruda's terms, with a layout that ends in its flat cut or a bare flatten.

    `whole` and `by_axis` give the layouts of the records that are not fully sharded.
    """

    number: int
    names: tuple[str, ...]
    shape: Shape
    dtype: DType
    trainable: bool
    layout: Layout
    saved_layout: Layout | Explicit | None
    info: TensorInfo | None  # None where the checkpoint does not hold its value

    @property
    def is_packed(self) -> bool:
        return self.dtype.kind in "iu"

    def is_on(self, rank: int) -> bool:
        return cuts_of(self.layout, rank) is not None

    def seat(self, rank: int) -> list[Any]:
        """[shape, rank, world]. Under tensor parallelism the shape is the partition's."""
        last, cuts = self.layout.steps[-1], cuts_of(self.layout, rank)
        shape = list(view_on_rank(self.shape, self.layout, rank).box)
        if isinstance(last, Split) and cuts:
            return [shape, cuts[-1], self.layout.mesh._size_of(last.axes)]
        return [shape, 0, 1]

    def whole(self) -> Placed:
        """Whole, on each rank that holds any of it."""
        owners = [step for step in self.layout.steps if isinstance(step, Own)]
        return replace(self, layout=Layout(self.layout.mesh, owners))

    def by_axis(self, layout: Layout | Explicit | None) -> Placed:
        if isinstance(layout, Layout):
            match [step for step in layout.steps if not isinstance(step, Own)]:
                case [] | [Split(sections=1, parts=None)]:
                    return replace(self, layout=layout)
        cause = f"this Muon record cuts it into rows or columns, and not as {layout}"
        raise refused(
            cause + "; reshard with " + option("layout", "fsdp2") + " first", self.names[0]
        )

    def axis_seat(self, rank: int) -> Seat | None:
        """The rank's seat where the layout is a cut into rows or columns."""
        splits = [step for step in self.layout.steps if isinstance(step, Split)]
        if not splits:
            return None
        axis, world = splits[0].dim % len(self.shape), self.layout.mesh._size_of(splits[0].axes)
        lengths = _lengths(self.shape[axis], splits[0].rule, splits[0].unit, world)
        return Seat((cuts_of(self.layout, rank) or ())[0], world, axis, lengths)

    def signature(self, rank: int) -> list[Any]:
        return [self.number, *self.seat(rank), CODES[self.dtype.name], self.trainable]

    def payload(self, info: TensorInfo, rank: int, *, is_exact: bool = False) -> Payload:
        """The rank's share of the parameter, or of any tensor of its shape."""
        if info.shape != self.shape:
            cause = f"ruda needs it in its parameter's shape, {self.shape}, and not {info.shape}"
            raise refused(cause, info.name)
        view = view_on_rank(self.shape, self.layout, rank)
        return Payload(info, view.region, view.shape, is_exact)


@lru_cache(maxsize=1024)
def _lengths(extent: int, rule: Any, unit: int, world: int) -> tuple[int, ...]:
    line = Layout(Mesh(dp=world), [Split(("dp",), 0, rule, unit)])
    return tuple(line.local_shape((extent,), rank)[0] for rank in range(world))


def details_of(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """What an import from ruda left in a checkpoint's values or an optimizer's attributes."""
    details = values.get(DETAILS)
    return details if isinstance(details, dict) else {}


def place_parameters(catalog: Catalog) -> dict[str, Placed]:
    """By every name of each parameter, in ascending order of id."""
    placed = []
    for info in catalog.tensors.values():
        if info.parameter is None:
            with blame(tensor=info.name):
                placed.append(_stored(info, catalog.world_size))
    state_of = {info.parameter: info for info in catalog.tensors.values() if not info.reduction}
    for name, described in details_of(catalog.values).get("parameters", {}).items():
        if catalog.find(name) is None and {"shape", "dtype"} <= described.keys():
            with blame(tensor=name):
                placed.append(_unstored(name, described, state_of.get(name), catalog))
    by_id: dict[int, Placed] = {}
    for each in placed:
        if (first := by_id.setdefault(each.number, each)) is not each:
            raise refused(f"it has the same ruda id as {first.names[0]!r}", each.names[0])
    by_name = {name: by_id[number] for number in sorted(by_id) for name in by_id[number].names}
    _check_packed_layers(catalog, by_name)
    return by_name


def _check_packed_layers(catalog: Catalog, by_name: Mapping[str, Placed]) -> None:
    """ruda's AWQ and NF4 layers panic on any of these."""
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
                if first and _groups(each, catalog) != _groups(first, catalog):
                    raise refused(f"ruda needs it on the same ranks as {first.names[0]!r}")
                if (weight.scheme, part) == ("awq", "bias") and (
                    each.dtype != tensors["scales"].dtype
                ):
                    raise refused("ruda needs an AWQ bias in the dtype of its scales")


def _groups(parameter: Placed, catalog: Catalog) -> list[Any]:
    ranks = range(catalog.world_size)
    return [parameter.is_on(rank) and parameter.seat(rank)[1:] for rank in ranks]


def _stored(info: TensorInfo, world_size: int) -> Placed:
    is_float = info.dtype.name in FLOATS.values()
    if not is_float and info.dtype.name not in PACKED.values():
        raise refused(f"ruda has no sharded parameters of {info.dtype}")
    hashed = int.from_bytes(hashlib.sha256(info.name.encode()).digest()[:8], "little")
    number = info.attributes.get(ID_ATTRIBUTE, hashed)
    if type(number) is not int or not 0 <= number < 2**64:
        raise refused(f"its {ID_ATTRIBUTE}, {number!r:.80}, is not a 64-bit unsigned integer")
    trainable = info.trainable
    if trainable is None:
        trainable = info.role == "parameter" and QUANTIZED not in info.attributes
    names, layouts = (info.name, *info.aliases), (_as_flat(info.layout, world_size), info.layout)
    return Placed(number, names, info.shape, info.dtype, trainable and is_float, *layouts, info)


def _unstored(
    name: str, described: Mapping[str, Any], state: TensorInfo | None, catalog: Catalog
) -> Placed:
    guide = state or catalog.find(described.get("like") or "")
    layout: Any = guide.layout if guide else None
    if layout is None and "layout" in described:
        layout = parse_layouts(json.loads(described["layout"]))[0]
        if not layout.steps:
            layout = everywhere(catalog.world_size)
        elif described["world_size"] != catalog.world_size:
            layout = _resized(layout, described["world_size"], catalog.world_size)
    return Placed(
        described["id"],
        (name, *described["aliases"]),
        as_shape(described["shape"]),
        _dtypes.named(described["dtype"]),
        described.get("trainable", True),  # Muon's other manifests do not say.
        _as_flat(layout, catalog.world_size),
        layout,
        None,
    )


def _resized(layout: Layout, old_size: int, new_size: int) -> Layout:
    """Only a cut by rule over all ranks can follow without a choice."""
    match layout.steps:
        case [Split(rule=str())] if layout.mesh == Mesh(dp=old_size):
            return Layout(Mesh(dp=new_size), layout.steps)
    cause = "only its signature is here, and no tensor shows where its group has moved"
    raise Error(Code.RESIZE_REFUSED, cause + "; import it together with its value")


def _as_flat(layout: Any, world_size: int) -> Layout:
    """ruda's own layouts stay, whole tensors stay whole, and the rest is cut over all ranks."""
    if isinstance(layout, Layout):
        if all(isinstance(step, Own) for step in layout.steps):
            return layout.flatten()
        match layout.steps:
            case [*before, Flatten(), Pad() as pad, Split() as split] if (
                (pad, split) == (Pad(0, 1, split.axes), Split(split.axes, 0))
            ) and not any(isinstance(step, Pad) for step in before):
                return layout
    return flat_layout(Mesh(dp=world_size))
