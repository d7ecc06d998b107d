"""Import Megatron-Core's torch_dist: DCP files, with what all ranks share in common.pt."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

from anyshard._documents.catalog import DEFAULT_OPTIMIZER
from anyshard._documents.envelope import member
from anyshard._documents.tags import MASTER_SLOT
from anyshard._errors import list_some
from anyshard._formats.dcp.items import is_finished, read_items
from anyshard._formats.dcp.ownership import lay_out
from anyshard._formats.importing.file_source import FileSource, StoredTensor
from anyshard._formats.importing.inventory import Inventory, as_step, as_values, children
from anyshard._formats.importing.markers import (
    chosen_step,
    newest_step,
    read_marker,
    read_object,
    step_folder,
)
from anyshard._formats.pytorch.inert import expect
from anyshard._formats.pytorch.optimizers import optimizer_of
from anyshard._formats.pytorch.plain import to_plain_tree
from anyshard._formats.pytorch.saved import read_saved
from anyshard._formats.pytorch.state_dicts import mark_trained, role_by_looks
from anyshard._sources.problems import as_source, report, unsupported

_LATEST, _CONFIG, _COMMON = "latest_checkpointed_iteration.txt", "metadata.json", "common.pt"
_LEGACY_RANKS = ("mp_rank_00", "mp_rank_00_000")
_OBJECTS_VALUE = "sharded_objects"
_OPTIMIZER = re.compile(r"(chained_[0-9]+\.)*optimizer\.")
_SLOT = re.compile(r"state\.([^.]+)\.(.+)")
_SLOTS = {"fp32_param": MASTER_SLOT, "param": MASTER_SLOT}


def recognises(path: str) -> bool:
    return os.path.isdir(path) and (_has_signs(path) or bool(newest_step(path, _is_step)))


def _is_step(folder: str) -> bool:
    return is_finished(folder) and _has_signs(folder)


def _has_signs(path: str) -> bool:
    names = set(os.listdir(path))
    if names & {_LATEST, _COMMON, *_LEGACY_RANKS}:
        return True
    if not os.path.isfile(config := os.path.join(path, _CONFIG)):
        return False
    with open(config, "rb") as file:
        return b"sharded_backend" in file.read(4096)


def open_source(path: str) -> FileSource:
    folder = _step_folder(path)
    _check_backend(folder)
    items = read_items(folder)
    saved = read_saved(os.path.join(folder, _COMMON))
    inventory = Inventory()
    with as_source(folder):
        tensors = {key: item for key, item in items.items.items() if isinstance(item, StoredTensor)}
        _add_tensors(inventory, tensors)
        objects = {key: item for key, item in items.items.items() if key not in tensors}
        inventory.add_rest({_OBJECTS_VALUE: objects} if objects else {})
    with as_source(saved.path):
        common = expect(to_plain_tree(saved.content, saved), dict, "its content")
        _add_optimizer(inventory, common)
        inventory.add_rest(common)
    return inventory.source(lay_out(inventory, items.writers, lone_axis="tp"))


def _step_folder(path: str) -> str:
    marker = os.path.join(path, _LATEST)
    if not os.path.exists(marker):
        return path if _has_signs(path) else chosen_step(path, _is_step)
    name = read_marker(marker)
    return step_folder(marker, f"iter_{name:0>7}" if name.isdigit() else name)


def _check_backend(folder: str) -> None:
    if any(os.path.isdir(os.path.join(folder, name)) for name in _LEGACY_RANKS):
        cause = "it is in Megatron's legacy format, which does not say how tensors are split"
        raise unsupported(f"{cause}; save it with --ckpt-format torch_dist", file=folder)
    path = os.path.join(folder, _CONFIG)
    with as_source(path):
        config = read_object(path)
        backend = member(config, "sharded_backend", str), config.get("sharded_backend_version", 1)
        if backend != ("torch_dist", 1):
            raise unsupported("its backend is {!r}, version {}, not torch_dist 1".format(*backend))


def _add_tensors(inventory: Inventory, tensors: dict[str, StoredTensor]) -> None:
    unplaced = []
    for key, stored in tensors.items():
        if not (prefix := _OPTIMIZER.match(key)):
            inventory.add(key, stored, role=role_by_looks(key, stored))
            continue
        slot = _SLOT.fullmatch(key, prefix.end())
        if slot and slot[2] in tensors and tensors[slot[2]].shape == stored.shape:
            inventory.add_slot(slot[2], _SLOTS.get(slot[1], slot[1]), stored)
        else:
            inventory.add(key, stored, role="other")
            unplaced.append(key)
    mark_trained(inventory)
    if unplaced:
        report(
            "optimizer state that is stored by bucket or flattened, and not in its parameter's"
            f" shape, is kept with the role 'other': {list_some(unplaced, 2)}"
        )


def _add_optimizer(inventory: Inventory, common: dict[Any, Any]) -> None:
    """Groups are saved without their members, so only a lone group's can be known."""
    found = list(_optimizers_in(common.get("optimizer")))
    groups = [group for optimizer in found for group in optimizer.pop("param_groups")]
    steps = [group["step"] for group in groups if "step" in group]
    for optimizer in found:
        if isinstance(state := optimizer.get("state"), dict) and "common_step" in state:
            steps.append(state.pop("common_step"))
    counts = {expect(as_step(step), int, "a step count") for step in steps}
    trained = list(dict.fromkeys(i.parameter for i in inventory.tensors.values() if i.parameter))
    if not found and not trained:
        return
    state = {name: {"step": min(counts)} for name in trained} if len(counts) == 1 else {}
    if len(counts) > 1:
        inventory.values["optimizer_steps"] = as_values(steps)
        report("the optimizers' step counts differ; they are in the value 'optimizer_steps'")
    if len(groups) > 1 and trained:
        report("Megatron does not save which group a parameter is in; the groups have no members")
    members = [trained if len(groups) == 1 else [] for _ in groups]
    inventory.optimizers[DEFAULT_OPTIMIZER] = optimizer_of(groups, members, state)
    if _is_hollow(common.get("optimizer")):
        del common["optimizer"]


def _optimizers_in(tree: Any) -> Iterator[dict[Any, Any]]:
    """Mixed precision wraps the optimizer's state once, and a chain of optimizers once more."""
    if isinstance(tree, dict):
        groups = tree.get("param_groups")
        if isinstance(groups, list) and all(isinstance(group, dict) for group in groups):
            yield tree
            return
    for _, child in children(tree):
        yield from _optimizers_in(child)


def _is_hollow(tree: Any) -> bool:
    return isinstance(tree, dict | list) and all(_is_hollow(child) for _, child in children(tree))
