"""How a framework's state is written in the format's values and attributes.

What values have no form for, such as a set or a tensor, becomes a map of its kind and its content.
The names say "torch" because checkpoints have them so. Any framework's adapter can use them.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

from anyshard import _limits

TAG = "anyshard.torch"

# Kinds that only a framework can restore. A stored tensor's content is its name in the checkpoint.
TENSOR, STORED_TENSOR, DTYPE, DEVICE = "tensor", "stored tensor", "dtype", "device"

MODEL = "model"  # The one key of a state that does not prefix the names below it.
MASTER_SLOT = "fp32_master"

# Attributes of a tensor.
KEY_ATTRIBUTE = f"{TAG}.key"  # the key of the state that it came from
PER_RANK_ATTRIBUTE = f"{TAG}.per_rank"  # on a buffer: each rank's is among its values

# Attributes of an optimizer. Those that were imported from elsewhere have none of them.
FROM_TORCH = TAG
STEP_DTYPE = f"{TAG}.step_dtype"  # present if step counts were tensors
OTHER_STATE = f"{TAG}.state"  # entries of `state` that belong to no parameter

TreePath = tuple[Any, ...]  # the keys and indexes that lead to something in a tree

_MAPPINGS = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_SETS = {"set": set, "frozenset": frozenset}


def tagged(kind: str, content: Any) -> dict[str, Any]:
    return {TAG: kind, "value": content}


def tag_of(value: Any) -> tuple[Any, Any] | None:
    """Its kind and its content, if it is tagged."""
    return (value[TAG], value.get("value")) if isinstance(value, dict) and TAG in value else None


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
    return encode_leaf(path, tree)


def decode_tree(
    value: Any, decode_leaf: Callable[[TreePath, Any], Any], path: TreePath = ()
) -> Any:
    """New containers. `decode_leaf` gets all else, which includes a tag of any other kind."""

    def inner(each: Any, key: Any) -> Any:
        return decode_tree(each, decode_leaf, (*path, key))

    if isinstance(value, list | tuple):
        return type(value)(inner(each, at) for at, each in enumerate(value))
    match tag_of(value) or ("dict", value):
        case str(kind), dict(items) if kind in _MAPPINGS:
            return _MAPPINGS[kind]({key: inner(each, key) for key, each in items.items()})
        case str(kind), list(members) if kind in _SETS:
            return _SETS[kind](decode_tree(members, decode_leaf, path))
        case "deque", [list(members), None | int() as most]:
            return deque(decode_tree(members, decode_leaf, path), most)
    return decode_leaf(path, value)
