"""From a pytree's leaves to a checkpoint's tensors, optimizer and values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, Optimizer, ParameterGroup
from anyshard._documents.routes import Route
from anyshard._documents.tags import KEY_IMPLEMENTATION, LEAF, OTHER_LEAVES
from anyshard._errors import list_some
from anyshard._formats.importing.file_source import StoredTensor
from anyshard._formats.importing.inventory import Inventory, as_values, dotted, tree_from_leaves
from anyshard._formats.orbax.leaf_notes import LeafNote, note_on_leaf, through_dicts
from anyshard._formats.orbax.naming import LeafPath, NamedLeaf, name_leaves, unboxed
from anyshard._sources.problems import report


@dataclass
class TreeForm:
    """What a pytree has besides the content of its leaves.

    Attributes:
        routes: the containers above each leaf and each empty node. By default, dicts.
        empty: None, `{}`, `[]` or `()`, for each empty node.
        keys: for each leaf that holds the data of PRNG keys, their implementation.
    """

    routes: dict[LeafPath, Route] = field(default_factory=dict)
    empty: dict[LeafPath, Any] = field(default_factory=dict)
    keys: dict[LeafPath, str] = field(default_factory=dict)

    def route(self, path: LeafPath) -> Route:
        return self.routes.get(path) or through_dicts(path)

    def include(self, other: TreeForm, prefix: LeafPath) -> None:
        above = through_dicts(prefix)
        self.routes |= {(*prefix, *at): [*above, *route] for at, route in other.routes.items()}
        self.empty |= {(*prefix, *at): node for at, node in other.empty.items()}
        self.keys |= {(*prefix, *at): name for at, name in other.keys.items()}


def read_state(
    leaves: Mapping[LeafPath, Any],
    form: TreeForm | None = None,
    *,
    warns: bool = True,
    is_delta: bool = False,
) -> Inventory:
    """`leaves` are StoredTensors and plain values."""
    form, bare, inventory = form or TreeForm(), unboxed(leaves), Inventory()
    held = {bare[path]: leaf for path, leaf in leaves.items()}
    naming = name_leaves({at: t.shape for at, t in held.items() if isinstance(t, StoredTensor)})
    if naming.rivals and warns:
        report(
            f"{dotted(naming.root)!r} is taken for the model; the tensors under"
            f" {list_some(map(dotted, naming.rivals), 3)} have the role 'other'"
        )
    others = _notes_on_others(form, leaves, bare, naming.tensors)
    notes = _notes(form, leaves, bare, naming.tensors, others)
    for path, (name, role, _, parameter, slot) in naming.tensors.items():
        details: dict[str, Any] = {"attributes": notes.get(path, {})}
        if parameter and slot:
            inventory.add_slot(parameter, slot, held[path], **details)
        else:
            trainable = name in naming.groups or None
            inventory.add(name, held[path], role=role, trainable=trainable, **details)
    if naming.groups:
        counts = {path: as_values(held[path]) for path in naming.counts}
        steps = {name: {"step": counts[at]} for at, own in naming.counts.items() for name in own}
        groups = {
            label: ParameterGroup([name for name, own in naming.groups.items() if own == label])
            for label in dict.fromkeys(naming.groups.values())
        }
        inventory.optimizers[DEFAULT_OPTIMIZER] = Optimizer("", groups, steps)
    values = [at for at in held if at not in naming.tensors and at not in naming.counts]
    inventory.add_rest(tree_from_leaves((at, as_values(held[at])) for at in values))
    if is_delta or not naming.tensors:
        inventory.values[OTHER_LEAVES] = [*others, *(own[LEAF] for own in notes.values())]
    return inventory


def _notes(
    form: TreeForm,
    leaves: Mapping[LeafPath, Any],
    bare: Mapping[LeafPath, LeafPath],
    tensors: Mapping[LeafPath, NamedLeaf],
    others: list[Any],
) -> dict[LeafPath, dict[str, Any]]:
    """Each tensor's attributes, by its unboxed path."""
    notes: dict[LeafPath, dict[str, Any]] = {}
    sizes = defaultdict[str, dict[LeafPath, int]](dict)
    for path, at in bare.items():
        if named := tensors.get(at):
            note = LeafNote(named.name, form.route(path), named.start, len(at))
            notes[at] = {LEAF: note.encoded()}
            if path in form.keys:
                notes[at][KEY_IMPLEMENTATION] = form.keys[path]
            sizes[named.role][at] = leaves[path].nbytes
    # A transform may drop any one. The smallest are the least likely to be joined to others.
    for own in sizes.values():
        notes[min(own, key=own.__getitem__)][OTHER_LEAVES] = others
    return notes


def _notes_on_others(
    form: TreeForm,
    leaves: Mapping[LeafPath, Any],
    bare: Mapping[LeafPath, LeafPath],
    tensors: Mapping[LeafPath, NamedLeaf],
) -> list[Any]:
    notes = [note_on_leaf(form.route(path), node) for path, node in form.empty.items()]
    for path, leaf in leaves.items():
        if bare[path] not in tensors:
            kind = leaf.dtype.name if isinstance(leaf, StoredTensor) else ""
            notes.append(note_on_leaf(form.route(path), kind))
    return notes
