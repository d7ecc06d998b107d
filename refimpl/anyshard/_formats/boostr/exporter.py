"""Write a boostr checkpoint: one folder per rank, or one consolidated set of files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, Catalog, TensorInfo
from anyshard._documents.tags import DEALT, without_hints
from anyshard._errors import blame, list_some, option
from anyshard._formats.boostr import documents
from anyshard._formats.boostr.documents import META, MODEL, OPTIMIZER, STATE, STEP_KEY, Sharding
from anyshard._formats.boostr.slots import StateDictionary, is_counted, state_dictionary
from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.exporting.staging import staged_folder, write_whole
from anyshard._formats.safetensors.exporter import write_file
from anyshard._layout.holders import holder_grid, replica_count
from anyshard._layout.layout import Layout
from anyshard._layout.region import Region, whole
from anyshard._layout.steps import Own, Split
from anyshard._options import Meter
from anyshard._sources.adapted import AdaptedSource
from anyshard._sources.origins import RUDA_ID
from anyshard._sources.problems import refused, report
from anyshard._sources.selection import WEIGHT_ROLES
from anyshard._sources.source import Read, Source, nbytes_of
from anyshard._storage.files import sync_directory
from anyshard._threads import map_threads

_DTYPES = ("float32", "float16", "bfloat16", "int64", "int32", "uint32", "int8", "uint8", "bool")
_STATE_KEYS = ("step", "epoch", "learning_rate", "metadata")
_STEP_VALUES = ("global_steps", "iteration")  # DeepSpeed's and Megatron's
_STEP = TensorInfo(STEP_KEY, (1,), np.dtype("int64"), None)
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
    """A Source whose tensors are one rank's boxes of another's, and its step count."""

    source: Source
    boxes: Mapping[str, Region]
    step: int | None

    @property
    def catalog(self) -> Catalog:
        return self.source.catalog

    def read_regions(self, reads: Sequence[Read], buffer: memoryview) -> None:
        tensors = self.catalog.tensors
        for is_step, group in groupby(reads, lambda read: read[0] is _STEP):
            run = list(group)
            share, buffer = buffer[: nbytes_of(run)], buffer[nbytes_of(run) :]
            if is_step:
                np.frombuffer(share, _STEP.dtype)[:] = self.step
                continue
            shifted = [
                (tensors[info.name], Region._unchecked(self.boxes[info.name].intervals, at.flat))
                for info, at in run
            ]
            self.source.read_regions(shifted, share)

    def explicit_pieces(self, info: TensorInfo) -> Sequence[tuple[int, Region]]:
        return self.source.explicit_pieces(info)

    def rank_values(self, rank: int) -> Mapping[str, Any]:
        return self.source.rank_values(rank)


_FileToWrite = tuple[str, _RankSource, list[tuple[str, TensorInfo]]]


def export_ranks(job: ExportJob) -> list[TensorInfo]:
    """A checkpoint of one rank becomes a plain one, unless a distributed job wrote it."""
    catalog = job.source.catalog
    is_distributed = catalog.world_size > 1 or documents.RANKS_VALUE in catalog.values
    return _export(job, catalog.world_size if is_distributed else None)


def export_consolidated(job: ExportJob) -> list[TensorInfo]:
    return _export(job, None)


def _export(job: ExportJob, ranks: int | None) -> list[TensorInfo]:
    catalog, world_size = job.source.catalog, ranks or 1
    state = state_dictionary(job.source, job.tensors)
    written = replace(catalog, tensors={info.name: info for info in state.tensors})
    source = AdaptedSource(job.source, written, catalog.tensors)
    entries = _entries(state.tensors, ranks)
    sharding = _sharding(entries, catalog, world_size)
    if sharding.strategy == documents.TENSOR_PARALLEL:
        entries = [  # boostr's consolidation drops an unsplit tensor that rank 0 lacks.
            each._replace(regions={0: whole(each.info.shape), **each.regions}) for each in entries
        ]
    states = [_training_state(job.source, rank, world_size, state) for rank in range(world_size)]
    _warn_of_losses(job, state, world_size)
    _warn_of_placing(entries, sharding)
    by_rank: list[list[_FileEntry]] = [[] for _ in states]
    total = 0
    for each in entries:
        for rank, region in each.regions.items():
            by_rank[rank].append(each)
            total += region.size * each.info.dtype.itemsize
    counts = [state.step is not None and any(is_counted(e.info) for e in held) for held in by_rank]
    meter = Meter(job.progress, total + sum(counts) * _STEP.nbytes)

    with staged_folder(job, _earlier_files) as root:
        folders = [os.path.join(root, documents.rank_folder(n)) for n in range(ranks or 0)] or [
            root
        ]
        files: list[_FileToWrite] = []
        for rank, (folder, held) in enumerate(zip(folders, by_rank, strict=True)):
            os.makedirs(folder, exist_ok=True)
            _write_json(os.path.join(folder, STATE), states[rank])
            local = _RankSource(source, {e.info.name: e.regions[rank] for e in held}, state.step)
            for file in (MODEL, OPTIMIZER):
                named = [(STEP_KEY, _STEP)] if file == OPTIMIZER and counts[rank] else []
                named += [
                    (each.key, replace(each.info, shape=each.regions[rank].shape))
                    for each in held
                    if each.file == file
                ]
                if named or file == MODEL:
                    files.append((os.path.join(folder, file), local, named))
        _write_files(files, job, meter)
        for folder in folders:
            sync_directory(folder)
        if ranks:
            owned = [[each.key for each in held if each.file == MODEL] for held in by_rank]
            _write_json(os.path.join(root, META), sharding.encode(owned))
    return state.left_out


def _write_files(files: list[_FileToWrite], job: ExportJob, meter: Meter) -> None:
    """Largest first, and side by side: a file system lets one thread write to a file at a time."""
    at_once = min(job.threads, len(files))

    def write(file: _FileToWrite) -> None:
        path, source, named = file
        write_file(
            path, replace(job, source=source, threads=job.threads // at_once), named, {}, meter
        )

    files.sort(key=lambda file: -sum(info.nbytes for _, info in file[2]))
    map_threads(write, files, at_once)


def _earlier_files(folder: str) -> list[str]:
    folders = ["", *filter(_RANK_FOLDER.fullmatch, os.listdir(folder))]
    return [META, *(os.path.join(f, name) for f in folders for name in (MODEL, OPTIMIZER, STATE))]


def _entries(tensors: Sequence[TensorInfo], ranks: int | None) -> list[_FileEntry]:
    entries: dict[tuple[str, str], _FileEntry] = {}
    are_several = len({info.optimizer for info in tensors if info.optimizer}) > 1
    for info in tensors:
        with blame(tensor=info.name):
            if info.dtype.name not in (*_DTYPES, "float64"):
                raise refused(f"boostr has no {info.dtype}")
            regions, dim = _spread(info, ranks)
            for file, key in _keys(info, are_several):
                first = entries.setdefault((file, key), _FileEntry(file, key, info, regions, dim))
                if first.info is not info:
                    raise refused(f"it and {first.info.name!r} would both be {key!r} in {file}")
    return list(entries.values())


def _keys(info: TensorInfo, names_optimizer: bool) -> list[tuple[str, str]]:
    """boostr has no ties, so a tied tensor is written under each of its names."""
    if isinstance(key := info.attributes.get(documents.KEY_ATTRIBUTE), str):
        return [(OPTIMIZER, key)]
    if info.role == "optimizer":
        whose = (
            f"{info.optimizer}." if names_optimizer and info.optimizer != DEFAULT_OPTIMIZER else ""
        )
        return [(OPTIMIZER, f"{info.parameter}.{whose}{info.slot}")]
    file = MODEL if info.role in WEIGHT_ROLES else OPTIMIZER
    return [(file, name) for name in (info.name, *info.aliases)]


def _spread(info: TensorInfo, ranks: int | None) -> tuple[dict[int, Region], int | None]:
    """What each rank holds, and the axis along which boostr would join that."""
    layout, world_size = info.layout, ranks or 1
    if world_size == 1 or layout is None:
        dim = None
        match layout.steps if ranks and isinstance(layout, Layout) else ():
            case [Split(axes=("tp",), dim=cut)]:  # It is still a tensor-parallel job.
                dim = cut % len(info.shape)
        return dict.fromkeys(range(world_size), whole(info.shape)), dim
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


def _training_state(
    source: Source, rank: int, world_size: int, optimizer: StateDictionary
) -> dict[str, Any]:
    """Where ranks have values of their own and the world size has changed, rank 0's count."""
    catalog = source.catalog
    own = (
        source.rank_values(rank * (catalog.value_ranks == world_size))
        if catalog.value_ranks
        else {}
    )
    values = {**own, **catalog.values}
    steps = (values[name] for name in _STEP_VALUES if type(values.get(name)) is int)
    groups = (group for each in catalog.optimizers.values() for group in each.groups.values())
    rates = filter(documents.is_rate, (group.hyperparameters.get("lr") for group in groups))
    state = {
        "version": documents.VERSION,
        "step": values.get("step", next(steps, optimizer.step or 0)),
        "epoch": values.get("epoch", 0),
        "learning_rate": values.get("learning_rate", next(rates, 0.0)),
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


def _warn_of_placing(entries: Sequence[_FileEntry], sharding: Sharding) -> None:
    """boostr loads whatever a rank's folder holds, and checks none of it against the job."""
    size = sharding.world_size
    cut = (each for each in entries if each.dim is not None and each.file == MODEL)
    if uneven := [repr(e.key) for e in cut if len({r.shape for r in e.regions.values()}) > 1]:
        cause = f"the pieces of {list_some(uneven, 3)} are unequal, and boostr's tensor-parallel"
        report(f"{cause} layers cut only a length that the world size divides")
    dealt = (e for e in entries if len(e.regions) < size or DEALT in e.info.attributes)
    guessed = [repr(e.key) for e in dealt if e.info.attributes.get(DEALT) != (*e.regions, size)]
    if guessed and size > 1 and sharding.strategy == documents.ZERO:
        cause = f"boostr's ZeRO may expect other owners for {list_some(guessed, 3)}: it deals"
        cause += " parameters to ranks in the order in which the model made them, and state on the"
        report(f"{cause} wrong rank starts again from nothing. Reshard with " + option("order"))


def _warn_of_losses(job: ExportJob, state: StateDictionary, world_size: int) -> None:
    catalog = job.source.catalog
    kept = (*_STATE_KEYS, documents.VERSION_VALUE, documents.STAGE_VALUE, documents.RANKS_VALUE)
    if names := list_some((repr(info.name) for info in state.left_out), 3):
        report(f"boostr's optimizers would refuse {names}; not exported")
    lost = [f"the value {name!r}" for name in catalog.values if name not in kept]
    for name, optimizer in catalog.optimizers.items():
        scalars = {key for each in optimizer.state.values() for key in each} - {"step"}
        has_settings = optimizer.algorithm or optimizer.groups or optimizer.attributes or scalars
        lost += [f"the settings of {name!r}"] if has_settings else []
    own = {name for rank in range(catalog.value_ranks) for name in job.source.rank_values(rank)}
    own -= set(kept) if catalog.value_ranks == world_size else set()
    lost += [f"the per-rank value {name!r}" for name in sorted(own)]
    lost += [f"the attributes of {info.name!r}" for info in state.tensors if _has_attributes(info)]
    lost += [
        f"the fact that {info.name!r} is {'an unreduced' if info.reduction else 'a'} gradient"
        for info in state.tensors
        if info.role == "gradient"
    ]
    if lost:
        report(f"boostr has no place for {list_some(lost)}")
    if wide := [repr(info.name) for info in state.tensors if info.dtype.name == "float64"]:
        report(f"boostr narrows to float32 the float64 of {list_some(wide)}")


def _has_attributes(info: TensorInfo) -> bool:
    return bool(without_hints(info.attributes).keys() - {documents.KEY_ATTRIBUTE, RUDA_ID})


def _write_json(path: str, document: Mapping[str, Any]) -> None:
    write_whole(path, json.dumps(document, indent=2, ensure_ascii=False).encode())
