"""Plan a load as an earlier one was planned, from a save whose pieces lie in the same places."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

from anyshard._devices.device import CopyIn, Memory
from anyshard._documents.catalog import Explicit, TensorTable
from anyshard._errors import Error
from anyshard._layout.copies import Copy
from anyshard._memo import Memo
from anyshard._read.fetch import ReadPlan
from anyshard._read.save_reader import SaveReader
from anyshard._state.matching import Target, Wanted
from anyshard._threads import map_threads

_MANY_TARGETS = 8  # Fewer are quick to plan, and should not displace a whole state's plan.
_COLUMNS = [*map(attrgetter, ["info.name", "view", "memory.offset", "memory.strides", "memory"])]

_ArrayNumbers = dict[int, list[int]]  # by rank, the arrays that are read


class _Planned(NamedTuple):
    arrays: _ArrayNumbers
    arrangement: list[object]
    moves: dict[tuple[int, int], list[tuple[Copy, int, str]]]  # with the numbers of their targets


_plans = Memo[_Planned]()


def plan_load(save: SaveReader, wanted: Sequence[Wanted]) -> ReadPlan:
    """As `save.plan_stored`, which reads and checks the same documents."""
    tensors = save.catalog.tensors
    if len(wanted) < _MANY_TARGETS or not isinstance(tensors, TensorTable):
        return save.plan_stored(each.target for each in wanted)
    names, views, offsets, strides, memories = (list(map(get, wanted)) for get in _COLUMNS)
    key = tensors.identity, names, views, offsets, strides

    with suppress(Error):  # The long way says which tensor a fault touches.
        if (known := _plans.recall(key)) and known.arrangement == _arrangement(save, known.arrays):
            return {
                save.part(rank).array(number): [CopyIn(c, memories[n], name) for c, n, name in own]
                for (rank, number), own in known.moves.items()
            }

    apart = [Memory._make(each) for each in memories]  # So that each move shows its target.
    pairs = zip(wanted, apart, strict=True)
    plan = save.plan_stored(Target(*each.target[:2], memory) for each, memory in pairs)
    places = save.opened_arrays()
    if plan.keys() <= places.keys():  # None is a base's.
        numbers = {id(memory): number for number, memory in enumerate(apart)}
        moves = {
            places[array]: [(copy, numbers[id(memory)], name) for copy, memory, name in own]
            for array, own in plan.items()
        }
        arrays: _ArrayNumbers = {rank: [] for rank in _explicit_ranks(tensors, names)}
        for rank, number in moves:
            arrays.setdefault(rank, []).append(number)
        pieces = sum(len(save.part(rank).part.pieces) for rank in arrays)
        items = len(wanted) + (sum(map(len, moves.values())) + pieces) // 4
        _plans.remember(key, _Planned(arrays, _arrangement(save, arrays), moves), items)
    return plan


def _arrangement(save: SaveReader, arrays: _ArrayNumbers) -> list[object]:
    """All that a plan takes from the parts, and that it checks in them."""

    def of_rank(rank: int) -> object:
        reader = save.part(rank)
        if save.store.lookups > 1:
            reader.fetch_documents()
        lengths = [reader.array(number).metadata.length for number in arrays[rank]]
        dtypes = [each.dtype for each in reader.part.arrays]
        return reader.part.pieces, reader.index().without_crcs, dtypes, lengths

    return map_threads(of_rank, list(arrays), save.store.lookups)


def _explicit_ranks(tensors: TensorTable, names: Collection[str]) -> set[int]:
    """Their indexes must cover those tensors (CORE-5), whether or not any of their data is read."""
    layouts = (tensors[name].layout for name in names)
    return {rank for each in layouts if isinstance(each, Explicit) for rank in each.ranks}
