"""A value that an import has changed, as an adapter would have saved it.

DCP turns every key into text and drops empty dicts. An import takes tensors out of their trees,
makes lists of sets, and makes dicts of objects. The job's live value tells how to undo that.
"""

from __future__ import annotations

import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

from anyshard import _dtypes
from anyshard._documents import tags
from anyshard._documents.tags import CLASS_KEY, STORED_TENSOR, TreePath, tag_of, tagged
from anyshard._job.load_plan import ABSENT
from anyshard._job.rebuilding import is_example
from anyshard._state.trees import code_name, fields_of, parts_of


class Retagger(NamedTuple):
    """Attributes:
    is_array: whether a live item is one of the framework's tensors.
    stored: the saved name of the tensor that was taken from a path, if there is one.
    is_imported: whether the checkpoint may be an import, and so may lack what was empty.
    unknown: takes the path and class of each pickled object that stays a dict. With None, only
        those that the job has an example of are made.
    """

    is_array: Callable[[Any], bool]
    stored: Callable[[TreePath], str | None]
    is_imported: bool
    unknown: Callable[[TreePath, str], None] | None

    def retagged(self, saved: Any, live: Any, path: TreePath = ()) -> Any:
        tag = tag_of(saved)
        if self.is_array(live) and (tag is None or tag[0] == STORED_TENSOR):
            name = self.stored(path)
            return saved if name is None else tagged(STORED_TENSOR, name)
        if tag:
            return saved
        if self.is_imported and isinstance(saved, str):
            return self._named(saved, live)
        if self.is_imported and _is_pickled(saved):
            return self._object(saved, live, path)
        if self.is_imported and isinstance(live, set | frozenset) and isinstance(saved, list):
            return tagged("set" if isinstance(live, set) else "frozenset", saved)
        if isinstance(live, list | tuple):
            return self._sequence(saved, live, path)
        if isinstance(saved, dict) or (saved is ABSENT and isinstance(live, Mapping)):
            return self._mapping(saved, live if isinstance(live, Mapping) else {}, path)
        if isinstance(saved, list | tuple):
            return self._sequence(saved, (), path)
        return saved

    def _named(self, text: str, live: Any) -> Any:
        """An import keeps only the dotted name of a dtype, a function or a class."""
        module, _, name = text.rpartition(".")
        is_wanted = _is_dtype(live) or (live is None and self.unknown is not None)
        if module == "torch" and name in _dtypes.NAMES and is_wanted:
            return tagged(tags.DTYPE, name)
        return tagged(tags.CODE, name) if module and code_name(live) is not None else text

    def _mapping(self, saved: Any, live: Mapping[Any, Any], path: TreePath) -> Any:
        items = {} if saved is ABSENT else dict(saved)
        if self.is_imported and live:
            items = _with_keys_like(items, live)
        for key in {**items, **live}:
            found = self.retagged(items.get(key, ABSENT), live.get(key), (*path, key))
            if found is not ABSENT:
                items[key] = found
        if saved is ABSENT and not items:
            return {} if self.is_imported and path and not live else ABSENT
        if saved is ABSENT and not path and all(map(_is_hollow, items.values())):
            return ABSENT
        kinds = (kind.__name__ for kind in (Counter, OrderedDict) if isinstance(live, kind))
        return tagged(kind, items) if self.is_imported and (kind := next(kinds, None)) else items

    def _sequence(self, saved: Any, live: list[Any] | tuple[Any, ...], path: TreePath) -> Any:
        is_spread = self.is_imported and isinstance(saved, dict) and live
        if is_spread and {*map(str, saved)} <= {*map(str, range(len(live)))}:
            members = [saved.get(at, saved.get(str(at), ABSENT)) for at in range(len(live))]
        elif isinstance(saved, list | tuple):
            rest = live[len(saved) :]
            members = [*saved, *(rest if self.is_imported and _is_hollow(rest) else ())]
        elif saved is ABSENT and live:
            members = [ABSENT] * len(live)
        else:
            return saved
        beyond = live[-1] if live and is_example(live[-1]) else None
        members = [
            self.retagged(each, live[at] if at < len(live) else beyond, (*path, at))
            for at, each in enumerate(members)
        ]
        if any(each is ABSENT for each in members):
            return saved
        return tuple(members) if isinstance(saved, tuple) else members

    def _object(self, saved: dict[str, Any], live: Any, path: TreePath) -> Any:
        """From what a pickle gives a class: `args`, then `state`, `items` and `entries`."""
        if isinstance(live, dict) and "entries" not in saved:
            return saved
        if live is None and self.unknown is None:
            return saved
        module, _, name = saved[CLASS_KEY].rpartition(".")
        args, state = saved.get("args", ()), saved.get("state", {})
        is_ours = type(live).__name__ == name
        match module.partition(".")[0], name, args, state:
            case "pathlib", _, [*parts], _ if all(isinstance(part, str) for part in parts):
                return tagged(tags.PATH, str(PurePath(*parts)))
            case "_io", "BytesIO", _, (bytes(data), int(position), *_):
                return tagged(tags.BYTES_IO, [data, position])
            case "torch", "device", [*parts], _:
                return tagged(tags.DEVICE, ":".join(map(str, parts)))
            case "collections", "deque", [] | [list() | tuple(), *_], _:
                first, most = [*args, None, None][:2]
                members = [*(first or ()), *saved.get("items", ())]
                return tagged("deque", [self._sequence(members, (), path), most])
            case "functools", "partial", _, (_, tuple(), dict(), *_) if isinstance(live, partial):
                return tagged(tags.PARTIAL, self._sequence([*state[:3]], parts_of(live), path))
            case _ if code_name(live) is not None:
                return tagged(tags.CODE, None)
            case "builtins", "getattr", [_, str(member)], _ if isinstance(live, Enum):
                value = getattr(type(live).__members__.get(member), "value", member)
                return tagged(tags.ENUM, [type(live).__name__, value])
            case _, _, [value], _ if is_ours and isinstance(live, Enum):
                return tagged(tags.ENUM, [name, value])
            case _, _, tuple(), _ if is_ours and isinstance(live, tuple):
                return self._sequence(args, live, path)
            case _ if is_ours and isinstance(live, dict):
                return self._mapping(saved["entries"], live, path)
            case _, _, (), dict() if name in ("Namespace", "SimpleNamespace") or (
                is_ours and (hasattr(live, "__dict__") or fields_of(live) is not None)
            ):
                own = fields_of(live) or getattr(live, "__dict__", {})
                fields = {k: self.retagged(v, own.get(k), (*path, k)) for k, v in state.items()}
                return tagged(tags.OBJECT, [name, fields])
        if self.unknown is not None:
            self.unknown(path, saved[CLASS_KEY])
        return saved


def _is_pickled(saved: Any) -> bool:
    """Whether it is the dict that an import makes of an object."""
    kinds = {CLASS_KEY: str, "args": tuple, "state": object, "items": list, "entries": dict}
    return (
        isinstance(saved, dict)
        and CLASS_KEY in saved
        and all(key in kinds and isinstance(each, kinds[key]) for key, each in saved.items())
    )


def _with_keys_like(items: dict[Any, Any], live: Mapping[Any, Any]) -> dict[Any, Any]:
    """DCP makes text of every key, and an import of a key that is an object."""
    if all(type(key) is int for key in live) and all(map(_is_number, items)):
        return {int(key): each for key, each in items.items()}
    spelled: dict[Any, Enum] = {}
    for kind in {type(key) for key in live if isinstance(key, Enum)}:
        name = f"{kind.__module__}.{kind.__qualname__}"
        spelled |= {repr({CLASS_KEY: name, "args": (each.value,)}): each for each in kind}
        spelled |= {str(each): each for each in kind}
    return {spelled.get(key, key): each for key, each in items.items()}


def _is_hollow(tree: Any) -> bool:
    """Whether it is only empty dicts, of which DCP writes nothing."""
    if isinstance(tree, list | tuple):
        return bool(tree) and all(map(_is_hollow, tree))
    return isinstance(tree, Mapping) and all(map(_is_hollow, tree.values()))


def _is_dtype(item: Any) -> bool:
    return (type(item).__module__, type(item).__name__) == ("torch", "dtype")


def _is_number(key: object) -> bool:
    return isinstance(key, str) and bool(re.fullmatch(r"0|-?[1-9][0-9]*", key))
