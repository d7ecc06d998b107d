"""One parameter's optimizer state: from ruda's nested form to named slots, and back.

Slots take PyTorch's names, so state moves between the two with no renaming.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np

from anyshard._documents.envelope import count, invalid
from anyshard._documents.tags import MASTER_SLOT
from anyshard._dtypes import DType
from anyshard._sources.problems import refused

STEP, MASTER, WRAPPERS = "step", MASTER_SLOT, "ruda_wrappers"
VELOCITY = "momentum_buffer"
_BRANCHES = ("Left", "Right")
_ADAN = ("exp_avg", "exp_avg_sq", "exp_avg_diff", "neg_pre_grad")


class ParameterState(NamedTuple):
    slots: dict[str, Any]  # tensors
    scalars: dict[str, Any]


def parse_state(tree: Any) -> ParameterState:
    """A choice's branches, and where the master sits among them, are kept as a scalar."""
    slots, wrappers = {}, []
    while True:
        match tree:
            case {"Left": inner} | {"Right": inner} if len(tree) == 1:
                wrappers += tree
            case [master, inner] if type(tree) is list and MASTER not in slots:
                slots[MASTER] = master
                wrappers.append(MASTER)
            case _:
                break
        tree = inner
    state = (
        ParameterState({}, {}) if tree is None and wrappers[-1:] == [MASTER] else _parse_bare(tree)
    )
    if set(wrappers) - {MASTER}:
        state.scalars[WRAPPERS] = wrappers
    if STEP in state.scalars:
        count(state.scalars[STEP], "a state's time", limit=2**64 - 1)
    present = {name: tensor for name, tensor in state.slots.items() if tensor is not None}
    return ParameterState(slots | present, state.scalars)


def _parse_bare(tree: Any) -> ParameterState:
    match tree:
        case {
            "square_avg": {"square_avg": dict() as square},
            "centered": {"avg": dict() as average} as centered,
        } if (momentum := tree.get("momentum")) is None or _is_one(momentum, "buf"):
            slots = {"square_avg": square, "avg": average, "grad_avg": centered.get("grad_avg")}
            return ParameterState(slots | {VELOCITY: momentum and momentum["buf"]}, {})
        case {"lr_decay": {"time": time, "sum": dict() as total}}:
            return ParameterState({"sum": total}, {STEP: time})
        case {"momentum": {"time": time, "moment_1": dict() as m, "moment_2": dict() as v} as adam}:
            slots = {"exp_avg": m, "exp_avg_sq": v, "max_exp_avg_sq": adam.get("max_moment_2")}
            return ParameterState(slots, {STEP: time})
        case {"momentum": {"time": time} as adan} if all(adan.get(name) for name in _ADAN):
            return ParameterState({name: adan[name] for name in _ADAN}, {STEP: time})
        case {"momentum": momentum} if len(tree) == 1 and _is_one(momentum, "velocity"):
            return ParameterState({VELOCITY: momentum["velocity"]}, {})
        case {"momentum": None} if len(tree) == 1:
            return ParameterState({}, {VELOCITY: None})
    raise invalid(f"{tree!r:.120} is not the state of Adam, SGD, AdaGrad, RMSProp or Adan")


def _is_one(tree: Any, name: str) -> bool:
    return type(tree) is dict and type(tree.get(name)) is dict


def build_state(slots: Mapping[str, Any], scalars: Mapping[str, Any]) -> Any:
    """The inverse of `parse_state`."""
    tree = _build_bare({k: v for k, v in slots.items() if k != MASTER}, scalars)
    wrappers = scalars.get(WRAPPERS, [MASTER] if MASTER in slots else [])
    if not (
        isinstance(wrappers, list)
        and [each for each in wrappers if each not in _BRANCHES] == [MASTER] * (MASTER in slots)
        and (tree is not None or wrappers[-1:] == [MASTER])
    ):
        raise refused(f"the slots {list(slots)} do not fit {wrappers!r:.80}")
    for wrapper in reversed(wrappers):
        tree = [slots[MASTER], tree] if wrapper == MASTER else {wrapper: tree}
    return tree


def working_dtype(slots: Container[str], parameter: DType) -> DType:
    """The one dtype of all of a state's buffers."""
    return np.dtype("float32") if MASTER in slots else parameter


def _build_bare(slots: Mapping[str, Any], scalars: Mapping[str, Any]) -> Any:
    names = slots.keys()
    if not names:
        return {"momentum": None} if VELOCITY in scalars else None
    if names == {VELOCITY}:
        return {"momentum": {"velocity": slots[VELOCITY]}}
    if names - {"grad_avg", VELOCITY} == {"square_avg", "avg"}:
        return {
            "square_avg": {"square_avg": slots["square_avg"]},
            "centered": {"grad_avg": slots.get("grad_avg"), "avg": slots["avg"]},
            "momentum": {"buf": slots[VELOCITY]} if VELOCITY in slots else None,
        }
    if names == {"sum"}:
        return {"lr_decay": {"time": _time(scalars), "sum": slots["sum"]}}
    if names == set(_ADAN):
        return {"momentum": {"time": _time(scalars), **{name: slots[name] for name in _ADAN}}}
    if names - {"max_exp_avg_sq"} == {"exp_avg", "exp_avg_sq"}:
        moments = {
            "moment_1": slots["exp_avg"],
            "moment_2": slots["exp_avg_sq"],
            "max_moment_2": slots.get("max_exp_avg_sq"),
        }
        return {"momentum": {"time": _time(scalars), **moments}}
    raise refused(f"no optimizer of ruda has the slots {sorted(names)}")


def _time(scalars: Mapping[str, Any]) -> int:
    """PyTorch counts steps in a float."""
    step = scalars.get(STEP)
    step = step.item() if getattr(step, "size", 0) == 1 and step is not None else step
    if not isinstance(step, int | float) or not 0 <= step < 2**64 or step % 1:
        raise refused(f"ruda needs its step count, and it is {step!r:.80}")
    return int(step)
