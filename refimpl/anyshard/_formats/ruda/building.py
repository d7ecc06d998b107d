"""For an export: the columns of each record, with Payloads in place of tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from anyshard._documents.catalog import Optimizer, TensorInfo, everywhere
from anyshard._documents.conventions import Accumulation
from anyshard._documents.tags import MASTER_SLOT
from anyshard._errors import Code, Error, blame, option
from anyshard._formats.ruda import containers as table
from anyshard._formats.ruda import patterns, states
from anyshard._formats.ruda.placing import Placed, Standing, as_box, as_flat, splits_of, standing
from anyshard._formats.ruda.planning import FilePlan, details_of
from anyshard._formats.ruda.records import fits_in
from anyshard._formats.ruda.states import STEP, TEMPLATE, VELOCITY
from anyshard._formats.ruda.wire import CODES, FLOATS, PACKED, filled, id_text
from anyshard._formats.ruda.writing import CONVERTED, EXACT, WIDENED, Payload
from anyshard._layout.layout import Layout, Mesh
from anyshard._layout.steps import Flatten
from anyshard._sources.problems import refused, report
from anyshard._sources.source import Source, read_whole

_SHARDED_DTYPES = {*FLOATS.values(), *PACKED.values()}


class Context:
    """What all of an export's records share."""

    def __init__(self, source: Source, parameters: list[Placed], files: list[FilePlan]) -> None:
        self.source, self.catalog, self.size = source, source.catalog, source.catalog.world_size
        self.details, self.written = details_of(source.catalog.values), set[str]()
        self.by_id = defaultdict[int, list[Placed]](list)
        for each in parameters:
            self.by_id[each.number].append(each)
        holes = [(hole, table.TABLE[hole["record"]]) for file in files for hole in file["holes"]]
        self.is_converted = any("was_plain" in hole for hole, _ in holes)
        self.sharded = set[int]().union(*(hole["ids"] for hole, kind in holes if kind.is_flat))
        axes = (hole["placement"] for hole, kind in holes if "axis" in kind.fields)
        self._cut = set(self.details.get("cut", ())).union(*axes)
        ids = self.details.get("own_ids", [])
        is_kept = len(ids) == self.size and not self.is_converted
        self.own_ids = [dict(zip(ids[0], own, strict=True)) for own in ids] if is_kept else []
        self.pending = [info for info in self.catalog.tensors.values() if info.role == "gradient"]
        saved = self.details.get("gradient_dtype", "float32")
        self.gradient_dtype = self.pending[0].dtype.name if self.pending else saved

    def is_cut(self, each: Placed) -> bool:
        """Into partitions. Rows along `dp`, as "fsdp2" makes, are none unless they came so."""
        is_told = "files" in self.details and any(s.axes != ("dp",) for s in splits_of(each.layout))
        return is_told or each.number in self._cut


class Builder:
    """Gives one hole's record on each rank. Its columns are by row, as partitions share an id."""

    def __init__(self, hole: Mapping[str, Any], context: Context) -> None:
        self._hole, self._context, self._kind = hole, context, (kind := table.TABLE[hole["record"]])
        if kind.category == table.DELTA and (absent := set(hole["ids"]) - context.by_id.keys()):
            raise refused(f"ruda's delta needs the parameter {id_text(min(absent))} too")
        ids = hole["ids"] if kind in (table.ZERO1, table.PLACEMENTS) else sorted({*hole["ids"]})
        self._rows = [(p, self._layout(p)) for n in ids for p in context.by_id.get(n, ())]
        facts = {name: {None: hole[name]} for name in hole.keys() & {"group_count", *kind.fields}}
        self._columns = defaultdict[str, dict[Any, Any]](dict, facts)
        optimizer = context.catalog.optimizers.get(hole.get("optimizer", ""), Optimizer())
        groups = enumerate(optimizer.groups.items())
        self._routes = {name: (n, label) for n, (label, x) in groups for name in x.parameters}
        with blame() as culprit:
            for row, (placed, layout) in enumerate(self._rows):
                culprit.tensor = placed.names[0]
                fields = self._fields(placed, layout)
                if kind.category == table.OPTIMIZER:
                    fields |= self._state(placed, layout, optimizer) | self._cut(placed, layout)
                for name, value in fields.items():
                    self._columns[name][row] = value
        if kind is table.ZERO1:
            self._deal()

    def _layout(self, each: Placed) -> Layout:
        context = self._context
        is_sharded = each.number in context.sharded and not self._hole.get("is_whole")
        if self._kind.is_flat or is_sharded:
            return as_flat(each.layout, context.size, context.is_cut(each))
        return as_box(each.layout, context.size, context.is_cut(each))

    def _payload(self, info: TensorInfo, placed: Placed, layout: Layout, precision: str) -> Payload:
        self._context.written.add(info.name)
        if info.shape != placed.shape and not info.reduction:
            if self._kind.is_flat or splits_of(layout):
                raise refused(f"ruda needs it in its parameter's shape, {placed.shape}", info.name)
            layout = everywhere(self._context.size)
        return Payload(info, layout, precision)

    def _fields(self, placed: Placed, layout: Layout) -> dict[str, Any]:
        kind, size = self._kind, self._context.size
        if kind.is_flat and placed.dtype not in _SHARDED_DTYPES and kind is not table.PLACEMENTS:
            raise refused(f"ruda has no sharded parameters of {placed.dtype or 'an unknown dtype'}")
        fields = {"dtype": placed.dtype, "trainable": placed.trainable is not False}
        fields |= {"is_listed": True, "is_packed": "float" not in placed.dtype}
        if placed.info and kind.category in (table.MODEL, table.DELTA):
            name, precision = ("exact", EXACT) if "exact" in kind.fields else ("value", CONVERTED)
            fields[name] = self._payload(placed.info, placed, layout, precision)
        for name in placed.names if kind.category == table.GRADIENTS else ():
            if (info := self._context.catalog.find_state(None, name, None)) is None:
                continue
            if placed.trainable is False:
                raise refused("ruda takes no gradient for a frozen parameter", info.name)
            addends = info.shape[0] if info.reduction else self._hole.get("job_size", size)
            if addends != size or info.reduction == "mean":
                cause = f"ruda's unreduced gradients are a sum with one addend on each of {size}"
                cause += " ranks; reduce it first, or save between two windows"
                raise Error(Code.RESIZE_REFUSED, cause, tensor=info.name)
            own = Mesh(dp=size).split("dp") if info.reduction else layout
            fields["gradient"] = self._payload(info, placed, own, WIDENED)
            fields["real"] = info.dtype.name
        return fields

    def _state(self, placed: Placed, layout: Layout, optimizer: Optimizer) -> dict[str, Any]:
        context, route = self._context, (0, "")
        slots, scalars = dict[str, TensorInfo](), dict[str, Any]()
        for name in placed.names:
            slots |= context.catalog.slots.get((self._hole["optimizer"], name), {})
            scalars |= optimizer.state.get(name, {})
            route = self._routes.get(name, route)
        fields: dict[str, Any] = {"group": route[0], "use_muon": route[1] == table.ROLES[True]}
        is_open = TEMPLATE in scalars
        if not is_open and STEP in slots and slots[STEP].size == 1:
            context.written.add(slots[STEP].name)
            scalars[STEP] = read_whole(context.source, slots.pop(STEP))
        template = states.template_of(slots, scalars)
        needed = states.leaves_of(template) if is_open else []
        if not slots and not (VELOCITY in scalars or (is_open and scalars.keys() >= {*needed})):
            return fields  # It has no state, or its slots were excluded.
        if template is None:
            raise refused(f"no optimizer of ruda has the slots {sorted(slots)}")
        if self._kind.is_flat and tuple in map(type, needed):
            raise refused("ruda cannot shard the state of Lion, LAMB or Adafactor")
        working = "float32" if MASTER_SLOT in slots else placed.dtype
        is_plain, leaves = "was_plain" in self._hole, dict[Any, Any](scalars)
        leaves |= {STEP: _time(scalars[STEP])} if STEP in scalars and not is_open else {}
        for slot, info in slots.items():
            working = info.dtype.name if is_open and not is_plain else working
            if self._kind.is_flat and not is_plain and info.dtype != working:
                cause = f"ruda needs {working}: the parameter's dtype, or float32 under a"
                raise refused(f"{cause} {MASTER_SLOT!r}", info.name)
            leaves[slot] = self._payload(info, placed, layout, CONVERTED)
            if (slot,) in needed:
                leaves[slot,] = [CODES[info.dtype.name], replace(leaves[slot], precision=WIDENED)]
        try:
            tree = states.build_state(template, leaves)
        except KeyError as error:
            what = "step count" if error.args == (STEP,) else error
            raise refused(f"ruda needs its {what} too") from None
        fields |= {"state": tree, "working": working, "buffers": [CODES.get(working)] * len(slots)}
        if MASTER_SLOT in slots and type(tree) is list:
            fields |= {"master": tree[0]} | ({"inner": tree[1]} if tree[1] else {})
        ndim = 1 if Flatten() in layout.steps else len(placed.shape)
        return fields | {"adapted": {f"Rank{ndim}": tree}}

    def _cut(self, placed: Placed, layout: Layout) -> dict[str, Any]:
        """Of a matrix that Muon has in rows or columns."""
        if "axis" not in self._kind.fields or placed.number not in self._hole["placement"]:
            return {}
        splits, axis = splits_of(layout), self._hole["placement"][placed.number]
        is_simple = [(each.sections, each.parts) for each in splits] in ([], [(1, None)])
        if placed.layout != layout or not is_simple:
            cause = f"this Muon record cuts it into rows or columns, and not as {placed.layout};"
            raise refused(f"{cause} reshard with " + option("layout", "fsdp2") + " first")
        axis = splits[0].dim % len(placed.shape) if splits else axis
        found = filter(None, (standing(placed.shape, layout, n) for n in range(self._context.size)))
        lengths = [n for _, n in sorted({at.rank: at.local_shape[axis] for at in found}.items())]
        if not all(lengths):
            cause = f"ruda's Muon takes no empty piece, and its cut is {lengths}; reshard it to"
            raise Error(Code.RESIZE_REFUSED, f"{cause} fewer ranks, or with " + option("layout"))
        return {"axis": axis, "lengths": lengths}

    def _deal(self) -> None:
        """ZeRO-1's owners, which the job chooses. On other ranks they are dealt in turn."""
        saved, before, size = self._hole["owners"], self._hole["job_size"], self._context.size
        owners = dict(zip(self._hole["ids"], saved, strict=True))
        ids = (placed.number for placed, _ in self._rows)
        dealt = (owners[n] if before == size else turn % size for turn, n in enumerate(ids))
        self._columns["owners"] = {None: list(dealt)}
        if before != size and any(owner != n % before for n, owner in enumerate(saved)):
            report("the job must now give its Zero1 optimizer the owners 0, 1, 2 and so on in turn")

    def item(self, rank: int) -> Any:
        kind, columns, context = self._kind, self._columns.copy(), self._context
        own_ids = context.own_ids[rank] if context.own_ids else {}
        found = ((n, p, standing(p.shape, lay, rank)) for n, (p, lay) in enumerate(self._rows))
        here = [(row, own_ids.get(p.number, p.number), at) for row, p, at in found if at]
        if own_ids and kind is not table.ZERO1:
            here.sort(key=lambda each: each[1])
        rows, ids, places = zip(*here, strict=True) if here else ((), (), ())
        if len({*ids}) < len(ids):
            twin = next(self._rows[row][0] for row, number, _ in here if ids.count(number) > 1)
            cause = f"rank {rank} would hold two partitions with its id; join them on import with "
            raise Error(Code.RESIZE_REFUSED, cause + option("layout"), tensor=twin.names[0])
        columns["id"] = dict(zip(rows, ids, strict=True))
        for name, values in zip(Standing._fields, zip(*places, strict=True), strict=False):
            columns[name] = dict(zip(rows, values, strict=True))
        if kind is table.PLAIN:
            return self._module({n: columns["value"].get(row) for row, n, _ in here}, own_ids)
        if "use_muon" in kind.fields and not any(map(columns["use_muon"].get, rows)):
            raise refused(f"ruda's Muon needs a matrix on every rank, and rank {rank} has none")
        facts = self._window(rank) if "window_dtype" in kind.fields else {}
        if kind is table.ZERO1:
            owners, held = columns["owners"][None], columns["adapted"].items()
            columns["adapted"] = {row: state for row, state in held if owners[row] == rank}
            facts = {"job_rank": rank, "job_size": context.size, "order": ids}
        return patterns.write(kind.pattern, columns | {k: {None: v} for k, v in facts.items()})[0]

    def _module(self, values: Mapping[int, Any], own_ids: Mapping[int, int]) -> Any:
        """Of the trees that ranks had, the one with this rank's parameters. Any left out is nil."""
        trees = [(tree, [own_ids.get(n, n) for n in ids]) for tree, ids in self._hole["trees"]]
        tree, ids = min(trees, key=lambda each: len(values.keys() ^ each[1]))
        left_out = {own_ids.get(n, n) for n in self._hole["ids"] if n not in self._context.by_id}
        if odd := values.keys() ^ ({*ids} - left_out):
            cause = f"no rank's module had these parameters, with or without {id_text(min(odd))}"
            raise Error(Code.RESIZE_REFUSED, cause)
        return filled(tree, (values.get(n) and {"id": id_text(n), "param": values[n]} for n in ids))

    def _window(self, rank: int) -> dict[str, Any]:
        context, is_local = self._context, self._kind is table.LOCAL_WINDOW
        catalog, pending, dtype = context.catalog, context.pending, context.gradient_dtype
        values, saved_ranks = catalog.values, catalog.value_ranks
        if is_local and saved_ranks:
            values = context.source.rank_values(rank * (saved_ranks == context.size))
        if (window := Accumulation.from_values(values)) is None:
            cause = "ruda needs the Accumulation that it is part of, or each rank's if unreduced"
            raise refused(cause, pending[0].name if pending else None)
        if odd := [i for i in pending if i.dtype != dtype or dtype not in ("float32", "float64")]:
            raise refused("ruda's gradients are all float32 or all float64", odd[0].name)
        if not fits_in(window, dtype) or max(window.microbatches, window.count or 0) >= 2**64:
            raise refused(f"{window} does not fit in {dtype} and ruda's 64-bit counters")
        count = window.microbatches if window.count is None else window.count
        total = float(count if window.weight is None else window.weight)
        if is_local and pending and not total:
            raise refused(f"ruda takes no gradients of total weight 0, as rank {rank}'s are")
        weight = {"bytes": np.array([total], dtype).tobytes(), "shape": [1], "dtype": CODES[dtype]}
        sums = {"global_count": count, "total_weight": total, "weight": weight}
        return vars(window) | sums | {"window_dtype": dtype}


def _time(step: Any) -> int:
    """PyTorch counts steps in a float."""
    step = step.item() if getattr(step, "size", 0) == 1 else step
    if not isinstance(step, int | float) or not 0 <= step < 2**64 or step % 1:
        raise refused(f"ruda needs its step count, and it is {step!r:.80}")
    return int(step)
