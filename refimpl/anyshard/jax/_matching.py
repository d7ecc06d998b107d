"""Which saved tensor or value each leaf of a tree stands for.

A leaf takes what was saved at its path. Failing that it goes by its name, as it must for a
checkpoint of PyTorch's, or for a model that has moved to another place in the tree.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from anyshard._documents.catalog import TensorInfo
from anyshard._documents.tags import KEY_ATTRIBUTE, MASTER_SLOT
from anyshard._formats.importing.inventory import dotted
from anyshard._formats.orbax.leaf_notes import key_implementation
from anyshard._formats.orbax.naming import (
    LeafPath,
    above_optimizer,
    in_optimizer,
    name_leaves,
    unboxed,
)
from anyshard._formats.orbax.saved_leaves import SavedLeaf, saved_leaves
from anyshard._job.load_plan import ABSENT, LoadPlan
from anyshard._sources.selection import WEIGHT_ROLES
from anyshard.jax._leaves import ARRAYS
from anyshard.jax._saved_model import SavedModel


class LeafMatcher:
    def __init__(self, plan: LoadPlan, leaves: Mapping[LeafPath, Any]) -> None:
        self._names, self._saved = plan.names, saved_leaves(plan.saved)
        self._bare = unboxed(leaves)
        arrays = {self._bare[p]: x.shape for p, x in leaves.items() if isinstance(x, ARRAYS)}
        self._naming = name_leaves(arrays)
        self._model = SavedModel(plan.names, self._naming)
        filled = {path: leaf for path, leaf in self._saved.items() if not leaf.is_empty}
        self._boxed = {bare: path for path, bare in unboxed(filled).items()}
        self._values = {
            dotted(bare): path
            for bare, path in self._boxed.items()
            if not isinstance(filled[path].held, TensorInfo)
        }
        self._shifted = _paired_in_order(
            [at for at, shape in arrays.items() if not shape and not self._naming.of(at).slot],
            [bare for bare, path in self._boxed.items() if _is_scalar(filled[path])],
        )
        self._taken: set[object] = set()  # paths, and names of tensors
        self._asked: set[object] = set()  # the tree's own keys, and kinds of tensors
        plan.has_optimizers = any(map(in_optimizer, arrays))

    def name(self, path: LeafPath) -> str:
        return self._naming.of(self._bare[path]).name

    def source(self, path: LeafPath, like: Any) -> Any:
        """A TensorInfo, a value, or ABSENT."""
        if (place := self._place(path, like)) is not None:
            self._taken.add(place)
            found = self._saved[place].held
        else:
            found = self._model.find(self._bare[path])
        if not isinstance(found, TensorInfo):
            return found
        self._taken.add(found.name)
        self._asked.add(self._kind(found))
        return self._model.master_of(found, getattr(like, "dtype", None)) or found

    def values_at(self, paths: Iterable[LeafPath]) -> dict[LeafPath, Any]:
        """For places where the tree has None, as it may have before the first step."""
        found = {path: self._saved[path] for path in paths if path in self._saved}
        values = {
            path: leaf.held
            for path, leaf in found.items()
            if not (leaf.is_count or leaf.is_empty or isinstance(leaf.held, TensorInfo))
        }
        self._taken.update(values)
        return values

    def ask_for(self, paths: Iterable[LeafPath]) -> None:
        self._asked.update(path[0] for path in paths if path)

    def unwanted(self) -> Iterator[str]:
        """What was saved under the tree's keys, or with its weights or optimizer, and is left."""
        for path, leaf in self._saved.items():
            is_below_a_key = not self._asked.isdisjoint(path[:1])
            if isinstance(info := leaf.held, TensorInfo):
                is_asked = self._kind(info) in self._asked
                is_asked |= is_below_a_key and self._model.is_pytree
                if is_asked and info.name not in self._taken and info.slot != MASTER_SLOT:
                    yield info.name
            elif is_below_a_key and not (path in self._taken or leaf.is_count or leaf.is_empty):
                yield dotted(path)

    def _place(self, path: LeafPath, like: Any) -> LeafPath | None:
        """The saved leaf that it is, unless it has to go by its name."""
        bare = self._bare[path]
        if self._model.is_renamed(bare):
            return self._values.get(self._names.asked_for(self.name(path)))
        place = self._boxed.get(self._shifted.get(bare, bare))
        if place is None and path in self._saved:
            place = None if self._saved[path].is_empty and isinstance(like, ARRAYS) else path
        is_step = bare in self._naming.counts and bare not in self._naming.tensors
        if is_step and place and not self._saved[place].is_count:  # It may be a schedule's.
            return place if self._model.find(bare) is ABSENT else None
        return place

    def _kind(self, info: TensorInfo) -> object:
        """Whoever takes one tensor of a kind must take them all."""
        if info.role not in WEIGHT_ROLES:
            return ("optimizer", info.optimizer) if info.optimizer else info.name.split(".")[0]
        entry = info.role if self._model.is_pytree else info.attributes.get(KEY_ATTRIBUTE)
        return "weights", str(entry)


def _is_scalar(leaf: SavedLeaf) -> bool:
    """Whether it is one number or one key, and no slot."""
    if not isinstance(info := leaf.held, TensorInfo):
        return leaf.is_count
    return not info.slot and len(info.shape) == (1 if key_implementation(info) else 0)


def _paired_in_order(ours: list[LeafPath], saved: list[LeafPath]) -> dict[LeafPath, LeafPath]:
    """A stateless transformation that joins or leaves a chain only shifts the others' indexes."""

    def by_spelling(paths: list[LeafPath]) -> dict[object, list[LeafPath]]:
        groups = defaultdict[object, list[LeafPath]](list)
        for path in sorted(filter(in_optimizer, paths), key=lambda p: [(len(k), k) for k in p]):
            keys = tuple(key for key in path if not key.isdigit())
            groups[above_optimizer(path), keys].append(path)
        return groups

    theirs = by_spelling(saved)
    return {
        path: other
        for spelling, paths in by_spelling(ours).items()
        if len(paths) == len(theirs[spelling])
        for path, other in zip(paths, theirs[spelling], strict=True)
    }
