"""Read the records of all of a job's ranks as one checkpoint."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anyshard._documents.catalog import (
    Catalog,
    Optimizer,
    ParameterGroup,
    TensorInfo,
    gradient_name,
    slot_name,
)
from anyshard._documents.layouts import LayoutTables
from anyshard._documents.values import same
from anyshard._dtypes import Array
from anyshard._errors import blame, list_some
from anyshard._formats.importing.file_source import FilePiece, FileSource
from anyshard._formats.importing.splits import flat_layout
from anyshard._formats.ruda import folder, groups, models, naming
from anyshard._formats.ruda.groups import Group, Ranked
from anyshard._formats.ruda.optimizers import AXIS_MUON, FLAT_MUON, SPLIT_MUON
from anyshard._formats.ruda.record import (
    DELTA,
    DETAILS,
    GRADIENTS,
    ID_ATTRIBUTE,
    ITSELF,
    MODEL,
    OPTIMIZER,
    PLAIN,
    Parameter,
    Record,
    RecordedTensor,
)
from anyshard._formats.ruda.wire import convert
from anyshard._layout.copies import packed_placement
from anyshard._layout.layout import Layout, Mesh
from anyshard._layout.view import view_on_rank
from anyshard._sources.adapted import AdaptedSource
from anyshard._sources.problems import as_source, malformed


@dataclass(frozen=True)
class _Narrowed(AdaptedSource):
    """A recorder may have widened the payloads from their real dtypes."""

    spool: folder.Spool  # Decompressed files last as long as this does.

    def _cast(self, info: TensorInfo, saved: Array, target: Array) -> None:
        convert(saved, target)


def recognises(path: str) -> bool:
    return bool(folder.record_files(path))


def open_source(path: str) -> AdaptedSource:
    files = folder.record_files(path) if os.path.isdir(path) else [path]
    if not files:
        raise malformed("it holds no .mpk or .mpk.gz file", file=path)
    spool = folder.Spool()
    records = [folder.read_record(file, spool) for file in files]
    with as_source(path):
        assembly = _JobImport([Ranked(naming.rank_of(each, path), each) for each in records], path)
        catalog = assembly.catalog()
    source = FileSource(catalog, assembly.pieces, assembly.rank_values)
    return _Narrowed(source, catalog, assembly.payloads, spool)


class _JobImport:
    def __init__(self, records: Sequence[Ranked], root: str) -> None:
        self.pieces: dict[str, list[FilePiece]] = {}
        self.payloads: dict[str, TensorInfo] = {}  # each tensor in the dtype of its files
        self.rank_values: list[dict[str, Any]] = []
        self._records: defaultdict[str, list[Ranked]] = defaultdict(list)
        for ranked in records:
            self._records[ranked.record.category].append(ranked)
        self._world_size = max(rank for rank, _ in records) + 1
        self._names = naming.parameter_names(records, root)
        self._known: dict[int, list[Group]] = defaultdict(list)  # each account of a parameter
        self._tensors: dict[str, TensorInfo] = {}
        self._values: dict[str, Any] = {}
        self._details: dict[str, Any] = {}

    def catalog(self) -> Catalog:
        self._add_model()
        named = naming.optimizers_by_name(self._records[OPTIMIZER])
        optimizers = {name: self._add_optimizer(name, each) for name, each in named.items()}
        self._add_gradients()
        self._add_plain()
        self._check_every_rank_saved()
        unstored = {
            self._names[number][0]: self._describe(number)
            for number in self._known
            if self._names[number][0] not in self._tensors
        }
        details = self._details | ({"parameters": unstored} if unstored else {})
        values = self._values | ({DETAILS: details} if details else {})
        return Catalog(self._world_size, self._tensors, optimizers, values, len(self.rank_values))

    def _join(self, records: Sequence[Ranked]) -> Iterator[Group]:
        ranks = {rank for rank, _ in records}
        for number, holders in groups.holders_by_id(records).items():
            with blame(tensor=self._names[number][0]):
                is_on_all = {rank for rank, _ in holders} == ranks
                group = groups.join(number, holders, self._world_size, is_on_all)
                self._remember(group)
            yield group

    def _remember(self, group: Group) -> None:
        """Records of different kinds must agree in whatever they both say."""
        for earlier in self._known[group.number]:
            aspects = zip(Parameter._fields[:3], earlier.parameter, group.parameter, strict=False)
            for what, theirs, ours in aspects:
                if theirs is not None and ours is not None and theirs != ours:
                    raise groups.difference_error(
                        what, (earlier.record, theirs), (group.record, ours)
                    )
            if earlier.parameter.seat and group.parameter.seat and earlier.layout != group.layout:
                sides = (earlier.record, earlier.layout), (group.record, group.layout)
                raise groups.difference_error("placement", *sides)
        self._known[group.number].append(group)

    def _add_model(self) -> None:
        """A delta beside its base is applied to it. Alone, it brings only its updates."""
        base = {group.number: group for group in self._join(self._records[MODEL])}
        delta = {group.number: group for group in self._join(self._records[DELTA])}
        facts = groups.shared_facts(self._records[DELTA])
        if base and delta and (odd := base.keys() ^ delta.keys()):
            cause = "only one of the delta's signatures and the module beside it has this parameter"
            raise malformed(cause, tensor=self._names[min(odd)][0])
        if delta and not base:
            self._details |= {"base_id": facts["base_id"], "signatures": list(delta)}
        if any(each.record.kind == models.STORAGE for each in (*base.values(), *delta.values())):
            self._details["storage"] = True
        for group in (base | {n: each for n, each in delta.items() if each.slots}).values():
            self._add_parameter(group)

    def _add_parameter(self, group: Group) -> None:
        name, *aliases = self._names[group.number]
        self._add(
            name,
            group,
            ITSELF,
            trainable=group.parameter.trainable,
            aliases=tuple(aliases),
            attributes={ID_ATTRIBUTE: group.number},
        )

    def _add_plain(self) -> None:
        """Parameters that no sharded record holds. Another record may give their cut and dtype."""
        placed = []
        for rank, record in self._records[PLAIN]:
            own = Record(record.kind, PLAIN, path=record.path)
            for number, slots in record.tensors.items():
                if self._names[number][0] not in self._tensors:
                    payload = slots[ITSELF].payload
                    parameter = (
                        self._placed(number, rank, payload.shape) or record.parameters[number]
                    )
                    dtype = payload.dtype if parameter.dtype is None else parameter.dtype
                    own.declare(number, parameter)
                    own.hold(number, ITSELF, payload, dtype)
            placed.append(Ranked(rank, own))
        for group in self._join(placed):
            self._add_parameter(group)
        outlines = [record.outline for _, record in self._records[PLAIN]]
        kinds = {record.kind for _, record in self._records[OPTIMIZER] + self._records[MODEL]}
        is_needed = outlines and kinds and kinds <= set(AXIS_MUON)
        if is_needed and all(same(outlines[0], each) for each in outlines):
            self._details["outline"] = outlines[0]

    def _placed(self, number: int, rank: int, local: tuple[int, ...]) -> Parameter | None:
        for group in self._known.get(number, ()):
            shape, dtype, _, seat = group.parameter
            if seat is None and dtype is not None and shape == local:
                return group.parameter
            position = group.layout.mesh.coordinates(rank)
            if seat and shape is not None and position is not None:
                seat = seat._replace(rank=position.get("dp", 0))
                if seat.local_shape(shape) == local:
                    return group.parameter._replace(seat=seat)
        return None

    def _add_optimizer(self, optimizer: str, records: Sequence[Ranked]) -> Optimizer:
        facts, joined = groups.shared_facts(records), list(self._join(records))
        members: dict[str, list[str]] = {str(n): [] for n in range(facts.get("group_count", 0))}
        state = {}
        for group in joined:
            name = self._names[group.number][0]
            if group.number in group.record.groups:
                members.setdefault(group.record.groups[group.number], []).append(name)
            if scalars := group.record.scalars.get(group.number):
                state[name] = scalars
            for slot in group.slots:
                details = {"optimizer": optimizer, "parameter": name, "slot": slot}
                self._add(
                    slot_name(name, slot, optimizer), group, slot, role="optimizer", **details
                )
        facts["parameters"] = [group.number for group in joined]
        if facts["record"] in (FLAT_MUON, SPLIT_MUON):
            facts["placement"] = {
                number: axis for _, record in records for number, axis in record.placement.items()
            }
        routed = {name: ParameterGroup(each) for name, each in members.items()}
        return Optimizer("", routed, state, {DETAILS: facts})

    def _add_gradients(self) -> None:
        records = self._records[GRADIENTS]
        if not records:
            return
        facts = groups.shared_facts(records)
        self._details["gradient_dtype"] = facts["dtype"]
        if "window" not in facts:
            self._add_addends(sorted(records, key=lambda ranked: ranked.rank))
            return
        self._values |= facts["window"]
        joined = {group.number: group for group in self._join(records)}
        self._details["gradient_parameters"] = list(joined)
        for number, group in joined.items():
            name = self._names[number][0]
            if group.slots:
                self._add(gradient_name(name), group, ITSELF, role="gradient", parameter=name)

    def _add_addends(self, records: Sequence[Ranked]) -> None:
        if [rank for rank, _ in records] != list(range(self._world_size)):
            cause = f"each of {self._world_size} ranks needs one file of unreduced gradients"
            raise malformed(cause + ", with rank-<number> in its path")
        self.rank_values = [record.rank_values for _, record in records]
        layout = Mesh(dp=self._world_size).split("dp")
        for number, holders in groups.holders_by_id(records).items():
            name, group = self._names[number][0], Group(number, holders, layout)
            with blame(tensor=name):
                if len(holders) < len(records):
                    ranks = list_some(rank for rank, _ in holders)
                    raise malformed(f"only rank {ranks} has a gradient for it")
                groups.check_alike(number, holders)
                self._remember(group)
            held = group.slots[ITSELF]
            shape = (len(held), *held[0].payload.shape)
            info = TensorInfo(gradient_name(name), shape, held[0].dtype, layout, "gradient", name)
            self._store(replace(info, reduction="sum"), [rank for rank, _ in holders], held)

    def _add(self, name: str, group: Group, slot: str, /, **details: Any) -> None:
        held, shape = group.slots[slot], group.parameter.shape
        assert shape is not None
        info = TensorInfo(name, shape, held[0].dtype, group.layout, **details)
        self._store(info, [rank for rank, _ in group.members], held)

    def _store(
        self, info: TensorInfo, ranks: Sequence[int], held: Sequence[RecordedTensor]
    ) -> None:
        assert isinstance(info.layout, Layout)
        if self._tensors.setdefault(info.name, info) is not info:
            raise malformed("two tensors would have this name", tensor=info.name)
        dtype = held[0].payload.dtype
        self.payloads[info.name] = replace(info, dtype=dtype)
        regions = [view_on_rank(info.shape, info.layout, rank).region for rank in ranks]
        self.pieces[info.name] = [
            FilePiece(blob.path, packed_placement(region, dtype.itemsize, blob.offset))
            for region, ((blob, _, _), _) in zip(regions, held, strict=True)
            if region.size
        ]

    def _check_every_rank_saved(self) -> None:
        """Or a pipeline stage's file, which completes no other's group, could go missing."""
        for category in (MODEL, DELTA, OPTIMIZER, GRADIENTS):
            records = self._records[category]
            if any(each.seat for _, record in records for each in record.parameters.values()) and (
                absent := set(range(self._world_size)) - {rank for rank, _ in records}
            ):
                cause = f"rank {list_some(sorted(absent))} has no {category} record, as others have"
                raise malformed(cause)

    def _describe(self, number: int) -> dict[str, Any]:
        """A parameter that the records list, and whose value they do not hold."""
        accounts = self._known[number]
        described: dict[str, Any] = {"id": number, "aliases": list(self._names[number][1:])}
        for group in accounts:
            shape, dtype, trainable, _ = group.parameter
            facts = {"shape": shape, "dtype": None if dtype is None else dtype.name}
            facts_known = facts | {"trainable": trainable}
            described |= {key: value for key, value in facts_known.items() if value is not None}
        seated = (group.layout for group in accounts if group.parameter.seat)
        layout = next(seated, accounts[0].layout)
        if layout != flat_layout(Mesh(dp=self._world_size)):
            # A reshard moves only tensors, so it follows one that shares its group.
            alike = (name for name, info in self._tensors.items() if info.layout == layout)
            (tables := LayoutTables()).number(layout)
            described |= {"like": next(alike, None), "world_size": self._world_size}
            described["layout"] = json.dumps(tables.tables)
        return described
