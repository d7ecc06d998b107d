"""A torch optimizer's state, by the names of its parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from anyshard._documents.tags import EXTRA_STATE
from anyshard._errors import Code, Error, log
from anyshard._state.shards import Shard
from anyshard._state.trees import members_in
from anyshard.torch._live.custom_classes import has_own, is_zero, overrides_zero, with_wrapped
from anyshard.torch._live.entries import Entry, join_name
from anyshard.torch._live.modules import Models

NOT_HYPERPARAMETERS = ("params", "param_names")
_USUAL_KEYS = ("state", "param_groups")


class GroupMember(NamedTuple):
    names: list[str]  # its own first, and then those of what it is tied to
    parameter: torch.Tensor
    is_ours: bool  # whether this rank keeps its state
    placed: Shard | None  # if it is sharded by hand


class LiveGroup(NamedTuple):
    stepper: Stepper
    number: int  # in the stepper's `param_groups`
    settings: dict[str, Any]  # ZeRO's copy of the stepper's group, or else that group itself
    members: list[GroupMember]


class Stepper:
    """An optimizer that holds state on this rank, and what its own `state_dict` makes of that."""

    def __init__(self, given: torch.optim.Optimizer, name: str) -> None:
        self.optimizer = optimizer = _inside_zero(given)
        self.extra_name = name
        is_asked = optimizer is given  # ZeRO's own methods go around those of its optimizer too.
        self.has_own_dict = is_asked and has_own(optimizer, "state_dict")
        self.is_custom = self.has_own_dict or (is_asked and has_own(optimizer, "load_state_dict"))
        if not is_asked and overrides_zero(given):
            log.warning(
                "%s has a state_dict or load_state_dict of its own, and for ZeRO neither is called;"
                " put what they add in the state by itself",
                type(given).__name__,
            )

    @cached_property
    def state_dict(self) -> Any:
        """PyTorch's own gives `state` as it is, and so is not asked."""
        return self.optimizer.state_dict() if self.has_own_dict else as_kept(self.optimizer)

    @cached_property
    def is_by_parameter(self) -> bool:
        """Whether its state dict has the usual shape. If not, only its own code can read it."""
        given, groups = self.state_dict, self.optimizer.param_groups
        try:
            keys = [key for group in given["param_groups"] for key in group["params"]]
            states = [given["state"][key] for key in keys if key in given["state"]]
            sizes = [len(group["params"]) for group in given["param_groups"]]
        except (KeyError, TypeError, IndexError):
            return False
        if not all(issubclass(kind, Mapping) for kind in set(map(type, states))):
            return False
        is_named = all(type(slot) is str and slot for slot in set().union(*states))
        return is_named and sizes == [len(group["params"]) for group in groups]

    @property
    def extra(self) -> dict[str, Any]:
        return {key: each for key, each in self.state_dict.items() if key not in _USUAL_KEYS}


def as_kept(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """A state dict whose keys are the parameters themselves."""
    return {"state": optimizer.state, "param_groups": optimizer.param_groups}


def by_parameter(
    optimizer: torch.optim.Optimizer, state_dict: Mapping[str, Any]
) -> tuple[dict[int, Any], dict[Any, Any]]:
    """The state of each parameter by its id, and the entries of `state` that belong to none."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    state, listed = state_dict["state"], set(keys)
    own = {id(p): state[key] for key, p in zip(keys, parameters, strict=True) if key in state}
    others = (key for key in state if not isinstance(key, torch.Tensor) and key not in listed)
    return own, {key: state[key] for key in others}


def is_converted(optimizer: torch.optim.Optimizer, state_dict: Mapping[str, Any]) -> bool:
    """Whether the state dict has the state or the settings in another form than they are kept."""

    def parts(given: Mapping[str, Any]) -> list[Any]:
        settings = [settings_of(group) for group in given["param_groups"]]
        return [*by_parameter(optimizer, given), settings]

    return not _is_alike(parts(state_dict), parts(as_kept(optimizer)))


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in group.items() if key not in NOT_HYPERPARAMETERS}


def _is_alike(first: Any, second: Any) -> bool:
    if first is second:
        return True
    ours, theirs = members_in(first), members_in(second)
    if ours is None or theirs is None or isinstance(first, dict) != isinstance(second, dict):
        return False
    return ours.keys() == theirs.keys() and all(_is_alike(ours[k], theirs[k]) for k in ours)


class LiveOptimizer:
    """One or several optimizers of one kind. ZeRO and trainers' wrappers are looked through.

    Attributes:
        labels: the name of their class, and then those of any wrappers.
    """

    def __init__(self, entry: Entry, models: Models) -> None:
        self.entry, self.name, self._models = entry, entry.name, models
        self._outer = [with_wrapped(each)[-1] for each in entry.item]
        self.steppers = [
            Stepper(each, join_name(self.name, EXTRA_STATE, *([n] if n else [])))
            for n, each in enumerate(self._outer)
        ]
        self.kind = type(self.steppers[0].optimizer)
        wrappers = with_wrapped(entry.item[0])[:-1]
        self.labels = [self.kind.__name__, *(type(each).__name__ for each in wrappers)]
        if others := {type(each.optimizer).__name__ for each in self.steppers} - {self.labels[0]}:
            cause = f"{self.name!r} has both {self.labels[0]} and {min(others)}"
            raise Error(Code.INVALID_ARGUMENT, f"{cause}; give each its own key")
        self._strays: list[torch.Tensor] = []

    @cached_property
    def groups(self) -> list[LiveGroup]:
        groups, places = [], count()
        for outer, stepper in zip(self._outer, self.steppers, strict=True):
            pairs = zip(outer.param_groups, stepper.optimizer.param_groups, strict=True)
            for number, (group, own) in enumerate(pairs):
                ours = set(map(id, own["params"]))
                members = [self._member(p, next(places), id(p) in ours) for p in group["params"]]
                groups.append(LiveGroup(stepper, number, group, members))
        self._check_strays(next(places))
        return groups

    def attribute_names(self, member: GroupMember) -> list[str]:
        """DCP names an optimizer's parameters so, even if a hook renames them in the model."""
        found = self._models.by_attribute.get(id(member.parameter))
        return found.names if found else []

    def as_objects(self) -> list[Entry]:
        """For those whose state dicts only their own code can read."""
        names = (join_name(self.name, n) if n else self.name for n in count())
        return [Entry(self.entry.key, next(names), each.optimizer) for each in self.steppers]

    def check_is_within(self, ranks: Sequence[int]) -> None:
        """No rank declares the state that ZeRO keeps elsewhere, so no commit would miss it."""
        for group in (each.process_group for each in self._outer if is_zero(each)):
            if outside := set(dist.get_process_group_ranks(group)).difference(ranks):
                raise Error(
                    Code.INVALID_ARGUMENT,
                    f"optimizer {self.name!r} keeps some of its state on rank {min(outside)},"
                    " which takes no part in this save",
                )

    def _member(self, parameter: torch.Tensor, place: int, is_ours: bool) -> GroupMember:
        if (found := self._models.find(parameter)) is None:  # PyTorch goes by its place too.
            self._strays.append(parameter)
            return GroupMember([f"{self.name}.{place}"], parameter, is_ours, None)
        placed = found.tensor if isinstance(found.tensor, Shard) else None
        return GroupMember(found.names, parameter, is_ours, placed)

    def _check_strays(self, total: int) -> None:
        if not (self._strays and self._models.tensors):
            return
        cause = (
            f"optimizer {self.name!r} has a parameter of shape {tuple(self._strays[0].shape)} that"
            " is in no module of the state"
        )
        is_sharded = any(isinstance(each.tensor, DTensor) for each in self._models.tensors)
        if is_sharded and len(self._strays) == total and not isinstance(self._strays[0], DTensor):
            advice = "pass its module too, and make the optimizer after sharding the model"
            raise Error(Code.INVALID_ARGUMENT, f"{cause}; {advice}")
        log.warning("%s, so its own value is not saved or loaded; put it in the state too", cause)


def _inside_zero(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    if not is_zero(optimizer):
        return optimizer
    inner = getattr(optimizer, "optim", None)
    if not isinstance(inner, torch.optim.Optimizer):
        cause = "ZeroRedundancyOptimizer with overlap_with_ddp=True is not supported"
        raise Error(Code.INVALID_ARGUMENT, cause)
    return inner
