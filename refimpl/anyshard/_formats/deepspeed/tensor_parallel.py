"""Join the ranks of tensor parallelism, by the map of each parameter that AutoTP saves."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from anyshard._documents.values import same
from anyshard._errors import blame, list_some
from anyshard._formats.deepspeed.samples import check_replicas, checksum
from anyshard._formats.importing.file_source import FilePiece, StoredTensor
from anyshard._formats.importing.inventory import Inventory
from anyshard._formats.importing.splits import split_into
from anyshard._formats.pytorch.inert import expect, expect_count, expect_counts, get, get_all
from anyshard._formats.pytorch.saved import Saved
from anyshard._layout.copies import Placement
from anyshard._layout.integers import Shape, as_shape, c_strides
from anyshard._layout.layout import Layout, Mesh
from anyshard._layout.region import Region, flat_boxes
from anyshard._sources.problems import as_source, malformed, mixed, unsupported

RECORDS = "universal_checkpoint_info"


class _Slab(NamedTuple):
    """Indices `start` to `stop` of the cut dimension, which `rank` has from its index `local`."""

    start: int
    stop: int
    rank: int
    local: int


class _ShardMap(NamedTuple):
    shape: Shape
    shard_shapes: list[Shape]
    dim: int | None  # None if each rank has it all
    slabs: list[_Slab]


def join_shards(
    ranks: Sequence[Inventory], saved: Saved, mesh: Mesh, whole_elsewhere: Collection[str]
) -> Inventory:
    """A weight in `whole_elsewhere` needs no map: it is then left to its master."""
    first = ranks[0]
    joined = Inventory(optimizers=first.optimizers, values=first.values)
    for other in ranks[1:]:
        if strangers := sorted(first.tensors.keys() ^ other.tensors.keys()):
            raise mixed(f"only some tensor-parallel ranks have {list_some(strangers)}")
        if not same(_outline(first), _outline(other)):
            raise mixed("its tensor-parallel ranks differ in their steps or groups")
    maps: dict[str, _ShardMap | None] = {}
    for name, info in first.tensors.items():
        shards, parameter = [rank.stored[name] for rank in ranks], info.parameter or name
        with as_source(saved.path), blame(tensor=name):
            if parameter not in maps:
                maps[parameter] = _read_map(saved, parameter, len(ranks))
            if (found := maps[parameter]) is not None:
                stored = _joined(name, shards, found)
            elif name in whole_elsewhere:
                stored = replace(shards[0], pieces=())
            elif info.role in ("buffer", "other") and len(set(map(checksum, shards))) == 1:
                stored = shards[0]
            else:
                raise _unplaced(saved, parameter)
        layout = _layout(mesh, found, is_flat=info.layout is not None)
        joined.tensors[name] = replace(info, shape=stored.shape, layout=layout)
        joined.stored[name] = stored
    return joined


def _outline(rank: Inventory) -> list[Any]:
    return [
        [dict(each.state), [[g.parameters, g.hyperparameters] for g in each.groups.values()]]
        for each in rank.optimizers.values()
    ]


def _record(saved: Saved, parameter: str, *keys: str) -> Any:
    """The records go by regular expression. AutoTP's each spell one name, so none is run."""
    held = saved.content
    for key in (RECORDS, *keys, f"^{re.escape(parameter)}$"):
        held = held.get(key) if isinstance(held, dict) else None
    return held


def _unplaced(saved: Saved, parameter: str) -> Exception:
    cause = "the checkpoint does not record how tensor parallelism cut it"
    if reason := _record(saved, parameter, "autotp_unsupported_parameter_patterns"):
        return unsupported(f"{cause}: {reason!s:.300}")
    return unsupported(f"{cause}; if ds_to_universal can join it, import that")


def _read_map(saved: Saved, parameter: str, tp: int) -> _ShardMap | None:
    if (entry := _record(saved, parameter, "affine_map", "params")) is None:
        return None
    if saved.content[RECORDS]["affine_map"].get("version") != 1:
        raise unsupported("its 'affine_map' is of a later version than 1")
    shape, ranks = _shape(entry, "logical_shape"), get(entry, "ranks", dict)
    if ranks.keys() != set(range(tp)):
        raise malformed(f"its map is not for {tp} ranks")
    shard_shapes = [_shape(ranks[rank], "shard_shape") for rank in range(tp)]
    pieces = [(rank, p) for rank in range(tp) for p in get_all(ranks[rank], "pieces", dict)]
    boxes = [(rank, piece, _shape(piece, "shape")) for rank, piece in pieces]
    if any(piece.get("scale", 1) != 1 for _, piece in pieces):
        raise unsupported("the ranks hold it scaled")
    shapes = [*shard_shapes, *(box for *_, box in boxes)]
    if any(len(each) != len(shape) for each in shapes):
        raise malformed("its map has shapes that do not fit one another")
    dims = {dim for each in shapes for dim, extent in enumerate(each) if extent != shape[dim]}
    if len(dims) > 1:
        raise unsupported("it is cut along several dimensions")
    if not dims or not all(shape):
        return _ShardMap(shape, shard_shapes, None, [])
    dim, slabs = dims.pop(), []
    for rank, piece, box in boxes:
        if box[dim]:
            start = _start(piece, "source", shape, box, dim)
            local = _start(piece, "dest", shard_shapes[rank], box, dim)
            slabs.append(_Slab(start, start + box[dim], rank, local))
    return _ShardMap(shape, shard_shapes, dim, sorted(slabs))


def _shape(holder: Any, key: str) -> Shape:
    return as_shape(expect_counts(get(holder, key, object), repr(key)))


def _start(piece: dict[Any, Any], side: str, shape: Shape, box: Shape, dim: int) -> int:
    """Where along `dim` a piece lies, from the offset and strides that the map gives it."""
    if len(place := expect(piece.get(side), list, repr(side))) != 2:
        raise malformed(f"{side!r} is not an offset and strides")
    strides = c_strides(shape)
    start, rest = divmod(expect_count(place[0], "an offset"), strides[dim] or 1)
    if rest or expect_counts(place[1], "strides") != strides or start + box[dim] > shape[dim]:
        raise unsupported("its map has a piece that is not a slice of it")
    return start


def _joined(name: str, shards: Sequence[StoredTensor], found: _ShardMap) -> StoredTensor:
    first, dim = shards[0], found.dim
    for shard, shape in zip(shards, found.shard_shapes, strict=True):
        if dim is None:
            check_replicas(name, first, shard)
        elif (shard.dtype, shard.shape) != (first.dtype, shape):
            raise malformed(
                f"a shard is {shard.dtype} {shard.shape}, and the map says {first.dtype} {shape};"
                " it is from another save, or the optimizer is not element-wise",
                file=shard.pieces[0].path if shard.pieces else None,
            )
    if dim is None:
        return first
    pieces: list[FilePiece] = []
    kept = _Slab(0, 0, 0, 0)
    for slab in found.slabs:
        if slab[:2] == kept[:2]:  # Several ranks have it, as with shared keys and values.
            copies = (_alone(shards[each.rank], dim, each) for each in (kept, slab))
            check_replicas(name, *copies)
        elif slab.start == kept.stop:
            pieces += _moved(shards[slab.rank], dim, kept := slab)
        else:
            break
    if kept[:2] != max(found.slabs, default=kept)[:2] or kept.stop != found.shape[dim]:
        raise unsupported("the pieces in its map overlap, or leave a gap")
    return StoredTensor(found.shape, first.dtype, tuple(pieces))


def _alone(shard: StoredTensor, dim: int, slab: _Slab) -> StoredTensor:
    length = slab.stop - slab.start
    pieces = _moved(shard, dim, slab._replace(start=0, stop=length))
    shape = (*shard.shape[:dim], length, *shard.shape[dim + 1 :])
    return StoredTensor(shape, shard.dtype, tuple(pieces))


def _moved(shard: StoredTensor, dim: int, slab: _Slab) -> list[FilePiece]:
    """What a shard has of a slab, in the whole tensor's indices. ZeRO may have cut it anywhere."""
    moved, shift = [], slab.start - slab.local
    for piece in shard.pieces:
        region, offset, strides = piece.placement
        for box in map(list, flat_boxes(shard.shape, *region.flat)):
            low, high = max(box[dim][0], slab.local), min(box[dim][1], slab.stop - shift)
            if low < high:
                box[dim] = low, high
                at = sum(start * stride for (start, _), stride in zip(box, strides, strict=True))
                box[dim] = low + shift, high + shift
                moved.append(piece._replace(placement=Placement(Region(box), offset + at, strides)))
    return moved


def _layout(mesh: Mesh, found: _ShardMap | None, *, is_flat: bool) -> Layout:
    """A tensor that is not cut into one slab for each rank, in order, is listed as replicated."""
    layout = Layout(mesh)
    if found and found.dim is not None:
        sizes = [slab.stop - slab.start for slab in found.slabs]
        is_in_order = [slab.rank for slab in found.slabs] == list(range(mesh.axes["tp"]))
        if is_in_order and sum(sizes) == found.shape[found.dim]:
            layout = split_into(mesh, "tp", found.dim, sizes, ("ceil", "balanced"))
    return layout.flatten().pad(axis="dp").split("dp") if is_flat and "dp" in mesh.axes else layout
