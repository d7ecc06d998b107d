"""A Feed whose bytes are read from somewhere, such as another checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from anyshard._devices.host import Scratch
from anyshard._sources.source import Read, nbytes_of
from anyshard._write.packing import Piece


@dataclass(frozen=True, eq=False)
class SourceFeed:
    read_regions: Callable[[Sequence[Read], memoryview], None]  # as a Source's
    may_change = False

    def stream(self, batches: Iterable[Sequence[Piece]]) -> Iterator[Sequence[memoryview]]:
        scratch = Scratch()
        for batch in batches:
            reads = [piece[:2] for piece in batch]
            self.read_regions(reads, buffer := scratch.take(nbytes_of(reads)).data)
            yield [buffer]
