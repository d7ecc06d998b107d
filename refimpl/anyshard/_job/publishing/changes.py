"""What has become of each tensor between an earlier step and a later one."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._dtypes import DType
from anyshard._layout.integers import Shape
from anyshard._layout.region import Region
from anyshard._layout.view import View
from anyshard._options import MIB
from anyshard._read.fetch import Fetch
from anyshard._read.fill import stored_targets
from anyshard._read.save_reader import SaveReader, read_layers
from anyshard._read.streaming import stream_into
from anyshard._sources.source import Read, Source
from anyshard._state.matching import Target, Wanted
from anyshard._transforms.expressions import Expression, stored
from anyshard._transforms.source import TransformedSource, expressions_of

# Of patches from a bucket. An object of one holds many batches, and is best fetched whole.
_KEPT_BYTES = 8 * MIB


class Portion(NamedTuple):
    """What an array is to hold, at whichever step. Equal ones hold equal bits at the same step."""

    name: str
    made_of: Expression  # over stored tensors
    saved_dtype: DType
    view: View
    shape: Shape
    dtype: DType
    reduced: bool

    @classmethod
    def of(cls, source: Source, wanted: Wanted) -> Portion:
        _, info, view, memory, reduced = wanted
        made_of = expressions_of(source).get(info.name) or stored(info.name, info.shape)
        return cls(info.name, made_of, info.dtype, view, memory.shape, memory.dtype, reduced)


class Action(Enum):
    KEEP = auto()
    PATCH = auto()
    RELOAD = auto()


@dataclass(frozen=True)
class OtherElements:
    """A Source with the tensors of `inner`, whose elements come from `read_regions`."""

    inner: Source
    elements: Callable[[Sequence[Read], memoryview], None]

    @property
    def catalog(self) -> Catalog:
        return self.inner.catalog

    def read_regions(self, reads: Sequence[Read], buffer: memoryview) -> None:
        self.elements(reads, buffer)

    def explicit_pieces(self, info: TensorInfo) -> Sequence[tuple[int, Region]]:
        return self.inner.explicit_pieces(info)

    def rank_values(self, rank: int) -> Mapping[str, Any]:
        return self.inner.rank_values(rank)


class Changes:
    """From the step whose manifest has the digest `since`, which need not be there any more."""

    def __init__(self, source: Source, since: str | None) -> None:
        self._source, reader = source, reader_of(source)
        links, reached = links_above(reader, {since} - {None})
        self._links = links if reached else None
        self._layers: dict[str, list[SaveReader] | None] = {}

    def action_for(self, portion: Portion) -> Action:
        found = [self._patches_of(name) for name in portion.made_of.stored_names()]
        if self._links is None or None in found:
            return Action.RELOAD
        if not any(found):
            return Action.KEEP
        is_as_saved = portion.dtype == portion.saved_dtype and not portion.reduced
        return Action.PATCH if is_as_saved else Action.RELOAD

    def source_for(self, action: Action) -> Source:
        """For a patch, its tensors are the XOR of the two steps. That commutes with a transform."""
        if action is Action.RELOAD:
            list(reader_of(self._source).chain())  # A broken link is found before arrays change.
            return self._source
        self._keep_objects()

        def read(reads: Sequence[Read], buffer: memoryview) -> None:
            read_layers(lambda name: self._layers[name] or (), reads, buffer)

        return with_inner(self._source, OtherElements(reader_of(self._source), read))

    def xor_into(self, targets: list[Target], fetch: Fetch) -> None:
        """If it can, it takes each patch in stored order, so that no chunk is decoded twice."""
        source, fetch = self._source, replace(fetch, xor=True)
        self._keep_objects()
        direct = (
            stored_targets(source, targets) if isinstance(source, TransformedSource) else targets
        )
        if direct is None:
            return stream_into(self.source_for(Action.PATCH), targets, fetch)
        for link in self._links or ():
            own = (each for each in direct if link in (self._layers[each.name] or ()))
            fetch.run(link.plan_stored(own))
            link.kept.clear()
        return None

    def _keep_objects(self) -> None:
        for link in (links := self._links or []):
            link.kept.most_bytes = _KEPT_BYTES // len(links)

    def _patches_of(self, name: str) -> list[SaveReader] | None:
        """None if some step has stored the tensor whole."""
        if name not in self._layers:
            layers: list[SaveReader] = []
            for link in self._links or ():
                if not link.manifest.needs_base(name):
                    return None
                layers += [link] * (name in link.manifest.patched)
            self._layers[name] = layers
        return self._layers[name]


def links_above(
    reader: SaveReader, known: Container[object]
) -> tuple[list[SaveReader], str | None]:
    """Its chain as far as the first step whose digest is `known`, and that digest, if any is."""
    if reader.root.manifest_sha256 in known:
        return [], reader.root.manifest_sha256
    links = []
    for link in reader.chain():
        links.append(link)
        if link.manifest.base and link.manifest.base.manifest_sha256 in known:
            return links, link.manifest.base.manifest_sha256
    return links, None


def reader_of(source: Source) -> SaveReader:
    reader = source.inner if isinstance(source, TransformedSource) else source
    assert isinstance(reader, SaveReader)
    return reader


def with_inner(source: Source, inner: Source) -> Source:
    """The same transform, if `source` has one, of other stored tensors."""
    return replace(source, inner=inner) if isinstance(source, TransformedSource) else inner
