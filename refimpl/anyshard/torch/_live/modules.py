"""A module's state dict, under the names that its entries have without any wrapper."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DataParallel, DistributedDataParallel

from anyshard._devices.torch_intake import PLAIN_TYPES
from anyshard._documents.tags import EXTRA_STATE, TreePath
from anyshard._errors import Code, Error
from anyshard._state.shards import Shard
from anyshard._state.trees import members_in
from anyshard.torch import _internals
from anyshard.torch._live.custom_classes import inside_fabric
from anyshard.torch._live.entries import Entries, Entry, join_name
from anyshard.torch._live.placements import is_dense, is_tensor, local_tensor
from anyshard.torch._live.subclasses import is_subclass


@dataclass
class ModelTensor:
    key: str
    names: list[str]  # several if it is tied
    tensor: Any  # as the state dict has it, or the Shard that the state gives for it
    parameter: torch.Tensor | None  # the one that it is, or that a hook has made it from
    follows_first_rank: bool  # as DDP makes its buffers do


class Submodule(NamedTuple):
    module: nn.Module
    raw: str  # its prefix in the state dict
    clean: str  # its prefix without wrappers
    parent: Submodule | None


class ModuleItem(NamedTuple):
    """One entry of a state dict."""

    name: str
    owner: Submodule
    tensor: ModelTensor | None  # None for extra state, and any other value


@dataclass
class ModuleState:
    entry: Entry
    submodules: list[Submodule]  # from the root down
    state_dict: dict[str, Any]
    items: dict[str, ModuleItem]

    @property
    def module(self) -> nn.Module:
        return self.submodules[0].module


class Models:
    """All modules of a state together, since a tie may reach from one to another.

    Attributes:
        loose: the state's other tensors. A Shard of a module's tensor is not among them.
    """

    def __init__(self, entries: Entries) -> None:
        self.tensors: list[ModelTensor] = []
        self.states: list[ModuleState] = []
        self._entries = entries
        self._by_identity: dict[int, ModelTensor] = {}
        self._by_place: dict[object, ModelTensor] = {}
        for entry in entries.modules:
            for module in entry.item:
                self._add_module(entry, module)
        self.loose = [entry for entry in entries.tensors if not self._describes_a_tensor(entry)]

    def find(self, parameter: torch.Tensor) -> ModelTensor | None:
        """An optimizer's parameter, wherever the state has it or a tensor over its memory."""
        return (
            self._by_identity.get(id(parameter))
            or self._elsewhere.get(_memory_of(parameter))
            or self.by_attribute.get(id(parameter))
            or self._in_objects.get(_memory_of(parameter))
        )

    def with_gradients(self) -> list[ModelTensor]:
        """Each parameter, even if a hook has split or hidden it."""
        listed = [each for each in self.tensors if each.parameter is not None]
        hidden = [each for key, each in self.by_attribute.items() if key not in self._by_identity]
        return listed + hidden

    def check_gradients_are_visible(self) -> None:
        for each in (each for state in self.states for each in state.submodules):
            for parameter in _internals.with_hidden_gradients(each.module):
                raise Error(
                    Code.INVALID_ARGUMENT,
                    "FSDP has not reduced its pending gradient; run the last backward"
                    " pass before the save with set_requires_gradient_sync(True)",
                    tensor=found.names[0] if (found := self.find(parameter)) else None,
                )

    def _add_module(self, entry: Entry, root: nn.Module) -> None:
        submodules = submodules_of(root)
        state_dict = root.state_dict(keep_vars=True)  # This makes FSDP2 put its shards back.
        owners = {each.raw: each for each in submodules}
        broadcast = {id(buffer) for each in submodules for buffer in _broadcast_by(each.module)}
        items = {}
        for given, item in state_dict.items():
            key = str(given)
            cut = key.rfind(".") + 1
            while key[:cut] not in owners:  # A hook has made the key up.
                cut = key.rfind(".", 0, cut - 1) + 1
            owner, tensor = owners[key[:cut]], None
            name = join_name(entry.name, owner.clean + key[cut:])
            if is_tensor(item) and not key.endswith(EXTRA_STATE):
                parameter = item if isinstance(item, nn.Parameter) else None
                if parameter is None:
                    parameter = _internals.own_parameters(owner.module).get(key[cut:])
                own = getattr(owner.module, key[cut:], item) if broadcast else item
                is_broadcast = id(item) in broadcast or id(own) in broadcast
                new = ModelTensor(entry.key, [name], item, parameter, is_broadcast)
                tensor = self._add_tensor(new)
            items[given] = ModuleItem(name, owner, tensor)
        self.states.append(ModuleState(entry, submodules, state_dict, items))

    def _add_tensor(self, new: ModelTensor) -> ModelTensor:
        (name,) = new.names
        if is_dense(new.tensor) and new.tensor.is_meta:
            raise Error(Code.INVALID_ARGUMENT, "it has no memory yet; call to_empty()", tensor=name)
        known = self._by_place.setdefault(_place_of(new.tensor), new)
        if known is new:
            self.tensors.append(new)
        elif name not in known.names:
            known.names.append(name)
        # Two parameters over one memory have a state each.
        if known.parameter is not new.parameter:
            new.names = [name, *known.names[:-1]]
        if new.parameter is not None:
            own = known if known.parameter is new.parameter else new
            self._by_identity.setdefault(id(new.parameter), own)
        return known

    def _describes_a_tensor(self, entry: Entry) -> bool:
        """A Shard of a module's own tensor says how that is sharded."""
        array = entry.item.array if isinstance(entry.item, Shard) else None
        found = self._by_place.get(_place_of(array)) or self._by_identity.get(id(array))
        if found is not None:
            found.tensor = replace(entry.item, array=found.tensor)
            found.names += [] if entry.name in found.names else [entry.name]
        return found is not None

    @cached_property
    def by_attribute(self) -> dict[int, ModelTensor]:
        """By id, the modules' parameters under the names that they have before any hook."""
        found = [
            ModelTensor(state.entry.key, [join_name(state.entry.name, each.clean + n)], p, p, False)
            for state in self.states
            for each in state.submodules
            for n, p in _internals.own_parameters(each.module).items()
            if p is not None
        ]
        return {id(each.parameter): each for each in found[::-1]}

    @cached_property
    def _elsewhere(self) -> dict[object, ModelTensor]:
        """Entries that a hook has detached, and loose tensors."""
        loose = [ModelTensor(each.key, [each.name], each.item, None, False) for each in self.loose]
        return {_memory_of(each.tensor): each for each in [*self.tensors, *loose][::-1]}

    @cached_property
    def _in_objects(self) -> dict[object, ModelTensor]:
        found = [
            ModelTensor(entry.key, [join_name(entry.name, *path)], tensor, None, False)
            for entry in self._entries.objects
            if not entry.per_rank
            for path, tensor in _tensors_in(entry.item.state_dict(), ())
        ]
        return {_memory_of(each.tensor): each for each in found[::-1]}


def submodules_of(root: nn.Module) -> list[Submodule]:
    return list(_walk(root, "", "", None))


def _walk(module: nn.Module, raw: str, clean: str, parent: Submodule | None) -> Iterator[Submodule]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel):
        cause = "FullyShardedDataParallel hides its parameters; use fully_shard (FSDP2), or pass"
        raise Error(Code.INVALID_ARGUMENT, f"{cause} an object that wraps DCP's get_state_dict")
    yield (own := Submodule(module, raw, clean, parent))
    if (inner := inside_fabric(module)) is not None:
        parallel = (each for each in module.children() if isinstance(each, DistributedDataParallel))
        yield from (Submodule(each, raw, clean, own) for each in parallel)
        yield from _walk(inner, raw, clean, own)
        return
    is_parallel = isinstance(module, DistributedDataParallel | DataParallel)
    for name, child in _internals.children(module).items():
        if child is None:
            continue
        hidden = name == _internals.CHECKPOINTED  # Its wrapper's hook drops it from the keys.
        is_wrapped = hidden or name == _internals.COMPILED or (is_parallel and name == "module")
        prefixes = raw if hidden else f"{raw}{name}.", clean if is_wrapped else f"{clean}{name}."
        yield from _walk(child, *prefixes, own)


def _broadcast_by(module: nn.Module) -> list[torch.Tensor]:
    """The buffers that DDP overwrites with its first rank's before each forward pass."""
    if not (isinstance(module, DistributedDataParallel) and module.broadcast_buffers):
        return []
    buffers = module.module.named_buffers()
    return [buffer for name, buffer in buffers if name not in module.parameters_to_ignore]


def _tensors_in(tree: Any, path: TreePath) -> Iterator[tuple[TreePath, Any]]:
    if is_tensor(tree):
        yield path, tree
    else:
        for key, each in (members_in(tree) or {}).items():
            yield from _tensors_in(each, (*path, key))


def _place_of(tensor: Any) -> object:
    """Equal for tied tensors. A DTensor's shard may be empty, so only its identity counts."""
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
    if not is_plain or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _memory_of(tensor: Any) -> object:
    """Equal for a tensor and its `detach()`, of any kind, for as long as they live."""
    tensor = tensor.array if isinstance(tensor, Shard) else tensor
    if not is_dense(tensor) or nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return id(tensor)
    if isinstance(tensor, DTensor):
        return _memory_of(local_tensor(tensor))
    if is_subclass(tensor):
        return _memory_of(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
    return id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride()
