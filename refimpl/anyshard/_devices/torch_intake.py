"""From a PyTorch tensor, on any device, to Memory."""

from __future__ import annotations

from functools import cache
from operator import mul

import numpy as np
import torch

from anyshard import _dtypes
from anyshard._devices import host, torch_device
from anyshard._devices.device import Access, Memory
from anyshard._errors import Code, Error

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def memory_of(tensor: torch.Tensor, access: Access) -> Memory:
    """Nothing waits here. The device's transfers follow the calling thread's current stream."""
    if is_on_host(tensor):
        return host.memory_of(as_array(tensor, access))
    tensor, dtype = unwrap(tensor, access)
    span = tensor.detach().as_strided((_reach(tensor),), (1,)).view(torch.uint8)
    strides = byte_strides(tensor)
    device = torch_device.device_of(tensor.device)
    return Memory(device, span, 0, tuple(tensor.shape), strides, dtype)


def as_array(tensor: torch.Tensor, access: Access) -> _dtypes.Array:
    """A view of a host tensor. `Tensor.numpy` would make its storage unresizable for good."""
    tensor, dtype = unwrap(tensor, access)
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    return np.asarray(_Lender(tensor)).view(dtype)


def forbid_resizing(tensor: torch.Tensor, access: Access) -> None:
    """For good: PyTorch does so to a host storage that NumPy has seen, and has no other way."""
    storage = unwrap(tensor, access)[0].untyped_storage()
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


class _Lender:
    """Shows NumPy a tensor's memory, and keeps it for as long as the array lives."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._storage = tensor.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": f"|V{tensor.itemsize}",
            "shape": tensor.shape,
            "strides": None if tensor.is_contiguous() else byte_strides(tensor),
        }


def byte_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    itemsize = tensor.itemsize
    return tuple([stride * itemsize for stride in tensor.stride()])


def unwrap(tensor: torch.Tensor, access: Access) -> tuple[torch.Tensor, _dtypes.DType]:
    """A tensor whose elements are in its own memory, just as they read, and their dtype."""
    if tensor.is_meta:
        raise Error(Code.DEVICE, "the tensor is on meta, and so has no memory")
    if tensor.layout is not torch.strided:
        raise Error(Code.INVALID_ARGUMENT, f"a tensor of layout {tensor.layout} is not supported")
    dtype = _dtype_of(tensor.dtype)
    if type(tensor) not in PLAIN_TYPES:
        tensor = _wrapped_by(tensor, dtype, access)
    if not has_memory(tensor):
        raise Error(Code.INVALID_ARGUMENT, "the tensor has no memory: its storage was freed")
    if tensor.is_conj() or tensor.is_neg():
        if access is not Access.READ:
            raise Error(Code.INVALID_ARGUMENT, "the tensor is a conjugate or negative view")
        tensor = tensor.detach().resolve_conj().resolve_neg()
    return tensor, dtype


def has_memory(tensor: torch.Tensor) -> bool:
    """A view of freed storage still has an address: its offset from zero."""
    if not (reach := _reach(tensor)):
        return True
    needed = (tensor.storage_offset() + reach) * tensor.itemsize
    return bool(tensor.untyped_storage().nbytes() >= needed and tensor.data_ptr())


def _wrapped_by(wrapper: torch.Tensor, dtype: _dtypes.DType, access: Access) -> torch.Tensor:
    """A subclass such as torchao's float8 weight gives what it wraps when asked for a view."""
    if hasattr(wrapper, "to_local"):
        raise Error(Code.INVALID_ARGUMENT, "pass a DTensor as a Shard of its to_local()")
    wrapper = wrapper.detach()
    if not _intercepts(wrapper):
        return wrapper
    carrier = getattr(torch, _dtypes.carrier_of(dtype))
    if _intercepts(inner := wrapper.view(carrier)):
        cause = f"a {type(wrapper).__name__} does not show its elements as a plain tensor"
        raise Error(Code.INVALID_ARGUMENT, cause)
    if access is not Access.READ and inner.data_ptr() != wrapper.view(carrier).data_ptr():
        raise Error(Code.INVALID_ARGUMENT, "the tensor gives only copies of its elements")
    return inner


def _intercepts(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


@cache
def _dtype_of(dtype: torch.dtype) -> _dtypes.DType:
    return _dtypes.named(str(dtype).removeprefix("torch."))


def _reach(tensor: torch.Tensor) -> int:
    """How many elements of its storage lie from its first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return sum(map(mul, tensor.shape, tensor.stride())) - sum(tensor.stride()) + 1
