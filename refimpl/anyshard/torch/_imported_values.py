"""Mend a stateful object's value where another tool saved it, guided by the live object.

DCP turns every key into text, and an import takes tensors out of the trees that they were in.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from anyshard.torch._values import STORED_TENSOR, ValuePath, is_tagged, tagged

ABSENT: Any = object()


def value_named(values: Mapping[str, Any], name: str) -> Any:
    """The value `name`, which an import may have left inside that of a shorter name."""
    if name in values:
        return values[name]
    outer, _, rest = name.partition(".")
    return value_named(values[outer], rest) if isinstance(values.get(outer), dict) else ABSENT


def retag_imported(
    saved: Any, live: Any, stored: Callable[[ValuePath], str | None], path: ValuePath = ()
) -> Any:
    """`saved` as anyshard.torch would have saved it. `stored` finds an imported tensor."""
    if is_tagged(saved):
        return saved
    if isinstance(live, torch.Tensor):
        name = stored(path)
        return saved if name is None else tagged(STORED_TENSOR, name)
    if isinstance(live, Mapping) and (saved is ABSENT or isinstance(saved, dict)):
        items = {} if saved is ABSENT else dict(saved)
        if live and all(type(key) is int for key in live) and all(map(_is_number, items)):
            items = {int(key): each for key, each in items.items()}
        for key, each in live.items():
            if (
                found := retag_imported(items.get(key, ABSENT), each, stored, (*path, key))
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
            retag_imported(each, live[at], stored, (*path, at)) for at, each in enumerate(members)
        ]
        if all(each is not ABSENT for each in members):
            return tuple(members) if isinstance(saved, tuple) else members
    return saved


def _is_number(key: object) -> bool:
    return isinstance(key, str) and bool(re.fullmatch(r"0|-?[1-9][0-9]*", key))
