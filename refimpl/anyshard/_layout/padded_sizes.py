"""Keep padding to sizes that a reader can work out in 64 bits (LIM-2). Only writers check this."""

from __future__ import annotations

import math
from functools import lru_cache

from anyshard import _limits
from anyshard._layout.buffer import FlatBuffer
from anyshard._layout.integers import Shape, round_up
from anyshard._layout.layout import Layout
from anyshard._layout.steps import Flatten, Member, Pad


@lru_cache(maxsize=16384)
def check_padded_size(shape: Shape, layout: Layout) -> int:
    """Returns a bound on the length of any view: cuts, which only shorten one, are left out."""
    extents = list(shape)
    for step in layout.steps:
        if isinstance(step, Flatten):
            extents = [math.prod(extents)]
        elif isinstance(step, Pad):
            extents[step.dim] = _padded(extents[step.dim], step, layout)
            _limits.check("its padded size", math.prod(filter(None, extents)), _limits.INTEGER)
        elif isinstance(step, Member):
            _check_buffer(step.buffer)
    return math.prod(extents)


@lru_cache(maxsize=1024)
def _check_buffer(buffer: FlatBuffer) -> None:
    end = 0
    for number, (_, shape, layout) in enumerate(buffer.members):
        start = end if buffer.offsets is None else buffer.offsets[number]
        end = round_up(start + check_padded_size(shape, layout), buffer.align)
    total = _padded(buffer.length or end, buffer, layout)
    _limits.check(f"the length of buffer {buffer.name!r}", total, _limits.INTEGER)


def _padded(extent: int, padding: Pad | FlatBuffer, layout: Layout) -> int:
    multiple = math.lcm(padding.multiple, padding.per_rank * layout.mesh._size_of(padding.axes))
    _limits.check("the multiple that it is padded to", multiple, _limits.INTEGER)
    return round_up(extent, multiple)
