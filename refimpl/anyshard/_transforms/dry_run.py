"""A dry run: each tensor that a conversion would write, and what it is made of."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from anyshard._documents.catalog import TensorInfo
from anyshard._errors import list_some, printable
from anyshard._layout.copies import packed_placement
from anyshard._layout.region import Intervals, whole
from anyshard._sources.adapted import AdaptedSource
from anyshard._sources.source import Source
from anyshard._transforms.expressions import Expression, stored
from anyshard._transforms.source import TransformedSource
from anyshard._transforms.tracing import Trace, trace

_MOST_INTERVALS = 3


def print_origins(source: Source, tensors: Iterable[TensorInfo]) -> None:
    for info in tensors:
        lines = [f"{' = '.join([info.name, *info.aliases])}  {info.dtype} {info.shape}"]
        lines += [f"    from {each}" for each in _origins(source, info)]
        print(*map(printable, lines), sep="\n")


def _origins(source: Source, info: TensorInfo) -> Iterator[str]:
    expression: Expression = stored(info.name, info.shape)
    if isinstance(source, TransformedSource):
        expression, source = source.expressions[info.name], source.inner
    before = source.origins if isinstance(source, AdaptedSource) else source.catalog.tensors
    traces: dict[str | None, list[Trace]] = {}
    for each in trace(expression, packed_placement(whole(info.shape), 1), 1):
        traces.setdefault(each.name, []).append(each)
    for name, own in traces.items():
        if name is None:
            yield f"new zeros, {sum(each.region.size for each in own):,} of them"
            continue
        origin, taken = before[name], ""
        if sum(each.region.size for each in own) < origin.size:
            parts = (", ".join(map(_range_text, t.region.intervals, origin.shape)) for t in own)
            taken = list_some((f"[{part}]" for part in parts), _MOST_INTERVALS, " ")
        yield origin.name + taken + ", rearranged" * any(each.copy.shape for each in own)


def _range_text(intervals: Intervals, extent: int) -> str:
    if intervals == ((0, extent),):
        return ":"
    texts = [f"{start}:{stop}" if stop - start > 1 else str(start) for start, stop in intervals]
    return "+".join(texts if len(texts) <= _MOST_INTERVALS else [*texts[:2], "..", texts[-1]])
