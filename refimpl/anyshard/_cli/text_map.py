"""Draw an ownership map, as text or as SVG."""

from __future__ import annotations

import string
from collections.abc import Iterator
from html import escape
from itertools import groupby, pairwise

import click
import numpy as np

from anyshard._cli.ownership import OwnershipMap, describe_region
from anyshard._cli.terminal import printable, size_text, table
from anyshard._dtypes import Array

_SYMBOLS = string.digits + string.ascii_lowercase + string.ascii_uppercase
_COLOURS = (
    *((141, 211, 199), (253, 180, 98), (190, 186, 218), (251, 128, 114)),
    *((128, 177, 211), (179, 222, 105), (252, 205, 229), (255, 237, 111)),
)  # from ColorBrewer's Set3, by Cynthia Brewer
_MOST_LISTED = 32
_TEXT_CELLS = (24, 72)
_SVG_CELLS, _SVG_SIZE, _SVG_MARGIN = (300, 720), (300, 720), 64


def as_text(ownership: OwnershipMap) -> str:
    lines = list(_caption(ownership))
    if not ownership.pieces:
        return "\n".join(lines)
    owners = ownership.owners(*_TEXT_CELLS)
    height, width = ownership.extents
    margin, repeat = len(str(height)), 2 if 2 * owners.shape[1] <= _TEXT_CELLS[1] else 1
    lines += ["", f"{'':{margin}}  0{width if width > 1 else '':>{owners.shape[1] * repeat - 1}}"]
    for number, row in enumerate(owners.tolist()):
        cells = "".join(_painted(rank, len(list(run)) * repeat) for rank, run in groupby(row))
        lines.append(f"{number * height // len(owners):>{margin}}  {cells}")

    itemsize, listed = ownership.info.dtype.itemsize, ownership.pieces[:_MOST_LISTED]
    rows = [
        (f"rank {r}", size_text(region.size * itemsize), describe_region(region))
        for r, region in listed
    ]
    legend = zip(listed, table(rows, right=[1]).split("\n"), strict=True)
    lines += ["", *(f"{_painted(rank, 1)}  {line}" for (rank, _), line in legend)]
    if unlisted := len(ownership.pieces) - len(listed):
        lines.append(f"and {unlisted:,} more pieces; symbols repeat every {len(_SYMBOLS)} ranks")
    return "\n".join(lines)


def as_svg(ownership: OwnershipMap) -> str:
    caption, (rows, columns) = list(_caption(ownership)), ownership.extents
    height, width = (min(size, 48 * n) for size, n in zip(_SVG_SIZE, (rows, columns), strict=True))
    left, top = _SVG_MARGIN, 20 * len(caption) + 44
    parts = [_text(left, 26 + 20 * n, line, "start") for n, line in enumerate(caption)]
    if ownership.pieces:
        owners = ownership.owners(*_SVG_CELLS)
        cell_height, cell_width = height / owners.shape[0], width / owners.shape[1]
        for rank, row, column, down, across in _rectangles(owners):
            x, y = left + column * cell_width, top + row * cell_height
            w, h = across * cell_width, down * cell_height
            fill = "#{:02x}{:02x}{:02x}".format(*_COLOURS[rank % len(_COLOURS)])
            parts.append(
                f'<rect x="{x:.1f}" y="{y:.1f}" width="{w:.1f}" height="{h:.1f}" fill="{fill}"'
                f' stroke="white" stroke-width="{min(1, w / 8, h / 8):.2f}">'
                f"<title>rank {rank}</title></rect>"
            )
            if h >= 16 and w >= 10 * len(str(rank)) + 4:
                label = f"rank {rank}" if w >= 76 else str(rank)
                parts.append(_text(x + w / 2, y + h / 2 + 4, label, "middle"))
        parts += [
            _text(left - 6, top - 6, "0", "end"),
            _text(left + width, top - 6, str(columns), "end"),
            _text(left - 6, top + height, str(rows), "end"),
        ]
    size = f'width="{_SVG_SIZE[1] + 2 * left}" height="{top + height + 20}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size}'
            ' font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _caption(ownership: OwnershipMap) -> Iterator[str]:
    info = ownership.info
    yield f"{printable(info.name)}: {' x '.join(map(str, info.shape)) or 'scalar'}, {info.dtype}"
    yield printable(str(info.layout))
    if ownership.replicas > 1:
        yield f"Each piece has {ownership.replicas} replicas. This shows the one that stores it."
    if len(info.shape) > 2:
        yield "Rows run through all dimensions but the last."


def _painted(rank: int, count: int) -> str:
    colour = _COLOURS[rank % len(_COLOURS)]
    return click.style(_SYMBOLS[rank % len(_SYMBOLS)] * count, fg=(0, 0, 0), bg=colour)


def _rectangles(owners: Array) -> Iterator[tuple[int, int, int, int, int]]:
    """Each block of one owner as (rank, row, column, rows, columns)."""
    growing: dict[tuple[int, int, int], int] = {}  # a run of the row above, and where it began
    for number, row in enumerate([*owners, None]):
        runs = []
        if row is not None:
            edges = [0, *(np.flatnonzero(np.diff(row)) + 1).tolist(), len(row)]
            runs = [(int(row[start]), start, stop) for start, stop in pairwise(edges)]
        continued = {run: growing.pop(run, number) for run in runs}
        for (rank, start, stop), first in growing.items():
            yield rank, first, start, number - first, stop - start
        growing = continued


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
