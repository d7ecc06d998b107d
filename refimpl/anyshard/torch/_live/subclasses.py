"""Tensor subclasses, taken apart with `__tensor_flatten__` and put together again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from operator import attrgetter
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from anyshard._devices import torch_intake
from anyshard._devices.device import Access
from anyshard._devices.torch_intake import PLAIN_TYPES
from anyshard._documents import tags
from anyshard._documents.packed import components_of
from anyshard._documents.tags import tag_of, tagged
from anyshard._documents.values import encode
from anyshard._errors import Code, Error
from anyshard._job.imported_values import Retagger
from anyshard._job.ownership import RankShare
from anyshard._layout.integers import ceil_div
from anyshard._state.trees import members_in
from anyshard.torch import _internals
from anyshard.torch._live.values import dtype_name, dtype_named, from_value, to_value

Structure = Mapping[str, Any]  # as `packed.subclass_attributes` describes it

FP4 = getattr(torch, "float4_e2m1fn_x2", None)  # from torch 2.8

_DERIVED = "_precomputed_scale"  # of torchao's float8 weight, which its own load leaves alone
_OWN_SHAPE, _OWN_DEVICE = "own shape", "own device"  # In a context, these differ between ranks.

# torchao's optimizer states quantize runs of elements, so rows of these are rows of the whole.
_IN_BLOCKS = ("OptimState8bit", "OptimState4bit", "OptimStateFp8")
_BLOCK_COMPONENTS = ("codes", "scale")
_LEAST_QUANTIZED = 4096  # A smaller shard stays a plain tensor.


def is_subclass(tensor: Any) -> bool:
    return (
        type(tensor) not in PLAIN_TYPES
        and hasattr(tensor, "__tensor_flatten__")
        and not isinstance(tensor, DTensor)
    )


def is_composite(tensor: Any) -> bool:
    """Whether it is more than a wrapper around its elements, as torchao's float8 weight is not."""
    if not is_subclass(tensor):
        return False
    inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0] if name != _DERIVED]
    if [(each.shape, each.dtype) for each in inner] == [(tensor.shape, tensor.dtype)]:
        with suppress(Exception):  # A subclass raises what it likes for an operation that it lacks.
            torch_intake.unwrap(tensor, Access.WRITE)
            return False
    return True


def structure_of(tensor: Any) -> dict[str, Any]:
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    return {
        "class": _name_of(type(tensor)),
        "dtype": dtype_name(tensor.dtype),
        "context": _portable(to_value(context), tuple(tensor.shape), str(tensor.device)),
        "inner": {
            name: structure_of(each) | {"shape": [*each.shape]} if is_subclass(each) else None
            for name, each in inner.items()
        },
    }


def tensors_in(tensor: Any, structure: Structure) -> dict[str, Any]:
    return {name: attrgetter(name)(tensor) for name in components_of(structure)}


def assembled(
    structure: Structure,
    shape: tuple[int, ...],
    leaf: Callable[[str, Any], Any],
    live: Any,
    above: str = "",
) -> Any:
    """A subclass around the tensors that `leaf(component, its live one)` gives.

    It is `live` itself if that has those very tensors, and is otherwise as was saved too.
    """
    kind = _class_named(structure["class"], type(live))
    live = live if type(live) is kind and live.shape == shape else None
    inner = {}
    for name, nested in structure["inner"].items():
        own = getattr(live, name, None)
        if nested is None:
            inner[name] = leaf(above + name, own)
        else:
            inner[name] = assembled(nested, tuple(nested["shape"]), leaf, own, f"{above}{name}.")
    device = next(iter(inner.values())).device
    if "context" in structure:
        example = None if live is None else live.__tensor_flatten__()[1]
        saved = from_value(_placed(structure["context"], shape, device), example)
        strides = torch.empty(shape, device="meta").stride()
        made = kind.__tensor_unflatten__(inner, saved, torch.Size(shape), strides)
    else:  # It was imported from a pickle, which has its attributes.
        example = {} if live is None else {k: v for k, v in vars(live).items() if k not in inner}
        retagger = Retagger(lambda _: False, lambda _: None, True, lambda *_: None)
        saved = example | from_value(retagger.retagged(structure["attributes"], example), example)
        made = _internals.empty_wrapper(kind, shape, dtype_named(structure["dtype"]), device)
        vars(made).update(saved | inner)
    is_live = live is not None and all(getattr(live, n, None) is t for n, t in inner.items())
    return live if is_live and _comparable(saved) == _comparable(example) else made


def block_share(
    whole: RankShare, structure: Structure, component: str, array: Any, rows: int
) -> RankShare | None:
    """One component as a share of what it is in the unsharded tensor, where it has `rows` rows.

    None if it has no such cut: only rows of whole blocks do.
    """
    spread = whole.spread
    assert spread is not None
    if component not in _BLOCK_COMPONENTS:
        return RankShare(array, array.shape, spread._replace(steps=()))
    step, *others = spread.steps
    cuts = dict(spread.axes)[step.axes[0]]
    unit = Fraction(ceil_div(whole.shape[0], cuts) * rows, whole.shape[0])
    if others or step.dim or step.sections != 1 or unit.denominator > 1 or not in_blocks(structure):
        return None
    steps = (replace(step, unit=int(unit)),)
    return RankShare(array, (rows, *array.shape[1:]), spread._replace(steps=steps))


def in_blocks(structure: Structure) -> bool:
    module, _, name = str(structure["class"]).rpartition(".")
    return module.startswith("torchao.") and name in _IN_BLOCKS


def is_in_blocks_everywhere(whole: RankShare, structure: Structure) -> bool:
    """Whether the other ranks' shards are quantized as this one is. They all answer alike."""
    assert whole.spread is not None
    local, (step, *others) = whole.array, whole.spread.steps
    if others or step.dim or not local.numel() or not in_blocks(structure):
        return False
    rows, row = whole.shape[0], local.numel() // local.shape[0]
    cuts = dict(whole.spread.axes)[step.axes[0]]
    most = ceil_div(rows, cuts)
    least, block = rows - most * (cuts - 1), local.numel() // local.scale.numel()
    return least == most or (
        least * row >= _LEAST_QUANTIZED and not (least * row % block or most * row % block)
    )


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _class_named(name: str, expected: type) -> Any:
    """Among the tensor subclasses that the job has defined. Nothing is imported."""

    def below(kind: Any) -> Iterator[type]:
        for each in reversed(kind.__subclasses__()):
            yield each
            yield from below(each)

    kinds = [expected, *below(torch.Tensor)] if _name_of(expected) != name else [expected]
    kinds = [
        kind for kind in kinds if hasattr(kind, "__tensor_unflatten__") and kind is not DTensor
    ]
    exact = [kind for kind in kinds if _name_of(kind) == name]
    moved = [kind for kind in kinds if kind.__name__ == str(name).rpartition(".")[2]]
    if exact or len(moved) == 1 or expected in moved:
        return (exact or moved)[0]
    cause = f"it was saved as a {name:.200}; import the module that defines it before the load"
    raise Error(Code.MISMATCH, cause)


def _portable(value: Any, shape: tuple[int, ...], device: str) -> Any:
    """A context that is the same on all ranks."""
    if isinstance(value, tuple) and value == shape:
        return tagged(_OWN_SHAPE, None)
    if isinstance(value, dict) and tag_of(value) == (tags.DEVICE, device):
        return tagged(_OWN_DEVICE, None)
    return _each(value, lambda each: _portable(each, shape, device))


def _placed(value: Any, shape: tuple[int, ...], device: torch.device) -> Any:
    match tag_of(value):
        case str(kind), _ if kind == _OWN_SHAPE:
            return shape
        case str(kind), _ if kind == _OWN_DEVICE:
            return tagged(tags.DEVICE, str(device))
    return _each(value, lambda each: _placed(each, shape, device))


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(value, dict | list | tuple):
        return value
    members = {key: change(each) for key, each in (members_in(value) or {}).items()}
    return members if isinstance(value, dict) else type(value)(members.values())


def _comparable(context: Any) -> Any:
    with suppress(Error):
        return encode(to_value(context))
    return object()
