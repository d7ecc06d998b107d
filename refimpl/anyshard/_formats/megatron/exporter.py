"""Write a checkpoint that Megatron-Core loads, with any of its optimizers and on any ranks.

Its optimizers look for the same state under different keys. So a tensor has all of those keys,
which costs no bytes, and common.pt has the groups in each place where one of them looks.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any

from anyshard._documents.catalog import Catalog, Optimizer, TensorInfo
from anyshard._documents.tags import EXTRA_STATE, MASTER_SLOT
from anyshard._errors import list_some, option
from anyshard._formats.dcp.exporter import write_folder
from anyshard._formats.dcp.state_dict import untagged
from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.exporting.staging import write_whole
from anyshard._formats.importing.groups import check_members_are_known
from anyshard._formats.megatron import keys
from anyshard._formats.megatron.groups import GroupSettings, chain_of
from anyshard._formats.megatron.values import lay_in_a_value, pickled_values
from anyshard._formats.pytorch.saving import save
from anyshard._options import Meter
from anyshard._sources.problems import refused, report

_BACKENDS = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
_BACKENDS |= {"common_backend": "torch", "common_backend_version": 1}
_FORM = "fully_reshardable"
_VERSION = 3.0  # Without it, Megatron-LM would reorder QKV as for its oldest checkpoints.
_UNPLACED = re.compile(
    rf"(?:{keys.OBJECTS_VALUE}\.)?{keys.OF_OPTIMIZER.pattern}(?:distributed|state)\."
)


def export(job: ExportJob) -> None:
    catalog = job.source.catalog
    _check(job)
    common = pickled_values(job.source, [info for info in job.tensors if lay_in_a_value(info)])
    items: dict[str, Any] = {
        name: info
        for info in job.tensors
        if info.slot is None and not lay_in_a_value(info)
        for name in (info.name, *info.aliases)
    }
    objects = common.pop(keys.OBJECTS_VALUE, None)
    items |= objects if isinstance(objects, dict) else _empty_extra_states(items)
    saved = common.pop("optimizer", None)
    if catalog.slots:
        (optimizer,) = catalog.optimizers.values()
        common["optimizer"], is_chained = _common_state(job, optimizer, saved)
        items |= _slots(catalog, is_chained)
        metadata = common.get("content_metadata")
        metadata = metadata if isinstance(metadata, dict) else {}
        common["content_metadata"] = metadata | {"distrib_optim_sharding_type": _FORM}
    common = {"iteration": job.step("iteration"), "checkpoint_version": _VERSION} | common
    beside: dict[str, Callable[[str], None]] = {
        keys.COMMON: lambda path: save(path, common, job.source, job.batch_bytes, Meter()),
        keys.CONFIG: lambda path: write_whole(path, json.dumps(_BACKENDS).encode()),
    }
    write_folder(job, {key: ((key,), item) for key, item in items.items()}, beside)


def _check(job: ExportJob) -> None:
    catalog = job.source.catalog
    for info in job.tensors:
        if info.role == "other" and _UNPLACED.match(info.name):
            cause = "its parameter is not known, so a job would resume without it. For the"
            cause += " weights alone, pass " + option("exclude", "*optimizer*")
            raise refused(cause, info.name)
    if catalog.slots and (len(catalog.optimizers) != 1 or not _groups_in(catalog)):
        cause = "Megatron needs one optimizer, and its groups' settings. For the weights alone,"
        raise refused(f"{cause} pass " + option("exclude", "*optimizer*"))
    check_members_are_known(catalog)
    if "model.embed_tokens.weight" in catalog.tensors:
        report(
            "Megatron has no model with these names; try " + option("transform", "hf-to-megatron")
        )
    job.report_rank_values("Megatron")


def _groups_in(catalog: Catalog) -> bool:
    groups = [group for each in catalog.optimizers.values() for group in each.groups.values()]
    return bool(groups) and all(group.hyperparameters for group in groups)


def _empty_extra_states(tensors: Mapping[str, TensorInfo]) -> dict[str, list[None]]:
    """Each linear layer asks for one, though it has nothing to keep but scales for float8."""
    made = {}
    for name, info in tensors.items():
        module, _, leaf = name.rpartition(".")
        if leaf == "weight" and module.rpartition(".")[2].startswith("linear_"):
            counts = info.shape[: keys.stacked_axes(name)] or (1,)
            for index in product(*map(range, counts)):
                shard = "_".join(".".join(map(str, each)) for each in (index, counts))
                made[f"{module}.{EXTRA_STATE}/shard_{shard}"] = [None]
    return made


def _slots(catalog: Catalog, is_chained: bool) -> Iterator[tuple[str, TensorInfo]]:
    for (_, parameter), slots in catalog.slots.items():
        weight = catalog.find(parameter or "")
        if weight is None or any(info.shape != weight.shape for info in slots.values()):
            cause = "Megatron keeps optimizer state only beside its weight, and in that shape"
            raise refused(cause, parameter)
        own = dict(slots)
        master = own.pop(MASTER_SLOT, None) or own.pop(keys.REMAINDER_SLOT, None) or weight
        own |= dict.fromkeys(keys.MASTER_KEYS, master)
        # With `chained_optim_avoid_prefix` in its metadata, a chain uses no prefix.
        prefixes = [f"chained_{int(keys.is_expert(weight.name))}."] * is_chained + [""]
        for prefix, (slot, info) in product(prefixes, own.items()):
            for name in (weight.name, *weight.aliases):
                yield f"{prefix}optimizer.state.{slot}.{name}", info


def _common_state(job: ExportJob, optimizer: Optimizer, saved: Any) -> tuple[Any, bool]:
    """What common.pt has of the optimizer, and whether that is a chain of two."""
    catalog = job.source.catalog
    expert_parallel = optimizer.attributes.get(keys.EXPERT_PARALLEL) is True
    if job.mesh is not None:
        expert_parallel = job.mesh.axes.get("ep", 1) > 1
    shapes = {name: info.shape for name, info in catalog.tensors.items()}
    chain = chain_of(optimizer, shapes, expert_parallel)
    step = _step(optimizer, [name for _, name in catalog.slots if name])
    # What is left of a wrapper, such as the loss scale, is the same all along a chain.
    rest = saved.get(0, saved) if isinstance(saved, dict) else {}
    states = [_one_state(groups, step, rest if isinstance(rest, dict) else {}) for groups in chain]
    return (states[0], False) if len(states) == 1 else (dict(enumerate(states)), True)


def _step(optimizer: Optimizer, trained: list[str]) -> int | None:
    steps = [optimizer.state.get(name, {}).get("step") for name in trained]
    if not all(isinstance(step, int | None) and step == steps[0] for step in steps):
        shown = list_some(dict.fromkeys(map(str, steps)), 3)
        raise refused(f"Megatron has one step count for all parameters, and these have {shown}")
    return steps[0]


def _one_state(groups: list[GroupSettings], step: int | None, rest: dict[Any, Any]) -> Any:
    groups = [untagged(group) | ({} if step is None else {"step": step}) for group in groups]
    # PyTorch's optimizers count steps by parameter. Fused ones would take that for a moment.
    is_fused = all("bias_correction" in group and "amsgrad" not in group for group in groups)
    state = {} if is_fused or step is None else {"common_step": float(step)}
    inner = {"param_groups": groups, "state": state}
    kept = {key: each for key, each in rest.items() if key != "param_state"}
    return kept | inner | {"optimizer": inner, "param_state_sharding_type": _FORM}
