"""One call of a module's `load_state_dict`: what it is given, and what it has made of that."""

from __future__ import annotations

from collections.abc import Container, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from anyshard._documents import tags
from anyshard._documents.tags import MODEL, tag_of
from anyshard._documents.values import same
from anyshard._errors import Error, list_some, log
from anyshard._job.job_names import SavedTensor, without_wrappers
from anyshard._job.load_plan import ABSENT, FRESH, value_named
from anyshard.torch._internals import CHECKPOINTED, own_parameters
from anyshard.torch._live.custom_classes import loads_its_own_way
from anyshard.torch._live.entries import join_name
from anyshard.torch._live.modules import ModelTensor, ModuleState, Submodule
from anyshard.torch._live.placements import is_dense, local_tensor
from anyshard.torch._live.subclasses import is_subclass
from anyshard.torch._live.values import dtype_name, from_value, to_value
from anyshard.torch._loading.targets import Targets
from anyshard.torch._loading.values import SavedValues

_PYTORCHS_REFUSAL = "Error(s) in loading state_dict"


class ModuleCall:
    """Where a module has code of its own, that code is the judge."""

    def __init__(self, state: ModuleState, targets: Targets, values: SavedValues) -> None:
        self._state, self._targets, self._values = state, targets, values
        self._plan = plan = targets.plan
        self._live = dict(state.state_dict)
        self._names = {key: item.name for key, item in state.items.items()}
        self._withheld: list[str] = []  # keys that were not saved, which its own code may not need
        self._offered: dict[str, str] = {}  # keys that it did not ask for, and their saved names
        self._custom: dict[int, Submodule] = {}  # by id, the topmost with its own code above each
        for each in state.submodules:
            if top := self._custom.get(id(each.parent)):
                self._custom[id(each)] = top
            elif loads_its_own_way(each.module):
                self._custom[id(each)] = each
            if isinstance(each.module, nn.parallel.DistributedDataParallel | nn.DataParallel):
                raw = self._prefixed(without_wrappers(each.raw) + "module.")
                plan.names.drop_prefix(raw, self._prefixed(each.clean))

    def tensors_for_own_code(self) -> list[ModelTensor]:
        items = self._state.items.values() if self._custom else ()
        return [item.tensor for item in items if item.tensor and id(item.owner) in self._custom]

    def add_entries(self, given: Mapping[int, Any]) -> None:
        handed = self._state.state_dict  # It has `_metadata`, with the modules' versions.
        for key, (name, owner, tensor) in self._state.items.items():
            if tensor is None:
                new = self._value(key, name)
            elif (new := given.get(id(tensor), ABSENT)) is tensor.tensor or (
                nn.parameter.is_lazy(tensor.tensor) and new is ABSENT and self._was_lazy(name)
            ):
                continue
            if new is not ABSENT:
                handed[key] = new
            elif id(owner) in self._custom:
                self._withheld.append(key)
            else:
                self._plan.missing.append(tensor.names[0] if tensor else name)
                if tensor is None:
                    del handed[key]
        self._plan.afterwards.append(self._run)

    def offer(self, unclaimed: Container[str]) -> None:
        """Its own code may know what to do with what was saved under other keys."""
        handed, plan = self._state.state_dict, self._plan
        for top in {id(each): each for each in self._custom.values()}.values():
            below = self._prefixed(top.clean).removesuffix(".") or MODEL
            for tail, saved in plan.names.under(below) if not plan.names.is_by_function else ():
                if saved.info.name in unclaimed and (key := top.raw + tail) not in handed:
                    self._names[key], self._offered[key] = join_name(below, tail), saved.name
                    handed[key] = self._targets.new(self._names[key], saved, None)
        is_hopeless = len(self._withheld) == len(self._live) and not self._offered
        if is_hopeless or not (plan.strict or self._offered):
            plan.missing += [self._names[key] for key in self._withheld]
            self._withheld = [key for key in self._withheld if not self._state.items[key].tensor]
            self._names |= dict.fromkeys(self._withheld, "")  # They are reported already.
        for key in self._withheld:
            del handed[key]

    def _value(self, key: str, name: str) -> Any:
        plan, entry, live = self._plan, self._state.entry, self._live[key]
        if (saved := plan.names.tensor(name)) is not None:
            tensor = self._targets.new(name, saved, live)
            take_own_buffer(self._targets, saved, tensor)
            return tensor
        # An import leaves it in the tree that it was in, under the key that it had there.
        roots = plan.names.roots if entry.name == MODEL else [entry.name]
        spellings = [key, *(f"{root}.{key}" for root in roots)][entry.name != MODEL :]
        found = (value_named(plan.saved.values, each) for each in spellings)
        if (value := plan.value_of_any_kind(name)) is FRESH:
            return live
        if value is ABSENT:
            value = next((each for each in found if each is not ABSENT), ABSENT)
        restored = self._values.restored(name, value, live)
        is_hollow = self._values.is_imported and isinstance(live, dict) and not live
        return live if restored is ABSENT and is_hollow else restored  # DCP writes nothing of it.

    def _was_lazy(self, name: str) -> bool:
        return tag_of(self._plan.value(name)) == (tags.LAZY, None)

    def _run(self) -> None:
        plan, withheld = self._plan, set(self._withheld)
        try:
            result = self._state.module.load_state_dict(self._state.state_dict, strict=False)
        except RuntimeError as error:
            if not str(error).startswith(_PYTORCHS_REFUSAL):
                raise
            plan.refuse(" ".join(str(error).split()))
            return
        except KeyError as error:
            if not withheld:
                raise
            lacking = list_some(repr(self._names[key] or key) for key in self._withheld)
            plan.refuse(f"the module's own loading code needs {error}; not saved: {lacking}")
            return
        missing, unexpected = (
            [key.replace(f"{CHECKPOINTED}.", "") for key in getattr(result, name, otherwise)]
            for name, otherwise in (("missing_keys", withheld), ("unexpected_keys", self._offered))
        )
        plan.missing += [self._names[k] for k in missing if k in withheld and self._names[k]]
        plan.declined += [self._offered[key] for key in unexpected if key in self._offered]
        self._check_unwritten([key for key in missing if key not in self._live])
        self._check_dtypes()
        self._check_unread([k for k in unexpected if k in self._live and k not in withheld])

    def _check_unwritten(self, keys: list[str]) -> None:
        """Its `state_dict` leaves these out, though its load asks for them."""
        if not keys:
            return
        filled = {_storage_of(each) for each in self._plan.tensors.values()}
        owners = {each.raw: each for each in self._state.submodules}
        frozen: list[str] = []
        for key in keys:
            prefix, leaf = key[: key.rfind(".") + 1], key.rpartition(".")[2]
            owner = owners.get(prefix, self._state.submodules[0])
            name = self._prefixed(owner.clean + key[len(owner.raw) :])
            parameter = own_parameters(owner.module).get(leaf)
            if _storage_of(getattr(owner.module, leaf, None)) not in filled:
                is_trained = parameter is not None and parameter.requires_grad
                (self._plan.missing if is_trained else frozen).append(name)
        if frozen:
            names = list_some(map(repr, frozen), 3)
            log.warning("the module's state_dict leaves out %s, so a load leaves them too", names)

    def _check_dtypes(self) -> None:
        """Its own code may give a buffer the saved dtype. If it has not, the load has cast it."""
        handed, items = self._state.state_dict, self._state.items
        dtypes = {
            key: getattr(handed.get(key), "dtype", None) for key in items if items[key].tensor
        }
        unlike = [
            k for k, new in dtypes.items() if new != getattr(self._live[k], "dtype", new) and new
        ]
        now = self._state.module.state_dict() if unlike and not self._plan.cast else {}
        for key in filter(now.__contains__, unlike):
            if (ours := now[key].dtype) != (saved := handed[key].dtype):
                cause = f"the target is {dtype_name(ours)}, but {dtype_name(saved)} was saved"
                self._plan.refuse(f"{cause}; cast=True converts it", self._names[key])

    def _check_unread(self, keys: list[str]) -> None:
        """It writes these and has no code to read them, so they count only if they came back."""
        handed = self._state.state_dict
        for key in keys:
            old, new = self._live[key], handed[key]
            if old is not new and is_dense(old) and is_dense(new) and old.shape == new.shape:
                old.copy_(new)
        now = self._state.module.state_dict() if keys else {}
        for key in keys:
            if _is_equal(now.get(key, ABSENT), handed[key]):
                continue
            cause = "the module's state_dict has it, but its load_state_dict does not read it back"
            if self._plan.strict:
                self._plan.refuse(f"{cause} (strict=False allows that)", self._names[key])
            else:
                self._plan.declined.append(self._names[key])

    def _prefixed(self, name: str) -> str:
        return join_name(self._state.entry.name, name)


def _storage_of(tensor: Any) -> object:
    tensor = getattr(tensor, "array", tensor)
    if not is_dense(tensor) or nn.parameter.is_lazy(tensor):
        return object()
    local = local_tensor(tensor)
    return id(local) if is_subclass(local) else id(local.untyped_storage())


def _is_equal(first: Any, second: Any) -> bool:
    if not is_dense(first) or not is_dense(second):
        with suppress(Error):
            return first is second or same(to_value(first), to_value(second))
        return False
    ours, theirs = local_tensor(first), local_tensor(second)
    if is_subclass(ours) or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    words = (each.cpu().contiguous().reshape(-1).view(torch.uint8) for each in (ours, theirs))
    return torch.equal(*words)


def take_own_buffer(targets: Targets, saved: SavedTensor, tensor: Any) -> None:
    """One that was saved with `buffers="per_rank"`."""
    is_per_rank = saved.info.attributes.get(tags.PER_RANK_ATTRIBUTE)
    if is_per_rank and (own := (targets.plan.rank_values() or {}).get(saved.name)) is not None:
        targets.plan.afterwards.append(partial(tensor.copy_, from_value(own)))
