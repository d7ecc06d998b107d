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
from anyshard._formats.ruda.containers import ADAPTOR, ELEMENTWISE, GROUPED, PLAIN, TABLE
from anyshard._formats.ruda.placing import Placed, is_flat
from anyshard._formats.ruda.wire import DETAILS, GAP, with_gaps
from anyshard._sources.problems import refused

FilePlan = dict[str, Any]  # an entry of the value `ruda`: a path, an outline, and its holes


def details_of(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """What an import from ruda left in a checkpoint's values or an optimizer's attributes."""
    return values[DETAILS] if isinstance(values.get(DETAILS), dict) else {}


def planned_files(catalog: Catalog, parameters: list[Placed]) -> list[FilePlan]:
    details = details_of(catalog.values)
    floats = [each.number for each in parameters if "float" in each.dtype or not each.dtype]
    is_packed = any(each.info and "float" not in each.dtype for each in parameters)
    model = table.STORAGE if is_packed or "storage" in details else table.MODULE
    if "files" not in details:
        return list(_usual_files(catalog, model, [p.number for p in parameters if p.info], floats))
    kinds = [TABLE[hole["record"]] for file in details["files"] for hole in file["holes"]]
    is_plain = not any(kind.is_flat or "use_muon" in kind.fields for kind in kinds)
    if not (is_plain and any(is_flat(each.layout) for each in parameters)):
        return list(details["files"])
    forms = {PLAIN: model, ADAPTOR: ELEMENTWISE, table.ZERO1: ELEMENTWISE, table.ADAPTORS: GROUPED}
    return [_sharded(file, forms, floats) for file in details["files"]]


def _sharded(file: FilePlan, forms: dict[table.Container, Any], floats: list[int]) -> FilePlan:
    """A plain job's file, now that its parameters have been cut flat."""
    holes = []
    for hole in file["holes"]:
        if (kind := TABLE[hole["record"]]) is table.BARE_GRADIENTS:
            cause = f"{file['path']} holds a training record or unreduced gradients, with no"
            raise refused(f"{cause} sharded form; reshard it without " + option("layout", "flat"))
        if kind in forms:
            ids = hole["ids"] if kind is PLAIN else floats
            hole = hole | {"record": forms[kind].name, "ids": ids, "was_plain": True}
            file = {key: file[key] for key in ("path", "metadata", "outline")}
        holes.append(hole)
    return file | {"holes": holes}


def _usual_files(
    catalog: Catalog, model: table.Container, stored: list[int], floats: list[int]
) -> Iterator[FilePlan]:
    """For a checkpoint from elsewhere, or from before imports kept their files' outlines."""
    details, ids = details_of(catalog.values), list[int]()
    if stored and "outline" in details:  # Each Param is `(id,)`.
        packer = msgpack.Packer(strict_types=True, default=lambda leaf: ids.extend(leaf) or GAP)  # type: ignore[func-returns-value]
        yield _file("model", PLAIN, ids=ids, trees=[(packer.pack(details["outline"]), ids)])
    elif "base_id" in details:
        delta = table.STORAGE_DELTA if model is table.STORAGE else table.MODULE_DELTA
        yield _file("model", delta, ids=details["signatures"], base_id=details["base_id"])
    elif stored:
        yield _file("model", model, ids=stored)

    for name in dict.fromkeys([*catalog.optimizers, *(name or "" for name, _ in catalog.slots)]):
        optimizer = catalog.optimizers.get(name, Optimizer())
        facts: dict[str, Any] = {"optimizer": name, "group_count": len(optimizer.groups)}
        facts |= details_of(optimizer.attributes)
        usual = GROUPED if len(optimizer.groups) > 1 else ELEMENTWISE
        kind, listed = TABLE[facts.pop("record", usual.name)], facts.pop("parameters", floats)
        if kind is ADAPTOR:
            kind, listed, facts["was_plain"] = usual, floats, True
        label = "" if name == DEFAULT_OPTIMIZER else f"={quote(name, safe='')}"
        yield _file(DEFAULT_OPTIMIZER + label, kind, ids=listed, **facts)

    pending = [info for info in catalog.tensors.values() if info.role == "gradient"]
    window = Accumulation.from_values(catalog.values)
    ids = details.get("gradient_parameters", floats)
    if any(info.reduction for info in pending) or (not window and "gradient_dtype" in details):
        file = _file("gradients", table.BARE_GRADIENTS, ids=ids)
        holes = [*file["holes"], {"record": table.LOCAL_WINDOW.name, "ids": []}]
        yield file | {"outline": with_gaps([..., ...])[0], "holes": holes}
    elif window or pending:
        is_weighted = window is not None and window.weight is not None
        yield _file("gradients", table.WEIGHTED if is_weighted else table.REDUCED, ids=ids)


def _file(stem: str, kind: table.Container, **hole: Any) -> FilePlan:
    holes = [hole | {"record": kind.name}]
    return {"path": f"rank-{{rank}}/{stem}.mpk", "outline": with_gaps(...)[0], "holes": holes}
