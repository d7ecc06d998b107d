"""Pair a caller's state with the saved tensors, and find every difference before any read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from typing import NamedTuple

from anyshard import _dtypes
from anyshard._devices import intake
from anyshard._devices.device import Memory
from anyshard._documents.catalog import TensorInfo, as_names
from anyshard._documents.conventions import QUANTIZED
from anyshard._documents.values import same
from anyshard._errors import Code, Error, list_some
from anyshard._layout.copies import Placement, view_placement
from anyshard._layout.integers import as_shape
from anyshard._layout.view import View
from anyshard._state.names import SavedNames
from anyshard._state.resolve import (
    BARE,
    Intake,
    entries_of,
    place_of,
    resolve,
    tensors_of_entry,
)
from anyshard._state.shards import FlatShard, Shard, State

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
    """Pairs targets with their sources, and collects every difference, not the first (READ-3).

    Args:
        cast: whether to convert. None where no option could help, so that no error suggests one.
        origin: how an error speaks of a source: "but float32 was saved".

    Attributes:
        twins: pairs of sources whose targets are one array. They load only if equal.
        remarks: differences that do not stop a load, such as trainability.
        used: the sources that a target has asked for.
    """

    def __init__(
        self,
        rank: int | None,
        *,
        cast: object = False,
        reduce: bool = False,
        take: Intake = intake.writable,
        origin: str = "was saved",
    ) -> None:
        self.wanted: list[Wanted] = []
        self.padding: list[Padding] = []
        self.twins: list[tuple[Wanted, Wanted]] = []
        self.missing: list[str] = []
        self.problems: list[Error] = []
        self.remarks: list[Error] = []
        self.used: set[str] = set()
        self._rank = rank
        self._cast = cast
        self._reduce = reduce
        self._take = take
        self._origin = origin
        self._places: dict[object, Wanted] = {}

    def add_state(self, state: State, names: SavedNames) -> None:
        """Each target with the saved tensor that its name stands for."""
        for name, shard, memory in self.targets_in(state):
            try:
                if (info := names.source_of(name, shard)) is None:
                    self.missing.append(name)
                    continue
                if shard is not BARE:
                    self._compare_declarations(name, shard, info, names)
            except Error as error:
                self._note(error, name)
            else:
                self.add(name, shard, memory, info)

    def targets_in(self, state: State) -> Iterator[tuple[str, Shard, Memory]]:
        for key, value in entries_of(state):
            try:
                targets = tensors_of_entry(key, value, self._rank, self._take)
                if isinstance(value, FlatShard):
                    self.padding += _flat_padding(key, value, self._rank, self._take)
            except Error as error:
                self._note(error, key)
            else:
                yield from targets

    def add(self, name: str, shard: Shard, memory: Memory, info: TensorInfo) -> Wanted | None:
        """One target with its source. None if their shapes do not fit."""
        self.used.add(info.name)
        reduced = self._reduce and info.reduction is not None
        shape = info.shape[1:] if reduced else info.shape
        try:
            if memory.dtype != info.dtype:
                self._check_cast(name, shard, memory, info)
            if shard.shape is not None and as_shape(shard.shape) != shape:
                cause = f"the target's logical shape is {tuple(shard.shape)}"
                raise mismatch(f"{cause}, but {shape} {self._origin}")
            view, memory = resolve(shard, memory, self._rank, shape)
        except Error as error:
            if info.reduction is not None and not reduced and self._cast is not None:
                error.cause += "; it has one row per addend, which reduce=True adds up"
            self._note(error, name)
            return None
        self.keep(wanted := Wanted(name, info, view, memory, reduced))
        return wanted

    def keep(self, wanted: Wanted) -> None:
        """A target that fits its source. Only here does it matter where in memory it is."""
        if wanted.view.region.size:
            first = self._places.setdefault(place_of(wanted.memory), wanted)
            if first is not wanted and _are_twins(first, wanted):
                self.twins.append((first, wanted))
        self.wanted.append(wanted)

    def report(self, sources: Iterable[str]) -> LoadReport:
        return LoadReport(
            tuple(dict.fromkeys([each.name for each in self.wanted])),
            tuple(dict.fromkeys(self.missing)),
            tuple(filterfalse(self.used.__contains__, sources)),
        )

    def _note(self, error: Error, name: str) -> None:
        error.tensor = name if error.tensor is None else error.tensor
        if error.code != Code.MISMATCH:
            raise error
        self.problems.append(error)

    def _compare_declarations(
        self, name: str, shard: Shard, info: TensorInfo, names: SavedNames
    ) -> None:
        if shard.trainable != info.trainable and None not in (shard.trainable, info.trainable):
            ours, saved = ("trainable", "frozen") if shard.trainable else ("frozen", "trainable")
            self.remarks.append(mismatch(f"the target is {ours}, but it was saved {saved}", name))
        for alias in as_names(shard.aliases, "an alias") if shard.aliases else ():
            if (names.find(alias) or info) is not info:
                cause = f"the target is tied to {alias!r}, but they were not saved as tied"
                self.remarks.append(mismatch(cause, name))
        if QUANTIZED in shard.attributes:
            expected, found = _quantization(shard.attributes), _quantization(info.attributes)
            if not same(expected, found):
                cause = f"the target is quantized as {expected}, but {found} {self._origin}"
                self.problems.append(mismatch(cause, name))

    def _check_cast(self, name: str, shard: Shard, memory: Memory, info: TensorInfo) -> None:
        cause = f"the target is {memory.dtype}, but {info.dtype} {self._origin}"
        sides = (info.attributes, info.dtype), (shard.attributes, memory.dtype)
        if any(QUANTIZED in labels and dtype.kind in "iu" for labels, dtype in sides):
            cause += "; packed words cannot be converted"
        elif self._cast is not None and (info.dtype.kind != "c" or memory.dtype.kind == "c"):
            if not self._cast:
                cause += "; cast=True converts it"
            elif not (asked := _dtypes.spelled(self._cast)) or not _is_rival(
                asked, memory.dtype.name
            ):
                return
            else:
                cause += f"; a load converts to the target's dtype, with cast=True, not to {asked}"
        self.problems.append(mismatch(cause, name))


def _are_twins(first: Wanted, second: Wanted) -> bool:
    """Of two targets in one place."""
    return first.info is not second.info or first.view.region != second.view.region


def _flat_padding(key: str, value: FlatShard, rank: int | None, take: Intake) -> list[Padding]:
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


def _is_rival(asked: str, found: str) -> bool:
    """Naming a float says nothing of the integers, as in an export."""
    return asked != found and ("float" in asked) == ("float" in found)


def _quantization(attributes: Mapping[str, object]) -> object:
    """The label without the weight's name, which a renamed load changes."""
    label = attributes.get(QUANTIZED)
    return {k: v for k, v in label.items() if k != "weight"} if isinstance(label, dict) else label


class Target(NamedTuple):
    """Where a region of a saved tensor is wanted."""

    name: str
    placement: Placement
    memory: Memory
