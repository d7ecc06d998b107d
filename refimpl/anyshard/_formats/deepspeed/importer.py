"""Import a DeepSpeed checkpoint, from its run folder, its step folder or its only model file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from anyshard._documents.catalog import slot_name
from anyshard._documents.tags import MASTER_SLOT, ROOT
from anyshard._errors import Code, Error, list_some
from anyshard._formats.deepspeed import experts, numbered, pipeline, universal, zero
from anyshard._formats.deepspeed.folder import (
    EXPERT_OPTIMIZER,
    LAYER,
    MODEL,
    OPTIMIZER,
    STAGE_3_FILE,
    UNIVERSAL,
    StepFolder,
    find_step,
    is_checkpoint,
    kind_of_file,
)
from anyshard._formats.deepspeed.lone_file import is_model_file, refuse_a_part
from anyshard._formats.deepspeed.model import Model
from anyshard._formats.deepspeed.tensor_parallel import join_shards
from anyshard._formats.deepspeed.values import add_values
from anyshard._formats.importing.file_source import FileSource
from anyshard._formats.importing.inventory import Inventory
from anyshard._formats.importing.request import Request
from anyshard._formats.importing.splits import flat_layout
from anyshard._formats.pytorch import importer as torch_importer
from anyshard._formats.pytorch.allow_list import TensorView
from anyshard._formats.pytorch.inert import get_count
from anyshard._formats.pytorch.saved import Saved, read_saved
from anyshard._layout.integers import Shape
from anyshard._layout.layout import Mesh
from anyshard._sources.adapted import AdaptedSource, is_float
from anyshard._sources.problems import as_source, malformed, report, unsupported
from anyshard._sources.source import Source


def recognises(path: str) -> bool:
    return is_checkpoint(path) if os.path.isdir(path) else is_model_file(path)


def open_source(path: str, request: Request | None = None) -> Source:
    request = request or Request()
    if os.path.isdir(path):
        return _read(find_step(path), request, is_lone=False)
    folder, name = os.path.split(path)
    if kind_of_file(name) in (None, OPTIMIZER):
        raise malformed("it is a file, and a deepspeed checkpoint is a folder", file=path)
    refuse_a_part(read_saved(path))
    try:
        return _read(StepFolder(folder, [name]), request, is_lone=True)
    except Error as error:
        report(f"it is read as any other file of torch.save's, and not as DeepSpeed's: {error}")
        return torch_importer.open_source(path, request)


def _read(folder: StepFolder, request: Request, *, is_lone: bool) -> Source:
    models, tp = _read_models(folder)
    first, with_state = models[0], not request.skips_state
    if first.flat_buffers and not (first.is_partitioned or folder.is_universal):
        has_none = not any(folder.names(OPTIMIZER, model.mp) for model in models)
        if is_lone or (has_none and not request.needs_state):
            report(f"only the weights are read, as {first.saved.path} has no optimizer state")
            with_state = False
    with as_source(folder.path):
        reader = _StageReader(folder, with_state, is_whole=len(models) == 1)
        shards = [reader.read_stages(models[rank::tp], rank) for rank in range(tp)]
        stages, mesh = models[::tp], _mesh(first, tp)
        elsewhere = {name for stage in stages for name in stage.shapes if folder.is_universal}
        inventory = join_shards(shards, first.saved, mesh, elsewhere) if tp > 1 else shards[0]
        if folder.is_universal and with_state:
            layout = flat_layout(mesh) if "dp" in mesh.axes else mesh.flatten().split("tp")
            by_name = folder.locate(UNIVERSAL)
            reader.wrapper = universal.add_optimizer(inventory, by_name, stages, layout)
        folder.check_all_read(with_state=with_state and not folder.is_universal)
        experts.fold_groups(inventory, {size for model in models for size in model.ep_sizes})
        for name, info in inventory.tensors.items() if is_lone else ():
            if info.role in ("parameter", "buffer"):  # A job may ask for it by its key in the file.
                inventory.change(name, attributes={**info.attributes, ROOT: "module"})
        files = [saved for model in models for saved in model.ranks]
        by_rank = add_values(inventory, files, reader.wrapper, is_cut=tp > 1, is_lone=is_lone)
        return _with_rounded(inventory.source(mesh.size, by_rank))


@dataclass
class _StageReader:
    folder: StepFolder
    with_state: bool
    is_whole: bool  # There is one model-parallel rank.
    wrapper: dict[str, Any] = field(default_factory=dict)

    def read_stages(self, stages: Sequence[Model], tp_rank: int) -> Inventory:
        """All that one tensor-parallel rank has."""
        folder, first = self.folder, stages[0]
        layers = pipeline.read_layers(folder, tp_rank) if first.is_pipeline else {}
        states = []
        for stage in stages:
            experts.add_experts(folder, stage)
            states.append(self._read_partitions(stage, layers))
        if first.is_pipeline and (layers or not folder.is_universal):
            if not layers:
                raise Error(Code.MISSING_RANK, "it has no layer_*-model_states.pt")
            pipeline.deal_layers(layers, stages, states)
            pipeline.check_layers(folder, layers, stages)
        lost = {name for stage in stages for name in stage.buffers - stage.module.keys()}
        if lost and folder.is_universal and not layers:
            report(f"ds_to_universal has left out the buffers {list_some(sorted(lost))}")
        if first.is_pipeline and not first.flat_buffers:  # Nothing says where its stages end.
            first.buffers = {name for stage in stages for name in stage.buffers}
            first.module = {name: item for stage in stages for name, item in stage.module.items()}
            return self._with_weights(stages, Inventory())
        pairs = zip(stages, states, strict=True)
        return pipeline.join_stages([self._with_weights([each], own) for each, own in pairs])

    def _read_partitions(self, model: Model, layers: pipeline.Layers) -> Inventory:
        state = Inventory()
        own = model.content.get("optimizer")
        is_bf16 = isinstance(own, dict) and "param_slice_mappings" in own
        if self.folder.is_universal or not (model.flat_buffers or is_bf16):
            return state
        if self.with_state:
            files = zero.read_files(self.folder, model)
            if is_bf16:
                _list_parameters(model, files, layers)
            if model.expert_counts:  # If the run wrote these too, they hold nothing more.
                for name in self.folder.names(EXPERT_OPTIMIZER, model.mp).values():
                    self.folder.read(name)
            wrapper = zero.add_optimizer(state, files, model)
            self.wrapper = self.wrapper or wrapper
        elif is_bf16:  # Only those files have the names of tied modules.
            files = []
            with suppress(Error):
                files = zero.read_files(self.folder, model)
            _list_parameters(model, files, layers)
        return state

    def _with_weights(self, stages: Sequence[Model], state: Inventory) -> Inventory:
        model, inventory = stages[0], Inventory(optimizers=state.optimizers)
        model.add_tensors(inventory)
        absent = [name for name in model.shapes if name not in model.module]
        if self.folder.is_universal:
            model.add_unsaved(inventory)
        elif absent and not model.is_pipeline:  # There, another stage has it.
            report(f"only the optimizer's state was saved of {list_some(absent)}")
        inventory.tensors |= state.tensors
        inventory.stored |= state.stored
        if state.tensors:
            zero.check_files_match(inventory, model)
        elif self.with_state and not (model.flat_buffers or self.folder.is_universal):
            wrapper = numbered.add_optimizer(inventory, self.folder, stages, is_whole=self.is_whole)
            self.wrapper = self.wrapper or wrapper
        return inventory


def _read_models(folder: StepFolder) -> tuple[list[Model], int]:
    """By model-parallel rank, and how many of those share each stage."""
    models = [first := Model(folder.read_models(0), 0)]
    if folder.has_twin:
        Model([folder.read(STAGE_3_FILE)], 0, first)  # It is refused if it is of another save.
    with as_source(first.saved.path):
        size = get_count({"mp_world_size": 1} | first.content, "mp_world_size")
        models += (Model(folder.read_models(mp), mp, first) for mp in range(1, size))
        if (degrees := first.content.get("checkpoint_parallel_dimensions")) is not None:
            pp, tp = get_count(degrees, "pp_degree"), get_count(degrees, "tp_degree")
        elif first.is_pipeline:  # Earlier versions show it only in the names of layers' files.
            tp = next((rank for rank in range(1, size) if not folder.names(LAYER, rank)), size or 1)
            pp = size // tp
        else:
            pp, tp = 1, size
        if not size or pp * tp != size:
            raise unsupported(
                f"its {size} model-parallel ranks are not {pp} stages of {tp}, as under Ulysses"
            )
        if tp > 1 and first.content.get("num_experts"):
            raise unsupported("experts together with tensor parallelism are not supported")
    kinds = {(model.is_partitioned, model.is_pipeline) for model in models}
    for model in models:
        if model.is_partitioned:
            folder.check_ranks(folder.names(MODEL, model.mp), model.world_size)
        if len(kinds) > 1 or not model.world_size or (model.ranks[1:] and not model.is_partitioned):
            raise malformed("its model files are from different saves", file=folder.path)
    return models, tp


def _list_parameters(model: Model, files: Sequence[Saved], layers: pipeline.Layers) -> None:
    """Make up for the `param_shapes` that a bf16 pipeline does not save at stage 0."""

    def shape_of(name: str, size: int) -> Shape:
        if (item := model.module.get(name)) and isinstance(item.held, TensorView):
            return item.held.shape
        if (shape := pipeline.shape_in(layers, name, size)) is None:
            cause = "no file has its weight; one is missing or from another save"
            raise Error(Code.MISSING_RANK, cause, tensor=name)
        return shape

    model.flat_buffers = [
        {name: shape_of(name, size) for name, size in sizes.items()}
        for sizes in zero.sizes_by_buffer(files)
    ]


def _mesh(model: Model, tp: int) -> Mesh:
    """Stages and experts get no axis: they decide who has a tensor, and do not cut it."""
    if tp == 1:
        return Mesh(dp=model.world_size)
    is_cut = model.flat_buffers and model.world_size > 1
    return Mesh(dp=model.world_size, tp=tp) if is_cut else Mesh(tp=tp)


def _with_rounded(files: FileSource) -> Source:
    """A weight that has no pieces is its master, rounded to the weight's dtype."""
    origins, is_needed = dict(files.catalog.tensors), False
    for name, info in files.catalog.tensors.items():
        if info.role == "parameter" and info.size and not files.pieces[name]:
            master = files.catalog.tensors.get(slot_name(name, MASTER_SLOT))
            if master is None or not is_float(master.dtype):
                raise malformed("it is saved only as a master, and has none in float", tensor=name)
            origins[name], is_needed = master, True
    return AdaptedSource(files, files.catalog, origins) if is_needed else files
