"""Put loaded state into an optimizer, through its own `load_state_dict` if it has one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from anyshard._state.trees import members_in
from anyshard.torch._live.optimizers import Stepper, is_converted
from anyshard.torch._live.placements import is_dense, local_tensor
from anyshard.torch._live.subclasses import is_subclass


class Restored(NamedTuple):
    states: dict[torch.Tensor, dict[str, Any]]  # empty for a parameter that had none
    settings: dict[int, dict[str, Any]]  # by the group's number
    others: dict[Any, Any]  # the entries of `state` that belong to no parameter


def hand_over(
    stepper: Stepper, restored: Restored, extra: dict[str, Any], is_dict_form: bool
) -> None:
    """`is_dict_form`: it is as a `state_dict` gave it, which need not be as it is kept."""
    optimizer, before = stepper.optimizer, [dict(each) for each in stepper.optimizer.param_groups]
    is_dict_form = is_dict_form and stepper.is_custom and stepper.is_by_parameter
    if is_dict_form:
        state_dict = _as_state_dict(stepper, restored)
    else:
        _set(optimizer, restored)
        if not stepper.is_custom or not (extra or stepper.is_by_parameter):
            return
        state_dict = optimizer.state_dict()
    # The first release saved the state as it was kept, and a trip through the dict may round it.
    is_lossy = not is_dict_form and not (
        stepper.is_by_parameter and not is_converted(optimizer, state_dict)
    )
    kept = {parameter: dict(state) for parameter, state in restored.states.items() if state}
    optimizer.load_state_dict({**state_dict, **extra})
    for parameter, state in kept.items():
        now = optimizer.state.get(parameter)
        optimizer.state[parameter] = state if is_lossy else _as_given(now, state, not is_dict_form)
    filled: dict[int, object] = {}
    for group, old in zip(optimizer.param_groups, before, strict=False):
        group.update({key: _in_place(old.get(key), each, filled) for key, each in group.items()})


def _set(optimizer: Optimizer, restored: Restored) -> None:
    for parameter, state in restored.states.items():
        if state:
            optimizer.state[parameter] = state
        else:
            optimizer.state.pop(parameter, None)
    optimizer.state.update(restored.others)
    filled: dict[int, object] = {}
    for number, settings in restored.settings.items():
        group = optimizer.param_groups[number]
        group.update({key: _in_place(group.get(key), v, filled) for key, v in settings.items()})


def _as_state_dict(stepper: Stepper, restored: Restored) -> dict[str, Any]:
    """The optimizer's present one, with all that was saved in its place."""
    present = stepper.optimizer.state_dict()
    state, groups = {**present["state"], **restored.others}, []
    pairs = zip(present["param_groups"], stepper.optimizer.param_groups, strict=True)
    for number, (group, live) in enumerate(pairs):
        saved = restored.settings.get(number, {})
        groups.append(group | {key: _like(group.get(key), each) for key, each in saved.items()})
        for key, parameter in zip(group["params"], live["params"], strict=True):
            if restored.states.get(parameter):
                state[key] = restored.states[parameter]
            elif parameter in restored.states:
                state.pop(key, None)
    return {**present, "state": state, "param_groups": groups}


def _as_given(now: Any, given: Any, whatever_dtype: bool) -> Any:
    """`now`, with the given tensors back wherever the load has only copied or rounded them.

    PyTorch's load rounds each slot to its parameter's dtype, and some make copies.
    """
    if now is given:
        return now
    if is_dense(now) and is_dense(given):
        ours, theirs = local_tensor(given), local_tensor(now)
        if is_subclass(ours) or is_subclass(theirs):
            return given if whatever_dtype and type(ours) is type(theirs) else now
        is_alike = ours.shape == theirs.shape and (whatever_dtype or ours.dtype == theirs.dtype)
        is_alike = is_alike and (whatever_dtype or ours.device == theirs.device)
        return given if is_alike and torch.equal(ours.to(theirs), theirs) else now
    members = members_in(given)
    if isinstance(now, dict) and isinstance(members, Mapping):
        now.update(
            {k: _as_given(v, members[k], whatever_dtype) for k, v in now.items() if k in members}
        )
    elif type(now) in (list, tuple) and members is not None and len(now) == len(members):
        pairs = zip(now, members.values(), strict=True)
        return type(now)(_as_given(*pair, whatever_dtype) for pair in pairs)
    return given if whatever_dtype and isinstance(given, str) else now  # PyTorch garbles text.


def _like(old: Any, new: Any) -> Any:
    if isinstance(old, torch.Tensor) and isinstance(new, int | float):
        return torch.full_like(old, new)
    if isinstance(old, tuple) and isinstance(new, tuple | list) and len(old) == len(new):
        return tuple(map(_like, old, new))
    return new


def _in_place(old: Any, new: Any, filled: dict[int, object]) -> Any:
    """A compiled or captured step reads the very tensor that a setting was in."""
    if isinstance(old, tuple) and isinstance(new, tuple | list) and len(old) == len(new):
        return tuple(_in_place(*pair, filled) for pair in zip(old, new, strict=True))
    new = _like(old, new)
    if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
        return new
    if old.shape != new.shape and new.numel() != 1:
        return new
    is_free = filled.setdefault(id(old), new.tolist()) == new.tolist()  # Groups share a default.
    return old.copy_(new.reshape(()) if new.numel() == 1 else new) if is_free else new
