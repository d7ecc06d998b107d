"""Draw an ownership map as SVG, to scale along each dimension."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from html import escape

from anyshard._cli.ownership import Colour, OwnershipMap

_HEIGHT, _WIDTH, _MOST_PER_ELEMENT = 300, 720, 48
_LEFT, _LINE, _LETTER = 72, 20, 8  # A letter is at most about this wide.
_LEAST_SIDE = 4  # A thin piece among a few is drawn wider than it is.
_MOST_IN_KEY = 8


def as_svg(ownership: OwnershipMap) -> str:
    caption = list(ownership.caption())
    height, width = (
        min(most, _MOST_PER_ELEMENT * extent)
        for most, extent in zip((_HEIGHT, _WIDTH), ownership.extents, strict=True)
    )
    top = _LINE * len(caption) + 44
    parts = [_text(_LEFT, 26 + _LINE * n, line, "start") for n, line in enumerate(caption)]
    if ownership.pieces:
        parts += _plane(ownership, top, height, width)
        parts += _key(ownership.colours, top + height + _LINE)
    full_width = _LEFT + max(_WIDTH, _LETTER * max(map(len, caption))) + 48
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{full_width}"'
        f' height="{top + height + 56}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        *parts,
        "</svg>",
    ]
    return "\n".join(lines).encode("ascii", "xmlcharrefreplace").decode()


def _plane(ownership: OwnershipMap, top: int, height: int, width: int) -> Iterator[str]:
    (rows, columns), rectangles = ownership.extents, ownership.rectangles
    down, across = height / rows, width / columns
    least = _LEAST_SIDE if len(rectangles) * _LEAST_SIDE < _HEIGHT / 2 else 0
    is_flat = any(region.is_flat for _, region in ownership.pieces)
    boxes = []
    for rank, down_span, across_span in rectangles:
        # Edges are snapped to what floats hold exactly, or rounding would leave seams.
        y, bottom = (top + round(edge * down * 16) / 16 for edge in down_span)
        x, right = (_LEFT + round(edge * across * 16) / 16 for edge in across_span)
        boxes.append((rank, x, y, right - x, bottom - y))
    boxes.sort(key=lambda box: min(box[3:]) < least)  # The widened ones go on top.
    borders, labels = [], []
    for rank, x, y, w, h in boxes:
        size = max(w, least), max(h, least)
        yield _rect(x, y, *size, ownership.colours[rank], f"<title>rank {rank}</title>")
        if not is_flat:  # A flat piece is several rectangles, with no border between them.
            borders += [f"M{x:g} {y:g}v{h:g}"] if w >= 6 and x > _LEFT else []
            borders += [f"M{x:g} {y:g}h{w:g}"] if h >= 6 and y > top else []
        fitting = [text for text in (f"rank {rank}", str(rank)) if _LETTER * len(text) + 8 <= w]
        if fitting and h >= 14:
            labels.append(_text(x + w / 2, y + h / 2 + 4, fitting[0], "middle"))
    yield f'<path d="{"".join(borders)}" stroke="white" fill="none"/>'
    yield from labels
    if ownership.dims:
        room = _LETTER * len(str(columns)) + 12
        for edge in _ticks((each.columns[0] for each in rectangles), columns, room / across):
            yield _text(_LEFT + edge * across, top - 8, str(edge), "middle")
    if len(ownership.dims) == 2:
        for edge in _ticks((each.rows[0] for each in rectangles), rows, 24 / down):
            yield _text(_LEFT - 8, top + edge * down + 4, str(edge), "end")


def _ticks(starts: Iterable[int], extent: int, apart: float) -> list[int]:
    """Both ends, and those cuts whose numbers have room."""
    ticks = [0]
    for edge in sorted(set(starts)):
        if ticks[-1] + apart <= edge <= extent - apart:
            ticks.append(edge)
    return [*ticks, extent]


def _key(colours: dict[int, Colour], top: int) -> Iterator[str]:
    """Each of a few ranks, or the first, the last and some between."""
    ranks, count = list(colours), min(len(colours), _MOST_IN_KEY)
    for place in range(count):
        rank = ranks[place * (len(ranks) - 1) // max(count - 1, 1)]
        x = _LEFT + place * _WIDTH / _MOST_IN_KEY
        yield _rect(x, top, 14, 14, colours[rank])
        yield _text(x + 18, top + 12, f"rank {rank}", "start")


def _rect(x: float, y: float, w: float, h: float, colour: Colour, content: str = "") -> str:
    return (
        f'<rect x="{x:.7g}" y="{y:.7g}" width="{w:.7g}" height="{h:.7g}"'
        f' fill="#{bytes(colour).hex()}" shape-rendering="crispEdges">{content}</rect>'
    )


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text, False)}</text>'
