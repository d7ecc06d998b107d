"""A checkpoint's tensors and values, by the keys that they have in DCP's flattened state dict."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain, product
from typing import Any, NamedTuple

from anyshard._documents import tags
from anyshard._documents.catalog import DEFAULT_OPTIMIZER, Catalog, Optimizer, TensorInfo
from anyshard._documents.routes import is_route, keys_in, with_leaf
from anyshard._documents.tags import KEY_ATTRIBUTE, MODEL, STORED_TENSOR, TreePath, tag_of
from anyshard._documents.values import same
from anyshard._formats.dcp.state_dict import is_models, path_of
from anyshard._formats.importing.inventory import dotted
from anyshard._job.job_names import JobNames
from anyshard._job.load_plan import ABSENT, LoadPlan
from anyshard._job.saved_trees import optimizer_state_dict, origin_route
from anyshard._state.matching import mismatch
from anyshard._state.snapshot import copy_of
from anyshard.torch._dcp.naming import MEMBER_LISTS

_GROUPS = ".param_groups."


class FlatItem(NamedTuple):
    path: TreePath
    content: Any  # a TensorInfo, or a value


class SavedKeys:
    """Attributes:
    listed: the items under the keys that they were saved with, or that the caller has chosen.
    """

    def __init__(
        self,
        catalog: Catalog,
        rank_values: Mapping[str, Any],
        model_key: str | None,
        optimizer_key: str | None,
    ) -> None:
        self._catalog, self._rank_values = catalog, rank_values
        self._model_key, self._optimizer_key = model_key, optimizer_key
        self._groups: dict[str, list[list[str]]] = {}  # the parameters in each, by root
        self._settings: dict[str, dict[str, Mapping[str, Any]]] = {}  # by root and parameter
        self.listed = dict(chain(self._items(model_key), self._of_optimizers(optimizer_key, None)))

    def find(self, key: str) -> FlatItem | None:
        """A setting that is not listed has the content ABSENT, since only `value` can tell it."""
        if key in self.listed:
            return self.listed[key]
        item = self._respelled.get(key)
        root, _, rest = key.partition(_GROUPS)
        group, _, name = rest.rpartition(".")
        settings = self._settings.get(root, {})
        fitting = settings.values() if group.isdecimal() else [settings.get(group, {})]
        if item is None and any(each and name in (*each, *MEMBER_LISTS) for each in fitting):
            return FlatItem((key,), ABSENT)
        return item

    def check_one_spelling(self, keys: Iterable[str]) -> None:
        """A model with both `w` and `model.w` would otherwise get one tensor for the two."""
        found = {key: item.content for key in keys if (item := self.find(key))}
        tensors = {k: v for k, v in found.items() if isinstance(v, TensorInfo) and v.slot is None}
        if tensors.keys() <= self.listed.keys():
            return
        for items in self._spellings:
            if all(key in items and items[key].content is info for key, info in tensors.items()):
                return
        key = min(tensors.keys() - self.listed.keys())
        raise mismatch(
            "the keys do not tell where the state dict has the model; pass model_key=", key
        )

    def value(self, key: str, live: Mapping[str, Any]) -> Any:
        """ABSENT where the job keeps its own.

        An optimizer's settings go by parameter, since a pipeline stage has only some of a group,
        and may number its groups in another way.
        """
        item = self.find(key)
        assert item is not None
        root, _, rest = key.partition(_GROUPS)
        group, _, name = rest.rpartition(".")
        settings = self._settings.get(root, {})
        members = live.get(f"{root}{_GROUPS}{group}.params", [group]) if settings else []
        members = members if isinstance(members, list) else []
        if members and isinstance(members[0], int):
            members = self._numbered(root, int(group), live)
        known = [settings[each] for each in members if each in settings]
        if name in MEMBER_LISTS and (known or item.content is ABSENT):
            return ABSENT
        found = [each.get(name, ABSENT) for each in known] or [item.content]
        if any(v is ABSENT or (v is not found[0] and not same(v, found[0])) for v in found):
            raise mismatch("its group's parameters were not saved with one value of it", key)
        return found[0]

    def _numbered(self, root: str, number: int, live: Mapping[str, Any]) -> list[str]:
        """The names in a group of the job's, which only numbers them."""
        groups = self._groups[root]
        ours = [live.get(f"{root}{_GROUPS}{at}.params", ()) for at in range(len(groups) + 1)]
        if list(map(len, ours)) == [*map(len, groups), 0]:
            names = groups[number]
            if live.get(f"{root}{_GROUPS}{number}.param_names", names) == names:
                return names
        raise mismatch("its groups are not the saved ones; name them with get_state_dict", root)

    @cached_property
    def _spellings(self) -> list[dict[str, FlatItem]]:
        roots = ("", MODEL) if self._model_key is None else (self._model_key,)
        return [dict(self._items(root)) for root in roots]

    @cached_property
    def _respelled(self) -> dict[str, FlatItem]:
        """With the usual keys, unless others were given, and parameters by name and by number."""
        optimizer_key = DEFAULT_OPTIMIZER if self._optimizer_key is None else self._optimizer_key
        items = {key: item for each in self._spellings for key, item in each.items()}
        for key, keyed_by in product({optimizer_key, self._optimizer_key}, ("numbers", "names")):
            items.update(self._of_optimizers(key, keyed_by))
        return items

    def _items(self, model_key: str | None) -> Iterator[tuple[str, FlatItem]]:
        """Of two with one key, the later stands."""
        catalog, tensors = self._catalog, []
        model = path_of(MODEL if model_key is None else model_key)
        values, of_model = copy_of(dict(catalog.values)), set(tags.model_extra_state(catalog))
        values = tags.without_notes(values)
        for info in catalog.tensors.values():
            for name in (info.name, *info.aliases) if info.slot is None else ():
                route = _route(info, name, model_key)
                if all(kind == "dict" for kind, _ in route):
                    is_own = tags.PER_RANK_ATTRIBUTE in info.attributes
                    content = self._rank_values.get(info.name, info) if is_own else info
                    tensors.append(FlatItem(tuple(map(str, keys_in(route))), content))
                else:  # A list or a tuple has kept its place.
                    with_leaf(values, route, tags.tagged(STORED_TENSOR, info.name))
        own = {name: each for name, each in self._rank_values.items() if not catalog.find(name)}
        trees = [
            FlatItem((*model, name) if name in of_model else (name,), value)
            for name, value in (values | own).items()
        ]
        for tree in (*trees, *tensors):
            yield from self._leaves(*tree)

    def _of_optimizers(
        self, key: str | None, keyed_by: str | None
    ) -> Iterator[tuple[str, FlatItem]]:
        optimizers = self._catalog.optimizers
        for label, optimizer in optimizers.items():
            root = keys_in(origin_route(optimizer)) or path_of(label)
            root = path_of(key) if key is not None and len(optimizers) == 1 else root
            if keyed_by != "numbers" or _has_models_order(self._catalog, optimizer):
                yield from self._leaves(root, self._optimizer(label, dotted(root), keyed_by))

    def _optimizer(self, label: str, root: str, keyed_by: str | None) -> dict[str, Any]:
        catalog, optimizer = self._catalog, self._catalog.optimizers[label]
        origin = {"keys": "names", "prefix": _prefix(catalog, optimizer)}
        origin |= {**tags.origin_of(optimizer), **({"keys": keyed_by} if keyed_by else {})}
        attributes = {**optimizer.attributes, tags.ORIGIN: origin}
        alone = replace(catalog, optimizers={label: replace(optimizer, attributes=attributes)})
        plan = LoadPlan(JobNames(alone), dict, False, False, needs_all=False, grown=())
        made = optimizer_state_dict(plan, label, None)
        prefix, groups = origin["prefix"], [each.parameters for each in optimizer.groups.values()]
        if origin["keys"] == "names":
            self._groups[root] = [[name.removeprefix(prefix) for name in each] for each in groups]
            self._settings[root] = {
                n: each for each in made["param_groups"] for n in each["params"]
            }
        if tags.FROM_TORCH in attributes:  # The tag of a nested tensor names only its slot.
            names = [*chain(*groups)]
            for key, state in made["state"].items():
                name = names[key] if isinstance(key, int) else prefix + key
                state |= alone.slots.get((label, name), {})
        return {k: v for k, v in attributes.items() if not k.startswith(tags.TAG)} | made

    def _leaves(self, path: TreePath, value: Any) -> Iterator[tuple[str, FlatItem]]:
        """DCP takes every dict apart, and each list that holds a dict or a tensor."""
        if (members := _as_mapping(value)) is not None:
            for key, child in members.items():
                yield from self._leaves((*path, str(key)), child)
        elif _holds_more(value):
            for index, child in enumerate(value):
                yield from self._leaves((*path, index), child)
        elif (tag := tag_of(value)) is None or tag[0] != STORED_TENSOR:
            yield dotted(path), FlatItem(path, value)
        elif info := self._catalog.find(str(tag[1])):
            yield dotted(path), FlatItem(path, info)


def _route(info: TensorInfo, name: str, model_key: str | None) -> list[tuple[str, Any]]:
    """The saved route serves only if it still leads to this name, which a tool may change."""
    saved, root = info.attributes.get(tags.ROUTE), ()
    spelled = dotted(keys_in(saved)) if saved and is_route(saved) else None
    if is_models(info):
        usual = info.attributes.get(tags.ROOT, "" if spelled == name else MODEL)
        root = path_of(str(usual) if model_key is None else model_key)
    elif spelled == name.removeprefix("other/") or KEY_ATTRIBUTE not in info.attributes:
        name = name.removeprefix("other/")
    if saved and spelled == dotted((*root, name)):
        return list(saved)
    return [("dict", key) for key in (*root, name)]


def _has_models_order(catalog: Catalog, optimizer: Optimizer) -> bool:
    """If not, its groups may have been joined from several ranks, and numbers mean nothing."""
    places = {name: at for at, name in enumerate(catalog.tensors)}
    orders = [[places.get(n, -1) for n in each.parameters] for each in optimizer.groups.values()]
    return all(order == sorted(order) and -1 not in order for order in orders)


def _prefix(catalog: Catalog, optimizer: Optimizer) -> str:
    """A second model's names start with its key, and its optimizer knows them without."""
    names = (name for group in optimizer.groups.values() for name in group.parameters)
    first = catalog.find(next(names, ""))
    key = first.attributes.get(KEY_ATTRIBUTE) if first else None
    return f"{key}." if key else ""


def _as_mapping(value: Any) -> Mapping[Any, Any] | None:
    """None also for the dict that stands for an object."""
    match tag_of(value):
        case "dict" | "OrderedDict" | "Counter", dict(members):
            return members
        case None if isinstance(value, dict) and tags.CLASS_KEY not in value:
            return value
    return None


def _holds_more(value: Any) -> bool:
    return isinstance(value, list) and any(
        _as_mapping(each) is not None
        or (tag_of(each) or "-")[0] in (tags.TENSOR, STORED_TENSOR)
        or _holds_more(each)
        for each in value
    )
