"""Cast and transform what a rank holds on the way out. No tensor data passes between ranks."""

from __future__ import annotations

from typing import Any

from anyshard._job.publishing.narrowing import narrowed
from anyshard._job.publishing.rearranging import Rearranger
from anyshard._job.team import Team
from anyshard._sources.selection import float_type
from anyshard._transforms.transform import Transform
from anyshard._write.prepare import RankPieces


class Converter:
    """As in an export, the cast comes before the transform. A `dtype` of None casts nothing."""

    def __init__(self, dtype: Any, transform: Transform) -> None:
        self._dtype = float_type(dtype, "dtype")
        self._rearranger = Rearranger(transform) if transform.steps else None

    def convert(self, team: Team, held: RankPieces) -> RankPieces:
        """What the rank declares and stores instead. Its feeds read the same live arrays.

        All ranks call it, once for each step. Only a transform makes them meet.
        """
        cast = held if self._dtype is None else narrowed(held, self._dtype)
        if self._rearranger is None:
            return cast
        return self._rearranger.rearranged(team, cast, held.compared)
