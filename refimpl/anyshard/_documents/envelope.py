"""Strict JSON, and the Zarr group that wraps every document (spec/storage.md, "Documents")."""

from __future__ import annotations

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from anyshard import _limits
from anyshard._errors import Code, Error

T = TypeVar("T")
Object = dict[str, Any]

LFS_POINTER = b"version https://git-lfs"
IS_LFS_POINTER = "it is a Git LFS pointer; fetch the file itself with `git lfs pull`"

_COMMENT = ("//", "/*", "#")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_ENCODER = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, allow_nan=False, separators=(",", ":")
)
_KINDS = {
    dict: "an object",
    list: "an array",
    str: "a string",
    int: "an integer",
    bool: "a boolean",
}


def invalid(cause: str) -> Error:
    return Error(Code.INVALID_DOCUMENT, cause)


@contextmanager
def parsing(file: str) -> Iterator[None]:
    """Blame `file`. What would be a bad argument from a caller is a bad document here."""
    try:
        yield
    except Error as error:
        error.file = error.file or file
        if error.code == Code.INVALID_ARGUMENT:
            error.code = Code.INVALID_DOCUMENT
        raise


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def check_digest(data: bytes, expected: str) -> None:
    if (found := sha256(data)) != expected:  # CORE-2
        if data.startswith(LFS_POINTER):
            raise Error(Code.CORRUPT, IS_LFS_POINTER)
        raise Error(
            Code.CORRUPT,
            f"damaged or from another save: its SHA-256 starts {found[:12]}, not {expected[:12]}",
        )


def dump_json(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def parse_json(data: bytes) -> Any:  # DOC-1
    try:
        return json.loads(data.decode(), object_pairs_hook=_object, parse_constant=_constant)
    except RecursionError:
        raise Error(Code.LIMIT_EXCEEDED, "the JSON is nested too deeply") from None
    except ValueError as error:
        if data.startswith(LFS_POINTER):
            raise invalid(IS_LFS_POINTER) from None
        if type(error) is ValueError:  # LIM-1: it is JSON, but too long for int().
            raise Error(Code.LIMIT_EXCEEDED, "an integer has thousands of digits") from None
        if isinstance(error, json.JSONDecodeError) and error.doc.startswith(_COMMENT, error.pos):
            raise invalid(f"not valid JSON: line {error.lineno} has a comment") from None
        raise invalid(f"not valid JSON: {error}") from None


def wrap(kind: str, body: Object) -> bytes:
    attributes = {"anyshard": {"document": kind, **body}}
    data = dump_json({"zarr_format": 3, "node_type": "group", "attributes": attributes})
    _limits.check(f"the size of the {kind}", len(data), _limits.DOCUMENT_BYTES)
    return data


def unwrap(data: bytes, kind: str) -> Object:
    return body_of(parse_json(data), kind)


def body_of(group: Any, kind: str) -> Object:  # DOC-2
    expect_type(group, dict, "the document")
    if member(group, "zarr_format", int) != 3 or group.get("node_type") != "group":
        raise invalid("not a Zarr v3 group")
    body: Object = member(member(group, "attributes", dict), "anyshard", dict)
    if body.get("document") != kind:
        raise invalid(f"expected a {kind} document, not {body.get('document')!r}")
    return body


def expect_type(value: Any, kind: type[T], what: str) -> T:  # DOC-2
    if type(value) is not kind:
        raise invalid(f"{what} must be {_KINDS[kind]}, not {_short(value)}")
    return value


def member(body: Object, name: str, kind: type[T]) -> T:
    value = body.get(name)
    if type(value) is kind:
        return value
    if name not in body:
        raise invalid(f"{name!r} is missing")
    return expect_type(value, kind, repr(name))


def optional(body: Object, name: str, kind: type[T]) -> T | None:
    return expect_type(body[name], kind, repr(name)) if name in body else None


def list_of(body: Object, name: str, kind: type[T], *, required: bool = False) -> list[T]:
    items: list[Any] = member(body, name, list) if required or name in body else []
    if not set(map(type, items)) <= {kind}:
        for item in items:
            expect_type(item, kind, f"each item of {name!r}")
    return items


def count(value: Any, what: str, least: int = 0, limit: int = _limits.INTEGER) -> int:
    number = expect_type(value, int, what)
    if number < least:
        raise invalid(f"{what} must be at least {least}, not {number}")
    _limits.check(what, number, limit)
    return number


def digest(value: Any, what: str) -> str:
    return expect_pattern(value, _SHA256, what)


def expect_pattern(value: Any, pattern: re.Pattern[str], what: str) -> str:
    text = expect_type(value, str, what)
    if not pattern.fullmatch(text):
        raise invalid(f"{what} is {_short(text)}, which does not match {pattern.pattern}")
    return text


def entry(table: Sequence[T], number: Any, what: str) -> T:
    if not 0 <= expect_type(number, int, what) < len(table):  # DOC-3
        raise invalid(f"there is no {what} number {_short(number)}")
    return table[int(number)]


def expect_only(body: Object, names: set[str], what: str) -> None:
    if strangers := body.keys() - names:  # DOC-2
        raise invalid(f"{what} takes no {min(strangers)!r}; it has {', '.join(sorted(names))}")


def _short(value: Any) -> str:
    text = _KINDS[type(value)] if type(value) in (dict, list) else repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def _object(pairs: list[tuple[str, Any]]) -> Object:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise invalid(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} repeats")
    return members


def _constant(name: str) -> None:
    raise invalid(f"not valid JSON: {name} is no JSON number")
