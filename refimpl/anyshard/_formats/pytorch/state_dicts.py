"""Tell the model and its optimizers from the rest, in a tree that a training script saved.

The top-level keys are the script's choice, so the model is found by its content.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from anyshard._documents.catalog import DEFAULT_OPTIMIZER
from anyshard._documents.tags import EXTRA_STATE, MODEL, PART, ROOT, TreePath
from anyshard._errors import list_some
from anyshard._formats.importing.file_source import StoredTensor
from anyshard._formats.importing.inventory import (
    Inventory,
    dotted,
    is_average,
    notes_on_tensors,
    take_tensors,
    words_in,
)
from anyshard._formats.pytorch.optimizers import OptimizerState, take_optimizers
from anyshard._sources.problems import report

Found = Sequence[tuple[TreePath, StoredTensor]]

MODEL_KEYS = ("model", "module", "state_dict", "model_state_dict", "model_state", "net")
_STATISTICS = ("running_mean", "running_var")


def read_state(tree: Any) -> Inventory:
    if not isinstance(tree, dict):
        tree = {"tensor" if isinstance(tree, StoredTensor) else "content": tree}
    inventory = Inventory()
    optimizers = list(take_optimizers(tree))
    notes, found = notes_on_tensors(tree), take_tensors(tree)
    given = [optimizer.given_names() for optimizer in optimizers]
    roots = [
        _root_holding(found, set((names or {}).values()), optimizer.path)
        for optimizer, names in zip(optimizers, given, strict=True)
    ]
    models = list(dict.fromkeys(root for root in roots if root is not None)) or [_likeliest(found)]
    trained = {name for names in given for name in (names or {}).values()}
    owners = add_tensors(inventory, found, models, trained, notes)
    for optimizer, names, root in zip(optimizers, given, roots, strict=True):
        prefix = f"{dotted(root)}." if root and len(models) > 1 else ""
        if names is None:
            names = _guessed_names(optimizer, inventory, alone=len(optimizers) == 1)
        elif root is not None and len(models) > 1:
            names = {key: dotted((*root, name)) for key, name in names.items()}
        elif root is None and names and found:
            report(
                f"optimizer {dotted(optimizer.path)!r} has {list_some(names.values(), 2)},"
                " and the model"
                " no such names; its state is kept under the optimizer's"
            )
        names = by_owner(names, owners, optimizer.state)
        label = DEFAULT_OPTIMIZER if len(optimizers) == 1 else dotted(optimizer.path)
        optimizer.add_to(inventory, label, names, prefix)
    mark_trained(inventory)
    inventory.add_rest(tree)
    return inventory


def role_by_looks(name: str, stored: StoredTensor) -> str:
    """A state dict does not mark its buffers. Some can be nothing else."""
    is_counter = stored.dtype.kind == "b" or stored.dtype.name == "int64"
    is_buffer = stored.trainable is None and (is_counter or name.endswith(_STATISTICS))
    is_buffer = is_buffer or EXTRA_STATE in name.split(".")
    return "buffer" if is_buffer else "parameter"


def mark_trained(inventory: Inventory) -> None:
    """A parameter with optimizer state is being trained. Of one without, nothing is known."""
    for name in {info.parameter for info in inventory.tensors.values() if info.parameter}:
        info = inventory.tensors.get(name)
        if info is not None and info.role == "parameter" and info.trainable is None:
            inventory.change(name, trainable=True)


def _root_holding(found: Found, names: Collection[str], optimizer: TreePath) -> TreePath | None:
    """The place in the tree under which the most tensors have one of `names`.

    Among twins, the one whose key is like the optimizer's wins: `critic` for `critic_optim`.
    """
    counts = Counter(
        path[:depth]
        for path, _ in found
        for depth in range(len(path))
        if dotted(path[depth:]) in names
    )
    telling = words_in(optimizer) - {"state", "dict"}
    scores = {
        root: (count, not is_average(root), len(words_in(root) & telling), _is_usual(root))
        for root, count in counts.items()
    }
    top = max(scores.values(), default=None)
    best = [root for root, score in scores.items() if score == top]
    if len(best) > 1:
        report(
            f"optimizer {dotted(optimizer)!r} fits each of {list_some(map(dotted, best))};"
            " its state is given to the first"
        )
    return best[0] if best else None


def _likeliest(found: Found) -> TreePath:
    """A place with a model's usual key, or else the one that directly holds the most elements."""
    sizes: Counter[TreePath] = Counter()
    for path, stored in found:
        usual = [path[:depth] for depth in range(1, len(path)) if _is_usual(path[:depth])]
        sizes[usual[-1] if usual else path[:-1]] += math.prod(stored.shape)
    likely = [root for root in sizes if _is_usual(root) and not is_average(root)] or list(sizes)
    best = max(likely, key=lambda root: (sizes[root], not is_average(root), -len(root)), default=())
    rivals = [root for root in likely if root and root[: len(best)] != best]
    if rivals := [root for root in rivals if not is_average(root)]:
        report(
            f"{dotted(best)!r} is taken for the model; the tensors under"
            f" {list_some(map(dotted, rivals), 3)} have the role 'other'"
        )
    return best


def _is_usual(root: TreePath) -> bool:
    return bool(root) and root[-1] in MODEL_KEYS


def add_tensors(
    inventory: Inventory,
    found: Found,
    models: Sequence[TreePath],
    trained: Collection[str],
    notes: Mapping[TreePath, dict[str, Any]],
) -> dict[str, str]:
    """Returns the name that each alias stands for. Names for the very same bytes are a tie."""
    owners: dict[str, str] = {}
    by_bytes: dict[Any, str] = {}
    others: list[tuple[TreePath, StoredTensor]] = []
    # A model at the top level has the tensors that lie right there, and the dicts that are trained.
    on_top = {path[0] for path, _ in found if len(path) == 1 or dotted(path) in trained}
    for path, stored in found:
        root = max((root for root in models if root == path[: len(root)]), key=len, default=None)
        if root is None or (not root and path[0] not in on_top):
            others.append((path, stored))
            continue
        name = dotted(path[len(root) :] if len(models) == 1 else path)
        if (place := stored.identity) and by_bytes.setdefault(place, name) != name:
            owners[name] = by_bytes[place]
            inventory.add_alias(owners[name], name)
        else:
            attributes = dict(notes[path]) if len(path) > len(root) + 1 else {}
            if len(models) > 1 or root not in ((), (MODEL,)):
                attributes[ROOT] = dotted(root) if len(models) == 1 else ""
            details = {"role": role_by_looks(name, stored), "trainable": stored.trainable}
            inventory.add(name, stored, None, attributes=attributes, **details)
    taken = {*inventory.tensors, *owners}
    for path, stored in others:
        name = f"other/{dotted(path)}" if dotted(path) in taken else dotted(path)
        inventory.add(name, stored, role="other", attributes=notes[path])
    return owners


def by_owner(
    names: Mapping[str, str], owners: Mapping[str, str], with_state: Collection[str]
) -> dict[str, str]:
    """An alias gives way to its tensor's name, unless several of the names have state."""
    owned = {key: owners.get(name, name) for key, name in names.items()}
    uses = Counter(name for key, name in owned.items() if key in with_state)
    return {key: name if uses[name] < 2 else names[key] for key, name in owned.items()}


def _guessed_names(optimizer: OptimizerState, inventory: Inventory, alone: bool) -> dict[str, str]:
    weights = [info for info in inventory.tensors.values() if info.role == "parameter"]
    shapes = {info.name: info.shape for info in weights if PART not in info.attributes}
    names = optimizer.names_by_order(shapes) if alone else None
    outcome = (
        "they were named by matching their order and shapes with the model's"
        if names
        else "its state is kept under those numbers"
    )
    report(f"optimizer {dotted(optimizer.path)!r} only numbers its parameters; {outcome}")
    return names or {}
