"""Take a pytree apart: its leaves by path, and the containers above each."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import tree_util

from anyshard._documents.routes import Route
from anyshard._errors import Code, Error
from anyshard._formats.importing.inventory import dotted
from anyshard._formats.orbax.leaf_notes import path_of
from anyshard._formats.orbax.naming import MOST_KEYS, LeafPath
from anyshard._formats.orbax.train_state import TreeForm

ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
VALUES = (bool, int, float, str, bytes, np.generic)


class FlatTree:
    """Attributes:
    leaves: arrays and plain values. Functions, which Equinox has as leaves, count as None.
    """

    def __init__(self, tree: Any) -> None:
        self.leaves: dict[LeafPath, Any] = {}
        self.form = TreeForm()
        self._given: dict[LeafPath, Any] = {}
        self._structure: Any = tree_util.tree_structure(tree, is_leaf=_is_none)
        self._add([], tree)

    @property
    def nones(self) -> list[LeafPath]:
        return [path for path, leaf in self._given.items() if leaf is None]

    def with_leaves(self, new: dict[LeafPath, Any]) -> Any:
        """The same tree, with these in place of its own."""
        return self._structure.unflatten([new.get(at, old) for at, old in self._given.items()])

    def _add(self, route: Route, node: Any) -> None:
        if len(route) > MOST_KEYS:
            raise _refused(f"it lies more than {MOST_KEYS} levels deep", route)
        is_leaf = node is None or isinstance(node, ARRAYS) or tree_util.all_leaves([node])
        if children := () if is_leaf else _children(node):
            for (key,), child in children:
                self._add([*route, _step(node, key)], child)
            return
        path = path_of(route)
        if self.form.routes.setdefault(path, route) is not route:
            raise _refused("two keys of the tree have this spelling", route)
        if is_leaf:
            self._given[path] = node
        if isinstance(node, jax.core.Tracer):
            raise _refused("it is being traced; save and load outside of jax.jit", route)
        if isinstance(node, ARRAYS + VALUES):
            self.leaves[path] = node
        elif not is_leaf or node is None or _is_code(node):
            self.form.empty[path] = type(node)() if type(node) in (dict, list, tuple) else None
        else:
            cause = (
                f"a {type(node).__name__} is no array, real number or string, and no pytree node"
            )
            raise _refused(f"{cause}; convert it, or register its class with JAX", route)


def is_key(leaf: Any) -> bool:
    return bool(jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _is_none(node: Any) -> bool:
    return node is None


def _children(node: Any) -> list[Any]:
    """`flatten_one_level_with_keys` gives all of a named tuple's fields the first one's name."""
    return tree_util.tree_leaves_with_path(node, is_leaf=lambda each: each is not node)


def _is_code(leaf: Any) -> bool:
    """Any other object that can be called may hold weights, which must not go unsaved."""
    if isinstance(leaf, partial):
        bound = tree_util.tree_leaves((leaf.func, leaf.args, leaf.keywords))
        return all(isinstance(each, VALUES) or _is_code(each) for each in bound)
    return callable(leaf) and hasattr(leaf, "__name__")


def _step(node: Any, key: Any) -> tuple[str, Any]:
    if isinstance(key, tree_util.SequenceKey):
        return "tuple" if isinstance(node, tuple) else "list", key.idx
    name = key.name if isinstance(key, tree_util.GetAttrKey) else getattr(key, "key", key)
    return "dict", name if type(name) in (str, int) else str(name)


def _refused(cause: str, route: Route) -> Error:
    return Error(Code.INVALID_ARGUMENT, cause, tensor=dotted(path_of(route)))
