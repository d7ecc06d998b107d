"""Import a checkpoint in the format torch_dist."""

from __future__ import annotations

import os
from typing import Any

from anyshard._documents.catalog import Explicit
from anyshard._documents.envelope import member
from anyshard._documents.routes import route_to
from anyshard._documents.tags import ROUTE
from anyshard._errors import blame
from anyshard._formats.dcp.items import is_finished, read_items
from anyshard._formats.dcp.ownership import lay_out
from anyshard._formats.importing.file_source import FilePiece, FileSource, StoredTensor
from anyshard._formats.importing.inventory import Inventory, dotted, tensors_in
from anyshard._formats.importing.markers import (
    chosen_step,
    newest_step,
    read_marker,
    read_object,
    step_folder,
)
from anyshard._formats.importing.request import Request
from anyshard._formats.megatron import optimizers
from anyshard._formats.megatron.flattened import flattened_shapes, unflattened
from anyshard._formats.megatron.keys import (
    COMMON,
    CONFIG,
    LATEST,
    MASTER_KEYS,
    OBJECTS_VALUE,
    OF_OPTIMIZER,
    SLOT_KEY,
    is_slot_of,
)
from anyshard._formats.pytorch.inert import expect
from anyshard._formats.pytorch.plain import to_plain_tree
from anyshard._formats.pytorch.saved import read_saved
from anyshard._formats.pytorch.state_dicts import mark_trained, role_by_looks
from anyshard._sources.problems import as_source, unsupported

_LEGACY_RANKS = ("mp_rank_00", "mp_rank_00_000")


def recognises(path: str) -> bool:
    return os.path.isdir(path) and (_has_signs(path) or bool(newest_step(path, _is_step)))


def _is_step(folder: str) -> bool:
    return is_finished(folder) and _has_signs(folder)


def _has_signs(path: str) -> bool:
    names = set(os.listdir(path))
    if names & {LATEST, COMMON, *_LEGACY_RANKS}:
        return True
    if not os.path.isfile(config := os.path.join(path, CONFIG)):
        return False
    with open(config, "rb") as file:
        return b"sharded_backend" in file.read(4096)


def open_source(path: str, request: Request) -> FileSource:
    folder = _step_folder(path)
    _check_backend(folder)
    found = read_items(folder)
    saved = read_saved(os.path.join(folder, COMMON))
    with as_source(saved.path):
        common = expect(to_plain_tree(saved.content, saved), dict, "its content")
    items, inventory = found.items, Inventory()
    if request.skips_state:
        items = {key: item for key, item in items.items() if not OF_OPTIMIZER.match(key)}
        common.pop("optimizer", None)
    with as_source(folder):
        tensors = {key: item for key, item in items.items() if isinstance(item, StoredTensor)}
        objects = {key: item for key, item in items.items() if key not in tensors}
        optimizers.gather_ranks_objects(objects, common)
        state = {key: tensors.pop(key) for key in list(tensors) if OF_OPTIMIZER.match(key)}
        roles = {key: role_by_looks(key, stored) for key, stored in tensors.items()}
        owners: dict[object, str] = {}
        for key, stored in tensors.items():  # An export has a tied tensor under each of its names.
            if (owner := owners.setdefault(stored.identity or key, key)) == key:
                inventory.add(key, stored, role=roles[key])
            else:
                inventory.add_alias(owner, key)
                state = {k: each for k, each in state.items() if not is_slot_of(k, key)}
        weights = {key: tensors[key] for key in owners.values() if roles[key] == "parameter"}
        slots, rest, ambiguous = optimizers.find_slots(_unflattened(state, folder), weights)
        if not request.excludes_state:
            optimizers.report_unplaced(rest, ambiguous, objects)
            for key, stored in rest.items():
                inventory.add(key, stored, role="other")
        _add_rest(inventory, {OBJECTS_VALUE: objects} if objects else {})
        world_size = lay_out(inventory, found.writers, lone_axis="tp")
        for name, own in slots.items():
            layout = inventory.tensors[name].layout if name in inventory.tensors else None
            assert not isinstance(layout, Explicit)
            for slot, stored in own.items():
                inventory.add_slot(name, slot, stored, layout)
        mark_trained(inventory)
    with as_source(saved.path):
        is_told = request.has_groups or request.excludes_state
        optimizers.add_optimizer(inventory, common, _saved_order(state, weights), is_told)
        _add_rest(inventory, common)
    return inventory.source(world_size)


def _step_folder(path: str) -> str:
    marker = os.path.join(path, LATEST)
    if not os.path.exists(marker):
        return path if _has_signs(path) else chosen_step(path, _is_step)
    name = read_marker(marker)
    return step_folder(marker, f"iter_{name:0>7}" if name.isdigit() else name)


def _check_backend(folder: str) -> None:
    if any(os.path.isdir(os.path.join(folder, name)) for name in _LEGACY_RANKS):
        cause = "it is in Megatron's legacy format, which does not say how tensors are split"
        raise unsupported(f"{cause}; save it with --ckpt-format torch_dist", file=folder)
    path = os.path.join(folder, CONFIG)
    with as_source(path):
        config = read_object(path)
        backend = member(config, "sharded_backend", str), config.get("sharded_backend_version", 1)
        if backend != ("torch_dist", 1):
            raise unsupported("its backend is {!r}, version {}, not torch_dist 1".format(*backend))


def _unflattened(state: dict[str, StoredTensor], folder: str) -> dict[str, StoredTensor]:
    shapes, made = flattened_shapes(folder) if state else {}, dict(state)
    for key in shapes.keys() & state.keys():
        with blame(tensor=key):
            made[key] = unflattened(state[key], shapes[key])
    return made


def _saved_order(state: dict[str, StoredTensor], weights: dict[str, StoredTensor]) -> list[str]:
    """Keys are in the order in which the first rank to write any of a tensor has listed them.

    That is the job's own order only if one rank has written the start of every tensor.
    """
    for stored in (*state.values(), *weights.values()):
        if not any(piece.rank == 0 and _is_first(piece) for piece in stored.pieces):
            return []
    matches = [match for match in map(SLOT_KEY.fullmatch, state) if match]
    names = [match[2] for match in matches if match[1] not in MASTER_KEYS]
    return list(dict.fromkeys(names))


def _is_first(piece: FilePiece) -> bool:
    return all(each[:1] and not each[0][0] for each in piece.placement.region.intervals)


def _add_rest(inventory: Inventory, tree: dict[Any, Any]) -> None:
    """Each tensor notes where it lay, so that an export can put it back."""
    routes = {dotted(path): list(route_to(tree, path)) for path, _ in tensors_in(tree)}
    inventory.add_rest(tree)
    for name in routes.keys() & inventory.tensors.keys():
        inventory.change(
            name, attributes={**inventory.tensors[name].attributes, ROUTE: routes[name]}
        )
