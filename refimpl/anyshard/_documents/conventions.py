"""Values and attributes with a meaning in the spec: quantized weights and accumulation windows."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._documents.values import check_name, same
from anyshard._errors import Code, Error, blame, list_some
from anyshard._layout.integers import integer, integers

QUANTIZED, ACCUMULATION = "anyshard.quantized", "anyshard.accumulation"

_LABEL = {
    "weight": str,
    "scheme": str,
    "shape": list,
    "settings": dict,
    "components": list,
    "component": str,
}
_WINDOW = {"microbatches": int, "loss_scale": float, "count": int, "weight": float}


@dataclass(frozen=True)
class Quantized:
    """A quantized weight: several tensors of storage words that mean something only together.

    Attributes:
        name: the weight's name, which need not be a tensor's.
        scheme: any label. A save checks the components of "awq" and "nf4" against the shape.
        shape: the weight's shape once it is dequantized.
        components: what each tensor is, such as "qweight", "qzeros" and "scales".
        settings: what else a reader needs, such as the group size.
    """

    name: str
    scheme: str
    shape: Sequence[int]
    components: Sequence[str]
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:  # MOD-10
        check_name(self.name, "a quantized weight's name")
        check_name(self.scheme, "a quantization scheme")
        components = tuple([check_name(each, "a component") for each in self.components])
        if not components or len(set(components)) < len(components):
            raise _refused(f"quantized weight {self.name!r} needs distinct components")
        for name in self.settings:
            check_name(name, "a setting's name")
        shape = integers(self.shape, "a quantized weight's shape", Code.INVALID_ARGUMENT)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "components", components)

    def attributes(self, component: str) -> dict[str, Any]:
        """The `attributes` of the Shard that holds this component."""
        if component not in self.components:
            raise _refused(f"quantized weight {self.name!r} has no component {component!r}")
        label = {
            "weight": self.name,
            "scheme": self.scheme,
            "shape": list(self.shape),
            "settings": dict(self.settings),
            "components": list(self.components),
            "component": component,
        }
        return {QUANTIZED: label}


@dataclass(frozen=True)
class Accumulation:
    """How far a window of gradient accumulation has got. It is copied, and never added up.

    Attributes:
        microbatches: how many have gone into the pending gradients.
        loss_scale: the factor by which those are still multiplied.
        count: the samples or tokens so far, if the mean is over those.
        weight: their total weight, if the mean is a weighted one.
    """

    microbatches: int
    loss_scale: float = 1.0
    count: int | None = None
    weight: float | None = None

    def __post_init__(self) -> None:  # MOD-11
        for name, kind in _WINDOW.items():
            value = getattr(self, name)
            if value is None and name in ("count", "weight"):
                continue
            if kind is int and not (type(value) is int and value >= 0):
                value = integer(value, name, code=Code.INVALID_ARGUMENT)
            elif not (isinstance(value, Real) and 0 <= _as_number(value) <= sys.float_info.max):
                raise _refused(f"{name} must be a finite number, at least 0, not {value!r}")
            object.__setattr__(self, name, kind(value))
        if not self.loss_scale:
            raise _refused("loss_scale must be above 0")
        if not self.microbatches and (self.count or self.weight):
            raise _refused("a window with no microbatches has no count or weight")

    def to_values(self) -> dict[str, Any]:
        """What to add to `values`, or to `rank_values` beside unreduced gradients."""
        return {ACCUMULATION: {k: v for k, v in vars(self).items() if v is not None}}

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Accumulation | None:
        """The window in a checkpoint's shared or per-rank values, if there is one."""
        if ACCUMULATION not in values:
            return None
        return cls(**_members(values[ACCUMULATION], ACCUMULATION, _WINDOW, ("count", "weight")))

    @property
    def mean_factor(self) -> float:
        """What to multiply the reduced gradients by, to get their mean without the loss scale."""
        if not self.microbatches:
            raise _refused("a window with no microbatches has no mean")
        if self.weight is not None:
            return 1 / self.loss_scale / self.weight if self.weight else 0.0
        divisor = self.microbatches if self.count is None else max(self.count, 1)
        return 1 / self.loss_scale / divisor


def quantized_weight_of(info: TensorInfo) -> str | None:
    """The name of the weight that a tensor of a checked catalog is a component of."""
    return info.attributes[QUANTIZED]["weight"] if QUANTIZED in info.attributes else None


def label_of(info: TensorInfo) -> tuple[Quantized, str]:
    """The weight that a labelled tensor belongs to, and which of its components it is."""
    label = _members(info.attributes[QUANTIZED], QUANTIZED, _LABEL)
    component = label.pop("component")
    return Quantized(label.pop("weight"), **label), component


def quantized_weights(
    tensors: Iterable[TensorInfo],
) -> dict[str, tuple[Quantized, dict[str, TensorInfo]]]:  # MOD-10
    """Each quantized weight, with its tensors by component."""
    weights: dict[str, tuple[Quantized, dict[str, TensorInfo]]] = {}
    for info in tensors:
        if QUANTIZED not in info.attributes:
            continue
        with blame(tensor=info.name):
            own, component = label_of(info)
            first, found = weights.setdefault(own.name, (own, {}))
            if not same(own.attributes(component), first.attributes(component)):
                raise _refused(f"it describes {own}, but another component describes {first}")
            if (twin := found.setdefault(component, info)) is not info:
                raise _refused(f"{twin.name!r} is the {component!r} of {own.name!r} too")
    for weight, found in weights.values():
        if absent := [each for each in weight.components if each not in found]:
            with blame(tensor=next(iter(found.values())).name):
                raise _refused(
                    f"quantized weight {weight.name!r} lacks {list_some(map(repr, absent))}"
                )
    return weights


def check_conventions(catalog: Catalog) -> None:
    """What holds of a whole checkpoint, and need not hold of one rank's share of it."""
    quantized_weights(catalog.tensors.values())
    window = Accumulation.from_values(catalog.values)
    if window is not None and not window.microbatches:  # MOD-11
        for info in catalog.tensors.values():
            if info.role == "gradient":
                with blame(tensor=info.name):
                    raise _refused("it is pending, but the window has no microbatches")


def _as_number(value: Real) -> float:
    """An int stays one, as it may be too large for a float."""
    return value if isinstance(value, int) else float(value)


def _members(
    value: Any, name: str, kinds: Mapping[str, type], optional: Sequence[str] = ()
) -> dict[str, Any]:
    if not (
        isinstance(value, dict)
        and kinds.keys() - optional <= value.keys() <= kinds.keys()
        and all(type(each) is kinds[key] for key, each in value.items())
    ):
        expected = ", ".join(f"{key} ({kind.__name__})" for key, kind in kinds.items())
        raise _refused(f"{name!r} must be a map of {expected}, not {value!r:.200}")
    return dict(value)


def _refused(cause: str) -> Error:
    return Error(Code.INVALID_ARGUMENT, cause)
