"""The table of tensors, in which those that differ only in layer or slot share a row."""

from __future__ import annotations

import heapq
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from anyshard._cli.notation import layout_kind, layout_text, ranges, shape_text
from anyshard._cli.terminal import counted, size_text, table
from anyshard._documents.catalog import ROLES, TensorInfo
from anyshard._dtypes import name_of
from anyshard._errors import list_some

_NUMBER = re.compile(r"(?<![0-9])([0-9]{1,9})(?![^./_])")
_MOST_ROWS = 100

AlikeTensors = Sequence[TensorInfo]


def tensor_table(tensors: Collection[TensorInfo], *, unfolded: bool) -> str:
    groups: Sequence[AlikeTensors] = [[info] for info in tensors] if unfolded else _grouped(tensors)
    shown = groups if unfolded else heapq.nlargest(_MOST_ROWS, groups, key=_nbytes)
    shown = sorted(shown, key=lambda group: place_of(group[0]))
    slots = {info.slot for info in tensors if info.slot}
    layouts: dict[object, str] = {}
    rows = [("tensor", "count", "shape", "dtype", "size", "layout", "")]
    for group in shown:
        first, own = group[0], tuple({id(info.layout): info.layout for info in group}.values())
        if own not in layouts:
            layouts[own] = layout_text(own)
        facts = f"{len(group):,}", shape_text(first.shape), name_of(first.dtype)
        size = size_text(_nbytes(group))
        rows.append((_name(group, slots), *facts, size, layouts[own], _notes(first)))
    if len(groups) == len(tensors):
        text = table([(row[0], *row[2:]) for row in rows], right=[3])
    else:
        text = table(rows, right=[1, 4])
    if hidden := len(tensors) - sum(map(len, shown)):
        size = size_text(sum(map(_nbytes, groups)) - sum(map(_nbytes, shown)))
        text += f"\nand {counted(hidden, 'more tensor')}, {size}; --all lists every one"
    return text


def _grouped(tensors: Collection[TensorInfo]) -> list[AlikeTensors]:
    groups: defaultdict[object, list[TensorInfo]] = defaultdict(list)
    numbers: dict[object, int] = {}  # Hashing a kind for each tensor would take most of the time.
    kinds: dict[int, int] = {}
    patterns: dict[str, tuple[str, ...]] = {}
    for info in tensors:
        if (kind := kinds.get(id(info.layout))) is None:
            kind = numbers.setdefault(layout_kind(info.layout), len(numbers))
            kinds[id(info.layout)] = kind
        if (stem := _stem(info)) not in patterns:
            patterns[stem] = tuple(_NUMBER.split(stem)[::2])
        notes = info.role, info.trainable is False, info.reduction, info.aliases
        groups[patterns[stem], stem == info.name, info.shape, info.dtype, kind, notes].append(info)
    return list(groups.values())


def _stem(info: TensorInfo) -> str:
    """The name, less the slot that it may end in."""
    return info.name.removesuffix(f"/{info.slot}") if info.slot else info.name


def _name(group: AlikeTensors, every_slot: Collection[str]) -> str:
    if len(group) == 1:
        return group[0].name
    columns = map(set, zip(*map(_NUMBER.split, set(map(_stem, group))), strict=True))
    stem = "".join(
        column.pop() if len(column) == 1 else f"{{{ranges(map(int, column))}}}"
        for column in columns
    )
    if _stem(group[0]) == group[0].name:
        return stem
    slots = sorted({str(info.slot) for info in group})
    if len(slots) == 1:
        return f"{stem}/{slots[0]}"
    return (
        f"{stem}/*" if len(slots) == len(every_slot) else f"{stem}/{{{list_some(slots, 4, ',')}}}"
    )


def place_of(info: TensorInfo) -> tuple[int, str]:
    """By role, and then by name with layer 2 before layer 10."""
    return ROLES.index(info.role), _NUMBER.sub(lambda number: number[0].zfill(9), info.name)


def _nbytes(group: AlikeTensors) -> int:
    return len(group) * group[0].nbytes


def _notes(info: TensorInfo) -> str:
    notes = [info.role] if info.role in ("buffer", "other") else []
    notes += ["frozen"] if info.trainable is False and info.role == "parameter" else []
    notes += [f"unreduced ({info.reduction})"] if info.reduction else []
    notes += [f"tied to {list_some(info.aliases, 3)}"] if info.aliases else []
    return ", ".join(notes)
