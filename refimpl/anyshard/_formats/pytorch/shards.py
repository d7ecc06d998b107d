"""Which box of the whole tensor a pickled DTensor or ShardedTensor holds."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from anyshard._dtypes import DType
from anyshard._formats.pytorch.allow_list import ShardedView, TensorView
from anyshard._formats.pytorch.inert import Instance, expect, expect_counts, get, get_count
from anyshard._layout.integers import Shape, ceil_div
from anyshard._layout.region import Region, check_within
from anyshard._sources.problems import malformed, unsupported


@dataclass(frozen=True)
class _MeshCut:
    dim: int
    size: int
    place: int
    factor: int  # If over 1, a later axis of this size was cut first, as by TP under FSDP2.


def local_shards(view: ShardedView) -> list[tuple[Region, TensorView]]:
    """Those that have any elements."""
    found: list[tuple[Region, Any]]
    if view.kind.name == "DTensor":
        fields = _fields(view.state)
        found = [(_box_of(view.shape, get(fields, "_spec", Instance)), fields.get("_local_tensor"))]
    else:
        state = expect(view.state, tuple, "a ShardedTensor's state")
        found = [_shard(each, view.shape) for each in expect([*state, None][0], list, "its shards")]
    for region, local in found:
        _check_fits(local, region, view.dtype)
    return [(region, local) for region, local in found if region.size]


def _fields(state: Any) -> dict[str, Any]:
    """An object with `__slots__` is pickled as a pair."""
    state = state.state if isinstance(state, Instance) else state
    parts = state if isinstance(state, tuple) else (state,)
    return {key: each for part in parts if isinstance(part, dict) for key, each in part.items()}


def _check_fits(local: Any, region: Region, dtype: DType) -> None:
    if not isinstance(local, TensorView):
        raise unsupported("a rank's shard is not a plain tensor")
    is_empty = not region.size and not math.prod(local.shape)
    if local.dtype != dtype or not (is_empty or local.shape == region.shape):
        cause = f"a shard is {local.dtype} {local.shape}, where its placement gives"
        raise malformed(f"{cause} {dtype} {region.shape}")


def _shard(shard: Any, shape: Shape) -> tuple[Region, Any]:
    metadata = _fields(get(_fields(shard), "metadata", Instance))
    starts = expect_counts(metadata.get("shard_offsets"), "a shard's offsets")
    sizes = expect_counts(metadata.get("shard_sizes"), "a shard's sizes")
    if len(starts) != len(sizes):
        raise malformed(f"a shard has offsets {starts} and sizes {sizes}")
    region = Region([(start, start + size) for start, size in zip(starts, sizes, strict=True)])
    if region.size:
        check_within(region, shape)
    return region, _fields(shard).get("tensor")


def _box_of(shape: Shape, spec: Instance) -> Region:
    cuts = _cuts(spec, len(shape))
    box = [(0, extent) for extent in shape]
    for at, cut in enumerate(cuts):
        later = math.prod(each.size for each in cuts[at + 1 :] if each.dim == cut.dim)
        if cut.factor not in (1, later):
            raise unsupported("a DTensor has a strided shard that is no box of the whole")
    for cut in sorted(cuts, key=lambda cut: (cut.factor > 1, cut.factor)):
        start, stop = box[cut.dim]
        step = ceil_div(stop - start, cut.size)  # as torch.chunk cuts
        start = min(start + cut.place * step, stop)
        box[cut.dim] = start, min(start + step, stop)
    return Region(box)


def _cuts(spec: Instance, dimensions: int) -> list[_MeshCut]:
    mesh = _fields(get(spec, "mesh", Instance))
    sizes = _mesh_shape(mesh)
    places = expect_counts(mesh.get("_coordinate_on_dim"), "a rank's place in its mesh")
    placements = get(spec, "placements", tuple)
    if not len(sizes) == len(places) == len(placements) or any(map(int.__ge__, places, sizes)):
        raise malformed(f"a DTensor is at {places} in a mesh of shape {sizes}")
    for entry in expect(spec.state.get("shard_order") or (), tuple, "the order of its cuts"):
        axes = expect_counts([None, *expect(entry, Instance, "an order").args][-1], "an order")
        if list(axes) != sorted(axes):
            raise unsupported("a DTensor was cut in another order than that of its mesh")
    cuts = []
    for placement, size, place in zip(placements, sizes, places, strict=True):
        kind = expect(placement, Instance, "a placement").kind.name
        if kind in ("Shard", "_StridedShard"):
            if not -dimensions <= (dim := get(placement, "dim", int)) < dimensions:
                raise malformed(f"a DTensor of {dimensions} dimensions is cut along {dim}")
            factor = 1 if kind == "Shard" else get_count(placement, "split_factor")
            cuts.append(_MeshCut(dim % dimensions, size, place, factor))
        elif kind != "Replicate":
            raise unsupported(f"a DTensor has the placement {kind}; redistribute it before saving")
    return cuts


def _mesh_shape(mesh: dict[str, Any]) -> tuple[int, ...]:
    """Older versions keep the ranks as a tensor of this shape, and newer ones a layout."""
    if isinstance(ranks := mesh.get("mesh"), TensorView):
        return ranks.shape
    axes = get(get(mesh, "_layout", Instance), "axes", tuple)
    return tuple(math.prod(expect_counts(get(each, "shape", tuple), "an axis")) for each in axes)
