"""Read a DCP folder as items by key: tensors in pieces, and objects."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from anyshard import _dtypes
from anyshard._documents.packed import shard_suffix
from anyshard._documents.tags import TreePath
from anyshard._errors import Code, Error, blame
from anyshard._formats.importing.claims import RANKS, check_claim
from anyshard._formats.importing.file_source import FilePiece, StoredPart, StoredTensor
from anyshard._formats.importing.markers import is_inside
from anyshard._formats.pytorch.allow_list import (
    BUILDERS,
    SubclassView,
    TensorView,
    dtype_of,
    is_fp4,
)
from anyshard._formats.pytorch.archive import Archive
from anyshard._formats.pytorch.inert import Instance, expect, expect_counts, get, get_all, get_count
from anyshard._formats.pytorch.plain import to_plain_tree
from anyshard._formats.pytorch.saved import Parsed, Saved, read_zip
from anyshard._formats.pytorch.unpickle import unpickle
from anyshard._layout.copies import packed_placement
from anyshard._layout.coverage import check_cover
from anyshard._layout.integers import Shape, as_shape
from anyshard._layout.region import Region, check_within, whole
from anyshard._sources.problems import as_source, malformed, unsupported
from anyshard._storage import files

METADATA, DATA_SUFFIX = ".metadata", ".distcp"

_WRITER = re.compile(r"__([0-9]{1,6})_[0-9]+\.distcp")
_MOST_PATH_KEYS = 16


class _Place(NamedTuple):
    file: str
    offset: int
    length: int


class _ItemToRead(NamedTuple):
    key: str
    place: _Place
    region: Region | None  # None for an object


class _TensorHeader(NamedTuple):
    shape: Shape
    dtype: _dtypes.DType
    is_fp4: bool


@dataclass(frozen=True)
class Items:
    """The tensors and objects of a checkpoint.

    Attributes:
        paths: where the keys were in the nested state dict, for those that it is recorded of.
        writers: one more than the highest rank that wrote a file.
    """

    items: dict[str, Any]
    paths: dict[str, TreePath]
    writers: int


def is_finished(folder: str) -> bool:
    return any(os.path.isfile(os.path.join(folder, metadata_of(rank))) for rank in (None, 0))


def metadata_of(rank: int | None) -> str:
    """With use_collectives=False, each rank writes its own."""
    return METADATA if rank is None else f"__{rank}{METADATA}"


def read_items(folder: str, rank: int | None = None) -> Items:
    """With `rank`, only what that rank's own metadata lists, which need not cover a tensor."""
    path = os.path.join(folder, name := metadata_of(rank))
    if not os.path.lexists(path):
        raise malformed(f"it has no {name}: the save or the copy did not finish", file=folder)
    with as_source(path):
        with files.opened(path) as (descriptor, _), open(descriptor, "rb", closefd=False) as file:
            metadata = unpickle(file.read(), BUILDERS)[0]
        declared, wanted = _parse(metadata, is_whole=rank is None)
        for each in wanted if rank is not None else ():
            if _writer(each.place.file) != rank:
                raise malformed(f"it lists {each.place.file!r:.80}, so it is another rank's")
        paths = _paths(expect(metadata, Instance, "its content"))
    del metadata
    by_file: defaultdict[str, list[_ItemToRead]] = defaultdict(list)
    for each in wanted:
        by_file[each.place.file].append(each)
    objects: dict[str, Any] = {}
    pieces: defaultdict[str, list[FilePiece]] = defaultdict(list)
    parts: defaultdict[str, list[StoredPart]] = defaultdict(list)
    parsed: Parsed = {}
    for name, held in by_file.items():
        for (key, _, region), saved in _read_file(os.path.join(folder, name), held, parsed):
            with blame(tensor=key, file=saved.path):
                if region is None:
                    objects[key] = to_plain_tree(saved.content, saved)
                elif isinstance(saved.content, SubclassView):
                    parts[key] += _parts(saved, declared[key], region)
                else:
                    pieces[key].append(_piece(saved, declared[key], region, _writer(name)))
    # The entries are in the order of the ranks that wrote them. Only the paths keep the model's.
    ordered = {key: declared[key] for key in paths if key in declared} | declared
    items = {
        key: _tensor(entry, pieces[key], parts[key]) if entry else objects[key]
        for key, entry in ordered.items()
    }
    last = max(by_file, key=_writer, default="")
    with blame(file=os.path.join(folder, last)):
        check_claim(RANKS, _writer(last) + 1)
    return Items(items, paths, _writer(last) + 1)


def _writer(file: str) -> int:
    match = _WRITER.fullmatch(file)
    return int(match[1]) if match else 0


def _parse(
    metadata: Any, is_whole: bool
) -> tuple[dict[str, _TensorHeader | None], list[_ItemToRead]]:
    places = {}
    for index, info in get(metadata, "storage_data", dict).items():
        key = get(index, "fqn", str)
        offset = expect(index, Instance, "an index").state.get("offset")
        with blame(tensor=key):
            start = None if offset is None else expect_counts(offset, "an offset")
            places[key, start] = _place(info)
    declared: dict[str, _TensorHeader | None] = {}
    wanted = []
    covers: set[tuple[Any, ...]] = set()
    for key, entry in get(metadata, "state_dict_metadata", dict).items():
        with blame(tensor=expect(key, str, "a key")):
            chunks: list[tuple[Any, Region | None]] = [(None, None)]
            declared[key] = None
            if expect(entry, Instance, "its entry").kind.name != "BytesStorageMetadata":
                declared[key] = tensor = _declared(entry)
                boxes = [_chunk(each, tensor.shape) for each in get_all(entry, "chunks", Instance)]
                if is_whole and (cover := (tensor.shape, *boxes)) not in covers:
                    check_cover(tensor.shape, list(enumerate(region for _, region in boxes)))
                    covers.add(cover)
                chunks = list(boxes)
            for offset, region in chunks:
                if (key, offset) in places:
                    wanted.append(_ItemToRead(key, places[key, offset], region))
                elif region is None or region.size:
                    raise malformed("it is listed, but no file is said to hold it")
    return declared, wanted


def _place(info: Any) -> _Place:
    file = get(info, "relative_path", str)
    if not is_inside(file):
        raise malformed(f"it is said to be in {file!r:.80}, which is outside the folder")
    if transforms := expect(info, Instance, "a place").state.get("transform_descriptors"):
        first = expect(expect(transforms, list, "its extensions")[0], str, "an extension")
        raise unsupported(f"it was saved through the extension {first!r:.80}")
    return _Place(file, get_count(info, "offset"), get_count(info, "length"))


def _declared(entry: Instance) -> _TensorHeader:
    properties = get(entry, "properties", Instance)
    state = properties.state
    dtype = state[0] if isinstance(state, tuple) and state else get(properties, "dtype", object)
    return _TensorHeader(
        as_shape(expect_counts(get(entry, "size", object), "size")), dtype_of(dtype), is_fp4(dtype)
    )


def _chunk(chunk: Instance, shape: Shape) -> tuple[Shape, Region]:
    starts = expect_counts(get(chunk, "offsets", object), "a chunk's offsets")
    sizes = expect_counts(get(chunk, "sizes", object), "a chunk's sizes")
    if len(starts) != len(sizes):
        raise malformed(f"a chunk has offsets {starts} and sizes {sizes}")
    return starts, _box(starts, sizes, shape)


@lru_cache(maxsize=2**14)
def _box(starts: Shape, sizes: Shape, shape: Shape) -> Region:
    region = Region([(start, start + size) for start, size in zip(starts, sizes, strict=True)])
    check_within(region, shape)
    return region


def _paths(metadata: Instance) -> dict[str, TreePath]:
    recorded = metadata.state.get("planner_data")
    return {
        key: path
        for key, path in (recorded.items() if isinstance(recorded, dict) else ())
        if isinstance(path, tuple)
        and 0 < len(path) <= _MOST_PATH_KEYS
        and all(isinstance(part, str | int) for part in path)
    }


def _read_file(
    path: str, held: list[_ItemToRead], parsed: Parsed
) -> Iterator[tuple[_ItemToRead, Saved]]:
    with as_source(path), blame(tensor=held[0].key), files.opened(path) as (descriptor, size):
        for each in held:
            _, offset, length = each.place
            with blame(tensor=each.key):
                if offset + length > size:
                    raise Error(Code.CORRUPT, f"the file is cut short, at {size:,} bytes")
                try:
                    archive = Archive(path, descriptor, offset, length)
                except Error as error:
                    cause = f"bytes {offset:,} to {offset + length:,} are not what {METADATA} says"
                    raise malformed(f"{cause}; it is damaged or from another save") from error
                saved = read_zip(path, archive, parsed)
            yield each, saved


def _piece(saved: Saved, declared: _TensorHeader | None, region: Region, rank: int) -> FilePiece:
    view = expect(saved.content, TensorView, "a chunk")
    assert declared is not None
    # Where chunks are empty, several may have one offset, and so one place in a file.
    if view.dtype != declared.dtype or (view.shape != region.shape and region.size):
        raise malformed(
            f"a chunk is {view.dtype} {view.shape} where {METADATA} says {declared.dtype}"
            f" {region.shape}; the file is from another save, or its writer was at fault"
        )
    if not region.size:
        return FilePiece(saved.path, packed_placement(region, view.dtype.itemsize), rank)
    if view.signs and view.shape == declared.shape:
        return saved.tensor(view).pieces[0]._replace(rank=rank)
    return saved.piece(view, region, rank)


def _parts(saved: Saved, declared: _TensorHeader | None, region: Region) -> list[StoredPart]:
    """A chunk that is a tensor subclass. Only its class could join it with the others."""
    assert declared is not None
    chunk = to_plain_tree(saved.content, saved)
    if chunk.shape != region.shape:
        raise malformed(f"a chunk has shape {chunk.shape} where {METADATA} says {region.shape}")
    shard = "" if region.shape == declared.shape else shard_suffix(region)
    return [part._replace(shard=shard) for part in chunk.parts]


def _tensor(
    header: _TensorHeader, pieces: list[FilePiece], parts: list[StoredPart]
) -> StoredTensor:
    if not parts:
        return StoredTensor(header.shape, header.dtype, tuple(pieces), is_fp4=header.is_fp4)
    for piece in pieces:
        region = piece.placement.region
        placement = piece.placement._replace(region=whole(region.shape))
        shard = StoredTensor(region.shape, header.dtype, (piece._replace(placement=placement),))
        parts.append(StoredPart(shard_suffix(region), "", {}, region.shape, shard))
    return StoredTensor(header.shape, header.dtype, (), parts=tuple(parts))


def files_listed(folder: str) -> list[str]:
    """Those of the checkpoint in `folder`. If its metadata is damaged, their names must tell."""
    names = [name for name in os.listdir(folder) if _WRITER.fullmatch(name)]
    with suppress(Error):
        metadata = unpickle(files.read_small(os.path.join(folder, METADATA), 2**32), BUILDERS)[0]
        listed = {_place(info).file for info in get(metadata, "storage_data", dict).values()}
        # A rank with nothing to write leaves an empty file, which is not listed.
        names = [n for n in names if n in listed or not os.path.getsize(os.path.join(folder, n))]
    return [METADATA, *names]
