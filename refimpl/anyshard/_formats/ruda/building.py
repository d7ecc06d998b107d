"""For an export: the columns of each rank's records, with Payloads in place of tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anyshard._documents.catalog import Catalog, Optimizer, TensorInfo
from anyshard._documents.conventions import Accumulation
from anyshard._documents.tags import MASTER_SLOT
from anyshard._errors import Code, Error, blame, option
from anyshard._formats.ruda import containers as table
from anyshard._formats.ruda import patterns
from anyshard._formats.ruda.containers import TABLE
from anyshard._formats.ruda.placing import Placed, Standing, as_box, as_flat, is_flat, standing
from anyshard._formats.ruda.records import fits_in
from anyshard._formats.ruda.states import STEP, TEMPLATE, VELOCITY, build_state, template_of
from anyshard._formats.ruda.wire import CODES, FLOATS, PACKED, filled, id_text
from anyshard._formats.ruda.writing import CONVERTED, EXACT, WIDENED, Payload
from anyshard._layout.layout import Layout
from anyshard._layout.region import Region, whole
from anyshard._layout.steps import Own, Split
from anyshard._sources.problems import refused, report
from anyshard._sources.source import Source, read_whole


@dataclass
class Context:
    """What all of an export's records share."""

    source: Source
    catalog: Catalog
    by_id: Mapping[int, list[Placed]]
    sharded: set[int]  # the ids that a flat record lists
    cut: set[int]  # those that came in partitions
    own_ids: list[dict[int, int]]
    gradient_dtype: str
    written: set[str] = field(default_factory=set)


@dataclass(slots=True)
class _Row:
    """What is the same on all ranks of one parameter in one record."""

    placed: Placed
    layout: Layout
    slots: dict[str, TensorInfo] = field(default_factory=dict)
    scalars: dict[str, Any] = field(default_factory=dict)
    template: Any = None
    working: str | None = None
    gradient: TensorInfo | None = None
    group: int = 0
    use_muon: bool = False
    axis: int | None = None
    owner: int | None = None


def _payload(info: TensorInfo, row: _Row, at: Standing, precision: str) -> Payload:
    if info.shape == row.placed.shape:
        return Payload(info, at.region, at.local_shape, precision)
    if at.local_shape != row.placed.shape or is_flat(row.layout):
        cause = f"ruda needs it in its parameter's shape, {row.placed.shape}, and not {info.shape}"
        raise refused(cause, info.name)
    return Payload(info, whole(info.shape), info.shape, precision)


def _state(row: _Row, at: Standing) -> Any:
    leaves: dict[Any, Any] = dict(row.scalars)
    for slot, info in row.slots.items():
        leaves[slot] = _payload(info, row, at, CONVERTED)
        if TEMPLATE in leaves:
            leaves[slot,] = [CODES[info.dtype.name], _payload(info, row, at, WIDENED)]
    with blame(tensor=row.placed.names[0]):
        return build_state(row.template, leaves)


def _lengths(row: _Row, at: Standing) -> list[int]:
    ranks = row.layout.mesh.ranks or range(row.layout.mesh.size)
    found = filter(None, (standing(row.placed.shape, row.layout, rank) for rank in ranks))
    return [n for _, n in sorted({x.rank: x.local_shape[row.axis or 0] for x in found}.items())]


# How each field follows from a parameter and a rank's part of it. None leaves it out.
_FIELDS: dict[str, Callable[[_Row, Standing], Any]] = {
    "shape": lambda row, at: at.shape if row.axis is None else row.placed.shape,
    "local_shape": lambda row, at: at.local_shape,
    "length": lambda row, at: at.local_shape[0],
    "rank": lambda row, at: at.rank,
    "world": lambda row, at: at.world,
    "axis": lambda row, at: row.axis,
    "lengths": lambda row, at: None if row.axis is None else _lengths(row, at),
    "dtype": lambda row, at: row.placed.dtype,
    "trainable": lambda row, at: row.placed.trainable is not False,
    "is_listed": lambda row, at: True,
    "is_packed": lambda row, at: not row.placed.is_float,
    "value": lambda row, at: row.placed.info and _payload(row.placed.info, row, at, CONVERTED),
    "exact": lambda row, at: row.placed.info and _payload(row.placed.info, row, at, EXACT),
    "state": lambda row, at: row.template and _state(row, at),
    "master": lambda row, at: _state(row, at)[0] if MASTER_SLOT in row.slots else None,
    "inner": lambda row, at: _state(row, at)[1] if MASTER_SLOT in row.slots else None,
    "label": lambda row, at: f"Rank{len(at.local_shape)}",
    "buffers": lambda row, at: row.template and [CODES[row.working or ""]] * len(row.slots),
    "working": lambda row, at: row.working,
    "group": lambda row, at: row.group,
    "use_muon": lambda row, at: row.use_muon,
    "real": lambda row, at: row.gradient and row.gradient.dtype.name,
    "gradient": lambda row, at: row.gradient and _payload(row.gradient, row, at, WIDENED),
}


class _RankColumns(dict[str, Any]):
    """Each is made when a pattern first asks for it."""

    def __init__(self, rows: dict[int, tuple[_Row, Standing]], facts: Mapping[str, Any]) -> None:
        super().__init__({name: {None: value} for name, value in facts.items()})
        self.rows, self["id"] = rows, dict(zip(rows, rows, strict=True))

    def __missing__(self, name: str) -> dict[int, Any]:
        make, rows = _FIELDS[name], self.rows.items()
        self[name] = column = {n: made for n, pair in rows if (made := make(*pair)) is not None}
        return column


class Builder:
    """Gives one hole's record on each rank."""

    def __init__(self, hole: Mapping[str, Any], context: Context) -> None:
        self._hole, self._context, self._container = hole, context, TABLE[hole["record"]]
        self._size, kind = context.catalog.world_size, self._container
        if kind.category == table.DELTA and (absent := set(hole["ids"]) - context.by_id.keys()):
            raise refused(f"ruda's delta needs the parameter {id_text(min(absent))} too")
        placed = (each for n in dict.fromkeys(hole["ids"]) for each in context.by_id.get(n, ()))
        self._rows = [_Row(each, self._layout(each)) for each in placed]
        self._facts = {name: hole[name] for name in hole.keys() & kind.fields - {"world_size"}}
        self._facts["group_count"] = hole.get("group_count")
        optimizer = context.catalog.optimizers.get(hole.get("optimizer", ""), Optimizer())
        routes = {
            p: (n, k) for n, (k, g) in enumerate(optimizer.groups.items()) for p in g.parameters
        }
        with blame() as culprit:
            for row in self._rows:
                culprit.tensor = row.placed.names[0]
                if kind.category == table.OPTIMIZER:
                    self._add_state(row, optimizer, routes)
                self._add_tensors(row)
        if kind is table.ZERO1:
            self._deal()

    def _layout(self, each: Placed) -> Layout:
        context, hole = self._context, self._hole
        wants_shards = hole.get("holds_shards") or self._container.category == table.NOTES
        if self._container.is_flat or (wants_shards and each.number in context.sharded):
            return as_flat(each.layout, self._size)
        return as_box(each.layout, self._size, each.number in context.cut)

    def _add_tensors(self, row: _Row) -> None:
        kind, placed, catalog = self._container, row.placed, self._context.catalog
        if kind.category in (table.MODEL, table.DELTA) and placed.info:
            self._context.written.add(placed.info.name)
        if kind.is_flat and placed.dtype not in (*FLOATS.values(), *PACKED.values()):
            if kind.category != table.NOTES:
                raise refused(f"ruda has no sharded parameters of {placed.dtype or 'no dtype'}")
        if kind.category == table.GRADIENTS:
            found = (catalog.find_state(None, name, None) for name in placed.names)
            row.gradient = gradient = next(filter(None, found), None)
            if gradient is not None:
                self._context.written.add(gradient.name)
                if placed.trainable is False:
                    raise refused("ruda takes no gradient for a frozen parameter", gradient.name)
                addends = gradient.shape[0] if gradient.reduction else self._hole.get("world_size")
                if addends not in (None, self._size) or gradient.reduction == "mean":
                    cause = "ruda's unreduced gradients are a sum with one addend on each of"
                    cause += f" {self._size} ranks; reduce it first, or save between two windows"
                    raise Error(Code.RESIZE_REFUSED, cause, tensor=gradient.name)

    def _add_state(self, row: _Row, optimizer: Optimizer, routes: Mapping[str, Any]) -> None:
        hole, context, placed = self._hole, self._context, row.placed
        for name in placed.names:
            row.slots |= context.catalog.slots.get((hole["optimizer"], name), {})
            row.scalars |= optimizer.state.get(name, {})
            if name in routes:
                row.group, row.use_muon = routes[name][0], routes[name][1] == table.ROLES[True]
        context.written.update(info.name for info in row.slots.values())
        if STEP in row.slots and TEMPLATE not in row.scalars and row.slots[STEP].size == 1:
            row.scalars[STEP] = read_whole(context.source, row.slots.pop(STEP))
        if TEMPLATE not in row.scalars and STEP in row.scalars:
            row.scalars[STEP] = _time(row.scalars[STEP])
        if row.slots or VELOCITY in row.scalars or _has_no_tensor(row.scalars):
            row.template = template_of(row.slots, row.scalars)
        row.working = "float32" if MASTER_SLOT in row.slots else placed.dtype
        for info in row.slots.values() if self._container.is_flat else ():
            if TEMPLATE in row.scalars and not hole.get("was_plain"):
                row.working = info.dtype.name
            elif info.dtype != row.working and not hole.get("was_plain"):
                cause = f"ruda needs {row.working}: the parameter's dtype, or float32 under a"
                raise refused(f"{cause} {MASTER_SLOT!r}", info.name)
        if self._container.is_flat and _carries_dtypes(row.scalars.get(TEMPLATE)):
            raise refused("ruda cannot shard the state of Lion, LAMB or Adafactor")
        if placed.number in hole.get("placement", {}) and "axis" in self._container.fields:
            row.axis = self._axis(row)

    def _axis(self, row: _Row) -> int:
        saved = row.placed.layout
        match (
            [s for s in saved.steps if not isinstance(s, Own)]
            if isinstance(saved, Layout)
            else None
        ):
            case []:
                return int(self._hole["placement"][row.placed.number])
            case [Split(dim=dim, sections=1, parts=None)]:
                row.axis = dim % len(row.placed.shape)
                if all(lengths := _lengths(row, None)):  # type: ignore[arg-type]
                    return row.axis
                cause = f"ruda's Muon takes no empty piece, and its cut is {lengths}; reshard it to"
                cause += " fewer ranks, or to another cut with " + option("layout")
                raise Error(Code.RESIZE_REFUSED, cause)
        cause = f"this Muon record cuts it into rows or columns, and not as {saved}; reshard with "
        raise refused(cause + option("layout", "fsdp2") + " first")

    def _deal(self) -> None:
        """ZeRO-1's owners. Where the job dealt its parameters out in turn, it will again."""
        ids, saved, before = self._hole["ids"], self._hole["owners"], self._hole["world_size"]
        is_in_turn = all(owner == n % before for n, owner in enumerate(saved))
        owners = dict(zip(ids, range(len(ids)) if is_in_turn else saved, strict=True))
        for row in self._rows:
            row.owner = owners[row.placed.number] % self._size
            for info in row.slots.values() if before == self._size or not is_in_turn else ():
                if isinstance(info.layout, Layout) and isinstance(
                    own := (*info.layout.steps, 0)[0], Own
                ):
                    row.owner = own.indices[0]
        if before != self._size and not is_in_turn:
            owners_now = [row.owner for row in self._rows]
            report(f"the job must give its Zero1 optimizer the owners {owners_now!s:.400}")

    def item(self, rank: int) -> Any:
        kind, own_ids = self._container, self._context.own_ids
        rows: dict[int, tuple[_Row, Standing]] = {}
        for row in self._rows:
            if (at := standing(row.placed.shape, row.layout, rank)) is not None:
                number = own_ids[rank].get(row.placed.number) if own_ids else None
                other, _ = rows.setdefault(
                    row.placed.number if number is None else number, (row, at)
                )
                if other is not row:
                    cause = (
                        f"rank {rank} would hold it and {other.placed.names[0]!r}, which have one"
                    )
                    cause += " id; join partitions when you import them, with " + option("layout")
                    raise Error(Code.RESIZE_REFUSED, cause, tensor=row.placed.names[0])
        columns = _RankColumns(
            rows if kind.keeps_order else dict(sorted(rows.items())), self._facts
        )
        if kind is table.PLAIN:
            return self._module(columns, own_ids[rank] if own_ids else {})
        if "use_muon" in kind.fields and not any(columns["use_muon"].values()):
            raise refused(f"ruda's Muon needs a matrix on every rank, and rank {rank} has none")
        facts = self._window(rank) if "window_dtype" in kind.fields else {}
        if kind is table.ZERO1:
            owners = {number: row.owner for number, (row, _) in rows.items()}
            columns["state"] = {n: x for n, x in columns["state"].items() if owners[n] == rank}
            facts = {"rank": rank, "world_size": self._size, "order": [*owners]}
            facts["owners"] = [*owners.values()]
        if kind is table.BARE_GRADIENTS and any(
            r.gradient and r.gradient.reduction for r in self._rows
        ):
            addends = ((n, row.gradient) for n, (row, _) in rows.items() if row.gradient)
            columns["gradient"] = {number: _addend(info, rank) for number, info in addends}
        columns |= {name: {None: value} for name, value in facts.items()}
        return patterns.write(kind.pattern, columns)[0]

    def _module(self, columns: _RankColumns, own_ids: Mapping[int, int]) -> Any:
        """Of the trees that ranks had, the one with this rank's parameters. Others are nil."""
        values = columns["value"]
        trees = [(tree, [own_ids.get(n, n) for n in ids]) for tree, ids in self._hole["trees"]]
        tree, ids = min(trees, key=lambda each: len(values.keys() ^ each[1]))
        if odd := values.keys() - ids:
            name = columns.rows[min(odd)][0].placed.names[0]
            raise Error(
                Code.RESIZE_REFUSED, "no rank's module had it beside the others", tensor=name
            )
        params = ({"id": id_text(n), "param": values[n]} if n in values else None for n in ids)
        return filled(tree, params)

    def _window(self, rank: int) -> dict[str, Any]:
        catalog, dtype = self._context.catalog, self._context.gradient_dtype
        values, pending = (
            catalog.values,
            [i for i in catalog.tensors.values() if i.role == "gradient"],
        )
        if self._container is table.LOCAL_WINDOW and catalog.value_ranks:
            values = self._context.source.rank_values(rank * (catalog.value_ranks == self._size))
        if (window := Accumulation.from_values(values)) is None:
            cause = (
                "ruda needs the Accumulation that it is part of, or each rank's if it is unreduced"
            )
            raise refused(cause, pending[0].name if pending else None)
        for info in pending:
            if info.dtype != dtype or dtype not in ("float32", "float64"):
                raise refused("ruda's gradients are all float32 or all float64", info.name)
        if not fits_in(window, dtype) or max(window.microbatches, window.count or 0) >= 2**64:
            raise refused(f"{window} does not fit in {dtype} and ruda's 64-bit counters")
        count = window.microbatches if window.count is None else window.count
        total = float(count if window.weight is None else window.weight)
        if self._container is table.LOCAL_WINDOW and pending and not total:
            raise refused(f"ruda takes no gradients of total weight 0, as rank {rank}'s are")
        weight = {"bytes": np.array([total], dtype).tobytes(), "shape": [1], "dtype": CODES[dtype]}
        sums = {"global_count": count, "total_weight": total, "weight": weight}
        return vars(window) | sums | {"window_dtype": dtype}


def _addend(info: TensorInfo, rank: int) -> Payload:
    row = Region._unchecked((((rank, rank + 1),), *whole(info.shape[1:]).intervals))
    return Payload(info, row, info.shape[1:], WIDENED)


def _has_no_tensor(scalars: Mapping[str, Any]) -> bool:
    """Whether it is a whole state, and not what is left of one whose slots were excluded."""
    try:
        return TEMPLATE in scalars and bool([build_state(scalars[TEMPLATE], scalars)])
    except Error:
        return False


def _carries_dtypes(template: Any) -> bool:
    inside = template.values() if type(template) is dict else template
    return type(template) is tuple or (
        type(template) in (dict, list) and any(map(_carries_dtypes, inside))
    )


def _time(step: Any) -> int:
    """PyTorch counts steps in a float."""
    step = step.item() if getattr(step, "size", 0) == 1 else step
    if not isinstance(step, int | float) or not 0 <= step < 2**64 or step % 1:
        raise refused(f"ruda needs its step count, and it is {step!r:.80}")
    return int(step)
