"""Tell parameters, buffers and optax's state apart, by their paths in the pytree."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from itertools import pairwise, takewhile
from typing import Any

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, Optimizer, ParameterGroup, slot_name
from anyshard._errors import list_some
from anyshard._formats.importing.file_source import StoredTensor
from anyshard._formats.importing.inventory import (
    Inventory,
    as_values,
    dotted,
    is_average,
    tree_from_leaves,
)
from anyshard._formats.orbax.pytrees import LeafPath
from anyshard._sources.problems import report

_PARAMETER_KEYS = ("params", "model")
_BUFFER_KEYS = ("buffers", "batch_stats")
_OPTIMIZER_KEYS = {"opt_state", "optimizer", "optimizer_state"}
_SLOTS = {"mu": "exp_avg", "nu": "exp_avg_sq", "trace": "momentum_buffer"}


def read_state(leaves: Mapping[LeafPath, Any]) -> Inventory:
    left = _unboxed(leaves)
    for path, held in left.items():
        if path[-1] == "step" and len(path) <= 2 and _is_scalar(held):
            left[path] = as_values(held)
    tensors = [path for path, held in left.items() if isinstance(held, StoredTensor)]
    model = [path for path in tensors if _OPTIMIZER_KEYS.isdisjoint(path[:-1])]
    (root, *others), inventory = _roots(model, tensors), Inventory()
    # A second model has the same names below its own key, for its buffers and its optimizer too.
    own = [path for path in tensors if all(_shared(path, root) >= _shared(path, o) for o in others)]
    parameters: dict[LeafPath, str] = {}
    for path in filter(set(own).__contains__, model):
        # Collections lie beside the parameters, or at the top of their tree.
        above = path[:-1][: len(root) + 1]
        if depth := next((at + 1 for at, key in enumerate(above) if key in _BUFFER_KEYS), None):
            inventory.add(dotted(path[depth:]), left.pop(path), role="buffer")
        elif path[: len(root)] == root:
            parameters[path[len(root) :]] = name = dotted(path[len(root) :])
            inventory.add(name, left.pop(path))
    _add_optimizer(inventory, left, own, parameters)
    inventory.add_rest(tree_from_leaves(left.items()))
    return inventory


def _is_scalar(held: Any) -> bool:
    return isinstance(held, StoredTensor) and not held.shape


def _unboxed(leaves: Mapping[LeafPath, Any]) -> dict[LeafPath, Any]:
    """Flax boxes an array in an object whose one field is `value`."""
    below = Counter(path[:depth] for path in leaves for depth in range(1, len(path) + 1))
    return {
        path[:-1] if path[-1] == "value" and below[path[:-1]] == 1 else path: held
        for path, held in leaves.items()
    }


def _roots(paths: list[LeafPath], tensors: list[LeafPath]) -> list[LeafPath]:
    """Where the parameters are, and then where other models' are.

    That is under `params`, which Flax may nest in another, or `model`.
    """
    optimizers = {_above_optimizer(path) for path in {*tensors} - {*paths}}
    for key in _PARAMETER_KEYS:
        roots = Counter(path[: path.index(key) + 1] for path in paths if key in path[:-1])
        if not roots:
            continue
        root, *others = sorted(
            roots, key=lambda at: (is_average(at), len(at), at[:-1] not in optimizers, -roots[at])
        )
        if rivals := [dotted(other) for other in others if not is_average(other)]:
            report(
                f"{dotted(root)!r} is taken for the model; the tensors under {list_some(rivals, 3)}"
                " have the role 'other'"
            )
        inner = (*root, "params")
        return [inner if any(path[:-1][: len(inner)] == inner for path in paths) else root, *others]
    return [()]


def _above_optimizer(path: LeafPath) -> LeafPath:
    return tuple(takewhile(lambda key: key not in _OPTIMIZER_KEYS, path))


def _shared(first: LeafPath, second: LeafPath) -> int:
    """How many keys two paths start with in common."""
    return len(list(takewhile(lambda keys: keys[0] == keys[1], zip(first, second, strict=False))))


def _add_optimizer(
    inventory: Inventory,
    left: dict[LeafPath, Any],
    own: list[LeafPath],
    parameters: Mapping[LeafPath, str],
) -> None:
    """A slot is a field of a transformation's state that holds a tree like the parameters'."""
    groups: dict[str, str] = {}
    steps: dict[str, dict[str, Any]] = {}
    counts: dict[LeafPath, Any] = {}
    for path in own:
        if _OPTIMIZER_KEYS.isdisjoint(path[:-1]):
            continue
        at = next((at for at in range(2, len(path)) if path[at:] in parameters), None)
        if at is None or path not in left:
            continue
        name, field = parameters[path[at:]], path[: at - (path[at - 1] == "params")]
        slot = _SLOTS.get(field[-1], field[-1])
        if slot_name(name, slot) in inventory.tensors:  # A second transformation has one too.
            continue
        inventory.add_slot(name, slot, left.pop(path))
        inventory.change(name, trainable=True)
        labels = [after for before, after in pairwise(field) if before == "inner_states"]
        groups.setdefault(name, dotted(tuple(labels) or ("0",)))
        counter = (*field[:-1], "count")
        if _is_scalar(left.get(counter)):
            counts[counter] = as_values(left.pop(counter))
        if counter in counts:
            steps.setdefault(name, {"step": counts[counter]})
    if groups:
        members = {
            label: ParameterGroup([name for name in groups if groups[name] == label])
            for label in dict.fromkeys(groups.values())
        }
        inventory.optimizers[DEFAULT_OPTIMIZER] = Optimizer("", members, steps)
