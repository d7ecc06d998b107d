"""Integer arguments and arithmetic that every part of a layout needs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

from anyshard import _limits
from anyshard._errors import Code, Error

Shape = tuple[int, ...]


def integer(value: Any, what: str, least: int = 0, code: Code = Code.INVALID_LAYOUT) -> int:
    """`value` as a plain int of at least `least`. NumPy integers pass; floats and bools do not."""
    if type(value) is int and least <= value <= _limits.INTEGER:
        return value
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise Error(code, what + f" must be an integer, not {value!r}")
    value = int(value)
    _limits.check(what, abs(value), _limits.INTEGER)
    if value < least:
        raise Error(code, what + f" must be at least {least}, not {value}")
    return int(value)


def integers(values: Any, what: str, code: Code = Code.INVALID_LAYOUT) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise Error(code, f"{what} must be a sequence of integers, not {values!r}")
    return tuple([integer(value, what, code=code) for value in values])


def as_shape(values: Any) -> Shape:
    # Models repeat a few shapes. Only plain ints may hit the cache, where True would equal 1.
    if isinstance(values, (list, tuple)) and set(map(type, values)) <= {int}:
        return _known_shape(tuple(values))
    return _checked_shape(values)


def _checked_shape(values: Any) -> Shape:
    shape = integers(values, "a shape", Code.INVALID_ARGUMENT)
    _limits.check("the number of dimensions", len(shape), _limits.DIMENSIONS)
    _limits.check("the number of elements", math.prod(filter(None, shape)), _limits.INTEGER)
    return shape


_known_shape = lru_cache(maxsize=4096)(_checked_shape)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def c_strides(shape: Sequence[int], itemsize: int = 1) -> tuple[int, ...]:
    strides = [itemsize] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return tuple(strides)


def unravel(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    """The index of a C-order position. The position one past the end gives (shape[0], 0, ...)."""
    index = []
    for stride in c_strides(shape):
        digit, position = divmod(position, stride)
        index.append(digit)
    return tuple(index)
