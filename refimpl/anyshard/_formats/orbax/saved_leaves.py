"""Any checkpoint as the leaves of a pytree: the one that was saved, or else one in Flax's form."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from anyshard import _dtypes
from anyshard._documents import tags
from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._documents.routes import Route, kind_of
from anyshard._formats.importing.inventory import children, dotted
from anyshard._formats.orbax.leaf_notes import (
    LeafNote,
    leaf_notes,
    other_leaves,
    path_of,
    through_dicts,
)
from anyshard._formats.orbax.naming import COUNT, MOST_KEYS, SLOTS, LeafPath, field_above
from anyshard._formats.safetensors.importer import METADATA_VALUE

_FIELDS = {slot: field for field, slot in SLOTS.items()}
_COLLECTIONS = {"parameter": "params", "buffer": "batch_stats"}
_NO_LEAVES = (tags.OTHER_LEAVES, tags.METRIC, tags.HUGGINGFACE_FILES, METADATA_VALUE)
_LONGEST_GAP = 2**10  # A sequence is padded up to an index, so a forged one must not be far.


class SavedLeaf(NamedTuple):
    route: Route
    held: Any  # a TensorInfo, a value, or an empty node
    is_count: bool = False

    @property
    def is_empty(self) -> bool:
        return self.held is None or (isinstance(self.held, dict | list | tuple) and not self.held)


def saved_leaves(catalog: Catalog) -> dict[LeafPath, SavedLeaf]:
    """None of their paths leads through another."""
    notes = {path_of(route): (route, kind) for route, kind in other_leaves(catalog)}
    routes = _TensorRoutes(catalog)
    found = [
        *(SavedLeaf(routes.route(info, name), info) for info, name in _names(catalog)),
        *_counts(catalog, routes, notes),
        *_values(catalog, notes),
        *(SavedLeaf(*note) for note in notes.values() if not isinstance(note[1], str)),
    ]
    leaves: dict[LeafPath, SavedLeaf] = {}
    branches: set[LeafPath] = set()
    for leaf in found:
        path = path_of(leaf.route)
        above = [path[:depth] for depth in range(len(path))]
        is_taken = path in leaves or path in branches or any(each in leaves for each in above)
        if is_taken or (not path and len(found) > 1):
            if leaf.is_empty or leaf.is_count:
                continue
            path, above = (dotted(path),), [()]  # As when "w.scale" lies beside "w".
            while path in leaves or path in branches:
                path = (f"{path[0]}~{len(leaves)}",)
            leaf = leaf._replace(route=through_dicts(path))
        leaves[path] = leaf
        branches.update(above)
    return leaves


def nested(leaves: Iterable[tuple[Route, Any]]) -> Any:
    """The tree of dicts, lists and tuples that has each thing at the end of its route."""
    below: defaultdict[str, list[tuple[Route, Any]]] = defaultdict(list)
    steps: dict[str, tuple[str, Any]] = {}
    for route, held in leaves:
        if not route:
            return held
        steps.setdefault(text := str(route[0][1]), route[0])
        below[text].append((route[1:], held))
    is_mixed = len({(kind, type(key)) for kind, key in steps.values()}) > 1
    if is_mixed:  # JAX sorts a dict's keys, so they must have one type.
        steps = {text: ("dict", text) for text in steps}
    members = {steps[text][1]: nested(own) for text, own in below.items()}
    kinds = {kind for kind, _ in steps.values()}
    if kinds not in ({"list"}, {"tuple"}) or max(members) > len(members) + _LONGEST_GAP:
        return members
    listed = [members.get(index) for index in range(max(members) + 1)]
    return listed if kinds == {"list"} else tuple(listed)


def with_gaps_filled(leaves: Mapping[LeafPath, SavedLeaf]) -> dict[LeafPath, SavedLeaf]:
    """In the order of the tree that `nested` makes, with a None for each gap in a sequence."""

    def walk(route: Route, node: Any) -> Iterator[SavedLeaf]:
        if node is None or isinstance(node, SavedLeaf):
            yield SavedLeaf(route, None) if node is None else node._replace(route=route)
        for key, child in children(node):
            yield from walk([*route, (kind_of(node), key)], child)

    tree = nested((leaf.route, leaf) for leaf in leaves.values())
    return {path_of(leaf.route): leaf for leaf in walk([], tree)}


def common_step(states: Iterable[Mapping[str, Any]]) -> int | None:
    """None unless all these parameters' states have the same."""
    steps = [state.get("step") for state in states]
    whole = {int(s) if isinstance(s, int | float) and s % 1 == 0 else None for s in steps}
    return whole.pop() if len(whole) == 1 else None


class _TensorRoutes:
    """A tensor that has been renamed or made since the save goes where its like are."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._groups: dict[object, str] = {
            (name, parameter): label
            for name, optimizer in catalog.optimizers.items()
            for label, group in optimizer.groups.items()
            for parameter in group.parameters
        }
        self._notes = leaf_notes(catalog)
        self._usual: dict[object, LeafNote] = {}
        for name, note in self._notes.items():
            self._usual.setdefault(self._kind(catalog.tensors[name]), note)

    def route(self, info: TensorInfo, name: str) -> Route:
        if (note := self._notes.get(info.name)) and note.name == name:
            return note.route
        above, box = self.around(info)
        keys = (info.parameter if info.slot and info.parameter else name).split(".")
        fits = len(above) + len(keys) + len(box) <= MOST_KEYS
        route = [*above]
        for key in keys if fits else [".".join(keys)]:  # A list that it was in stays a list.
            route.append(self._steps.get((*path_of(route), key), ("dict", key)))
        return [*route, *box]

    def around(self, info: TensorInfo) -> tuple[Route, Route]:
        """The steps before and after those that spell its name."""
        if note := self._notes.get(info.name) or self._usual.get(self._kind(info)):
            return note.route[: note.start], note.route[note.stop :]
        if info.slot is None:
            return through_dicts([key] if (key := _COLLECTIONS.get(info.role)) else []), []
        own = ("dict", info.optimizer) if len(self._catalog.optimizers) > 1 else ("tuple", 0)
        return [("dict", "opt_state"), own, ("dict", _FIELDS.get(info.slot, info.slot))], []

    @cached_property
    def _steps(self) -> dict[LeafPath, tuple[str, Any]]:
        """The last step to each node of the saved tree."""
        routes = (note.route for note in self._notes.values())
        return {path_of(r[: depth + 1]): step for r in routes for depth, step in enumerate(r)}

    def _kind(self, info: TensorInfo) -> object:
        if info.slot is None:
            return info.role if info.role in _COLLECTIONS else info.name
        return info.optimizer, info.slot, self._groups.get((info.optimizer, info.parameter))


def _names(catalog: Catalog) -> list[tuple[TensorInfo, str]]:
    return [(i, name) for i in catalog.tensors.values() for name in (i.name, *i.aliases)]


def _counts(
    catalog: Catalog, routes: _TensorRoutes, notes: dict[LeafPath, tuple[Route, Any]]
) -> Iterator[SavedLeaf]:
    """optax keeps one beside a transformation's slots, where the format has one per parameter."""
    owners: defaultdict[tuple[str, LeafPath], list[str]] = defaultdict(list)
    unnoted = {}
    for info in catalog.tensors.values():
        if info.optimizer and info.optimizer in catalog.optimizers and info.parameter:
            above, box = routes.around(info)
            route = [*above[: len(field_above(path_of(above))) - 1], ("dict", COUNT)]
            owners[info.optimizer, path_of(route)].append(info.parameter)
            if info.slot == SLOTS["mu"] and not notes:
                unnoted[path_of(route)] = [*route, *box], "int32"
    for (name, path), parameters in owners.items():
        note = _noted(notes, path) or unnoted.get(path)
        states = catalog.optimizers[name].state
        step = common_step(states.get(parameter, {}) for parameter in parameters)
        if note and note[1] and step is not None:
            yield SavedLeaf(note[0], _as_noted(step, note[1]), is_count=True)


def _values(catalog: Catalog, notes: dict[LeafPath, tuple[Route, Any]]) -> Iterator[SavedLeaf]:
    def leaves(route: Route, value: Any) -> Iterator[SavedLeaf]:
        if (below := children(value)) and len(route) < MOST_KEYS:
            for key, child in below:
                yield from leaves([*route, (kind_of(value), key)], child)
        else:
            route, kind = _noted(notes, path_of(route)) or (route, "")
            yield SavedLeaf(route, _as_noted(value, kind))

    tops = {dotted(path[:1]): path[:1] for path in notes}
    for name, value in catalog.values.items():
        if name not in _NO_LEAVES:
            yield from leaves(through_dicts(tops.get(name, name.split(".", 8))), value)


def _noted(notes: dict[LeafPath, tuple[Route, Any]], path: LeafPath) -> tuple[Route, str] | None:
    note = notes.get(path) or notes.get((*path, "value"))
    return note if note and isinstance(note[1], str) else None


def _as_noted(value: Any, dtype: str) -> Any:
    if not dtype or not isinstance(value, int | float):
        return value
    with np.errstate(all="ignore"):
        array = np.asarray(value).astype(_dtypes.named(dtype)) if abs(value) < 2**63 else None
    return array if array is not None and array.item() == value else value
