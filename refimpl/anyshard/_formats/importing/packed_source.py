"""A Source for a job's many small pieces, each of which lies end to end in a file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anyshard import _dtypes
from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._formats.importing.checksums import same_bytes
from anyshard._formats.importing.file_source import FilePiece, FileSource
from anyshard._formats.importing.unpacking import Spool
from anyshard._layout.copies import packed_placement
from anyshard._layout.integers import Shape
from anyshard._layout.region import Region
from anyshard._sources.source import Read
from anyshard._storage import files


@dataclass(slots=True)
class FileBytes:
    path: str
    offset: int
    nbytes: int

    def is_copy_of(self, other: FileBytes, nbytes: int | None = None) -> bool:
        """In all their bytes, or the first `nbytes`."""
        places = (self.path, self.offset), (other.path, other.offset)
        size = self.nbytes if nbytes is None else nbytes
        return self.nbytes == other.nbytes and same_bytes(*places, size)

    def read(self) -> bytes:
        files.read_into(self.path, self.offset, [data := memoryview(bytearray(self.nbytes))])
        return bytes(data)


@dataclass(slots=True)
class PackedTensor(FileBytes):
    """Attributes:
    dtype, real: that of the bytes, and the one that they were converted from.
    spelling: the format's own word for `dtype`.
    """

    shape: Shape
    dtype: str
    real: str
    spelling: Any = None

    def equals(self, other: PackedTensor, size: int | None = None) -> bool:
        """In all their elements, or the first `size`."""
        nbytes = size and size * _dtypes.named(self.dtype).itemsize
        is_alike = (self.shape, self.dtype) == (other.shape, other.dtype)
        return is_alike and self.is_copy_of(other, nbytes)


class PackedSource:
    """Most reads are of whole pieces. Those need no plan, and share one opening of their file."""

    def __init__(
        self,
        catalog: Catalog,
        pieces: Mapping[str, Mapping[Region, FileBytes]],
        values_by_rank: Sequence[Mapping[str, Any]],
        spool: Spool,
    ) -> None:
        self._spool = spool  # Unpacked files last as long as it does.
        self.catalog, self._pieces = catalog, pieces
        self._placed: dict[str, list[FilePiece]] = {}  # made when another read needs them
        self._planned = FileSource(catalog, self._placed, values_by_rank)

    def read_regions(self, reads: Sequence[Read], buffer: memoryview) -> None:
        by_file: defaultdict[str, list[tuple[int, memoryview]]] = defaultdict(list)
        start = 0
        for info, region in reads:
            target = buffer[start : (start := start + region.size * info.dtype.itemsize)]
            if (piece := self._pieces[info.name].get(region)) is not None:
                by_file[piece.path].append((piece.offset, target))
            else:
                self._place(info)
                self._planned.read_regions([(info, region)], target)
        with self._planned.versions.watching():
            for path, wanted in by_file.items():
                files.read_scattered(path, wanted)

    def explicit_pieces(self, info: TensorInfo) -> list[tuple[int, Region]]:
        return [(0, region) for region in self._pieces[info.name]]

    def rank_values(self, rank: int) -> Mapping[str, Any]:
        return self._planned.rank_values(rank)

    def _place(self, info: TensorInfo) -> None:
        if info.name not in self._placed:
            self._placed[info.name] = [
                FilePiece(piece.path, packed_placement(region, info.dtype.itemsize, piece.offset))
                for region, piece in self._pieces[info.name].items()
                if region.size
            ]
