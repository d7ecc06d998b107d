"""Write a boostr checkpoint: one folder per rank, or one consolidated set of files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, Catalog, TensorInfo
from anyshard._documents.tags import without_hints
from anyshard._errors import blame, list_some, option
from anyshard._formats.boostr import documents
from anyshard._formats.boostr.documents import META, MODEL, OPTIMIZER, STATE, Sharding
from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.exporting.staging import staged_folder, write_whole
from anyshard._formats.safetensors.exporter import write_file
from anyshard._layout.holders import holder_grid, replica_count
from anyshard._layout.layout import Layout
from anyshard._layout.region import Region, whole
from anyshard._layout.steps import Own, Split
from anyshard._options import Meter
from anyshard._sources.problems import refused, report
from anyshard._sources.selection import WEIGHT_ROLES
from anyshard._sources.source import Read, Source
from anyshard._storage.files import sync_directory

_DTYPES = ("float32", "float16", "bfloat16", "int64", "int32", "uint32", "int8", "bool")
_NOT_READ_BACK = {"float64": "narrows to float32", "uint8": "cannot load"}
_STATE_KEYS = ("step", "epoch", "learning_rate", "metadata")
_RANK_FOLDER = re.compile(r"rank_[0-9]+")


class _FileEntry(NamedTuple):
    """One name in boostr's files."""

    file: str
    key: str
    info: TensorInfo
    regions: Mapping[int, Region]  # by rank
    dim: int | None = None


@dataclass(frozen=True)
class _RankSource:
    """A Source whose tensors are one rank's boxes of another's."""

    source: Source
    boxes: Mapping[str, Region]

    @property
    def catalog(self) -> Catalog:
        return self.source.catalog

    def read_regions(self, reads: Sequence[Read], buffer: memoryview) -> None:
        tensors = self.catalog.tensors
        shifted = [
            (tensors[info.name], Region._unchecked(self.boxes[info.name].intervals, region.flat))
            for info, region in reads
        ]
        self.source.read_regions(shifted, buffer)

    def explicit_pieces(self, info: TensorInfo) -> Sequence[tuple[int, Region]]:
        return self.source.explicit_pieces(info)

    def rank_values(self, rank: int) -> Mapping[str, Any]:
        return self.source.rank_values(rank)


def export_ranks(job: ExportJob) -> None:
    """A checkpoint of one rank becomes a plain one, as it is in boostr."""
    _export(job, job.source.catalog.world_size)


def export_consolidated(job: ExportJob) -> None:
    _export(job, 1)


def _export(job: ExportJob, world_size: int) -> None:
    entries = _entries(job.tensors, world_size)
    sharding = _sharding(entries, job.source.catalog, world_size)
    if sharding.strategy == documents.TENSOR_PARALLEL:
        entries = [  # boostr's consolidation drops an unsplit tensor that rank 0 lacks.
            each._replace(regions={0: whole(each.info.shape), **each.regions}) for each in entries
        ]
    states = [_training_state(job.source, rank, world_size) for rank in range(world_size)]
    _warn_of_losses(job, world_size)
    total = sum(
        r.size * each.info.dtype.itemsize for each in entries for r in each.regions.values()
    )
    meter = Meter(job.progress, total)

    with staged_folder(job, _earlier_files) as root:
        owned = []
        for rank, state in enumerate(states):
            folder = root if world_size == 1 else os.path.join(root, documents.rank_folder(rank))
            os.makedirs(folder, exist_ok=True)
            held = [each for each in entries if rank in each.regions]
            local = _RankSource(job.source, {each.info.name: each.regions[rank] for each in held})
            for file in (MODEL, OPTIMIZER):
                named = [
                    (each.key, replace(each.info, shape=each.regions[rank].shape))
                    for each in held
                    if each.file == file
                ]
                if named or file == MODEL:
                    write_file(
                        os.path.join(folder, file), replace(job, source=local), named, {}, meter
                    )
            _write_json(os.path.join(folder, STATE), state)
            sync_directory(folder)
            owned.append([each.key for each in held if each.file == MODEL])
        if world_size > 1:
            _write_json(os.path.join(root, META), sharding.encode(owned))


def _earlier_files(folder: str) -> list[str]:
    folders = ["", *filter(_RANK_FOLDER.fullmatch, os.listdir(folder))]
    return [META, *(os.path.join(f, name) for f in folders for name in (MODEL, OPTIMIZER, STATE))]


def _entries(tensors: Sequence[TensorInfo], world_size: int) -> list[_FileEntry]:
    entries: dict[tuple[str, str], _FileEntry] = {}
    for info in tensors:
        with blame(tensor=info.name):
            if info.dtype.name not in (*_DTYPES, *_NOT_READ_BACK):
                raise refused(f"boostr has no {info.dtype}")
            regions, dim = _spread(info, world_size)
            for file, key in _keys(info):
                first = entries.setdefault((file, key), _FileEntry(file, key, info, regions, dim))
                if first.info is not info:
                    raise refused(f"it and {first.info.name!r} would both be {key!r} in {file}")
    return list(entries.values())


def _keys(info: TensorInfo) -> list[tuple[str, str]]:
    """boostr has no ties, so a tied tensor is written under each of its names."""
    if isinstance(key := info.attributes.get(documents.KEY_ATTRIBUTE), str):
        return [(OPTIMIZER, key)]
    if info.role == "optimizer":
        whose = "" if info.optimizer == DEFAULT_OPTIMIZER else f"{info.optimizer}."
        return [(OPTIMIZER, f"{info.parameter}.{whose}{info.slot}")]
    file = MODEL if info.role in WEIGHT_ROLES else OPTIMIZER
    return [(file, name) for name in (info.name, *info.aliases)]


def _spread(info: TensorInfo, world_size: int) -> tuple[dict[int, Region], int | None]:
    """What each rank holds, and the axis along which boostr would join that."""
    layout = info.layout
    if world_size == 1 or layout is None:
        return dict.fromkeys(range(world_size), whole(info.shape)), None
    if isinstance(layout, Layout):
        # A split over an axis of size 1 cuts nothing.
        cuts = [
            step
            for step in layout.steps
            if not isinstance(step, Own)
            and not (isinstance(step, Split) and layout.mesh._size_of(step.axes) == 1)
        ]
        holders = holder_grid(layout).ravel().tolist()
        match cuts:
            case []:
                return dict.fromkeys(holders, whole(info.shape)), None
            case [Split(dim=dim, sections=1)] if (
                holders == list(range(world_size)) and replica_count(layout) == 1
            ):
                regions = {rank: layout.region(info.shape, rank) for rank in holders}
                return regions, dim % len(info.shape)
    raise refused(
        f"boostr holds a tensor whole, or split once over all ranks, and not as {layout};"
        " reshard with "
        + option("layout", "fsdp2")
        + " first, or export with "
        + option("to", "boostr-consolidated")
    )


def _sharding(entries: Sequence[_FileEntry], catalog: Catalog, world_size: int) -> Sharding:
    # Optimizer keys are listed too: boostr keeps only rank 0's slice of any that is not.
    dims: dict[str, int | None] = {}
    for each in entries:
        if dims.setdefault(each.key, each.dim) != each.dim:
            cause = f"boostr would split it as it does the model's {each.key!r}"
            raise refused(cause, each.info.name)
    if split_dims := {key: dim for key, dim in dims.items() if dim is not None}:
        return Sharding(world_size, documents.TENSOR_PARALLEL, split_dims)
    dealt = {each.file for each in entries if len(each.regions) < world_size}
    stage = catalog.values.get(documents.STAGE_VALUE)
    if not (type(stage) is int and 0 <= stage < 256):
        stage = 3 if MODEL in dealt else 1 if dealt else None
    return Sharding(
        world_size, documents.REPLICATED if stage is None else documents.ZERO, {}, stage
    )


def _training_state(source: Source, rank: int, world_size: int) -> dict[str, Any]:
    """Where ranks have values of their own and the world size has changed, rank 0's count."""
    catalog = source.catalog
    own = (
        source.rank_values(rank * (catalog.value_ranks == world_size))
        if catalog.value_ranks
        else {}
    )
    values = {**own, **catalog.values}
    state = {
        "version": documents.VERSION,
        "step": values.get("step", 0),
        "epoch": values.get("epoch", 0),
        "learning_rate": values.get("learning_rate", 0.0),
        "metadata": values.get("metadata", {}),
    }
    rate, metadata = state["learning_rate"], state["metadata"]
    for name, fits in {
        "step": isinstance(state["step"], Integral) and 0 <= int(state["step"]) < 2**64,
        "epoch": isinstance(state["epoch"], Integral) and 0 <= int(state["epoch"]) < 2**64,
        "learning_rate": documents.is_rate(rate),
        "metadata": isinstance(metadata, dict)
        and all(isinstance(text, str) for pair in metadata.items() for text in pair),
    }.items():
        if not fits:
            raise refused(f"boostr cannot hold {state[name]!r:.80} as its {name!r}")
    numbers = {"step": int(state["step"]), "epoch": int(state["epoch"])}
    return state | numbers | {"learning_rate": float(rate)}


def _warn_of_losses(job: ExportJob, world_size: int) -> None:
    catalog = job.source.catalog
    kept = (*_STATE_KEYS, documents.VERSION_VALUE, documents.STAGE_VALUE)
    lost = [f"the value {name!r}" for name in catalog.values if name not in kept]
    lost += [f"the settings and step counts of {name!r}" for name in catalog.optimizers]
    own = {name for rank in range(catalog.value_ranks) for name in job.source.rank_values(rank)}
    own -= set(kept) if catalog.value_ranks == world_size else set()
    lost += [f"the per-rank value {name!r}" for name in sorted(own)]
    lost += [f"the attributes of {info.name!r}" for info in job.tensors if _has_attributes(info)]
    lost += [
        f"the fact that {info.name!r} is {'an unreduced' if info.reduction else 'a'} gradient"
        for info in job.tensors
        if info.role == "gradient"
    ]
    if lost:
        report(f"boostr has no place for {list_some(lost)}")
    for dtype, fate in _NOT_READ_BACK.items():
        if names := [repr(info.name) for info in job.tensors if info.dtype.name == dtype]:
            report(f"boostr {fate} the {dtype} of {list_some(names)}")


def _has_attributes(info: TensorInfo) -> bool:
    return bool(without_hints(info.attributes).keys() - {documents.KEY_ATTRIBUTE})


def _write_json(path: str, document: Mapping[str, Any]) -> None:
    write_whole(path, json.dumps(document, indent=2, ensure_ascii=False).encode())
