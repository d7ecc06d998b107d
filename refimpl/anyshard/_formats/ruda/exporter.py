"""Write a checkpoint as ruda's records: the files that were imported, for today's ranks."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, TensorInfo
from anyshard._documents.conventions import ACCUMULATION
from anyshard._documents.tags import without_hints
from anyshard._errors import Code, Error, list_some, option
from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.exporting.staging import staged_folder, write_whole
from anyshard._formats.exporting.workspace import files_in
from anyshard._formats.importing.markers import is_inside
from anyshard._formats.ruda import containers as table
from anyshard._formats.ruda import placing
from anyshard._formats.ruda.building import Builder, Context
from anyshard._formats.ruda.containers import TABLE
from anyshard._formats.ruda.folder import RANK, path_of
from anyshard._formats.ruda.parts import Epoch
from anyshard._formats.ruda.placing import CODE_ATTRIBUTE, DETAILS, NAMES_FILE, Placed, details_of
from anyshard._formats.ruda.planning import File, path_pattern, planned_files
from anyshard._formats.ruda.states import STEP, TEMPLATE, VELOCITY, WRAPPERS
from anyshard._formats.ruda.wire import filled, id_text
from anyshard._formats.ruda.writing import BARE, Packed, Payload, write_record
from anyshard._layout.region import whole
from anyshard._sources.origins import RUDA_ID, RUDA_PART
from anyshard._sources.problems import refused, report
from anyshard._sources.selection import matches
from anyshard._sources.source import read_whole
from anyshard._state.names import check_tied_state
from anyshard._storage.files import sync_directory
from anyshard._threads import map_threads

Filler = Callable[[int], Any]  # from a rank to what it has in one hole

_USUAL = rf"rank-[0-9]+/(model|gradients|{DEFAULT_OPTIMIZER}(=[^/]*)?)\.mpk"


def export_plain(job: ExportJob) -> None:
    _export(job, "")


def export_gzipped(job: ExportJob) -> None:
    _export(job, ".gz")


def _export(job: ExportJob, suffix: str) -> None:
    plan, meter = _Plan(job), job.meter(job.tensors)
    tasks = [task for file in plan.files for task in plan.tasks(file)]
    lost = plan.losses()
    with staged_folder(job, partial(_earlier_files, plan.files)) as root:

        def write(task: tuple[str, Callable[[], Any], Any]) -> None:
            os.makedirs(
                os.path.dirname(path := os.path.join(root, task[0] + suffix)), exist_ok=True
            )
            write_record(path, task[1](), task[2], job, meter)

        map_threads(write, tasks, job.threads)
        for folder in {os.path.dirname(path) for path, _, _ in tasks} - {""}:
            sync_directory(os.path.join(root, folder))
        if names := plan.names():
            text = json.dumps(names, indent=1, ensure_ascii=False)
            write_whole(os.path.join(root, NAMES_FILE), text.encode())
    if lost:
        report(f"ruda's records have no place for {list_some(lost)}")
    if not suffix and any("MpkGz" in str(file.get("metadata")) for file in plan.files):
        report(
            "the job's own files were gzipped; for those, export with " + option("to", "ruda-gz")
        )


def _earlier_files(files: Sequence[File], folder: str) -> list[str]:
    """Those of this job, on any number of ranks."""
    paths = {path_pattern(file, size) for file in files for size in (1, 2)}
    own = ("[0-9]+".join(map(re.escape, RANK.split(path)[::2])) for path in paths)
    pattern = re.compile(rf"{NAMES_FILE}|({'|'.join([_USUAL, *own])})(\.gz)?")
    return list(filter(pattern.fullmatch, files_in(folder)))


class _Plan:
    def __init__(self, job: ExportJob) -> None:
        self._source, self._catalog = job.source, (catalog := job.source.catalog)
        check_tied_state(catalog, catalog.tensors.values())
        self._details, self._size = details_of(catalog.values), catalog.world_size
        by_name = placing.place_parameters(catalog)
        self.files = planned_files(catalog, by_name)
        self._parameters = sorted(dict.fromkeys(by_name.values()), key=lambda each: each.number)
        holes = [hole for file in self.files for hole in file["holes"]]
        self._is_converted = any(hole.get("was_plain") for hole in holes)
        self._settle_trainable(job.frozen)
        by_id: defaultdict[int, list[Placed]] = defaultdict(list)
        for each in self._parameters:
            by_id[each.number].append(each)
        flat = (hole["ids"] for hole in holes if TABLE[hole["record"]].is_flat)
        axes = (h.get("placement", {}) for h in holes if "axis" in TABLE[h["record"]].fields)
        ids = self._details.get("own_ids", [])
        ids = ids if len(ids) == self._size and not self._is_converted else []
        gradients = (
            info.dtype.name for info in catalog.tensors.values() if info.role == "gradient"
        )
        self._context = Context(
            job.source,
            catalog,
            by_id,
            set().union(*flat),
            set(self._details.get("cut", ())).union(*axes),
            [dict(zip(ids[0], own, strict=True)) for own in ids],
            next(gradients, self._details.get("gradient_dtype", "float32")),
        )
        self._parts: defaultdict[str, dict[int, TensorInfo]] = defaultdict(dict)
        for info in catalog.tensors.values():
            if RUDA_PART in info.attributes:
                self._parts[info.attributes[RUDA_PART][0]][info.attributes[RUDA_PART][1]] = info

    def _settle_trainable(self, frozen: Sequence[str] | None) -> None:
        """A plain job's files do not say, and sharded records must. Only state shows it."""
        unknown = [each for each in self._parameters if each.trainable is None]
        trained = {name for _, name in self._catalog.slots}
        trained.update(*(optimizer.state for optimizer in self._catalog.optimizers.values()))
        idle = [each for each in unknown if trained.isdisjoint(each.names)]
        if frozen is not None:
            for each in self._parameters:
                if any(matches(name, frozen) for name in each.names):
                    each.trainable = False
        elif self._is_converted and "files" in self._details and idle:
            for each in idle:
                each.trainable = not trained
            names = list_some(repr(each.names[0]) for each in idle)
            cause = f"no record says whether {names} is trained, and no optimizer has state for it,"
            cause += f" so it is marked {'frozen' if trained else 'trainable'}; name what is frozen"
            report(cause + " with " + option("frozen"))

    def tasks(self, file: File) -> Iterator[tuple[str, Callable[[], Any], Any]]:
        """Each rank's path, a function that builds its item, and its metadata."""
        ranks, pattern = file.get("ranks", range(self._size)), path_pattern(file, self._size)
        if not is_inside(pattern):
            raise refused(f"the value {DETAILS!r} names {pattern!r:.80}, outside the destination")
        if ranks != [0] and file.get("world_size", self._size) != self._size:
            cause = f"only some ranks had {path_of(pattern, ranks[0])}, so it cannot follow the job"
            raise Error(Code.RESIZE_REFUSED, f"{cause} to {self._size} ranks")
        fillers = [
            self._carried(hole) if "part" in hole else Builder(hole, self._context).item
            for hole in file["holes"]
        ]

        def item(rank: int) -> Any:
            return filled(file["outline"], [fill(rank) if fill else None for fill in fillers])

        for rank in ranks if any(fillers) else ():
            yield path_of(pattern, rank), partial(item, rank), file.get("metadata")

    def _carried(self, hole: Mapping[str, Any]) -> Filler | None:
        kind, held = TABLE[hole["record"]], self._parts[hole["part"]]
        before, name = hole.get("world_size"), f"{DETAILS}/{RANK.sub('*', hole['part'])}"
        if "bytes" in hole:
            return lambda rank: Packed(hole["bytes"])
        if not held:
            report(f"{name} was left out of the checkpoint, so the job's files lack it")
            return None
        self._context.written.update(info.name for info in held.values())
        sources: list[int | None] = [None if before is None else n for n in range(self._size)]
        if kind.category == table.SAMPLER and before != self._size:
            return self._sampler(held, before)
        if kind.category == table.BY_PARTITION:
            old, new = hole["holdings"], placing.holdings(self._catalog)
            if old != new:
                alike = {label: rank for rank, label in enumerate(old)} if len({*old}) > 1 else {}
                sources = [alike.get(label, -1) for label in new]
        elif before not in (None, self._size) or (self._is_converted and before):
            sources = [-1]
        if -1 in sources and kind.category != table.SAMPLER:
            cause = f"it is a {kind.name} that each of {before} ranks had for itself, and cannot"
            cause += " follow the job to other ranks; to do without it, export with "
            raise Error(
                Code.RESIZE_REFUSED, cause + option("exclude", name), tensor=held[min(held)].name
            )

        def fill(rank: int) -> Payload | None:
            source = rank if kind.category == table.SAMPLER else sources[rank]
            info = held.get(min(held) if source is None else source)
            return info and Payload(info, whole(info.shape), info.shape, BARE)

        return fill

    def _sampler(self, held: Mapping[int, TensorInfo], before: int | None) -> Filler:
        """Where ranks shared their samples, those that hold the same partitions are its ranks."""
        epoch = Epoch(held, lambda info: read_whole(self._source, info).tobytes())
        labels = [""] * self._size
        if epoch.state["world_size"] != before:
            labels = placing.holdings(self._catalog)
        groups: defaultdict[str, dict[int, int]] = defaultdict(dict)
        for rank, label in enumerate(labels):
            groups[label][rank] = len(groups[label])
        return lambda n: Packed(epoch.dealt(groups[labels[n]][n], len(groups[labels[n]])))

    def names(self) -> dict[str, tuple[str, ...]]:
        """Nothing, if the files give the same names by themselves."""
        bare = {
            p.number: tuple(re.sub(r"@rank-[0-9]+$", "", n) for n in p.names)
            for p in self._parameters
        }
        if not self._is_converted and self._details.get("names") == placing.digest(
            [*bare.values()]
        ):
            return {}
        return {id_text(n): names for n, names in bare.items() if names != (id_text(n),)}

    def losses(self) -> list[str]:
        catalog = self._catalog
        for name in catalog.tensors.keys() - self._context.written:
            parameter = catalog.tensors[name].parameter
            cause = (
                "ruda also needs the float parameter itself" if parameter else "no record lists it"
            )
            raise refused(f"it has no place in the job's files: {cause}", parameter or name)
        lost = [f"the value {n!r}" for n in catalog.values if n not in (DETAILS, ACCUMULATION)]
        own = {n for rank in range(catalog.value_ranks) for n in self._source.rank_values(rank)}
        lost += [f"the per-rank value {name!r}" for name in sorted(own - {ACCUMULATION})]
        for name, optimizer in catalog.optimizers.items():
            if any(group.hyperparameters for group in optimizer.groups.values()):
                lost.append(f"the hyperparameters of {name!r}")
            held = {
                key for each in optimizer.state.values() if TEMPLATE not in each for key in each
            }
            others = held - {STEP, VELOCITY, WRAPPERS, CODE_ATTRIBUTE}
            others |= without_hints(optimizer.attributes).keys() - {DETAILS}
            lost += [f"the {key!r} of {name!r}" for key in sorted(others)]
        ours = {RUDA_ID, RUDA_PART, CODE_ATTRIBUTE}
        marked = (i for i in catalog.tensors.values() if not i.attributes.keys() <= ours)
        return lost + [
            f"the attributes of {i.name!r}"
            for i in marked
            if without_hints(i.attributes).keys() - ours
        ]
