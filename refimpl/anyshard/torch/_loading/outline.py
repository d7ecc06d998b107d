"""All of a checkpoint as one value, in which each tensor is a tag."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from anyshard._documents import tags
from anyshard._documents.catalog import Optimizer, TensorInfo
from anyshard._documents.routes import Route, is_route, keys_in, route_ending, with_leaf
from anyshard._documents.tags import KEY_ATTRIBUTE, MODEL, STORED_TENSOR, origin_of, tagged
from anyshard._job.job_names import part_suffix, whole_name
from anyshard._job.load_plan import LoadPlan
from anyshard._job.rebuilding import LiveTree
from anyshard._job.saved_trees import optimizer_state_dict, origin_route, saved_state, stored_in
from anyshard._sources.selection import WEIGHT_ROLES
from anyshard._state.snapshot import copy_of

_INTERNAL = (tags.HUGGINGFACE_FILES, tags.METRIC, tags.OTHER_LEAVES)  # not in the job's state


class TreeOutline:
    """Attributes:
    bulky: the keys of `tree` that hold modules or optimizers.
    """

    def __init__(self, plan: LoadPlan, rank_values: Mapping[str, Any]) -> None:
        self.tree: dict[Any, Any] = {}
        self.bulky: set[Any] = set()
        self._plan, self._saved = plan, plan.saved
        infos = [info for info in self._saved.tensors.values() if info.role != "optimizer"]
        self._labels = dict.fromkeys([*self._saved.optimizers, *(o for o, _ in self._saved.slots)])
        self._keys = {str(i.attributes.get(KEY_ATTRIBUTE, "")) for i in infos} | {*self._labels}
        prefixes = (
            str(origin_of(each).get("prefix", "")) for each in self._saved.optimizers.values()
        )
        self._roots = sorted(filter(None, prefixes), key=len, reverse=True)

        values = {**self._saved.values, **rank_values}
        routes = self._routes_of_values(infos)
        own = {name: values.pop(name) for name in rank_values if self._saved.find(name)}
        for name, value in values.items():
            if name not in _INTERNAL and tags.tag_of(value) != (tags.LAZY, None):
                self._put(routes.get(name) or self._route_by_key(name), copy_of(value))
        placed = {tag.get("value") for tag in stored_in(self.tree)}
        # The weights go last, since what is there by then helps to read their root.
        for info in sorted(infos, key=lambda info: info.role in WEIGHT_ROLES):
            if (whole := whole_name(info)) not in placed:
                placed.add(whole)
                self._add_tensor(info, own.get(whole) or tagged(STORED_TENSOR, whole))
        for label in filter(None, self._labels):
            self._add_optimizer(label)

    def _put(self, route: Route, leaf: Any) -> None:
        with_leaf(self.tree, route, leaf)

    def _add_tensor(self, info: TensorInfo, leaf: Any) -> None:
        for name in (info.name, *info.aliases):
            route = self._route_of(info, name.removesuffix(part_suffix(info)))
            there = LiveTree(self.tree)
            above = (there.at(keys_in(route[:depth])) for depth in range(1, len(route)))
            if not all(map(_is_open, above)) or there.at(keys_in(route)) is not None:
                route = _steps(f"{info.role}/{name}")  # A value has its place.
            self._put(route, leaf)
            if info.role in WEIGHT_ROLES:
                self.bulky.add(route[0][1])

    def _route_of(self, info: TensorInfo, name: str) -> Route:
        noted, key = info.attributes.get(tags.ROUTE), info.attributes.get(KEY_ATTRIBUTE)
        if info.role == "gradient":
            return _steps(name)
        if name in info.aliases and tags.ROOT not in info.attributes:  # It may be another module's.
            route = self._route_by_key(name)
            return route if len(route) > 1 else _steps(MODEL, name)
        if key == name:
            return _steps(key)
        if key is not None:
            root, name = _steps(key), name.removeprefix(f"{key}.")
        elif info.role not in WEIGHT_ROLES:
            return route_ending(noted, name.removeprefix("other/")) or _steps(name)
        elif (dotted := info.attributes.get(tags.ROOT)) is None:
            root = _steps(MODEL)
        elif exact := route_ending(noted, f"{dotted}.{name}" if dotted else name):
            return exact
        else:
            if not dotted:  # It is one of several models, which have kept their keys.
                dotted = next(filter(name.startswith, self._roots), name.split(".")[0] + ".")[:-1]
                name = name.removeprefix(f"{dotted}.")
            root = self._route_of_root(str(dotted))
        return [*root, *(route_ending(noted, name) or _steps(name))]

    def _route_by_key(self, name: str) -> Route:
        keys = [key for key in self._keys if key and name.startswith(f"{key}.")]
        if name in self._keys or not keys:
            return _steps(name)
        return _steps(key := max(keys, key=len), name.removeprefix(f"{key}."))

    def _route_of_root(self, dotted: str) -> Route:
        """An import has joined its keys with dots, and a key may have had dots of its own."""
        route: list[tuple[str, Any]] = []
        while dotted:
            there = LiveTree(self.tree).at(keys_in(route))
            keys = map(str, there) if isinstance(there, dict) else ()
            known = [key for key in keys if f"{dotted}.".startswith(f"{key}.")]
            key = max(known, key=len, default=dotted.split(".")[0])
            is_index = key.isdecimal() and not isinstance(there, dict)
            route.append(("list", int(key)) if is_index else ("dict", key))
            dotted = dotted[len(key) + 1 :]
        return route

    def _routes_of_values(self, infos: list[TensorInfo]) -> dict[str, Route]:
        routes = {name: _steps(MODEL, name) for name in tags.model_extra_state(self._saved)}
        for info in infos:
            members, key = info.attributes.get(tags.MEMBERS), info.attributes.get(KEY_ATTRIBUTE)
            for name, route in members.items() if isinstance(members, dict) else ():
                if is_route(route):
                    routes[name] = [*_steps(key or MODEL), *route]
        return routes

    def _add_optimizer(self, label: str) -> None:
        saved = self._saved.optimizers.get(label, Optimizer())
        route, made = (
            origin_route(saved) or _steps(label),
            optimizer_state_dict(self._plan, label, None),
        )
        grouped = {name for group in saved.groups.values() for name in group.parameters}
        for name in (*saved.state, *(name for own, name in self._saved.slots if own == label)):
            if name and name not in grouped:
                state = saved_state(self._plan, label, name, by_slot=False)[0]
                made.setdefault("state", {})[name] = state
        if isinstance(beside := LiveTree(self.tree).at(keys_in(route)), dict):
            extra = beside.pop(tags.EXTRA_STATE, {})
            made = beside | (extra if isinstance(extra, dict) else {}) | made
        elif beside is not None:
            route = _steps(f"optimizer/{label}")
        self._put(route, made)
        self.bulky.add(route[0][1])


def _steps(*keys: Any) -> Route:
    return [("dict", str(key)) for key in keys]


def _is_open(item: Any) -> bool:
    """Whether a member can be put into it, and nothing be lost."""
    return item is None or (isinstance(item, dict | list | tuple) and not tags.tag_of(item))
