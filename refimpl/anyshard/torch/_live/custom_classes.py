"""Modules and optimizers whose classes keep state where PyTorch's own do not."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from torch import nn
from torch.optim import Optimizer

_USUAL_KEYS = ("state", "param_groups")


def is_usual_module(item: Any) -> bool:
    """One with a `state_dict` or `load_state_dict` of another signature is a stateful object."""
    if not isinstance(item, nn.Module):
        return False
    try:
        inspect.signature(item.state_dict).bind(keep_vars=True)
        inspect.signature(item.load_state_dict).bind({}, strict=False)
    except TypeError:
        return False
    return True


def is_usual_optimizer(item: Any) -> bool:
    """One that holds others, and has a `state_dict` to reach them, is a stateful object."""
    return isinstance(item, Optimizer) and not (inner_optimizers(item) and has_own_dict(item))


def is_zero(optimizer: Optimizer) -> bool:
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return zero is not None and isinstance(optimizer, zero.ZeroRedundancyOptimizer)


def inner_optimizers(optimizer: Optimizer) -> list[tuple[str, Optimizer]]:
    """The optimizers among its attributes whose state is not its own."""
    found = []
    for name, value in vars(optimizer).items() if not is_zero(optimizer) else ():
        members = list(value.values()) if isinstance(value, dict) else value
        for each in members if isinstance(members, list | tuple) else [members]:
            if isinstance(each, Optimizer) and each.state is not getattr(optimizer, "state", None):
                found.append((name, each))
    return found


def has_own_dict(optimizer: Optimizer) -> bool:
    hooks = getattr(optimizer, "_optimizer_state_dict_post_hooks", None)
    is_changed = bool(hooks) or type(optimizer).state_dict is not Optimizer.state_dict
    return is_changed and not is_zero(optimizer)


class ExtraState:
    """What an optimizer's `state_dict` has beside its state and its groups."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        items = self._optimizer.state_dict().items()
        return {key: value for key, value in items if key not in _USUAL_KEYS}

    def load_state_dict(self, extra: dict[str, Any]) -> None:
        if not extra:
            return
        optimizer, loaded = self._optimizer, dict(self._optimizer.state)
        optimizer.load_state_dict(optimizer.state_dict() | extra)
        optimizer.state.update(loaded)  # PyTorch has rounded each slot to its parameter's dtype.
