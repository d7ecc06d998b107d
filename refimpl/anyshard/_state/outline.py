"""All of a state but its elements and their addresses: what a plan for it depends on."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any

import numpy as np

from anyshard._devices.device import Memory
from anyshard._errors import blame
from anyshard._layout.buffer import FlatBuffer
from anyshard._layout.layout import Layout, Mesh
from anyshard._layout.region import Region
from anyshard._state.resolve import Intake, as_shards, entries_of
from anyshard._state.shards import FlatShard, Shard, State

# Memory with no array behind it: which array of a state, and if it is not simply that array's
# own, its members from the offset on.
Unbound = tuple[int, tuple[Any, ...] | None]

_SAID_BY_SHARD, _SAID_BY_FLAT_SHARD = (
    attrgetter(*(each.name for each in fields(kind) if each.name != "array"))
    for kind in (Shard, FlatShard)
)
_FORM = attrgetter("device", "offset", "shape", "strides", "dtype")
_FROZEN = (Layout, Mesh, Region, FlatBuffer)


class StateOutline:
    """Takes in every array of a state, with all the checks of `take`.

    Attributes:
        state: the entries as they were then.
        key: equal for two states only if one plan suits both. None if that cannot be told.
        text_bytes: how much text the key holds.
    """

    def __init__(self, state: State, take: Intake) -> None:
        self.state = dict(entries_of(state))
        self._taken: dict[int, Memory] = {}
        self._memories: list[Memory] = []
        said: list[object] = []
        with blame() as culprit:
            for name, value in self.state.items():
                culprit.tensor = name
                arrays, details = ((value,), None) if type(value) is np.ndarray else _apart(value)
                said.append(details)
                for array in arrays:
                    if (memory := self._taken.get(id(array))) is None:
                        memory = self._taken[id(array)] = take(array)
                    self._memories.append(memory)
        is_tied = len(self._taken) < len(self._memories)
        ties = [number for number, _ in self.unbind(self._memories)] if is_tied else None
        spelling = _Speller.spell([list(self.state), said, ties])
        self.key = spelling and (spelling, list(map(_FORM, self._memories)))
        self.text_bytes = len(spelling[0]) if spelling else 0

    def take(self, array: Any) -> Memory:
        return self._taken[id(array)]

    def unbind(self, memories: Iterable[Memory]) -> list[Unbound]:
        """For any that are made from what `take` gave."""
        numbers = {id(each.span): number for number, each in enumerate(self._memories)}
        found = ((numbers[id(each.span)], each) for each in memories)
        return [(n, None if each is self._memories[n] else each[2:]) for n, each in found]

    def bind(self, unbound: Iterable[Unbound]) -> list[Memory]:
        """The same places in this state's arrays, for what an outline with an equal key gave."""
        own = self._memories
        return [own[n] if rest is None else Memory(*own[n][:2], *rest) for n, rest in unbound]


def _apart(value: Any) -> tuple[Sequence[Any], object]:
    """An entry's arrays, and what it says of them."""
    if isinstance(value, Shard):
        return (value.array,), _SAID_BY_SHARD(value)
    if isinstance(value, FlatShard):
        return (value.array,), _SAID_BY_FLAT_SHARD(value)
    shards = as_shards(value)
    return [each.array for each in shards], list(map(_SAID_BY_SHARD, shards))


class _Speller(pickle.Pickler):
    """Pickle is a quick deep copy that, unlike `==`, tells 1 from 1.0 and True. None is loaded."""

    frozen: list[object]

    @classmethod
    def spell(cls, value: object) -> tuple[bytes, list[object]] | None:
        """None if it holds an object whose meaning may lie outside what would be pickled."""
        speller = cls(text := io.BytesIO(), protocol=4)
        speller.frozen = []
        try:
            speller.dump(value)
        except (pickle.PicklingError, RecursionError):
            return None
        return text.getvalue(), speller.frozen

    def reducer_override(self, value: Any) -> Any:
        """It gets all but Python's own scalars and containers."""
        if isinstance(value, tuple):  # such as torch.Size
            return tuple, (tuple(value),)
        if type(value) in _FROZEN:
            self.frozen.append(value)
            return object, ()
        if isinstance(value, np.integer):
            return int, (value.item(),)
        if type(value) is slice or any(value is kind for kind in (tuple, object, int, slice)):
            return NotImplemented
        raise pickle.PicklingError
