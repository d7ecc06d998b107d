"""The attributes that say where in its pytree each thing lay.

They hold no content, so one that a transform or a delta has outdated can do no harm. One that
does not parse counts as absent.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from anyshard import _dtypes
from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._documents.routes import Route, is_route
from anyshard._documents.tags import LEAF, OTHER_LEAVES
from anyshard._formats.orbax.naming import MOST_KEYS, LeafPath

_EMPTY_NODES: tuple[Any, ...] = (None, {}, [], ())


class LeafNote(NamedTuple):
    """A tensor's route, whose keys from `start` to `stop` spelled `name` or its parameter's."""

    name: str
    route: Route
    start: int
    stop: int

    @classmethod
    def of(cls, info: TensorInfo) -> LeafNote | None:
        match info.attributes.get(LEAF):
            case [str(name), steps, int(start), int(stop)] if 0 <= start <= stop:
                route = _decoded(steps)
                return None if route is None else cls(name, route, start, stop)
        return None

    def encoded(self) -> list[Any]:
        return [self.name, _encoded(self.route), self.start, self.stop]


def note_on_leaf(route: Route, kind: Any) -> list[Any]:
    """`kind` is an empty node, the dtype of an array that is kept as a number, or else ""."""
    return [_encoded(route), kind]


def other_leaves(catalog: Catalog) -> Iterator[tuple[Route, Any]]:
    """What `note_on_leaf` was given, for each leaf that is no tensor."""
    noted = [info.attributes.get(OTHER_LEAVES) for info in catalog.tensors.values()]
    notes = next(filter(None, noted), catalog.values.get(OTHER_LEAVES))
    for note in notes if isinstance(notes, list) else ():
        match note:
            case [steps, str() | None | dict() | list() | tuple() as kind]:
                route = _decoded(steps)
                if route is not None and kind in (*_EMPTY_NODES, "", *_dtypes.NAMES):
                    yield route, kind


def path_of(route: Route) -> LeafPath:
    return tuple([str(key) for _, key in route])


def through_dicts(keys: Iterable[str]) -> Route:
    return [("dict", key) for key in keys]


def _encoded(route: Route) -> list[Any]:
    return [key if kind == "dict" else [kind, key] for kind, key in route]


def _decoded(steps: Any) -> Route | None:
    if not isinstance(steps, list) or len(steps) > MOST_KEYS:
        return None
    route: Any = [tuple(step) if isinstance(step, list) else ("dict", step) for step in steps]
    return route if is_route(route) else None
