"""Import an Orbax pytree, a step with several items, or a CheckpointManager's newest step."""

from __future__ import annotations

import json
import os
from typing import Any

from anyshard._documents.values import encode
from anyshard._formats.importing.markers import chosen_step, names_in, newest_step, read_text
from anyshard._formats.importing.omissions import leave_out
from anyshard._formats.orbax.arrays import OrbaxSource
from anyshard._formats.orbax.pytrees import METADATA, Leaves, is_pytree, lay_out, read_leaves
from anyshard._formats.orbax.train_state import TreeForm, read_state
from anyshard._sources.problems import as_source, malformed, report

STEP_METADATA, _UNFINISHED = "_CHECKPOINT_METADATA", ".orbax-checkpoint-tmp"
ITEMS_VALUE = "orbax_items"
_JSON_FILES = ("metadata", "metrics", "data.json")
_TEXT = (".json", ".pbtxt", ".txt", ".yaml")
_DESCRIPTOR = "descriptor"  # Orbax's own note on a save. Its loader does without it.


def recognises(path: str) -> bool:
    return os.path.isdir(path) and (_is_step(path) or bool(newest_step(path, _is_step)))


def open_source(path: str) -> OrbaxSource:
    folder = path if _is_step(path) else chosen_step(path, _is_step)
    if _UNFINISHED in os.path.basename(folder):
        raise malformed("Orbax did not finish this save", file=folder)
    with as_source(folder):
        leaves = read_leaves(folder) if is_pytree(folder) else _read_items(folder)
        inventory = read_state(leaves.content, leaves.form)
        catalog = inventory.source(lay_out(inventory, leaves.shardings)).catalog
    return OrbaxSource(catalog, inventory.stored)


def _is_step(folder: str) -> bool:
    signs = (os.path.join(folder, sign) for sign in (STEP_METADATA, "manifest.ocdbt"))
    pytrees = (os.path.join(folder, item) for item in ("", "default"))
    return any(map(os.path.isfile, signs)) or any(map(is_pytree, pytrees))


def _read_items(folder: str) -> Leaves:
    """Several pytrees go under their items' names. A lone one needs no name."""
    items = {name: os.path.join(folder, name) for name in names_in(folder)}
    items = {name: path for name, path in items.items() if os.path.isdir(path)}
    pytrees = [name for name, path in items.items() if is_pytree(path)]
    if not pytrees:
        raise malformed(f"it has no {METADATA}, in itself or in an item", file=folder)
    for name in _listed_items(folder):
        if name not in items and name != _DESCRIPTOR:
            raise malformed(f"its item {name!r:.80} is missing", file=folder)
    leaves = Leaves({}, {}, TreeForm())
    for name, path in items.items():
        documents = [os.path.join(path, file) for file in _JSON_FILES]
        if name in pytrees:
            own, prefix = read_leaves(path), (name,) if pytrees[1:] else ()
            leaves.content.update({(*prefix, *keys): held for keys, held in own.content.items()})
            leaves.shardings.update(own.shardings)
            leaves.form.include(own.form, prefix)
        elif _is_step(path):
            raise malformed(f"it has no {METADATA}", file=path)
        elif document := next(filter(os.path.isfile, documents), None):
            leaves.content[ITEMS_VALUE, name] = _read_json(document)
        elif all(file.endswith(".json") for file in names_in(path)):  # as Grain's, by process
            held = {file: _read_json(os.path.join(path, file)) for file in names_in(path)}
            leaves.content[ITEMS_VALUE, name] = held
        elif name == _DESCRIPTOR or all(file.endswith(_TEXT) for file in names_in(path)):
            report(f"the item {path} holds no arrays, and is not JSON; not imported")
        else:
            leave_out([name], "this item is neither a pytree nor JSON", file=folder)
    return leaves


def _listed_items(folder: str) -> list[str]:
    path = os.path.join(folder, STEP_METADATA)
    document = _read_json(path) if os.path.exists(path) else None
    handlers = document.get("item_handlers") if isinstance(document, dict) else None
    return list(handlers) if isinstance(handlers, dict) else []


def _read_json(path: str) -> Any:
    """As Python writes it, with NaN and Infinity."""
    try:
        document = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise malformed(f"not valid JSON: {error}", file=path) from None
    with as_source(path):
        encode(document)  # Refuses one that is too deep to be a value.
    return document
