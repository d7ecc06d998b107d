"""From a PyTorch tensor, on any device, to Memory."""

from __future__ import annotations

from operator import mul

import numpy as np
import torch

from anyshard import _dtypes
from anyshard._devices import host, torch_device
from anyshard._devices.device import Access, Memory
from anyshard._errors import Code, Error

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def memory_of(tensor: torch.Tensor, access: Access) -> Memory:
    """Nothing waits here. The device's transfers follow the calling thread's current stream."""
    if is_on_host(tensor):
        return host.memory_of(as_array(tensor, access))
    tensor, dtype = unwrapped(tensor, access)
    span = tensor.as_strided((_reach(tensor),), (1,)).view(torch.uint8)
    strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
    device = torch_device.device_of(tensor.device)
    return Memory(device, span, 0, tuple(tensor.shape), strides, dtype)


def as_array(tensor: torch.Tensor, access: Access) -> _dtypes.Array:
    """A view of a host tensor. `Tensor.numpy` would make its storage unresizable for good."""
    tensor, dtype = unwrapped(tensor, access)
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    return np.asarray(_Lender(tensor)).view(dtype)


class _Lender:
    """Shows NumPy a tensor's memory, and keeps it for as long as the array lives."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, itemsize = tensor, tensor.itemsize
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": f"|V{itemsize}",
            "shape": tuple(tensor.shape),
            "strides": tuple([stride * itemsize for stride in tensor.stride()]),
        }


def unwrapped(tensor: torch.Tensor, access: Access) -> tuple[torch.Tensor, _dtypes.DType]:
    """A tensor whose elements are in its own memory, just as they read, and their dtype."""
    if hasattr(tensor, "to_local"):
        raise Error(Code.INVALID_ARGUMENT, "pass a DTensor as a Shard of its to_local()")
    if tensor.is_meta:
        raise Error(Code.DEVICE, "the tensor is on meta, and so has no memory")
    if tensor.layout is not torch.strided:
        raise Error(Code.INVALID_ARGUMENT, f"a tensor of layout {tensor.layout} is not supported")
    dtype = _dtypes.named(str(tensor.dtype).removeprefix("torch."))
    is_plain, tensor = type(tensor) in _PLAIN_TYPES, tensor.detach()
    if is_plain:
        _check_memory(tensor)  # Before anything reads it.
    if tensor.is_conj() or tensor.is_neg():
        if access is not Access.READ:
            raise Error(Code.INVALID_ARGUMENT, "the tensor is a conjugate or negative view")
        tensor = tensor.resolve_conj().resolve_neg()
    if not is_plain:  # A wrapper, such as a float8 weight under FSDP2, gives what it wraps.
        wrapper, tensor = tensor, tensor.view(getattr(torch, _dtypes.carrier_of(dtype)))
        if tensor.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            cause = f"a {type(wrapper).__name__} does not show its elements as a plain tensor"
            raise Error(Code.INVALID_ARGUMENT, cause)
        _check_memory(tensor)
        if access is not Access.READ and tensor.data_ptr() != wrapper.view(tensor.dtype).data_ptr():
            raise Error(Code.INVALID_ARGUMENT, "the tensor gives only copies of its elements")
    return tensor, dtype


def _reach(tensor: torch.Tensor) -> int:
    """How many elements of its storage lie from its first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return sum(map(mul, tensor.shape, tensor.stride())) - sum(tensor.stride()) + 1


def has_memory(tensor: torch.Tensor) -> bool:
    """A view of freed storage still has an address: its offset from zero."""
    start, nbytes = tensor.storage_offset() * tensor.itemsize, _reach(tensor) * tensor.itemsize
    return not nbytes or (
        tensor.data_ptr() not in (0, start) and tensor.untyped_storage().nbytes() >= start + nbytes
    )


def _check_memory(tensor: torch.Tensor) -> None:
    if not has_memory(tensor):
        cause = "the tensor has no memory: its storage was freed"
        raise Error(Code.INVALID_ARGUMENT, cause)
