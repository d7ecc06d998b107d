"""The attributes that say where in its pytree each thing lay.

They hold no content, and one that does not parse counts as absent. What a delta inherits has the
attributes of the base, whose tree may be another, so a delta repeats all its notes in a value.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from anyshard import _dtypes
from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._documents.routes import Route
from anyshard._documents.tags import KEY_IMPLEMENTATION, LEAF, OTHER_LEAVES
from anyshard._formats.orbax.naming import MOST_KEYS, LeafPath

_EMPTY_NODES: tuple[Any, ...] = (None, {}, [], ())


class LeafNote(NamedTuple):
    """A tensor's route, whose keys from `start` to `stop` spelled `name` or its parameter's."""

    name: str
    route: Route
    start: int
    stop: int

    @classmethod
    def decoded(cls, note: Any) -> LeafNote | None:
        match note:
            case [str(name), steps, int(start), int(stop)] if 0 <= start <= stop:
                route = _decoded(steps)
                return None if route is None else cls(name, route, start, stop)
        return None

    def encoded(self) -> list[Any]:
        return [self.name, _encoded(self.route), self.start, self.stop]


def leaf_notes(catalog: Catalog) -> dict[str, LeafNote]:
    """By the name of each tensor that has one."""
    notes = {name: LeafNote.decoded(i.attributes.get(LEAF)) for name, i in catalog.tensors.items()}
    repeated = filter(None, map(LeafNote.decoded, _listed(catalog)))
    notes |= {note.name: note for note in repeated if note.name in notes}
    return {name: note for name, note in notes.items() if note}


def key_implementation(info: TensorInfo) -> str | None:
    """None unless it holds the data of typed PRNG keys."""
    return name if isinstance(name := info.attributes.get(KEY_IMPLEMENTATION), str) else None


def note_on_leaf(route: Route, kind: Any) -> list[Any]:
    """`kind` is an empty node, the dtype of an array that is kept as a number, or else ""."""
    return [_encoded(route), kind]


def other_leaves(catalog: Catalog) -> Iterator[tuple[Route, Any]]:
    """What `note_on_leaf` was given, for each leaf that is no tensor."""
    for note in _listed(catalog):
        match note:
            case [steps, str() | None | dict() | list() | tuple() as kind]:
                route = _decoded(steps)
                if route is not None and kind in (*_EMPTY_NODES, "", *_dtypes.NAMES):
                    yield route, kind


def path_of(route: Route) -> LeafPath:
    return tuple([str(key) for _, key in route])


def through_dicts(keys: Iterable[str]) -> Route:
    return [("dict", key) for key in keys]


def _listed(catalog: Catalog) -> list[Any]:
    places = [catalog.values, *(info.attributes for info in catalog.tensors.values())]
    return next((own for place in places if isinstance(own := place.get(OTHER_LEAVES), list)), [])


def _encoded(route: Route) -> list[Any]:
    return [key if kind == "dict" else [kind, key] for kind, key in route]


def _decoded(steps: Any) -> Route | None:
    if not isinstance(steps, list) or len(steps) > MOST_KEYS:
        return None
    route: list[tuple[str, Any]] = []
    for step in steps:
        match step:
            case str() | int():
                route.append(("dict", step))
            case [str("list" | "tuple" as kind), index] if type(index) is int and index >= 0:
                route.append((kind, index))
            case _:
                return None
    return route
