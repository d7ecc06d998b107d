"""Where in a tree a tensor lay, so that it can go back even into a tree that is empty.

A name alone does not tell: `ema.0.weight` may have been one key, or a list of dicts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anyshard._documents.tags import TreePath, tag_of

Route = Sequence[tuple[str, Any]]  # each container's kind, and the key or index in it

_LONGEST_GAP = 2**16  # A list is padded up to an index, so a forged one must not be far.


def kind_of(container: Any) -> str:
    return next((kind.__name__ for kind in (list, tuple) if isinstance(container, kind)), "dict")


def route_to(tree: Any, path: TreePath) -> Route:
    route = []
    for key in path:
        route.append((kind_of(tree), key))
        tree = tree[key]
    return route


def keys_in(route: Route) -> TreePath:
    return tuple(key for _, key in route)


def is_route(saved: Any) -> bool:
    return isinstance(saved, list) and all(
        isinstance(step, tuple) and len(step) == 2 and _is_step(*step) for step in saved
    )


def route_ending(route: Any, tail: str) -> Route | None:
    """The last steps of a saved route, whose keys spell `tail`. None if it has no such end."""
    ends = (route[start:] for start in range(len(route) if is_route(route) else 0))
    return next((end for end in ends if ".".join(map(str, keys_in(end))) == tail), None)


def with_leaf(tree: Any, route: Route, leaf: Any) -> Any:
    """`tree` with `leaf` at the end of `route`, and any containers that it lacked on the way.

    Its dicts and lists are changed in place.
    """
    if not route:
        return leaf
    (kind, key), rest = route[0], route[1:]
    if isinstance(tree, dict) and not tag_of(tree):
        tree[key] = with_leaf(tree.get(key), rest, leaf)
        return tree
    members = tree if isinstance(tree, list) else list(tree) if isinstance(tree, tuple) else []
    if kind == "dict" or key > len(members) + _LONGEST_GAP:
        return {key: with_leaf(None, rest, leaf)}
    members += [None] * (key + 1 - len(members))
    members[key] = with_leaf(members[key], rest, leaf)
    return tuple(members) if kind == "tuple" else members


def _is_step(kind: Any, key: Any) -> bool:
    if kind in ("list", "tuple"):
        return type(key) is int and key >= 0
    return isinstance(key, str | int | float | None) or (
        isinstance(key, tuple) and all(_is_step(kind, part) for part in key)
    )
