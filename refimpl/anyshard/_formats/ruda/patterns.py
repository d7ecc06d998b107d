"""Patterns that describe a record once, to recognise it, to read it and to write it.

A list stands for an array, a dict for a map, and a number or None for itself. A record's content
is its Columns. They are handled whole, since a rank may list thousands of parameters.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anyshard._documents.envelope import invalid
from anyshard._formats.ruda.wire import id_text, parse_id

# By a field's name, its value for each parameter id. One of the whole record is under None.
Columns = dict[str, dict[Any, Any]]

_MISFIT = -math.inf


@dataclass(frozen=True)
class Field:
    """If a record has a field in several places, they must agree."""

    name: str
    kinds: tuple[type, ...] = ()  # any, by default
    parse: Callable[[Any], Any] | None = None
    show: Callable[[Any], Any] | None = None


class Each:
    """An array with a row for each parameter that has the row's fields, and the given ones."""

    def __init__(self, row: Any, **given: Any) -> None:
        self.row, self.given = row, given


class Lone(Each):
    """A row by itself."""


class ById:
    """A map from ids to rows, each of the first of these kinds that suits it."""

    def __init__(self, *kinds: Each) -> None:
        self.kinds = kinds


class ByGroup(Each):
    """An array with one such map for each parameter group."""


ID, ID_TEXT = Field("id", (int,)), Field("id", (str,), parse_id, id_text)


def evidence(pattern: Any, value: Any) -> float:
    """Above 0 if `value` has the outline and is not too empty to tell. Below, if it has not."""
    match pattern:
        case Field(kinds=kinds):
            return 0 if not kinds or type(value) in kinds else _MISFIT
        case list() if type(value) is tuple and len(value) == len(pattern):
            return sum(map(evidence, pattern, value))
        case dict() if type(value) is dict and pattern.keys() <= value.keys():
            found = 1 + sum(evidence(each, value[key]) for key, each in pattern.items())
            return found if len(value) == len(pattern) or len(pattern) > 2 else _MISFIT
        case Lone():
            return 1 + evidence(pattern.row, value)
        case ByGroup() if type(value) is tuple:
            return sum(evidence(ById(pattern), each) for each in value)
        case Each() if type(value) is tuple:
            return _of_rows([pattern], value)
        case ById() if type(value) is dict:
            return _of_rows(pattern.kinds, list(value.values()))
    return 0 if type(pattern) is type(value) is not dict else _MISFIT


def _of_rows(kinds: Sequence[Each], rows: Sequence[Any]) -> float:
    """Either end will do, so that a damaged row leaves a record known for what it is."""
    fits = (evidence(each.row, row) >= 0 for row in (*rows[:1], *rows[-1:]) for each in kinds)
    return 0 if not rows else 1 if any(fits) else _MISFIT


def read(pattern: Any, value: Any, into: Columns) -> None:
    for name, (found,) in _split(pattern, [value], into):
        bind(into, name, {None: found})


def bind(into: Columns, name: str, column: dict[Any, Any], who: str = "it gives") -> None:
    known = into.setdefault(name, {})
    for number in known.keys() & column.keys() if known != column else ():
        if known[number] != column[number]:
            whose = "" if number is None else f" of parameter {id_text(number)}"
            both = f"{known[number]!r:.80} and {column[number]!r:.80}"
            raise invalid(f"{who} both {both} as the {name}{whose}")
    known |= column


def _read_rows(kind: Each, rows: Sequence[Any], ids: Sequence[int], into: Columns) -> None:
    """With no `ids`, the rows have theirs in them."""
    found = list(_split(kind.row, rows, into)) if rows else []
    ids = ids or dict(found).get(ID.name, ())
    if len(set(ids)) < len(ids) or min(ids, default=0) < 0:
        raise invalid("it lists a parameter twice, or one with a negative id")
    given = [(name, [value] * len(ids)) for name, value in kind.given.items()]
    for name, column in (*found, *given, (ID.name, ids)):
        bind(into, name, dict(zip(ids, column, strict=True)))


def _split(pattern: Any, values: Sequence[Any], into: Columns) -> Iterator[tuple[str, Any]]:
    """Each field's name, with its value in each of `values`. Rows go straight `into` columns."""
    match pattern:
        case Field(name, kinds, parse):
            _expect(values, kinds, f"a {name}")
            try:  # Few of them differ.
                parsed = {value: parse(value) for value in set(values)} if parse else {}
            except TypeError:
                raise invalid(f"a {name} holds what is not a number") from None
            yield name, list(map(parsed.get, values)) if parse else values
        case list():
            _expect(values, (tuple,), f"{len(pattern)} fields", len(pattern))
            for inner, column in zip(pattern, zip(*values, strict=True), strict=True):
                yield from _split(inner, column, into)
        case dict():
            _expect(values, (dict,), f"the fields {[*pattern]}", len(pattern))
            if unknown := set().union(*values) - pattern.keys():
                raise invalid(f"it has the unknown field {unknown.pop()!r:.80}")
            for key, inner in pattern.items():
                yield from _split(inner, [value[key] for value in values], into)
        case ByGroup():
            yield "group_count", [len(values[0])]
            for group, value in enumerate(values[0]):
                read(ById(Each(pattern.row, group=group)), value, into)
        case Each():
            _expect(values, (tuple,), "a list")
            _read_rows(pattern, values if type(pattern) is Lone else values[0], (), into)
        case ById(kinds=kinds):
            _expect(values, (dict,), "a map by id")
            _expect(list(rest := values[0]), (str,), "an id")
            for kind in kinds:
                is_last = kind is kinds[-1]
                own = {k: v for k, v in rest.items() if is_last or evidence(kind.row, v) >= 0}
                _read_rows(kind, list(own.values()), list(map(parse_id, own)), into)
                rest = {key: row for key, row in rest.items() if key not in own}
        case _ if values.count(pattern) < len(values):
            odd = next(value for value in values if value != pattern)
            version = f"it has version {odd!r:.80}, and ruda has only 1"
            raise invalid(version if pattern else "a state has not just one variant")


def _expect(values: Sequence[Any], kinds: tuple[type, ...], what: str, length: int = 0) -> None:
    is_typed = not kinds or set(map(type, values)) <= set(kinds)
    if not is_typed or (length and set(map(len, values)) != {length}):
        odd = next(v for v in values if type(v) not in kinds or (length and len(v) != length))
        raise invalid(f"expected {what}, and found {[*odd] if type(odd) is dict else odd!r:.300}")


def write(pattern: Any, columns: Mapping[str, Any], ids: Sequence[Any] = (None,)) -> list[Any]:
    """The pattern's value for each of `ids`. The column of ids is in the order to write."""
    match pattern:
        case Field(name, _, _, show):
            values = map(columns[name].__getitem__, ids)
            return list(map(show, values) if show else values)
        case list():
            return list(zip(*(write(each, columns, ids) for each in pattern), strict=True))
        case dict():
            return list(map(dict, write(list(map(list, pattern.items())), columns, ids)))
        case ByGroup():
            groups = range(columns["group_count"][None])
            return write([ById(Each(pattern.row, group=group)) for group in groups], columns)
        case Each():
            rows = write(pattern.row, columns, _chosen(pattern, columns))
            return (rows or [None]) if type(pattern) is Lone else [rows]
        case ById(kinds=kinds):
            pairs = (write([ID_TEXT, k.row], columns, _chosen(k, columns)) for k in kinds[::-1])
            return [{text: row for each in pairs for text, row in each}]
    return [pattern] * len(ids)


def _chosen(kind: Each, columns: Mapping[str, Any]) -> list[int]:
    ids = list(columns[ID.name])
    for name, value in kind.given.items():
        ids = [number for number in ids if columns[name].get(number) == value]
    for name in fields_in(kind.row):
        ids = list(filter(columns[name].__contains__, ids))
    return ids


def fields_in(pattern: Any) -> set[str]:
    match pattern:
        case [*inner] | ById(kinds=[*inner]):
            return set().union(*map(fields_in, inner))
        case dict() | Each():
            return fields_in([*pattern.values()] if isinstance(pattern, dict) else pattern.row)
    return {pattern.name} if isinstance(pattern, Field) else set()
