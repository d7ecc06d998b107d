"""A Source whose tensors are expressions over another's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyshard._devices.host import Scratch, run_copy
from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._documents.envelope import sha256
from anyshard._documents.tags import PER_RANK_ATTRIBUTE
from anyshard._dtypes import Array
from anyshard._layout.copies import packed_placement
from anyshard._layout.region import Region
from anyshard._sources.source import Read, Source, nbytes_of
from anyshard._transforms.expressions import Blank, Expression, Expressions, Stored
from anyshard._transforms.tracing import Trace, trace


@dataclass(frozen=True)
class TransformedSource:
    """`expressions` has one for each tensor of `catalog`. Blank elements read as zeros."""

    inner: Source
    catalog: Catalog
    expressions: Mapping[str, Expression]

    def read_regions(self, reads: Sequence[Read], buffer: memoryview) -> None:
        """Each region's elements are read into its own stretch, and then put in order there."""
        tensors, target = self.inner.catalog.tensors, np.asarray(buffer)
        waiting: list[Read] = []
        disordered: list[tuple[Array, list[Trace]]] = []
        begun = end = 0

        def read_waiting() -> None:
            if nbytes := nbytes_of(waiting):
                self.inner.read_regions(waiting, buffer[begun : begun + nbytes])

        for info, region in reads:
            itemsize, expression = info.dtype.itemsize, self.expressions[info.name]
            stretch = target[end : (end := end + region.size * itemsize)]
            if isinstance(expression, Stored):
                waiting.append((tensors[expression.name], region))
                continue
            traces = trace(expression, packed_placement(region, itemsize), itemsize)
            found = [(tensors[name], part) for name, part, *_ in traces if name is not None]
            waiting += found
            if len(found) < len(traces):  # The stretch is not filled, so the next read starts anew.
                read_waiting()
                waiting, begun = [], end
            if any(each.copy.shape or each.name is None for each in traces):
                disordered.append((stretch, traces))
        read_waiting()
        scratch = Scratch()
        for stretch, traces in disordered:
            _put_in_order(stretch, traces, scratch.take(len(stretch)))

    def explicit_pieces(self, info: TensorInfo) -> Sequence[tuple[int, Region]]:
        (name,) = self.expressions[info.name].stored_names()
        return self.inner.explicit_pieces(self.inner.catalog.tensors[name])

    def rank_values(self, rank: int) -> Mapping[str, Any]:
        """A buffer that each rank has saved is among them, under the tensor's name."""
        values = self.inner.rank_values(rank)
        old = {
            name: self.expressions[name].stored_names()[0]
            for name, info in self.catalog.tensors.items()
            if info.attributes.get(PER_RANK_ATTRIBUTE)
        }
        gone = set(old.values())
        kept = {name: values[name] for name in values if name not in gone}
        return kept | {name: values[old[name]] for name in old if old[name] in values}


def over(inner: Source, catalog: Catalog, expressions: Expressions) -> TransformedSource:
    """Two transforms become one, so that each element moves once."""
    if isinstance(inner, TransformedSource):
        earlier, inner = inner.expressions, inner.inner
        expressions = {n: e.over(lambda each: earlier[each.name]) for n, e in expressions.items()}
    return TransformedSource(inner, catalog, expressions)


def grown_in(source: Source) -> Expressions:
    """The tensors with elements that nothing stored supplies."""
    moved = ((n, e) for n, e in expressions_of(source).items() if e.operands)
    return {n: e for n, e in moved if any(isinstance(each, Blank) for each in e.nodes())}


def made_of_any(source: Source, stored: set[str]) -> set[str]:
    return {n for n, e in expressions_of(source).items() if stored.intersection(e.stored_names())}


def digest_of_changes(source: Source) -> str:
    return sha256(ascii(expressions_of(source)).encode())


def expressions_of(source: Source) -> Mapping[str, Expression]:
    return source.expressions if isinstance(source, TransformedSource) else {}


def _put_in_order(stretch: Array, traces: Sequence[Trace], scratch: Array) -> None:
    scratch[:], done = stretch, 0
    if any(each.name is None for each in traces):
        stretch[:] = 0
    for name, _, copy, _ in traces:
        if name is not None:
            run_copy(scratch, stretch, copy.shifted(done, 0))
            done += copy.nbytes
