"""Megatron saves its groups' settings without their members. Recover those, and make them again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from anyshard._documents.catalog import Optimizer
from anyshard._documents.values import same
from anyshard._formats.megatron.keys import is_expert, stacked_axes
from anyshard._layout.integers import Shape
from anyshard._sources.problems import refused

GroupSettings = dict[str, Any]

_EXPERTS = "is_expert_parallel"
_EMBEDDINGS = ("word_embeddings.weight", "output_layer.weight")


class _Treatment(NamedTuple):
    """What Megatron's own rule sorts parameters by."""

    decays: bool
    is_decoupled: bool  # It has the embeddings' learning rate.


def without_expert_twins(groups: Sequence[GroupSettings]) -> list[GroupSettings]:
    """Expert parallelism splits a group in two with the same settings, which is only a layout."""
    dense = [group for group in groups if group.get(_EXPERTS) is not True]
    return [
        group
        for group in groups
        if group.get(_EXPERTS) is not True
        or not any(same(_timeless(group) | {_EXPERTS: False}, _timeless(each)) for each in dense)
    ]


def _timeless(group: GroupSettings) -> GroupSettings:
    """Fused optimizers count no steps in a group that is empty on their rank."""
    return {key: setting for key, setting in group.items() if key != "step"}


def has_expert_groups(groups: Sequence[GroupSettings]) -> bool:
    return any(group.get(_EXPERTS) is True for group in groups)


def members_by_order(state: Sequence[str], model: Sequence[str], count: int) -> list[list[str]]:
    """An optimizer that is not distributed saves group after group, each in the model's order.

    So the order of its state decides the members, if it starts over as often as groups do.
    """
    position = {name: number for number, name in enumerate(model)}
    if position.keys() != set(state):
        return []
    members = [list(state[:1])]
    for before, name in pairwise(state):
        if position[name] < position[before]:
            members.append([])
        members[-1].append(name)
    return members if len(members) == count else []


def members_by_rule(
    groups: Sequence[GroupSettings], shapes: Mapping[str, Shape], args: Mapping[str, Any]
) -> list[list[str]]:
    """Nothing, unless the groups are just those that Megatron's rule makes of these parameters."""
    treatments = [_treatment_of(group, args) for group in groups]
    numbers = {
        (each, group.get(_EXPERTS) is True): number
        for number, (each, group) in enumerate(zip(treatments, groups, strict=True))
    }
    if None in treatments or len(numbers) < len(groups):
        return []
    decouples = any(each and each.is_decoupled for each in treatments)
    members: list[list[str]] = [[] for _ in groups]
    for name, shape in shapes.items():
        treatment = _Treatment(_decays(name, shape, args), decouples and name.endswith(_EMBEDDINGS))
        number = numbers.get((treatment, is_expert(name)), numbers.get((treatment, False)))
        if number is None:
            return []
        members[number].append(name)
    return members if all(members) else []


def _treatment_of(group: GroupSettings, args: Mapping[str, Any]) -> _Treatment | None:
    """None for a group that a script has made by a rule of its own."""
    decay, rate = (group.get(key, group.get(f"pre_{key}")) for key in ("wd_mult", "lr_mult"))
    has_own_rate = group.get("default_config") is False  # 0.16 marks decoupled rates only so.
    if not all(isinstance(each, int | float) for each in (decay, rate)):
        return None
    if decay not in (0, 1) or rate != 1 or (has_own_rate and args.get("decoupled_lr") is None):
        return None
    return _Treatment(decay == 1, has_own_rate or group.get("is_decoupled_lr") is True)


def _decays(name: str, shape: Shape, args: Mapping[str, Any]) -> bool:
    is_qk_norm = "q_layernorm." in name or "k_layernorm." in name
    if is_qk_norm and args.get("apply_wd_to_qk_layernorm") is True:
        return True
    return len(shape) - stacked_axes(name) != 1 and not name.endswith(".bias")


def chain_of(
    optimizer: Optimizer, shapes: Mapping[str, Shape], expert_parallel: bool
) -> list[list[GroupSettings]]:
    """The groups of each optimizer that a job chains: that of the experts comes second."""
    groups = [(dict(each.hyperparameters), each.parameters) for each in optimizer.groups.values()]
    if not all("wd_mult" in settings or "pre_wd_mult" in settings for settings, _ in groups):
        groups = _sorted_by_rule(groups, shapes)
    chain: list[list[GroupSettings]] = [[], []]
    for settings, members in groups:
        for is_apart in {expert_parallel and is_expert(name) for name in members} or {False}:
            chain[is_apart].append(settings | {_EXPERTS: is_apart})
    return [each for each in chain if each]


def _sorted_by_rule(
    groups: Sequence[tuple[GroupSettings, Sequence[str]]], shapes: Mapping[str, Shape]
) -> list[tuple[GroupSettings, Sequence[str]]]:
    """Another trainer's groups as those of a Megatron job, which finds its own by these marks."""
    made: dict[bool, tuple[GroupSettings, list[str]]] = {}
    for settings, members in groups:
        for name in filter(shapes.__contains__, members):
            first, names = made.setdefault(_decays(name, shapes[name], {}), (settings, []))
            if not same(first, settings):
                cause = f"Megatron has it in one group with {names[0]!r}, whose settings differ"
                raise refused(cause, name)
            names.append(name)
    marks = {"lr_mult": 1.0, "is_decoupled_lr": False, "default_config": True}
    marks["bias_correction"] = True  # Fused optimizers ask for it.
    return [
        (marks | made[decays][0] | {"wd_mult": float(decays)}, made[decays][1])
        for decays in sorted(made, reverse=True)
    ]
