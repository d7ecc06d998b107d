"""The optimizer of a Universal Checkpoint: a folder per parameter, and in it a file per slot."""

from __future__ import annotations

import math
import os
from typing import Any

from anyshard._documents.catalog import DEFAULT_OPTIMIZER
from anyshard._documents.tags import MASTER_SLOT
from anyshard._errors import blame
from anyshard._formats.deepspeed.model import Model, master_fits_weight
from anyshard._formats.deepspeed.partitions import Partitions, read_partitions
from anyshard._formats.importing.file_source import StoredTensor
from anyshard._formats.importing.inventory import Inventory, as_step
from anyshard._formats.importing.markers import is_inside, names_in
from anyshard._formats.importing.omissions import leave_out
from anyshard._formats.pytorch.allow_list import TensorView
from anyshard._formats.pytorch.inert import get
from anyshard._formats.pytorch.plain import to_plain_tree
from anyshard._formats.pytorch.saved import read_saved
from anyshard._layout.integers import Shape
from anyshard._layout.region import whole
from anyshard._sources.problems import as_source, malformed

_COMMON, _STEP = "optimizer_state.pt", "step.pt"
_ALWAYS = ("fp32.pt", "exp_avg.pt", "exp_avg_sq.pt")


def add_optimizer(inventory: Inventory, folder: str, model: Model) -> Partitions:
    saved = read_saved(os.path.join(folder, _COMMON))
    common = read_partitions(saved, saved.content, len(model.flat_buffers))
    layout = model.flat_layout
    state: dict[str, dict[str, Any]] = {}
    for shapes, scalars in zip(model.flat_buffers, common.scalars, strict=True):
        for name, shape in shapes.items():
            if not is_inside(name):
                raise malformed("its name leads outside the folder", tensor=name)
            own = os.path.join(folder, name)
            present = names_in(own) if os.path.isdir(own) else []
            state[name] = dict(scalars)
            for file in dict.fromkeys([*_ALWAYS, *sorted(present)]):
                with blame(tensor=name):
                    if file == _STEP:
                        step = read_saved(os.path.join(own, file))
                        state[name]["step"] = as_step(to_plain_tree(step.content, step))
                    elif file.endswith(".pt"):
                        slot = MASTER_SLOT if file == _ALWAYS[0] else file.removesuffix(".pt")
                        stored = _read_slot(os.path.join(own, file), shape)
                        inventory.add_slot(name, slot, stored, layout)
    _check_steps(folder, state)
    if not model.is_partitioned:
        _check_masters(inventory, folder, model)
    # The other names in the module are here too, but as copies in float32.
    if strangers := set(names_in(folder)) - {_COMMON, *model.module, *model.shapes}:
        leave_out(sorted(strangers), "the model has no such parameter", file=folder)
    names = [list(shapes) for shapes in model.flat_buffers]
    kept = {name: scalars for name, scalars in state.items() if scalars}
    inventory.optimizers[DEFAULT_OPTIMIZER] = common.optimizer(names, kept)
    return common


def _read_slot(path: str, shape: Shape) -> StoredTensor:
    """From stage 3 a file is a flat tensor, and from the others a dict with a shaped one."""
    saved = read_saved(path)
    with as_source(path):
        content = saved.content
        view = content if isinstance(content, TensorView) else get(content, "param", TensorView)
        if view.shape == shape:
            return saved.tensor(view)
        if view.shape != (math.prod(shape),):
            raise malformed(f"it has shape {view.shape}, but the model file says {shape}")
        return StoredTensor(shape, view.dtype, (saved.flat_piece(view, 0, whole(shape)),))


def _check_steps(folder: str, state: dict[str, dict[str, Any]]) -> None:
    without = [name for name, scalars in state.items() if "step" not in scalars]
    if 0 < len(without) < len(state):
        cause = "the file is missing, and other parameters have theirs"
        raise malformed(cause, tensor=without[0], file=os.path.join(folder, without[0], _STEP))


def _check_masters(inventory: Inventory, folder: str, model: Model) -> None:
    shapes = {name: shape for name, shape in model.shapes.items() if name in inventory.stored}
    misfits = [
        name for name in shapes if not master_fits_weight(inventory, name, whole(shapes[name]))
    ]
    if misfits and model.is_round_robin:
        raise malformed(
            "its master is not its weight: under round_robin_gradients, ds_to_universal gives"
            " parameters each other's state; import the ZeRO checkpoint that this was made from",
            tensor=misfits[0],
            file=folder,
        )
    if 2 * len(misfits) > len(shapes):
        cause = "its master weights are not the model file's; they are from different saves"
        raise malformed(cause, file=folder)
