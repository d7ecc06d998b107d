"""Host memory for a load to fill, which then becomes an array like the one that was asked for."""

from __future__ import annotations

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from anyshard import _dtypes
from anyshard._devices.host import CACHE_LINE, HOST
from anyshard._dtypes import Array
from anyshard._layout.integers import Shape, round_up
from anyshard._layout.region import Box
from anyshard._state.matching import mismatch
from anyshard._state.shards import Shard
from anyshard.jax._leaves import is_key
from anyshard.jax._shardings import box_of, boxes_by_device, slices_of, whole_box


class NewArray:
    """Attributes:
    shape, dtype: as stored, which for PRNG keys is those of their data.
    implementation: that of the keys, if it holds any.
    """

    def __init__(self, like: Any, *, on_host: bool = False) -> None:
        self._like, self._on_host = like, on_host or isinstance(like, np.ndarray)
        self.implementation: str | None = None
        stored = like
        if is_key(like):
            stored = jax.eval_shape(self._key_data, jax.ShapeDtypeStruct(like.shape, like.dtype))
        self.shape: Shape = stored.shape
        self.dtype = _dtypes.named(_dtypes.name_of(stored.dtype))
        if not self._on_host and jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            raise mismatch(f"JAX would round {self.dtype} to 32 bits; set jax_enable_x64")
        self._sharding = None if self._on_host else _sharding_of(like)
        self._shards: dict[Box, Array] = {}

    def targets(self) -> list[Shard]:
        """Each distinct shard of this process once, however many devices are to hold it."""
        boxes = [whole_box(self.shape)]
        if self._sharding is not None:
            try:
                boxes = [*dict.fromkeys(boxes_by_device(self._sharding, self.shape).values())]
            except ValueError as error:
                raise mismatch(f"its sharding does not fit its shape: {error}") from None
        shapes = [[stop - start for start, stop in box] for box in boxes]
        self._shards = dict(zip(boxes, _aligned(shapes, self.dtype), strict=True))
        return [Shard(a, self.shape, region=slices_of(box)) for box, a in self._shards.items()]

    def start_from_like(self) -> bool:
        """False if that has no data."""
        if isinstance(self._like, jax.Array):
            for shard in self._like.addressable_shards:
                self._shards[box_of(shard.index, self.shape)][...] = shard.data
        elif isinstance(self._like, np.ndarray):
            self.fill(self._like)
        return not isinstance(self._like, jax.ShapeDtypeStruct)

    def fill(self, whole: Array) -> None:
        for box, shard in self._shards.items():
            shard[...] = whole[slices_of(box)]

    def finish(self) -> Any:
        shards, self._shards = self._shards, {}
        if self._sharding is None:
            (array,) = shards.values()
            if self._on_host:
                return array
            made = jax.device_put(array)
        elif not shards:  # JAX would call back for a replica that no device here is to hold.
            made = jax.make_array_from_single_device_arrays(
                self.shape, self._sharding, [], dtype=self.dtype
            )
        else:
            made = jax.make_array_from_callback(
                self.shape, self._sharding, lambda at: shards[box_of(at, self.shape)], self.dtype
            )
        if self.implementation is not None:
            return jax.random.wrap_key_data(made, impl=self.implementation)
        return _weakly_typed(made) if self._like.weak_type else made

    def _key_data(self, keys: Any) -> Any:
        self.implementation = str(jax.random.key_impl(keys))
        return jax.random.key_data(keys)


def _sharding_of(like: Any) -> Sharding | None:
    """None for an array that is on no device in particular, and so may go into any computation."""
    sharding: Sharding | None = like.sharding
    if isinstance(like, jax.Array) and not like.committed and len(like.sharding.device_set) == 1:
        return None
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, AbstractMesh):
        return sharding
    if sharding.mesh.empty:
        return None
    if (mesh := jax.sharding.get_mesh()).shape_tuple != sharding.mesh.shape_tuple:
        raise mismatch("its sharding has an abstract mesh; load it under jax.set_mesh")
    return sharding.update(mesh=mesh)


def _weakly_typed(array: Any) -> Any:
    """That decides how it promotes. JAX's own conversion is a computation of all processes."""
    shards = [shard.data for shard in array.addressable_shards]
    return type(array)(array.aval.update(weak_type=True), array.sharding, shards, array.committed)


def _aligned(shapes: list[list[int]], dtype: _dtypes.DType) -> list[Array]:
    """A CPU device takes over aligned memory with no copy. One block gets huge pages sooner."""
    sizes = [round_up(math.prod(shape) * dtype.itemsize, CACHE_LINE) for shape in shapes]
    block, _ = HOST.empty((sum(sizes) + CACHE_LINE,), np.dtype(np.uint8))
    arrays, at = [], -block.ctypes.data % CACHE_LINE
    for shape, size in zip(shapes, sizes, strict=True):
        arrays.append(np.ndarray(shape, dtype, block, at))
        at += size
    return arrays
