"""What the components of AWQ and NF4 weights look like. Only writers check this, never readers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from anyshard._documents.catalog import TensorInfo
from anyshard._documents.conventions import Quantized, label_of
from anyshard._errors import Code, Error
from anyshard._layout.integers import ceil_div

_SCALES = ("float16", "bfloat16", "float32")
_OPTIONAL = ("codebook", "bias")


class _Component(NamedTuple):
    shape: Sequence[int]
    dtypes: Sequence[str]


def check_component(info: TensorInfo) -> None:
    """Refuse a labelled tensor that is not what its scheme says. Other schemes are only labels."""
    weight, component = label_of(info)
    if weight.scheme not in SCHEMES:
        return
    if len(weight.shape) < 2 or not all(weight.shape):
        raise _refused(weight, "needs a shape of two dimensions or more, none of them 0")
    table = SCHEMES[weight.scheme](weight)
    for name in table:
        if name not in weight.components and name not in _OPTIONAL:
            raise _refused(weight, f"needs the component {name!r}")
    if component in table:
        shape, dtypes = table[component]
        if info.shape != tuple(shape) or info.dtype.name not in dtypes:
            expected = f"{' or '.join(dtypes)} {tuple(shape)}"
            found = f"{info.dtype} {info.shape}"
            raise _refused(weight, f"needs its {component!r} to be {expected}, not {found}")


def _awq(weight: Quantized) -> dict[str, _Component]:
    *experts, inputs, outputs = weight.shape
    group_size = _size(weight, "group_size")
    if inputs % group_size or outputs % 8:
        cause = f"is (in, out), and needs in to be a multiple of {group_size} and out of 8"
        raise _refused(weight, cause)
    groups = inputs // group_size
    return {
        "qweight": _Component((*experts, inputs, outputs // 8), ["int32"]),
        "qzeros": _Component((*experts, groups, outputs // 8), ["int32"]),
        "scales": _Component((*experts, groups, outputs), _SCALES),
        "bias": _Component((*experts, outputs), _SCALES),
    }


def _nf4(weight: Quantized) -> dict[str, _Component]:
    size, block_size = math.prod(weight.shape), _size(weight, "block_size")
    if block_size % 2:
        raise _refused(weight, f"needs an even block_size, not {block_size}")
    return {
        "packed": _Component([ceil_div(size, 2)], ["uint8"]),
        "scales": _Component([ceil_div(size, block_size)], ["float32"]),
        "codebook": _Component([16], ["float32"]),
        "bias": _Component(weight.shape[:-1], (*_SCALES, "float64")),
    }


SCHEMES: dict[str, Callable[[Quantized], dict[str, _Component]]] = {"awq": _awq, "nf4": _nf4}


def _size(weight: Quantized, setting: str) -> int:
    size = weight.settings.get(setting)
    if type(size) is not int or size < 1:
        raise _refused(weight, f"needs a {setting!r} of at least 1 in its settings, not {size!r}")
    return size


def _refused(weight: Quantized, cause: str) -> Error:
    subject = f"the {weight.scheme} weight {weight.name!r} of shape {weight.shape}"
    hint = "if it is packed another way, give the scheme another name"
    return Error(Code.INVALID_ARGUMENT, f"{subject} {cause}; {hint}")
