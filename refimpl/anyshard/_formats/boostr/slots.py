"""Give any framework's optimizer state the form that boostr's optimizers load, since 0.10.0."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._documents.tags import MASTER_SLOT
from anyshard._errors import list_some
from anyshard._formats.boostr import documents
from anyshard._formats.boostr.documents import KEY_ATTRIBUTE, MASTER, SLOTS, STEP_KEY
from anyshard._sources.problems import refused, report
from anyshard._sources.selection import WEIGHT_ROLES
from anyshard._sources.source import Source, read_whole

_NARROW = ("float16", "bfloat16")


class StateDictionary(NamedTuple):
    tensors: list[TensorInfo]  # with boostr's names for their slots, in the dtypes to write
    step: int | None  # to go beside the slots that `is_counted`
    left_out: list[TensorInfo]


def state_dictionary(source: Source, tensors: Sequence[TensorInfo]) -> StateDictionary:
    """What boostr itself wrote stays as it was, since a job may put anything in its files."""
    catalog = source.catalog
    is_foreign = documents.VERSION_VALUE not in catalog.values
    tensors = [_renamed(info, is_foreign) for info in tensors]
    counts = [info for info in tensors if _is_count(info, is_foreign)]
    tensors = [info for info in tensors if not _is_count(info, is_foreign)]
    counted = [info for info in tensors if is_counted(info)]
    if not counted:  # SGD and AdaGrad refuse a count. An optimizer with no state yet keeps its own.
        tensors += [_as_count(info) for info in counts if info.role != "optimizer"]
    step = _step(source, counted, counts) if counted else None
    if not (is_foreign and any(info.slot in SLOTS for info in tensors)):
        return StateDictionary(tensors, step, [])

    if odd := {repr(i.slot): None for i in tensors if i.slot and i.slot not in SLOTS}:
        report(f"boostr's optimizers refuse the slots {list_some(odd)}")
    if counted and step is None:
        report("boostr's AdamW and LAMB need a step count, and the checkpoint has none")
    kept = [_widened(info) for info in tensors if _is_loadable(info, catalog)]
    return StateDictionary(kept, step, [i for i in tensors if not _is_loadable(i, catalog)])


def is_counted(info: TensorInfo) -> bool:
    return info.slot is not None and info.slot not in documents.UNCOUNTED_SLOTS


def _renamed(info: TensorInfo, is_foreign: bool) -> TensorInfo:
    if info.slot == MASTER_SLOT or (is_foreign and info.slot == "sum"):
        return replace(info, slot=MASTER if info.slot == MASTER_SLOT else "sum_sq")
    return info


def _is_count(info: TensorInfo, is_foreign: bool) -> bool:
    """Earlier releases imported boostr's own count as a tensor."""
    is_named = info.attributes.get(KEY_ATTRIBUTE) == STEP_KEY
    return info.size == 1 and (is_named or (is_foreign and info.slot == "step"))


def _as_count(info: TensorInfo) -> TensorInfo:
    """boostr writes a float64, which its loader narrows and its optimizers then refuse."""
    return replace(info, dtype=np.dtype("int64"))


def _step(source: Source, counted: list[TensorInfo], counts: list[TensorInfo]) -> int | None:
    catalog = source.catalog
    found = [read_whole(source, info) for info in counts]
    for name, parameter in {(info.optimizer or "", info.parameter or "") for info in counted}:
        state = catalog.optimizers[name].state if name in catalog.optimizers else {}
        own = (state.get(alias, {}).get("step") for alias in catalog.names_of(parameter))
        found += [step for step in own if step is not None]
    steps = set()
    for each in found:
        step = each.item() if getattr(each, "size", 0) == 1 else each
        if not isinstance(step, int | float) or not 0 <= step <= 2**53 or step % 1:
            raise refused(f"boostr cannot hold {step!r:.80} as its optimizer's step count")
        steps.add(int(step))
    if len(steps) > 1:
        cause = f"the parameters have had {list_some(sorted(steps))} steps, and boostr keeps one"
        report(f"{cause} count for all; it is given the largest")
    return max(steps, default=None)


def _is_loadable(info: TensorInfo, catalog: Catalog) -> bool:
    """Any other key in the optimizer's file makes boostr refuse all of it."""
    if info.slot == MASTER and (weight := catalog.find(info.parameter or "")):
        return weight.dtype.name in _NARROW
    return info.role in (*WEIGHT_ROLES, "optimizer")


def _widened(info: TensorInfo) -> TensorInfo:
    is_narrow = info.slot in SLOTS and info.dtype.name in _NARROW
    return replace(info, dtype=np.dtype("float32")) if is_narrow else info
