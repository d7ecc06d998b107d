"""Mixtures of experts: a file for each expert, and parameter groups of their own."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, ParameterGroup
from anyshard._documents.values import same
from anyshard._formats.deepspeed.expert_names import (
    EXPERTS,
    count_experts,
    ep_size_of,
    parse_expert,
    renumbered,
)
from anyshard._formats.deepspeed.folder import StepFolder
from anyshard._formats.deepspeed.model import FiledEntry, Model, items_of
from anyshard._formats.importing.inventory import Inventory
from anyshard._formats.pytorch.allow_list import TensorView
from anyshard._formats.pytorch.inert import expect_counts
from anyshard._sources.problems import as_source, malformed, refused, unsupported

EXPERT_PARALLELISM = "expert_parallelism"  # the value that lets an export undo `fold_groups`

_MARKS = ("name", "moe")


def add_experts(folder: StepFolder, model: Model) -> None:
    """Put each layer's experts back in the module, after their gate, where the model has them."""
    with as_source(model.saved.path):
        if model.content.get("ds_autoep_layers") or model.content.get("autoep_layers"):
            raise unsupported("DeepSpeed's AutoEP is not supported")
        counts = expect_counts(model.content.get("num_experts") or [], "'num_experts'")
        if folder.is_universal:
            if counts and sum(count_experts(model.shapes).values()) != sum(counts):
                cause = "ds_to_universal keeps only one rank's experts"
                raise unsupported(f"{cause}; import the checkpoint that this was made from")
            return
    after: dict[str, dict[Any, FiledEntry]] = {}
    for layer, count in enumerate(counts):
        experts = _read_layer(folder, model.mp, layer, count)
        for start in count_experts(experts):
            model.expert_counts[start] = count
            after[f"{start.removesuffix(EXPERTS)}gate.wg.weight"] = experts
    module: dict[Any, FiledEntry] = {}
    for name, item in model.module.items():
        module[name] = item
        module |= after.pop(name, {})
    model.module = module | {name: item for rest in after.values() for name, item in rest.items()}


def _read_layer(folder: StepFolder, mp: int, layer: int, count: int) -> dict[Any, FiledEntry]:
    experts: dict[Any, FiledEntry] = {}
    first: dict[str, object] = {}
    for number in range(count):
        saved = folder.read(f"layer_{layer}_expert_{number}_mp_rank_{mp:02}_model_states.pt")
        items = items_of(saved, saved.content)
        for name in items:
            if not (expert := parse_expert(name)) or expert.number != number:
                raise malformed(f"it is not of expert {number}", tensor=str(name), file=saved.path)
        outline: dict[str, object] = {
            renumbered(name, 0): isinstance(held, TensorView) and (held.shape, held.dtype)
            for name, (_, held) in items.items()
        }
        if outline != (first := first or outline):
            cause = "its tensors are not like expert 0's; they are from different saves"
            raise malformed(cause, file=saved.path)
        experts |= items
    return experts


def fold_groups(inventory: Inventory, ep_sizes: Collection[int]) -> None:
    """DeepSpeed moves the experts out of the script's groups, into copies. Put them back."""
    optimizer = inventory.optimizers.get(DEFAULT_OPTIMIZER)
    if optimizer is None or not ep_sizes:
        return
    groups = {key: g for key, g in optimizer.groups.items() if not ep_size_of(g.hyperparameters)}
    copies = [group for key, group in optimizer.groups.items() if key not in groups]
    parents = [[key for key in groups if _is_copy(copy, groups[key])] for copy in copies]
    moved = []
    if (
        all(len(found) == 1 for found in parents)
        and list(groups) == [*optimizer.groups][: len(groups)]
    ):
        for copy, (key,) in zip(copies, parents, strict=True):
            groups[key] = replace(
                groups[key], parameters=(*groups[key].parameters, *copy.parameters)
            )
            moved.append(key)
        inventory.optimizers[DEFAULT_OPTIMIZER] = replace(optimizer, groups=groups)
    inventory.add_rest({EXPERT_PARALLELISM: {"ep_sizes": sorted(ep_sizes), "copied_groups": moved}})


def unfold_groups(
    groups: Mapping[str, ParameterGroup], values: Mapping[str, Any]
) -> tuple[list[ParameterGroup], int]:
    """The groups as DeepSpeed's ZeRO has them, and the number of ranks that share the experts."""
    match values.get(EXPERT_PARALLELISM):
        case {"ep_sizes": [int(ep_size)], "copied_groups": list(copied)} if ep_size > 0:
            pass
        case None:
            ep_size, copied = 1, []
        case _:
            raise refused("DeepSpeed loads a Universal Checkpoint with one ep_size for all layers")
    if any(ep_size_of(group.hyperparameters) for group in groups.values()):
        return list(groups.values()), ep_size
    experts = {key: [*filter(parse_expert, group.parameters)] for key, group in groups.items()}
    copied = [key for key in map(str, copied) if key in groups] or [*filter(experts.get, groups)]
    unfolded = [
        replace(group, parameters=[name for name in group.parameters if not parse_expert(name)])
        for group in groups.values()
    ]
    for key in copied:  # A large group has several copies. Only their settings are loaded.
        settings = {**groups[key].hyperparameters, "name": f"ep_size_{ep_size}", "moe": True}
        unfolded.append(ParameterGroup(experts.pop(key, ()), settings))
    return unfolded, ep_size


def holders_of(model: Model, ep_rank: int, ep_size: int) -> Sequence[int]:
    """The data-parallel ranks that have the same experts."""
    count = model.world_size // ep_size
    if model.is_set("use_data_before_expert_parallelism"):
        return range(ep_rank * count, (ep_rank + 1) * count)
    return range(ep_rank, model.world_size, ep_size)


def _is_copy(copy: ParameterGroup, group: ParameterGroup) -> bool:
    ours, theirs = (
        {key: value for key, value in each.hyperparameters.items() if key not in _MARKS}
        for each in (copy, group)
    )
    return same(ours, theirs)
