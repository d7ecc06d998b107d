"""Make a saved value into the job's own types, and put it where the job will see it."""

from __future__ import annotations

import argparse
import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from io import BytesIO
from itertools import chain, repeat
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np

from anyshard import _dtypes, _limits
from anyshard._documents import tags
from anyshard._documents.tags import TreePath, tag_of
from anyshard._errors import Code, Error
from anyshard._state.trees import (
    code_name,
    decode_tree,
    fields_of,
    is_stateful,
    members_in,
    parts_of,
)


class LiveTree:
    """The job's present value. Each container in it is taken apart only once."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self._members: dict[TreePath, Mapping[Any, Any]] = {}

    def at(self, path: TreePath) -> Any:
        """What it has at `path`, or None."""
        if not path or self.root is None:
            return self.root
        if (members := self._members.get(path[:-1])) is None:
            members = self._members[path[:-1]] = _inside(self.at(path[:-1]))
        return members.get(path[-1])

    def example_at(self, path: TreePath) -> Any:
        """Past the end of a list, its last member shows the type."""
        if (found := self.at(path)) is None and path and isinstance(path[-1], int):
            members = self.at(path[:-1])
            if isinstance(members, list | deque) and 0 < len(members) <= path[-1]:
                return members[-1] if is_example(members[-1]) else None
        return found


def is_example(item: Any) -> bool:
    """Whether it is of a class that is rebuilt, and so may stand for others of its class."""
    return isinstance(item, Enum) or hasattr(item, "_make") or fields_of(item) is not None


def _inside(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, partial):
        return dict(enumerate(parts_of(item)))
    if (members := members_in(item)) is not None and (
        isinstance(item, Mapping) or not is_stateful(item)
    ):
        return members
    own = getattr(item, "__dict__", {})
    return {**own, tags.STATEFUL: item.state_dict()} if is_stateful(item) else own


class Rebuilder:
    """Classes come from `live`, the job's present value. No saved name is ever imported.

    Args:
        decode_tag: makes the kinds that only a framework knows.
        later: takes what must wait until the load's checks have passed.
    """

    def __init__(
        self,
        live: LiveTree,
        decode_tag: Callable[[TreePath, Any], Any],
        later: Callable[[Callable[[], object]], object] = lambda step: step(),
    ) -> None:
        self._live, self._decode_tag, self._later = live, decode_tag, later

    def rebuilt(self, value: Any, path: TreePath = ()) -> Any:
        try:
            return decode_tree(value, self._leaf, path, self._container)
        except (TypeError, ValueError, OverflowError) as error:
            raise Error(Code.INVALID_DOCUMENT, f"a value cannot be restored: {error}") from error

    def _container(self, path: TreePath, made: Any) -> Any:
        """A subclass of dict or tuple is saved as its base."""
        live = self._live.example_at(path)
        if type(made) is dict and isinstance(live, dict) and type(live) is not dict:
            with suppress(TypeError, AttributeError, KeyError):
                alike = copy.copy(live)
                alike.clear()
                for key, each in made.items():
                    alike[key] = each
                return alike
        elif type(made) is dict and fields_of(live) is not None:  # It was saved by member.
            return _with_fields(live, made)
        elif type(made) is tuple and isinstance(live, tuple) and type(live) is not tuple:
            with suppress(TypeError):
                return getattr(type(live), "_make", type(live))(made)
        return made

    def _leaf(self, path: TreePath, leaf: Any) -> Any:
        live = self._live.example_at(path)
        match tag_of(leaf):
            case None if isinstance(live, Enum) and isinstance(live, int | float | str):
                with suppress(ValueError):  # It is saved as the number or the text that it is.
                    return type(live)(leaf)
                return leaf
            case None if isinstance(live, np.number) and type(live.item()) is type(leaf):
                with np.errstate(all="ignore"), suppress(OverflowError):  # So is a NumPy scalar.
                    return type(live)(leaf) if type(live)(leaf).item() == leaf else leaf
                return leaf
            case None if isinstance(leaf, bytes) and isinstance(live, bytearray):
                return bytearray(leaf)
            case None:
                return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
            case tags.PAIRS, list(pairs):
                keys = [self.rebuilt(key, (*path, None)) for key, _ in pairs]
                items = zip(keys, pairs, strict=True)
                return self._container(
                    path, {k: self.rebuilt(v, (*path, k)) for k, (_, v) in items}
                )
            case tags.PATH, str(text):
                return (type(live) if isinstance(live, PurePath) else Path)(text)
            case tags.BYTES_IO, [bytes(data), int(position)] if position >= 0:
                (file := BytesIO(data)).seek(position)
                return file
            case tags.ENUM, [str(name), value]:
                kind = type(self._example(path, name, live if isinstance(live, Enum) else None))
                try:
                    return kind(self.rebuilt(value, (*path, "value")))
                except ValueError as error:
                    raise _unlike(path, str(error)) from None
            case tags.OBJECT, [str(name), dict(fields)]:
                example = self._example(path, name, None if fields_of(live) is None else live)
                made = {key: self.rebuilt(each, (*path, key)) for key, each in fields.items()}
                return _with_fields(example, made)
            case tags.STATEFUL, state:
                if not is_stateful(live):
                    raise _unlike(path, "it was an object with a state_dict, and the job has none")
                made = self.rebuilt(state, (*path, tags.STATEFUL))
                self._later(partial(live.load_state_dict, made))
                return live
            case tags.PARTIAL, [_, tuple(), dict()] as parts:
                call = [self.rebuilt(each, (*path, at)) for at, each in enumerate(parts)]
                return partial(call[0], *call[1], **call[2])
            case tags.CODE, name:
                if code_name(live) is None or name not in (None, code_name(live)):
                    cause = f"it was the function or class {name!r:.80}, and code is not saved"
                    raise _unlike(path, f"{cause}; the job must have the same there")
                return live
        return self._decode_tag(path, leaf)

    def _example(self, path: TreePath, name: str, of_that_sort: Any) -> Any:
        """A live object of the class `name`: the one in this place, or else any."""
        if type(live := self._live.at(path)).__name__ == name:
            return live
        for found in (self._examples.get(name), of_that_sort):
            if found is not None:
                return found
        cause = f"it was a {name:.80}, and a load takes classes only from the job"
        raise _unlike(path, f"{cause}; put one in this value before the load")

    @cached_property
    def _examples(self) -> dict[str, Any]:
        found = {type(each).__name__: each for each in _objects_in(self._live.root)}
        return found | {"SimpleNamespace": SimpleNamespace(), "Namespace": argparse.Namespace()}


def _objects_in(tree: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(tree, Enum) or fields_of(tree) is not None:
        yield tree
    if depth < _limits.VALUE_DEPTH:
        keys = tree if isinstance(tree, set | frozenset | Mapping) else ()
        for each in (*keys, *(members_in(tree) or {}).values()):
            yield from _objects_in(each, depth + 1)


def _with_fields(example: Any, fields: dict[Any, Any]) -> Any:
    """A field that was not saved stays as the job has it. `__init__` does not run."""
    made = copy.copy(example)
    for name, each in fields.items():
        try:
            if str(name).startswith("__"):
                raise AttributeError
            object.__setattr__(made, name, each)  # A frozen dataclass refuses `setattr`.
        except (AttributeError, TypeError):
            raise _unlike((), f"a {type(made).__name__} has no field {name!r:.80}") from None
    return made


def _unlike(path: TreePath, cause: str) -> Error:
    where = "".join(f"[{key!r}]" for key in path)
    return Error(Code.MISMATCH, f"at {where}: {cause}" if where else cause)


def refill_in_place(old: Any, new: Any, seen: set[int]) -> Any:
    """`old` with the contents of `new` where it can take them, since the job may refer to it.

    `seen` has those filled so far: one empty list may have stood in for several.
    """
    if not isinstance(old, type(new)) or id(old) in seen:
        return new
    seen.add(id(old))
    if isinstance(new, dict):
        items = {key: refill_in_place(old.get(key), each, seen) for key, each in new.items()}
        old.clear()
        for key, each in items.items():  # A Counter's `update` would add.
            old[key] = each
    elif isinstance(new, list):
        old[:] = map(partial(refill_in_place, seen=seen), chain(old[:], repeat(None)), new)
    elif isinstance(new, set):
        old.clear()
        old.update(new)
    elif isinstance(new, deque) and old.maxlen == new.maxlen:
        old.clear()
        old.extend(new)
    elif isinstance(new, np.ndarray) and _can_take(old, new):
        old[...] = new
    elif (fields := fields_of(new)) is not None and not _is_frozen(old):
        for name, each in fields.items():
            setattr(old, name, refill_in_place(getattr(old, name, None), each, seen))
    else:
        return new
    return old


def _is_frozen(item: Any) -> bool:
    return bool(getattr(getattr(item, "__dataclass_params__", None), "frozen", False))


def _can_take(old: _dtypes.Array, new: _dtypes.Array) -> bool:
    return old.flags.writeable and (old.shape, old.dtype) == (new.shape, new.dtype)
