"""One rank's record, read by its container's pattern, with the checks that span its fields."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anyshard import _limits
from anyshard._documents.conventions import Accumulation
from anyshard._documents.envelope import count, invalid
from anyshard._documents.tags import MASTER_SLOT
from anyshard._formats.importing.packed_source import FileBytes, PackedTensor
from anyshard._formats.ruda.containers import MODULE_DELTA, ZERO1, Container
from anyshard._formats.ruda.patterns import Columns, bind, read
from anyshard._formats.ruda.states import STEP, TEMPLATE, VELOCITY, read_state
from anyshard._formats.ruda.wire import FLOATS, PACKED, gap_packer, id_text, parse_dtype
from anyshard._sources.problems import unsupported

ITSELF = ""  # in place of a slot, for a parameter's own value or its gradient


@dataclass
class Record:
    """Its columns gain `tensors` and `scalars`, which have each parameter's by name."""

    container: Container
    path: str
    key: str  # where it is in its file, by name
    route: tuple[int, ...]  # and by position
    tree: Any  # For a plain module record, it is packed, with gaps for its Params.
    columns: Columns = field(default_factory=dict)
    leaves: list[tuple[int, str]] = field(default_factory=list)  # the ids and names of those
    data: FileBytes | None = None  # if it may be carried as bytes

    def __getitem__(self, name: str) -> dict[Any, Any]:
        return self.columns.get(name, {})

    @property
    def facts(self) -> dict[str, Any]:
        return {name: column[None] for name, column in self.columns.items() if None in column}

    @property
    def seats(self) -> set[tuple[int, int]]:
        """The size of each group that it names, with its rank in that."""
        pairs = (self["world"], self["rank"]), (self["job_size"], self["job_rank"])
        return {(size, ranks[n]) for sizes, ranks in pairs for n, size in sizes.items()}


def read_record(record: Record) -> None:
    columns = record.columns = {"tensors": {}, "scalars": {}}
    read(record.container.pattern, record.tree, columns)
    if "is_listed" in columns:
        _expect(record, "id", record["is_listed"], "it does not list")
    for world, rank in record.seats:
        if count(rank, "a rank") >= count(world, "a world size", 1, _limits.RANKS):
            raise invalid(f"rank {rank} is not below world size {world}")
    for number, tensor in record["exact"].items():
        allowed = PACKED if record["is_packed"][number] else FLOATS
        bind(columns, "dtype", {number: parse_dtype(allowed, tensor.spelling)})
    for name, dtypes in (("value", "dtype"), ("exact", "dtype"), ("gradient", "real")):
        for number, tensor in record[name].items():
            tensor.real, columns["tensors"][number] = columns[dtypes][number], {ITSELF: tensor}
    if "group_count" in columns:
        groups = count(record.facts["group_count"], "the number of groups", 1, 2**16)
        _expect(record, "id", record["group"], "has no route to a group")
        if not set(record["group"].values()) <= set(range(groups)):
            raise invalid(f"a route is out of range of its {groups} groups")
    if record.facts.get("base_id") == "":
        raise invalid("its base_id is empty")
    if record.container is MODULE_DELTA and not all(s and all(s) for s in record["shape"].values()):
        raise invalid("a float delta cannot have a scalar or empty parameter")
    _read_states(record)
    if "use_muon" in columns:
        _check_muon(record)
    if record.container is ZERO1:
        _read_owners(record)
    _check_tensors(record)


def _expect(record: Record, name: str, listed: Any, fault: str) -> None:
    if absent := record[name].keys() - listed:
        raise invalid(f"it has data for parameter {id_text(min(absent))}, which {fault}")


def _read_states(record: Record) -> None:
    trees = record["state"] | {n: (x, record["inner"].get(n)) for n, x in record["master"].items()}
    for number, ranked in record["adapted"].items():
        if len(ranked) != 1 or not str(label := next(iter(ranked))).startswith("Rank"):
            raise invalid(f"the state of {id_text(number)} is under {[*ranked]!r:.80}")
        trees[number] = ranked[label]
    dtypes, listed, known = record["dtype"], record["buffers"], {}
    pack = gap_packer(tensors := list[Any]())
    for number, tree in trees.items():
        tensors.clear()
        if (key := (pack(tree), dtypes.get(number), listed.get(number))) not in known:
            known[key] = _slots_of(record, number, *key)  # Most differ only in their tensors.
        slots, record.columns["scalars"][number] = known[key]
        held = record.columns["tensors"][number] = {}
        for (slot, real), tensor in zip(slots, tensors, strict=True):
            if type(tensor) is not PackedTensor:
                raise unsupported("an optimizer's state holds quantized or very long data")
            held[slot], tensor.real = tensor, real or tensor.dtype


def _slots_of(record: Record, number: int, packed: bytes, dtype: Any, codes: Any) -> Any:
    """Each slot's name with its real dtype, if the record gives that, and the scalars."""
    slots, scalars = read_state(packed)
    working = "float32" if MASTER_SLOT in slots and dtype else dtype
    if "buffers" in record.container.fields:
        if codes is None or codes != codes[:1] * len(slots) or len(codes) != len(slots):
            raise invalid(f"its dtype list does not match the state of {id_text(number)}")
        needed, working = working, codes[0] if codes else working
        if working != needed and TEMPLATE not in scalars:
            raise invalid(f"the state of {id_text(number)} is {working}, and must be {needed}")
    return [(slot, real or working) for slot, real in slots.items()], scalars


def _read_owners(record: Record) -> None:
    """A Zero1Record has its parameters and their owners in two lists."""
    order, owners = record.columns.pop("order")[None], record.facts["owners"]
    if {*map(type, order + owners)} - {int} or not len({*order}) == len(order) == len(owners):
        raise invalid("its lists of ids and of owners do not match")
    own = {n for n, rank in zip(order, owners, strict=True) if rank == record["job_rank"][None]}
    _expect(record, "id", own, "is not its own")
    record.columns |= {"id": dict.fromkeys(order), "trainable": dict.fromkeys(order, True)}


def _check_muon(record: Record) -> None:
    _expect(record, "length", record["use_muon"].keys() & record["world"], "has no placement")
    _expect(record, "axis", record["world"], "has no placement")
    for number, axis in record["axis"].items():
        local, lengths = record["local_shape"][number], record["lengths"][number]
        fits = 0 <= axis < len(local) and len(lengths) == record["world"][number] and all(lengths)
        if not fits or lengths[record["rank"][number]] != local[axis]:
            raise invalid(f"the cut {lengths} along axis {axis} does not fit shape {local}")
        bind(record.columns, "shape", {number: (*local[:axis], sum(lengths), *local[axis + 1 :])})
    for number, use_muon in record["use_muon"].items():
        shape = record["local_shape"].get(number) or record["shape"].get(number, ())
        if use_muon and not (len(shape) == 2 and all(shape) and record["trainable"].get(number, 1)):
            raise invalid(f"Muon has {id_text(number)}, which is frozen, empty or not a matrix")
        slots = record["tensors"].get(number, {}).keys() - {MASTER_SLOT}
        is_fresh = record["scalars"].get(number, {}).get(STEP) == 0
        if slots and ((slots == {VELOCITY}) != use_muon or is_fresh):
            raise invalid(f"the state of {id_text(number)} contradicts its role, or its time is 0")


def _check_tensors(record: Record) -> None:
    expected, worlds = record["local_shape"], record["world"]
    if record.container.is_flat:
        expected = {n: (-(-math.prod(shape) // worlds[n]),) for n, shape in record["shape"].items()}
        bind(record.columns, "length", {n: expected[n][0] for n in record["length"]})
    for number, held in record["tensors"].items():
        for slot, tensor in held.items():
            if tensor.shape != expected.get(number, tensor.shape):
                fault = f"has shape {tensor.shape}, where this rank holds {expected[number]}"
            elif tensor.dtype != tensor.real and "float" not in tensor.dtype:
                fault = f"is {tensor.real}, but its payload is {tensor.dtype}"
            else:
                continue
            raise invalid(f"the {slot or 'value'} of parameter {id_text(number)} {fault}")


def window_of(record: Record) -> Accumulation:
    """Of either kind: one that is the same on all ranks, or a rank's own."""
    dtype, weight = (facts := record.facts)["window_dtype"], facts.get("total_weight")
    if (tensor := facts.get("weight")) is not None:
        if (tensor.shape, tensor.dtype) != ((1,), dtype):
            raise invalid(f"its weight is {tensor.dtype} {tensor.shape}, and not one {dtype}")
        weight = np.frombuffer(tensor.read(), dtype).item()
    counts = facts["microbatches"], facts["loss_scale"], facts.get("global_count")
    if not fits_in(window := Accumulation(*counts, weight), dtype):
        raise invalid(f"{window} does not fit in {dtype}")
    if record["real"] and (not window.microbatches or {*record["real"].values()} != {dtype}):
        raise invalid(f"its gradients do not fit {window} in {dtype}")
    return window


def fits_in(window: Accumulation, dtype: str) -> bool:
    numbers = np.array([window.loss_scale, window.weight or 0])
    with np.errstate(all="ignore"):
        rounded = numbers.astype(dtype)
    return bool(np.all(np.isfinite(rounded) & ((rounded == 0) == (numbers == 0))))
