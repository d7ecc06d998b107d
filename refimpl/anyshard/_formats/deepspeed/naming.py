"""Find out which parameter each number in an optimizer's state dict stands for."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from anyshard._documents.tags import MASTER_SLOT
from anyshard._dtypes import DType
from anyshard._errors import list_some
from anyshard._formats.deepspeed.expert_names import ep_size_of, parse_expert
from anyshard._formats.deepspeed.samples import sample
from anyshard._formats.importing.file_source import StoredTensor
from anyshard._formats.importing.inventory import as_values
from anyshard._formats.pytorch.optimizers import OptimizerState, first_and_last_fit
from anyshard._layout.copies import Placement
from anyshard._layout.integers import Shape, c_strides
from anyshard._layout.region import whole
from anyshard._sources.problems import malformed, mixed, report, unsupported

_Marks = dict[str, object]  # by key or name: what a parameter and its state have in common


def name_parameters(
    state: OptimizerState, weights: Mapping[str, StoredTensor], *, must: bool
) -> dict[str, str] | None:
    """By shape, and by value where there are masters. Among equals, the model's order decides.

    If that leaves a choice, the result is None, or with `must` an error.
    """
    if (given := state.given_names()) and weights.keys() >= set(given.values()):
        return given
    wanted, offered = _marks(state, weights)
    counts = Counter(offered.values())
    if all(counts[mark] == 1 for mark in wanted.values()) and _are_distinct(wanted):
        by_mark = {mark: name for name, mark in offered.items()}
        return {key: by_mark[mark] for key, mark in wanted.items()}
    names: dict[str, str] = {}
    pending, doubts = _sequences(state), list[str]()
    while pending:  # A group that is settled leaves the others less to choose from.
        left, doubts = [], []
        for keys, of_experts in pending:
            taken = set(names.values())
            free = [
                (name, mark)
                for name, mark in offered.items()
                if name not in taken and of_experts in (None, bool(parse_expert(name)))
            ]
            earliest, latest = first_and_last_fit([wanted[key] for key in keys], free)
            if len(earliest) < len(keys):
                if must:
                    raise mixed(
                        f"no weight fits the state of parameter {keys[len(earliest)]}; a file is"
                        " missing or from another save, or a group is not in the model's order"
                    )
                return None
            if earliest == latest:
                names |= zip(keys, earliest, strict=True)
            else:
                left.append((keys, of_experts))
                doubts = next([a, b] for a, b in zip(earliest, latest, strict=True) if a != b)
        if len(left) == len(pending):
            if must:
                cause = f"the optimizer only numbers its state, and {doubts[1]!r} fits the same"
                raise unsupported(cause, tensor=doubts[0])
            return None
        pending = left
    alike = [name for name in names.values() if counts[offered[name]] > 1]
    if alike:
        report(
            f"the optimizer only numbers its parameters; {list_some(alike, 2)} look like others,"
            " and were named by their order in the model"
        )
    return names


def cut_by_weights(state: OptimizerState, weights: Mapping[str, StoredTensor]) -> OptimizerState:
    """The fused wrapper has one flat tensor for each group. The weights show where to cut it."""
    groups, cut = [], {}
    samples = {name: sample(weight).tobytes() for name, weight in weights.items()}
    names = [name for name, weight in weights.items() if all(weight.shape)]
    for group, (key,) in zip(state.groups, state.members, strict=True):
        entries, keys, start, at = state.state[key], list[str](), 0, 0
        flat = entries[MASTER_SLOT]
        while flat.shape and start < flat.shape[0]:
            for step in range(len(names)):  # The next in the model is the likeliest.
                weight = weights[name := names[(at + step) % len(names)]]
                if start + math.prod(weight.shape) > flat.shape[0]:
                    continue
                if _rounded(_part(flat, start, weight.shape), weight.dtype) == samples[name]:
                    break
            else:
                raise mixed(f"no weight fits the masters of group {key} from element {start:,}")
            keys.append(f"{key}:{len(keys)}")
            cut[keys[-1]] = {
                slot: _part(held, start, weight.shape, flat) if _is_slot(slot, held) else held
                for slot, held in entries.items()
            }
            start, at = start + math.prod(weight.shape), at + step + 1
        groups.append(group | {"params": keys})
    return replace(state, groups=groups, state=cut)


def _is_slot(slot: Any, held: Any) -> bool:
    return isinstance(held, StoredTensor) and slot != "step" and bool(held.shape)


def _part(
    flat: StoredTensor, start: int, shape: Shape, like: StoredTensor | None = None
) -> StoredTensor:
    if len(flat.shape) != 1 or len(flat.pieces) != 1 or flat.shape != (like or flat).shape:
        raise malformed(f"a group's state has shape {flat.shape}, and is not a flat tensor's")
    _, offset, (step,) = flat.pieces[0].placement
    placement = Placement(whole(shape), offset + start * step, c_strides(shape, step))
    return StoredTensor(shape, flat.dtype, (flat.pieces[0]._replace(placement=placement),))


def _rounded(master: StoredTensor, dtype: DType) -> bytes:
    with np.errstate(all="ignore"):
        return sample(master).astype(dtype).tobytes()


def _marks(state: OptimizerState, weights: Mapping[str, StoredTensor]) -> tuple[_Marks, _Marks]:
    """Those of the keys, where None fits any parameter, and those of the weights."""
    entries = {key: state.state.get(key, {}) for keys in state.members for key in keys}
    if state.state.keys() - entries.keys():
        raise malformed("its optimizer has state for a parameter that is in no group")
    if not all(isinstance(held.get(MASTER_SLOT), StoredTensor) for held in entries.values()):
        shapes: _Marks = {name: weight.shape for name, weight in weights.items()}
        return {key: state.shape_of(key) for key in entries}, shapes
    offered: _Marks = {name: (w.shape, sample(w).tobytes()) for name, w in weights.items()}
    dtypes, known, wanted = {w.dtype for w in weights.values()}, set(offered.values()), _Marks()
    for key, held in entries.items():
        marks = [(held[MASTER_SLOT].shape, _rounded(held[MASTER_SLOT], each)) for each in dtypes]
        wanted[key] = next(filter(known.__contains__, marks), key)
    return wanted, offered


def _are_distinct(marks: _Marks) -> bool:
    return len(set(marks.values())) == len(marks)


def _sequences(state: OptimizerState) -> list[tuple[list[str], bool | None]]:
    """Keys that follow the model's order, and whether they are experts', if the groups tell.

    DeepSpeed cuts a large group of experts into several, which have the same settings.
    """

    def kind(number: int) -> object:
        group = as_values(state.groups[number] | {"params": None})
        return repr(group) if ep_size_of(group) else number

    members, is_told = state.members, any(map(ep_size_of, state.groups))
    return [
        (
            [key for number in run for key in members[number]],
            isinstance(of, str) if is_told else None,
        )
        for of, run in groupby(range(len(members)), kind)
    ]
