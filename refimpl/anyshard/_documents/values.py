"""Typed values: JSON trees that keep what plain JSON loses (spec/model.md, "Values")."""

from __future__ import annotations

import base64
import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from anyshard import _dtypes, _limits
from anyshard._documents import envelope
from anyshard._documents.envelope import Object, expect_type, invalid
from anyshard._errors import Code, Error
from anyshard._layout.integers import as_shape

_INTEGER = re.compile(r"-?(0|[1-9][0-9]*)")
_FLOAT = re.compile(r"nan|-?inf|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BASE64 = re.compile(r"([A-Za-z0-9+/]{4})*+([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?")
_TOO_MANY_DIGITS = 10**_limits.INTEGER_DIGITS


def check_text(text: str, what: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise Error(Code.INVALID_ARGUMENT, f"{what} {text!r} is not valid Unicode") from None
    return text


def check_name(name: Any, what: str) -> str:  # MOD-1
    if type(name) is str and name.isascii() and 0 < len(name) <= _limits.NAME_BYTES:
        return name
    if not isinstance(name, str) or not name:
        raise Error(Code.INVALID_ARGUMENT, f"{what} must be a non-empty string, not {name!r}")
    _limits.check(f"the length of {what}", len(check_text(name, what).encode()), _limits.NAME_BYTES)
    return name


def encode_named(values: Mapping[str, Any]) -> Object:
    if not isinstance(values, Mapping):
        raise Error(Code.INVALID_ARGUMENT, f"values come in a dict, not a {type(values).__name__}")
    encoded = {}
    for name, value in values.items():
        try:
            encoded[check_name(name, "a value's name")] = encode(value)
        except Error as error:
            error.cause = f"value {name!r}: {error.cause}"
            raise
    return encoded


def decode_named(body: Object, name: str) -> dict[str, Any]:
    """The values in the member `name` of `body`, which may be absent."""
    members: Object = envelope.optional(body, name, dict) or {}
    return {check_name(key, "a value's name"): decode(tree) for key, tree in members.items()}


def encode(value: Any, depth: int = 1) -> Any:  # MOD-7
    _limits.check("the depth of a value", depth, _limits.VALUE_DEPTH)
    if isinstance(value, np.generic):
        value = value.item()
    match value:
        case None | bool():
            return value
        case str():
            return check_text(str.__str__(value), "the string")
        case int() if abs(value) <= _limits.INTEGER:
            return int(value)
        case int() if abs(value) < _TOO_MANY_DIGITS:
            return {"int": str(int(value))}
        case int():
            raise Error(Code.LIMIT_EXCEEDED, f"an integer has over {_limits.INTEGER_DIGITS} digits")
        case float():
            return {"float": repr(float(value))}
        case bytes() | bytearray():
            return {"bytes": base64.b64encode(value).decode()}
        case list():
            return [encode(item, depth + 1) for item in value]
        case tuple():
            return {"tuple": [encode(item, depth + 1) for item in value]}
        case Mapping():
            pairs = [[encode(k, depth + 1), encode(v, depth + 1)] for k, v in value.items()]
            return {"map": pairs}
        case np.ndarray():
            data = base64.b64encode(value.tobytes()).decode()
            shape = list(as_shape(value.shape))
            return {"array": {"dtype": _dtypes.name_of(value.dtype), "shape": shape, "data": data}}
    raise Error(
        Code.INVALID_ARGUMENT,
        f"a {type(value).__name__} cannot be stored; values are made of None, bool, int, float,"
        " str, bytes, list, tuple, dict and NumPy arrays",
    )


def decode(tree: Any, depth: int = 1) -> Any:  # MOD-7
    _limits.check("the depth of a value", depth, _limits.VALUE_DEPTH)
    match tree:
        case None | bool():
            return tree
        case str():
            return check_text(tree, "the string")
        case int() if abs(tree) <= _limits.INTEGER:
            return tree
        case list():
            return [decode(item, depth + 1) for item in tree]
        case dict() if len(tree) == 1:
            ((tag, content),) = tree.items()
            return _decode_tagged(tag, content, depth)
    raise invalid("a value holds a bare number that needs a tag, or an object that is not one tag")


def same(first: Any, second: Any) -> bool:
    """Equality by type and bits: NaN equals NaN, 1 is not 1.0, and a dict's order is no matter."""
    # From depth 0, since the dict around named values is no part of their nesting (LIM-1).
    return bool(_canonical(encode(first, 0)) == _canonical(encode(second, 0)))


def _decode_tagged(tag: str, content: Any, depth: int) -> Any:
    match tag:
        case "int":
            digits = envelope.expect_pattern(content, _INTEGER, "a tagged int")
            _limits.check("an integer's digits", len(digits.lstrip("-")), _limits.INTEGER_DIGITS)
            return int(digits)
        case "float" if content == "nan":
            return math.nan  # One object, so that a map cannot have it as a key twice (MOD-7).
        case "float":
            return float(envelope.expect_pattern(content, _FLOAT, "a tagged float"))
        case "bytes":
            return _decode_bytes(content)
        case "tuple":
            return tuple(decode(item, depth + 1) for item in expect_type(content, list, "a tuple"))
        case "map":
            return _decode_map(expect_type(content, list, "a map"), depth)
        case "array":
            return _decode_array(expect_type(content, dict, "an array value"))
    raise invalid(f"a value has the unknown tag {tag!r}")


def _decode_bytes(content: Any) -> bytes:
    return base64.b64decode(envelope.expect_pattern(content, _BASE64, "base64 data"))


def _decode_map(pairs: list[Any], depth: int) -> dict[Any, Any]:
    if not all(type(pair) is list and len(pair) == 2 for pair in pairs):
        raise invalid("a map must be an array of [key, value] pairs")
    keys = [decode(key, depth + 1) for key, _ in pairs]
    try:  # Numbers hash alike in every process, so keys can be chosen to make a dict quadratic.
        alike = max(Counter(map(hash, keys)).values(), default=0)
    except TypeError:
        raise invalid("a map's key holds a list, a map or an array") from None
    _limits.check("the number of a map's keys with one hash", alike, _limits.KEYS_WITH_ONE_HASH)
    decoded = {key: decode(value, depth + 1) for key, (_, value) in zip(keys, pairs, strict=True)}
    if len(decoded) < len(pairs):
        raise invalid("a map has two equal keys")
    return decoded


def _decode_array(body: Object) -> _dtypes.Array:
    envelope.expect_only(body, {"dtype", "shape", "data"}, "an array value")
    dtype = parse_dtype(body)
    shape = as_shape(envelope.member(body, "shape", list))
    data = _decode_bytes(body.get("data"))
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise invalid(f"an array value of shape {shape} and dtype {dtype} has {len(data)} bytes")
    return np.frombuffer(bytearray(data), dtype).reshape(shape)


def parse_dtype(body: Object) -> _dtypes.DType:
    return _dtypes.named(envelope.member(body, "dtype", str))


def _canonical(tree: Any) -> str:
    match tree:
        case list():
            return f"[{','.join(map(_canonical, tree))}]"
        case {"map": pairs}:
            return f"{{{','.join(sorted(map(_canonical, pairs)))}}}"
        case {"tuple": items}:
            return f"({_canonical(items)})"
    return repr(tree)
