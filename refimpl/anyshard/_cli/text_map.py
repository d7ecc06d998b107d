"""Draw an ownership map in a terminal: a cell between each two cuts, so no piece is too thin."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, product

import click

from anyshard._cli.notation import ranges
from anyshard._cli.ownership import OwnershipMap
from anyshard._cli.terminal import counted, size_text, table
from anyshard._errors import list_some
from anyshard._layout.region import Region

_WIDTH, _WIDEST_CELL, _MOST_BANDS, _MOST_LISTED = 72, 15, 12, 16
_GAP = -1  # in place of a rank, in the band that stands for those left out


def as_text(ownership: OwnershipMap, *, unfolded: bool) -> str:
    lines = list(ownership.caption())
    if ownership.pieces and ownership.dims:
        lines += ["", *_grid(ownership)]
    if ownership.pieces:
        lines += ["", _legend(ownership, len(ownership.pieces) if unfolded else _MOST_LISTED)]
    return "\n".join(lines)


def _grid(ownership: OwnershipMap) -> Iterator[str]:
    rectangles, (height, width) = ownership.rectangles, ownership.extents
    narrowest = max(len(str(width)), len(str(max(ownership.colours))) + 2)
    rows, row_gap = _edges((each.rows[0] for each in rectangles), height, _MOST_BANDS)
    most_columns = max(_WIDTH // (narrowest + 1), 3)
    columns, column_gap = _edges((each.columns[0] for each in rectangles), width, most_columns)
    owners = [[_GAP] * (len(columns) - 1) for _ in rows[1:]]
    for rank, down, across in rectangles:
        spans = (
            range(*(bisect_left(edges, end) for end in span))
            for edges, span in ((rows, down), (columns, across))
        )
        for row, column in product(*spans):
            if row != row_gap and column != column_gap:
                owners[row][column] = rank

    cell = max(narrowest, min(_WIDTH // (len(columns) - 1) - 1, _WIDEST_CELL))
    labels = [str(edge) if len(ownership.dims) == 2 else "" for edge in rows]
    margin = len(labels[-1])
    yield " " * (margin + 1) + "".join(f"{edge:<{cell + 1}}" for edge in columns).rstrip()
    for label, above, below in zip(labels, [None, *owners], [*owners, None], strict=True):
        yield f"{label:>{margin}} {_border(above, below, cell)}"
        if below is not None:
            yield f"{'':{margin}} {_band(ownership, below, cell)}"


def _edges(starts: Iterable[int], extent: int, most: int) -> tuple[list[int], int | None]:
    """The edges of at most `most` bands, and which band stands for the middle, if any does."""
    edges = sorted({*starts, extent})
    if len(edges) - 1 <= most:
        return edges, None
    before, after = min(most - 2, 4), 1 if most < 7 else 2
    return [*edges[: before + 1], *edges[-after - 1 :]], before


def _border(above: Sequence[int] | None, below: Sequence[int] | None, cell: int) -> str:
    """There is a line wherever the owner changes."""
    count = len(above or below or ())
    outside: Sequence[int | None] = [None] * count
    sides = [[None, *(band or outside), None] for band in (above, below)]
    text = ""
    for at in range(count + 1):
        left, right = (sides[0][n] != sides[1][n] for n in (at, at + 1))
        is_wall = any(side[at] != side[at + 1] for side in sides)
        corner = ("+" if is_wall else "-") if left or right else "|" if is_wall else " "
        text += corner + ("-" if right else " ") * cell
    return text.rstrip()


def _band(ownership: OwnershipMap, owners: Sequence[int], cell: int) -> str:
    text = ""
    for rank, run in groupby(owners):
        room = len(list(run)) * (cell + 1) - 1
        if rank == _GAP:
            text += f"|{'...':^{room}}"
        else:
            label = f"rank {rank}" if cell >= len(f"rank {max(ownership.colours)}") + 2 else rank
            text += "|" + click.style(f"{label:^{room}}", fg=(0, 0, 0), bg=ownership.colours[rank])
    return text + "|"


def _legend(ownership: OwnershipMap, most: int) -> str:
    pieces, replicas = ownership.pieces, ownership.replicas()
    listed = pieces if len(pieces) <= most else [*pieces[:3], pieces[-1]]
    rows = [
        (
            f"rank {rank}",
            size_text(region.size * ownership.info.dtype.itemsize),
            _region_text(region),
            f"also held by {ranges(replicas[rank])}" if replicas.get(rank) else "",
        )
        for rank, region in listed
    ]
    lines = table(rows, right=[1]).split("\n")
    if hidden := len(pieces) - len(listed):
        lines.insert(-1, f"... {counted(hidden, 'more piece')}; --all lists every one")
    return "\n".join(lines)


def _region_text(region: Region) -> str:
    dims = (
        list_some((f"{start}:{stop}" for start, stop in dim), 8, "+") for dim in region.intervals
    )
    return f"[{', '.join(dims)}]" + (" flat {}:{}".format(*region.flat) if region.is_flat else "")
