"""Read a DLPack capsule. CuPy's reader refuses float8, and bfloat16 too before version 14."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from anyshard import _dtypes
from anyshard._errors import Code, Error
from anyshard._layout.integers import Shape, c_strides

CUDA, CUDA_MANAGED = 2, 13

_READ_ONLY, _IS_COPIED = 1, 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BYTE_TYPES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}

# Prototypes of our own: the attributes of `ctypes.pythonapi` are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLVersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


class Exported(NamedTuple):
    capsule: object  # never marked as used, so it frees the export when it goes
    address: int
    shape: Shape
    strides: tuple[int, ...]
    dtype: _dtypes.DType
    read_only: bool
    is_copy: bool


def export(array: Any, stream: int) -> Exported:
    """The array, which is ready for work on `stream`."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:  # The producer is older than DLPack 1.0.
        capsule = array.__dlpack__(stream=stream)
    name, flags = _capsule_name(capsule), 0
    if name == b"dltensor":
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, name))
    else:
        versioned = _DLVersionedTensor.from_address(
            _capsule_pointer(capsule, b"dltensor_versioned")
        )
        if versioned.version[0] != 1:
            raise Error(Code.INVALID_ARGUMENT, f"DLPack {versioned.version[0]} is not supported")
        tensor, flags = versioned.tensor, versioned.flags
    dtype = _dtype_of(tensor)
    shape = tuple([tensor.shape[dim] for dim in range(tensor.ndim)])
    strides = c_strides(shape, dtype.itemsize)
    if tensor.strides:
        strides = tuple([tensor.strides[dim] * dtype.itemsize for dim in range(tensor.ndim)])
    address = tensor.data + tensor.byte_offset
    return Exported(
        capsule, address, shape, strides, dtype, bool(flags & _READ_ONLY), bool(flags & _IS_COPIED)
    )


def _dtype_of(tensor: _DLTensor) -> _dtypes.DType:
    if tensor.lanes == 1 and tensor.code in _KINDS:
        return _dtypes.named(f"{_KINDS[tensor.code]}{tensor.bits}")
    if (tensor.lanes, tensor.bits) == (1, 8) and tensor.code in _BYTE_TYPES:
        return _dtypes.named(_BYTE_TYPES[tensor.code])
    cause = f"DLPack type {tensor.code}, of {tensor.lanes} x {tensor.bits} bits, is not supported"
    raise Error(Code.INVALID_ARGUMENT, cause)
