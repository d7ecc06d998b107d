"""One rank's record, read by its container's pattern, with the checks that span its fields."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from anyshard import _limits
from anyshard._documents.conventions import Accumulation
from anyshard._documents.envelope import count, invalid
from anyshard._documents.tags import MASTER_SLOT
from anyshard._formats.ruda import patterns
from anyshard._formats.ruda.containers import MODULE_DELTA, Container
from anyshard._formats.ruda.patterns import Columns, bind
from anyshard._formats.ruda.states import STEP, TEMPLATE, VELOCITY, read_state
from anyshard._formats.ruda.wire import FLOATS, PACKED, Blob, Tensor, id_text, parse_dtype
from anyshard._layout.integers import Shape, ceil_div
from anyshard._storage import files

ITSELF = ""  # in place of a slot, for a parameter's own value or its gradient


@dataclass
class Record:
    """Attributes:
    key, route: where it is in its file, by name and by position.
    tree: what it is read from. For a plain module record, that tree with gaps for its Params.
    tensors, scalars: by parameter id, and then by name.
    leaves: the id and name of each of those Params.
    blob: its bytes, if it may be carried as those.
    """

    container: Container
    key: str
    path: str
    route: tuple[int, ...]
    tree: Any
    columns: Columns = field(default_factory=dict)
    tensors: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    scalars: dict[int, dict[str, Any]] = field(default_factory=dict)
    leaves: list[tuple[int, str]] = field(default_factory=list)
    blob: Blob | None = None

    def __getitem__(self, name: str) -> dict[Any, Any]:
        return self.columns.get(name, {})

    @property
    def facts(self) -> dict[str, Any]:
        return {name: column[None] for name, column in self.columns.items() if None in column}

    def renumber(self, ids: dict[int, int]) -> None:
        def renumbered(column: dict[Any, Any]) -> dict[Any, Any]:
            return {ids.get(number, number): value for number, value in column.items()}

        self.columns = {name: renumbered(column) for name, column in self.columns.items()}
        self.tensors, self.scalars = renumbered(self.tensors), renumbered(self.scalars)
        self.leaves = [(ids.get(number, number), name) for number, name in self.leaves]


def read_record(record: Record) -> None:
    fields, columns = record.container.fields, record.columns
    patterns.read(record.container.pattern, record.tree, columns)
    if "world_size" in fields:
        columns["world_rank"] = columns.pop("rank")
    if "order" in fields:
        _read_owners(record)
    if "is_listed" in columns or "dtype" in fields:
        _expect(record, record["is_listed"] if "is_listed" in columns else record["dtype"], "id")
    for rank, world in set(zip(record["rank"].values(), record["world"].values(), strict=False)):
        if count(rank, "a rank") >= count(world, "a world size", 1, _limits.RANKS):
            raise invalid(f"rank {rank} is not below world size {world}")
    for number, tensor in record["exact"].items():
        allowed = PACKED if record["is_packed"][number] else FLOATS
        bind(columns, "dtype", {number: parse_dtype(tensor.code, allowed)})
    for name, dtypes in (("value", "dtype"), ("exact", "dtype"), ("gradient", "real")):
        for number, tensor in record[name].items():
            tensor.real, record.tensors[number] = record[dtypes][number], {ITSELF: tensor}
    if "use_muon" in fields:
        _read_muon(record)
    _read_states(record)
    if "group_count" in record.columns:
        groups = count(record.facts["group_count"], "the number of groups", 1, 2**16)
        _expect(record, record["group"], "id", "has no route to a group")
        if not set(record["group"].values()) <= set(range(groups)):
            raise invalid(f"a route is out of range of its {groups} groups")
    if record.facts.get("base_id") == "":
        raise invalid("its base_id is empty")
    if record.container is MODULE_DELTA and not all(s and all(s) for s in record["shape"].values()):
        raise invalid("a float delta cannot have a scalar or empty parameter")
    _check_tensors(record)


def _expect(record: Record, listed: Any, name: str, fault: str = "it does not list") -> None:
    if absent := record[name].keys() - listed:
        raise invalid(f"it has data for parameter {id_text(min(absent))}, which {fault}")


def _read_owners(record: Record) -> None:
    """A Zero1Record has its parameters and their owners in two lists."""
    order, owners = record.facts["order"], record.facts["owners"]
    if len(set(order)) != len(owners) or not set(map(type, order + owners)) <= {int}:
        raise invalid("its lists of ids and of owners do not match")
    own = {n for n, owner in zip(order, owners, strict=True) if owner == record.facts["world_rank"]}
    _expect(record, own, "state", "is another rank's")
    record.columns |= {"id": dict.fromkeys(order), "trainable": dict.fromkeys(order, True)}
    del record.columns["order"]


def _read_muon(record: Record) -> None:
    _expect(record, record["shape"] or record["local_shape"], "length", "has no placement")
    for number, axis in record["axis"].items():
        local, lengths = record["local_shape"][number], record["lengths"][number]
        rank, world = record["rank"][number], record["world"].get(number)
        fits = 0 <= axis < len(local) and len(lengths) == world and lengths[rank] == local[axis]
        if not (fits and all(count(length, "a length", 1) for length in lengths)):
            raise invalid(f"the cut {lengths} along axis {axis} does not fit shape {local}")
        bind(record.columns, "shape", {number: (*local[:axis], sum(lengths), *local[axis + 1 :])})
    for number in filter(record["use_muon"].get, record["use_muon"]):
        shape = record["local_shape"].get(number) or record["shape"].get(number, ())
        if len(shape) != 2 or not all(shape) or record["trainable"].get(number) is False:
            raise invalid(f"Muon has {id_text(number)}, which is frozen, empty or not a matrix")
    masters = {n: (master, record["inner"].get(n)) for n, master in record["master"].items()}
    record.columns["state"] = record["state"] | masters


def _read_states(record: Record) -> None:
    dtypes, listed, roles = record["dtype"], record["buffers"], record["use_muon"]
    for number, tree in record["state"].items():
        (slots, scalars), tensors = read_state(tree)
        record.tensors[number] = dict(zip(slots, tensors, strict=True))
        record.scalars[number] = scalars
        working = "float32" if MASTER_SLOT in slots else dtypes.get(number)
        if "buffers" in record.columns or (record.container.is_flat and not roles):
            codes = listed.get(number)
            if (
                codes is None
                or len(codes) != len(slots)
                or (codes and codes != codes[:1] * len(codes))
            ):
                raise invalid(f"its dtype list does not match the state of {id_text(number)}")
            if codes and (found := parse_dtype(codes[0], FLOATS)) != working:
                if TEMPLATE not in scalars:
                    raise invalid(f"the state of {id_text(number)} is {found}, not {working}")
                working = found
        elif roles:
            is_muon = slots.keys() - {MASTER_SLOT} == {VELOCITY}
            is_alone = [*slots] == [MASTER_SLOT]
            if not is_alone and (is_muon != roles[number] or scalars.get(STEP) == 0):
                raise invalid(f"the state of {id_text(number)} contradicts its role, or time is 0")
            bind(record.columns, "working", {number: working})
        for tensor, real in zip(tensors, slots.values(), strict=True):
            tensor.real = real or (working if number in dtypes else None) or tensor.dtype


def _check_tensors(record: Record) -> None:
    shapes, worlds = record["shape"], record["world"]
    is_flat, cut = record.container.is_flat, record["local_shape"]
    for number, length in record["length"].items():
        if (length,) != flat_shape(shapes[number], worlds[number]):
            raise invalid(f"its manifest gives {length} slots for {shapes[number]}")
    for number, held in record.tensors.items():
        expected = flat_shape(shapes[number], worlds[number]) if is_flat else cut.get(number)
        for slot, tensor in held.items():
            if expected is not None and tensor.shape != expected:
                fault = f"has shape {tensor.shape}, where this rank holds {expected}"
            elif tensor.dtype != tensor.real and "float" not in tensor.dtype:
                fault = f"is {tensor.real}, but its payload is {tensor.dtype}"
            else:
                continue
            raise invalid(f"the {slot or 'value'} of parameter {id_text(number)} {fault}")


@lru_cache(maxsize=4096)
def flat_shape(shape: Shape, world: int) -> Shape:
    return (ceil_div(math.prod(shape), world),)


def window_of(facts: dict[str, Any]) -> Accumulation:
    """Of either kind: one that is the same on all ranks, or a rank's own."""
    dtype, weight = np.dtype(facts["window_dtype"]), facts.get("total_weight")
    if (tensor := facts.get("weight")) is not None:
        if (tensor.shape, tensor.dtype) != ((1,), dtype.name):
            raise invalid(f"its weight is {tensor.dtype} {tensor.shape}, and not one {dtype}")
        array = np.empty(1, dtype)
        files.read_into(tensor.blob.path, tensor.blob.offset, [array.view(np.uint8).data])
        weight = float(array[0])
    window = Accumulation(
        facts["microbatches"], facts["loss_scale"], facts.get("global_count"), weight
    )
    if not fits_in(window, dtype.name):
        raise invalid(f"{window} does not fit in {dtype}")
    return window


def fits_in(window: Accumulation, dtype: str) -> bool:
    numbers = np.array([window.loss_scale, window.weight or 0])
    with np.errstate(all="ignore"):
        rounded = numbers.astype(dtype)
    return bool(np.all(np.isfinite(rounded) & ((rounded == 0) == (numbers == 0))))
