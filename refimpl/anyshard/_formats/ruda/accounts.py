"""Merge what all of a job's records say of each parameter, and refuse any disagreement."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, as_names
from anyshard._errors import list_some
from anyshard._formats.importing.markers import read_object
from anyshard._formats.importing.partitions import Seat, Sighting
from anyshard._formats.importing.ranks import RANK
from anyshard._formats.importing.request import Request
from anyshard._formats.ruda import containers as table
from anyshard._formats.ruda.outline import Outline
from anyshard._formats.ruda.patterns import Columns, bind
from anyshard._formats.ruda.placing import digest
from anyshard._formats.ruda.records import ITSELF, Record, read_record
from anyshard._formats.ruda.wire import NAMES_FILE, id_text, parse_id
from anyshard._sources.problems import as_source, malformed, report

JobFiles = dict[str, dict[int, Outline]]  # by a path with RANK in it, and then by rank

BESIDE = "beside"  # the owner of a plain record's values that a sharded record holds too

_AROUND_STEM = re.compile(rf"(?i)(rank[-_.]?)?{RANK.pattern}|\.mpk$")


@dataclass(eq=False)
class Hole:
    """One place in one of the job's files, with the record that each rank has there."""

    pattern: str
    container: table.Container
    records: dict[int, Record]
    first: Record
    owner: str  # of its tensors: its category, or a slash and an optimizer's name
    ids: dict[int, None] = field(default_factory=dict)


def holes_in(job: JobFiles) -> list[Hole]:
    holes = []
    for pattern, files in job.items():
        first, *others = files.values()
        for other in others:
            if (other.packed, other.metadata["float"]) != (first.packed, first.metadata["float"]):
                cause = f"it has other records, or another precision, than {first.path}"
                raise malformed(cause, file=other.path)
        for records in zip(*(each.records for each in files.values()), strict=True):
            kinds = Counter(r.container for r in records if r.container is not table.UNKNOWN)
            kind = max(kinds, key=kinds.__getitem__, default=table.UNKNOWN)
            for record in (each for each in records if each.container is not kind):
                with as_source(record.path):  # It is too empty to tell, or it is damaged.
                    if record.container.category not in table.CARRIED or kind is table.PLAIN:
                        raise malformed(f"it has no {kind.name}, as other ranks have")
                    record.container = kind
                    if kind.category not in table.CARRIED or "job_size" in kind.fields:
                        read_record(record)
            by_rank = dict(zip(files, records, strict=True))
            holes.append(Hole(pattern, kind, by_rank, records[0], kind.category))
    _name_optimizers([hole for hole in holes if hole.owner == table.OPTIMIZER])
    return holes


def _name_optimizers(holes: Sequence[Hole]) -> None:
    """Where a rank has several, their files name them."""
    several = max(Counter(rank for hole in holes for rank in hole.records).values(), default=0) > 1
    names = []
    for hole in holes:
        stem = _AROUND_STEM.sub("", os.path.basename(hole.pattern))
        own = unquote(stem.strip("-_.").removeprefix(f"{DEFAULT_OPTIMIZER}="))
        names.append(own if own and (several or "=" in stem) else DEFAULT_OPTIMIZER)
    for number, (hole, name) in enumerate(zip(holes, names, strict=True)):
        hole.owner = f"/{name}.{number}" if several and names.count(name) > 1 else f"/{name}"


def unify_ids(holes: Sequence[Hole], request: Request) -> list[list[int]]:
    """Copies of a plain module get the first rank's ids. Returns what each had in their place."""
    size = max(max(hole.records) for hole in holes) + 1
    own: list[dict[int, int]] = [{} for _ in range(size)]  # by the first rank's id
    for hole in (each for each in holes if each.container is table.PLAIN):
        firsts, by_name = hole.first["tensors"], {name: n for n, name in hole.first.leaves}
        for rank, record in hole.records.items():
            for number, name in record.leaves:
                usual = number if number in firsts else by_name.get(name, number)
                if usual not in record["id"]:
                    ours, theirs = firsts[usual][ITSELF], record["tensors"][number][ITSELF]
                    rule = request.rule_for([name], ours.shape)
                    if (rule and rule.steps) or ours.equals(theirs):
                        own[rank].setdefault(usual, number)
    for rank, record in (each for hole in holes for each in hole.records.items() if own[each[0]]):
        ids = {number: usual for usual, number in own[rank].items()}
        for name, column in record.columns.items():
            record.columns[name] = {ids.get(number, number): x for number, x in column.items()}
        record.leaves = [(ids.get(number, number), name) for number, name in record.leaves]
    usual_ids = sorted(set().union(*own))
    return [[ids.get(number, number) for number in usual_ids] for ids in own if usual_ids]


class Accounts:
    """By parameter id: its `names`, each rank's `seats`, and the `facts` that any record gives."""

    def __init__(self, holes: Sequence[Hole], root: str) -> None:
        self.seats: defaultdict[int, list[tuple[int, Seat]]] = defaultdict(list)
        self.facts: Columns = {"dtype": {}, "trainable": {}, "is_shard": {}}
        self.held = defaultdict[int, Any](lambda: defaultdict(dict))  # by owner and slot, by rank
        self.scalars = defaultdict[tuple[str, int], Any](dict)  # by owner and id, and by rank
        self.ranks_with: dict[str, set[int]] = {}  # by owner, those that need its tensors
        self._local = set[int]()  # the ids that some rank's record lacks, and another's has
        by_rank: defaultdict[int, list[Record]] = defaultdict(list)
        for hole in holes:
            hole.ids = dict.fromkeys(n for record in hole.records.values() for n in record["id"])
            for rank, record in hole.records.items():
                by_rank[rank].append(record)
                self._local |= hole.ids.keys() - record["id"].keys()
        for rank in sorted(by_rank):
            self._add_seats(rank, by_rank[rank])
        self.names = self._named(holes, path := os.path.join(root, NAMES_FILE))
        self.names_digest = None if os.path.lexists(path) else digest(self.names)

    def sighting(self, number: int) -> Sighting:
        seats, held = tuple(self.seats[number]), self.held[number].values()
        is_shard = number in self.facts["is_shard"]
        return Sighting(self.names[number], seats, held, number in self._local, is_shard)

    def gather(self, holes: Sequence[Hole], has_all_weights: bool) -> None:
        """A delta beside its base is applied to it. Alone, it brings only its updates."""
        models = [hole for hole in holes if hole.owner == table.MODEL]
        sharded = set().union(*(hole.ids for hole in models if hole.container is not table.PLAIN))
        signed = set().union(*(hole.ids for hole in holes if hole.owner == table.DELTA))
        if sharded and signed and (odd := sharded ^ signed):
            cause = "only one of the delta's signatures and the module beside it has this parameter"
            raise malformed(cause, tensor=self.names[min(odd)][0])
        weights = signed.union(*(hole.ids for hole in models)) if has_all_weights else ()
        for hole in holes:
            if weights and (others := [self.names[n][0] for n in hole.ids if n not in weights]):
                cause = f"it has state for {list_some(others, 3)}, which the model beside it lacks"
                if len(others) == len(hole.ids):
                    raise malformed(f"{cause}; it is of another run", file=hole.first.path)
                report(f"{hole.first.path}: {cause}")
            is_beside = hole.container is table.PLAIN and not sharded.isdisjoint(hole.ids)
            owner = BESIDE if is_beside else hole.owner
            if hole.container is not table.ZERO1:
                self.ranks_with.setdefault(owner, set()).update(hole.records)
            for rank, record in hole.records.items():
                if twice := self._add_tensors(owner, rank, record):
                    own = (h.records.get(rank) for h in holes if h.owner == hole.owner)
                    paths = {each.path for each in own if each and twice[0] in each["id"]}
                    cause = f"rank {rank} has it twice, in {list_some(sorted(paths))}"
                    raise malformed(cause, tensor=self.names[twice[0]][0])

    def _add_tensors(self, owner: str, rank: int, record: Record) -> list[int]:
        """Returns the ids that the rank has had already, other than by a tie within one file."""
        twice = []
        for number, slots in record["tensors"].items():
            held = self.held[number]
            for slot, ours in slots.items():
                other = held[owner, slot].setdefault(rank, ours)
                if other is not ours and not (other.path == ours.path and other.equals(ours)):
                    twice.append(number)
        for number, scalars in record["scalars"].items():
            self.scalars[owner, number][rank] = scalars
        return twice

    def _add_seats(self, rank: int, records: Sequence[Record]) -> None:
        known: Columns = {}
        held: dict[int, Any] = {}  # With no better word, it has the shape of its value, or state.
        for record in sorted(records, key=lambda each: each.container is table.PLAIN):
            with as_source(record.path):
                for name in (*Seat._fields, "local_shape", *self.facts):
                    into = self.facts if name in self.facts else known
                    bind(into, name, record[name], "it and another record give")
            for number, tensors in () if record.container.is_flat else record["tensors"].items():
                held.update((number, tensor.shape) for tensor in reversed(tensors.values()))
        known["shape"] = held | known["local_shape"] | known["shape"]
        ids = set().union(*(record["id"] for record in records))
        seats = zip(*(map(known[name].get, ids) for name in Seat._fields), strict=True)
        for number, seat in zip(ids, map(Seat._make, seats), strict=True):
            self.seats[number].append((rank, seat))

    def _named(self, holes: Sequence[Hole], path: str) -> dict[int, tuple[str, ...]]:
        """From the names file, or from plain records. Failing both, the id serves."""
        names: defaultdict[int, dict[str, None]] = defaultdict(dict)
        for number, name in (x for hole in holes for r in hole.records.values() for x in r.leaves):
            names[number][name] = None
        with as_source(path):
            for text, given in read_object(path).items() if os.path.lexists(path) else ():
                listed = as_names(given if type(given) is list else [given], "a name")
                names[parse_id(text)] = dict.fromkeys(listed)
        # Ranks that number their experts or layers locally use one name for several parameters.
        uses = Counter(name for number in self.seats for name in names[number])
        if twins := [repr(name) for name, count in uses.items() if count > 1]:
            report(f"{list_some(twins, 3)} each name different tensors, which gain their ids")
        return {
            number: tuple(x if uses[x] == 1 else f"{x}@{id_text(number)}" for x in names[number])
            or (id_text(number),)
            for number in sorted(self.seats)
        }
