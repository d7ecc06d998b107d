"""Which tensors have changed since the last step, and whether a patch would pay."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from anyshard._dtypes import Array
from anyshard._job.publishing.spool import word_of
from anyshard._layout.region import subrange
from anyshard._options import BATCH_BYTES
from anyshard._sources.source import cut_into_batches
from anyshard._threads import share_out
from anyshard._write.packing import Feed, Piece, with_bytes

_SAMPLE_BYTES = 4096  # from each batch's worth of a piece
_MOST_CHANGED = 0.5  # Beyond this share, a patch saves too little to be worth its readers' time.


class Ballot(NamedTuple):
    """What one rank has found. It goes to the others as JSON."""

    base: str | None  # the save that its snapshot holds, if it is willing to patch that
    new: Sequence[str] = ()  # those of which its snapshot lacks a piece
    changed: Sequence[str] = ()
    unchanged: Sequence[str] = ()
    changed_bytes: float = 0  # an estimate
    nbytes: int = 0


class PatchPlan(NamedTuple):
    """What all ranks agree on. Any other tensor is patched."""

    whole: Sequence[str]
    unchanged: Sequence[str]


def tally(given: list[Any]) -> PatchPlan | None:
    """None calls for a full step."""
    ballots = [Ballot(*each) for each in given]
    if any(each.base is None or each.base != ballots[0].base for each in ballots):
        return None
    changed_bytes = sum(each.changed_bytes for each in ballots)
    if changed_bytes > _MOST_CHANGED * sum(each.nbytes for each in ballots):
        return None
    whole = {name for each in ballots for name in each.new}
    stored = whole.union(*(each.changed for each in ballots))
    unchanged = dict.fromkeys(name for each in ballots for name in each.unchanged)
    return PatchPlan(sorted(whole), [name for name in unchanged if name not in stored])


def changed_bytes(
    pieces: Sequence[Piece], kept: Callable[[Piece], Array], threads: int
) -> dict[str, float]:
    """For each tensor that differs from what is `kept`, about how many bytes' worth of elements.

    Samples give the amounts. A tensor is left out only once all of it has been compared.
    """
    found: defaultdict[str, float] = defaultdict(float)

    def count(batch: list[Piece]) -> Iterator[tuple[Piece, int]]:
        for buffers in batch[0].feed.stream([batch]):
            for piece, data in with_bytes(batch, buffers):
                word = word_of(piece.tensor)
                if differing := np.count_nonzero(data.view(word) != kept(piece).view(word)):
                    yield piece, int(differing) * word.itemsize

    def search(taken: Iterator[list[Piece]]) -> None:
        for batch in taken:
            if unsure := [piece for piece in batch if piece.tensor.name not in found]:
                for piece, nbytes in count(unsure):
                    found[piece.tensor.name] += nbytes

    samples = [each for piece in pieces for each in _samples(piece)]
    weights = {(piece.region, piece.tensor.name): weight for piece, weight in samples}
    for batch in batches_by_feed([piece for piece, _ in samples]):
        for piece, nbytes in count(batch):  # One that a batch's edge has cut counts as itself.
            found[piece.tensor.name] += nbytes * weights.get((piece.region, piece.tensor.name), 1)
    rest = [p for p in pieces if p.tensor.name not in found and p.nbytes > _SAMPLE_BYTES]
    share_out(batches_by_feed(rest), search, threads)
    return found


def batches_by_feed(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """The pieces in batches, cut at their edges. All of a batch has one feed."""
    alike: defaultdict[Feed, list[Piece]] = defaultdict(list)
    for piece in pieces:
        alike[piece.feed].append(piece)
    return [
        [own[number]._replace(region=part) for number, part in batch]
        for own in alike.values()
        for batch in cut_into_batches([piece[:2] for piece in own], BATCH_BYTES)
    ]


def _samples(piece: Piece) -> Iterator[tuple[Piece, float]]:
    """Each with the number of bytes that one of its own stands for."""
    size, itemsize = piece.region.size, piece.tensor.dtype.itemsize
    for start in range(0, size, BATCH_BYTES // itemsize):
        span = min(size - start, BATCH_BYTES // itemsize)
        length = min(span, _SAMPLE_BYTES // itemsize)
        first = start + (span - length) // 2
        yield piece._replace(region=subrange(piece.region, first, first + length)), span / length
