"""Read a boostr checkpoint. Who owns what is taken from the files, and never from the metadata."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, Catalog, TensorInfo, slot_name
from anyshard._documents.values import same
from anyshard._errors import blame, list_some
from anyshard._formats.boostr import documents
from anyshard._formats.boostr.documents import META, MODEL, OPTIMIZER, STATE, Sharding
from anyshard._formats.importing.checksums import same_bytes
from anyshard._formats.importing.claims import RANKS
from anyshard._formats.importing.file_source import FilePiece, FileSource
from anyshard._formats.importing.markers import report_unread
from anyshard._formats.importing.splits import split_into
from anyshard._formats.safetensors.importer import read_header
from anyshard._layout.copies import packed_placement
from anyshard._layout.layout import Layout, Mesh
from anyshard._sources.problems import malformed, report, unsupported

PiecesByRank = Mapping[
    int, tuple[TensorInfo, FilePiece]
]  # one name's tensor, on each rank that has it
Joined = tuple[TensorInfo, list[FilePiece]]


def recognises(path: str) -> bool:
    marks = [(META,), (documents.rank_folder(0), STATE)]
    return any(os.path.exists(os.path.join(path, *mark)) for mark in marks) or all(
        os.path.exists(os.path.join(path, name)) for name in (STATE, MODEL)
    )


def open_source(path: str) -> FileSource:
    sharding, folders = _ranks(path)
    values, by_rank = _values([documents.read_state(os.path.join(f, STATE)) for f in folders], path)
    if sharding.stage is not None:
        values[documents.STAGE_VALUE] = sharding.stage
    is_split = sharding.strategy == documents.TENSOR_PARALLEL
    mesh = Mesh({"tp" if is_split else "dp": sharding.world_size})
    model, optimizer = _held(folders, MODEL), _held(folders, OPTIMIZER)

    joined = []
    for name, held in model.items():
        with blame(tensor=name, file=path):
            joined.append(_join(held, mesh, sharding.split_dims.get(name)))
    for key, held in optimizer.items():
        parameter, dim = _parameter_of(key, model), sharding.split_dims.get(key)
        if dim is None and parameter is not None and _is_shaped_like(held, model[parameter]):
            dim = sharding.split_dims.get(parameter)  # boostr would keep only rank 0's slice.
        with blame(tensor=key, file=path):
            info, pieces = _join(held, mesh, dim)
        joined.append((_as_state(info, parameter), pieces))

    tensors: dict[str, TensorInfo] = {}
    for info, _ in joined:
        if tensors.setdefault(info.name, info) is not info:
            cause = "a model tensor has the name that an optimizer tensor would get"
            raise unsupported(cause, tensor=info.name, file=path)
    _report_unread(path, folders)
    catalog = Catalog(sharding.world_size, tensors, values=values, value_ranks=len(by_rank))
    return FileSource(catalog, {info.name: pieces for info, pieces in joined}, by_rank)


def _ranks(path: str) -> tuple[Sharding, list[str]]:
    if os.path.exists(os.path.join(path, META)):
        sharding = documents.read_sharding(os.path.join(path, META))
        if sharding.world_size > (found := len(os.listdir(path))) + RANKS.free:
            cause = f"it claims {sharding.world_size:,} ranks, and its folder has {found} entries"
            raise malformed(cause, file=os.path.join(path, META))
        folders = [os.path.join(path, documents.rank_folder(n)) for n in range(sharding.world_size)]
    elif os.path.exists(os.path.join(path, documents.rank_folder(0))):
        raise malformed(
            f"it has rank folders but no {META}; rank 0 did not finish its save", file=path
        )
    else:
        sharding, folders = Sharding(1, documents.REPLICATED, {}), [path]
    needed = [os.path.join(folder, name) for folder in folders for name in (MODEL, STATE)]
    if absent := [os.path.relpath(file, path) for file in needed if not os.path.exists(file)]:
        raise malformed(f"the save is not complete: it lacks {list_some(absent)}", file=path)
    return sharding, folders


def _report_unread(path: str, folders: Sequence[str]) -> None:
    for folder in folders:
        report_unread(folder, (MODEL, OPTIMIZER))
    ranks = {name for name in os.listdir(path) if re.fullmatch(r"rank_[0-9]+", name)}
    if extra := sorted(ranks - set(map(os.path.basename, folders))):
        report(f"{path} also holds {list_some(extra)}, past its {len(folders)} ranks; not imported")


def _values(
    states: Sequence[dict[str, Any]], path: str
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """What all ranks agree on is shared, and the rest stays with its rank."""
    for rank, state in enumerate(states):
        if state["step"] != states[0]["step"]:
            steps = f"rank 0 is at step {states[0]['step']} and rank {rank} at {state['step']}"
            raise malformed(f"it mixes two saves: {steps}", file=path)
    shared = {
        name: value
        for name, value in states[0].items()
        if all(name in state and same(state[name], value) for state in states)
    }
    by_rank = [{k: v for k, v in state.items() if k not in shared} for state in states]
    return shared, by_rank if any(by_rank) else []


def _held(folders: Sequence[str], file: str) -> Mapping[str, PiecesByRank]:
    held: defaultdict[str, dict[int, tuple[TensorInfo, FilePiece]]] = defaultdict(dict)
    for rank, folder in enumerate(folders):
        if os.path.exists(path := os.path.join(folder, file)):
            for name, entry in read_header(path)[0].items():
                held[name][rank] = entry
    return dict(held)


def _join(held: PiecesByRank, mesh: Mesh, dim: int | None) -> Joined:
    return _copies(held, mesh) if dim is None else _concatenated(held, mesh, dim)


def _copies(held: PiecesByRank, mesh: Mesh) -> Joined:
    (first, (info, piece)), *others = held.items()
    for rank, (other, copy) in others:
        places = [(each.path, each.placement.offset) for each in (piece, copy)]
        if (other.shape, other.dtype) != (info.shape, info.dtype) or not same_bytes(
            places[0], places[1], info.nbytes
        ):
            raise malformed(
                f"ranks {first} and {rank} hold different data under this name; list it in"
                " 'split_dims' if it is split, or import one rank's folder by itself"
            )
    layout = Layout(mesh) if len(held) == mesh.size else mesh.own(tuple(mesh.axes), held)
    return replace(info, layout=layout), [piece]


def _concatenated(held: PiecesByRank, mesh: Mesh, dim: int) -> Joined:
    if absent := [rank for rank in range(mesh.size) if rank not in held]:
        raise malformed(f"it is split, but rank {list_some(absent)} has no piece of it")
    infos = [info for info, _ in held.values()]
    first = infos[0]
    if any(len(info.shape) <= dim for info in infos) or any(
        (info.dtype, info.shape[:dim], info.shape[dim + 1 :])
        != (first.dtype, first.shape[:dim], first.shape[dim + 1 :])
        for info in infos
    ):
        found = list_some(f"{info.dtype} {info.shape}" for info in infos)
        raise malformed(f"its pieces do not join along axis {dim}: {found}")
    sizes = [info.shape[dim] for info in infos]
    shape = (*first.shape[:dim], sum(sizes), *first.shape[dim + 1 :])
    layout = split_into(mesh, "tp", dim, sizes, ("ceil", "balanced"))
    pieces = [
        FilePiece(
            path,
            packed_placement(layout.region(shape, rank), info.dtype.itemsize, placement.offset),
        )
        for rank, (info, (path, placement, *_)) in held.items()
    ]
    return replace(first, shape=shape, layout=layout), pieces


def _parameter_of(key: str, model: Mapping[str, PiecesByRank]) -> str | None:
    """The longest model name that `key` extends, as `w.m` does `w`."""
    while (key := key.rpartition(".")[0]) and key not in model:
        pass
    return key or None


def _is_shaped_like(state: PiecesByRank, parameter: PiecesByRank) -> bool:
    return all(
        rank in parameter and info.shape == parameter[rank][0].shape
        for rank, (info, _) in state.items()
    )


def _as_state(info: TensorInfo, parameter: str | None) -> TensorInfo:
    slot = info.name[len(parameter) + 1 :] if parameter else ""
    if parameter is None or not slot:
        attributes = {documents.KEY_ATTRIBUTE: info.name}
        name = f"{DEFAULT_OPTIMIZER}/{info.name}"
        return replace(info, name=name, role="other", attributes=attributes)
    return replace(
        info,
        name=slot_name(parameter, slot),
        role="optimizer",
        optimizer=DEFAULT_OPTIMIZER,
        parameter=parameter,
        slot=slot,
    )
