"""Modules and optimizers whose classes keep or take state where PyTorch's own do not."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from torch import nn
from torch.optim import Optimizer

from anyshard.torch import _internals

# By class name, since their libraries need not be installed.
_OPTIMIZER_WRAPPERS = {"AcceleratedOptimizer", "_FabricOptimizer", "LightningOptimizer"}
# Their loading code only copies entries, or takes a wrapper's prefix off their keys.
_PLAIN_LOADERS = (
    *("torch.nn.modules.module", "torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm"),
    *("torch.distributed.", "torch._dynamo.", "lightning_fabric.", "lightning.fabric."),
)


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


def loads_its_own_way(module: nn.Module) -> bool:
    """If so, filling its tensors in place is not known to mean the same as a load."""
    homes = (getattr(each, "__module__", None) or "" for each in _internals.loading_code(module))
    return not all(home.startswith(_PLAIN_LOADERS) for home in homes)


def inside_fabric(module: nn.Module) -> nn.Module | None:
    """Fabric's wrapper has the state dict of this module, with no prefix."""
    return module.module if type(module).__name__ == "_FabricModule" else None  # type: ignore[return-value]


def with_wrapped(optimizer: Any) -> list[Any]:
    """It, and what it wraps if it is only a trainer's wrapper. The last does the work."""
    is_wrapper = any(kind.__name__ in _OPTIMIZER_WRAPPERS for kind in type(optimizer).__mro__)
    if is_wrapper and isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        return [optimizer, *with_wrapped(inner)]
    return [optimizer]


def is_usual_optimizer(item: Any) -> bool:
    """One that holds others, and has a `state_dict` to reach them, is a stateful object."""
    if not isinstance(item, Optimizer):
        return False
    item = with_wrapped(item)[-1]
    return not (inner_optimizers(item) and has_own(item, "state_dict"))


def is_zero(optimizer: Optimizer) -> bool:
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return zero is not None and isinstance(optimizer, zero.ZeroRedundancyOptimizer)


def overrides_zero(optimizer: Optimizer) -> bool:
    methods = optimizer.state_dict, optimizer.load_state_dict
    return not all(each.__module__.startswith("torch.") for each in methods)


def inner_optimizers(optimizer: Optimizer) -> list[tuple[str, Optimizer]]:
    """The optimizers among its attributes whose state is not its own."""
    found = []
    for name, value in vars(optimizer).items() if not is_zero(optimizer) else ():
        members = list(value.values()) if isinstance(value, dict) else value
        for each in members if isinstance(members, list | tuple) else [members]:
            if isinstance(each, Optimizer) and each.state is not getattr(optimizer, "state", None):
                found.append((name, each))
    return found


def has_own(optimizer: Optimizer, method: str) -> bool:
    """Whether "state_dict" or "load_state_dict" is overridden, or has hooks."""
    function = getattr(getattr(optimizer, method), "__func__", None)
    return function is not getattr(Optimizer, method) or _internals.has_hooks(optimizer, method)
