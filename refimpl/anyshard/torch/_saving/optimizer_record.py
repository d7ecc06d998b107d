"""What one rank saves of an optimizer."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from anyshard._documents import tags
from anyshard._documents.catalog import Optimizer, ParameterGroup
from anyshard._documents.tags import TreePath
from anyshard._documents.values import encode_named
from anyshard.torch._live.optimizers import (
    GroupMember,
    LiveOptimizer,
    by_parameter,
    is_converted,
    settings_of,
)
from anyshard.torch._live.placements import is_dense, local_tensor
from anyshard.torch._live.subclasses import is_subclass
from anyshard.torch._live.values import dtype_name, to_value


class OptimizerRecord:
    """Its groups get their names once all ranks have met.

    Attributes:
        slots: each parameter's tensors. One inside a list or a dict has its keys joined by dots.
    """

    def __init__(self, live: LiveOptimizer) -> None:
        self.live = live
        self.slots: list[tuple[GroupMember, dict[str, Any]]] = []
        self._state: dict[str, dict[str, Any]] = {}
        self._attributes: dict[str, Any] = {tags.FROM_TORCH: True}
        self._counts: defaultdict[object, dict[str, torch.Tensor]] = defaultdict(dict)
        states: dict[int, Any] = {}
        others: dict[Any, Any] = {}
        for each in live.steppers:
            own, other = by_parameter(each.optimizer, each.state_dict)
            states, others = states | own, others | other
            if each.has_own_dict and is_converted(each.optimizer, each.state_dict):
                self._attributes[tags.CONVERTED] = True
        self._settings = []
        for stepper, number, settings, members in live.groups:
            if settings is stepper.optimizer.param_groups[number]:
                settings = stepper.state_dict["param_groups"][number]
            self._settings.append({k: self._plain(k, v) for k, v in settings_of(settings).items()})
            for member in members:
                if member.is_ours and id(member.parameter) in states:
                    self._add_state(member, states[id(member.parameter)])
        for alike in self._counts.values():  # A GPU is waited for once, and not once for each.
            for name, count in zip(alike, torch.stack([*alike.values()]).tolist(), strict=True):
                self._state[name]["step"] = int(count) if float(count).is_integer() else count
        if others:
            self._attributes[tags.OTHER_STATE] = to_value(others)

    def claims(self) -> list[tuple[str, str | None]]:
        """This rank's side of `name_groups`: each group's settings, and the name it has, if any."""
        seen: Counter[str] = Counter()
        claims = []
        for settings in self._settings:
            text = repr(sorted(encode_named(settings).items()))
            seen[text] += 1
            label = settings.get("name")
            claims.append((f"{seen[text]} {text}", label if isinstance(label, str) else None))
        return claims

    def named(self, group_names: dict[str, str]) -> Optimizer:
        groups = {
            group_names[key]: ParameterGroup([each.names[0] for each in group.members], settings)
            for (key, _), group, settings in zip(
                self.claims(), self.live.groups, self._settings, strict=True
            )
        }
        return Optimizer(self.live.labels[0], groups, self._state, self._attributes)

    def _add_state(self, member: GroupMember, state: Mapping[str, Any]) -> None:
        name, parameter = member.names[0], member.parameter
        values: dict[str, Any] = {}
        slots: dict[str, Any] = {}

        def keep(path: TreePath, tensor: Any) -> str | None:
            is_scalar = is_dense(tensor) and not tensor.ndim and not is_subclass(tensor)
            if is_scalar and parameter.ndim and local_tensor(tensor) is tensor:
                return None
            slots[slot := ".".join(map(str, path))] = tensor
            return slot

        for slot, item in state.items():
            if not isinstance(item, torch.Tensor):
                values |= to_value({slot: item}, keep, parameter.device.type)
            elif slot == "step" and not item.ndim:
                values[slot] = self._counts[item.device, item.dtype][name] = local_tensor(item)
                self._attributes[tags.STEP_DTYPE] = dtype_name(item.dtype)
            elif item.ndim:
                slots[slot] = item
            elif not keep((slot,), item):
                values[slot] = to_value(item, home=parameter.device.type)
        self.slots.append((member, slots))
        if values:
            self._state[name] = values

    def _plain(self, key: str, value: Any) -> Any:
        """A learning rate is saved as a number, even where it is held in a tensor."""
        is_tensor = isinstance(value, torch.Tensor)
        if is_tensor and (not value.ndim or (key in ("lr", "betas") and value.numel() == 1)):
            self._attributes[tags.SETTING_DTYPE + key] = dtype_name(value.dtype)
            return value.item()
        if isinstance(value, tuple) and key == "betas":
            return tuple(self._plain(key, each) for each in value)
        return to_value(value)
