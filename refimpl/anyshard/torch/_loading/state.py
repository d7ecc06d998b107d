"""Match a job's modules, optimizers, tensors, stateful objects and values with a checkpoint."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from anyshard._documents import tags
from anyshard._documents.catalog import TensorInfo
from anyshard._documents.tags import KEY_ATTRIBUTE
from anyshard._errors import Code, Error, log
from anyshard._job.collective_load import unclaimed
from anyshard._job.job_names import whole_name
from anyshard._job.load_plan import ABSENT, FRESH, LoadPlan, value_named
from anyshard._job.rebuilding import refill_in_place
from anyshard._state.shards import Shard
from anyshard._state.trees import members_in
from anyshard.torch._live.entries import Entries, Entry, members_of
from anyshard.torch._live.modules import Models
from anyshard.torch._live.optimizers import LiveOptimizer
from anyshard.torch._live.placements import Placements, is_dense
from anyshard.torch._live.unsaved_buffers import warn_of_empty_buffers
from anyshard.torch._loading.modules import ModuleLoads, add_gradient
from anyshard.torch._loading.optimizers import OptimizerTargets, can_take_whole, saved_name_of
from anyshard.torch._loading.slots import SlotTargets
from anyshard.torch._loading.targets import Targets
from anyshard.torch._loading.values import SavedValues
from anyshard.torch._team import TorchTeam


def add_state(plan: LoadPlan, entries: Entries, team: TorchTeam, placements: Placements) -> None:
    models = Models(entries)
    targets = Targets(plan, models, team, placements)
    values = SavedValues(targets)
    plan.keys, plan.has_optimizers = entries.keys, bool(entries.optimizers)
    modules = ModuleLoads(models, targets, values)
    objects: list[Entry] = []
    masters: dict[int, TensorInfo] = {}
    for live in (LiveOptimizer(entry, models) for entry in entries.optimizers):
        if name := saved_name_of(live, plan, alone=len(entries.optimizers) == 1):
            slots = SlotTargets(live, name, targets, values, modules.stand_ins)
            OptimizerTargets(slots, values, plan)
            masters |= slots.masters
        elif can_take_whole(live, plan):
            objects += live.as_objects()
        else:
            plan.missing.append(live.name)
    # The modules go first, as in any training script: an optimizer's own load may read them.
    for_optimizers, plan.afterwards[:] = plan.afterwards[:], []
    modules.add_entries(masters)
    plan.afterwards += for_optimizers
    # After the modules' own loading, which drops gradients where PyTorch is set to swap tensors.
    if any(info.role == "gradient" for info in plan.saved.tensors.values()):
        _add_gradients(targets, models, modules)
    for entry in models.loose:
        if (saved := plan.names.tensor(entry.name)) is None:
            plan.missing.append(entry.name)
        else:
            targets.fill(entry.name, saved, entry.item)
    before_objects = len(plan.afterwards)
    for entry in (*objects, *entries.objects):
        _add_object(plan, values, entry)
    # A None or an empty dict may only stand in for what another pipeline stage has.
    free = unclaimed(team, plan)
    for_objects, plan.afterwards[before_objects:] = plan.afterwards[before_objects:], []
    for entry in entries.values:
        _add_value(targets, values, entry, free)
    plan.afterwards += for_objects
    used = plan.used()
    modules.offer({name for name in free if whole_name(plan.saved.tensors[name]) not in used})
    if not team.rank:
        plan.afterwards.append(warn_of_empty_buffers(models, plan.saved))


def _add_gradients(targets: Targets, models: Models, modules: ModuleLoads) -> None:
    for each in models.with_gradients():
        assert each.parameter is not None
        given = modules.stand_ins.get(id(each.parameter), each.tensor)
        add_gradient(targets, each.names, each.parameter, given)
    for entry in models.loose:
        tensor = entry.item.array if isinstance(entry.item, Shard) else entry.item
        if is_dense(tensor) and tensor.requires_grad and tensor.is_leaf:
            add_gradient(targets, [entry.name], tensor, entry.item)


def _add_object(plan: LoadPlan, values: SavedValues, entry: Entry) -> None:
    if (value := _value_of(plan, entry)) is FRESH:
        return
    if entry.per_rank and value is not ABSENT and not _needs_example(value):
        # Without its present state, since asking a data loader for that may start it.
        state = values.rebuilt(entry.name, value, None)
    else:
        state = values.restored(entry.name, value, present := entry.item.state_dict())
        if state is ABSENT and values.is_from_dcp and isinstance(present, dict) and not present:
            log.warning("nothing was saved of %r, as by DCP if its state was empty", entry.name)
            return
    if state is ABSENT:
        plan.missing.append(entry.name)
    else:
        plan.afterwards.append(partial(entry.item.load_state_dict, state))


def _add_value(targets: Targets, values: SavedValues, entry: Entry, free: set[str]) -> None:
    plan, (_, name, live, _, replace, _) = targets.plan, entry
    if replace is None and not isinstance(live, torch.Tensor):
        cause = f"{name!r} cannot be replaced where it is; keep it in a dict or a list"
        raise Error(Code.INVALID_ARGUMENT, cause)
    if (value := _value_of(plan, entry)) is FRESH:
        return
    saved = plan.names.tensor(name) if not isinstance(live, torch.Tensor) else None
    if saved and (value is ABSENT or saved.info.attributes.get(KEY_ATTRIBUTE) == entry.key):
        new = targets.new(name, saved, None)  # Such as a best loss, which began as a number.
    elif value is ABSENT and isinstance(live, dict) and live and _has_no_routes(plan, entry):
        for member in members_of(entry):
            _add_value(targets, values, member, free)
        return
    elif isinstance(live, torch.Tensor):
        new = value if value is ABSENT else values.rebuilt(name, value, None)
    else:
        new = values.restored(name, value, live, among=free)
    if new is ABSENT:
        plan.missing.append(name)
    elif not isinstance(live, torch.Tensor):
        assert replace is not None
        plan.afterwards.append(lambda: replace(refill_in_place(live, new, plan.refilled)))
    elif isinstance(new, torch.Tensor) and (new.shape, new.dtype) == (live.shape, live.dtype):
        plan.afterwards.append(partial(live.copy_, new))
    else:
        plan.refuse("this rank saved it with another shape or dtype", name)


def _value_of(plan: LoadPlan, entry: Entry) -> Any:
    """It is FRESH if the load's policy leaves this rank's entries as they are."""
    value = plan.value(entry.name)
    if value is not ABSENT or not entry.per_rank:
        return value
    own = plan.rank_values()
    return FRESH if own is None else value_named(own, plan.names.renamed(entry.name))


def _has_no_routes(plan: LoadPlan, entry: Entry) -> bool:
    """The first release saved a dict's tensors with only their names."""
    found = [saved.info.attributes for _, saved in plan.names.under(entry.name)]
    return any(each.get(KEY_ATTRIBUTE) == entry.key and tags.ROUTE not in each for each in found)


def _needs_example(value: Any) -> bool:
    kind, _ = tags.tag_of(value) or (None, None)
    return (
        kind in (tags.ENUM, tags.OBJECT, tags.STATEFUL, tags.CODE, tags.PARTIAL, tags.PAIRS)
        or (isinstance(value, dict) and tags.CLASS_KEY in value)
        or any(map(_needs_example, (members_in(value) or {}).values()))
    )
