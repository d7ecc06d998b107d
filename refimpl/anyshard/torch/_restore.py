"""Match a job's modules, tensors, stateful objects and values with a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from anyshard._documents.catalog import TensorInfo, gradient_name
from anyshard._errors import Code, Error
from anyshard.torch._custom_classes import ExtraState
from anyshard.torch._entries import KEY_ATTRIBUTE, PER_RANK_ATTRIBUTE, Entry, join_name, members_of
from anyshard.torch._imported_values import ABSENT, retag_imported, value_named
from anyshard.torch._modules import ModelTensor, ModuleState
from anyshard.torch._targets import Targets, new_like
from anyshard.torch._values import ValuePath, from_value, refill_in_place, torch_dtype


def add_model_tensor(targets: Targets, each: ModelTensor, master: TensorInfo | None) -> None:
    found = [(name, info) for name in each.names if (info := targets.find(name)) is not None]
    if not found:
        targets.missing.append(each.names[0])
    elif master is not None and found[0][1].dtype != master.dtype:
        targets.passed_over.update(info.name for _, info in found)
        targets.add(found[0][0], each.tensor, master)
    else:
        # A tie that was saved as two tensors gets both, and the load checks that they are equal.
        for name, info in {info.name: (name, info) for name, info in reversed(found)}.values():
            targets.add(name, each.tensor, info)
    if found and found[0][1].attributes.get(PER_RANK_ATTRIBUTE):
        own = (targets.rank_values() or {}).get(found[0][1].name)
        if own is not None:
            targets.afterwards.append(partial(each.tensor.copy_, from_value(own)))


def add_gradient(targets: Targets, each: ModelTensor) -> None:
    """For a checkpoint with pending gradients. A parameter that had none is left with none."""
    catalog, parameter = targets.saved._reader.catalog, each.tensor
    found = (catalog.find_state(None, name, None) for name in targets.saved_names(each.names))
    gradient = None
    if info := next(filter(None, found), None):
        gradient = parameter.grad
        if gradient is None:
            dtype = getattr(parameter, "grad_dtype", parameter.dtype) or torch_dtype(info.dtype)
            gradient = torch.empty_like(parameter, dtype=dtype)
        targets.add(gradient_name(each.names[0]), gradient, info)
    targets.afterwards.append(partial(setattr, parameter, "grad", gradient))


def add_module_state(targets: Targets, each: ModuleState) -> None:
    """`load_state_dict` takes extra state and computed tensors, and runs the module's hooks."""
    for key, name in each.values.items():
        if (value := targets.value(name)) is not ABSENT:
            each.state_dict[key] = from_value(value)
        else:
            targets.missing.append(name)
            del each.state_dict[key]
    targets.afterwards.append(partial(each.module.load_state_dict, each.state_dict, strict=False))


def add_tensor(targets: Targets, entry: Entry) -> None:
    if (info := targets.find(entry.name)) is None:
        targets.missing.append(entry.name)
    else:
        targets.add(entry.name, entry.item, info)


def add_object(targets: Targets, entry: Entry) -> None:
    present = None if entry.per_rank else entry.item.state_dict()

    def imported(path: ValuePath) -> str | None:
        info = targets.find(join_name(entry.name, *path))
        return info.name if info and KEY_ATTRIBUTE not in info.attributes else None

    def tensor_for(path: ValuePath, name: str) -> torch.Tensor:
        info, live = targets.saved.tensors[name], _at(present, path)
        dtype = torch_dtype(info.dtype)
        if not isinstance(live, torch.Tensor):
            tensor = torch.empty(info.shape, dtype=dtype)
        elif isinstance(live, DTensor):
            tensor = live
        else:
            tensor = new_like(live, info.shape, dtype)
        targets.add(name, tensor, info)
        return tensor

    def decode(value: Any) -> Any:
        if value is ABSENT and isinstance(entry.item, ExtraState) and not present:
            return {}
        value = retag_imported(value, present, imported)
        return value if value is ABSENT else from_value(value, tensor_for)

    _restore(targets, entry, decode, entry.item.load_state_dict)


def add_value(targets: Targets, entry: Entry) -> None:
    def checked(value: Any) -> Any:
        tensor, ours = from_value(value), (entry.item.shape, entry.item.dtype)
        is_alike = isinstance(tensor, torch.Tensor) and (tensor.shape, tensor.dtype) == ours
        if value is not ABSENT and not is_alike:
            targets.refuse("this rank saved it with another shape or dtype", entry.name)
        return tensor

    replace, info = entry.replace, targets.find(entry.name)
    if isinstance(entry.item, torch.Tensor):
        _restore(targets, entry, checked, entry.item.copy_)
    elif replace is None:
        cause = f"{entry.name!r} cannot be replaced where it is; keep it in a dict or a list"
        raise Error(Code.INVALID_ARGUMENT, cause)
    elif info is not None and info.attributes.get(KEY_ATTRIBUTE) == entry.key:
        # Such as a best loss, which starts as a number and then becomes a tensor.
        tensor = torch.empty(info.shape, dtype=torch_dtype(info.dtype))
        targets.add(entry.name, tensor, info)
        targets.afterwards.append(partial(replace, tensor))
    elif isinstance(entry.item, dict) and _was_saved_by_member(targets, entry):
        for member in members_of(entry):
            add_value(targets, member)
    else:
        seen = targets.refilled
        _restore(
            targets, entry, from_value, lambda new: replace(refill_in_place(entry.item, new, seen))
        )


def _was_saved_by_member(targets: Targets, entry: Entry) -> bool:
    """As a dict is once one of its numbers has become a tensor."""
    prefix = targets.renamed(entry.name) + "."
    return targets.value(entry.name) is ABSENT and any(
        name.startswith(prefix) and info.attributes.get(KEY_ATTRIBUTE) == entry.key
        for name, info in targets.saved.tensors.items()
    )


def _restore(
    targets: Targets, entry: Entry, decode: Callable[[Any], Any], apply: Callable[[Any], object]
) -> None:
    value = targets.value(entry.name)
    if value is ABSENT and entry.per_rank:
        if (own := targets.rank_values()) is None:
            return
        value = value_named(own, targets.renamed(entry.name))
    if (restored := decode(value)) is ABSENT:
        targets.missing.append(entry.name)
    else:
        targets.afterwards.append(partial(apply, restored))


def _at(tree: Any, path: ValuePath) -> Any:
    for key in path:
        if isinstance(tree, Mapping):
            tree = tree.get(key)
        elif isinstance(tree, list | tuple) and isinstance(key, int) and key < len(tree):
            tree = tree[key]
        else:
            return None
    return tree
