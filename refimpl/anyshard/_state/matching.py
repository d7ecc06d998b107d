"""Pair a caller's state with the saved tensors, and find every difference before any read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anyshard._devices import intake
from anyshard._devices.device import Memory
from anyshard._documents.catalog import DEFAULT_OPTIMIZER, Catalog, TensorInfo, as_names
from anyshard._documents.conventions import QUANTIZED
from anyshard._documents.values import same
from anyshard._errors import Code, Error, list_some
from anyshard._layout.copies import Placement, view_placement
from anyshard._layout.integers import Shape, as_shape
from anyshard._layout.view import View
from anyshard._state.shards import (
    FlatShard,
    Shard,
    State,
    check_local_shape,
    entries_of,
    place_of,
    tensors_of_entry,
    view_of,
)

Rename = Mapping[str, str] | Callable[[str], str]
Padding = tuple[str, Memory]  # a flat array's key, and a stretch of it that no member fills


@dataclass(frozen=True)
class LoadReport:
    """The targets that were filled, the targets that were not saved, and the tensors not read.

    After `anyshard.torch.load`, `unused` may name values too.
    """

    loaded: tuple[str, ...]
    missing: tuple[str, ...]
    unused: tuple[str, ...]


class Wanted(NamedTuple):
    name: str  # in the caller's state
    info: TensorInfo  # as saved
    view: View
    memory: Memory
    reduced: bool = False  # whether the view is of the sum of the saved rows

    @property
    def target(self) -> Target:
        placement = view_placement(self.view, self.memory.strides, self.memory.offset)
        return Target(self.info.name, placement, self.memory)

    @property
    def is_plain_copy(self) -> bool:
        return self.memory.dtype == self.info.dtype and not self.reduced


class Matching:
    """Collects every difference instead of the first (READ-3).

    Attributes:
        twins: pairs of saved tensors whose targets are one array. They load only if equal.
        remarks: differences that do not stop a load, such as trainability.
    """

    def __init__(
        self,
        catalog: Catalog,
        rank: int | None,
        rename: Rename | None = None,
        cast: bool = False,
        reduce: bool = False,
        take: Callable[[Any], Memory] = intake.writable,
    ) -> None:
        self.wanted: list[Wanted] = []
        self.padding: list[Padding] = []
        self.twins: list[tuple[Wanted, Wanted]] = []
        self.missing: list[str] = []
        self.problems: list[Error] = []
        self.remarks: list[Error] = []
        self._catalog = catalog
        self._rank = rank
        self._rename = rename or {}
        self._cast = cast
        self._reduce = reduce
        self._take = take
        self._used: set[str] = set()
        self._places: dict[object, Wanted] = {}

    def add_state(self, state: State) -> None:
        for key, value in entries_of(state):
            try:
                targets = tensors_of_entry(key, value, self._rank, self._take)
                self.padding += flat_padding(key, value, self._rank, self._take)
            except Error as error:
                self._note(error, key)
                continue
            for name, shard, memory in targets:
                try:
                    self._add(name, shard, memory)
                except Error as error:
                    self._note(error, name)

    def report(self) -> LoadReport:
        return LoadReport(
            tuple(dict.fromkeys(each.name for each in self.wanted)),
            tuple(dict.fromkeys(self.missing)),
            tuple(name for name in self._catalog.tensors if name not in self._used),
        )

    def _note(self, error: Error, name: str) -> None:
        error.tensor = name if error.tensor is None else error.tensor
        if error.code != Code.MISMATCH:
            raise error
        self.problems.append(error)

    def _add(self, name: str, shard: Shard, memory: Memory) -> None:
        info = self._find(name, shard)
        if info is None:
            self.missing.append(name)
            return
        self._used.add(info.name)
        self._compare_labels(name, shard, info)
        self.problems += dtype_faults(name, info, memory, self._cast)
        reduced = self._reduce and info.reduction is not None
        shape = info.shape[1:] if reduced else info.shape
        try:
            view = view_in(shape, shard, self._rank)
            wanted = Wanted(
                name, info, view, check_local_shape(memory, view, shard, self._rank), reduced
            )
        except Error as error:
            if info.reduction is not None and not reduced:
                error.cause += "; it has one row per addend, which reduce=True adds up"
            raise
        if view.region.size:
            first = self._places.setdefault(place_of(memory), wanted)
            if first is not wanted and (first.info is not info or first.view.region != view.region):
                self.twins.append((first, wanted))
        self.wanted.append(wanted)

    def _compare_labels(self, name: str, shard: Shard, info: TensorInfo) -> None:
        if shard.trainable != info.trainable and None not in (shard.trainable, info.trainable):
            ours, saved = ("trainable", "frozen") if shard.trainable else ("frozen", "trainable")
            self.remarks.append(mismatch(f"the target is {ours}, but it was saved {saved}", name))
        for alias in as_names(shard.aliases, "an alias") if shard.aliases else ():
            if (self._catalog.find(self._renamed(alias)) or info) is not info:
                cause = f"the target is tied to {alias!r}, but they were not saved as tied"
                self.remarks.append(mismatch(cause, name))
        if QUANTIZED in shard.attributes:
            expected, found = _quantization(shard.attributes), _quantization(info.attributes)
            if not same(expected, found):
                cause = f"the target is quantized as {expected}, but {found} was saved"
                self.problems.append(mismatch(cause, name))

    def _renamed(self, name: str) -> str:
        return self._rename(name) if callable(self._rename) else self._rename.get(name, name)

    def _find(self, name: str, shard: Shard) -> TensorInfo | None:
        """By its name or its aliases, unless that gives other state than the Shard says it is."""
        names = (name, *as_names(shard.aliases, "an alias")) if shard.aliases else (name,)
        for each in names:
            if (by_name := self._catalog.find(renamed := self._renamed(each))) is not None:
                if shard.parameter is None or by_name.parameter is None or renamed != each:
                    return by_name
                break
        if shard.parameter is None:
            return None
        parameter = self._renamed(shard.parameter)
        optimizer = shard.optimizer or (DEFAULT_OPTIMIZER if shard.slot else None)
        for owner in (parameter, *names_of(self._catalog, parameter)):  # READ-7
            if (info := self._catalog.find_state(optimizer, owner, shard.slot)) is not None:
                return info
        return None


def check_tied_state(catalog: Catalog, tensors: Iterable[TensorInfo]) -> None:
    """Refuse state that is there twice, under two names of one parameter. Either could be meant."""
    seen: dict[object, TensorInfo] = {}
    for info in tensors:
        if info.parameter is not None:
            key = info.optimizer, names_of(catalog, info.parameter)[0], info.slot
            if (twin := seen.setdefault(key, info)) is not info:
                cause = f"{twin.name!r} is the same state, under a name that is tied to its own"
                raise Error(Code.INVALID_ARGUMENT, cause, tensor=info.name)


def names_of(catalog: Catalog, parameter: str) -> tuple[str, ...]:
    """A tied parameter's state may have been saved under any of its names."""
    owner = catalog.find(parameter)
    return (owner.name, *owner.aliases) if owner else (parameter,)


def view_in(shape: Shape, shard: Shard, rank: int | None) -> View:
    """What `shard` holds of a tensor of `shape`, which must be the one that it expects."""
    if shard.shape is not None and as_shape(shard.shape) != shape:
        raise mismatch(f"the target's logical shape is {tuple(shard.shape)}, but {shape} was saved")
    return view_of(shape, shard.layout, shard.region, rank)


def dtype_faults(name: str, info: TensorInfo, memory: Memory, cast: bool) -> list[Error]:
    if memory.dtype == info.dtype:
        return []
    is_packed = QUANTIZED in info.attributes and info.dtype.kind in "iu"
    can_cast = not is_packed and (info.dtype.kind != "c" or memory.dtype.kind == "c")
    if cast and can_cast:
        return []
    hint = "; cast=True converts it" if can_cast else ""
    hint = "; packed words cannot be converted" if is_packed else hint
    return [mismatch(f"the target is {memory.dtype}, but {info.dtype} was saved{hint}", name)]


def flat_padding(
    key: str, value: object, rank: int | None, take: Callable[[Any], Memory]
) -> list[Padding]:
    if not isinstance(value, FlatShard):
        return []
    assert rank is not None
    memory = take(value.array)
    padding, at, length = [], 0, memory.shape[0]
    for where in (*value.buffer.local_slices(rank).values(), slice(length, length)):
        if at < min(where.start, length):
            padding.append((key, memory.sliced(at, min(where.start, length))))
        at = where.stop
    return padding


def require_match(
    report: LoadReport, problems: Sequence[Error], *, strict: bool, partial: bool, file: str | None
) -> None:
    """Raise one Error that lists all that stands in the way of a load."""
    faults = list(map(str, problems))
    if strict and report.missing:
        faults.append(
            f"not in the checkpoint: {list_some(map(repr, report.missing))}"
            " (strict=False skips them)"
        )
    if strict and report.unused and not partial:
        faults.append(
            f"saved but not asked for: {list_some(map(repr, report.unused))}"
            " (partial=True allows that)"
        )
    if not faults:
        return
    if len(faults) == len(problems) == 1:
        error = Error(Code.MISMATCH, problems[0].cause, tensor=problems[0].tensor, file=file)
    else:
        cause = "the state does not match the checkpoint:\n  " + list_some(faults, 50, "\n  ")
        error = Error(Code.MISMATCH, cause, file=file)
    error.problems = (*problems, *(name_faults(report, partial) if strict else ()))
    raise error


def name_faults(report: LoadReport, partial: bool) -> list[Error]:
    unused = () if partial else report.unused
    return [mismatch("not in the checkpoint", name) for name in report.missing] + [
        mismatch("saved but not asked for", name) for name in unused
    ]


def mismatch(cause: str, tensor: str | None = None) -> Error:
    return Error(Code.MISMATCH, cause, tensor=tensor)


def _quantization(attributes: Mapping[str, object]) -> object:
    """The label without the weight's name, which a renamed load changes."""
    label = attributes.get(QUANTIZED)
    return {k: v for k, v in label.items() if k != "weight"} if isinstance(label, dict) else label


class Target(NamedTuple):
    """Where a region of a saved tensor is wanted."""

    name: str
    placement: Placement
    memory: Memory
