"""All of a state but its elements and their addresses: what a plan for it depends on."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable
from dataclasses import fields
from itertools import count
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

_SAID_BY_SHARD, _SAID_BY_FLAT = (
    attrgetter(*(each.name for each in fields(kind) if each.name != "array"))
    for kind in (Shard, FlatShard)
)
_FORM_OF_ARRAY = [*map(attrgetter, ["shape", "strides", "dtype", "flags.writeable"])]
_FORM_OF_MEMORY = [*map(attrgetter, ["shape", "strides", "dtype", "device", "offset"])]
_FROZEN = (Layout, Mesh, Region, FlatBuffer)


class StateOutline:
    """A state's arrays by number, and a key that says all else about them.

    Args:
        take: the intake. NumPy's own arrays go through it only when their memory is asked for,
            since the key has all that it would check.

    Attributes:
        state: the entries as they were then.
        key: equal for two states only if one plan suits both. None if that cannot be told.
        text_bytes: how much text the key holds.
    """

    def __init__(self, state: State, take: Intake) -> None:
        self.state = dict(entries_of(state))
        self._take = take
        self._taken: dict[int, Memory] = {}
        self._arrays = arrays = list(self.state.values())
        owners, said = list(self.state), None
        if set(map(type, arrays)) != {np.ndarray}:
            owners, arrays[:], said = _apart(self.state)
        self._is_numpy = set(map(type, arrays)) == {np.ndarray}
        if self._is_numpy:
            forms = [list(map(get, arrays)) for get in _FORM_OF_ARRAY]
        else:
            with blame() as culprit:
                for culprit.tensor, array in zip(owners, arrays, strict=True):
                    self.take(array)
            memories = list(map(self.take, arrays))
            forms = [list(map(get, memories)) for get in _FORM_OF_MEMORY]
        ties = None
        if len(set(map(id, arrays))) < len(arrays):
            ties = list(map(dict(zip(map(id, arrays), count())).get, map(id, arrays)))
        spelling = _Speller.spell([list(self.state), said, ties])
        self.key = spelling and (spelling, forms)
        self.text_bytes = len(spelling[0]) if spelling else 0

    def take(self, array: Any) -> Memory:
        """The intake, for the arrays of `state`."""
        if (memory := self._taken.get(id(array))) is None:
            memory = self._taken.setdefault(id(array), self._take(array))
        return memory

    def unbind(self, memories: Iterable[Memory]) -> list[Unbound]:
        """For any that are made from what `take` gave."""
        own = list(map(self.take, self._arrays))
        numbers = {id(each.span): number for number, each in enumerate(own)}
        found = ((numbers[id(each.span)], each) for each in memories)
        return [(n, None if each is own[n] else each[2:]) for n, each in found]

    def bind(self, unbound: Unbound) -> Memory:
        """The same place in this state, for what an outline with an equal key gave."""
        number, rest = unbound
        memory = self.take(self._arrays[number])
        return memory if rest is None else Memory(memory.device, memory.span, *rest)

    def bytes_of(self, number: int) -> memoryview:
        """The span of a contiguous array on the host."""
        array = self._arrays[number]
        # Python's buffers have no bfloat16, and the intake makes a copy in our byte order.
        is_direct = self._is_numpy and array.dtype.isbuiltin == 1
        return memoryview(array if is_direct else self.take(array).span).cast("B")


def _apart(state: State) -> tuple[list[str], list[Any], list[object]]:
    """Each array's entry, the arrays, and what each entry says of its own."""
    owners: list[str] = []
    arrays: list[Any] = []
    said: list[object] = []
    for name, value in state.items():
        if isinstance(value, Shard | FlatShard):
            owners.append(name)
            arrays.append(value.array)
            said.append((_SAID_BY_SHARD if isinstance(value, Shard) else _SAID_BY_FLAT)(value))
        elif isinstance(value, list | tuple):
            with blame(tensor=name):
                shards = as_shards(value)
            owners += [name] * len(shards)
            arrays += [each.array for each in shards]
            said.append(list(map(_SAID_BY_SHARD, shards)))
        else:
            owners.append(name)
            arrays.append(value)
            said.append(None)
    return owners, arrays, said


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
