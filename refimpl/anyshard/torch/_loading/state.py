"""Match a job's modules, tensors, stateful objects and values with a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from anyshard._documents.catalog import TensorInfo, gradient_name
from anyshard._documents.tags import (
    KEY_ATTRIBUTE,
    PER_RANK_ATTRIBUTE,
    TreePath,
)
from anyshard._errors import Code, Error
from anyshard._job.load_plan import LoadPlan
from anyshard._job.saved_values import ABSENT, refill_in_place, retag_imported, value_named
from anyshard._state.names import require_tensor
from anyshard.torch._live.custom_classes import ExtraState
from anyshard.torch._live.entries import Entries, Entry, join_name, members_of
from anyshard.torch._live.modules import Models, ModelTensor, ModuleState
from anyshard.torch._live.optimizers import LiveOptimizer
from anyshard.torch._live.placements import new_like
from anyshard.torch._live.values import from_value, torch_dtype
from anyshard.torch._loading.optimizers import OptimizerTargets


def add_state(plan: LoadPlan, entries: Entries) -> None:
    models, alone = Models(entries), len(entries.optimizers) == 1
    optimizers = [
        OptimizerTargets(LiveOptimizer(entry, models), plan, alone=alone)
        for entry in entries.optimizers
    ]
    plan.keys, plan.optimizers = entries.keys, {each.name for each in optimizers}
    masters = {key: info for each in optimizers for key, info in each.masters.items()}
    for each in models.tensors:
        _add_model_tensor(plan, each, masters.get(id(each.tensor)))
    for module in models.states:
        _add_module_state(plan, module)
    # After the modules' own loading, which drops gradients where PyTorch is set to swap tensors.
    if any(info.role == "gradient" for info in plan.saved.tensors.values()):
        for each in models.tensors:
            if each.is_parameter:
                _add_gradient(plan, each)
    for entry in entries.tensors:
        _add_tensor(plan, entry)
    for entry in entries.values:
        _add_value(plan, entry)
    for entry in entries.objects:
        _add_object(plan, entry)


def _add_model_tensor(plan: LoadPlan, each: ModelTensor, master: TensorInfo | None) -> None:
    found = [(name, info) for name in each.names if (info := plan.names.find(name)) is not None]
    if not found:
        plan.missing.append(each.names[0])
    elif master is not None and found[0][1].dtype != master.dtype:
        plan.passed_over.update(info.name for _, info in found)
        plan.add(found[0][0], each.tensor, master)
    else:
        # A tie that was saved as two tensors gets both, and the load checks that they are equal.
        for name, info in {info.name: (name, info) for name, info in reversed(found)}.values():
            plan.add(name, each.tensor, info)
    if found and found[0][1].attributes.get(PER_RANK_ATTRIBUTE):
        own = (plan.rank_values() or {}).get(found[0][1].name)
        if own is not None:
            plan.afterwards.append(partial(each.tensor.copy_, from_value(own)))


def _add_gradient(plan: LoadPlan, each: ModelTensor) -> None:
    """For a checkpoint with pending gradients. A parameter that had none is left with none."""
    parameter, gradient = each.tensor, None
    if info := plan.names.find_state(None, each.names, None):
        gradient = parameter.grad
        if gradient is None:
            dtype = getattr(parameter, "grad_dtype", parameter.dtype) or torch_dtype(info.dtype)
            gradient = torch.empty_like(parameter, dtype=dtype)
        plan.add(gradient_name(each.names[0]), gradient, info)
    plan.afterwards.append(partial(setattr, parameter, "grad", gradient))


def _add_module_state(plan: LoadPlan, each: ModuleState) -> None:
    """`load_state_dict` takes extra state and computed tensors, and runs the module's hooks."""
    for key, name in each.values.items():
        if (value := plan.value(name)) is not ABSENT:
            each.state_dict[key] = from_value(value)
        else:
            plan.missing.append(name)
            del each.state_dict[key]
    plan.afterwards.append(partial(each.module.load_state_dict, each.state_dict, strict=False))


def _add_tensor(plan: LoadPlan, entry: Entry) -> None:
    if (info := plan.names.find(entry.name)) is None:
        plan.missing.append(entry.name)
    else:
        plan.add(entry.name, entry.item, info)


def _add_object(plan: LoadPlan, entry: Entry) -> None:
    present = None if entry.per_rank else entry.item.state_dict()

    def imported(path: TreePath) -> str | None:
        info = plan.names.find(join_name(entry.name, *path))
        return info.name if info and KEY_ATTRIBUTE not in info.attributes else None

    def tensor_for(path: TreePath, name: str) -> torch.Tensor:
        info, live = require_tensor(plan.saved, name), _at(present, path)
        dtype = torch_dtype(info.dtype)
        if not isinstance(live, torch.Tensor):
            tensor = torch.empty(info.shape, dtype=dtype)
        elif isinstance(live, DTensor):
            tensor = live
        else:
            tensor = new_like(live, info.shape, dtype)
        plan.add(name, tensor, info)
        return tensor

    def decode(value: Any) -> Any:
        if value is ABSENT and isinstance(entry.item, ExtraState) and not present:
            return {}
        value = retag_imported(value, present, torch.Tensor, imported)
        return value if value is ABSENT else from_value(value, tensor_for)

    _restore(plan, entry, decode, entry.item.load_state_dict)


def _add_value(plan: LoadPlan, entry: Entry) -> None:
    def checked(value: Any) -> Any:
        tensor, ours = from_value(value), (entry.item.shape, entry.item.dtype)
        is_alike = isinstance(tensor, torch.Tensor) and (tensor.shape, tensor.dtype) == ours
        if value is not ABSENT and not is_alike:
            plan.refuse("this rank saved it with another shape or dtype", entry.name)
        return tensor

    replace, info = entry.replace, plan.names.find(entry.name)
    if isinstance(entry.item, torch.Tensor):
        _restore(plan, entry, checked, entry.item.copy_)
    elif replace is None:
        cause = f"{entry.name!r} cannot be replaced where it is; keep it in a dict or a list"
        raise Error(Code.INVALID_ARGUMENT, cause)
    elif info is not None and info.attributes.get(KEY_ATTRIBUTE) == entry.key:
        # Such as a best loss, which starts as a number and then becomes a tensor.
        tensor = torch.empty(info.shape, dtype=torch_dtype(info.dtype))
        plan.add(entry.name, tensor, info)
        plan.afterwards.append(partial(replace, tensor))
    elif isinstance(entry.item, dict) and _was_saved_by_member(plan, entry):
        for member in members_of(entry):
            _add_value(plan, member)
    else:
        seen = plan.refilled
        _restore(
            plan, entry, from_value, lambda new: replace(refill_in_place(entry.item, new, seen))
        )


def _was_saved_by_member(plan: LoadPlan, entry: Entry) -> bool:
    """As a dict is once one of its numbers has become a tensor."""
    prefix = plan.names.renamed(entry.name) + "."
    return plan.value(entry.name) is ABSENT and any(
        name.startswith(prefix) and info.attributes.get(KEY_ATTRIBUTE) == entry.key
        for name, info in plan.saved.tensors.items()
    )


def _restore(
    plan: LoadPlan, entry: Entry, decode: Callable[[Any], Any], apply: Callable[[Any], object]
) -> None:
    value = plan.value(entry.name)
    if value is ABSENT and entry.per_rank:
        if (own := plan.rank_values()) is None:
            return
        value = value_named(own, plan.names.renamed(entry.name))
    if (restored := decode(value)) is ABSENT:
        plan.missing.append(entry.name)
    else:
        plan.afterwards.append(partial(apply, restored))


def _at(tree: Any, path: TreePath) -> Any:
    for key in path:
        if isinstance(tree, Mapping):
            tree = tree.get(key)
        elif isinstance(tree, list | tuple) and isinstance(key, int) and key < len(tree):
            tree = tree[key]
        else:
            return None
    return tree
