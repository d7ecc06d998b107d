"""Pipelines: a file for each layer, and a model file for each stage that holds no weights."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, ParameterGroup, slot_name
from anyshard._documents.tags import MASTER_SLOT
from anyshard._documents.values import same
from anyshard._errors import Code, Error, list_some
from anyshard._formats.deepspeed.folder import LAYER, StepFolder
from anyshard._formats.deepspeed.model import FiledEntry, Model, items_of
from anyshard._formats.deepspeed.samples import are_replicas, check_replicas, checksum, is_rounded
from anyshard._formats.importing.inventory import Inventory
from anyshard._formats.pytorch.allow_list import TensorView
from anyshard._formats.pytorch.saved import Saved
from anyshard._layout.integers import Shape
from anyshard._sources.problems import malformed, mixed, report, unsupported

Layers = dict[int, Saved]

_TIED = "tied_modules."


def read_layers(folder: StepFolder, tp_rank: int) -> Layers:
    names = sorted(folder.names(LAYER, tp_rank).items())
    return {number: folder.read(name) for number, name in names}


def shape_in(layers: Layers, name: str, size: int) -> Shape | None:
    """That of the parameter that has this name in its stage."""
    owner = _owner(name)
    key, is_tied = name.removeprefix(owner), owner.startswith(_TIED)
    files = [saved for number, saved in layers.items() if is_tied or owner == f"{number}."]
    items = [items_of(saved, saved.content).get(key) for saved in files]
    shapes = {item.held.shape for item in items if item and isinstance(item.held, TensorView)}
    fitting = [shape for shape in shapes if math.prod(shape) == size]
    return fitting[0] if len(fitting) == 1 else None


def deal_layers(layers: Layers, stages: Sequence[Model], states: Sequence[Inventory]) -> None:
    """Give each stage the layers that it lists. `states` has each stage's masters, if any."""
    listed = [_by_owner(stage) for stage in stages]
    tied: dict[str, list[Saved]] = {}
    stage, unlisted = stages[0], []
    for number, saved in layers.items():
        holders = [each for each, own in zip(stages, listed, strict=True) if f"{number}." in own]
        if not holders and (owner := _deal_tied(saved, stages, listed, states)):
            tied.setdefault(owner, []).append(saved)
            continue
        stage = holders[0] if holders else stage
        items = items_of(saved, saved.content, f"{number}.")
        stage.module |= items
        if not holders and any(isinstance(item.held, TensorView) for item in items.values()):
            unlisted.append(str(number))
    for owner, files in tied.items() if not any(state.stored for state in states) else ():
        if len({_checksums(saved) for saved in files}) > 1:
            cause = "several layers could be this module, and only its masters would tell which"
            raise unsupported(cause, tensor=owner.rstrip("."), file=files[1].path)
    if unlisted and any(stage.flat_buffers for stage in stages):
        report(f"no stage trains the layers {list_some(unlisted)}; they are kept as frozen")


def check_layers(folder: StepFolder, layers: Layers, stages: Sequence[Model]) -> None:
    """Whether the layers' files hold all that the stages list."""
    held = {name for stage in stages for name in stage.module}
    for name in (name for stage in stages for name in (*stage.shapes, *sorted(stage.buffers))):
        if name in held:
            continue
        number = _owner(name).rstrip(".")
        if not (number.isdecimal() and len(number) < 7):
            raise Error(
                Code.MISSING_RANK,
                "no layer's file holds this tied weight. One is missing or from another save, or"
                " each use has a forward_fn; in that case, import what ds_to_universal makes of it",
                tensor=name,
                file=folder.path,
            )
        if int(number) in layers:
            cause = "a stage lists it, and its layer does not; they are from different saves"
            raise malformed(cause, tensor=name, file=layers[int(number)].path)
        file = folder.locate(f"layer_{int(number):02}-model_states.pt")
        raise Error(Code.MISSING_RANK, "the file of its layer is missing", tensor=name, file=file)


def join_stages(stages: Sequence[Inventory]) -> Inventory:
    """Each stage that uses a tied module has its own copy, with its own state."""
    if len(stages) == 1:
        return stages[0]
    joined, homes = Inventory(), dict[str, Inventory]()
    for role in ("parameter", None):  # The state goes with the copy whose weight was saved.
        for stage in stages:
            for info in stage.tensors.values():
                if role in (info.role, None):
                    homes.setdefault(info.parameter or info.name, stage)
    for number, stage in enumerate(stages):
        copies = {}
        for name, info in stage.tensors.items():
            if (home := homes[info.parameter or name]) is stage:
                joined.tensors[name], joined.stored[name] = info, stage.stored[name]
            else:
                copies[name] = home
        _keep_what_differs(joined, stage, number, copies)
        joined.values["module"] = joined.values.get("module", {}) | stage.values.get("module", {})
        _join_optimizer(joined, stage)
    joined.values = {key: value for key, value in joined.values.items() if value}
    return joined


def merge_groups(
    groups: list[tuple[Any, list[str]]], more: Sequence[tuple[Any, Sequence[str]]]
) -> None:
    """By their settings, since DeepSpeed drops a group that is empty on a stage."""
    free = list(groups)
    for settings, members in more:
        at = next((at for at, (ours, _) in enumerate(free) if same(ours, settings)), None)
        if at is None:
            groups.append((settings, list(members)))
        else:
            free.pop(at)[1].extend(members)


def _join_optimizer(joined: Inventory, stage: Inventory) -> None:
    if (theirs := stage.optimizers.get(DEFAULT_OPTIMIZER)) is None:
        return
    ours = joined.optimizers.get(DEFAULT_OPTIMIZER, replace(theirs, groups={}))
    groups = [(group.hyperparameters, list(group.parameters)) for group in ours.groups.values()]
    known = {name for _, members in groups for name in members}
    more = [
        (group.hyperparameters, [name for name in group.parameters if name not in known])
        for group in theirs.groups.values()
    ]
    merge_groups(groups, more)
    made = {str(at): ParameterGroup(names, settings) for at, (settings, names) in enumerate(groups)}
    state = {**theirs.state, **ours.state}
    joined.optimizers[DEFAULT_OPTIMIZER] = replace(ours, groups=made, state=state)


def _keep_what_differs(
    joined: Inventory, stage: Inventory, number: int, copies: Mapping[str, Inventory]
) -> None:
    """DeepSpeed keeps only a module's `tied_weight_attr` equal. The rest is each stage's own."""
    by_module: dict[str, dict[str, list[str]]] = {}
    for name, home in copies.items():
        parameter = stage.tensors[name].parameter or name
        differing = by_module.setdefault(_owner(parameter), {}).setdefault(parameter, [])
        if name not in home.stored or not are_replicas(home.stored[name], stage.stored[name]):
            differing.append(name)
    for module, parameters in by_module.items():
        names = [name for differing in parameters.values() for name in differing]
        if not module.startswith(_TIED):
            raise mixed(f"two stages have {list_some(parameters)}")
        if all(parameters.values()) and names[0] in copies[names[0]].stored:
            check_replicas(names[0], copies[names[0]].stored[names[0]], stage.stored[names[0]])
        for name in (name for name in names if stage.stored[name].pieces):
            joined.add(f"stage{number}/{name}", stage.stored[name], role="other")
        if own := [parameter for parameter, differing in parameters.items() if differing]:
            report(f"stage {number} has its own {list_some(own)}; it is kept under stage{number}/")


def _deal_tied(
    saved: Saved,
    stages: Sequence[Model],
    listed: Sequence[dict[str, dict[str, Shape]]],
    states: Sequence[Inventory],
) -> str | None:
    """A layer's file does not say which tied module it is. Its shapes and the masters do."""
    fitting = [
        (owner, stage)
        for stage, own, state in zip(stages, listed, states, strict=True)
        for owner, shapes in own.items()
        if owner.startswith(_TIED) and _fits(items_of(saved, saved.content, owner), shapes, state)
    ]
    if len(owners := dict(fitting)) > 1:
        cause = f"it could be any of the tied modules {list_some(owners)}"
        raise unsupported(cause, file=saved.path)
    for owner, stage in fitting:
        if (items := items_of(saved, saved.content, owner)).keys().isdisjoint(stage.module):
            stage.module |= items
            break
    return next(iter(owners), None)


def _fits(items: dict[Any, FiledEntry], shapes: dict[str, Shape], state: Inventory) -> bool:
    for name, shape in shapes.items():
        item = items.get(name)
        if item is None or not isinstance(item.held, TensorView) or item.held.shape != shape:
            return False
        master = state.stored.get(slot_name(name, MASTER_SLOT))
        if master and not is_rounded(master, item.saved.tensor(item.held)):
            return False
    return bool(shapes)


def _checksums(saved: Saved) -> tuple[object, ...]:
    views = [held for held in saved.content.values() if isinstance(held, TensorView)]
    return tuple([checksum(saved.tensor(view)) for view in views])


def _by_owner(stage: Model) -> dict[str, dict[str, Shape]]:
    """The layers and tied modules that a stage lists, with what each has that is trained."""
    owners: dict[str, dict[str, Shape]] = {_owner(name): {} for name in stage.buffers}
    for name, shape in stage.shapes.items():
        owners.setdefault(_owner(name), {})[name] = shape
    return owners


def _owner(name: str) -> str:
    """What a name starts with: "3." for layer 3, or "tied_modules.embed."."""
    return ".".join(name.split(".")[: 1 + name.startswith(_TIED)]) + "."
