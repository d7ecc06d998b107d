"""Find a saved value for a live object, and put it there."""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np

from anyshard import _dtypes
from anyshard._documents.tags import STORED_TENSOR, TreePath, tag_of, tagged

ABSENT: Any = object()


def value_named(values: Mapping[str, Any], name: str) -> Any:
    """The value `name`, which an import may have left inside that of a shorter name."""
    if name in values:
        return values[name]
    outer, _, rest = name.partition(".")
    return value_named(values[outer], rest) if isinstance(values.get(outer), dict) else ABSENT


def retag_imported(
    saved: Any,
    live: Any,
    array_type: type,
    stored: Callable[[TreePath], str | None],
    path: TreePath = (),
) -> Any:
    """`saved` as an adapter would have saved it, guided by `live`.

    DCP turns every key into text, and an import takes tensors out of the trees that they were in.
    `stored` finds such a tensor.
    """
    if tag_of(saved):
        return saved
    if isinstance(live, array_type):
        name = stored(path)
        return saved if name is None else tagged(STORED_TENSOR, name)
    if isinstance(live, Mapping) and (saved is ABSENT or isinstance(saved, dict)):
        items = {} if saved is ABSENT else dict(saved)
        if live and all(type(key) is int for key in live) and all(map(_is_number, items)):
            items = {int(key): each for key, each in items.items()}
        for key, each in live.items():
            if (
                found := retag_imported(
                    items.get(key, ABSENT), each, array_type, stored, (*path, key)
                )
            ) is not ABSENT:
                items[key] = found
        if saved is ABSENT and not items:
            return ABSENT
        return tagged("Counter", items) if isinstance(live, Counter) else items
    if isinstance(live, list | tuple):
        if isinstance(saved, dict) and live and {*map(str, saved)} <= {*map(str, range(len(live)))}:
            members = [saved.get(at, saved.get(str(at), ABSENT)) for at in range(len(live))]
        elif isinstance(saved, list | tuple) and len(saved) == len(live):
            members = list(saved)
        elif saved is ABSENT and live:
            members = [ABSENT] * len(live)
        else:
            return saved
        members = [
            retag_imported(each, live[at], array_type, stored, (*path, at))
            for at, each in enumerate(members)
        ]
        if all(each is not ABSENT for each in members):
            return tuple(members) if isinstance(saved, tuple) else members
    return saved


def _is_number(key: object) -> bool:
    return isinstance(key, str) and bool(re.fullmatch(r"0|-?[1-9][0-9]*", key))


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
    else:
        return new
    return old


def _can_take(old: _dtypes.Array, new: _dtypes.Array) -> bool:
    return old.flags.writeable and (old.shape, old.dtype) == (new.shape, new.dtype)
