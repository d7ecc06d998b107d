"""The model files of one model-parallel rank: weights, buffers, ties and frozen parameters."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from anyshard import _dtypes
from anyshard._documents.values import same
from anyshard._errors import blame, list_some
from anyshard._formats.deepspeed.expert_names import renumbered
from anyshard._formats.deepspeed.folder import STAGE_3_PREFIX
from anyshard._formats.deepspeed.samples import checksum
from anyshard._formats.importing.file_source import StoredTensor
from anyshard._formats.importing.inventory import Inventory, as_values
from anyshard._formats.importing.splits import flat_layout
from anyshard._formats.pytorch.allow_list import TensorView
from anyshard._formats.pytorch.inert import expect, expect_counts, get, get_all, get_count
from anyshard._formats.pytorch.plain import to_plain_tree
from anyshard._formats.pytorch.saved import Saved
from anyshard._layout.integers import Shape, as_shape, ceil_div
from anyshard._layout.layout import Layout, Mesh
from anyshard._layout.region import Region, subrange, whole
from anyshard._sources.adapted import is_float
from anyshard._sources.problems import as_source, malformed, report, unsupported

_OF_THE_SAVE = (
    *("global_steps", "global_samples", "dp_world_size", "mp_world_size"),
    "checkpoint_parallel_dimensions",
)
_TRAINING_DTYPES = {"bf16": "bfloat16", "bfloat16": "bfloat16", "fp16": "float16"}


class FiledEntry(NamedTuple):
    """An entry of the module's state dict, and the file that has it."""

    saved: Saved
    held: Any


def flat_share(shape: Shape, rank: int, world_size: int) -> Region:
    size = math.prod(shape)
    each = ceil_div(size, world_size)
    return subrange(whole(shape), min(rank * each, size), min((rank + 1) * each, size))


class Model:
    """The model files of all data-parallel ranks that wrote one.

    Attributes:
        module: the state dict. Layers and experts have files of their own, and are added later.
        flat_buffers: for each of ZeRO's flat buffers, its parameters' shapes. Empty without ZeRO.
        expert_counts: the number of experts in each layer, by what their names start with.
        ep_sizes: the numbers of ranks over which the optimizer was found to spread them.
    """

    def __init__(self, ranks: Sequence[Saved], mp: int, first: Model | None = None) -> None:
        """`first` is model-parallel rank 0, the only one to list the ties."""
        self.ranks, self.mp = ranks, mp
        self.saved = saved = ranks[0]
        self.expert_counts: dict[str, int] = {}
        self.ep_sizes: set[int] = set()
        with as_source(saved.path):
            self.is_pipeline = get(saved.content, "module", object) is None
            self.module = {} if self.is_pipeline else items_of(saved, saved.content["module"])
            self.content: dict[Any, Any] = saved.content
            self.world_size = get_count(self.content, "dp_world_size")
            listed = self.content.get("param_shapes") is not None
            groups = get_all(self.content, "param_shapes", dict) if listed else []
            self.flat_buffers = [_shapes(group) for group in groups]
            self.buffers = set(get_all(self.content, "buffer_names", str))
            self._frozen = _shapes(self.content.get("frozen_param_shapes") or {})
            ties = (first or self).content.get("shared_params") or {}
            self._ties = expect(ties, dict, "'shared_params'")
        if first:
            _check_same(first.saved, [saved], _OF_THE_SAVE)
        _check_same(saved, ranks[1:], (*_OF_THE_SAVE, "param_shapes"))

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of the parameters in the flat buffers. Those name only the first rank's experts."""
        listed = {name: shape for group in self.flat_buffers for name, shape in group.items()}
        for name in self.module if self.expert_counts else ():
            if isinstance(name, str) and (first := renumbered(name, 0)) in listed:
                listed.setdefault(name, listed[first])
        return listed

    @property
    def flat_layout(self) -> Layout:
        return flat_layout(Mesh(dp=self.world_size))

    @property
    def is_partitioned(self) -> bool:
        return STAGE_3_PREFIX in os.path.basename(self.saved.path)

    def is_set(self, *keys: str) -> bool:
        """Whether the run's config has true at this path."""
        setting = self.content.get("ds_config")
        for key in keys:
            setting = setting.get(key) if isinstance(setting, dict) else None
        return setting is True

    def add_tensors(self, inventory: Inventory) -> None:
        """Stage 3 saves no trained weights. They get no pieces, and stand for their masters."""
        shapes, extras = self.shapes, dict[Any, Any]()
        with as_source(self.saved.path):
            ties = self._find_ties(shapes)
        for name, (saved, view) in self.module.items():
            with as_source(saved.path):
                if not isinstance(view, TensorView) or not isinstance(name, str):
                    extras |= to_plain_tree({name: view}, saved)
                elif self._is_buffer(name):
                    inventory.add(name, saved.tensor(view), role="buffer")
                elif name not in ties:
                    with blame(tensor=name):
                        self._add_parameter(inventory, name, shapes.get(name))
        with as_source(self.saved.path):
            for alias, owner in ties.items():
                if owner in inventory.tensors:
                    inventory.add_alias(owner, alias)
            inventory.add_rest({"module": extras} if extras else {})
        self._compare_buffers()

    def add_unsaved(self, inventory: Inventory) -> None:
        """A Universal Checkpoint has no layers' or experts' files, only their masters."""
        names = (dtype for key, dtype in _TRAINING_DTYPES.items() if self.is_set(key, "enabled"))
        dtype = _dtypes.named(next(names, "float32"))
        for name, shape in self.shapes.items():
            if name not in self.module:
                inventory.add(name, StoredTensor(shape, dtype, ()), trainable=True)

    def _is_buffer(self, name: str) -> bool:
        return renumbered(name, 0) in self.buffers

    def _find_ties(self, shapes: dict[str, Shape]) -> dict[str, str]:
        """Each alias with its owner. Without ZeRO they are not listed, but they are one view."""
        ties = {
            alias: owner
            for alias, owner in self._ties.items()
            if isinstance(alias, str) and alias not in shapes and alias not in self._frozen
            if self._is_tie(alias, expect(owner, str, "a tied name"))
        }
        owners: dict[tuple[str, TensorView], str] = {}
        for name, (saved, view) in self.module.items() if not self.flat_buffers else ():
            is_tensor = isinstance(name, str) and isinstance(view, TensorView) and all(view.shape)
            is_weight = is_tensor and not self._is_buffer(name)
            if is_weight and (owner := owners.setdefault((saved.path, view), name)) != name:
                ties[name] = owner
        return ties

    def _is_tie(self, alias: str, owner: str) -> bool:
        """DeepSpeed goes by address, which empty parameters and views have in common too."""
        if self.is_partitioned:
            return True
        items = [self.module.get(name) for name in (alias, owner)]
        views = [item for item in items if item and isinstance(item.held, TensorView)]
        if len(views) < 2 or views[0].held == views[1].held:
            return len(views) == 2
        # Beside experts, it saves a copy under each name.
        return len({checksum(saved.tensor(view)) for saved, view in views}) == 1

    def _add_parameter(self, inventory: Inventory, name: str, trained: Shape | None) -> None:
        saved, view = self.module[name]
        shape = self._frozen.get(name, view.shape) if trained is None else trained
        is_trained = trained is not None
        if view.shape == shape and (all(shape) or is_trained or not self.is_partitioned):
            trainable = is_trained if self.flat_buffers else None
            inventory.add(name, saved.tensor(view), trainable=trainable)
        elif not self.is_partitioned:
            raise malformed(f"it has shape {view.shape}, but 'param_shapes' says {shape}")
        elif is_trained:
            if not is_float(view.dtype):
                raise unsupported(f"it is trained in {view.dtype}")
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

    def _compare_buffers(self) -> None:
        def crc(saved: Saved, name: str) -> int | None:
            with as_source(saved.path):
                view = get(saved.content, "module", dict).get(name)
            return saved.extents[view.storage.key].crc if isinstance(view, TensorView) else None

        names = sorted(self.buffers) if self.ranks[1:] else []
        if differing := [name for name in names if len({crc(r, name) for r in self.ranks}) > 1]:
            report(f"the ranks differ in the buffers {list_some(differing)}; rank 0's are kept")


def items_of(saved: Saved, state_dict: Any, prefix: str = "") -> dict[Any, FiledEntry]:
    with as_source(saved.path):
        entries = expect(state_dict, dict, "the module's state").items()
    return {f"{prefix}{key}" if prefix else key: FiledEntry(saved, held) for key, held in entries}


def check_same_save(
    first: Saved, other: Saved, ours: dict[str, Any], theirs: dict[str, Any]
) -> None:
    """Refuse `other` if the values `theirs` differ from those of `first`."""
    with as_source(other.path):
        for key, value in ours.items():
            if not same(value, theirs[key]):
                name = os.path.basename(first.path)
                raise malformed(f"its {key!r} is not that of {name}; they are from different saves")


def _check_same(first: Saved, others: Sequence[Saved], keys: Sequence[str]) -> None:
    def summary(saved: Saved) -> dict[str, Any]:
        with as_source(saved.path):
            content = expect(saved.content, dict, "its content")
        return {key: as_values(to_plain_tree(content.get(key), saved)) for key in keys}

    ours = summary(first)
    for other in others:
        check_same_save(first, other, ours, summary(other))


def _shapes(listed: Any) -> dict[str, Shape]:
    return {
        expect(name, str, "a parameter's name"): as_shape(expect_counts(shape, "a shape"))
        for name, shape in expect(listed, dict, "a list of shapes").items()
    }
