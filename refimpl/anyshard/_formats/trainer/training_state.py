"""Name the contents of a save whose files say which are models and which are optimizers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from anyshard._documents.tags import MODEL, PART
from anyshard._errors import list_some, option
from anyshard._formats.huggingface.adapters import own_names
from anyshard._formats.importing.inventory import Inventory, dotted, notes_on_tensors, take_tensors
from anyshard._formats.pytorch.optimizers import OptimizerState, take_optimizers
from anyshard._formats.pytorch.state_dicts import add_tensors, by_owner, mark_trained
from anyshard._layout.integers import Shape
from anyshard._sources.problems import report

Weights = dict[str, Shape]


class ParameterOrder(NamedTuple):
    parameters: Weights
    origin: str  # whose order it is


Ordering = Callable[[Weights], ParameterOrder | None]


def as_saved(weights: Weights) -> ParameterOrder:
    """For a file that keeps the order of the state dict."""
    return ParameterOrder(weights, "the model's file")


@dataclass(frozen=True)
class _NamedModel:
    prefix: str
    weights: Weights  # without it
    ordering: Ordering


def read_training_state(
    tree: dict[Any, Any], orderings: Mapping[str, Ordering], trains: Mapping[str, str]
) -> Inventory:
    """Args:
    orderings: by the key of each model in `tree`, how to find the order of its parameters.
    trains: by an optimizer's key, its model's, where that is known.
    """
    inventory = Inventory()
    optimizers = [replace(each, is_a_trainers=True) for each in take_optimizers(tree)]
    notes, found = notes_on_tensors(tree), take_tensors(tree)
    models: dict[str, _NamedModel] = {}
    owners: dict[str, str] = {}
    for key, ordering in orderings.items():
        own, before = [each for each in found if each[0][0] == key], len(inventory.tensors)
        roots = list(dict.fromkeys([(MODEL,), (key,)]))  # Any but the first keeps its key.
        owners |= add_tensors(inventory, own, roots, (), notes)
        prefix = "" if key == MODEL else f"{key}."
        weights = {
            info.name.removeprefix(prefix): info.shape
            for info in list(inventory.tensors.values())[before:]
            if info.role == "parameter" and PART not in info.attributes
        }
        models[key] = _NamedModel(prefix, weights, ordering)
    add_tensors(inventory, [each for each in found if each[0][0] not in models], [], (), notes)
    for optimizer in optimizers:
        known = models.get(trains.get(dotted(optimizer.path), ""))
        candidates = [known] if known else list(models.values())
        if (given := optimizer.given_names()) is None:
            prefix, names = _for_numbers(optimizer, candidates)
        else:
            prefix, names = _for_names(optimizer, given, candidates, owners)
        names = by_owner({key: prefix + n for key, n in names.items()}, owners, optimizer.state)
        optimizer.add_to(inventory, dotted(optimizer.path), names, prefix)
    mark_trained(inventory)
    inventory.add_rest(tree)
    return inventory


def in_adapters_file(names: Sequence[str]) -> dict[str, str]:
    """PEFT's file has the names without the adapter's own."""
    return own_names(dict.fromkeys(names), "default", "lora_")


def _for_names(
    optimizer: OptimizerState,
    given: dict[str, str],
    models: Sequence[_NamedModel],
    aliases: Mapping[str, str],
) -> tuple[str, dict[str, str]]:
    shorter = in_adapters_file(list(given.values()))
    fits = []
    for model in models:
        names = {k: n if n in model.weights else shorter.get(n, n) for k, n in given.items()}
        if all(n in model.weights or model.prefix + n in aliases for n in names.values()):
            fits.append((model.prefix, names))
    if len(fits) == 1:
        return fits[0]
    label = dotted(optimizer.path)
    if len(models) > 1:  # Its names must not pass for those of the first model.
        report(f"{label!r} fits {len(fits)} of the models; its state is kept under '{label}.*'")
        return f"{label}.", given
    if models:
        absent = [name for name in given.values() if name not in models[0].weights]
        report(f"{label!r} has state for {list_some(absent, 2)}, which the saved model lacks")
    return (models[0].prefix if models else ""), given


def _for_numbers(
    optimizer: OptimizerState, models: Sequence[_NamedModel]
) -> tuple[str, dict[str, str]]:
    """The numbers count each group's parameters, which a script takes in the model's order."""
    fits: list[tuple[str, dict[str, str], str]] = []
    is_open = False  # whether a model may be the optimizer's, though no names follow
    for model in models:
        if found := model.ordering(model.weights):
            names = optimizer.names_by_order(found.parameters)
        else:
            names = optimizer.names_by_shape(model.weights)
        if names:
            fits.append((model.prefix, names, found.origin if found else "their layers' numbers"))
        else:
            is_open |= optimizer.shapes <= {
                *(found.parameters if found else model.weights).values()
            }
    said = f"{dotted(optimizer.path)!r} only numbers its parameters"
    if len(fits) == 1 and not is_open:
        prefix, names, origin = fits[0]
        report(
            f"{said}; they were named by their shapes and the order of {origin}, which is wrong if"
            " the script gave them to the optimizer in another order"
        )
        return prefix, names
    advice = ""
    if len(models) == 1 and not found:
        advice = ". If transformers has the model, its " + option("config") + " may settle them"
    report(
        f"{said}, and the files do not settle their names; its state is kept under those numbers,"
        " from which a job with the same optimizer resumes" + advice
    )
    return "", {}
