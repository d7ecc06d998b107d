"""From a CUDA array, of whatever library, to Memory that is ready to be read or written."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from anyshard._devices.cuda import cupy_calls, dlpack
from anyshard._devices.cuda.gpu import Gpu, Span
from anyshard._devices.device import Access, Memory
from anyshard._errors import Code, Error
from anyshard._layout.integers import c_strides

_gpus: dict[int, Gpu] = {}
_opening = threading.Lock()


def gpu(number: int | None = None) -> Gpu:
    """The one Gpu for a device number, by default that of the current device."""
    number = cupy_calls.current_number() if number is None else number
    with _opening:
        if number not in _gpus:
            _gpus[number] = Gpu(cupy_calls.Cuda(number))
        return _gpus[number]


def memory_of(array: Any, access: Access) -> Memory:
    """Waits for the work that the array's library has queued from this thread."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if cupy is not None and isinstance(array, cupy.ndarray):
        memory = _from_cupy(array)
    elif torch is not None and isinstance(array, torch.Tensor):
        memory = _from_torch(array, access)
    elif hasattr(array, "__dlpack__"):  # The array interface has no bfloat16, and often no stream.
        memory = _from_dlpack(array, access)
    else:
        memory = _from_interface(array, access)
    if not memory.span.address and all(memory.shape):
        raise Error(Code.INVALID_ARGUMENT, "the array has no memory: it was freed, or is a wrapper")
    memory.span.wait()
    return memory


def _from_cupy(array: Any) -> Memory:
    device = gpu(array.data.device_id)
    span = Span(array.data.ptr, array, device.wait_for_cupy)
    return Memory(device, span, 0, array.shape, array.strides, array.dtype)


def _from_torch(tensor: Any, access: Access) -> Memory:
    from anyshard._devices import torch_intake

    if not tensor.is_cuda or sys.modules["torch"].version.hip:
        cause = f"copies within a device need an NVIDIA GPU, and the tensor is on {tensor.device}"
        raise Error(Code.DEVICE, cause)
    tensor, dtype = torch_intake.unwrap(tensor, access)
    device = gpu(tensor.device.index)
    strides = torch_intake.byte_strides(tensor)
    span = Span(tensor.data_ptr(), tensor.detach(), _torch_waiter(device))
    return Memory(device, span, 0, tuple(tensor.shape), strides, dtype)


@cache  # One for all the tensors of a device, so that a plan waits once.
def _torch_waiter(device: Gpu) -> Callable[[], None]:
    def wait() -> None:
        device.cuda.wait(sys.modules["torch"].cuda.current_stream(device.cuda.number).cuda_stream)

    return wait


def _from_dlpack(array: Any, access: Access) -> Memory:
    kind, number = array.__dlpack_device__()
    if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        raise Error(Code.DEVICE, f"the array is on DLPack device type {kind}: not host or CUDA")
    device = gpu(int(number) if kind == dlpack.CUDA else None)

    def export() -> dlpack.Exported:
        return dlpack.export(array, cupy_calls.LEGACY_STREAM)

    def wait() -> None:
        export()  # Exporting is the protocol's only way to order one stream after another.
        device.cuda.wait(cupy_calls.LEGACY_STREAM)

    exported = export()
    if exported.is_copy and access is not Access.READ:
        raise Error(Code.INVALID_ARGUMENT, "the array exports only a copy of itself")
    # JAX arrays are immutable, but need not say so in their capsules.
    _check_access(access, exported.read_only or type(array).__module__.startswith("jax"))
    span = Span(exported.address, exported.capsule, wait)
    return Memory(device, span, 0, exported.shape, exported.strides, exported.dtype)


def _from_interface(array: Any, access: Access) -> Memory:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise Error(Code.INVALID_ARGUMENT, "masked arrays are not supported")
    address, read_only = interface["data"]
    _check_access(access, read_only)
    dtype, shape = np.dtype(interface["typestr"]), tuple(map(int, interface["shape"]))
    strides = tuple(map(int, interface.get("strides") or c_strides(shape, dtype.itemsize)))
    device = gpu(cupy_calls.number_holding(address) if address else None)
    span = Span(address or 0, array, partial(_wait_for_interface, device, array))
    return Memory(device, span, 0, shape, strides, dtype)


def _wait_for_interface(device: Gpu, array: Any) -> None:
    device.cuda.wait(array.__cuda_array_interface__.get("stream") or cupy_calls.LEGACY_STREAM)


def _check_access(access: Access, read_only: bool) -> None:
    if read_only and access is Access.WRITE:
        raise Error(Code.INVALID_ARGUMENT, "the target array is read-only")
