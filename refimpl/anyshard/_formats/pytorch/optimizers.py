"""Find the state dicts of torch.optim optimizers in a tree."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anyshard._documents import tags
from anyshard._documents.catalog import Optimizer, ParameterGroup
from anyshard._documents.routes import Route, keys_in, kind_of
from anyshard._documents.tags import TreePath
from anyshard._documents.values import same
from anyshard._formats.importing.file_source import StoredTensor
from anyshard._formats.importing.inventory import (
    Inventory,
    as_step,
    as_values,
    children,
    dotted,
    map_children,
    notes_on_tensors,
    take_tensors,
    tensors_in,
)
from anyshard._layout.integers import Shape

_MEMBERS = ("params", "param_names")
_INDEX = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")
_MOST_OTHER_BYTES = 2**20  # They go into the manifest.


@dataclass
class OptimizerState:
    """Parameters go by their keys as text: names, or the numbers that `state_dict()` gives."""

    groups: list[dict[Any, Any]]
    state: dict[str, dict[Any, Any]]
    route: Route
    is_flat: bool
    others: dict[Any, Any]  # the entries of `state` that belong to no parameter
    is_a_trainers: bool = False  # So it may be one of those that Trainer's `optim=` names.

    @property
    def path(self) -> TreePath:
        return keys_in(self.route)

    @property
    def keyed_by(self) -> str:
        """How it refers to parameters. With "listed" they are numbered, and have names beside."""
        if self.is_flat:
            return "flat"
        if all(isinstance(key, str) for group in self.groups for key in group["params"]):
            return "names"
        return "numbers" if self.given_names() is None else "listed"

    @property
    def members(self) -> list[list[str]]:
        return [list(map(str, group["params"])) for group in self.groups]

    @property
    def shapes(self) -> set[Shape]:
        """Those of its parameters, as far as their state shows."""
        return {shape for shape in map(self.shape_of, self.state) if shape is not None}

    def given_names(self) -> dict[str, str] | None:
        """Each key's name, unless the parameters are only numbered."""
        names = {key: key for key in self.state}
        for group, keys in zip(self.groups, self.members, strict=True):
            listed = group.get("param_names")
            if isinstance(listed, list) and len(listed) == len(keys) and _are_keys(listed):
                names |= zip(keys, map(str, listed), strict=True)
            elif all(isinstance(key, str) for key in group["params"]):
                names |= zip(keys, keys, strict=True)
            else:
                return None
        return names if len(set(names.values())) == len(names) else None

    def names_by_order(self, parameters: Mapping[str, Shape]) -> dict[str, str] | None:
        """Names for numbered parameters, if only one choice has each group in the model's order."""
        names: dict[str, str] = {}
        model = list(parameters.items())
        for keys in self.members:
            earliest, latest = first_and_last_fit([*map(self.shape_of, keys)], model)
            if len(earliest) < len(keys) or earliest != latest:
                return None
            names |= zip(keys, earliest, strict=True)
        return self._if_whole(names)

    def names_by_shape(self, parameters: Mapping[str, Shape]) -> dict[str, str] | None:
        """With no order known, if the names of each shape differ only in their layers' numbers."""
        names: dict[str, str] = {}
        for keys in self.members:
            shapes = {key: self.shape_of(key) for key in keys}
            for shape in set(shapes.values()):
                ours = [key for key in keys if shapes[key] == shape]
                theirs = [name for name in parameters if parameters[name] == shape]
                if len(ours) != len(theirs) or len({_INDEX.sub("", n) for n in theirs}) > 1:
                    return None
                theirs.sort(key=lambda name: [*map(int, _INDEX.findall(name))])
                names |= zip(ours, theirs, strict=True)
        return self._if_whole(names)

    def add_to(
        self, inventory: Inventory, name: str, names: Mapping[str, str], prefix: str
    ) -> None:
        """`prefix` is what `names` have gained, as they do where there are several models."""
        origin = {"route": list(self.route), "keys": self.keyed_by, "prefix": prefix}
        attributes: dict[str, Any] = {tags.ORIGIN: origin}
        for key, setting in (item for group in self.groups for item in group.items()):
            if isinstance(setting, StoredTensor) and key not in _MEMBERS:
                attributes[f"{tags.SETTING_DTYPE}{key}"] = setting.dtype.name
        if not any("step" in entries for entries in self.state.values()):
            origin["step"] = "group"  # If there is one, it is copied from there.
        if self.others:
            attributes[tags.OTHER_STATE] = inlined(self.others)
        scalars: dict[str, dict[str, Any]] = {}
        for key, entries in self.state.items():
            parameter = names.get(key, key)
            count = entries.get("step")
            is_count = not isinstance(count, StoredTensor) or count.shape in ((), (1,))
            if is_count and isinstance(count, StoredTensor):
                attributes[tags.STEP_DTYPE] = count.dtype.name
                origin |= {"step": "vector"} if count.shape else {}
            step = {"step": as_step(entries.pop("step"))} if "step" in entries and is_count else {}
            notes = notes_on_tensors(entries)
            for path, stored in take_tensors(entries):
                inventory.add_slot(
                    parameter, dotted(path), stored, None, name, attributes=notes[path]
                )
            if kept := step | {dotted((slot,)): value for slot, value in entries.items()}:
                scalars[parameter] = kept
        # A tied parameter is listed under each of its names, and those may have become one.
        members = [list(dict.fromkeys(names.get(k, k) for k in keys)) for keys in self.members]
        made = optimizer_of(list(map(_with_tags, self.groups)), members, scalars)
        inventory.optimizers[name] = replace(made, attributes=attributes)

    def _if_whole(self, names: dict[str, str]) -> dict[str, str] | None:
        is_whole = len(set(names.values())) == len(names) and self.state.keys() <= names.keys()
        return names if is_whole else None

    def shape_of(self, key: str) -> Shape | None:
        """The parameter's shape, where all of its slots agree on one."""
        entries = {slot: held for slot, held in self.state.get(key, {}).items() if slot != "step"}
        by_slot = {path[-1]: stored.shape for path, stored in tensors_in(entries)}
        match by_slot if self.is_a_trainers else None:
            case {"state1": shape, "absmax1": _}:  # bitsandbytes' 8 bits
                return shape
            case {"exp_avg_sq_row": rows, "exp_avg_sq_col": columns}:  # Transformers' Adafactor
                return (*rows, *columns[-1:])
        shapes = {stored.shape for _, stored in tensors_in(entries)}
        shapes = shapes - {()} or shapes
        return shapes.pop() if len(shapes) == 1 else None


def optimizer_of(
    groups: Sequence[Mapping[Any, Any]],
    members: Sequence[Sequence[str]],
    state: Mapping[str, Mapping[str, Any]],
) -> Optimizer:
    """From `param_groups`. Fused optimizers keep the step there, and not with each parameter."""
    made = {}
    steps: dict[str, dict[str, Any]] = {}
    for number, (group, names) in enumerate(zip(groups, members, strict=True)):
        settings = {dotted((key,)): as_values(v) for key, v in group.items() if key not in _MEMBERS}
        made[str(number)] = ParameterGroup(names, settings)
        if "step" in settings:
            steps |= {name: {"step": as_step(group["step"])} for name in names}
    merged = {name: {**steps.get(name, {}), **state.get(name, {})} for name in (*state, *steps)}
    return Optimizer("", made, merged)


def take_optimizers(tree: Any, route: Route = ()) -> Iterator[OptimizerState]:
    if isinstance(tree, dict):
        is_flat = _unflatten(tree)
        groups, state = tree.get("param_groups"), tree.get("state", {})
        if (
            isinstance(groups, list)
            and isinstance(state, dict)
            and all(isinstance(group, dict) and _are_keys(group.get("params")) for group in groups)
            and len(set(map(str, state))) == len(state)
            and (others := _of_no_parameter(groups, state)) is not None
        ):
            del tree["param_groups"]
            tree.pop("state", None)
            by_text = {str(key): held for key, held in state.items() if key not in others}
            yield OptimizerState(groups, by_text, route, is_flat, others)
    for key, child in children(tree):
        found = list(take_optimizers(child, (*route, (kind_of(tree), key))))
        is_emptied = all(isinstance(held, dict) and not held for _, held in children(child))
        if found and isinstance(tree, dict) and is_emptied:
            del tree[key]
        yield from found


def _of_no_parameter(groups: list[dict[Any, Any]], state: dict[Any, Any]) -> dict[Any, Any] | None:
    """None if `state` is not an optimizer's that can be kept by parameter."""
    keys = {str(key) for group in groups for key in group["params"]}
    is_numbered = bool(keys) and all(map(str.isdecimal, keys))
    others = {
        key: held
        for key, held in state.items()
        if not isinstance(held, dict) or (is_numbered and not str(key).isdecimal())
    }
    nbytes = sum(stored.nbytes for _, stored in tensors_in(others))
    return others if keys.isdisjoint(map(str, others)) and nbytes <= _MOST_OTHER_BYTES else None


def _with_tags(group: dict[Any, Any]) -> dict[Any, Any]:
    """A setting that is one number stays one, for other tools to read. Other tensors are tagged."""

    def kept(key: Any, setting: Any) -> Any:
        is_tensor = isinstance(setting, StoredTensor)
        if is_tensor and key == "lr" and setting.shape == (1,):
            return setting.read().item()
        is_plain = key in ("betas", "step") or (is_tensor and not setting.shape)
        return setting if is_plain else inlined(setting)

    return {key: kept(key, setting) for key, setting in group.items()}


def inlined(tree: Any) -> Any:
    """`tree` as a value, with its tensors read and tagged."""
    if isinstance(tree, StoredTensor):
        return tags.tagged(tags.TENSOR, tree.read())
    return map_children(inlined, tree)


def _are_keys(keys: Any) -> bool:
    return isinstance(keys, list) and all(isinstance(key, str | int) for key in keys)


def first_and_last_fit(
    marks: Sequence[object], model: Sequence[tuple[str, object]]
) -> tuple[list[str], list[str]]:
    """The earliest and the latest parameters that have these marks in this order, as far as there
    are any. A mark is a shape or the like, and None fits every parameter."""

    def earliest(step: int) -> list[str]:
        names, wanted = list[str](), marks[::step]
        for name, mark in model[::step]:
            if len(names) < len(wanted) and wanted[len(names)] in (None, mark):
                names.append(name)
        return names[::step]

    return earliest(1), earliest(-1)


def _unflatten(tree: dict[Any, Any]) -> bool:
    """Undo `flatten_optimizer_state_dict`, which repeats a group's settings for each parameter."""
    flat = [key for key in tree if isinstance(key, str) and key.count(".") > 1]
    if "state" in tree or "param_groups" in tree:
        return False
    settings: dict[str, dict[str, Any]] = {}
    for key in flat:
        if key.startswith("param_groups."):
            parameter, _, setting = key.removeprefix("param_groups.").rpartition(".")
            settings.setdefault(parameter, {})[setting] = tree.pop(key)
    if not settings:
        return False
    state: dict[str, dict[str, Any]] = {}
    for key in flat:
        if key.startswith("state."):
            name = parameter = key.removeprefix("state.")
            while parameter and (parameter := parameter.rpartition(".")[0]) not in settings:
                pass
            if parameter:
                state.setdefault(parameter, {})[name[len(parameter) + 1 :]] = tree.pop(key)
    groups: list[tuple[dict[str, Any], Any, list[str]]] = []
    for parameter, own in settings.items():
        read = as_values(own)
        members = next((names for _, theirs, names in groups if same(read, theirs)), None)
        if members is None:
            groups.append((own, read, members := []))
        members.append(parameter)
    tree["state"] = state
    tree["param_groups"] = [own | {"params": names} for own, _, names in groups]
    return True
