"""One rank's record, in a form that all of ruda's kinds share."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anyshard import _limits
from anyshard._documents.envelope import count, expect_type, invalid
from anyshard._dtypes import DType
from anyshard._formats.ruda.wire import FLOATS, Tensor, id_text, parse_dtype, parse_id
from anyshard._layout.integers import Shape, as_shape, ceil_div

# Where an import keeps what only ruda needs, so that an export can write the same records.
ID_ATTRIBUTE, DETAILS = "ruda_id", "ruda"
NAMES_FILE = "names.json"

MODEL, DELTA, OPTIMIZER, GRADIENTS, PLAIN = "model", "delta", "optimizer", "gradients", "plain"
ITSELF = ""  # in place of a slot, for a parameter's own value or its gradient


class Seat(NamedTuple):
    """A rank's place in a parameter's own group. Without an axis, the cut is ruda's flat one."""

    rank: int
    world: int
    axis: int | None = None
    lengths: tuple[int, ...] = ()

    def local_shape(self, shape: Shape) -> Shape:
        if self.axis is None:
            return (ceil_div(math.prod(shape), self.world),)
        return (*shape[: self.axis], self.lengths[self.rank], *shape[self.axis + 1 :])


class Parameter(NamedTuple):
    """What a record says of a parameter. None is not known, and with no seat it is whole."""

    shape: Shape | None
    dtype: DType | None
    trainable: bool | None
    seat: Seat | None


class RecordedTensor(NamedTuple):
    payload: Tensor
    dtype: DType  # the real one


@dataclass
class Record:
    """The content of one file.

    Attributes:
        kind: the name of ruda's type.
        facts: what all ranks must agree on, apart from parameters.
        tensors, scalars, groups: by parameter id; the first two then by slot.
        placement: for Muon, each placed id with its axis, if it has one, in the record's order.
        names: for a plain module record, the paths of each id.
        outline: and its tree, with `(id,)` in place of each Param.
        rank_values: what belongs to this rank alone.
    """

    kind: str
    category: str
    facts: dict[str, Any] = field(default_factory=dict)
    parameters: dict[int, Parameter] = field(default_factory=dict)
    tensors: dict[int, dict[str, RecordedTensor]] = field(default_factory=dict)
    scalars: dict[int, dict[str, Any]] = field(default_factory=dict)
    groups: dict[int, str] = field(default_factory=dict)
    placement: dict[int, int | None] = field(default_factory=dict)
    names: dict[int, list[str]] = field(default_factory=dict)
    outline: Any = None
    rank_values: dict[str, Any] = field(default_factory=dict)
    path: str = ""

    def declare(self, number: int, parameter: Parameter) -> None:
        if self.parameters.setdefault(number, parameter) is not parameter:
            raise invalid(f"it lists parameter {id_text(number)} twice")

    def parameter(self, number: int) -> Parameter:
        if number not in self.parameters:
            raise invalid(f"it has data for parameter {id_text(number)}, which it does not list")
        return self.parameters[number]

    def hold(self, number: int, slot: str, payload: Tensor, dtype: DType) -> None:
        shape, _, _, seat = self.parameter(number)
        what = f"the {slot or 'value'} of parameter {id_text(number)}"
        assert shape is not None
        expected = seat.local_shape(shape) if seat else shape
        if payload.shape != expected:
            raise invalid(f"{what} has shape {payload.shape}, where this rank holds {expected}")
        if payload.dtype != dtype and payload.dtype.kind in "iub":
            raise invalid(f"{what} is {dtype}, but its payload is {payload.dtype}")
        held = RecordedTensor(payload, dtype)
        if self.tensors.setdefault(number, {}).setdefault(slot, held) is not held:
            raise invalid(f"it holds {what} twice")

    def declare_all(self, placement: Any, dtypes: dict[str, str] = FLOATS) -> None:
        """From a placement or a list of signatures, which have one form."""
        last = -1
        for number, shape, rank, world, code, trainable in rows(placement, 6, "a placement"):
            dtype = parse_dtype(code, dtypes)
            self.declare(parse_id(number), sharded_parameter(shape, rank, world, dtype, trainable))
            if parse_id(number) < last:
                raise invalid("its parameters do not ascend by id")
            last = parse_id(number)


def sharded_parameter(shape: Any, rank: Any, world: Any, dtype: DType, trainable: Any) -> Parameter:
    logical = as_shape(expect_type(shape, list, "a shape"))
    _limits.check("a parameter's size", math.prod(logical), _limits.INTEGER)
    if expect_type(trainable, bool, "'trainable'") and dtype.kind in "iu":
        raise invalid(f"a packed parameter of {dtype} is marked trainable")
    return Parameter(logical, dtype, trainable, seat_of(rank, world))


def seat_of(rank: Any, world: Any) -> Seat:
    seat = Seat(count(rank, "a rank"), count(world, "a world size", 1, _limits.RANKS))
    if seat.rank >= seat.world:
        raise invalid(f"rank {rank} is not below world size {world}")
    return seat


def fields(tree: Any, length: int, what: str) -> list[Any]:
    if type(tree) is not list or len(tree) != length:
        raise invalid(f"{what} must have {length} fields, not {tree!r:.80}")
    return tree


def rows(tree: Any, length: int, what: str) -> list[list[Any]]:
    return [fields(row, length, f"an entry of {what}") for row in expect_type(tree, list, what)]


def fields_after_version(tree: Any, length: int, what: str) -> list[Any]:
    """The fields that follow the version."""
    version, *rest = fields(tree, length + 1, what)
    if type(version) is not int or version != 1:
        raise invalid(f"{what} has version {version!r:.80}, and ruda has only 1")
    return rest


def by_id(pairs: Any, what: str) -> dict[int, Any]:
    """From a map keyed by id, or a list of [id, value] pairs."""
    items = pairs.items() if type(pairs) is dict else rows(pairs, 2, what)
    found = {parse_id(key): value for key, value in items}
    if len(found) < len(pairs):
        raise invalid(f"{what} has an id twice")
    return found
