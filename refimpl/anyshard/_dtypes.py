"""The format's data types, and the Zarr types that carry them."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyshard._errors import Code, Error

DType = np.dtype[Any]
Array = NDArray[Any]

_STOCK = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_CARRIED = (
    *("bfloat16", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn"),
    *("float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)

NAMES = (*_STOCK, *_CARRIED)
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


@cache
def named(name: str) -> DType:
    if name in _STOCK:
        return np.dtype(name)
    if name not in _CARRIED:  # MOD-2
        raise _unsupported(name)
    import ml_dtypes  # Takes longer than the rest of anyshard's imports together.

    scalar_type: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar_type)


@cache  # `dtype.name` takes microseconds, and this is asked once per tensor.
def name_of(dtype: DType) -> str:
    if not dtype.isnative or named(dtype.name) != dtype:
        raise _unsupported(str(dtype))
    return dtype.name


def spelled(given: object) -> str | None:
    """The name of a dtype that is given as text, or as any library's type. None if it is none."""
    name = getattr(given, "__name__", None) or str(given).strip().lower().removeprefix("torch.")
    name = _SHORT_NAMES.get(name, name)
    return name if name in NAMES else None


def carrier_of(dtype: DType) -> str:
    """The Zarr data type that stores `dtype`: stock readers open neither bfloat16 nor float8."""
    name = name_of(dtype)
    return name if name in _STOCK else f"uint{8 * dtype.itemsize}"


def _unsupported(name: str) -> Error:
    return Error(Code.INVALID_ARGUMENT, f"dtype {name!r:.80} is not one of {', '.join(NAMES)}")
