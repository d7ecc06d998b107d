"""Import a checkpoint-N of Transformers' Trainer, or what Accelerate's `save_state` wrote."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from anyshard._documents.tags import FOLDER, HUGGINGFACE_FILES, MODEL
from anyshard._errors import Code, Error, list_some, option
from anyshard._formats.dcp.ownership import lay_out
from anyshard._formats.deepspeed import importer as deepspeed
from anyshard._formats.huggingface.carried import OTHER, Carried, outline_of, shapes_of
from anyshard._formats.huggingface.folder import config_values
from anyshard._formats.importing.inventory import Inventory
from anyshard._formats.importing.markers import chosen_step, newest_step, read_text
from anyshard._formats.importing.omissions import is_unwanted, leave_out
from anyshard._formats.importing.request import Request
from anyshard._formats.pytorch.inert import Instance, get
from anyshard._formats.pytorch.rank_trees import in_rank_order, read_own
from anyshard._formats.pytorch.saved import read_saved
from anyshard._formats.registry import IMPORTERS
from anyshard._formats.safetensors.importer import METADATA_VALUE
from anyshard._formats.trainer import folder as files
from anyshard._formats.trainer.contents import Contents, is_safetensors
from anyshard._formats.trainer.folder import STATE_FILE, entries_in, has_weights, is_finished
from anyshard._formats.trainer.orders import KnownOrder
from anyshard._formats.trainer.random_states import RNG, as_rng
from anyshard._formats.trainer.training_state import (
    Ordering,
    as_saved,
    in_adapters_file,
    read_training_state,
)
from anyshard._sources.adapted import AdaptedSource
from anyshard._sources.problems import as_source, malformed, report
from anyshard._sources.source import Source
from anyshard._transforms.sizes import CONFIG

_OF_WEIGHTS = ("safetensors", "torch")
_OBJECTS = ("scheduler", "scaler", "sampler", "loader", "custom")


@dataclass(frozen=True)
class _WithValues(AdaptedSource):
    added: Sequence[Mapping[str, Any]] = ()

    def rank_values(self, rank: int) -> Mapping[str, Any]:
        own = self.inner.rank_values(rank) if rank < self.inner.catalog.value_ranks else {}
        return {**own, **(self.added[rank] if rank < len(self.added) else {})}


def recognises(path: str) -> bool:
    """A run's folder with the final weights stands for those. ZeRO-3 saves them as a tag."""
    if not os.path.isdir(path):
        return False
    if _is_save(path):
        return True
    is_run = newest_step(_run_in(path), is_finished) is not None
    has_final = any(IMPORTERS[name].recognises(path) for name in _OF_WEIGHTS)
    return is_run and not has_final and not files.deepspeed_tags(path)


def open_source(path: str, request: Request) -> Source:
    folder = path if _is_save(path) else chosen_step(_run_in(path), is_finished)
    tags = files.deepspeed_tags(folder)
    if request.is_for_first_model or request.as_model_folder:
        if tags and deepspeed.recognises(folder):
            return _with_configs(deepspeed.open_source(folder, request), folder)
        for name in _OF_WEIGHTS:
            if IMPORTERS[name].recognises(folder):
                return IMPORTERS[name].open(folder, request)
    if tags:
        further = [os.path.basename(tag) for tag in tags[1:]]
        leave_out(further, "it is another DeepSpeed checkpoint, to import by itself", file=folder)
        is_marked = not further and deepspeed.recognises(folder)
        source = deepspeed.open_source(folder if is_marked else tags[0], request)
        return _with_configs(_beside_deepspeed(source, folder), folder)
    with as_source(folder):
        return _read_save(folder, request)


def _run_in(path: str) -> str:
    """Accelerate's automatic names lie a folder below the project's."""
    inner = os.path.join(path, "checkpoints")
    return inner if os.path.isdir(inner) and newest_step(inner, is_finished) else path


def _is_save(folder: str) -> bool:
    """Any two of a last file, weights and an optimizer show it."""
    if files.deepspeed_tags(folder):
        return is_finished(folder)
    is_step = is_finished(folder) and not newest_step(folder, is_finished)
    return is_step + has_weights(folder) + bool(entries_in(folder, "optimizer")) > 1


def _read_save(folder: str, request: Request) -> Source:
    contents, trains, with_state = Contents(), {}, not request.is_for_first_model
    if not (models := files.models_in(folder)):
        raise malformed("it has no model's file, such as model.safetensors, or lacks an index")
    optimizers = entries_in(folder, "optimizer") if with_state and not request.skips_state else []
    wrapped = {entry.key: entry for entry in entries_in(folder, "fsdp")}
    for entry in optimizers:
        contents.add(entry)
        if wrapped:  # Accelerate then pairs them by number.
            trains[entry.key] = MODEL + entry.key.removeprefix("optimizer")
    carried = Carried(config_values(folder).get(HUGGINGFACE_FILES, {}), OTHER)
    order = KnownOrder(carried.given(request.config).configs.get(CONFIG))
    orderings: dict[str, Ordering] = {}
    for key, entry in models.items() if with_state else list(models.items())[:1]:
        contents.add(entry)
        has_twin = key == MODEL and entry.kind != "fsdp" and key in wrapped
        if has_twin and request.needs_state and _is_repacked(contents.tree):
            contents.add(entry := wrapped[key])
        if key == MODEL and entry.kind != "fsdp":
            carried = replace(carried, origin=FOLDER)
        own = order if key == MODEL else KnownOrder(None)
        orderings[key] = own if is_safetensors(entry.path) else as_saved
    values_by_rank = _add_state(contents, folder) if with_state else []
    inventory = read_training_state(contents.whole(), orderings, trains)
    if with_state and not request.skips_state:
        _check_is_one_step(inventory, folder)
    if contents.metadata:
        inventory.values[METADATA_VALUE] = contents.metadata
    if carried.configs:
        shapes = shapes_of(inventory.source(1).catalog)
        outline = outline_of(shapes) if carried.origin == FOLDER else ""
        inventory.values[HUGGINGFACE_FILES] = replace(carried, outline=outline).value()
    return order.packed(inventory.source(lay_out(inventory, contents.size), values_by_rank))


def _is_repacked(tree: dict[str, Any]) -> bool:
    """Whether `save_pretrained` has changed names that FSDP's optimizer goes by."""
    state = tree.get("optimizer")
    state = state.get("state") if isinstance(state, dict) else None
    names = [name for name in state if isinstance(name, str)] if isinstance(state, dict) else []
    shorter = in_adapters_file(names)
    return any(name not in tree[MODEL] and shorter.get(name) not in tree[MODEL] for name in names)


def _beside_deepspeed(source: Source, folder: str) -> Source:
    contents = Contents()
    with as_source(folder):
        added = _add_state(contents, folder, source.catalog.value_ranks)
        inventory = read_training_state(contents.whole(), {}, {})
    cause = "DeepSpeed's checkpoint has no place for an object's tensors"
    leave_out(list(inventory.tensors), cause, file=folder)
    values = {**source.catalog.values, **inventory.values}
    ours, theirs = inventory.values.get("step"), values.get("global_steps")
    if type(ours) is type(theirs) is int and ours != theirs:
        report(f"DeepSpeed counts {theirs} steps, and {STATE_FILE} {ours}; one is of another save")
    ranks = max(source.catalog.value_ranks, len(added))
    catalog = replace(source.catalog, values=values, value_ranks=ranks)
    return _WithValues(source, catalog, catalog.tensors, added)


def _with_configs(source: Source, folder: str) -> Source:
    """DeepSpeed's tensors are the live model's, and not yet packed as the folder's are."""
    if not (configs := config_values(folder)):
        return source
    value = Carried(configs[HUGGINGFACE_FILES]).value()
    catalog = replace(source.catalog, values={**source.catalog.values, HUGGINGFACE_FILES: value})
    return AdaptedSource(source, catalog, catalog.tensors)


def _add_state(contents: Contents, folder: str, size: int = 0) -> list[dict[str, Any]]:
    """The small objects, under the keys of our own plug-ins. It returns each rank's values."""
    cause = "XLA's FSDP and SageMaker's shards are not read"
    leave_out(files.of_other_engines(folder), cause, file=folder)
    for kind in _OBJECTS:
        for entry in entries_in(folder, kind):
            contents.add(entry)
    if os.path.lexists(path := os.path.join(folder, STATE_FILE)):
        text = read_text(path)
        contents.tree |= {"trainer_state": text, "step": _step_in(text, path)}
    size = _process_count(folder) or size or (contents.size if contents.size > 1 else 0)
    states = _random_states(folder, size)
    if states and "step" in states[0]:  # Accelerate's, which counts up to the next update.
        counts = [state.pop("step", 0) for state in states]
        if len(set(map(repr, counts))) > 1:
            cause = f"its ranks' random states are of the steps {list_some(counts)}"
            raise malformed(f"{cause}, and so of several saves", file=folder)
        contents.tree["accumulation_step"] = counts[0]
        contents.tree["registered_objects"] = len(entries_in(folder, "custom"))
    return [{RNG: state} for state in states]


def _random_states(folder: str, size: int) -> list[dict[str, Any]]:
    if not (entries := entries_in(folder, "rng")):
        return []
    if size == 1 and os.path.exists(alone := os.path.join(folder, "rng_state.pth")):
        paths = {0: alone}
    else:  # Any beyond `size` are left from a save by more ranks, which the trainer overwrote.
        paths = {n or 0: path for n, path in entries[0].paths.items() if (n or 0) < (size or 2**20)}
    states = []
    try:
        for rank, path in enumerate(in_rank_order(paths or {0: entries[0].path}, size)):
            with as_source(path):
                states.append(as_rng(read_own(path, rank), rank))
    except Error as error:
        if error.code == Code.CONFLICT:
            raise
        if not is_unwanted(RNG):
            error.cause += ". To do without the random states, pass " + option("exclude", RNG)
            raise
        report(f"the random states are left out: {error}")
        return []
    return states


def _process_count(folder: str) -> int:
    """Nothing else is taken from Trainer's arguments, since they may hold a token for the Hub."""
    with suppress(Error):
        if os.path.isfile(path := os.path.join(folder, files.ARGUMENTS_FILE)):
            state = get(read_saved(path).content, "distributed_state", Instance)
            return max(get(state, "num_processes", int), 0)
    return 0


def _step_in(text: str, path: str) -> int:
    with as_source(path):
        try:
            return get(json.loads(text), "global_step", int)  # Its logs may have NaN.
        except (ValueError, RecursionError) as error:
            raise malformed(f"not valid JSON: {error}") from None


def _check_is_one_step(inventory: Inventory, folder: str) -> None:
    """A scaler skips steps, and an optimizer may be older than the run, so this only warns."""
    if not is_finished(folder) and os.path.exists(os.path.join(folder, files.ARGUMENTS_FILE)):
        report(f"{folder} has no {STATE_FILE}, so its save may not have finished")
    if "scheduler" in inventory.values and not inventory.optimizers:
        report(f"{folder} has a scheduler's state, but no optimizer's")
    step: Any = inventory.values.get("step")
    for name, optimizer in inventory.optimizers.items() if step is not None else ():
        counts = [
            each["step"] for each in optimizer.state.values() if type(each.get("step")) is int
        ]
        most = max(counts, default=step)
        if most > step or (most < step and "scaler" not in inventory.values):
            report(
                f"{name!r} counts {most} steps, and {STATE_FILE} {step}; it may be of another save"
            )
