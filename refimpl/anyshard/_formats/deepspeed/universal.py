"""The optimizer of a Universal Checkpoint: a folder per parameter, and in it a file per slot."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, slot_name
from anyshard._documents.tags import MASTER_SLOT
from anyshard._errors import blame
from anyshard._formats.deepspeed.expert_names import count_experts, ep_size_of, place_of
from anyshard._formats.deepspeed.model import Model
from anyshard._formats.deepspeed.partitions import read_partitions
from anyshard._formats.deepspeed.samples import is_rounded
from anyshard._formats.importing.file_source import StoredTensor
from anyshard._formats.importing.inventory import Inventory, as_step, as_values
from anyshard._formats.importing.markers import is_inside, names_in
from anyshard._formats.importing.omissions import leave_out
from anyshard._formats.pytorch.allow_list import TensorView
from anyshard._formats.pytorch.inert import get
from anyshard._formats.pytorch.plain import to_plain_tree
from anyshard._formats.pytorch.saved import Saved, read_saved
from anyshard._layout.integers import Shape
from anyshard._layout.layout import Layout
from anyshard._layout.region import whole
from anyshard._sources.problems import as_source, malformed, mixed, report

COMMON_FILE, STEP_FILE, MASTER_FILE = "optimizer_state.pt", "step.pt", "fp32.pt"
CUT = "deepspeed.cut"  # a parameter's attribute: how a model's own tensor parallelism cuts it
CUT_KEYS = ("cat_dim", "vocab_tensor", "param_n_sub_params", "sub_param_shape")


def add_optimizer(
    inventory: Inventory, folder: str, stages: Sequence[Model], layout: Layout
) -> dict[str, Any]:
    """Returns what the wrapper keeps for itself."""
    first = stages[0]
    saved = read_saved(os.path.join(folder, COMMON_FILE))
    common = read_partitions(saved, saved.content, len(first.flat_buffers))
    members = _members(stages)
    scalars = {
        name: own for names, own in zip(members, common.scalars, strict=True) for name in names
    }
    shapes = {name: shape for stage in stages for name, shape in stage.shapes.items()}
    counts = count_experts(shapes)
    ep_size = max([ep_size_of(group) or 1 for group in common.groups], default=1)
    first.ep_sizes |= {ep_size} if counts else set()
    places = {name: place_of(name, counts, ep_size) for name in shapes}
    if outside := [name for name in shapes if not is_inside(name)]:
        raise malformed("its name leads outside the folder", tensor=outside[0])
    folders = {name: os.path.join(folder, own) for name, (_, own) in places.items()}
    present = {name: _files_in(own) for name, own in folders.items()}
    files = {MASTER_FILE, *(file for own in present.values() for file in own)} - {STEP_FILE}
    state: dict[str, dict[str, Any]] = {}
    for name, own in folders.items():
        state[name] = dict(scalars.get(name, {}))
        with blame(tensor=name):
            if STEP_FILE in present[name]:
                step = read_saved(os.path.join(own, STEP_FILE))
                state[name]["step"] = as_step(to_plain_tree(step.content, step))
            for file in sorted(files, key=lambda file: (file != MASTER_FILE, file)):
                held = read_saved(os.path.join(own, file))
                if file == MASTER_FILE and name in inventory.tensors:
                    _fit_weight(inventory, name, held, is_cut="tp" in layout.mesh.axes)
                shape = inventory.stored[name].shape if name in inventory.stored else shapes[name]
                stored = _read_slot(held, shape, places[name][0] if ep_size > 1 else None)
                slot = MASTER_SLOT if file == MASTER_FILE else file.removesuffix(".pt")
                inventory.add_slot(name, slot, stored, layout)
    _check_steps(folder, state)
    _check_masters(inventory, folder, first, list(shapes))
    # The other names in the module are here too, but as copies in float32.
    known = {COMMON_FILE, *shapes, *(name for stage in stages for name in stage.module)}
    others = (name for name in names_in(folder) if name not in known)
    strangers = [name for name in others if _files_in(os.path.join(folder, name))]
    leave_out(strangers, "the model has no such parameter, so it is from another save", file=folder)
    kept = {name: own for name, own in state.items() if own}
    inventory.optimizers[DEFAULT_OPTIMIZER] = common.optimizer(members, kept)
    return common.values()


def _members(stages: Sequence[Model]) -> list[list[str]]:
    """Of each flat buffer. Only the first stage's groups are saved, and others may have more."""
    members: list[list[str]] = [[] for _ in stages[0].flat_buffers]
    seen: set[str] = set()
    for number, stage in enumerate(stages):
        if len(stage.flat_buffers) != len(members):
            report(f"the groups of stage {number} were not saved, so its parameters are in none")
            continue
        for names, shapes in zip(members, stage.flat_buffers, strict=True):
            names += [name for name in shapes if name not in seen]
            seen |= shapes.keys()
    return members


def _files_in(folder: str) -> list[str]:
    names = names_in(folder) if os.path.isdir(folder) else []
    return [name for name in names if name.endswith(".pt")]


def _fit_weight(inventory: Inventory, name: str, master: Saved, *, is_cut: bool) -> None:
    """Take from the master's file what the model files do not say of the whole weight."""
    if not isinstance(master.content, dict):
        return
    with as_source(master.path):
        shape = get(master.content, "param", TensorView).shape
        if is_cut and not inventory.stored[name].pieces:
            inventory.stored[name] = replace(inventory.stored[name], shape=shape)
            inventory.change(name, shape=shape, layout=None)
        if cut := {key: master.content[key] for key in CUT_KEYS if master.content.get(key)}:
            inventory.change(name, attributes={CUT: as_values(to_plain_tree(cut, master))})


def _read_slot(saved: Saved, shape: Shape, ep_rank: int | None) -> StoredTensor:
    """From stage 3 a file is a flat tensor, and from the others a dict with a shaped one."""
    with as_source(saved.path):
        content = saved.content
        view = content if isinstance(content, TensorView) else get(content, "param", TensorView)
        if ep_rank is not None:  # It has a row for each rank.
            if view.shape[1:] != shape or not view.shape or view.shape[0] <= ep_rank:
                raise malformed(f"it has shape {view.shape}, and no {shape} for rank {ep_rank}")
            offset = view.offset + ep_rank * view.strides[0]
            view = replace(view, offset=offset, shape=shape, strides=view.strides[1:])
        if view.shape == shape:
            return saved.tensor(view)
        if view.shape != (math.prod(shape),):
            raise malformed(f"it has shape {view.shape}, but the model file says {shape}")
        return StoredTensor(shape, view.dtype, (saved.flat_piece(view, 0, whole(shape)),))


def _check_steps(folder: str, state: dict[str, dict[str, Any]]) -> None:
    without = [name for name, scalars in state.items() if "step" not in scalars]
    if 0 < len(without) < len(state):
        cause = "the file is missing, and other parameters have theirs"
        raise malformed(cause, tensor=without[0], file=os.path.join(folder, without[0], STEP_FILE))


def _check_masters(inventory: Inventory, folder: str, model: Model, trained: list[str]) -> None:
    held = inventory.stored
    names = [name for name in trained if name in held and held[name].pieces]
    misfits = [
        name for name in names if not is_rounded(held[slot_name(name, MASTER_SLOT)], held[name])
    ]
    if misfits and model.is_set("zero_optimization", "round_robin_gradients"):
        raise malformed(
            "its master is not its weight: under round_robin_gradients, ds_to_universal gives"
            " parameters each other's state; import the ZeRO checkpoint that this was made from",
            tensor=misfits[0],
            file=folder,
        )
    if 2 * len(misfits) > len(names):
        raise mixed("its master weights are not the model file's", file=folder)
