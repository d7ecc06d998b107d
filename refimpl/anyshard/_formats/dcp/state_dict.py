"""A catalog as the flat state dict that `get_state_dict` and `dcp.save` would make of it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from anyshard import _dtypes
from anyshard._documents import tags
from anyshard._documents.catalog import Optimizer, TensorInfo
from anyshard._documents.tags import (
    EXTRA_STATE,
    KEY_ATTRIBUTE,
    MODEL,
    OTHER_STATE,
    STEP_DTYPE,
    TAG,
    TreePath,
    model_extra_state,
    origin_of,
    tag_of,
)
from anyshard._errors import option
from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.importing.inventory import children, dotted
from anyshard._formats.pytorch.inert import Call, Global, Instance
from anyshard._formats.pytorch.saving import SmallTensor
from anyshard._sources.problems import refused, report
from anyshard._sources.selection import WEIGHT_ROLES
from anyshard._state.trees import decode_tree

# A pickle names a dtype as it does a function, so no other name may pass for one.
_TORCH_DTYPES = {
    *_dtypes.NAMES,
    "complex32",
    "float4_e2m1fn_x2",
    "qint8",
    "qint32",
    "quint8",
    "quint4x2",
    "quint2x4",
}

_FlatItems = Iterator[tuple[TreePath, Any]]


def flat_state(job: ExportJob) -> dict[str, tuple[TreePath, Any]]:
    """By key, the path and the item: a TensorInfo, a SmallTensor, or a value."""
    catalog = job.source.catalog
    names = {*catalog.optimizers, *(info.optimizer for info in job.tensors if info.optimizer)}
    roots = {name: path_of(name if len(names) > 1 else job.optimizer_key) for name in names}
    flat: dict[str, tuple[TreePath, Any]] = {}

    def add(items: _FlatItems) -> None:
        for path, item in items:
            if dotted(path) not in flat:
                flat[dotted(path)] = path, item
            elif item is None:  # It marks where a tensor was taken out of a value.
                flat[dotted(path)] = path, flat[dotted(path)][1]
            else:
                cause = "two items get this key in DCP; change one with "
                cause += option("rename") + " or " + option("model_key")
                raise refused(cause, tensor=dotted(path))

    add(_tensors(job, roots))
    holders = {key.rpartition(".")[0] for key in flat}
    for name, optimizer in catalog.optimizers.items():
        add(_leaves(roots[name], _optimizer_state(job, optimizer), holders))
    of_model = set(model_extra_state(catalog))
    for name, value in untagged(catalog.values).items():
        add(_leaves((*path_of(job.model_key if name in of_model else ""), name), value, holders))
    job.report_rank_values("DCP")
    return flat


def _tensors(job: ExportJob, roots: Mapping[str, TreePath]) -> _FlatItems:
    for info in job.tensors:
        if info.optimizer is not None and info.parameter is not None:
            parameter = _in_its_module(job, info.parameter)
            yield (*roots[info.optimizer], "state", parameter, info.slot), info
            continue
        root = path_of(job.model_key) if is_models(info) else ()
        yield from (((*root, name), info) for name in (info.name, *info.aliases))


def is_models(info: TensorInfo) -> bool:
    """Whether it is in the state dict of the model, whose key its name leaves out."""
    if KEY_ATTRIBUTE not in info.attributes:
        return info.role in WEIGHT_ROLES
    return info.attributes[KEY_ATTRIBUTE] == MODEL and f"{EXTRA_STATE}." in info.name


def _in_its_module(job: ExportJob, parameter: str) -> str:
    """A second model's names start with its key, and its optimizer knows them without."""
    info = job.source.catalog.find(parameter)
    key = info.attributes.get(KEY_ATTRIBUTE) if info else None
    return parameter.removeprefix(f"{key}.") if key else parameter


def path_of(key: str) -> TreePath:
    return tuple(key.split(".")) if key else ()


def _optimizer_state(job: ExportJob, optimizer: Optimizer) -> dict[str, Any]:
    state = {_in_its_module(job, name): untagged(held) for name, held in optimizer.state.items()}
    step_dtype = _dtypes.named(str(optimizer.attributes.get(STEP_DTYPE, "float32")))
    for held in state.values():
        if isinstance(held.get("step"), int | float):
            held["step"] = SmallTensor(np.array(held["step"], step_dtype))
    groups = [
        untagged(group.hyperparameters)
        | {"params": [_in_its_module(job, name) for name in group.parameters]}
        for group in optimizer.groups.values()
    ]
    attributes = untagged(optimizer.attributes)
    other = attributes.get(OTHER_STATE)
    made = {key: value for key, value in attributes.items() if not key.startswith(TAG)}
    made["state"] = state | (other if isinstance(other, dict) else {})
    if origin_of(optimizer).get("keys") != "flat":
        return made | {"param_groups": groups}
    return made | {  # as `flatten_optimizer_state_dict` had it
        f"param_groups.{name}.{key}": setting
        for group in groups
        for name in group["params"]
        for key, setting in group.items()
        if key != "params"
    }


def untagged(named: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, with what anyshard.torch has tagged as itself, or as the call that makes it."""

    def decode(path: TreePath, leaf: Any) -> Any:
        match tag_of(leaf):
            case tags.TENSOR, np.ndarray() as array:
                return SmallTensor(array)
            case tags.STORED_TENSOR, _:
                return None
            case tags.DTYPE, str(name) if name in _TORCH_DTYPES:
                return Global("torch", name)
            case tags.DEVICE, str(name):
                return Call(Global("torch", "device"), (name,))
            case tags.PATH, str(text):
                return Call(Global("pathlib", "PosixPath"), (text,))
            case tags.BYTES_IO, [bytes(data), int(position)]:
                return Instance(Global("_io", "BytesIO"), state=(data, position, None))
            case None:
                return leaf
        report(f"value {dotted(path)!r} has a tag that is not known here, and stays a dict")
        return leaf

    return {name: decode_tree(value, decode, (name,)) for name, value in named.items()}


def _leaves(path: TreePath, value: Any, holders: set[str]) -> _FlatItems:
    """DCP takes every dict apart, and each list that holds a dict or a tensor."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _leaves((*path, str(key)), child, holders)
    elif isinstance(value, list) and (dotted(path) in holders or _holds_more(value)):
        for index, child in enumerate(value):
            yield from _leaves((*path, index), child, holders)
    else:
        yield path, value if isinstance(value, SmallTensor) else _with_arrays(value)


def _holds_more(items: list[Any]) -> bool:
    return any(
        isinstance(item, dict | SmallTensor) or (isinstance(item, list) and _holds_more(item))
        for item in items
    )


def _with_arrays(value: Any) -> Any:
    """Inside an item that is pickled whole, such as a tuple, a tensor is a NumPy array."""
    if isinstance(value, SmallTensor):
        return value.array
    if isinstance(value, deque):
        return deque(map(_with_arrays, value), value.maxlen)
    made = {key: _with_arrays(child) for key, child in children(value)}
    if type(value) in (list, tuple):
        return type(value)(made.values())
    return made if isinstance(value, dict) else value
