"""Sort the entries of a caller's state by how they are saved."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from anyshard import _limits
from anyshard._documents.routes import Route, kind_of
from anyshard._documents.tags import KEY_ATTRIBUTE, MODEL
from anyshard._documents.values import check_name
from anyshard._errors import Code, Error
from anyshard._state.trees import fields_of, is_stateful, members_in
from anyshard.torch._live import custom_classes
from anyshard.torch._live.placements import is_tensor
from anyshard.torch._rng import RNG, GeneratorState

JobState = Mapping[str, Any] | nn.Module


@dataclass
class PerRank:
    """Marks an entry of the state that differs between ranks, such as a data loader.

    A stateful object or a tensor is restored in place. Any other `value` is replaced.
    """

    value: Any


class Entry(NamedTuple):
    key: str  # in the state's top level
    name: str  # with the keys of any dicts and lists below that
    item: Any
    per_rank: bool = False
    replace: Callable[[Any], None] | None = None  # None if its container is immutable
    route: Route = ()  # from the value of `key`


class Entries:
    """A module's or an optimizer's `item` is a list, since a rank may run several stages."""

    def __init__(self, state: JobState) -> None:
        self.modules: list[Entry] = []
        self.optimizers: list[Entry] = []
        self.tensors: list[Entry] = []
        self.objects: list[Entry] = []
        self.values: list[Entry] = []
        if isinstance(state, nn.Module):
            state = {MODEL: state}
        if not isinstance(state, Mapping):
            cause = f"the state must be a dict or a module, not a {type(state).__name__}"
            raise Error(Code.INVALID_ARGUMENT, cause)
        self.keys = [check_name(key, "a key of the state") for key in state]
        for key, item in state.items():
            self._add(Entry(key, key, item, replace=_setter(state, key)))
        # Last, because another object may draw numbers as it gives or takes its state.
        self.objects.sort(key=lambda entry: isinstance(entry.item, RNG | GeneratorState))
        self._check_nothing_is_hidden()

    def _check_nothing_is_hidden(self) -> None:
        given = [
            (entry.name, custom_classes.with_wrapped(each)[-1])
            for entry in self.optimizers
            for each in entry.item
        ]
        for name, optimizer in given:
            for attribute, inner in custom_classes.inner_optimizers(optimizer):
                if not any(inner is each for _, each in given):
                    raise Error(
                        Code.INVALID_ARGUMENT,
                        f"optimizer {name!r} keeps state in its {attribute!r}, which its"
                        " state_dict() leaves out; put that in the state too",
                    )

    def _add(self, entry: Entry) -> None:
        item = entry.item
        if isinstance(item, PerRank):
            entry = Entry(*entry[:2], item.value, True, partial(setattr, item, "value"))
            item = item.value
        several = list(item) if isinstance(item, list | tuple) and item else [item]
        if isinstance(item, RNG | torch.Generator):
            generator = item if isinstance(item, RNG) else GeneratorState(item)
            self.objects.append(entry._replace(item=generator, per_rank=True))
        elif not entry.per_rank and all(map(custom_classes.is_usual_module, several)):
            self.modules.append(entry._replace(item=several))
        elif not entry.per_rank and all(map(custom_classes.is_usual_optimizer, several)):
            self.optimizers.append(entry._replace(item=several))
        elif is_stateful(item):
            self.objects.append(entry)
        elif is_tensor(item) and not entry.per_rank:
            self.tensors.append(entry)
        elif not is_tensor(item) and _is_live(item):
            for member in members_of(entry):
                self._add(member)
        else:
            self.values.append(entry)


def members_of(entry: Entry) -> list[Entry]:
    item, kind = entry.item, kind_of(entry.item)
    return [
        entry._replace(
            name=join_name(entry.name, key),
            item=each,
            replace=_setter(item, key),
            route=(*entry.route, (kind, key)),
        )
        for key, each in (members_in(item) or {}).items()
    ]


def join_name(name: str, *keys: Any) -> str:
    return ".".join(map(str, keys if name == MODEL and keys else (name, *keys)))


def attributes_for(key: str) -> dict[str, Any]:
    return {} if key == MODEL else {KEY_ATTRIBUTE: key}


def _is_live(item: Any, depth: int = 0) -> bool:
    """Whether it is, or holds, something that a load must fill in place."""
    if is_tensor(item) or isinstance(item, torch.Generator | PerRank) or is_stateful(item):
        return True
    members = None if isinstance(item, deque) else members_in(item)
    _limits.check("the depth of a value", depth, 4 * _limits.VALUE_DEPTH)
    return sum(_is_live(each, depth + 1) for each in (members or {}).values()) > 0  # Cycles too.


def _setter(container: Any, key: Any) -> Callable[[Any], None] | None:
    if isinstance(container, MutableMapping | MutableSequence):
        return partial(container.__setitem__, key)
    return None if fields_of(container) is None else partial(object.__setattr__, container, key)
