"""From the caller's array, of whatever library, to Memory on its device. Nothing is copied."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from anyshard import _dtypes, _limits
from anyshard._devices.device import Access, Copier, Memory
from anyshard._devices.host import HOST, memory_of
from anyshard._dtypes import Array
from anyshard._errors import Code, Error, blame

_DLPACK_HOST = (1, 3)  # kDLCPU, kDLCUDAHost
_CUDA_NAME = re.compile(r"cuda(?::([0-9]{1,9}))?")
_BYTE = np.dtype(np.uint8)
_usable_dtypes: set[_dtypes.DType] = set()  # The usual array of one of these takes a short way.

if sys.byteorder != "little":
    raise ImportError("anyshard moves bytes as they lie in memory, and needs a little-endian host")


def device_named(name: object) -> Copier:
    if str(name) == HOST.name:
        return HOST
    if not (match := _CUDA_NAME.fullmatch(str(name))):
        raise Error(Code.DEVICE, f"device {name!r} is not 'cpu', 'cuda' or 'cuda:N'")
    from anyshard._devices.cuda import gpu_intake

    return gpu_intake.gpu(int(match[1]) if match[1] else None)


def readable(array: Any) -> Memory:
    return _memory(array, Access.READ)


def writable(array: Any) -> Memory:
    return _memory(array, Access.WRITE)


def check_devices(arrays: Iterable[tuple[str, Any]]) -> None:
    """Raise what a save would for want of CuPy, a driver or pinned memory. All else can change."""
    tried = set()
    for name, array in arrays:
        try:
            with blame(tensor=name):
                device = readable(array).device
                if device not in tried:
                    tried.add(device)
                    with device.receiver() as receiver:
                        receiver.buffer(1)
        except Error as error:
            if error.code == Code.DEVICE and not getattr(array, "is_meta", False):
                raise


def for_copier(array: Any, access: Access) -> Memory:
    """Memory whose device is a Copier. On a GPU that is CuPy's, for PyTorch's tensors too."""
    return _memory(array, access, needs_copier=True)


def copier_of(memory: Memory) -> Copier:
    """The device of what `for_copier` gave."""
    return cast(Copier, memory.device)


def _memory(array: Any, access: Access, needs_copier: bool = False) -> Memory:
    if type(array) is np.ndarray and array.dtype in _usable_dtypes and array.size:
        flags, shape = array.flags, array.shape
        if flags.c_contiguous and flags.writeable and len(shape) <= _limits.DIMENSIONS:
            return Memory(HOST, array.ravel().view(_BYTE), 0, shape, array.strides, array.dtype)
    if type(array) is np.ndarray and not array.dtype.hasobject:
        memory = _from_numpy(array, access)
    elif isinstance(array, np.ndarray):
        if array.dtype.hasobject or type(array).__name__ == "MaskedArray":
            raise Error(Code.INVALID_ARGUMENT, "object and masked arrays are not supported")
        memory = _from_numpy(np.asarray(array), access)
    else:
        try:
            memory = _from_other(array, access, needs_copier)
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            hint = "; other state goes in values=" if not hasattr(type(array), "shape") else ""
            raise Error(
                Code.INVALID_ARGUMENT,
                f"a {type(array).__name__} is not usable as an array ({error}){hint}",
            ) from None
    _dtypes.name_of(memory.dtype)
    _usable_dtypes.add(memory.dtype)
    _limits.check("the number of dimensions", len(memory.shape), _limits.DIMENSIONS)
    if access is Access.WRITE and 0 in memory.strides and _is_broadcast(memory):
        cause = "the target array is broadcast: its elements share memory"
        raise Error(Code.INVALID_ARGUMENT, cause)
    return memory


def _is_broadcast(memory: Memory) -> bool:
    dims = zip(memory.shape, memory.strides, strict=True)
    return all(memory.shape) and any(extent > 1 and not stride for extent, stride in dims)


def _from_numpy(array: Array, access: Access) -> Memory:
    if not array.dtype.isnative and access is Access.READ:
        array = array.astype(array.dtype.newbyteorder("="))
    if access is Access.WRITE and not array.flags.writeable:
        raise Error(Code.INVALID_ARGUMENT, "the target array is read-only")
    return memory_of(array)


def _from_other(array: Any, access: Access, needs_copier: bool) -> Memory:
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if cupy is not None and isinstance(array, cupy.ndarray):
        return _from_gpu(array, access)
    if torch is not None and isinstance(array, torch.Tensor):
        from anyshard._devices import torch_intake

        if needs_copier and not torch_intake.is_on_host(array):
            return _from_gpu(array, access)
        if needs_copier and access is not Access.READ:  # A plan keeps its addresses.
            torch_intake.forbid_resizing(array, access)
        return torch_intake.memory_of(array, access)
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


def _from_gpu(array: Any, access: Access) -> Memory:
    from anyshard._devices.cuda import gpu_intake

    return gpu_intake.memory_of(array, access)
