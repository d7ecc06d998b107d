"""Read a boostr checkpoint. Who owns what is taken from the files, and never from the metadata."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, Catalog, Optimizer, TensorInfo, slot_name
from anyshard._documents.tags import DEALT, MASTER_SLOT
from anyshard._documents.values import same
from anyshard._errors import Error, blame, list_some
from anyshard._formats.boostr import documents
from anyshard._formats.boostr.documents import META, MODEL, OPTIMIZER, STATE, STEP_KEY, Sharding
from anyshard._formats.huggingface.folder import config_values
from anyshard._formats.importing.checksums import same_bytes
from anyshard._formats.importing.claims import RANKS
from anyshard._formats.importing.file_source import FilePiece, FileSource, StoredTensor
from anyshard._formats.importing.request import Request
from anyshard._formats.importing.splits import split_into
from anyshard._formats.safetensors.importer import read_header
from anyshard._layout.copies import packed_placement
from anyshard._layout.layout import Layout, Mesh, interned
from anyshard._sources.problems import malformed, mixed, report, unsupported

PiecesByRank = dict[int, tuple[TensorInfo, FilePiece]]  # one name's tensor, on its ranks
_WithPieces = tuple[TensorInfo, list[FilePiece]]


def recognises(path: str) -> bool:
    marks = [(META,), (documents.rank_folder(0), STATE)]
    return any(os.path.exists(os.path.join(path, *mark)) for mark in marks) or all(
        os.path.exists(os.path.join(path, name)) for name in (STATE, MODEL)
    )


def open_source(path: str, request: Request) -> FileSource:
    sharding, folders = _ranks(path)
    values, by_rank = _values([documents.read_state(os.path.join(f, STATE)) for f in folders], path)
    values |= config_values(path) | ({documents.RANKS_VALUE: True} if folders != [path] else {})
    if sharding.stage is not None:
        values[documents.STAGE_VALUE] = sharding.stage
    model = _held(folders, MODEL)
    _check_other_ranks(path, sharding, values["step"], model)
    optimizer = {} if request.skips_state else _held(folders, OPTIMIZER)
    owners = {key: _parameter_of(key, model) for key in optimizer}
    _check_belongs(optimizer, owners, model)
    step = _take_step(optimizer, owners, values["step"])

    joined = []
    for name, held in model.items():
        with blame(tensor=name, file=path):
            joined.append(_join(held, sharding, sharding.split_dims.get(name), stage=3))
    for key, held in optimizer.items():
        parameter, dim = owners[key], sharding.split_dims.get(key)
        if dim is None and parameter is not None and _is_shaped_like(held, model[parameter]):
            dim = sharding.split_dims.get(parameter)  # boostr would keep only rank 0's slice.
        with blame(tensor=key, file=path):
            info, pieces = _join(held, sharding, dim, stage=0 if parameter else None)
        joined.append((_as_state(info, parameter), pieces))
    if optimizer and (idle := [f for f in folders if not os.path.exists(f"{f}/{OPTIMIZER}")]):
        cause = f"{list_some(idle)} has no {OPTIMIZER}, unlike other ranks. Unless it owns no"
        report(f"{cause} trained weight, the save is not whole")

    tensors: dict[str, TensorInfo] = {}
    for info, _ in joined:
        if tensors.setdefault(info.name, info) is not info:
            cause = "a model tensor has the name that an optimizer tensor would get"
            raise unsupported(cause, tensor=info.name, file=path)
    counted = {name: {"step": step} for name in owners.values() if name and step is not None}
    optimizers = {DEFAULT_OPTIMIZER: Optimizer(state=counted)} if counted else {}
    catalog = Catalog(sharding.world_size, tensors, optimizers, values, len(by_rank))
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
        _report_lone_rank(path)
    needed = [os.path.join(folder, name) for folder in folders for name in (MODEL, STATE)]
    if absent := [os.path.relpath(file, path) for file in needed if not os.path.exists(file)]:
        others = list_some(_other_ranks(path, sharding))
        cause = f"the save is not complete: it lacks {list_some(absent)}"
        raise malformed(cause + f"; boostr does not read its {others}" * bool(others), file=path)
    return sharding, folders


def _report_lone_rank(path: str) -> None:
    """Its files look like a plain checkpoint's."""
    job, name = os.path.split(os.path.abspath(path))
    if re.fullmatch(r"rank_[0-9]+", name) and os.path.exists(os.path.join(job, META)):
        cause = f"{path} is one rank of the job in {job}; if that was sharded, these are only the"
        report(f"{cause} rank's own pieces and state")


def _other_ranks(path: str, sharding: Sharding) -> list[str]:
    found = {name for name in os.listdir(path) if re.fullmatch(r"rank_[0-9]+", name)}
    return sorted(found - set(map(documents.rank_folder, range(sharding.world_size))))


def _check_other_ranks(path: str, sharding: Sharding, step: int, model: Container[str]) -> None:
    """boostr deletes nothing, so either they or the metadata are left from an earlier save."""
    for name in (others := _other_ranks(path, sharding)):
        try:
            theirs = documents.read_state(os.path.join(path, name, STATE))["step"]
            held = theirs == step and read_header(os.path.join(path, name, MODEL))[0]
        except Error:
            continue
        if held and (sharding.split_dims or any(key not in model for key in held)):
            cause = f"it gives {sharding.world_size} ranks, and {name} holds more of the model"
            raise mixed(f"{cause} at step {step}", file=os.path.join(path, META))
    if others:
        cause = f"{path} also holds {list_some(others)}, past its {sharding.world_size} ranks"
        report(f"{cause}; not imported")


def _check_belongs(
    optimizer: Mapping[str, PiecesByRank],
    owners: Mapping[str, str | None],
    model: Mapping[str, PiecesByRank],
) -> None:
    """A save with no optimizer leaves an earlier one's file in place, and boostr loads that."""
    strangers = []
    for key, held in optimizer.items():
        parameter, _, slot = key.rpartition(".")
        if parameter and slot in (*documents.SLOTS, "m", "v"):
            rank, (info, piece) = next(iter(held.items()))
            own = model.get(parameter, {}).get(rank)
            if own and slot in documents.SLOTS and own[0].shape != info.shape:
                cause = f"it has shape {info.shape}, and its weight {own[0].shape}"
                raise malformed(f"{cause}; it is of another run", tensor=key, file=piece.path)
            strangers += [] if parameter in model else [(repr(parameter), piece.path)]
    if strangers:
        cause = f"it has state for {list_some(dict(strangers), 3)}, which the model beside it lacks"
        if model and not any(owners.values()):
            raise malformed(f"{cause}; it is of another run", file=strangers[0][1])
        report(f"{strangers[0][1]}: {cause}")


def _take_step(
    optimizer: dict[str, PiecesByRank], owners: Mapping[str, str | None], saved_at: int
) -> int | None:
    """The count of the ranks that have state. With no state to count for, it stays a tensor."""
    ranks = {rank for key, held in optimizer.items() if owners[key] for rank in held}
    if STEP_KEY not in optimizer or not ranks:
        return None
    counts, held = {}, optimizer.pop(STEP_KEY)
    for rank in sorted(ranks):
        if rank not in held:
            raise malformed(f"rank {rank} has moments and no {STEP_KEY!r}, unlike other ranks")
        info, piece = held[rank]
        count = StoredTensor((1,), info.dtype, (piece,)).read().item() if info.shape == (1,) else -1
        if isinstance(count, complex) or not 0 <= count <= 2**53 or count % 1:
            raise malformed("it is not one count of steps", tensor=STEP_KEY, file=piece.path)
        counts[int(count)] = piece.path
    if len(counts) > 1:
        sides = list_some(f"{path} is at step {count}" for count, path in counts.items())
        raise malformed(f"the optimizer's state is of several saves: {sides}")
    ((step, path),) = counts.items()
    if step != saved_at:
        report(f"{path} counts {step} steps, and {STATE} {saved_at}; it may be of another save")
    return step


def _values(
    states: Sequence[dict[str, Any]], path: str
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """What all ranks agree on is shared, and the rest stays with its rank."""
    for rank, state in enumerate(states):
        if state["step"] != states[0]["step"]:
            steps = f"rank 0 is at step {states[0]['step']} and rank {rank} at {state['step']}"
            raise mixed(steps, file=path)
    shared = {
        name: value
        for name, value in states[0].items()
        if all(name in state and same(state[name], value) for state in states)
    }
    by_rank = [{k: v for k, v in state.items() if k not in shared} for state in states]
    return shared, by_rank if any(by_rank) else []


def _held(folders: Sequence[str], file: str) -> dict[str, PiecesByRank]:
    held: defaultdict[str, PiecesByRank] = defaultdict(dict)
    for rank, folder in enumerate(folders):
        if os.path.lexists(path := os.path.join(folder, file)):
            tensors, metadata = read_header(path)
            documents.report_unknown(path, metadata)
            for name, entry in tensors.items():
                held[name][rank] = entry
    return dict(held)


def _join(
    held: PiecesByRank, sharding: Sharding, dim: int | None, stage: int | None
) -> _WithPieces:
    """ZeRO deals such a tensor to one rank from `stage` on."""
    size, is_split = sharding.world_size, sharding.strategy == documents.TENSOR_PARALLEL
    mesh = Mesh({"tp" if is_split else "dp": size})
    if dim is not None:
        return _concatenated(held, mesh, dim)
    advice = "import one rank's folder by itself"
    if is_split:
        advice = f"list it in 'split_dims' if it is split, or {advice}"
    elif sharding.stage is not None and stage == 0:
        advice = "only its owner's is current, and no file says which rank that is"
    info, pieces = _copies(held, mesh, advice)
    is_dealt = stage is not None and sharding.stage is not None and sharding.stage >= stage
    if len(held) == 1 and (is_dealt or (sharding.stage is not None and size > 1)):
        info = replace(info, attributes={**info.attributes, DEALT: (min(held), size)})
    return info, pieces


def _copies(held: PiecesByRank, mesh: Mesh, advice: str) -> _WithPieces:
    (first, (info, piece)), *others = held.items()
    for rank, (other, copy) in others:
        places = [(each.path, each.placement.offset) for each in (piece, copy)]
        if (other.shape, other.dtype) != (info.shape, info.dtype) or not same_bytes(
            places[0], places[1], info.nbytes
        ):
            raise malformed(
                f"ranks {first} and {rank} hold different data under this name; {advice}"
            )
    layout = Layout(mesh) if len(held) == mesh.size else mesh.own(tuple(mesh.axes), held)
    return replace(info, layout=interned(layout)), [piece]


def _concatenated(held: PiecesByRank, mesh: Mesh, dim: int) -> _WithPieces:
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
    slot = MASTER_SLOT if slot == documents.MASTER else slot
    return replace(
        info,
        name=slot_name(parameter, slot),
        role="optimizer",
        optimizer=DEFAULT_OPTIMIZER,
        parameter=parameter,
        slot=slot,
    )
