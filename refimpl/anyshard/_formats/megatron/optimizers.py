"""From Megatron's optimizers, in any of the forms that they save, to slots, steps and groups."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from anyshard._documents.catalog import DEFAULT_OPTIMIZER
from anyshard._documents.tags import MASTER_SLOT
from anyshard._errors import list_some, option
from anyshard._formats.importing.file_source import StoredTensor
from anyshard._formats.importing.inventory import (
    Inventory,
    as_step,
    as_values,
    children,
    tensors_in,
)
from anyshard._formats.megatron import buckets, groups
from anyshard._formats.megatron.keys import (
    EXPERT_PARALLEL,
    OF_OPTIMIZER,
    REMAINDER_SLOT,
    SLOT_KEY,
    slot_named,
)
from anyshard._formats.pytorch.inert import expect
from anyshard._formats.pytorch.optimizers import optimizer_of
from anyshard._layout.region import subrange, whole
from anyshard._sources.problems import malformed, report

SlotsByParameter = dict[str, dict[str, StoredTensor]]

# A form that is saved by bucket has one of each for every tensor and pipeline rank.
_RANKS_OBJECT = re.compile(
    r"(?:chained_([0-9]{1,9})\.)?optimizer\.distributed\.dp_group_idx_[0-9]+\."
    r"(optimizer|grad_scaler|per_bucket_numel|per_bucket_numel_unpadded)/shard_0_1"
)
_UNSAVED = "Megatron does not save which group a parameter is in"
_FORM = "param_state_sharding_type"


def find_slots(
    state: Mapping[str, StoredTensor], weights: Mapping[str, StoredTensor]
) -> tuple[SlotsByParameter, dict[str, StoredTensor], list[str]]:
    """The slots, the state that has no certain place, and the parameters that are ambiguous."""
    by_bucket = {key: stored for key, stored in state.items() if buckets.is_bucket(key, stored)}
    slots, rest, ambiguous = buckets.place(by_bucket, weights) if by_bucket else ({}, {}, [])
    for key, stored in state.items():
        match = SLOT_KEY.fullmatch(key)
        if match and (weight := weights.get(match[2])) and weight.shape == stored.shape:
            slot = slot_named(match[1])
            if slot == MASTER_SLOT and _are_one(stored, weight):
                continue  # An export lets a weight stand in for the master that it lacks.
            # An export also has each tensor under every key that a job may ask for.
            if not _are_one(slots.setdefault(match[2], {}).setdefault(slot, stored), stored):
                raise malformed(f"another key holds the {slot} of this parameter too", tensor=key)
        elif key not in by_bucket:
            rest[key] = stored
    for name, own in slots.items():
        if MASTER_SLOT in own and _is_remainder(own[MASTER_SLOT], weights[name]):
            own[REMAINDER_SLOT] = own.pop(MASTER_SLOT)
    return slots, rest, ambiguous


def _are_one(first: StoredTensor, second: StoredTensor) -> bool:
    places = [[(each.path, each.placement) for each in one.pieces] for one in (first, second)]
    return first is second or (places[0] == places[1] and not first.parts)


def _is_remainder(master: StoredTensor, weight: StoredTensor) -> bool:
    """It is int16, which `fully_reshardable` saves as float32. No weights are such integers."""
    if weight.dtype.name != "bfloat16" or master.dtype.name not in ("int16", "float32"):
        return False
    head = subrange(all_of_it := whole(master.shape), 0, min(all_of_it.size, 64))
    numbers = master.peek(head)
    if master.dtype.name == "int16" or not np.array_equal(numbers, np.trunc(numbers)):
        return master.dtype.name == "int16"
    return bool(2**8 < np.abs(numbers).max(initial=0) <= 2**15 and abs(weight.peek(head)[0]) < 2**8)


def report_unplaced(rest: Mapping[str, Any], ambiguous: list[str], objects: dict[str, Any]) -> None:
    pickled = [key for key in objects if OF_OPTIMIZER.match(key) and any(tensors_in(objects[key]))]
    if rest or pickled:
        report(
            "optimizer state that is stored by bucket or flattened, and whose parameter cannot be"
            f" proved, is kept with the role 'other': {list_some([*rest, *pickled], 2)}"
            + (f". These have equal weights: {list_some(ambiguous, 3)}" if ambiguous else "")
        )


def gather_ranks_objects(objects: dict[str, Any], common: dict[Any, Any]) -> None:
    """Put what the ranks have saved alike where the other forms have it, in `common`."""
    for key in list(objects):
        if not (match := _RANKS_OBJECT.fullmatch(key)):
            continue
        saved = expect(objects.pop(key), list, key)
        holder = expect(common.setdefault("optimizer", {}), dict, "'optimizer'")
        if match[1]:
            holder = expect(holder.setdefault(int(match[1]), {}), dict, "a chained optimizer")
        if saved and not match[2].startswith("per_bucket"):
            holder.setdefault(match[2], saved[0])


def add_optimizer(
    inventory: Inventory, common: dict[Any, Any], saved_order: list[str], is_told: bool
) -> None:
    """Take the groups and the steps out of `common`.

    Args:
        saved_order: the trained parameters as their state was saved, if that is known.
        is_told: whether the caller names the members, so that nothing need be said of them.
    """
    tree = common.get("optimizer")
    is_distributed = any(_FORM in each for each in _dicts_in(tree))
    saved, steps = _take_groups_and_steps(tree)
    trained = [name for name, info in inventory.tensors.items() if info.trainable]
    if not saved and not trained:
        return
    counts = {expect(as_step(step), int, "a step count") for step in steps}
    state = {name: {"step": min(counts)} for name in trained} if len(counts) == 1 else {}
    if len(counts) > 1:
        inventory.values["optimizer_steps"] = as_values(steps)
        report("the optimizers' step counts differ; they are in the value 'optimizer_steps'")
    settings = groups.without_expert_twins(saved)
    members = [trained] if len(settings) == 1 else []
    if not members and not is_distributed and len(settings) == len(saved):
        members = groups.members_by_order(saved_order, trained, len(settings))
    if not members and settings and trained:
        members = _members_by_rule(inventory, settings, _arguments(common), is_told)
    made = optimizer_of(settings, members or [[] for _ in settings], state)
    attributes = {EXPERT_PARALLEL: True} if groups.has_expert_groups(saved) else {}
    inventory.optimizers[DEFAULT_OPTIMIZER] = replace(made, attributes=attributes)
    for each in reversed(list(_dicts_in(tree))):  # Whatever held nothing else goes too.
        for key in [key for key, child in each.items() if _is_hollow(child)]:
            del each[key]
    if _is_hollow(tree):
        del common["optimizer"]


def _members_by_rule(
    inventory: Inventory, settings: list[dict[str, Any]], args: dict[str, Any], is_told: bool
) -> list[list[str]]:
    weights = {name: info for name, info in inventory.tensors.items() if info.role == "parameter"}
    # All of them, for a group may hold only parameters whose state could not be placed.
    members = groups.members_by_rule(settings, {n: w.shape for n, w in weights.items()}, args)
    members = members or groups.members_by_rule(
        settings, {name: info.shape for name, info in weights.items() if info.trainable}, args
    )
    if members and not is_told:
        advice = "If the job had another rule, pass " + option("groups")
        report(f"{_UNSAVED}; they go by its rule, that biases and norms do not decay. " + advice)
    elif not is_told:
        advice = "To restore their settings, name those with " + option("groups")
        report(f"{_UNSAVED}; the groups have no members. " + advice)
    return [[name for name in names if weights[name].trainable] for names in members]


def _take_groups_and_steps(tree: Any) -> tuple[list[dict[str, Any]], list[Any]]:
    """Mixed precision wraps the optimizer's state once, and a chain of optimizers once more."""
    found: list[dict[str, Any]] = []
    steps = []
    for each in list(_dicts_in(tree)):
        saved, inner = each.get("param_groups"), each.get("optimizer")
        if isinstance(saved, list) and all(isinstance(group, dict) for group in saved):
            del each["param_groups"]
            # An export has them twice: where a wrapper looks, and where a float32 optimizer does.
            found += [] if isinstance(inner, dict) and "param_groups" in inner else as_values(saved)
        if isinstance(state := each.get("state"), dict) and "common_step" in state:
            steps.append(state.pop("common_step"))
        for _, own in children(each.get("param_state")):  # 0.13 has each of rank 0's parameters'.
            steps += [own.pop("step")] if isinstance(own, dict) and "step" in own else []
    if steps:  # PyTorch's optimizers never advance a count that a load has left in their groups.
        return [{key: group[key] for key in group if key != "step"} for group in found], steps
    return found, [group["step"] for group in found if "step" in group]


def _dicts_in(tree: Any) -> Iterator[dict[Any, Any]]:
    if isinstance(tree, dict):
        yield tree
    for _, child in children(tree):
        yield from _dicts_in(child)


def _arguments(common: Mapping[Any, Any]) -> dict[str, Any]:
    """The flags that Megatron-LM's training script was given."""
    match common.get("args"):
        case {"state": dict(flags)}:
            return flags
    return {}


def _is_hollow(tree: Any) -> bool:
    return isinstance(tree, dict | list) and all(_is_hollow(child) for _, child in children(tree))
