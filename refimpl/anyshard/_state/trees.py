"""Python's containers and plain objects, to the format's values and back."""

from __future__ import annotations

import dataclasses
import functools
import sys
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from io import BytesIO
from pathlib import PurePath
from typing import Any

from anyshard import _limits
from anyshard._documents import tags
from anyshard._documents.tags import TAG, TreePath, tag_of, tagged

_MAPPINGS = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_SETS = {"set": set, "frozenset": frozenset}
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial)


def is_stateful(item: Any) -> bool:
    has_both = all(callable(getattr(item, n, None)) for n in ("state_dict", "load_state_dict"))
    return has_both and not isinstance(item, type)


def code_name(item: Any) -> str | None:
    """If it is a function or a class. A partial goes by its function."""
    if not isinstance(item, _CODE):
        return None
    return str(getattr(getattr(item, "func", item), "__name__", ""))


def parts_of(call: functools.partial[Any]) -> tuple[Any, ...]:
    return call.func, call.args, call.keywords


def fields_of(item: Any) -> dict[str, Any] | None:
    """If it is a dataclass or a namespace."""
    argparse = sys.modules.get("argparse")
    if isinstance(item, types.SimpleNamespace) or (
        argparse is not None and isinstance(item, argparse.Namespace)
    ):
        return dict(vars(item))
    if isinstance(item, type) or not dataclasses.is_dataclass(item):
        return None
    names = [each.name for each in dataclasses.fields(item) if hasattr(item, each.name)]
    return {name: getattr(item, name) for name in names} | getattr(item, "__dict__", {})


def members_in(item: Any) -> Mapping[Any, Any] | None:
    """By key, index or field, if it is a container."""
    if isinstance(item, Mapping):
        return item
    return dict(enumerate(item)) if isinstance(item, list | tuple | deque) else fields_of(item)


def encode_tree(
    tree: Any, encode_leaf: Callable[[TreePath | None, Any], Any], path: TreePath | None = ()
) -> Any:
    """A copy in the format's values. `encode_leaf` gets all else, with no path inside a set."""

    def inner(each: Any, key: Any) -> Any:
        _limits.check("the depth of a value", len(path or ()), 4 * _limits.VALUE_DEPTH)
        return encode_tree(each, encode_leaf, None if path is None else (*path, key))

    match tree:
        case None | bool() | int() | float() | str():
            return tree
        case Mapping() if any(map(_needs_tag, tree)):
            pairs = [[encode_tree(k, encode_leaf, None), inner(v, k)] for k, v in tree.items()]
            return tagged(tags.PAIRS, pairs)
        case Mapping():
            items = {key: inner(each, key) for key, each in tree.items()}
            kind = type(tree).__name__ if type(tree) in _MAPPINGS.values() else "dict"
            return items if kind == "dict" and TAG not in items else tagged(kind, items)
        case list() | tuple() | deque():
            members = [inner(each, at) for at, each in enumerate(tree)]
            if isinstance(tree, deque):
                return tagged("deque", [members, tree.maxlen])
            return members if isinstance(tree, list) else tuple(members)
        case set() | frozenset():  # In one order, since ranks must agree on it.
            members = sorted((encode_tree(each, encode_leaf, None) for each in tree), key=repr)
            return tagged("set" if isinstance(tree, set) else "frozenset", members)
        case PurePath():
            return tagged(tags.PATH, str(tree))
        case BytesIO():
            return tagged(tags.BYTES_IO, [tree.getvalue(), tree.tell()])
        case Enum():
            return tagged(tags.ENUM, [type(tree).__name__, inner(tree.value, "value")])
    if isinstance(tree, functools.partial):
        return tagged(tags.PARTIAL, [inner(each, at) for at, each in enumerate(parts_of(tree))])
    if (name := code_name(tree)) is not None:
        return tagged(tags.CODE, name)
    if (leaf := encode_leaf(path, tree)) is not tree:
        return leaf
    if is_stateful(tree):
        return tagged(tags.STATEFUL, inner(tree.state_dict(), tags.STATEFUL))
    if (fields := fields_of(tree)) is not None:
        encoded = {name: inner(each, name) for name, each in fields.items()}
        return tagged(tags.OBJECT, [type(tree).__name__, encoded])
    return leaf


def _needs_tag(key: Any) -> bool:
    return not isinstance(key, str | int | float) and isinstance(key, Enum | PurePath)


def decode_tree(
    value: Any,
    decode_leaf: Callable[[TreePath, Any], Any],
    path: TreePath = (),
    finish: Callable[[TreePath, Any], Any] = lambda path, container: container,
) -> Any:
    """New containers, each through `finish`. `decode_leaf` gets all else, other tags included."""

    def inner(each: Any, key: Any) -> Any:
        return decode_tree(each, decode_leaf, (*path, key), finish)

    if isinstance(value, list | tuple):
        return finish(path, type(value)(inner(each, at) for at, each in enumerate(value)))
    match tag_of(value) or ("dict", value):
        case str(kind), dict(items) if kind in _MAPPINGS:
            made = _MAPPINGS[kind]({key: inner(each, key) for key, each in items.items()})
            return finish(path, made)
        case str(kind), list(members) if kind in _SETS:
            return _SETS[kind](inner(each, None) for each in members)
        case "deque", [list(members), None | int() as most]:
            return deque([inner(each, at) for at, each in enumerate(members)], most)
    return decode_leaf(path, value)
