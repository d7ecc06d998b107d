"""From the caller's array, of whatever library, to Memory on its device. Nothing is copied."""

from __future__ import annotations

import re
import sys
from typing import Any

import numpy as np

from anyshard import _dtypes, _limits
from anyshard._devices.device import Access, Device, Memory
from anyshard._devices.host import HOST, memory_of
from anyshard._dtypes import Array
from anyshard._errors import Code, Error

_DLPACK_HOST = (1, 3)  # kDLCPU, kDLCUDAHost
_CUDA_NAME = re.compile(r"cuda(?::([0-9]{1,9}))?")

if sys.byteorder != "little":
    raise ImportError("anyshard moves bytes as they lie in memory, and needs a little-endian host")


def device_named(name: object) -> Device:
    if str(name) == HOST.name:
        return HOST
    if not (match := _CUDA_NAME.fullmatch(str(name))):
        raise Error(Code.DEVICE, f"device {name!r} is not 'cpu', 'cuda' or 'cuda:N'")
    from anyshard._devices import gpu_intake

    return gpu_intake.gpu(int(match[1]) if match[1] else None)


def readable(array: Any) -> Memory:
    return _memory(array, Access.READ)


def viewed(array: Any) -> Memory:
    """Like `readable`, but it follows later changes to the array."""
    return _memory(array, Access.VIEW)


def writable(array: Any) -> Memory:
    memory = _memory(array, Access.WRITE)
    if (
        0 in memory.strides
        and all(memory.shape)
        and any(
            extent > 1 and not stride
            for extent, stride in zip(memory.shape, memory.strides, strict=True)
        )
    ):
        raise Error(
            Code.INVALID_ARGUMENT, "the target array is broadcast: its elements share memory"
        )
    return memory


def _memory(array: Any, access: Access) -> Memory:
    if type(array) is np.ndarray and not array.dtype.hasobject:
        memory = _from_numpy(array, access)
    elif isinstance(array, np.ndarray):
        if array.dtype.hasobject or type(array).__name__ == "MaskedArray":
            raise Error(Code.INVALID_ARGUMENT, "object and masked arrays are not supported")
        memory = _from_numpy(np.asarray(array), access)
    else:
        try:
            memory = _from_other(array, access)
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            hint = "; other state goes in values=" if not hasattr(array, "shape") else ""
            raise Error(
                Code.INVALID_ARGUMENT,
                f"a {type(array).__name__} is not usable as an array ({error}){hint}",
            ) from None
    _dtypes.name_of(memory.dtype)
    _limits.check("the number of dimensions", len(memory.shape), _limits.DIMENSIONS)
    return memory


def _from_numpy(array: Array, access: Access) -> Memory:
    if not array.dtype.isnative and access is Access.READ:
        array = array.astype(array.dtype.newbyteorder("="))
    if access is Access.WRITE and not array.flags.writeable:
        raise Error(Code.INVALID_ARGUMENT, "the target array is read-only")
    return memory_of(array)


def _from_other(array: Any, access: Access) -> Memory:
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if cupy is not None and isinstance(array, cupy.ndarray):
        return _from_gpu(array, access)
    if torch is not None and isinstance(array, torch.Tensor):
        return _from_torch(array, torch, access)
    if hasattr(array, "__dlpack_device__"):
        if array.__dlpack_device__()[0] not in _DLPACK_HOST:
            return _from_gpu(array, access)
    elif hasattr(array, "__cuda_array_interface__"):
        return _from_gpu(array, access)
    # Unlike DLPack, `__array__` carries bfloat16.
    if access is not Access.WRITE and hasattr(array, "__array__"):
        return _from_numpy(np.asarray(array), access)
    if hasattr(array, "__dlpack__"):
        return _from_numpy(np.from_dlpack(array), access)
    return _from_numpy(np.asarray(memoryview(array)), access)


def _from_torch(tensor: Any, torch: Any, access: Access) -> Memory:
    """NumPy's DLPack import knows neither bfloat16 nor float8, so those cross as integers."""
    if hasattr(tensor, "to_local"):
        raise Error(Code.INVALID_ARGUMENT, "pass a DTensor as a Shard of its to_local()")
    if not tensor.is_cpu:
        if not tensor.is_cuda:
            raise Error(Code.DEVICE, f"the tensor is on {tensor.device}: not host or CUDA memory")
        return _from_gpu(tensor, access)
    tensor = tensor.detach()
    if access is Access.READ:
        tensor = tensor.resolve_conj().resolve_neg()
    dtype = _dtypes.named(str(tensor.dtype).removeprefix("torch."))
    carrier: Array = tensor.view(getattr(torch, _dtypes.carrier_of(dtype))).numpy()
    return memory_of(carrier.view(dtype))


def _from_gpu(array: Any, access: Access) -> Memory:
    from anyshard._devices import gpu_intake

    return gpu_intake.memory_of(array, access)
