"""What a pickle's classes and objects become here: records of a name and of data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from anyshard._sources.problems import malformed

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function that a pickle names. It is never imported."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False, slots=True)
class Instance:
    """A call that a pickle asks for, and what it then puts in the result. It is never made."""

    kind: Global
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)


class Call(NamedTuple):
    """For writing only: a call of a function, where an Instance is a new object of a class."""

    function: Global
    args: tuple[Any, ...]


def expect(value: Any, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        found = value.kind if isinstance(value, Instance) else type(value).__name__
        raise malformed(f"{what} is {found}, where {kind.__name__} was expected")
    return value


def get(holder: Any, name: str, kind: type[T]) -> T:
    """An entry of a dict, or an attribute of an Instance."""
    fields = holder.state if isinstance(holder, Instance) else holder
    if not isinstance(fields, dict) or name not in fields:
        raise malformed(f"{name!r} is missing")
    return expect(fields[name], kind, repr(name))


def get_all(holder: Any, name: str, kind: type[T]) -> list[T]:
    return [expect(item, kind, f"an item of {name!r}") for item in get(holder, name, list)]


def get_count(holder: Any, name: str) -> int:
    return expect_count(get(holder, name, object), repr(name))


def expect_count(value: Any, what: str) -> int:
    if not 0 <= expect(value, int, what) < 2**63:
        raise malformed(f"{what} is negative or too large")
    return int(value)


def expect_counts(value: Any, what: str) -> tuple[int, ...]:
    items = value if isinstance(value, list) else expect(value, tuple, what)
    if len(items) > 64:
        raise malformed(f"{what} has {len(items):,} dimensions")
    return tuple([expect_count(item, what) for item in items])
