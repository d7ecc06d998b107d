"""Put together what a checkpoint holds under one name: its value, tensors and optimizers.

The result is a value in which each tensor is a tag, as a stateful object's is when it is saved.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from anyshard import _dtypes
from anyshard._documents import tags
from anyshard._documents.catalog import Optimizer
from anyshard._documents.routes import Route, is_route, keys_in, route_ending, with_leaf
from anyshard._documents.tags import STORED_TENSOR, TreePath, origin_of, tagged
from anyshard._job.job_names import SavedTensor, keys_of, part_suffix
from anyshard._job.load_plan import ABSENT, LoadPlan
from anyshard._job.rebuilding import LiveTree
from anyshard._sources.selection import WEIGHT_ROLES
from anyshard._state.snapshot import copy_of
from anyshard._state.trees import members_in


def saved_tree(
    plan: LoadPlan,
    name: str,
    value: Any,
    live: LiveTree,
    is_array: Callable[[Any], bool],
    among: Container[str] | None = None,
) -> Any:
    """`value`, which may be ABSENT, with the tensors and values that were taken out of it.

    It gets only tensors that are `among` those. A live dict that has tensors may get no others
    either, since they may be those of another pipeline stage.
    """
    tree = ABSENT if value is ABSENT else copy_of(value)
    has_arrays = cache(lambda path: any(map(is_array, live.at(path).values())))

    def is_anothers(path: TreePath) -> bool:
        for depth, key in enumerate(path):
            if isinstance(there := live.at(path[:depth]), Mapping) and key not in there:
                return has_arrays(path[:depth])
        return False

    # The model keeps its own names, so a submodule may be called as this entry is.
    is_beside_model = (
        value is not ABSENT and name != tags.MODEL and {name, tags.MODEL} <= {*plan.keys}
    )
    for tail, saved in plan.names.under(name):
        if is_beside_model and keys_of(saved.info) == {tags.MODEL}:
            continue
        whole = saved.info.attributes.get(tags.ROUTE)
        known = route_ending(whole, tail)
        route = known or _route_of_weight(saved, tail, live.root)
        if not route or (among is not None and saved.info.name not in among):
            continue
        if (known and plan.needs_all) or not is_anothers(keys_in(route)):
            tree = with_leaf(tree, route, tagged(STORED_TENSOR, saved.name))
            depth = len(whole) - len(known) if whole and known else 0
            for member, its_route in _members_beside(saved, whole[:depth] if whole else []):
                if member in plan.saved.values:
                    plan.values_read.add(member)
                    tree = with_leaf(tree, its_route, copy_of(plan.saved.values[member]))
    return tree


def with_optimizers(plan: LoadPlan, name: str, tree: Any, live: LiveTree, *, own: bool) -> Any:
    """With the state dicts that an import found below `name`, as they were.

    `own`: also that which lay right at `name`.
    """
    saved_name = plan.names.renamed(name)
    for label, optimizer in plan.saved.optimizers.items():
        whole = origin_route(optimizer)
        for depth in range(1, len(whole) + own):
            if route_ending(whole[:depth], saved_name) == whole[:depth]:
                plan.optimizers.add(label)
                path = keys_in(whole[depth:])
                beside = LiveTree(tree).at(path)
                made = optimizer_state_dict(plan, label, live.at(path))
                made = beside | made if isinstance(beside, dict) else made
                tree = with_leaf(tree, whole[depth:], made)
    return tree


def saved_state(
    plan: LoadPlan, optimizer: str, parameter: str, *, by_slot: bool
) -> tuple[dict[str, Any], dict[str, SavedTensor]]:
    """One parameter's state as a value, and its tensors by slot.

    The tags in it name slots, or else saved tensors. A nested tensor that an adapter saved has
    its tag already. An import has only taken it out.
    """
    saved = plan.saved.optimizers.get(optimizer, Optimizer())
    state: dict[str, Any] = copy_of(saved.state.get(parameter, {}))
    slots: dict[str, SavedTensor] = {}
    for slot, info in plan.saved.slots.get((optimizer, parameter), {}).items():
        suffix = part_suffix(info) if info.attributes else ""
        whole = SavedTensor(info.name.removesuffix(suffix), {})
        slots.setdefault(slot.removesuffix(suffix), whole).parts[suffix] = info
    nested = list(stored_in(state)) if any("." in slot for slot in slots) else []
    mentioned = {str(tag.get("value")): tag for tag in nested}
    for slot, each in slots.items():
        route = route_ending(each.info.attributes.get(tags.ROUTE), slot) if "." in slot else None
        if tags.FROM_TORCH not in saved.attributes:
            route = route or _guessed_route(slot)
        elif slot in mentioned:
            mentioned[slot]["value"] = slot if by_slot else each.name
            continue
        leaf = tagged(STORED_TENSOR, slot if by_slot else each.name)
        with_leaf(state, route or [("dict", slot)], leaf)
    return state, slots


def origin_route(optimizer: Optimizer) -> Route:
    """Where an import found its state dict. It is empty if that is not known."""
    route = origin_of(optimizer).get("route")
    return route if route and is_route(route) else []


def stored_in(tree: Any) -> Iterator[dict[str, Any]]:
    """The tags in a value that stand for tensors."""
    if tags.tag_of(tree) and tree[tags.TAG] == STORED_TENSOR:
        yield tree
    for each in (members_in(tree) or {}).values():
        yield from stored_in(each)


def _guessed_route(slot: str) -> Route | None:
    """An import by the first release has no routes. L-BFGS's `old_dirs.0` can only be a list."""
    first, _, index = slot.partition(".")
    return [("dict", first), ("list", int(index))] if index.isdecimal() else None


def _route_of_weight(saved: SavedTensor, tail: str, live: Any) -> Route | None:
    """A module's tensors are one flat dict. It may lie below `live`, if it was imported."""
    if saved.info.role not in WEIGHT_ROLES or not isinstance(live, Mapping | None):
        return None
    root = str(saved.info.attributes.get(tags.ROOT, "")).split(".")
    depth = next((n for n in range(len(root)) if tail.startswith(".".join(root[n:]) + ".")), None)
    keys = [] if depth is None else root[depth:]
    return [("dict", key) for key in (*keys, tail[sum(len(key) + 1 for key in keys) :])]


def _members_beside(saved: SavedTensor, above: Route) -> Iterator[tuple[str, Route]]:
    """The plain values of a container that was saved by member, with their routes from `above`."""
    members = saved.info.attributes.get(tags.MEMBERS)
    for name, route in members.items() if isinstance(members, dict) else ():
        if is_route(route) and len(route) > len(above) and route[: len(above)] == above:
            yield name, route[len(above) :]


def optimizer_state_dict(plan: LoadPlan, label: str, live: Any) -> dict[str, Any]:
    """Of a saved optimizer. `live` is the job's, if it has one."""
    optimizer = plan.saved.optimizers.get(label, Optimizer())
    origin, attributes = origin_of(optimizer), optimizer.attributes
    keyed_by, prefix = origin.get("keys"), str(origin.get("prefix", ""))

    def state_of(parameter: str) -> dict[str, Any]:
        state = saved_state(plan, label, parameter, by_slot=False)[0]
        if origin.get("step") == "group":
            state.pop("step", None)
        if "step" in state and tags.STEP_DTYPE in attributes:
            state["step"] = _scalar(state["step"], attributes[tags.STEP_DTYPE])
        return state

    states: dict[Any, Any] = {}
    groups: list[dict[str, Any]] = []
    flat: dict[str, Any] = {}
    ours = _parameters_in(live) if keyed_by in ("names", "flat") else None
    count = 0
    for group in optimizer.groups.values():
        settings = {
            key: _scalar(value, attributes.get(tags.SETTING_DTYPE + key))
            for key, value in group.hyperparameters.items()
        }
        if keyed_by in ("names", "flat"):
            tied = [(each, name) for name in group.parameters for each in plan.saved.names_of(name)]
            pairs = [(each.removeprefix(prefix), name) for each, name in tied]
            keys: dict[Any, str] = {k: v for k, v in pairs if not ours or k in ours}
        else:
            keys = dict(enumerate(group.parameters, count))
            count += len(keys)
        if keyed_by == "listed":
            settings["param_names"] = [name.removeprefix(prefix) for name in keys.values()]
        states |= {key: state for key, name in keys.items() if (state := state_of(name))}
        groups.append(settings | {"params": list(keys)})
        flat |= {f"param_groups.{key}.{k}": v for key in keys for k, v in settings.items()}
    if keyed_by == "flat":
        return flat | {f"state.{p}.{k}": v for p, state in states.items() for k, v in state.items()}
    other = attributes.get(tags.OTHER_STATE)
    return {"state": states | (other if isinstance(other, dict) else {}), "param_groups": groups}


def _parameters_in(live: Any) -> set[Any]:
    """Those that a live optimizer state dict has, flattened or not."""
    if not isinstance(live, Mapping):
        return set()
    flat = [key for key in live if str(key).startswith("param_groups.")]
    listed = [name for group in live.get("param_groups", ()) for name in group.get("params", ())]
    return {*listed, *(key.removeprefix("param_groups.").rpartition(".")[0] for key in flat)}


def _scalar(value: Any, dtype: Any) -> Any:
    if not isinstance(dtype, str) or not isinstance(value, int | float | np.ndarray):
        return value
    return tagged(tags.TENSOR, np.array(value, _dtypes.named(dtype)))
