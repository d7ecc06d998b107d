"""Give an optimizer exactly the state that was saved, matching everything by parameter."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from anyshard._documents import tags
from anyshard._documents.catalog import Optimizer, ParameterGroup
from anyshard._documents.routes import keys_in
from anyshard._documents.tags import origin_of
from anyshard._documents.values import same
from anyshard._job.load_plan import ABSENT, FRESH, LoadPlan, value_named
from anyshard._job.saved_trees import origin_route
from anyshard._sources.problems import report
from anyshard.torch._live.optimizers import (
    NOT_HYPERPARAMETERS,
    GroupMember,
    LiveGroup,
    LiveOptimizer,
    Stepper,
    by_parameter,
)
from anyshard.torch._live.values import dtype_named, to_tensor
from anyshard.torch._loading.handing_over import Restored, hand_over
from anyshard.torch._loading.slots import SlotTargets
from anyshard.torch._loading.values import SavedValues

# These say how a step is computed on the machine at hand, so they stay as the job set them.
_KEPT = (*NOT_HYPERPARAMETERS, "foreach", "fused", "capturable", "differentiable")


def saved_name_of(live: LiveOptimizer, plan: LoadPlan, *, alone: bool) -> str | None:
    """None if there is no such optimizer, or if it is to be loaded as any other object."""
    saved, wanted = plan.saved, plan.names.renamed(live.name)
    known = {*saved.optimizers, *(name for name, _ in saved.slots if name)}
    name = wanted if wanted in known else next(iter(known)) if alone and len(known) == 1 else None
    keys = keys_in(origin_route(saved.optimizers.get(name or "", Optimizer()))) or (name,)
    if keys == (wanted,):
        return name
    value = saved.values.get(wanted)
    if all(each.is_by_parameter for each in live.steppers):
        return None if isinstance(value, dict) and "param_groups" in value else name
    return None if value is not None or keys[0] == wanted else name


def can_take_whole(live: LiveOptimizer, plan: LoadPlan) -> bool:
    """Whether the value of its name, if there is one, may go to its `load_state_dict`."""
    first = live.steppers[0]
    if first.has_own_dict and not first.is_by_parameter:
        return True
    match value_named(plan.saved.values, plan.names.renamed(live.name)):
        case {"param_groups": [*groups]}:
            lists = [each.get("params") if isinstance(each, dict) else None for each in groups]
            sizes = [len(each) if isinstance(each, list) else None for each in lists]
            return sizes == [len(each["params"]) for each in first.optimizer.param_groups]
    return False


class OptimizerTargets:
    def __init__(self, slots: SlotTargets, values: SavedValues, plan: LoadPlan) -> None:
        self._slots, self._values, self._plan = slots, values, plan
        self._live, self._saved = live, saved = slots.live, slots.saved
        plan.optimizers.add(slots.name)
        if slots.is_native and not self._is_of_saved_kind():
            return
        self._group_of = {p: group for group in saved.groups.values() for p in group.parameters}
        self._known = {
            *self._group_of,
            *saved.state,
            *(p for o, p in plan.saved.slots if o == slots.name),
        }
        if (
            self._known
            and not self._group_of
            and any(g.hyperparameters for g in saved.groups.values())
        ):
            report(
                f"the saved groups of {slots.name!r} have no members, so the job keeps its own"
                " settings. To restore them, import the checkpoint with groups="
            )
        self._unmatched = {id(group): group for group in saved.groups.values()}
        self._restored = {id(each): Restored({}, {}, {}) for each in live.steppers}
        by_place = self._names_by_place()
        for group in live.groups:
            self._add_group(group, by_place)
        self._add_empty_groups()
        for stepper in live.steppers:
            self._add_stepper(stepper)

    def _is_of_saved_kind(self) -> bool:
        """The first release saved the class of a trainer's wrapper."""
        saved, (kind, *_) = self._saved.algorithm, self._live.labels
        labels = [*self._live.labels, f"Fabric{kind}"]
        if saved in labels or saved in map(self._plan.names.renamed, self._live.labels):
            return True
        self._plan.refuse(
            f"optimizer {self._live.name!r} is {kind}, but {saved} was saved;"
            f" if their state is alike, pass rename={{{kind!r}: {saved!r}}}"
        )
        return False

    def _names_by_place(self) -> dict[int, str]:
        """Where a state dict only numbered its parameters, PyTorch goes by their order."""
        keys = origin_of(self._saved).get("keys")
        is_numbered = keys == "numbers" or (
            not self._slots.is_native and all(name.isdecimal() for name in self._group_of)
        )
        members = [member for group in self._live.groups for member in group.members]
        if not is_numbered and (keys != "listed" or any(map(self._named, members))):
            return {}
        sizes = [len(group.parameters) for group in self._saved.groups.values()]
        if sizes != [len(group.members) for group in self._live.groups]:
            return {}
        for member, name in zip(members, self._group_of, strict=False):
            guessed = None if name.isdecimal() else self._plan.saved.find(name)
            shapes = {
                each.shape
                for each in self._plan.saved.slots.get((self._slots.name, name), {}).values()
            }
            if guessed and guessed.shape in shapes - {tuple(self._slots.model_of(member).shape)}:
                return {}  # The job has reordered them, so the import's guess is all there is.
        return {
            id(each.parameter): name for each, name in zip(members, self._group_of, strict=False)
        }

    def _named(self, member: GroupMember) -> str | None:
        def first_known(names: list[str]) -> str | None:
            return next(filter(self._known.__contains__, self._plan.names.owners(names)), None)

        return first_known(member.names) or first_known(self._live.attribute_names(member))

    def _add_group(self, group: LiveGroup, by_place: Mapping[int, str]) -> None:
        first: tuple[str, ParameterGroup] | None = None
        for member in group.members:
            name = by_place.get(id(member.parameter)) or self._named(member)
            if name is None and self._group_of and member.parameter.requires_grad:
                self._plan.missing.append(f"{self._live.name}/{member.names[0]}")
                continue
            state = self._slots.state_for(group, member, name or "")
            if member.is_ours:
                self._restored[id(group.stepper)].states[member.parameter] = state
            if (saved := self._group_of.get(name or "")) is not None:
                self._unmatched.pop(id(saved), None)
                first = first or (member.names[0], saved)
                ours, theirs = saved.hyperparameters, first[1].hyperparameters
                if ours is not theirs and (key := _difference(theirs, ours)):
                    self._plan.refuse(
                        f"optimizer {self._live.name!r} has it in one group with {first[0]!r}, but"
                        f" their {key!r} were {ours.get(key)!r} and {theirs.get(key)!r}",
                        member.names[0],
                    )
        if first is not None:
            self._add_settings(group, first[1])

    def _add_empty_groups(self) -> None:
        """A scheduler works on from their rates too, and all ranks must agree on its state."""
        empty = [group for group in self._live.groups if not group.members]
        if len(empty) == len(self._unmatched):
            for group, saved in zip(empty, self._unmatched.values(), strict=True):
                self._add_settings(group, saved)

    def _add_settings(self, group: LiveGroup, saved: ParameterGroup) -> None:
        live = group.settings
        wanted = {
            key: value
            for key, value in saved.hyperparameters.items()
            if key not in _KEPT and not (key == "name" and key in live)
        }
        settings = self._slots.rebuilt(self._live.name, wanted, live) or {}
        for key, value in settings.items():
            dtype = self._saved.attributes.get(tags.SETTING_DTYPE + key)
            is_the_jobs_choice = key in ("lr", "betas") and key in live
            if isinstance(value, np.ndarray) and isinstance(live.get(key), torch.Tensor):
                settings[key] = to_tensor(value)
            elif dtype and not is_the_jobs_choice:
                settings[key] = _as_tensor(value, dtype_named(dtype))
        self._restored[id(group.stepper)].settings[group.number] = settings
        if live is not group.stepper.optimizer.param_groups[group.number]:
            self._plan.afterwards.append(partial(live.update, settings))

    def _add_stepper(self, stepper: Stepper) -> None:
        restored, plan = self._restored[id(stepper)], self._plan
        given = stepper.state_dict if stepper.is_by_parameter else None
        present = by_parameter(stepper.optimizer, given)[1] if given else {}
        other = self._saved.attributes.get(tags.OTHER_STATE, {})
        restored.others.update(self._slots.rebuilt(self._live.name, other, present) or {})
        extra = self._extra_for(stepper)
        is_converted = tags.CONVERTED in self._saved.attributes or not self._slots.is_native
        plan.afterwards.append(partial(hand_over, stepper, restored, extra, is_converted))

    def _extra_for(self, stepper: Stepper) -> dict[str, Any]:
        """What its `state_dict` had besides. An import leaves that under the optimizer's key."""
        plan, name = self._plan, stepper.extra_name
        if not stepper.is_custom:
            if not plan.saved.values.get(plan.names.renamed(name)):
                plan.value(name)  # An empty one is no loss.
            return {}
        present = stepper.extra if isinstance(stepper.state_dict, Mapping) else {}
        value = plan.value_of_any_kind(name) if stepper.has_own_dict else plan.value(name)
        if value is FRESH:
            return present
        if value is ABSENT and not self._slots.is_native:
            value = plan.value(name := self._live.name)
        extra = self._values.restored(name, value, present, is_beside_optimizer=True)
        if extra is ABSENT and present and (self._slots.is_native or origin_of(self._saved)):
            plan.missing.append(stepper.extra_name)
        return extra if isinstance(extra, dict) else {}


def _difference(first: Mapping[str, Any], second: Mapping[str, Any]) -> str | None:
    keys = sorted({*first, *second} - {*_KEPT, "name"})
    return next((key for key in keys if not same(first.get(key), second.get(key))), None)


def _as_tensor(value: Any, dtype: torch.dtype) -> Any:
    return torch.tensor(value, dtype=dtype) if isinstance(value, int | float) else value
