"""PyTorch's tensors, dtypes and devices, inside the format's values."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from anyshard import _dtypes
from anyshard._devices import torch_intake
from anyshard._devices.device import Access
from anyshard._documents import tags
from anyshard._documents.tags import TreePath, tag_of, tagged
from anyshard._errors import Code, Error
from anyshard._job.rebuilding import LiveTree, Rebuilder
from anyshard._state.shards import Shard
from anyshard._state.snapshot import copy_of
from anyshard._state.trees import encode_tree

HOST = torch.device("cpu")

Keep = Callable[[TreePath, Any], str | None]
TensorAt = Callable[[TreePath, str], Any]


def to_value(tree: Any, keep: Keep | None = None, home: str = "cpu") -> Any:
    """A copy. Tensors are held in it, but for those that `keep` stores elsewhere and names.

    `home` is the kind of device on which a load puts a tensor unless it is told otherwise.
    """

    def encode(path: TreePath | None, leaf: Any) -> Any:
        match leaf:
            case torch.Tensor() | Shard() if (
                keep and path is not None and (name := keep(path, leaf))
            ):
                return tagged(tags.STORED_TENSOR, name)
            case torch.Tensor():
                value = tagged(tags.TENSOR, to_array(leaf).copy())
                return value if leaf.device.type == home else value | {"device": leaf.device.type}
            case torch.dtype():
                return tagged(tags.DTYPE, dtype_name(leaf))
            case torch.device():
                return tagged(tags.DEVICE, str(leaf))
        return copy_of(leaf)  # The format takes it, or refuses it by its type.

    return encode_tree(tree, encode)


def from_value(
    value: Any,
    live: Any = None,
    fetch: TensorAt | None = None,
    device: torch.device = HOST,
    later: Callable[[Callable[[], object]], object] = lambda step: step(),
) -> Any:
    """In the types of `live`, which is not changed but by the steps that `later` takes."""

    def decode(path: TreePath, leaf: Any) -> Any:
        match tag := tag_of(leaf):
            case tags.TENSOR, np.ndarray() as array:
                return to_tensor(array).to(device_of_kind(leaf.get("device"), device))
            case tags.STORED_TENSOR, str(name) if fetch is not None:
                return fetch(path, name)
            case tags.DTYPE, str(name):
                return dtype_named(name)
            case tags.DEVICE, str(name):
                with suppress(RuntimeError):
                    return torch.device(name)
        cause = f"a value holds a {tag and tag[0]!r:.80}, which cannot be restored"
        raise Error(Code.INVALID_DOCUMENT, cause)

    tree = live if isinstance(live, LiveTree) else LiveTree(live)
    return Rebuilder(tree, decode, later).rebuilt(value)


def device_of_kind(kind: object, usual: torch.device) -> torch.device:
    """This process's device of the kind that was saved, if it has one."""
    if kind is None or kind == usual.type:
        return usual
    backend = vars(torch).get(str(kind))
    is_there = hasattr(backend, "current_device") and backend.is_available()  # type: ignore[union-attr]
    return torch.device(str(kind)) if is_there else usual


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


@cache
def torch_dtype(dtype: _dtypes.DType) -> torch.dtype:
    return dtype_named(_dtypes.name_of(dtype))


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise Error(Code.MISMATCH, f"this PyTorch has no dtype {name!r:.80}")
    return dtype
