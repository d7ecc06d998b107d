"""Merge what all of a job's records say of each parameter, and refuse any disagreement."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, TensorInfo, as_names
from anyshard._errors import list_some
from anyshard._formats.importing.markers import read_object
from anyshard._formats.importing.request import Request
from anyshard._formats.ruda import containers as table
from anyshard._formats.ruda.containers import PLAIN, Container
from anyshard._formats.ruda.folder import RANK, Job
from anyshard._formats.ruda.joining import Parameter, Seat
from anyshard._formats.ruda.outline import CARRIED
from anyshard._formats.ruda.patterns import Columns, bind
from anyshard._formats.ruda.placing import NAMES_FILE
from anyshard._formats.ruda.records import ITSELF, Record, read_record
from anyshard._formats.ruda.wire import id_text, parse_id
from anyshard._sources.problems import as_source, malformed, report

_OF_THE_RANK = (*Seat._fields, "local_shape")
_OF_THE_JOB = ("dtype", "trainable")


@dataclass(eq=False)
class Hole:
    """One place in one of the job's files, with the record that each rank has there."""

    pattern: str
    container: Container
    records: dict[int, Record]
    owner: str = ""  # of its tensors: its category, or a slash and an optimizer's name
    entry: dict[str, Any] = field(default_factory=dict)  # what the value `ruda` says of it

    @property
    def first(self) -> Record:
        return next(iter(self.records.values()))

    @property
    def ids(self) -> list[int]:
        return list({number: None for each in self.records.values() for number in each["id"]})


def holes_in(job: Job) -> list[Hole]:
    holes = []
    for pattern, files in job.items():
        first, *others = files.values()
        for other in others:
            if other.packed != first.packed:
                raise malformed(f"it holds other records than {first.path} does", file=other.path)
            if (found := other.metadata.get("settings")) != first.metadata.get("settings"):
                cause = f"its precision is {found}, unlike that of {first.path}"
                raise malformed(cause, file=other.path)
        for records in zip(*(each.records for each in files.values()), strict=True):
            kinds = Counter(r.container for r in records if r.container is not table.UNKNOWN)
            container = max(kinds, key=kinds.__getitem__, default=table.UNKNOWN)
            for record in records:
                if record.container is not container and container.category != table.SHARED:
                    _read_as(container, record)
            holes.append(Hole(pattern, container, dict(zip(files, records, strict=True))))
    _name_owners(holes)
    return holes


def _read_as(container: Container, record: Record) -> None:
    """A rank's record may be too empty to tell, or so damaged that it looked like another."""
    with as_source(record.path):
        if record.blob is None or container is PLAIN:
            raise malformed(
                f"it holds a {record.container.name}, and other ranks a {container.name}"
            )
        record.container, record.columns = container, {}
        if container.category not in CARRIED or container.category == table.SAMPLER:
            read_record(record)


def _name_owners(holes: Sequence[Hole]) -> None:
    """Where a rank has several optimizers, their files name them."""
    optimizers = [hole for hole in holes if hole.container.category == table.OPTIMIZER]
    several = max(Counter(r for hole in optimizers for r in hole.records).values(), default=0) > 1
    names = {}
    for hole in optimizers:
        stem = re.sub(
            rf"(?i)(rank[-_.]?)?{RANK.pattern}|\.mpk$", "", os.path.basename(hole.pattern)
        )
        if several or stem.startswith(f"{DEFAULT_OPTIMIZER}="):
            names[hole] = unquote(stem.strip("-_.").removeprefix(f"{DEFAULT_OPTIMIZER}="))
    uses = Counter(names.values())
    for number, hole in enumerate(holes):
        name = names.get(hole) or DEFAULT_OPTIMIZER
        name += f".{hole.first.key or number}" * (uses[name] > 1 or uses[""] > 1)
        hole.owner = f"/{name}" if hole in optimizers else hole.container.category


def unify_ids(holes: Sequence[Hole], world_size: int, request: Request) -> list[list[int]]:
    """Copies of a plain module may each have ids of their own. All are given the first rank's.

    Returns, for each rank, what it had in their place.
    """
    own: list[dict[int, int]] = [{} for _ in range(world_size)]
    for first, *others in ([*h.records.items()] for h in holes if h.container is PLAIN):
        by_name = {name: number for number, name in first[1].leaves}
        for rank, record in others:
            for number, name in record.leaves:
                usual = by_name.get(name, number)
                if usual in record.tensors or usual in own[rank].values():
                    continue
                ours, theirs = first[1].tensors[usual][ITSELF], record.tensors[number][ITSELF]
                rule = request.rule_for(TensorInfo(name, ours.shape, None, None))  # type: ignore[arg-type]
                if (rule and rule.steps) or ours.equals(theirs):
                    own[rank].setdefault(number, usual)
    for hole in holes:
        for rank, record in hole.records.items():
            if own[rank]:
                record.renumber(own[rank])
    usual_ids = sorted({number for ids in own for number in ids.values()})
    by_usual = [{usual: number for number, usual in ids.items()} for ids in own]
    return [[ids.get(number, number) for number in usual_ids] for ids in by_usual if usual_ids]


class Accounts:
    """Attributes:
    facts: each parameter's dtype and trainability, where any record gives them.
    local: the ids that some rank's record lacks, and another's has.
    shards: those that a plain module record marks as pieces.
    """

    def __init__(self, holes: Sequence[Hole], root: str) -> None:
        self.parameters: dict[int, Parameter] = {}
        self.facts: Columns = {name: {} for name in _OF_THE_JOB}
        self.local, self.shards = set[int](), set[int]()
        self._added: dict[tuple[str, int], list[Record]] = {}
        by_rank: defaultdict[int, list[Record]] = defaultdict(list)
        for hole in holes:
            for number in (ids := set(hole.ids)) - self.parameters.keys():
                self.parameters[number] = Parameter(number)
            for rank, record in hole.records.items():
                by_rank[rank].append(record)
                self.local |= ids - record["id"].keys()
                self.shards.update(record["is_shard"])
        self.parameters = dict(sorted(self.parameters.items()))
        for rank in sorted(by_rank):
            self._add_seats(rank, by_rank[rank])
        self._name(holes, root)

    def _add_seats(self, rank: int, records: Sequence[Record]) -> None:
        known: Columns = {}
        for at, record in enumerate(records):
            others = list_some(dict.fromkeys(each.path for each in records[: min(at, 3)]))
            with as_source(record.path):
                for name in _OF_THE_RANK:
                    bind(known, name, record[name], f"its placement differs: it and {others} give")
                for name in _OF_THE_JOB:
                    bind(self.facts, name, record[name], "it and another record give")
        held = {  # With no better word, a parameter has the shape of its value, or of its state.
            number: next(iter(tensors.values())).shape
            for record in sorted(records, key=lambda each: each.container is PLAIN)
            if not record.container.is_flat
            for number, tensors in record.tensors.items()
            if tensors
        }
        known["shape"] = held | known["local_shape"] | known["shape"]
        ids = {number for record in records for number in record["id"]}
        seats = zip(*(map(known[name].get, ids) for name in Seat._fields), strict=True)
        for number, seat in zip(ids, map(Seat._make, seats), strict=True):
            self.parameters[number].seats[rank] = seat

    def _name(self, holes: Sequence[Hole], root: str) -> None:
        """From the names file, or from plain records. Failing both, the id serves."""
        names: defaultdict[int, dict[str, None]] = defaultdict(dict)
        for number, name in (x for hole in holes for r in hole.records.values() for x in r.leaves):
            names[number][name] = None
        self.has_names_file = os.path.lexists(path := os.path.join(root, NAMES_FILE))
        with as_source(path):
            for text, given in read_object(path).items() if self.has_names_file else ():
                listed = as_names(given if type(given) is list else [given], "a name")
                names[parse_id(text)] = dict.fromkeys(listed)
        # Ranks that number their experts or layers locally use one name for several parameters.
        uses = Counter(name for number in self.parameters for name in names[number])
        if twins := [repr(name) for name, count in uses.items() if count > 1]:
            report(f"{list_some(twins, 3)} each name different tensors, which gain their ids")
        for number, parameter in self.parameters.items():
            own = (
                name if uses[name] == 1 else f"{name}@{id_text(number)}" for name in names[number]
            )
            parameter.names = tuple(own) or (id_text(number),)

    def add_tensors(self, hole: Hole, owner: str) -> None:
        for rank, record in hole.records.items():
            earlier = self._added.setdefault((owner, rank), [])
            for other in earlier:
                for number in record.tensors.keys() & other.tensors.keys():
                    ours, theirs = record.tensors[number], other.tensors[number]
                    if other.path != record.path or not ours[ITSELF].equals(theirs[ITSELF]):
                        cause = f"rank {rank} has it twice: here, and in {other.path}"
                        name = self.parameters[number].names[0]
                        raise malformed(cause, tensor=name, file=record.path)
            earlier.append(record)
            for number, slots in record.tensors.items():
                tensors = self.parameters[number].tensors
                for slot, tensor in slots.items():
                    tensors.setdefault((owner, slot), {})[rank] = tensor
            for number, scalars in record.scalars.items():
                self.parameters[number].states.setdefault(owner, {})[rank] = scalars
