"""Write a Universal Checkpoint, which DeepSpeed loads on any number of ranks, at any ZeRO stage."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._documents.tags import model_extra_state
from anyshard._documents.values import same
from anyshard._errors import Error, list_some
from anyshard._formats.dcp.state_dict import untagged
from anyshard._formats.deepspeed.experts import EXPERT_PARALLELISM
from anyshard._formats.deepspeed.folder import (
    MODEL,
    MODEL_FILE,
    STAGE_3_FILE,
    UNIVERSAL,
    UNIVERSAL_MARKER,
    kind_of_file,
)
from anyshard._formats.deepspeed.parameter_files import ParameterFiles, as_object
from anyshard._formats.deepspeed.universal import COMMON_FILE
from anyshard._formats.deepspeed.values import LISTS, STRUCTURE, WRAPPER
from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.exporting.staging import staged_folder, write_whole
from anyshard._formats.exporting.workspace import files_in
from anyshard._formats.importing.markers import read_marker
from anyshard._formats.pytorch.pickling import torch_size
from anyshard._formats.pytorch.saving import StreamedTensor, save, streamed_in
from anyshard._options import Meter
from anyshard._sources.problems import report
from anyshard._sources.selection import WEIGHT_ROLES
from anyshard._storage.files import sync_directory
from anyshard._threads import map_threads

_VERSION = "0.20.3"  # the DeepSpeed whose form this is
_OF_THE_OLD_RANKS = {
    *(WRAPPER, EXPERT_PARALLELISM, "num_experts", "ds_autoep_layers"),
    *("checkpoint_parallel_dimensions", "universal_checkpoint_info"),
}
_SCALER = "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler"


def export(job: ExportJob) -> list[TensorInfo]:
    catalog, parameters = job.source.catalog, ParameterFiles(job.source)
    model = _model_file(catalog, parameters, job.step("global_steps"))
    buffers = {name: model["module"][name] for name in model["buffer_names"]}
    files = {
        MODEL_FILE: model,
        STAGE_3_FILE: model | {"module": buffers},  # It loads nothing else of the module.
        f"{UNIVERSAL}/{COMMON_FILE}": _common_file(parameters, catalog.values.get(WRAPPER)),
        **{f"{UNIVERSAL}/{path}": content for path, content in parameters.files.items()},
    }
    tag = f"global_step{model['global_steps']}_universal"
    files = {f"{tag}/{path}": content for path, content in files.items()}
    left_out = _report_losses(catalog, parameters)
    job.report_rank_values("a Universal Checkpoint")
    nbytes = sum(tensor.nbytes for each in files.values() for tensor in {*streamed_in(each)})
    meter = Meter(job.progress, nbytes)
    with staged_folder(job, _earlier, [UNIVERSAL_MARKER, *files]) as folder:

        def write(path: str) -> None:
            os.makedirs(os.path.dirname(target := os.path.join(folder, path)), exist_ok=True)
            save(target, files[path], parameters.source, job.batch_bytes, meter)

        map_threads(write, list(files), job.threads)
        for inner, _, _ in os.walk(os.path.join(folder, tag)):
            sync_directory(inner)
        write_whole(os.path.join(folder, UNIVERSAL_MARKER), tag.encode())
    return left_out


def _model_file(catalog: Catalog, parameters: ParameterFiles, step: int) -> dict[str, Any]:
    values = untagged({k: v for k, v in catalog.values.items() if k not in _OF_THE_OLD_RANKS})
    extras = values.pop("module") if isinstance(values.get("module"), dict) else {}
    module = extras | {name: values.pop(name) for name in model_extra_state(catalog)}
    for info in catalog.tensors.values():
        if info.role in WEIGHT_ROLES:
            module |= dict.fromkeys((info.name, *info.aliases), StreamedTensor(info.shape, (info,)))
        elif info.role == "other":
            values[info.name] = StreamedTensor(info.shape, (info,))
    if taken := sorted((STRUCTURE - LISTS) & catalog.values.keys() & values.keys()):
        report(f"the values {list_some(map(repr, taken))} are left out: DeepSpeed uses those names")
    infos = catalog.tensors.values()
    return (
        {"lr_scheduler": values.get("scheduler"), "skipped_steps": 0}
        | values
        | {
            "module": module,
            "buffer_names": [n for i in infos if i.role == "buffer" for n in (i.name, *i.aliases)],
            "optimizer": None,
            "param_shapes": [
                {name: torch_size(catalog.tensors[name].shape) for name in group.parameters}
                for group in parameters.groups
            ],
            "frozen_param_shapes": None,
            "frozen_param_fragments": None,
            "shared_params": {a: i.name for i in infos if i.role == "parameter" for a in i.aliases},
            "global_steps": step,
            "dp_world_size": catalog.world_size,
            "mp_world_size": 1,
            "ds_version": _VERSION,
        }
    )


def _common_file(parameters: ParameterFiles, wrapper: Any) -> dict[str, Any]:
    kept = wrapper if isinstance(wrapper, Mapping) else {}
    content = {"clip_grad": kept["clip_grad"]} if "clip_grad" in kept else {}
    if scaler := as_object(kept.get("loss_scaler"), _SCALER):  # A fixed scale is the config's.
        content |= {"loss_scaler": scaler, "dynamic_loss_scale": True}
    groups = [
        untagged(group.hyperparameters) | {"params": [number]}
        for number, group in enumerate(parameters.groups)
    ]
    stage_3 = {"state": {0: {"step": parameters.step}}, "param_groups": [_for_stage_3(parameters)]}
    return content | {
        "ds_version": _VERSION,
        "param_groups": groups,
        "optimizer_state_dict": stage_3,
    }


def _for_stage_3(parameters: ParameterFiles) -> dict[str, Any]:
    """It gives every group the first one's settings, so it is told only those that all share."""
    first, *others = (group.hyperparameters for group in parameters.groups)
    shared = {
        key: value
        for key, value in first.items()
        if all(key in other and same(value, other[key]) for other in others)
    }
    if "lr" in first and "lr" not in shared:
        report("DeepSpeed restores no learning rates at stage 3 if they differ, as these do")
    # It also gives every group the same step tensor, which each of them would then count up.
    # Only for a fused optimizer does it make a new one for each.
    fused = {} if parameters.counts_in_python else {"fused": True}
    return untagged(shared) | fused | {"params": [0]}


def _report_losses(catalog: Catalog, parameters: ParameterFiles) -> list[TensorInfo]:
    """Returns the tensors that are left out."""
    trained = {name for group in parameters.groups for name in group.parameters}
    infos = catalog.tensors.values()
    if frozen := [i.name for i in infos if i.role == "parameter" and i.name not in trained]:
        report(
            f"DeepSpeed restores only what it trains. If {list_some(frozen)} must be loaded too,"
            f" take that from 'module' in {MODEL_FILE}"
        )
    left_out = [
        info
        for info in infos
        if (info.parameter and info.name not in parameters.written)
        or (info.role == "other" and info.name in STRUCTURE)
    ]
    if left_out:
        report(f"DeepSpeed has no place for {list_some(info.name for info in left_out)}; left out")
    return left_out


def _earlier(folder: str) -> Iterator[str]:
    """The Universal Checkpoint that the folder's marker names. A run's other saves stay."""
    yield UNIVERSAL_MARKER
    with suppress(Error, OSError):
        tag = read_marker(os.path.join(folder, UNIVERSAL_MARKER))
        if os.path.isdir(os.path.join(folder, tag, UNIVERSAL)):
            for name in files_in(os.path.join(folder, tag)):
                is_slot = name.startswith(f"{UNIVERSAL}/") and name.endswith(".pt")
                if is_slot or kind_of_file(name) == MODEL:
                    yield f"{tag}/{name}"
