"""What an importer has found so far: named tensors, optimizers and values."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from anyshard._documents.catalog import (
    DEFAULT_OPTIMIZER,
    Catalog,
    Optimizer,
    TensorInfo,
    everywhere,
    slot_name,
)
from anyshard._documents.packed import fp4_attributes, labelled, subclass_attributes
from anyshard._documents.routes import route_to
from anyshard._documents.tags import FORM, PART, ROUTE, TreePath
from anyshard._formats.importing.file_source import FileSource, StoredTensor
from anyshard._layout.layout import Layout
from anyshard._sources.problems import malformed


@dataclass
class Inventory:
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    stored: dict[str, StoredTensor] = field(default_factory=dict)
    optimizers: dict[str, Optimizer] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)

    def add(
        self, name: str, stored: StoredTensor, layout: Layout | None = None, **details: Any
    ) -> None:
        """With no layout, the tensor is on every rank."""
        for shard, component, structure, shape, part in stored.parts:
            label = {PART: shard}
            if component:
                label = subclass_attributes(name, structure, shape, component, shard)
            self.add(name + label[PART], part, **labelled(details, label, label[PART]))
        if stored.parts:
            return
        if stored.is_fp4:
            attributes = details.get("attributes", {})
            details["attributes"] = fp4_attributes(name, stored.shape) | attributes
        if name in self.tensors:
            raise malformed("two tensors have this name", tensor=name)
        self.tensors[name] = TensorInfo(name, stored.shape, stored.dtype, layout, **details)
        self.stored[name] = stored

    def add_slot(
        self,
        parameter: str,
        slot: str,
        stored: StoredTensor,
        layout: Layout | None = None,
        optimizer: str = DEFAULT_OPTIMIZER,
        **details: Any,
    ) -> None:
        details |= {"parameter": parameter, "slot": slot, "optimizer": optimizer}
        self.add(slot_name(parameter, slot, optimizer), stored, layout, role="optimizer", **details)

    def add_alias(self, name: str, alias: str) -> None:
        self.change(name, aliases=(*self.tensors[name].aliases, alias))

    def add_rest(self, tree: dict[Any, Any]) -> None:
        """Keep all of `tree`: its tensors with the role `other`, and what is left as values."""
        for path, stored in take_tensors(tree):
            self.add(dotted(path), stored, role="other")
        for key, value in tree.items():
            if self.values.setdefault(dotted((key,)), value) is not value:
                raise malformed(f"two values have the name {key!r:.80}")

    def change(self, name: str, **details: Any) -> None:
        self.tensors[name] = replace(self.tensors[name], **details)

    def source(
        self, world_size: int, values_by_rank: Sequence[Mapping[str, Any]] = ()
    ) -> FileSource:
        replicated = everywhere(world_size)
        tensors = {
            name: info if info.layout else replace(info, layout=replicated)
            for name, info in self.tensors.items()
        }
        catalog = Catalog(world_size, tensors, self.optimizers, self.values, len(values_by_rank))
        pieces = {name: stored.pieces for name, stored in self.stored.items()}
        return FileSource(catalog, pieces, values_by_rank)


def dotted(path: TreePath) -> str:
    return ".".join(map(str, path)) or "unnamed"


def words_in(path: TreePath) -> set[str]:
    return set(re.findall(r"[a-z]+|[0-9]+", dotted(path).lower()))


def is_average(path: TreePath) -> bool:
    """Whether the keys say that this is a running average of a model, and not the model."""
    return not words_in(path).isdisjoint(("ema", "swa"))


def children(tree: Any) -> list[tuple[Any, Any]]:
    if isinstance(tree, dict):
        return list(tree.items())
    return list(enumerate(tree)) if type(tree) in (list, tuple) else []


def map_children(change: Callable[[Any], Any], tree: Any) -> Any:
    """A container like `tree`, of its changed children. A leaf stays as it is."""
    made = {key: change(child) for key, child in children(tree)}
    return made if isinstance(tree, dict) else type(tree)(made.values()) if made else tree


def tree_from_leaves(leaves: Iterable[tuple[TreePath, Any]]) -> dict[Any, Any]:
    """A tree from the paths of its leaves. Where the keys are 0, 1, 2 and so on, it is a list."""
    root = _Branch()
    for path, leaf in leaves:
        branch: Any = root
        for key in path[:-1]:
            branch = branch.setdefault(key, _Branch()) if isinstance(branch, _Branch) else None
        if not isinstance(branch, _Branch) or path[-1] in branch:
            raise malformed("its place in the tree is taken by another item", tensor=dotted(path))
        branch[path[-1]] = leaf
    return {key: _rebuilt(child) for key, child in root.items()}


def tensors_in(tree: Any, path: TreePath = ()) -> Iterator[tuple[TreePath, StoredTensor]]:
    if isinstance(tree, StoredTensor):
        yield path, tree
    for key, child in children(tree):
        yield from tensors_in(child, (*path, key))


def notes_on_tensors(tree: Any) -> dict[TreePath, dict[str, Any]]:
    """The attributes that let a load put each tensor back where it lay, with its strides."""
    notes: dict[TreePath, dict[str, Any]] = {}
    for path, stored in tensors_in(tree):
        notes[path] = {ROUTE: list(route_to(tree, path))} if len(path) > 1 else {}
        strides = stored.pieces[0].placement.strides if len(stored.pieces) == 1 else ()
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        if (long := [dim for dim in order if stored.shape[dim] > 1]) != sorted(long):
            notes[path][FORM] = {"order": order}
    return notes


def take_tensors(tree: dict[Any, Any]) -> list[tuple[TreePath, StoredTensor]]:
    """Remove the tensors, and whatever held nothing else. In a list, None keeps the place."""
    found = list(tensors_in(tree))
    left = _without_tensors(tree)
    tree.clear()
    tree.update({} if left is _NOTHING else left)
    return found


def as_values(tree: Any) -> Any:
    """`tree` with its tensors read: a scalar as a Python number, and any other as an array."""
    if isinstance(tree, StoredTensor):
        array = tree.read()
        return array if tree.shape or array.dtype.kind == "c" else array.item()
    if isinstance(tree, dict):
        return {key: as_values(child) for key, child in tree.items()}
    return type(tree)(map(as_values, tree)) if isinstance(tree, list | tuple) else tree


def as_step(value: Any) -> Any:
    """PyTorch counts steps in a float32 tensor, which some optimizers give the shape (1,)."""
    if isinstance(value, StoredTensor) and value.shape == (1,) and value.dtype.kind != "c":
        value = value.read().item()
    value = as_values(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


_NOTHING = object()


class _Branch(dict[Any, Any]):
    """A container that was taken apart, as opposed to a leaf that is a dict."""


def _rebuilt(node: Any) -> Any:
    if not isinstance(node, _Branch):
        return node
    if node.keys() == set(range(len(node))):
        return [_rebuilt(node[index]) for index in range(len(node))]
    return {key: _rebuilt(child) for key, child in node.items()}


def _without_tensors(tree: Any) -> Any:
    if isinstance(tree, StoredTensor):
        return _NOTHING
    left = {key: _without_tensors(child) for key, child in children(tree)}
    if not left:
        return tree
    if all(child is _NOTHING for child in left.values()):
        return _NOTHING
    if isinstance(tree, dict):
        return {key: child for key, child in left.items() if child is not _NOTHING}
    return type(tree)(None if child is _NOTHING else child for child in left.values())
