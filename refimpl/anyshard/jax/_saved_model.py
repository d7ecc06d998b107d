"""A checkpoint's weights and optimizer state, by the names that a tree's leaves have."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, Catalog, TensorInfo
from anyshard._documents.tags import MASTER_SLOT
from anyshard._formats.importing.inventory import dotted, is_average
from anyshard._formats.orbax.leaf_notes import leaf_notes, path_of
from anyshard._formats.orbax.naming import COUNT, PARAMETER_KEYS, LeafPath, Naming, in_optimizer
from anyshard._formats.orbax.saved_leaves import common_step
from anyshard._job.job_names import JobNames
from anyshard._job.load_plan import ABSENT
from anyshard._state.matching import mismatch

_WRAPPERS = {*PARAMETER_KEYS, "state", "train_state"}  # keys that do not say which model it is


class SavedModel:
    def __init__(self, names: JobNames, naming: Naming) -> None:
        self._names, self._catalog, self._naming = names, names.catalog, naming
        self._notes = leaf_notes(self._catalog)
        self.is_pytree = bool(self._notes)
        self._parameters = [n.name for n in naming.tensors.values() if n.role == "parameter"]
        self._label = tuple(key for key in naming.root if key not in _WRAPPERS)
        self._prefix = self._likeliest_prefix()
        self._goes_by_name = self._is_same_model()
        self._optimizers = _optimizers_by_parameter(self._catalog)
        self._preferred = names.renamed(DEFAULT_OPTIMIZER)

    def is_renamed(self, path: LeafPath) -> bool:
        named = self._naming.of(path)
        return self._names.asked_for(own := named.parameter or named.name) != own

    def find(self, path: LeafPath) -> Any:
        """A TensorInfo, a step count, or ABSENT."""
        named, is_renamed = self._naming.of(path), self.is_renamed(path)
        if not is_renamed:
            if (whole := self._catalog.find(dotted(path))) and whole.role == "other":
                return whole
            if not self._goes_by_name:
                return ABSENT
        if named.parameter is not None:
            return self._slot(self._owners(named.parameter), named.slot) or ABSENT
        info = self._names.find(named.name if named.role == "other" else self._full(named.name))
        if info and (is_renamed or not self.is_pytree or _may_take(named.role, info.role)):
            return info
        return self._count(path)

    def master_of(self, info: TensorInfo, dtype: Any) -> TensorInfo | None:
        """A float32 model takes the master weights of a run in mixed precision."""
        if dtype is None or dtype == info.dtype:
            return None
        master = self._slot(self._catalog.names_of(info.name), MASTER_SLOT)
        return master if master and (master.dtype, master.shape) == (dtype, info.shape) else None

    def _full(self, name: str) -> str:
        return self._prefix + name if self._names.asked_for(name) == name else name

    def _owners(self, parameter: str) -> list[str]:
        return self._names.owners([self._full(parameter)])

    def _optimizer_of(self, owner: str) -> str:
        own = self._optimizers.get(owner, ())
        return min(own) if len(own) == 1 else self._preferred

    def _slot(self, owners: Iterable[str], slot: str | None) -> TensorInfo | None:
        found = (self._catalog.find_state(self._optimizer_of(o), o, slot) for o in owners)
        return next(filter(None, found), None)

    def _count(self, path: LeafPath) -> Any:
        """Outside optax, a schedule has no count of its own. It stands where the optimizer does."""
        if path in self._naming.counts:
            parameters = self._naming.counts[path]
        elif path[-1] == COUNT and in_optimizer(path) and not self.is_pytree:
            parameters = self._parameters
        else:
            return ABSENT
        states = [
            optimizer.state[owner]
            for parameter in parameters
            for owner in self._owners(parameter)
            if (optimizer := self._catalog.optimizers.get(self._optimizer_of(owner)))
            and "step" in optimizer.state.get(owner, {})
        ]
        if (step := common_step(states)) is None and states:
            raise mismatch("it is one count for parameters that were saved at different steps")
        return ABSENT if step is None else step

    def _likeliest_prefix(self) -> str:
        """The keys above the tree's parameters, if the saved names start with them.

        PyTorch puts `teacher.` before a second model's, and Transformers `model.` before most.
        """

        def found(prefix: str) -> int:
            return sum(self._catalog.find(prefix + name) is not None for name in self._parameters)

        label = "".join(f"{key}." for key in self._label)
        inner = "model." if "model" in self._naming.root else ""
        prefix = max(label, label + inner, key=found)
        if not prefix or (label and not self.is_pytree and found(prefix)):
            return prefix
        return max("", prefix, key=found)

    def _is_same_model(self) -> bool:
        """A tree's `ema` or `critic` must not get another model's weights, whose names it has."""
        if not self.is_pytree:
            return bool(self._prefix) or not is_average(self._naming.root)
        roots, has_rivals = set[str](), False
        for name, note in self._notes.items():
            if (role := self._catalog.tensors[name].role) == "parameter":
                roots.update(path_of(note.route[: note.start]))
            elif role == "other" and not is_average(path := path_of(note.route)):
                has_rivals |= not {*PARAMETER_KEYS}.isdisjoint(path[:-1]) and not in_optimizer(path)
        return roots.issuperset(self._label) and (bool(self._label) or not has_rivals)


def _optimizers_by_parameter(catalog: Catalog) -> dict[str, set[str]]:
    stepped = [(key, name) for key, each in catalog.optimizers.items() for name in each.state]
    found = defaultdict(set)
    for optimizer, parameter in [*catalog.slots, *stepped]:
        if optimizer is not None and parameter is not None:
            found[parameter].add(optimizer)
    return found


def _may_take(role: str, saved_role: str) -> bool:
    """In a pytree, two leaves can have one name. With no wrapping, all count as parameters."""
    return role == "other" or saved_role in (role, "buffer")
