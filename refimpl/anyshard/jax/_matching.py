"""Which saved tensor or value each leaf of a tree stands for.

A leaf takes what was saved at its path. Failing that it goes by its name, as it must for a
checkpoint of PyTorch's, or for a model that has moved to another place in the tree.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, Optimizer, TensorInfo
from anyshard._documents.tags import MASTER_SLOT
from anyshard._formats.importing.inventory import dotted, is_average
from anyshard._formats.orbax.leaf_notes import LeafNote, path_of
from anyshard._formats.orbax.naming import (
    COUNT,
    PARAMETER_KEYS,
    LeafPath,
    NamedLeaf,
    in_optimizer,
    name_leaves,
    unboxed,
)
from anyshard._formats.orbax.saved_leaves import saved_leaves, step_of
from anyshard._job.load_plan import ABSENT, LoadPlan
from anyshard._sources.selection import WEIGHT_ROLES
from anyshard._state.matching import mismatch
from anyshard.jax._leaves import ARRAYS

_WRAPPERS = {*PARAMETER_KEYS, "state", "train_state"}  # keys that do not say which model it is


class LeafMatcher:
    def __init__(self, plan: LoadPlan, leaves: Mapping[LeafPath, Any]) -> None:
        self._names, self._catalog = plan.names, plan.saved
        saved = saved_leaves(plan.saved)
        bare = unboxed([path for path, leaf in saved.items() if not leaf.is_empty])
        self._saved = {bare.get(path, path): leaf for path, leaf in saved.items()}
        self._paths = unboxed(leaves)
        arrays = {self._paths[p]: x.shape for p, x in leaves.items() if isinstance(x, ARRAYS)}
        self._naming = name_leaves(arrays)
        self._notes = {name: LeafNote.of(info) for name, info in plan.saved.tensors.items()}
        self._is_pytree = any(self._notes.values())
        self._goes_by_name = self._is_same_model()
        known = {*plan.saved.optimizers, *(name for name, _ in plan.saved.slots if name)}
        self._optimizer = known.pop() if len(known) == 1 else plan.names.renamed(DEFAULT_OPTIMIZER)
        self._taken: set[object] = set()  # paths, and names of tensors
        self._asked: set[object] = set()  # the tree's own keys, and kinds of tensors
        plan.has_optimizers = any(map(in_optimizer, arrays))

    def name(self, path: LeafPath) -> str:
        named = self._naming.tensors.get(at := self._paths.get(path, path))
        return named.name if named else dotted(at)

    def source(self, path: LeafPath, like: Any) -> Any:
        """A TensorInfo, a value, or ABSENT."""
        named = self._naming.tensors.get(at := self._paths.get(path, path))
        own = named.parameter or named.name if named else dotted(at)
        found, is_renamed = ABSENT, self._names.asked_for(own) != own
        if at in self._saved and not is_renamed:
            found = self._saved[at].held
            if isinstance(found, TensorInfo) and not self._is_pytree:
                self._asked.add(_kind(found))
        elif not is_renamed and (other := self._catalog.find(dotted(at))) and other.role == "other":
            found = other
        elif is_renamed or self._goes_by_name:
            found = self._by_name(named or NamedLeaf(own, "other", 0)) or self._count(at)
        self._taken.update([at, found.name] if isinstance(found, TensorInfo) else [at])
        return self._master_of(found, like) or found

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
        for path, (_, held, is_count) in self._saved.items():
            if isinstance(held, TensorInfo):
                is_asked = _kind(held) in self._asked or (
                    self._is_pytree and path[0] in self._asked
                )
                if is_asked and held.name not in self._taken and held.slot != MASTER_SLOT:
                    yield held.name
            elif path not in self._taken and not (is_count or self._saved[path].is_empty):
                yield from [dotted(path)] if path[0] in self._asked else []

    def _by_name(self, named: NamedLeaf) -> TensorInfo | None:
        if named.parameter is None:
            info = self._names.find(named.name)
        else:
            info = self._names.find_state(self._optimizer, [named.parameter], named.slot)
        if info is not None:
            self._asked.add(_kind(info))
        return info

    def _count(self, path: LeafPath) -> Any:
        """Outside optax, a schedule has no count of its own. It stands where the optimizer does."""
        optimizer = self._catalog.optimizers.get(self._optimizer, Optimizer())
        if path in self._naming.counts:
            owners = [self._names.owners([name]) for name in self._naming.counts[path]]
            saved = [name for own in owners for name in own if name in optimizer.state]
        elif path[-1] == COUNT and in_optimizer(path) and not self._is_pytree:
            saved = [name for name, state in optimizer.state.items() if "step" in state]
        else:
            return ABSENT
        if (step := step_of(optimizer, saved)) is None and saved:
            raise mismatch("it is one count for parameters that were saved at different steps")
        return ABSENT if step is None else step

    def _master_of(self, found: Any, like: Any) -> TensorInfo | None:
        """A float32 model takes the master weights of a run in mixed precision."""
        if isinstance(found, TensorInfo) and getattr(like, "dtype", None) != found.dtype:
            master = self._catalog.find_state(self._optimizer, found.name, MASTER_SLOT)
            if master and (master.dtype, master.shape) == (getattr(like, "dtype", 0), found.shape):
                return master
        return None

    def _is_same_model(self) -> bool:
        """A tree's `ema` or `critic` must not get another model's weights, whose names it has."""
        roots, has_rivals = set[str](), False
        for name, note in self._notes.items():
            if note is not None and (role := self._catalog.tensors[name].role) != "optimizer":
                path = path_of(note.route)
                roots.update(path[: note.start] if role == "parameter" else ())
                is_model = not {*PARAMETER_KEYS}.isdisjoint(path[:-1]) and not is_average(path)
                has_rivals |= role == "other" and is_model
        own = set(self._naming.root) - _WRAPPERS
        if not self._is_pytree:
            return not is_average(self._naming.root)
        return own <= roots and (bool(own) or not has_rivals)


def _kind(info: TensorInfo) -> object:
    if info.role in WEIGHT_ROLES:
        return WEIGHT_ROLES
    return (info.optimizer,) if info.optimizer else info.name.split(".")[0]
