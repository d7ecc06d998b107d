"""A Source whose tensors lie as raw bytes in local files."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from anyshard import _limits
from anyshard._devices.host import Scratch, run_copy
from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._dtypes import Array, DType
from anyshard._errors import blame
from anyshard._formats.importing.checksums import FileRun
from anyshard._layout.copies import Copy, Placement, packed_placement, plan_copies
from anyshard._layout.finder import Finder
from anyshard._layout.integers import Shape
from anyshard._layout.region import Region, whole
from anyshard._sources.adapted import AdaptedSource
from anyshard._sources.problems import unsupported
from anyshard._sources.source import Read, Source
from anyshard._storage import files
from anyshard._storage.versions import FileVersions, current_versions

_LEAST_WINDOW, _CACHED_WINDOW = 2**16, 2**20
MOST_VALUE_BYTES = 2**24


class FilePiece(NamedTuple):
    path: str
    placement: Placement  # in bytes from the start of the file, with no negative stride
    rank: int = 0
    extent: FileRun | None = None  # the checksummed bytes that it lies in
    signs: tuple[str, ...] = ()  # "conj" and "neg", for a whole tensor that is such a view


class StoredPart(NamedTuple):
    """One of the tensors that a tensor subclass, or a shard of one, is made of."""

    shard: str  # as `shard_suffix` gives it, or ""
    component: str  # "" for a shard that is a plain tensor
    structure: Mapping[str, Any]
    shape: Shape  # of the subclass
    tensor: StoredTensor


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor that an importer has found, and not yet named."""

    shape: Shape
    dtype: DType
    pieces: tuple[FilePiece, ...]
    trainable: bool | None = None
    is_fp4: bool = False  # Its dtype is then uint8.
    parts: tuple[StoredPart, ...] = ()  # in place of pieces

    def read(self) -> Array:
        """For the little that an importer must look at, such as a step count."""
        _limits.check("the size of a tensor in a value", self.nbytes, MOST_VALUE_BYTES)
        return self._read(whole(self.shape), self.pieces).reshape(self.shape)

    def peek(self, region: Region) -> Array:
        """A few elements, without the CRC that would take a read of all their neighbours."""
        return self._read(region, [piece._replace(extent=None) for piece in self.pieces])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def identity(self) -> object:
        """Equal for two that are the very same bytes, which is a tie. None if it has no bytes."""
        places = [(each.path, each.placement, each.signs) for each in self.pieces]
        return (self.dtype, *places) if places and all(self.shape) else None

    def _read(self, region: Region, pieces: Sequence[FilePiece]) -> Array:
        if self.parts:
            raise unsupported("a tensor subclass stands where only a plain tensor can be read")
        array = np.empty(region.size, self.dtype)
        _fill(array.view(np.uint8), 0, region, self.dtype, pieces, Scratch())
        return array


@dataclass(frozen=True)
class FileSource:
    """The importer that builds one checks that each tensor's pieces cover it exactly once."""

    catalog: Catalog
    pieces: Mapping[str, Sequence[FilePiece]]
    values_by_rank: Sequence[Mapping[str, Any]] = ()
    versions: FileVersions = field(default_factory=current_versions, repr=False)
    _finders: dict[str, Finder[FilePiece]] = field(default_factory=dict, init=False, repr=False)

    def read_regions(self, reads: Sequence[Read], buffer: memoryview) -> None:
        target, scratch, offset = np.asarray(buffer), Scratch(), 0
        with self.versions.watching(), blame() as culprit:
            for info, region in reads:
                culprit.tensor = info.name
                _fill(target, offset, region, info.dtype, self._near(info, region), scratch)
                offset += region.size * info.dtype.itemsize

    def explicit_pieces(self, info: TensorInfo) -> list[tuple[int, Region]]:
        return [(piece.rank, piece.placement.region) for piece in self.pieces[info.name]]

    def rank_values(self, rank: int) -> Mapping[str, Any]:
        return self.values_by_rank[rank]

    def _near(self, info: TensorInfo, region: Region) -> Sequence[FilePiece]:
        pieces = self.pieces[info.name]
        if len(pieces) == 1:
            return pieces
        if info.name not in self._finders:
            regions = ((piece.placement.region, piece) for piece in pieces)
            self._finders[info.name] = Finder(info.shape, regions)
        return self._finders[info.name].near(region)


def has_checksums(source: Source) -> bool:
    """Whether reads of another tool's files check every byte of every tensor."""
    while isinstance(source, AdaptedSource):
        source = source.inner
    return isinstance(source, FileSource) and all(
        piece.extent is not None and piece.extent.crc is not None
        for pieces in source.pieces.values()
        for piece in pieces
        if piece.placement.region.size
    )


def _fill(
    target: Array,
    offset: int,
    region: Region,
    dtype: DType,
    pieces: Sequence[FilePiece],
    scratch: Scratch,
) -> None:
    itemsize = dtype.itemsize
    wanted = packed_placement(region, itemsize)
    for path, placement, _, extent, _ in pieces:
        # Planned from byte 0, so that pieces of one shape share a cached plan.
        for planned in plan_copies(placement._replace(offset=0), wanted, itemsize):
            copy = planned.shifted(placement.offset, offset)
            _read(path, copy, target, scratch)
            if extent is None:
                continue
            if not copy.shape and copy.width == extent.size:
                extent.check_against(target.data[copy.target : copy.target + copy.width])
            else:
                extent.check()
    for sign in pieces[0].signs if pieces else ():
        elements = target[offset : offset + region.size * itemsize].view(dtype)
        (np.conjugate if sign == "conj" else np.negative)(elements, out=elements)


def _read(path: str, copy: Copy, target: Array, scratch: Scratch) -> None:
    span = copy.source_stop - copy.source
    if span == copy.width == copy.nbytes:
        files.read_into(path, copy.source, [target.data[copy.target : copy.target + copy.width]])
    elif span <= max(min(len(target), _worth_reading(copy)), _LEAST_WINDOW):
        window = scratch.take(span)
        files.read_into(path, copy.source, [window.data])
        run_copy(window, target, copy.shifted(-copy.source, 0))
    else:
        for half in _halves(copy):
            _read(path, half, target, scratch)


def _worth_reading(copy: Copy) -> int:
    """Smaller windows would skip nothing between rows that are close, and only take more calls."""
    are_close = 2 * max(copy.source_strides) <= _LEAST_WINDOW
    return max(4 * copy.nbytes, _CACHED_WINDOW * are_close)


def _halves(copy: Copy) -> Iterator[Copy]:
    """Cut along the longest source stride. The source may be transposed, or may repeat itself."""
    dims = [dim for dim, extent in enumerate(copy.shape) if extent > 1]
    dim = max(dims, key=copy.source_strides.__getitem__)
    middle = copy.shape[dim] // 2
    for start, stop in ((0, middle), (middle, copy.shape[dim])):
        moved = copy.shifted(start * copy.source_strides[dim], start * copy.target_strides[dim])
        yield moved._replace(shape=(*copy.shape[:dim], stop - start, *copy.shape[dim + 1 :]))
