"""Every private name of PyTorch's that the adapter uses. One that is gone is an error."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from anyshard._errors import Code, Error

# The children of wrappers: that of `torch.compile`, and that of activation checkpointing.
COMPILED, CHECKPOINTED = "_orig_mod", "_checkpoint_wrapped_module"


def _private(owner: object, *names: str) -> Any:
    """The first of `names` that this version has."""
    for name in names:
        if hasattr(owner, name):
            return getattr(owner, name)
    raise Error(
        Code.UNSUPPORTED_FEATURE,
        f"torch {torch.__version__} has no {names[0]!r} in {type(owner).__name__}, and this"
        " version of anyshard needs it",
    )


def children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Unlike `named_children`, with a shared child under each of its names."""
    return _private(module, "_modules")  # type: ignore[no-any-return]


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    return _private(module, "_parameters")  # type: ignore[no-any-return]


def unsaved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    names = _private(module, "_non_persistent_buffers_set")
    buffers = _private(module, "_buffers") if names else {}
    return {name: each for name, each in buffers.items() if name in names and each is not None}


def saved_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its own parameters and persistent buffers."""
    unsaved = _private(module, "_non_persistent_buffers_set")
    tensors = {**own_parameters(module), **_private(module, "_buffers")}
    return {n: each for n, each in tensors.items() if n not in unsaved and each is not None}


def loading_code(module: nn.Module) -> list[Callable[..., Any]]:
    """What sees the entries of a state dict on their way into this module."""
    hooks = _private(module, "_load_state_dict_pre_hooks").values()
    return [module.load_state_dict, _private(module, "_load_from_state_dict"), *hooks]


def has_hooks(optimizer: Optimizer, method: str) -> bool:
    """On "state_dict" or "load_state_dict". A wrapper that skipped `__init__` can have none."""
    names = [f"_optimizer_{method}_{when}_hooks" for when in ("pre", "post")]
    return any(
        getattr(optimizer, name, None)
        if name in Optimizer.__annotations__
        else _private(optimizer, name)
        for name in names
    )


def write_count(tensor: torch.Tensor) -> int:
    return int(_private(tensor, "_version"))


def _strided_shard() -> Any:
    return _private(sys.modules["torch.distributed.tensor.placement_types"], "_StridedShard")


def split_factor(placement: object) -> int | None:
    """If the placement is FSDP2's strided shard."""
    strided = _strided_shard()
    return int(_private(placement, "split_factor")) if isinstance(placement, strided) else None


@cache
def strides_by_sections() -> bool:
    """Whether a strided shard cuts each section by itself. Those of torch 2.9 cut the whole."""
    split = _private(_strided_shard()(0, split_factor=2), "_split_tensor")
    with suppress(AssertionError):  # Those of 2.6 have only even cuts.
        first = split(torch.arange(10, device="cpu"), 2, with_padding=False)[0][0]
        return bool(first.tolist() == [0, 1, 2, 5, 6, 7])
    return False


def with_hidden_gradients(module: nn.Module) -> Iterator[torch.Tensor]:
    """The parameters for which FSDP2 has accumulated into tensors that `grad` does not show."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(module, fsdp.FSDPModule):
        return
    groups = _private(
        _private(module, "_get_fsdp_state")(), "_fsdp_param_groups", "_fsdp_param_group"
    )
    for group in groups if isinstance(groups, list) else filter(None, [groups]):
        for each in _private(group, "fsdp_params"):
            has_run = _private(each, "all_gather_outputs")
            if _private(each, "unsharded_accumulated_grad") is not None or (
                has_run and _private(each, "_unsharded_param").grad is not None
            ):
                yield _private(each, "sharded_param")


def store_of(group: dist.ProcessGroup) -> Any:
    if hasattr(group, "get_group_store"):  # from torch 2.9
        return group.get_group_store()
    return _private(dist.distributed_c10d, "_get_process_group_store")(group)


def is_sharded_tensor(item: object) -> bool:
    """FSDP1's. Its module takes long to import, and no instance exists before it is."""
    module = sys.modules.get("torch.distributed._shard.sharded_tensor")
    return module is not None and isinstance(item, _private(module, "ShardedTensor"))


def empty_wrapper(kind: type, shape: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor subclass with no attributes yet, as unpickling makes one."""
    make = _private(torch.Tensor, "_make_wrapper_subclass")
    return make(kind, shape, dtype=dtype, device=device)  # type: ignore[no-any-return]
