"""Between the Python objects of a state dict and the format's values.

What the format has no form for, such as a tensor or a Counter, becomes a map with its kind.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from anyshard import _dtypes
from anyshard._devices import torch_intake
from anyshard._devices.device import Access
from anyshard._errors import Code, Error
from anyshard._state.snapshot import copy_of

ValuePath = tuple[Any, ...]
Keep = Callable[[ValuePath, torch.Tensor], str]

STORED_TENSOR = "stored tensor"

_KIND = "anyshard.torch"
_MAPPINGS = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_SETS = {"set": set, "frozenset": frozenset}


def to_value(value: Any, keep: Keep | None = None, path: ValuePath = ()) -> Any:
    """A copy. Tensors are held in it, unless `keep` stores each elsewhere and returns its name."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case torch.Tensor():
            if keep is not None:
                return tagged(STORED_TENSOR, keep(path, value))
            return tagged("tensor", to_array(value).copy())
        case Mapping():
            items = {key: to_value(each, keep, (*path, key)) for key, each in value.items()}
            kind = type(value).__name__ if type(value) in _MAPPINGS.values() else "dict"
            return items if kind == "dict" and _KIND not in items else tagged(kind, items)
        case list() | tuple() | deque():
            members = [to_value(each, keep, (*path, at)) for at, each in enumerate(value)]
            if isinstance(value, deque):
                return tagged("deque", [members, value.maxlen])
            return members if isinstance(value, list) else tuple(members)
        case set() | frozenset():  # In one order, since ranks must agree on it.
            members = sorted(map(to_value, value), key=repr)
            return tagged("set" if isinstance(value, set) else "frozenset", members)
        case torch.dtype():
            return tagged("dtype", dtype_name(value))
        case torch.device():
            return tagged("device", str(value))
    return copy_of(value)  # The format takes it, or refuses it by its type.


def from_value(
    value: Any,
    fetch: Callable[[ValuePath, str], torch.Tensor] | None = None,
    path: ValuePath = (),
    device: torch.device | str = "cpu",
) -> Any:
    def inner(each: Any, key: Any) -> Any:
        return from_value(each, fetch, (*path, key), device)

    if isinstance(value, list | tuple):
        return type(value)(inner(each, at) for at, each in enumerate(value))
    if not isinstance(value, dict):
        return value.copy() if isinstance(value, np.ndarray) else value
    kind, content = (value[_KIND], value.get("value")) if _KIND in value else ("dict", value)
    match kind, content:
        case str(), dict() if kind in _MAPPINGS:
            return _MAPPINGS[kind]({key: inner(each, key) for key, each in content.items()})
        case str(), list() if kind in _SETS:
            return _SETS[kind](map(from_value, content))
        case "deque", [list(members), None | int() as most]:
            return deque(from_value(members, fetch, path, device), most)
        case "tensor", np.ndarray():
            return to_tensor(content).to(device)
        case str(), str() if kind == STORED_TENSOR and fetch is not None:
            return fetch(path, content)
        case "dtype", str():
            return dtype_named(content)
        case "device", str():
            return torch.device(content)
    raise Error(Code.INVALID_DOCUMENT, f"a value holds a {kind!r:.80}, which cannot be restored")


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


def to_array(tensor: torch.Tensor) -> _dtypes.Array:
    if isinstance(tensor, DTensor):
        raise Error(Code.INVALID_ARGUMENT, "a DTensor cannot be stored inside a value or a PerRank")
    own, dtype = torch_intake.unwrap(tensor, Access.READ)
    return torch_intake.as_array(own.cpu(), Access.READ).view(dtype)


def to_tensor(array: _dtypes.Array) -> torch.Tensor:
    carrier = array.copy().view(_dtypes.carrier_of(array.dtype))
    return torch.from_numpy(carrier).view(torch_dtype(array.dtype))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(dtype: _dtypes.DType) -> torch.dtype:
    return dtype_named(_dtypes.name_of(dtype))


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise Error(Code.MISMATCH, f"this PyTorch has no dtype {name!r:.80}")
    return dtype


def tagged(kind: str, content: Any) -> dict[str, Any]:
    return {_KIND: kind, "value": content}


def is_tagged(value: Any) -> bool:
    return isinstance(value, dict) and _KIND in value
