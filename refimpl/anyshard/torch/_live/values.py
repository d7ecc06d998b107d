"""PyTorch's tensors, dtypes and devices, inside the format's values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from anyshard import _dtypes
from anyshard._devices import torch_intake
from anyshard._devices.device import Access
from anyshard._documents import tags
from anyshard._documents.tags import (
    TreePath,
    decode_tree,
    encode_tree,
    tag_of,
    tagged,
)
from anyshard._errors import Code, Error
from anyshard._state.snapshot import copy_of

Keep = Callable[[TreePath, torch.Tensor], str]


def to_value(tree: Any, keep: Keep | None = None) -> Any:
    """A copy. Tensors are held in it, unless `keep` stores each elsewhere and returns its name."""

    def encode(path: TreePath | None, leaf: Any) -> Any:
        match leaf:
            case torch.Tensor() if keep is not None and path is not None:
                return tagged(tags.STORED_TENSOR, keep(path, leaf))
            case torch.Tensor():
                return tagged(tags.TENSOR, to_array(leaf).copy())
            case torch.dtype():
                return tagged(tags.DTYPE, dtype_name(leaf))
            case torch.device():
                return tagged(tags.DEVICE, str(leaf))
        return copy_of(leaf)  # The format takes it, or refuses it by its type.

    return encode_tree(tree, encode)


def from_value(
    value: Any,
    fetch: Callable[[TreePath, str], torch.Tensor] | None = None,
    device: torch.device | str = "cpu",
) -> Any:
    def decode(path: TreePath, leaf: Any) -> Any:
        if not (tag := tag_of(leaf)):
            return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
        match tag:
            case tags.TENSOR, np.ndarray() as array:
                return to_tensor(array).to(device)
            case tags.STORED_TENSOR, str(name) if fetch is not None:
                return fetch(path, name)
            case tags.DTYPE, str(name):
                return dtype_named(name)
            case tags.DEVICE, str(name):
                return torch.device(name)
        cause = f"a value holds a {tag[0]!r:.80}, which cannot be restored"
        raise Error(Code.INVALID_DOCUMENT, cause)

    return decode_tree(value, decode)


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
