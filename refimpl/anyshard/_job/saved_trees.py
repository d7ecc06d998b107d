"""Put together what a checkpoint holds under one name: its value, tensors and optimizers.

The result is a value in which each tensor is a tag, as a stateful object's is when it is saved.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from anyshard import _dtypes
from anyshard._documents import tags
from anyshard._documents.catalog import Optimizer
from anyshard._documents.routes import Route, is_route, route_ending, with_leaf
from anyshard._documents.tags import STORED_TENSOR, tagged
from anyshard._job.job_names import SavedTensor, part_suffix
from anyshard._job.load_plan import ABSENT, LoadPlan
from anyshard._job.rebuilding import at
from anyshard._sources.selection import WEIGHT_ROLES
from anyshard._state.snapshot import copy_of
from anyshard._state.trees import members_in


def saved_tree(
    plan: LoadPlan, name: str, value: Any, live: Any, is_array: Callable[[Any], bool]
) -> Any:
    """`value`, which may be ABSENT, with all that was taken out of it.

    A live dict that has tensors gets no others: they may be those of another pipeline stage.
    """
    tree = ABSENT if value is ABSENT else copy_of(value)
    containers: dict[str, Route] = {}
    for tail, saved in plan.names.under(name):
        route = route_ending(saved.info.attributes.get(tags.ROUTE), tail)
        route = route or _route_of_weight(saved, tail, live)
        if route and not _is_anothers(live, route, is_array):
            tree = with_leaf(tree, route, tagged(STORED_TENSOR, saved.name))
            containers |= {_dotted(route[:n]): route[: n + 1] for n in range(len(route))}
    for route, leaf in (*_members(plan, name, containers), *_optimizers(plan, name, live)):
        is_beside = isinstance(leaf, dict) and isinstance(there := at(tree, _keys(route)), dict)
        tree = with_leaf(tree, route, there | leaf if is_beside else leaf)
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
    for slot, each in slots.items():
        route = route_ending(each.info.attributes.get(tags.ROUTE), slot) if "." in slot else None
        if tags.FROM_TORCH not in saved.attributes:
            route = route or _guessed_route(slot)
        elif "." in slot and _mentions(state, slot):
            continue
        leaf = tagged(STORED_TENSOR, slot if by_slot else each.name)
        with_leaf(state, route or [("dict", slot)], leaf)
    return state, slots


def origin_of(optimizer: Optimizer) -> Mapping[str, Any]:
    origin = optimizer.attributes.get(tags.ORIGIN)
    return origin if isinstance(origin, dict) else {}


def _mentions(tree: Any, slot: str) -> bool:
    if tags.tag_of(tree) and tree[tags.TAG] == STORED_TENSOR:
        return bool(tree["value"] == slot)
    return any(_mentions(each, slot) for each in (members_in(tree) or {}).values())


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


def _is_anothers(live: Any, route: Route, is_array: Callable[[Any], bool]) -> bool:
    for _, key in route:
        if isinstance(live, Mapping) and key not in live:
            return any(map(is_array, live.values()))
        live = at(live, (key,))
    return is_array(live)  # The job's own names find that one.


def _members(
    plan: LoadPlan, name: str, containers: Mapping[str, Route]
) -> Iterator[tuple[Route, Any]]:
    """The plain values beside the tensors of a container that was saved by member."""
    prefix = plan.names.renamed(name) + "."
    for saved_name, value in plan.saved.values.items() if containers else ():
        if saved_name.startswith(prefix):
            outer = tail = saved_name.removeprefix(prefix)
            while (outer := outer.rpartition(".")[0]) and outer not in containers:
                pass
            *route, (kind, sibling) = containers[outer]
            key = tail.removeprefix(f"{outer}.") if outer else tail
            is_number = type(sibling) is int and key.isdecimal()
            plan.values_read.add(saved_name)
            yield [*route, (kind, int(key)) if is_number else ("dict", key)], value


def _optimizers(plan: LoadPlan, name: str, live: Any) -> Iterator[tuple[Route, dict[str, Any]]]:
    """The state dicts that an import found below `name`, as they were."""
    saved_name = plan.names.renamed(name)
    for label, optimizer in plan.saved.optimizers.items():
        whole = origin_of(optimizer).get("route")
        whole = whole if isinstance(whole, list) and is_route(whole) else []
        for depth in range(1, len(whole) + 1):
            if route_ending(whole[:depth], saved_name) == whole[:depth]:
                plan.optimizers.add(label)
                route = whole[depth:]
                yield route, _state_dict(plan, label, at(live, _keys(route)))


def _state_dict(plan: LoadPlan, label: str, live: Any) -> dict[str, Any]:
    optimizer = plan.saved.optimizers[label]
    origin, attributes = origin_of(optimizer), optimizer.attributes
    keyed_by, prefix = origin.get("keys"), str(origin.get("prefix", ""))

    def state_of(parameter: str) -> dict[str, Any]:
        state = saved_state(plan, label, parameter, by_slot=False)[0]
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


def _keys(route: Route) -> tuple[Any, ...]:
    return tuple(key for _, key in route)


def _dotted(route: Route) -> str:
    return ".".join(map(str, _keys(route)))
