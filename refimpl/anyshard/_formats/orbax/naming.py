"""What each leaf of a pytree is in a checkpoint, going by its path. No I/O.

The Orbax import and the JAX adapter both go by this, so each reads what the other has written.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from typing import NamedTuple

from anyshard._documents.catalog import slot_name
from anyshard._documents.tags import OPTIMIZER_KEYS
from anyshard._formats.importing.inventory import dotted, is_average
from anyshard._layout.integers import Shape

LeafPath = tuple[str, ...]

PARAMETER_KEYS = ("params", "model")
BUFFER_KEYS = ("buffers", "batch_stats")
SLOTS = {"mu": "exp_avg", "nu": "exp_avg_sq", "trace": "momentum_buffer"}
COUNT = "count"
MOST_KEYS = 24  # of one leaf, so that a value at that depth can be stored


class NamedLeaf(NamedTuple):
    name: str
    role: str
    start: int  # The keys from here on spell its name, or its parameter's.
    parameter: str | None = None
    slot: str | None = None


@dataclass
class Naming:
    """Attributes:
    tensors: the leaves that are tensors. All others are values, or step counts.
    counts: each leaf that counts steps, with the parameters that it does that for.
    groups: each parameter that has optimizer state, with its `multi_transform` label.
    root: where the model's parameters are.
    rivals: where those of other models are, averages aside.
    """

    tensors: dict[LeafPath, NamedLeaf] = field(default_factory=dict)
    counts: dict[LeafPath, list[str]] = field(default_factory=dict)
    groups: dict[str, str] = field(default_factory=dict)
    root: LeafPath = ()
    rivals: list[LeafPath] = field(default_factory=list)

    def of(self, path: LeafPath) -> NamedLeaf:
        return self.tensors.get(path) or NamedLeaf(dotted(path), "other", 0)


def unboxed(paths: Collection[LeafPath]) -> dict[LeafPath, LeafPath]:
    """Flax boxes an array in an object whose one field is `value`. Names leave that key out."""
    below = Counter(path[:depth] for path in paths for depth in range(1, len(path) + 1))
    return {
        path: path[:-1] if path[-1:] == ("value",) and below[path[:-1]] == 1 else path or ("",)
        for path in paths
    }


def name_leaves(arrays: Mapping[LeafPath, Shape]) -> Naming:
    """`arrays` has the unboxed path and the shape of each leaf that is one."""
    left = {
        path: shape
        for path, shape in arrays.items()
        if shape or path[-1] != "step" or len(path) > 2
    }
    model = [path for path in left if not in_optimizer(path)]
    root, *others = _roots(model, left)
    naming = Naming(root=root, rivals=[other for other in others if not is_average(other)])
    taken: set[str] = set()

    def add(path: LeafPath, role: str, start: int) -> str:
        name = dotted(path[start:])
        name = dotted(path) if name in taken else name
        while name in taken:
            name = f"other/{name}"
        taken.add(name)
        naming.tensors[path] = NamedLeaf(name, role, start)
        return name

    # A second model has the same names below its own key, for its buffers and its optimizer too.
    own = [path for path in left if all(_shared(path, root) >= _shared(path, o) for o in others)]
    parameters: dict[LeafPath, str] = {}
    buffers: dict[LeafPath, int] = {}
    for path in filter(set(own).__contains__, model):
        # Collections lie beside the parameters, or at the top of their tree.
        above = path[:-1][: len(root) + 1]
        if depth := next((at + 1 for at, key in enumerate(above) if key in BUFFER_KEYS), None):
            buffers[path] = depth
        elif path[: len(root)] == root:
            parameters[path[len(root) :]] = add(path, "parameter", len(root))
    for path, depth in buffers.items():  # A parameter has the first claim to a name.
        add(path, "buffer", depth)
    shared_counts = _name_slots(naming, filter(in_optimizer, own), parameters, left, taken)
    for path in left:
        if path not in naming.tensors and (path not in naming.counts or path in shared_counts):
            add(path, "other", 0)
    return naming


def in_optimizer(path: LeafPath) -> bool:
    return not OPTIMIZER_KEYS.isdisjoint(path[:-1])


def field_above(above: LeafPath) -> LeafPath:
    """From the keys that lead to a slot's tree of parameters, to those of its field."""
    return above[:-1] if above[-1:] == ("params",) else above


def _name_slots(
    naming: Naming,
    paths: Iterable[LeafPath],
    parameters: Mapping[LeafPath, str],
    arrays: Mapping[LeafPath, Shape],
    taken: set[str],
) -> set[LeafPath]:
    """A slot is a field of a transformation's state that holds a tree like the parameters'.

    A parameter has one step count. This returns the counts that come second for any, and so must
    be kept as tensors.
    """
    first: dict[str, LeafPath] = {}
    second = set()
    for path in paths:
        at = next((at for at in range(2, len(path)) if path[at:] in parameters), None)
        if at is None or "hyperparams" in path[:at]:
            continue
        parameter, keys = parameters[path[at:]], field_above(path[:at])
        slot = SLOTS.get(keys[-1], dotted(keys[-1:]))
        if (name := slot_name(parameter, slot)) in taken:  # A second transformation has one too.
            continue
        taken.add(name)
        naming.tensors[path] = NamedLeaf(name, "optimizer", at, parameter, slot)
        labels = [after for before, after in pairwise(keys) if before == "inner_states"]
        naming.groups.setdefault(parameter, dotted(tuple(labels) or ("0",)))
        count = (*keys[:-1], COUNT)
        if arrays.get(count) == () and first.setdefault(parameter, count) != count:
            second.add(count)
    counts = defaultdict(list)
    for parameter, count in first.items():
        counts[count].append(parameter)
    naming.counts = dict(counts)
    return second


def _roots(model: list[LeafPath], arrays: Iterable[LeafPath]) -> list[LeafPath]:
    """Where the parameters are, and then where other models' are.

    That is under `params`, which Flax may nest in another, or `model`.
    """
    optimizers = {above_optimizer(path) for path in arrays if in_optimizer(path)}
    for key in PARAMETER_KEYS:
        roots = Counter(path[: path.index(key) + 1] for path in model if key in path[:-1])
        if not roots:
            continue
        root, *others = sorted(
            roots, key=lambda at: (is_average(at), len(at), at[:-1] not in optimizers, -roots[at])
        )
        inner = (*root, "params")
        return [inner if any(path[:-1][: len(inner)] == inner for path in model) else root, *others]
    return [()]


def above_optimizer(path: LeafPath) -> LeafPath:
    return tuple(takewhile(lambda key: key not in OPTIMIZER_KEYS, path))


def _shared(first: LeafPath, second: LeafPath) -> int:
    """How many keys two paths start with in common."""
    return len(list(takewhile(lambda keys: keys[0] == keys[1], zip(first, second, strict=False))))
