"""A module's parameters and buffers, under the names that they have without any wrapper."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from anyshard._errors import Code, Error
from anyshard.torch._live.entries import Entries, Entry, join_name

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # by compile and activation checkpointing


@dataclass
class ModelTensor:
    key: str
    names: list[str]  # several if it is tied
    tensor: torch.Tensor
    is_parameter: bool
    follows_first_rank: bool  # as DDP makes its buffers do


@dataclass
class ModuleState:
    """A module's state dict, which may hold more than the module's own tensors."""

    module: nn.Module
    state_dict: dict[str, Any]
    values: dict[str, str]  # from a key of the state dict to the name of its saved value


class Models:
    """All modules of a state together, since a tie may reach from one to another."""

    def __init__(self, entries: Entries) -> None:
        self.tensors: list[ModelTensor] = []
        self.states: list[ModuleState] = []
        self._by_identity: dict[int, ModelTensor] = {}
        self._by_place: dict[object, ModelTensor] = {}
        self._modules: list[nn.Module] = []
        for entry in entries.modules:
            for module in entry.item:
                self._add_module(entry, module)

    def names_of(self, parameter: torch.Tensor) -> list[str] | None:
        """Its own name first, and then those of what it is tied to."""
        found = self._by_identity.get(id(parameter))
        return found.names if found else None

    def check_gradients_are_visible(self) -> None:
        """Without gradient sync, FSDP2 accumulates into tensors that `grad` does not show."""
        for module in self._modules:
            state = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None  # type: ignore[operator]
            for group in getattr(state, "_fsdp_param_groups", ()):
                for each in group.fsdp_params:
                    whole = getattr(each, "_unsharded_param", None)
                    if each.unsharded_accumulated_grad is not None or (
                        whole is not None and whole.grad is not None
                    ):
                        raise Error(
                            Code.INVALID_ARGUMENT,
                            "FSDP has not reduced its pending gradient; run the last backward"
                            " pass before the save with set_requires_gradient_sync(True)",
                            tensor=next(iter(self.names_of(each.sharded_param) or ()), None),
                        )

    def _add_module(self, entry: Entry, root: nn.Module) -> None:
        modules = list(_walk(root, "", ""))
        self._modules += [module for module, *_ in modules]
        state_dict = root.state_dict(keep_vars=True)  # This makes FSDP2 put its shards back.
        prefixes = {raw: clean for _, raw, clean in modules}
        broadcast = {id(buffer) for module, *_ in modules for buffer in _broadcast_by(module)}
        values = {}
        for key, item in state_dict.items():
            cut = key.rfind(".") + 1
            while key[:cut] not in prefixes:  # A hook has made the key up.
                cut = key.rfind(".", 0, cut - 1) + 1
            name = join_name(entry.name, prefixes[key[:cut]] + key[cut:])
            if isinstance(item, torch.Tensor) and not key.endswith("_extra_state"):
                self._add_tensor(entry.key, name, item, id(item) in broadcast)
            else:
                values[key] = name
        self.states.append(ModuleState(root, state_dict, values))

    def _add_tensor(self, key: str, name: str, tensor: torch.Tensor, is_broadcast: bool) -> None:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            cause = "it has no memory yet; call to_empty(), or run a lazy module once"
            raise Error(Code.INVALID_ARGUMENT, cause, tensor=name)
        new = ModelTensor(key, [], tensor, isinstance(tensor, nn.Parameter), is_broadcast)
        known = self._by_place.setdefault(_place_of(tensor), new)
        if known is new:
            self.tensors.append(new)
        if name not in known.names:
            known.names.append(name)
        if known.tensor is not tensor:  # Two parameters over one memory have a state each.
            new.names = [name, *known.names[:-1]]
        self._by_identity.setdefault(id(tensor), known if known.tensor is tensor else new)


def _walk(module: nn.Module, raw: str, clean: str) -> Iterator[tuple[nn.Module, str, str]]:
    """Each module, its prefix in the state dict, and its prefix without wrappers."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel):
        cause = "FullyShardedDataParallel is not supported; use fully_shard (FSDP2)"
        raise Error(Code.INVALID_ARGUMENT, cause)
    yield module, raw, clean
    is_parallel = isinstance(module, DistributedDataParallel | DataParallel)
    for name, child in module._modules.items():
        if child is None:
            continue
        is_wrapped = name in _WRAPPED or (is_parallel and name == "module")
        hidden = name == "_checkpoint_wrapped_module"  # Its wrapper's hook drops it from the keys.
        yield from _walk(
            child,
            raw if hidden else f"{raw}{name}.",
            clean if is_wrapped else f"{clean}{name}.",
        )


def _broadcast_by(module: nn.Module) -> list[torch.Tensor]:
    """The buffers that DDP overwrites with its first rank's before each forward pass."""
    if not (isinstance(module, DistributedDataParallel) and module.broadcast_buffers):
        return []
    buffers = module.module.named_buffers()
    return [buffer for name, buffer in buffers if name not in module.parameters_to_ignore]


def _place_of(tensor: torch.Tensor) -> object:
    """Equal for tied tensors. A DTensor's shard may be empty, so only its identity counts."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
