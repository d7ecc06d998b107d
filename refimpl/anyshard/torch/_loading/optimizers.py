"""Give an optimizer exactly the state that was saved, matching everything by parameter."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from anyshard._documents.catalog import Optimizer, TensorInfo, slot_name
from anyshard._documents.tags import (
    FROM_TORCH,
    MASTER_SLOT,
    OTHER_STATE,
    STEP_DTYPE,
)
from anyshard._documents.values import same
from anyshard._job.load_plan import LoadPlan
from anyshard.torch._live.optimizers import (
    NOT_HYPERPARAMETERS,
    GroupMember,
    LiveGroup,
    LiveOptimizer,
)
from anyshard.torch._live.placements import new_like
from anyshard.torch._live.values import dtype_named, from_value, torch_dtype

# These say how a step is computed on the machine at hand, so they stay as the job set them.
_KEPT = (*NOT_HYPERPARAMETERS, "foreach", "fused", "capturable", "differentiable")


class OptimizerTargets:
    """Attributes:
    name: that of the saved optimizer, or None if there is none.
    masters: by a parameter's id, the float32 copy to load in place of its rounded value.
    """

    def __init__(self, live: LiveOptimizer, plan: LoadPlan, *, alone: bool) -> None:
        self.masters: dict[int, TensorInfo] = {}
        self._live, self._plan = live, plan
        catalog = plan.saved
        known = {*catalog.optimizers, *(name for name, _ in catalog.slots if name)}
        wanted = plan.names.renamed(live.name)
        only = next(iter(known)) if alone and len(known) == 1 else None
        self.name = wanted if wanted in known else only
        if self.name is None:
            plan.missing.append(live.name)
            return
        self._saved = catalog.optimizers.get(self.name, Optimizer())
        self._slots = {p: slots for (name, p), slots in catalog.slots.items() if name == self.name}
        self._group_of = {
            parameter: group
            for group in self._saved.groups.values()
            for parameter in group.parameters
        }
        self._is_stock = live.kind.__module__.startswith("torch.optim.")
        self._is_native = FROM_TORCH in self._saved.attributes

        saved_kind, kind = self._saved.algorithm, live.kind.__name__
        if self._is_native and kind != saved_kind and plan.names.renamed(kind) != saved_kind:
            plan.refuse(
                f"optimizer {live.name!r} is {kind}, but {saved_kind} was saved;"
                f" if their state is alike, pass rename={{{kind!r}: {saved_kind!r}}}"
            )
            return
        self._unmatched = {id(group): group for group in self._saved.groups.values()}
        self._filled: dict[int, object] = {}
        self._refilled: dict[object, torch.Tensor] = {}
        for group in live.groups:
            self._add_group(group)
        self._add_empty_groups()
        for stepper in live.steppers:
            other = from_value(self._saved.attributes.get(OTHER_STATE, {}))
            plan.afterwards.append(partial(stepper.state.update, other))

    def _add_group(self, group: LiveGroup) -> None:
        first: tuple[str, Mapping[str, Any]] | None = None
        for member in group.members:
            names = self._plan.names.owners(member.names)
            sources = self._group_of, self._slots, self._saved.state
            name = next((name for name in names if any(name in each for each in sources)), None)
            if name is None and self._group_of and member.parameter.requires_grad:
                self._plan.missing.append(f"{self._live.name}/{member.names[0]}")
                continue
            self._add_state(group, member, name or names[0])
            if name in self._group_of:
                settings = self._group_of[name].hyperparameters
                self._unmatched.pop(id(self._group_of[name]), None)
                first = first or (member.names[0], settings)
                if first[1] is not settings and (key := _difference(first[1], settings)):
                    self._plan.refuse(
                        f"optimizer {self._live.name!r} has it in one group with {first[0]!r}, but"
                        f" their {key!r} were {settings.get(key)!r} and {first[1].get(key)!r}",
                        member.names[0],
                    )
        if first is not None:
            self._add_settings(group, first[1])

    def _add_empty_groups(self) -> None:
        """A scheduler works on from their rates too, and all ranks must agree on its state."""
        empty = [group for group in self._live.groups if not group.members]
        if len(empty) == len(self._unmatched):
            for group, saved in zip(empty, self._unmatched.values(), strict=True):
                self._add_settings(group, saved.hyperparameters)

    def _add_settings(self, group: LiveGroup, saved: Mapping[str, Any]) -> None:
        self._plan.afterwards.append(partial(_set_hyperparameters, group, saved, self._filled))

    def _add_state(self, group: LiveGroup, member: GroupMember, name: str) -> None:
        parameter, slots = member.parameter, dict(self._slots.get(name, {}))
        # PyTorch's own optimizers keep no master copy, and want slots of the parameter's dtype.
        master = slots.pop(MASTER_SLOT, None) if self._is_stock else None
        if master is not None:
            self._plan.passed_over.add(master.name)
            if (torch_dtype(master.dtype), master.shape) == (parameter.dtype, parameter.shape):
                self.masters[id(parameter)] = master
        if not member.is_ours:
            return
        convert = self._is_stock and (self._plan.cast or not self._is_native)
        present = group.state.get(parameter, {})
        state = {
            slot: self._restored(slot, value, parameter, group.settings[0])
            for slot, value in self._saved.state.get(name, {}).items()
        }
        for slot, new in state.items():
            if self._can_refill(old := present.get(slot), new):
                self._plan.afterwards.append(partial(old.copy_, new))
                state[slot] = old
        for slot, info in slots.items():
            dtype = torch_dtype(info.dtype)
            dtype = parameter.dtype if convert and dtype.is_floating_point else dtype
            tensor = present.get(slot)
            if not isinstance(tensor, torch.Tensor):
                tensor = None
            if tensor is None or (tensor.shape, tensor.dtype) != (info.shape, dtype):
                tensor = new_like(parameter, info.shape, dtype)
            state[slot] = tensor
            self._plan.add(slot_name(member.names[0], slot, self._live.name), tensor, info)
        self._plan.afterwards.append(partial(_set_state, group.state, parameter, state))

    def _restored(
        self, slot: str, value: Any, parameter: torch.Tensor, settings: Mapping[str, Any]
    ) -> Any:
        if slot != "step":  # PyTorch's load puts all else with the parameter too.
            return from_value(value, device=parameter.device)
        on_device = settings.get("fused") or settings.get("capturable")
        device = parameter.device if on_device else torch.device("cpu")
        if isinstance(value, int | float):
            dtype = self._saved.attributes.get(STEP_DTYPE)
            if dtype is None and not self._is_native and self._counts_in_tensors():
                dtype = "float32"
            if dtype is not None:
                return torch.tensor(value, dtype=dtype_named(dtype), device=device)
        return from_value(value, device=device)

    def _can_refill(self, old: Any, new: Any) -> bool:
        """A captured step goes on using the live tensor. Parameters may share one, though."""
        if type(old) is not torch.Tensor or not isinstance(new, torch.Tensor):
            return False
        is_alike = (old.shape, old.dtype) == (new.shape, new.dtype) and not old.is_inference()
        return is_alike and self._refilled.setdefault((old.device, old.data_ptr()), new) is new

    def _counts_in_tensors(self) -> bool:
        return self._live.kind is not torch.optim.SparseAdam and any(
            kind.__module__.startswith("torch.optim.") and kind is not torch.optim.Optimizer
            for kind in self._live.kind.__mro__
        )


def _difference(first: Mapping[str, Any], second: Mapping[str, Any]) -> str | None:
    keys = sorted({*first, *second} - {*_KEPT, "name"})
    return next((key for key in keys if not same(first.get(key), second.get(key))), None)


def _set_state(states: dict[Any, Any], parameter: torch.Tensor, state: dict[str, Any]) -> None:
    if state:
        states[parameter] = state
    else:
        states.pop(parameter, None)


def _set_hyperparameters(
    group: LiveGroup, saved: Mapping[str, Any], filled: dict[int, object]
) -> None:
    def replacing(old: Any, new: Any) -> Any:
        if isinstance(old, torch.Tensor) and isinstance(new, int | float):
            if filled.setdefault(id(old), new) != new:  # Groups share an optimizer's default.
                return torch.full_like(old, new)
            return old.fill_(new)  # A compiled or captured step reads this very tensor.
        if isinstance(old, tuple) and isinstance(new, tuple | list) and len(old) == len(new):
            return tuple(map(replacing, old, new))
        return new

    for settings in group.settings:
        for key, value in saved.items():
            if key not in _KEPT and not (key == "name" and key in settings):
                settings[key] = replacing(settings.get(key), from_value(value))
