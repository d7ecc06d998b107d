"""The optimizer of a run without ZeRO: PyTorch's state dict, which only numbers its parameters."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from anyshard._documents.catalog import DEFAULT_OPTIMIZER
from anyshard._documents.tags import MASTER_SLOT
from anyshard._errors import blame
from anyshard._formats.deepspeed.expert_names import ep_size_of, place_of
from anyshard._formats.deepspeed.folder import EXPERT_OPTIMIZER, StepFolder
from anyshard._formats.deepspeed.model import Model, check_same_save
from anyshard._formats.deepspeed.naming import cut_by_weights, name_parameters
from anyshard._formats.deepspeed.pipeline import merge_groups
from anyshard._formats.deepspeed.samples import check_replicas, checksum, sample
from anyshard._formats.importing.file_source import StoredTensor
from anyshard._formats.importing.inventory import Inventory, as_values, tensors_in
from anyshard._formats.pytorch.inert import expect, get
from anyshard._formats.pytorch.optimizers import OptimizerState, take_optimizers
from anyshard._formats.pytorch.plain import to_plain_tree
from anyshard._formats.pytorch.saved import Saved
from anyshard._sources.problems import as_source, malformed, report, unsupported

StoredWeights = Mapping[str, StoredTensor]

_INNER, _MASTERS, _FLAT_MASTERS = "optimizer_state_dict", "fp32_groups", "fp32_groups_flat"


def add_optimizer(
    inventory: Inventory, folder: StepFolder, stages: Sequence[Model], *, is_whole: bool
) -> dict[str, Any]:
    """`stages` share the weights of `inventory`. Returns what the wrapper keeps for itself."""
    model = stages[0]
    weights = {
        n: inventory.stored[n] for n, i in inventory.tensors.items() if i.role == "parameter"
    }
    if model.content.get("optimizer") is None and not folder.names(EXPERT_OPTIMIZER, model.mp):
        return {}
    with as_source(model.saved.path):
        if model.expert_counts:
            state, values = _of_expert_ranks(folder, model, weights)
            names = {key: key for key in state.state}
        else:
            read = [_read(stage.saved, weights) for stage in stages]
            state, values = _of_stages([own for own, _ in read]), read[0][1]
            found = name_parameters(state, weights, must=not is_whole or model.is_pipeline)
            if found is None:
                report("the optimizer only numbers its parameters; its state is kept under those")
                state.add_to(inventory, DEFAULT_OPTIMIZER, {}, "")
                return values
            names = found
            if not all(isinstance(key, int) for group in state.groups for key in group["params"]):
                state, names = _renamed(state, names), {}
        state.add_to(inventory, DEFAULT_OPTIMIZER, names, "")
    groups = inventory.optimizers[DEFAULT_OPTIMIZER].groups.values()
    trained = {name for group in groups for name in group.parameters}
    for name in weights:
        inventory.change(name, trainable=name in trained)
    if model.expert_counts or model.is_pipeline:
        _tie_copies(inventory, weights, trained)
    return values


def _read(saved: Saved, weights: StoredWeights) -> tuple[OptimizerState, dict[str, Any]]:
    """In mixed precision, a wrapper has the state dict, and beside it the masters."""
    with as_source(saved.path):
        tree = to_plain_tree(get(saved.content, "optimizer", dict), saved)
        inner, values = (tree.pop(_INNER), tree) if _INNER in tree else (tree, {})
        found = list(take_optimizers(root := {DEFAULT_OPTIMIZER: inner}))
        if len(found) != 1 or root:
            raise unsupported("its optimizer's state is not one state dict of PyTorch's")
        state = found[0]
        if _FLAT_MASTERS in values:
            flat = [[master] for master in expect(values.pop(_FLAT_MASTERS), list, "the masters")]
            _add_masters(state, flat)
            return cut_by_weights(state, weights), values
        if _MASTERS in values:
            _add_masters(state, expect(values.pop(_MASTERS), list, "the masters"))
        return state, values


def _add_masters(state: OptimizerState, masters: list[Any]) -> None:
    counts = [len(expect(group, list, "a group's masters")) for group in masters]
    if counts != list(map(len, state.members)):
        raise malformed("its masters do not fit its groups")
    for keys, group in zip(state.members, masters, strict=True):
        for key, master in zip(keys, group, strict=True):
            state.state.setdefault(key, {})[MASTER_SLOT] = expect(master, StoredTensor, "a master")


def _of_stages(stages: Sequence[OptimizerState]) -> OptimizerState:
    """One state dict for a whole pipeline. A tied module is known by its equal state."""
    if len(stages) == 1:
        return stages[0]
    groups: list[tuple[Any, list[str]]] = []
    state, earlier = dict[str, dict[Any, Any]](), set[object]()
    for number, stage in enumerate(stages):
        marks = {key: _mark_of(entries) for key, entries in stage.state.items()}
        kept = [[key for key in keys if marks.get(key) not in earlier] for keys in stage.members]
        state |= {
            f"{number}.{k}": stage.state[k] for keys in kept for k in keys if k in stage.state
        }
        members = [[f"{number}.{key}" for key in keys] for keys in kept]
        merge_groups(groups, list(zip(map(_settings, stage.groups), members, strict=True)))
        earlier |= set(marks.values()) - {None}
    return replace(stages[0], groups=[own | {"params": keys} for own, keys in groups], state=state)


def _mark_of(entries: dict[Any, Any]) -> object:
    """None if it has no state that another parameter could not have by chance."""
    slots = [held for _, held in tensors_in(entries) if math.prod(held.shape) > 1]
    samples = [(held.shape, sample(held)) for held in slots]
    is_telling = any((values != values[0]).any() for _, values in samples)
    return tuple([(shape, values.tobytes()) for shape, values in samples]) if is_telling else None


def _of_expert_ranks(
    folder: StepFolder, model: Model, weights: StoredWeights
) -> tuple[OptimizerState, dict[str, Any]]:
    """Each rank has its own experts' state, and a copy of the rest. The model file has rank 0's."""
    names = folder.names(EXPERT_OPTIMIZER, model.mp) or {
        0: f"expp_rank_0_mp_rank_{model.mp:02}_optim_states.pt"
    }
    first = model.saved if model.content.get("optimizer") else folder.read(names[min(names)])
    named = {size for group in _read(first, weights)[0].groups if (size := ep_size_of(group))}
    if len(named) > 1:
        raise unsupported("without ZeRO, layers that differ in their ep_size are not supported")
    model.ep_sizes.add(ep_size := named.pop() if named else max(names) + 1)
    ranks = {name: place_of(name, model.expert_counts, ep_size)[0] for name in weights}
    states = []
    for rank, saved in [(0, first), *enumerate(folder.read_ranks(names, ep_size))]:
        own = {name: stored for name, stored in weights.items() if ranks[name] in (None, rank)}
        with blame(file=saved.path):
            state, values = _read(saved, own)
            states.append((saved, _renamed(state, name_parameters(state, own, must=True) or {})))
    joined = states[0][1]
    for saved, state in states[1:]:
        check_same_save(first, saved, _summary(joined), _summary(state))
        for group, more in zip(joined.groups, state.members, strict=True):
            group["params"] = list(dict.fromkeys([*group["params"], *more]))
        for name, entries in state.state.items():
            ours = dict(tensors_in(joined.state.setdefault(name, entries)))
            for path, stored in tensors_in(entries):
                check_replicas(name, ours.get(path, stored), stored)
    return joined, values


def _summary(state: OptimizerState) -> dict[str, Any]:
    return {"param_groups": list(map(_settings, state.groups))}


def _settings(group: dict[Any, Any]) -> dict[Any, Any]:
    settings: dict[Any, Any] = as_values(group)
    return {key: value for key, value in settings.items() if key not in ("params", "param_names")}


def _renamed(state: OptimizerState, names: Mapping[str, str]) -> OptimizerState:
    """For numbers that are only one rank's, and so would mean nothing to a job."""
    groups = [
        _settings(group) | {"params": [names[key] for key in keys]}
        for group, keys in zip(state.groups, state.members, strict=True)
    ]
    return replace(state, groups=groups, state={names[k]: held for k, held in state.state.items()})


def _tie_copies(inventory: Inventory, weights: StoredWeights, trained: set[str]) -> None:
    """These files have a copy under each name of a tied weight, and only one name has state."""
    if len(trained) == len(weights):
        return
    owners = {checksum(weights[name]): name for name in weights if name in trained}
    for name, stored in weights.items():
        owner = None if name in trained else owners.get(checksum(stored))
        if owner and len(set(sample(stored).tolist())) > 1:  # Two norms may both be all ones.
            del inventory.stored[name]
            for alias in (name, *inventory.tensors.pop(name).aliases):
                inventory.add_alias(owner, alias)
