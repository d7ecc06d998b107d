"""Plan reads: group the copies out of one stored array by the chunks that they need. No I/O."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from anyshard._devices.device import CopyIn
from anyshard._documents.arrays import ArrayMetadata
from anyshard._layout.copies import clip, without_gaps
from anyshard._layout.integers import ceil_div


class Window(NamedTuple):
    """Adjacent chunks of one object, all needed. Sources count from the start of the array."""

    chunks: range
    moves: list[CopyIn]  # in order of source


def plan_windows(
    metadata: ArrayMetadata, moves: Iterable[CopyIn], window_bytes: int
) -> Iterator[Window]:
    chunk_bytes = metadata.chunk_bytes
    object_bytes = metadata.chunks_per_object * chunk_bytes
    frame_bytes = max(window_bytes // chunk_bytes, 1) * chunk_bytes

    # Each object is divided into frames, and each copy is cut at their edges.
    frames: defaultdict[int, list[CopyIn]] = defaultdict(list)
    for move in moves:
        for copy in without_gaps(move.copy, chunk_bytes) if move.copy.shape else (move.copy,):
            at, end = copy.source, copy.source_stop
            while at < end:
                within = at % object_bytes
                start = at - within % frame_bytes
                at = min(start + frame_bytes, at - within + object_bytes)
                if copy is move.copy and start <= copy.source and end <= at:
                    frames[start].append(move)
                else:
                    frames[start] += [CopyIn(part, *move[1:]) for part in clip(copy, start, at)]

    for start in sorted(frames):
        first = stop = -1
        run: list[CopyIn] = []
        for move in sorted(frames[start], key=lambda move: move.copy.source):
            if (chunk := move.copy.source // chunk_bytes) > stop:
                if run:
                    yield Window(range(first, stop), run)
                first, run = chunk, []
            run.append(move)
            stop = max(stop, ceil_div(move.copy.source_stop, chunk_bytes))
        if run:
            yield Window(range(first, stop), run)
