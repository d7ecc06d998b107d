"""Read what one call of torch.save wrote. Tensors stay in the file."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from anyshard._formats.importing.checksums import FileRun
from anyshard._formats.importing.file_source import FilePiece, StoredTensor
from anyshard._formats.pytorch.allow_list import BUILDERS, Storage, TensorView, storage_of
from anyshard._formats.pytorch.archive import MAGIC, Archive
from anyshard._formats.pytorch.inert import expect, get
from anyshard._formats.pytorch.unpickle import unpickle
from anyshard._layout.copies import Placement
from anyshard._layout.integers import c_strides
from anyshard._layout.region import Region, whole
from anyshard._sources.problems import as_source, malformed, unsupported
from anyshard._storage import files

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # in the first of five pickles
_HEAD_BYTES = 32

Parsed = dict[bytes, tuple[Any, dict[str, Storage]]]


@dataclass(frozen=True)
class Saved:
    """An object made of plain data, TensorViews and inert Instances, and where its storages lie."""

    path: str
    name: str
    content: Any
    extents: dict[str, FileRun]
    pickled_bytes: int

    def piece(self, view: TensorView, region: Region, rank: int = 0) -> FilePiece:
        """`view` as the box `region` of a larger tensor."""
        _refuse_signs(view)
        extent, itemsize = self.extents[view.storage.key], view.dtype.itemsize
        strides = tuple([stride * itemsize for stride in view.strides])
        placement = Placement(region, extent.start + view.offset * itemsize, strides)
        return FilePiece(self.path, placement, rank, extent)

    def flat_piece(self, view: TensorView, start: int, region: Region, rank: int = 0) -> FilePiece:
        """The elements of `region`, which lie end to end in the flat `view` from `start`."""
        _refuse_signs(view)
        if len(view.shape) != 1 or start + region.size > view.shape[0]:
            raise malformed(
                f"elements {start:,} to {start + region.size:,} are not in its flat buffer,"
                f" which has shape {view.shape}"
            )
        extent, itemsize = self.extents[view.storage.key], view.dtype.itemsize
        step = view.strides[0] * itemsize
        offset = extent.start + view.offset * itemsize + (start - region.flat[0]) * step
        placement = Placement(region, offset, c_strides(region.shape, step))
        return FilePiece(self.path, placement, rank, extent)

    def tensor(self, view: TensorView) -> StoredTensor:
        piece = self.piece(replace(view, signs=()) if view.signs else view, whole(view.shape))
        pieces = (piece._replace(signs=view.signs),)
        return StoredTensor(view.shape, view.dtype, pieces, view.trainable, view.is_fp4)


def _refuse_signs(view: TensorView) -> None:
    if view.signs:
        raise unsupported("a shard is a conjugate or negative view; save its resolve_conj()")


def is_saved(path: str) -> bool:
    with files.opened(path) as (descriptor, _):
        head = os.pread(descriptor, _HEAD_BYTES, 0)
    return head.startswith(MAGIC) or _is_legacy(head)


def read_saved(path: str) -> Saved:
    with as_source(path), files.opened(path) as (descriptor, size):
        if _is_legacy(os.pread(descriptor, _HEAD_BYTES, 0)):
            with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as data:
                return _read_legacy(path, data)
        return read_zip(path, Archive(path, descriptor, 0, size), {})


def read_zip(path: str, archive: Archive, parsed: Parsed) -> Saved:
    """`parsed` keeps the pickles seen so far: most chunks of a checkpoint share theirs."""
    if "constants.pkl" in archive:
        cause = "it is a TorchScript module, or a VarStore of tch-rs; save its state_dict(), or"
        raise unsupported(f"{cause} from Rust save the VarStore as .safetensors")
    if "byteorder" in archive and archive.read("byteorder") != b"little":
        raise unsupported("it was saved on a big-endian machine")
    pickled = archive.read("data.pkl")
    if pickled not in parsed:
        found: dict[str, Storage] = {}
        parsed[pickled] = unpickle(pickled, BUILDERS, _noting(found))[0], found
    content, storages = parsed[pickled]
    extents = {key: archive.extent(f"data/{key}") for key in storages}
    for key, extent in extents.items():
        if extent.size != storages[key].nbytes:
            raise malformed(
                f"storage {key!r} has {extent.size:,} bytes, not {storages[key].nbytes:,}"
            )
    return Saved(path, archive.name, content, extents, len(pickled))


def _noting(storages: dict[str, Storage]) -> Callable[[Any], Storage]:
    def note(identity: Any) -> Storage:
        storage = storage_of(identity)
        if storages.setdefault(storage.key, storage).nbytes != storage.nbytes:
            raise malformed(f"storage {storage.key!r:.80} is given two sizes")
        return storage

    return note


def _is_legacy(head: bytes) -> bool:
    is_binary = head.startswith(b"\x80") and _LEGACY_MAGIC.to_bytes(10, "little") in head
    return is_binary or head.startswith(b"L%dL" % _LEGACY_MAGIC)


def _read_legacy(path: str, data: mmap.mmap) -> Saved:
    """The format before PyTorch 1.6: five pickles, then each storage after its length."""
    storages: dict[str, Storage] = {}
    pickles, at = [], 0
    for _ in range(5):
        content, at = unpickle(data, BUILDERS, _noting(storages), at)
        pickles.append(content)
    _, _, system, content, keys = pickles
    if not get(system, "little_endian", bool):
        raise unsupported("it was saved on a big-endian machine")
    keys = [expect(key, str, "a storage's key") for key in expect(keys, list, "the storages")]
    if sorted(keys) != sorted(storages):
        raise malformed("its list of storages is not that of its tensors")
    extents, pickled_bytes = {}, at
    for key in keys:
        storage = storages[key]
        length = int.from_bytes(data[at : at + 8], "little")
        extents[key] = FileRun(path, at + 8, storage.nbytes, None)
        at += 8 + storage.nbytes
        if at > len(data) or length * storage.dtype.itemsize != storage.nbytes:
            raise malformed(f"it is cut short or damaged, in storage {key!r:.80}")
    return Saved(path, "", content, extents, pickled_bytes)
