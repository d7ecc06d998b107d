"""What transformers' `from_pretrained` would make of a checkpoint, for each model of a state."""

from __future__ import annotations

import sys

from torch import Tensor, nn

from anyshard._documents.tags import MODEL
from anyshard._errors import Error, log
from anyshard._formats.huggingface.carried import Shapes, is_from_folder, shapes_of
from anyshard._formats.huggingface.inquiry import MODELING
from anyshard._formats.huggingface.repacking import Repacking
from anyshard._formats.huggingface.table import ConversionTable
from anyshard._job.job_names import JobNames, keys_of
from anyshard._transforms.expressions import Expressions, stored
from anyshard.torch import _internals
from anyshard.torch._live.entries import Entries, JobState
from anyshard.torch._live.pretrained import Pretrained, pretrained_in


def repacking_for(state: JobState, names: JobNames, *, is_transformed: bool) -> Repacking:
    if MODELING not in sys.modules:
        return Repacking()
    entries = Entries(state)
    # What was not saved from a state has no key, so any model may have it, unless one is "model".
    may_move = MODEL not in entries.keys and (is_transformed or is_from_folder(names.catalog))
    return Repacking.merged(_for_model(each, names, may_move) for each in pretrained_in(entries))


def _for_model(model: Pretrained, names: JobNames, may_move: bool) -> Repacking:
    catalog, prefix, held = names.catalog, model.prefix, _tensors_of(model)
    is_packed = is_from_folder(catalog)
    found = {name: names.tensor(prefix + name) for name in held}
    fitting = [n for n, saved in found.items() if saved and saved.info.shape == held[n].shape]
    if len(fitting) == len(held) and not is_packed:
        return Repacking()

    # A tensor that rename= speaks of is the user's.
    renamed = {n: saved for n in held if (saved := names.asked_for(prefix + n)) != prefix + n}
    shapes = {name: tuple(each.shape) for name, each in held.items() if name not in renamed}
    weights, taken = shapes_of(catalog), set(renamed.values())
    is_moved = may_move and model.is_whole_entry and not any(n.startswith(prefix) for n in weights)
    place = "" if is_moved else prefix
    saved_shapes = {
        name.removeprefix(place): info.shape
        for info in catalog.tensors.values()
        if place or MODEL in keys_of(info)
        for name in (info.name, *info.aliases)
        if name in weights and name.startswith(place) and name not in taken
    }
    # A pipeline's last stage has the head, and a folder has only the embedding that it is tied to.
    ties: dict[str, str] = getattr(model.modules[""], "all_tied_weights_keys", {})
    ties = {copy: first for copy, first in ties.items() if copy in shapes}
    elsewhere = {first: shapes[copy] for copy, first in ties.items() if first not in held}
    table = ConversionTable(model.modules, elsewhere | shapes)
    try:
        results, refusals, _ = table.read(saved_shapes, is_from_folder=is_packed)
    except Error as error:
        log.warning("tensors are loaded as they were saved, since %s", error.cause)
        return Repacking()
    if refusals:
        raise next(iter(refusals.values()))
    for copy, first in ties.items():
        if first in results and held[copy] is not held.get(first):
            results.setdefault(copy, results[first])
    gained = [name for name in table.fitting(results) if name not in elsewhere]
    if not is_packed and len(gained) <= len([name for name in fitting if name not in renamed]):
        return Repacking()
    change = Repacking.giving(
        {
            prefix + name: each.over(lambda part: stored(place + part.name, part.shape))
            for name, each in results.items()
        }
    )
    change.spare = {place + name for name in _spare(table, saved_shapes, results)}
    change.is_moved = is_moved
    return change


def _spare(table: ConversionTable, saved: Shapes, results: Expressions) -> set[str]:
    """What transformers ignores, and the head, where a base model takes a tensor from below one."""
    used = {name for each in results.values() for name in each.stored_names()}
    left, base = saved.keys() - used, f"{table.prefix}."
    has_base = (any(name.startswith(base) for name in each) for each in (used, table.shapes))
    head = {n for n in left if not n.startswith(base)} if [*has_base] == [True, False] else set()
    return head | table.excused(set(), left)[1]


def _tensors_of(model: Pretrained) -> dict[str, Tensor]:
    """Those of its state dict, without running any hook."""
    return {
        f"{path}.{name}".removeprefix("."): each
        for path, module in model.modules.items()
        for name, each in _internals.saved_tensors(module).items()
        if not nn.parameter.is_lazy(each)
    }
