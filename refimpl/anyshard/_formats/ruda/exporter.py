"""Write a checkpoint as ruda's fully sharded records, in one folder per rank."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from urllib.parse import quote

import numpy as np

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, Optimizer, TensorInfo
from anyshard._documents.conventions import ACCUMULATION, Accumulation
from anyshard._documents.tags import without_hints
from anyshard._errors import Code, Error, list_some
from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.exporting.staging import staged_folder, write_whole
from anyshard._formats.ruda import building
from anyshard._formats.ruda.muon_building import muon_item
from anyshard._formats.ruda.optimizers import ADAPTOR, AXIS_MUON, FLAT_MUON, STATE_DTYPE
from anyshard._formats.ruda.placing import Placed, details_of, place_parameters
from anyshard._formats.ruda.record import DETAILS, ID_ATTRIBUTE, NAMES_FILE
from anyshard._formats.ruda.states import STEP, VELOCITY, WRAPPERS
from anyshard._formats.ruda.wire import id_text
from anyshard._formats.ruda.writing import write_record
from anyshard._layout.region import whole
from anyshard._sources.problems import refused, report
from anyshard._sources.source import Source
from anyshard._state.names import check_tied_state
from anyshard._storage.files import sync_directory

Builder = Callable[[int], Any]  # from a rank to the item of one of its files

_SCALARS = {STEP, VELOCITY, WRAPPERS, STATE_DTYPE}
_RANK_FOLDER = re.compile(r"rank-[0-9]+")
_RECORD = re.compile(rf"(model|gradients|{DEFAULT_OPTIMIZER}(=.*)?)\.mpk(\.gz)?")


def export_plain(job: ExportJob) -> None:
    _export(job, ".mpk")


def export_gzipped(job: ExportJob) -> None:
    _export(job, ".mpk.gz")


def _export(job: ExportJob, suffix: str) -> None:
    plan, meter = _Plan(job.source), job.meter(job.tensors)
    builders = plan.builders()
    with staged_folder(job, _earlier_files) as root:
        for rank in range(job.source.catalog.world_size):
            folder = os.path.join(root, f"rank-{rank}")
            os.mkdir(folder)
            for stem, build in builders.items():
                write_record(os.path.join(folder, stem + suffix), build(rank), job, meter)
            sync_directory(folder)
        if names := plan.names():
            text = json.dumps(names, indent=1, ensure_ascii=False)
            write_whole(os.path.join(root, NAMES_FILE), text.encode())
    if lost := plan.losses():
        report(f"ruda's records have no place for {list_some(lost)}")


def _earlier_files(folder: str) -> Iterator[str]:
    yield NAMES_FILE
    for rank in filter(_RANK_FOLDER.fullmatch, os.listdir(folder)):
        if os.path.isdir(own := os.path.join(folder, rank)):
            yield from (f"{rank}/{name}" for name in os.listdir(own) if _RECORD.fullmatch(name))


class _Plan:
    def __init__(self, source: Source) -> None:
        self._source, self._catalog = source, source.catalog
        check_tied_state(source.catalog, source.catalog.tensors.values())
        self._details = details_of(source.catalog.values)
        self._by_name = place_parameters(source.catalog)
        self._by_id = {each.number: each for each in self._by_name.values()}
        self._all = list(self._by_id.values())

    def builders(self) -> dict[str, Builder]:
        """By the stem of each file that a rank gets."""
        builders = {"model": self._model()}
        slotted = (info.optimizer for info in self._catalog.tensors.values() if info.optimizer)
        for name in dict.fromkeys([*self._catalog.optimizers, *slotted]):
            label = "" if name == DEFAULT_OPTIMIZER else f"={quote(name, safe='')}"
            builders[DEFAULT_OPTIMIZER + label] = self._optimizer(name)
        builders["gradients"] = self._gradients()
        return {stem: build for stem, build in builders.items() if build is not None}

    def names(self) -> dict[str, tuple[str, ...]]:
        named = {id_text(each.number): each.names for each in self._all}
        return {text: names for text, names in named.items() if names != (text,)}

    def losses(self) -> list[str]:
        catalog = self._catalog
        lost = [f"the value {n!r}" for n in catalog.values if n not in (DETAILS, ACCUMULATION)]
        own = {
            name for rank in range(catalog.value_ranks) for name in self._source.rank_values(rank)
        }
        lost += [f"the per-rank value {name!r}" for name in sorted(own - {ACCUMULATION})]
        for name, optimizer in catalog.optimizers.items():
            if any(group.hyperparameters for group in optimizer.groups.values()):
                lost.append(f"the hyperparameters of {name!r}")
            held = {key for scalars in optimizer.state.values() for key in scalars}
            others = (held - _SCALARS) | (without_hints(optimizer.attributes).keys() - {DETAILS})
            lost += [f"the {key!r} of {name!r}" for key in sorted(others)]
        return lost + [
            f"the attributes of {name!r}"
            for name, info in catalog.tensors.items()
            if without_hints(info.attributes).keys() - {ID_ATTRIBUTE}
        ]

    def _model(self) -> Builder | None:
        stored = [each for each in self._all if each.info is not None]
        if stored and "outline" in self._details:
            plain = {each.number: self._unflattened(each) for each in stored}
            return partial(building.plain_item, self._details["outline"], plain)
        base_id = self._details.get("base_id")
        signed = self._listed(self._details.get("signatures")) if base_id else []
        if absent := set(self._details.get("signatures", ())) - self._by_id.keys():
            raise refused(f"ruda's delta needs the parameter {id_text(min(absent))} too")
        is_storage = "storage" in self._details or any(each.is_packed for each in stored)

        def build(rank: int) -> Any:
            item = building.model_item(_on(rank, stored), rank, is_storage=is_storage)
            signatures = sorted(each.signature(rank) for each in _on(rank, signed))
            return [1, base_id, signatures, item] if base_id else item

        return build if stored or base_id else None

    def _optimizer(self, name: str) -> Builder:
        optimizer = self._catalog.optimizers.get(name, Optimizer())
        details = details_of(optimizer.attributes)
        kind = details.get("record")
        is_complete = "parameters" in details and kind != ADAPTOR
        parameters = self._listed(details["parameters"] if is_complete else None)
        routes = {
            self._by_name[parameter].number: group
            for group, members in optimizer.groups.items()
            for parameter in members.parameters
            if parameter in self._by_name
        }
        states, numbers = {}, {each.number for each in parameters}
        owners = [parameter or "" for whose, parameter in self._catalog.slots if whose == name]
        for owner in dict.fromkeys([*owners, *optimizer.state]):
            slots, scalars = self._state_of(owner, name, optimizer)
            if slots or VELOCITY in scalars:
                states[self._owner(owner, numbers).number] = slots, scalars
        if kind in AXIS_MUON:
            parameters = [self._unflattened(each) for each in parameters]
        if kind in (*AXIS_MUON, FLAT_MUON):
            return lambda rank: muon_item(details, _on(rank, parameters), routes, states, rank)
        return lambda rank: building.optimizer_item(
            optimizer, _on(rank, parameters), routes, states, rank
        )

    def _unflattened(self, parameter: Placed) -> Placed:
        """Cut as its momentum is, where a Muon record has it in rows or columns, or else whole."""
        for name, optimizer in self._catalog.optimizers.items():
            axes = details_of(optimizer.attributes).get("placement", {})
            if axes.get(parameter.number) is not None:
                slots = self._state_of(parameter.names[0], name, optimizer)[0]
                layouts = (info.layout for info in slots.values())
                return parameter.by_axis(next(layouts, parameter.saved_layout))
        return parameter.whole()

    def _state_of(
        self, parameter: str, name: str, optimizer: Optimizer
    ) -> tuple[dict[str, TensorInfo], dict[str, Any]]:
        slots: dict[str, TensorInfo] = {}
        scalars: dict[str, Any] = {}
        for each in self._catalog.names_of(parameter):
            slots |= self._catalog.slots.get((name, each), {})
            scalars |= optimizer.state.get(each, {})
        if STEP in slots and slots[STEP].size == 1:
            scalars[STEP] = self._read(slots.pop(STEP))
        return slots, scalars

    def _gradients(self) -> Builder | None:
        catalog = self._catalog
        pending = [info for info in catalog.tensors.values() if info.role == "gradient"]
        for info in pending:
            if (owner := self._by_name.get(info.parameter or "")) and not owner.trainable:
                raise refused("ruda takes no gradient for a frozen parameter", info.name)
        window = Accumulation.from_values(catalog.values)
        dtype = pending[0].dtype if pending else np.dtype(self._details.get("gradient_dtype", "f4"))
        if any(info.reduction for info in pending) or (
            window is None and not pending and "gradient_dtype" in self._details
        ):
            return self._addends(pending, dtype)
        if window is None:
            if pending:
                raise refused("ruda needs the Accumulation that it is part of", pending[0].name)
            return None
        listed = self._listed(self._details.get("gradient_parameters"))
        parameters = sorted(listed, key=lambda each: each.number)
        numbers = {each.number for each in parameters}
        gradients = {self._owner(info.parameter or "", numbers).number: info for info in pending}
        return lambda rank: building.gradients_item(
            _on(rank, parameters), gradients, window, dtype, rank
        )

    def _addends(self, pending: list[TensorInfo], dtype: Any) -> Builder:
        world_size = self._catalog.world_size
        for info in pending:
            if info.reduction != "sum" or info.shape[0] != world_size:
                cause = (
                    f"ruda's unreduced gradients are a sum with one addend on each of {world_size}"
                )
                raise Error(
                    Code.RESIZE_REFUSED, f"{cause} ranks; reduce it first", tensor=info.name
                )
        described = self._details.get("parameters", {})
        numbers = {each.number for each in self._all}
        gradients = {
            described[name]["id"] if name in described else self._owner(name, numbers).number: info
            for info in pending
            for name in [info.parameter or ""]
        }

        def build(rank: int) -> Any:
            has_own = self._catalog.value_ranks == world_size
            window = Accumulation.from_values(self._source.rank_values(rank) if has_own else {})
            if window is None:
                raise refused(
                    f"unreduced gradients need rank {rank}'s Accumulation, in rank_values"
                )
            return building.addends_item(gradients, window, dtype, rank)

        return build

    def _listed(self, ids: Iterable[int] | None) -> list[Placed]:
        """The parameters that an imported record listed, or else all that are floats."""
        if ids is None:
            return [each for each in self._all if not each.is_packed]
        return [self._by_id[number] for number in ids if number in self._by_id]

    def _owner(self, name: str, numbers: set[int]) -> Placed:
        owner = self._by_name.get(name)
        if owner is None or owner.number not in numbers:
            raise refused("it has state, but ruda also needs the float parameter itself", name)
        return owner

    def _read(self, info: TensorInfo) -> Any:
        array = np.empty(1, info.dtype)
        self._source.read_regions([(info, whole(info.shape))], array.view(np.uint8).data)
        return array


def _on(rank: int, parameters: Iterable[Placed]) -> list[Placed]:
    return [each for each in parameters if each.is_on(rank)]
