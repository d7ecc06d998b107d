"""Which files an export writes: those that were imported, or else ruda's fully sharded records."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

import msgpack

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, Catalog, Optimizer
from anyshard._documents.conventions import Accumulation
from anyshard._errors import option
from anyshard._formats.ruda import containers as table
from anyshard._formats.ruda.containers import TABLE
from anyshard._formats.ruda.folder import RANK
from anyshard._formats.ruda.placing import Placed, details_of, is_flat
from anyshard._formats.ruda.wire import GAP, with_gaps
from anyshard._sources.problems import refused

File = dict[str, Any]  # an entry of the value `ruda`: a path, an outline, and its holes

_SHARDED_FORM = {
    table.PLAIN: table.MODULE,
    table.ADAPTOR: table.ELEMENTWISE,
    table.ZERO1: table.ELEMENTWISE,
    table.GROUPED_ADAPTOR: table.GROUPED,
}


def planned_files(catalog: Catalog, by_name: Mapping[str, Placed]) -> list[File]:
    details, parameters = details_of(catalog.values), list(dict.fromkeys(by_name.values()))
    if "files" not in details:
        return list(_usual_files(catalog, details, parameters))
    files: list[File] = details["files"]
    kinds = [TABLE[hole["record"]] for file in files for hole in file["holes"]]
    is_plain = not any(kind.is_flat or "use_muon" in kind.fields for kind in kinds)
    if is_plain and any(is_flat(each.layout) for each in parameters):
        return [_sharded(file, parameters, catalog.world_size) for file in files]
    return files


def _sharded(file: File, parameters: list[Placed], world_size: int) -> File:
    """A plain job's file, now that its parameters have been cut flat."""
    kinds = [TABLE[hole["record"]] for hole in file["holes"]]
    if table.BARE_GRADIENTS in kinds or kinds.count(table.PLAIN) > 1:
        cause = (
            f"{file['path']} holds a training record, a replica's gradients or parts of modules,"
        )
        cause += " which have no sharded form; reshard it without " + option("layout", "flat")
        raise refused(cause)
    holes = []
    for hole, kind in zip(file["holes"], kinds, strict=True):
        if form := _SHARDED_FORM.get(kind):
            ids = hole["ids"] if kind is table.PLAIN else _floats(parameters)
            form = _model_record(parameters) if kind is table.PLAIN else form
            hole = hole | {"record": form.name, "ids": ids, "was_plain": True}
            file = {key: file[key] for key in ("path", "metadata", "outline")}
        holes.append(hole)
    return file | {"holes": holes}


def _floats(parameters: list[Placed]) -> list[int]:
    return [each.number for each in parameters if each.is_float or each.dtype is None]


def _model_record(parameters: list[Placed], is_storage: bool = False) -> table.Container:
    is_packed = any(each.info and not each.is_float for each in parameters)
    return table.STORAGE if is_storage or is_packed else table.MODULE


def _usual_files(
    catalog: Catalog, details: Mapping[str, Any], parameters: list[Placed]
) -> Iterator[File]:
    """For a checkpoint from elsewhere, or from before imports kept their files' outlines."""
    stored = [each.number for each in parameters if each.info is not None]
    model = _model_record(parameters, "storage" in details)
    if stored and "outline" in details:
        ids: list[int] = []  # Each Param was `(id,)`.
        tree = msgpack.packb(
            details["outline"], strict_types=True, default=lambda leaf: ids.extend(leaf) or GAP
        )
        yield _file("model", table.PLAIN, ids=ids, trees=[(tree, ids)])
    elif "base_id" in details:
        delta = table.STORAGE_DELTA if model is table.STORAGE else table.MODULE_DELTA
        yield _file("model", delta, ids=details["signatures"], base_id=details["base_id"])
    elif stored:
        yield _file("model", model, ids=stored)

    slotted = (info.optimizer for info in catalog.tensors.values() if info.optimizer)
    for name in dict.fromkeys([*catalog.optimizers, *slotted]):
        optimizer = catalog.optimizers.get(name, Optimizer())
        facts = {"optimizer": name, "group_count": len(optimizer.groups)}
        facts |= details_of(optimizer.attributes)
        usual = table.GROUPED if len(optimizer.groups) > 1 else table.ELEMENTWISE
        kind, listed = TABLE[facts.pop("record", usual.name)], facts.pop("parameters", None)
        if kind is table.ADAPTOR:
            kind, listed, facts["was_plain"] = usual, None, True
        label = "" if name == DEFAULT_OPTIMIZER else f"={quote(name, safe='')}"
        yield _file(DEFAULT_OPTIMIZER + label, kind, ids=listed or _floats(parameters), **facts)

    pending = [info for info in catalog.tensors.values() if info.role == "gradient"]
    window = Accumulation.from_values(catalog.values)
    ids = details.get("gradient_parameters") or _floats(parameters)
    if any(info.reduction for info in pending) or (not window and "gradient_dtype" in details):
        file = _file("gradients", table.BARE_GRADIENTS, ids=ids)
        holes = [*file["holes"], {"record": table.LOCAL_WINDOW.name, "ids": []}]
        yield file | {"outline": with_gaps([..., ...])[0], "holes": holes}
    elif window or pending:
        is_weighted = window is not None and window.weight is not None
        yield _file("gradients", table.WEIGHTED if is_weighted else table.REDUCED, ids=ids)


def _file(stem: str, kind: table.Container, **hole: Any) -> File:
    holes = [hole | {"record": kind.name}]
    return {"path": f"rank-{{rank}}/{stem}.mpk", "outline": with_gaps(...)[0], "holes": holes}


def path_pattern(file: File, world_size: int) -> str:
    """The files of a job of one process gain folders when it becomes several."""
    is_ranked = RANK.search(file["path"]) or "ranks" in file or world_size == 1
    return str(file["path"] if is_ranked else "rank-{rank}/" + file["path"])
