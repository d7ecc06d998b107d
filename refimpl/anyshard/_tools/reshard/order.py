"""Deal owned tensors to ranks in turn, as boostr's ZeRO does, in an order that the user gives."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from anyshard._documents.catalog import Catalog, Explicit, TensorInfo
from anyshard._documents.conventions import quantized_weight_of
from anyshard._documents.tags import DEALT
from anyshard._errors import Code, Error, list_some, option
from anyshard._layout.layout import Layout, interned
from anyshard._layout.steps import Own
from anyshard._sources.problems import refused, report
from anyshard._storage.locations import Location, local_path
from anyshard._storage.typed_files import parse_typed_json, read_typed

OrderChoice = Location | Iterable[str]

_ORDER = option("order")


def order_of(choice: OrderChoice) -> list[str]:
    """A file has a JSON list of names, or one name to a line."""
    if isinstance(choice, str | os.PathLike):
        path = local_path(choice)
        try:
            text = read_typed(path)
            is_json = text.lstrip().startswith(("[", "{"))
            names = parse_typed_json(text.encode()) if is_json else _lines(text)
        except Error as error:
            raise Error(Code.INVALID_ARGUMENT, error.cause, file=path) from None
    else:
        names = list(choice) if isinstance(choice, Iterable) else choice
    is_ordered = type(names) is list and not isinstance(choice, set | frozenset)
    if not (is_ordered and all(isinstance(name, str) for name in names)):
        raise refused(_ORDER + f" takes a list of parameters' names, not {names!r:.80}")
    return list(names)


def _lines(text: str) -> list[str]:
    return list(filter(None, map(str.strip, text.splitlines())))


class Dealer:
    """Rank `i % ranks` owns the i-th parameter, with its state."""

    def __init__(self, order: Sequence[str], catalog: Catalog) -> None:
        self._catalog, self._has_dealt = catalog, False
        names = [catalog.names_of(name)[0] for name in order]
        if twice := [repr(name) for name, count in Counter(names).items() if count > 1]:
            raise refused(_ORDER + f" has {list_some(twice, 3)} twice, perhaps by a tied name")
        self._turns = {name: turn for turn, name in enumerate(names)}

    def saved_layout(self, info: TensorInfo) -> Layout | Explicit | None:
        """With its owner, which must be the one that the order gives. One rank owns everything."""
        layout, seat = info.layout, _seat(info.layout)
        match info.attributes.get(DEALT):
            case (int(rank), int(ranks)) if ranks > 0 and isinstance(layout, Layout):
                seat = rank, ranks  # The job's own, even if a reshard has chosen another since.
                layout = layout if layout.steps else layout.own(tuple(layout.mesh.axes), 0)
        if seat is not None and (turn := self._turn(info)) % seat[1] != seat[0]:
            cause = f" contradicts the checkpoint: name number {turn + 1} goes to rank"
            cause += f" {turn % seat[1]} of {seat[1]}, and rank {seat[0]} owned this. List every"
            raise refused(_ORDER + f"{cause} parameter as the model made them, frozen ones too")
        return layout

    def dealt(self, info: TensorInfo) -> TensorInfo:
        """It is marked, so that an export can tell this owner from a guess."""
        if not isinstance(info.layout, Layout) or (seat := _seat(info.layout)) is None:
            return info
        self._has_dealt, rank = True, self._turn(info) % seat[1]
        steps = [Own(s.axes, (rank,)) if isinstance(s, Own) else s for s in info.layout.steps]
        attributes = {**info.attributes, DEALT: (rank, seat[1])}
        layout = interned(Layout(info.layout.mesh, steps))
        return replace(info, layout=layout, attributes=attributes)

    def report_idle(self) -> None:
        """The saved owners cannot show every mistake: one rank's show none."""
        if not self._has_dealt:
            report(_ORDER + " changes nothing, as no tensor belongs to one rank alone")
            return
        infos = self._catalog.tensors.values()
        units = set(map(self._unit, infos))
        weights = (self._unit(info) for info in infos if info.role == "parameter")
        if absent := list_some((repr(name) for name in weights if name not in self._turns), 3):
            report(_ORDER + f" lacks {absent}; a frozen parameter takes its turn too")
        if others := list_some((repr(name) for name in self._turns if name not in units), 3):
            report(_ORDER + f" has {others}, which the checkpoint lacks; each still takes a turn")

    def _unit(self, info: TensorInfo) -> str:
        name = self._catalog.names_of(info.parameter or info.name)[0]
        return name if name in self._turns else quantized_weight_of(info) or name

    def _turn(self, info: TensorInfo) -> int:
        if (unit := self._unit(info)) not in self._turns:
            raise refused("one rank owns it, and " + _ORDER + f" lacks {unit!r}")
        return self._turns[unit]


def _seat(layout: Layout | Explicit | None) -> tuple[int, int] | None:
    """Its one owner, and the number of ranks that it could have had."""
    if isinstance(layout, Layout):
        match [step for step in layout.steps if isinstance(step, Own)]:
            case [Own(axes=axes, indices=(rank,))]:
                return rank, layout.mesh._size_of(axes)
    return None
