"""A torch optimizer's state, by the names of its parameters."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from anyshard._documents.catalog import Optimizer, ParameterGroup
from anyshard._documents.tags import FROM_TORCH, OTHER_STATE, STEP_DTYPE
from anyshard._documents.values import encode_named
from anyshard._errors import Code, Error
from anyshard.torch._live.custom_classes import is_zero
from anyshard.torch._live.entries import Entry
from anyshard.torch._live.modules import Models
from anyshard.torch._live.placements import local_tensor
from anyshard.torch._live.values import dtype_name, to_value

NOT_HYPERPARAMETERS = ("params", "param_names")


class GroupMember(NamedTuple):
    names: list[str]
    parameter: torch.Tensor
    is_ours: bool  # whether this rank keeps its state


class LiveGroup(NamedTuple):
    settings: list[dict[str, Any]]  # the group, and any copy that must stay equal to it
    members: list[GroupMember]
    state: dict[Any, Any]


class LiveOptimizer:
    """One or several optimizers of one kind. ZeroRedundancyOptimizer is looked through."""

    def __init__(self, entry: Entry, models: Models) -> None:
        self.name = entry.name
        self.steppers = [_stepper(optimizer) for optimizer in entry.item]
        self.kind = type(self.steppers[0])
        self._sharded_over = [each.process_group for each in entry.item if is_zero(each)]
        if others := {type(each).__name__ for each in self.steppers} - {self.kind.__name__}:
            kinds = f"{self.kind.__name__} and {min(others)}"
            cause = f"{self.name!r} has both {kinds}; give each its own key"
            raise Error(Code.INVALID_ARGUMENT, cause)
        self.groups: list[LiveGroup] = []
        for outer, inner in zip(entry.item, self.steppers, strict=True):
            for group, own in zip(outer.param_groups, inner.param_groups, strict=True):
                ours = set(map(id, own["params"]))
                members = [
                    GroupMember(self._names(parameter, models), parameter, id(parameter) in ours)
                    for parameter in group["params"]
                ]
                self.groups.append(LiveGroup([group, own], members, inner.state))

    def check_is_within(self, ranks: Sequence[int]) -> None:
        """No rank declares the state that ZeRO keeps elsewhere, so no commit would miss it."""
        for group in self._sharded_over:
            if outside := set(dist.get_process_group_ranks(group)).difference(ranks):
                raise Error(
                    Code.INVALID_ARGUMENT,
                    f"optimizer {self.name!r} keeps some of its state on rank {min(outside)},"
                    " which takes no part in this save",
                )

    def _names(self, parameter: torch.Tensor, models: Models) -> list[str]:
        if (names := models.names_of(parameter)) is None:
            raise Error(
                Code.INVALID_ARGUMENT,
                f"optimizer {self.name!r} has a parameter of shape {tuple(parameter.shape)} that is"
                " in no module of the state; pass its module too, and make the optimizer after"
                " sharding the model",
            )
        return names


class OptimizerRecord:
    """What one rank saves of an optimizer. Its groups get their names once all ranks have met."""

    def __init__(self, live: LiveOptimizer) -> None:
        self.live = live
        self.slots: list[tuple[str, str, torch.Tensor]] = []  # parameter, slot, tensor
        self._state: dict[str, dict[str, Any]] = {}
        self._attributes: dict[str, Any] = {FROM_TORCH: True}
        self._settings = [_hyperparameters(group.settings[0]) for group in live.groups]
        self._counts: defaultdict[object, dict[str, torch.Tensor]] = defaultdict(dict)
        for group in live.groups:
            for names, parameter, is_ours in group.members:
                if is_ours and parameter in group.state:
                    self._add_state(names[0], parameter, group.state[parameter])
        for alike in self._counts.values():  # A GPU is waited for once, and not once for each.
            for name, count in zip(alike, torch.stack([*alike.values()]).tolist(), strict=True):
                self._state[name]["step"] = int(count) if float(count).is_integer() else count
        other = {
            key: value
            for stepper in live.steppers
            for key, value in stepper.state.items()
            if not isinstance(key, torch.Tensor)
        }
        if other:
            self._attributes[OTHER_STATE] = to_value(other)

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
        return Optimizer(self.live.kind.__name__, groups, self._state, self._attributes)

    def _add_state(self, name: str, parameter: torch.Tensor, state: dict[str, Any]) -> None:
        values = {}
        for slot, item in state.items():
            if not isinstance(item, torch.Tensor):
                values[slot] = to_value(item)
            elif slot == "step" and not item.ndim:
                values[slot] = self._counts[item.device, item.dtype][name] = local_tensor(item)
                self._attributes[STEP_DTYPE] = dtype_name(item.dtype)
            elif item.ndim or not parameter.ndim:
                self.slots.append((name, slot, item))
            else:
                values[slot] = to_value(item)
        if values:
            self._state[name] = values


def _hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    """A learning rate is saved as a number, even where it is held in a tensor."""

    def plain(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            return value.item()
        return tuple(map(plain, value)) if isinstance(value, tuple) else to_value(value)

    return {key: plain(value) for key, value in group.items() if key not in NOT_HYPERPARAMETERS}


def _stepper(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """The optimizer that holds this rank's state."""
    if not is_zero(optimizer):
        return optimizer
    inner = getattr(optimizer, "optim", None)
    if not isinstance(inner, torch.optim.Optimizer):
        cause = "ZeroRedundancyOptimizer with overlap_with_ddp=True is not supported"
        raise Error(Code.INVALID_ARGUMENT, cause)
    return inner
