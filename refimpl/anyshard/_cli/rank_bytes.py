"""How many bytes each rank stores, by role."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from anyshard._cli.notation import ranges
from anyshard._cli.terminal import counted, size_text, table
from anyshard._documents.catalog import ROLES
from anyshard._layout.holders import holder_grid, pieces_near
from anyshard._layout.integers import Shape
from anyshard._layout.layout import Layout
from anyshard._layout.region import whole
from anyshard._layout.steps import Flatten, Pad, Split
from anyshard._layout.view import view_on_rank
from anyshard._sources.source import Source

Shares = Iterator[tuple[Sequence[int], int]]  # ranks, and the elements that each of them stores

_MOST_ROWS, _EXTREMES = 32, 8


def rank_table(reader: Source, *, unfolded: bool) -> str:
    """Ranks whose rows would read the same share one. Of many rows, only the extremes stay."""
    stored, world_size = stored_bytes(reader), reader.catalog.world_size
    totals = [sum(sizes[rank] for sizes in stored.values()) for rank in range(world_size)]
    cells = [tuple(map(size_text, sizes)) for sizes in zip(*stored.values(), totals, strict=True)]
    alike: defaultdict[object, list[int]] = defaultdict(list)
    for rank, own in enumerate(cells):
        alike[rank if unfolded else own].append(rank)
    groups = list(alike.values())
    if len(groups) > _MOST_ROWS and not unfolded:
        groups.sort(key=lambda ranks: -totals[ranks[0]])
        del groups[_EXTREMES:-_EXTREMES]
    rows = [("rank", *stored, "total"), *((ranges(each), *cells[each[0]]) for each in groups)]
    lines = table(rows, right=range(1, len(stored) + 2)).split("\n")
    if hidden := world_size - sum(map(len, groups)):
        lines.insert(-_EXTREMES, f"... {counted(hidden, 'more rank')}; --all lists every one")
    if len(groups) > 1 and any(totals):
        most, mean = max(totals), sum(totals) / world_size
        excess = f"{most / mean:.2f} times the mean of {size_text(mean)}"
        lines += ["", f"Rank {totals.index(most)} stores the most: {excess}."]
    return "\n".join(lines)


def stored_bytes(reader: Source) -> dict[str, list[int]]:
    """By role, and then by rank."""
    tensors = reader.catalog.tensors.values()
    roles = sorted({info.role for info in tensors}, key=ROLES.index)
    stored = {role: [0] * reader.catalog.world_size for role in roles}
    widths: Counter[tuple[Shape, Layout, int, str]] = Counter()
    for info in tensors:
        if isinstance(info.layout, Layout):
            widths[info.shape, info.layout, info.replica, info.role] += info.dtype.itemsize
        elif info.layout is not None:
            for rank, region in reader.explicit_pieces(info):
                stored[info.role][rank] += region.size * info.dtype.itemsize
    for (shape, layout, replica, role), width in widths.items():
        for ranks, size in _shares(shape, layout, replica):
            for rank in ranks:
                stored[role][rank] += size * width
    return stored


def _shares(shape: Shape, layout: Layout, replica: int) -> Shares:
    if not _never_grows(layout):
        for rank, region in pieces_near(shape, layout, replica, whole(shape)):
            yield [rank], region.size
        return

    def size_on(rank: int) -> int:
        return view_on_rank(shape, layout, rank).region.size

    storers = holder_grid(layout)[..., replica]
    for line in storers.reshape(-1, storers.shape[-1]).tolist():
        start = 0
        while start < len(line):
            size = size_on(line[start])
            stop = bisect_left(line, 1 - size, start + 1, key=lambda rank: -size_on(rank))
            yield line[start:stop], size
            start = stop


def _never_grows(layout: Layout) -> bool:
    """Whether no cut of the last step has more elements than the one before it.

    That holds under a rule, unless flattening has spread padding among the elements.
    """
    kinds = [type(step) for step in layout.steps]
    if Flatten in kinds and Pad in kinds[: kinds.index(Flatten)]:
        return False
    last = layout.steps[-1] if layout.steps else None
    return isinstance(last, Split) and isinstance(last.rule, str)
