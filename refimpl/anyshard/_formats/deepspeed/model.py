"""The model files: weights, buffers, ties, frozen parameters and the engine's values."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from anyshard._documents.catalog import TensorInfo, slot_name
from anyshard._documents.tags import MASTER_SLOT
from anyshard._documents.values import same
from anyshard._errors import blame, list_some
from anyshard._formats.importing.file_source import FileSource, StoredTensor
from anyshard._formats.importing.inventory import Inventory, as_values
from anyshard._formats.importing.splits import flat_layout
from anyshard._formats.pytorch.allow_list import TensorView
from anyshard._formats.pytorch.inert import expect, expect_counts, get, get_all, get_count
from anyshard._formats.pytorch.plain import to_plain_tree
from anyshard._formats.pytorch.saved import Saved
from anyshard._layout.integers import Shape, as_shape, ceil_div
from anyshard._layout.layout import Layout, Mesh
from anyshard._layout.region import Region, subrange, whole
from anyshard._sources.adapted import AdaptedSource, is_float
from anyshard._sources.problems import as_source, malformed, report, unsupported
from anyshard._sources.source import Source

_STRUCTURE = {
    *("module", "buffer_names", "param_shapes", "shared_params", "optimizer"),
    *("frozen_param_shapes", "frozen_param_fragments"),
}
_SAMPLE_ELEMENTS = 64
_SAME_ON_ALL_RANKS = ("global_steps", "global_samples", "dp_world_size", "param_shapes")


def flat_share(shape: Shape, rank: int, world_size: int) -> Region:
    size = math.prod(shape)
    each = ceil_div(size, world_size)
    return subrange(whole(shape), min(rank * each, size), min((rank + 1) * each, size))


class Model:
    """The model files of all ranks that wrote one.

    Attributes:
        flat_buffers: for each of the optimizer's flat buffers, its parameters' shapes.
    """

    def __init__(self, ranks: Sequence[Saved]) -> None:
        self.ranks = ranks
        self._first = first = ranks[0]
        self._rounded: set[str] = set()
        with as_source(first.path):
            self.module = get(first.content, "module", dict)
            if first.content.get("mp_world_size", 1) != 1:
                raise unsupported("DeepSpeed's tensor or pipeline parallelism is not supported")
            self.world_size = get_count(first.content, "dp_world_size")
            listed = first.content.get("param_shapes") is not None
            groups = get_all(first.content, "param_shapes", dict) if listed else []
            self.flat_buffers = [_shapes(group) for group in groups]
            self.shapes = {name: s for group in self.flat_buffers for name, s in group.items()}
            self._frozen = _shapes(first.content.get("frozen_param_shapes") or {})
        ours = _summary(first)
        for other in ranks[1:]:
            check_same_save(first, other, ours, _summary(other))

    @property
    def flat_layout(self) -> Layout:
        return flat_layout(Mesh(dp=self.world_size))

    @property
    def is_partitioned(self) -> bool:
        return "zero_pp_rank_" in os.path.basename(self._first.path)

    @property
    def is_round_robin(self) -> bool:
        config = self._first.content.get("ds_config")
        zero = config.get("zero_optimization") if isinstance(config, dict) else None
        return isinstance(zero, dict) and zero.get("round_robin_gradients") is True

    def add_tensors(self, inventory: Inventory) -> None:
        """Stage 3 saves no trained weights. They are the masters, rounded to their dtype."""
        content = self._first.content
        with as_source(self._first.path):
            buffers = set(get_all(content, "buffer_names", str))
            ties = expect(content.get("shared_params") or {}, dict, "'shared_params'")
            ties = {alias: owner for alias, owner in ties.items() if self._is_tie(alias, owner)}
            extras = {}
            for name, view in self.module.items():
                if not isinstance(view, TensorView) or not isinstance(name, str):
                    extras[name] = view
                elif name in buffers:
                    inventory.add(name, self._first.tensor(view), role="buffer")
                elif name not in ties:
                    with blame(tensor=name):
                        self._add_parameter(inventory, name, view)
            for alias, owner in ties.items():
                if owner in inventory.tensors:
                    inventory.add_alias(owner, alias)
            if absent := [name for name in self.shapes if name not in self.module]:
                report(f"only the optimizer's state was saved of {list_some(absent)}")
            inventory.add_rest({"module": to_plain_tree(extras, self._first)} if extras else {})
        self._compare_buffers(buffers)

    def source(self, inventory: Inventory, optimizer_values: dict[str, Any]) -> Source:
        """Values that are not the same on all ranks of stage 3 become per-rank values."""
        trees = [self._values(saved) for saved in self.ranks]
        with as_source(self._first.path):
            own: list[dict[str, Any]] = [as_values(tree) for tree in trees] if trees[1:] else []
            shared = {
                key
                for key in trees[0]
                if all(key in tree and same(tree[key], own[0][key]) for tree in own)
            }
            inventory.add_rest({key: value for key, value in trees[0].items() if key in shared})
            inventory.add_rest({"zero_optimizer": optimizer_values} if optimizer_values else {})
        own = [{str(key): tree[key] for key in tree if key not in shared} for tree in own]
        files = inventory.source(self.world_size, own if any(own) else ())
        return self._with_rounded(files) if self._rounded else files

    def _values(self, saved: Saved) -> dict[Any, Any]:
        kept = {key: value for key, value in saved.content.items() if key not in _STRUCTURE}
        tree: dict[Any, Any] = to_plain_tree(kept, saved)
        return tree

    def _is_tie(self, alias: Any, owner: Any) -> bool:
        """DeepSpeed goes by address, which empty parameters and views have in common too."""
        views = self.module.get(alias), self.module.get(expect(owner, str, "a tied name"))
        if not isinstance(alias, str) or alias in self.shapes or alias in self._frozen:
            return False
        return self.is_partitioned or views[0] == views[1]

    def _add_parameter(self, inventory: Inventory, name: str, view: TensorView) -> None:
        shape = self.shapes.get(name, self._frozen.get(name, view.shape))
        trainable = name in self.shapes
        if view.shape == shape and (all(shape) or name in self.shapes or not self.is_partitioned):
            inventory.add(name, self._first.tensor(view), trainable=trainable)
        elif not self.is_partitioned:
            raise malformed(f"it has shape {view.shape}, but 'param_shapes' says {shape}")
        elif trainable:
            if not is_float(view.dtype):
                raise unsupported(f"it is trained in {view.dtype}")
            self._rounded.add(name)
            stored = StoredTensor(shape, view.dtype, ())
            inventory.add(name, stored, self.flat_layout, trainable=True)
        elif name in self._frozen:
            stored = self._fragments(name, shape, view)
            inventory.add(name, stored, self.flat_layout, trainable=False)
        else:
            report(f"the checkpoint names the parameter {name!r} but does not hold it")

    def _fragments(self, name: str, shape: Shape, empty: TensorView) -> StoredTensor:
        pieces = []
        for rank, saved in enumerate(self.ranks):
            with as_source(saved.path):
                view = get(get(saved.content, "frozen_param_fragments", dict), name, TensorView)
                length = ceil_div(math.prod(shape), self.world_size)
                if (view.dtype, view.shape) != (empty.dtype, (length,)):
                    raise malformed(
                        f"its fragment is {view.dtype} {view.shape}, not {empty.dtype} ({length},)"
                    )
                pieces.append(saved.flat_piece(view, 0, flat_share(shape, rank, self.world_size)))
        return StoredTensor(shape, empty.dtype, tuple(pieces))

    def _compare_buffers(self, buffers: set[str]) -> None:
        def crc(saved: Saved, name: str) -> int | None:
            with as_source(saved.path):
                view = get(saved.content, "module", dict).get(name)
            return saved.extents[view.storage.key].crc if isinstance(view, TensorView) else None

        differing = [name for name in buffers if len({crc(each, name) for each in self.ranks}) > 1]
        if differing:
            report(
                f"the ranks differ in the buffers {list_some(sorted(differing))}; rank 0's are kept"
            )

    def _with_rounded(self, files: FileSource) -> Source:
        origins: dict[str, TensorInfo] = dict(files.catalog.tensors)
        for name in self._rounded:
            master = origins[slot_name(name, MASTER_SLOT)]
            if not is_float(master.dtype):
                raise malformed(f"its master is {master.dtype}", tensor=name)
            origins[name] = master
        return AdaptedSource(files, files.catalog, origins)


def master_fits_weight(inventory: Inventory, name: str, region: Region) -> bool:
    """Whether, at the start of `region`, the weight is its master rounded."""
    pair = inventory.stored[slot_name(name, MASTER_SLOT)], inventory.stored[name]
    if not all(is_float(stored.dtype) for stored in pair):
        return True
    sample = subrange(region, 0, min(region.size, _SAMPLE_ELEMENTS))
    with np.errstate(all="ignore"):
        master, weight = (stored.peek(sample).astype(np.float32) for stored in pair)
        return bool(np.allclose(master, weight, rtol=2**-7, atol=2**-23, equal_nan=True))


def check_same_save(
    first: Saved, other: Saved, ours: dict[str, Any], theirs: dict[str, Any]
) -> None:
    """Refuse `other` if the values `theirs` differ from those of `first`."""
    with as_source(other.path):
        for key, value in ours.items():
            if not same(value, theirs[key]):
                name = os.path.basename(first.path)
                raise malformed(f"its {key!r} is not that of {name}; they are from different saves")


def _summary(saved: Saved) -> dict[str, Any]:
    with as_source(saved.path):
        content = expect(saved.content, dict, "its content")
    return {key: as_values(to_plain_tree(content.get(key), saved)) for key in _SAME_ON_ALL_RANKS}


def _shapes(listed: Any) -> dict[str, Shape]:
    return {
        expect(name, str, "a parameter's name"): as_shape(expect_counts(shape, "a shape"))
        for name, shape in expect(listed, dict, "a list of shapes").items()
    }
