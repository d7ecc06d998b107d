"""Write a checkpoint as ruda's records: the files that were imported, for today's ranks."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from anyshard._documents.catalog import DEFAULT_OPTIMIZER, everywhere
from anyshard._documents.conventions import ACCUMULATION
from anyshard._documents.tags import without_hints
from anyshard._errors import Code, Error, blame, list_some, option
from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.exporting.staging import staged_folder, write_whole
from anyshard._formats.exporting.workspace import files_in
from anyshard._formats.importing.markers import is_inside
from anyshard._formats.importing.ranks import RANK, path_of
from anyshard._formats.ruda import containers as table
from anyshard._formats.ruda import placing
from anyshard._formats.ruda.building import Builder, Context
from anyshard._formats.ruda.parts import Epoch
from anyshard._formats.ruda.placing import Placed, as_box, copy_numbers
from anyshard._formats.ruda.planning import FilePlan, details_of, planned_files
from anyshard._formats.ruda.states import STEP, TEMPLATE, VELOCITY, WRAPPERS
from anyshard._formats.ruda.wire import DETAILS, NAMES_FILE, SPELLING, filled, id_text
from anyshard._formats.ruda.writing import BARE, Payload, write_record
from anyshard._layout.holders import replica_count, replica_number
from anyshard._sources.origins import PIECE, RUDA_ID, RUDA_PART
from anyshard._sources.problems import refused, report
from anyshard._sources.selection import matches
from anyshard._sources.source import read_whole
from anyshard._state.names import check_tied_state
from anyshard._storage.files import sync_directory
from anyshard._threads import map_threads

Filler = Callable[[int], Any]  # from a rank to what it has in one hole

_USUAL = rf"{NAMES_FILE}|rank-[0-9]+/(model|gradients|{DEFAULT_OPTIMIZER}(=[^/]*)?)\.mpk"


def export(job: ExportJob, suffix: str = "") -> None:
    check_tied_state(catalog := job.source.catalog, catalog.tensors.values())
    parameters = placing.place_parameters(catalog, details_of(catalog.values))
    files = planned_files(catalog, parameters)
    context, meter = Context(job.source, parameters, files), job.meter(job.tensors)
    pieces = [each.names[0] for each in parameters if PIECE.search(each.names[0])]
    if pieces and context.details.get("pieces_of", context.size) != context.size:
        cause = "it is a piece, for its own rank; join the pieces on import with "
        raise Error(Code.RESIZE_REFUSED, cause + option("layout"), tensor=pieces[0])
    _settle_trainable(parameters, context, job)
    tasks = [task for file in files for task in _tasks(file, context)]
    for info in (each for each in catalog.tensors.values() if each.name not in context.written):
        cause = "ruda also needs the float parameter itself" if info.parameter else "none lists it"
        raise refused(f"it has no place in the job's records: {cause}", info.parameter or info.name)

    def write(task: tuple[str, int, FilePlan, list[Filler | None]]) -> None:
        name, rank, file, fillers = task
        os.makedirs(folder := os.path.dirname(path := os.path.join(root, name)), exist_ok=True)
        item = filled(file["outline"], [fill and fill(rank) for fill in fillers])
        write_record(path + suffix, item, rank, file.get("metadata", {}), job, meter)
        sync_directory(folder)

    names = {p.number: tuple(PIECE.sub("", name) for name in p.names) for p in parameters}
    given = {id_text(number): own for number, own in names.items() if own != (id_text(number),)}
    with staged_folder(job, partial(_earlier_files, files)) as root:
        map_threads(write, tasks, job.threads)
        is_implied = not context.is_converted and context.details.get("names") == placing.digest(
            names
        )
        if given and not is_implied:
            text = json.dumps(given, indent=1, ensure_ascii=False)  # The records give no others.
            write_whole(os.path.join(root, NAMES_FILE), text.encode())
    if lost := list_some(_losses(context)):
        report(f"ruda's records have no place for {lost}")
    if not suffix and any("MpkGz" in str(file.get("metadata")) for file in files):
        report("the job's files were gzipped; for those, export with " + option("to", "ruda-gz"))


export_gzipped = partial(export, suffix=".gz")


def _earlier_files(files: Sequence[FilePlan], folder: str) -> list[str]:
    """Those of this job, on any number of ranks."""
    own = "|".join("[0-9]+".join(map(re.escape, RANK.split(f["path"])[::2])) for f in files)
    pattern = re.compile(rf"({_USUAL}|(rank-[0-9]+/)?({own}))(\.gz)?")
    return list(filter(pattern.fullmatch, files_in(folder)))


def _settle_trainable(parameters: list[Placed], context: Context, job: ExportJob) -> None:
    """A plain job's files do not say, and sharded records must. Only state shows it."""
    trained = {name for _, name in context.catalog.slots}
    trained.update(*(optimizer.state for optimizer in context.catalog.optimizers.values()))
    idle = [p for p in parameters if p.trainable is None and trained.isdisjoint(p.names)]
    for pattern in job.frozen or ():
        if not (chosen := [p for p in parameters if any(matches(n, [pattern]) for n in p.names)]):
            raise refused(option("frozen") + f" has {pattern!r}, which matches no parameter")
        for each in chosen:
            each.trainable = False
    if job.frozen is None and context.is_converted and "files" in context.details and idle:
        for each in idle:
            each.trainable = not trained
        cause = f"no record says whether {list_some(repr(each.names[0]) for each in idle)} is"
        cause += f" trained. With no state, it is marked {'frozen' if trained else 'trainable'};"
        report(f"{cause} name those that are frozen with " + option("frozen"))


def _tasks(file: FilePlan, context: Context) -> Iterator[Any]:
    size, pattern = context.size, file["path"]
    ranks = file.get("ranks", range(size))
    if not is_inside(pattern):
        raise refused(f"the value {DETAILS!r} names {pattern!r:.80}, outside the destination")
    if ranks != [0] and file.get("job_size", size) != size:
        cause = f"only some ranks had {RANK.sub('*', pattern)}, so it cannot follow the job"
        raise Error(Code.RESIZE_REFUSED, f"{cause} to {size} ranks")
    if not RANK.search(pattern) and len(ranks) > 1:  # A job of one process has become several.
        pattern = "rank-{rank}/" + pattern
    holes = file["holes"]
    fillers = [_carried(h, context) if "part" in h else Builder(h, context).item for h in holes]
    return ((path_of(pattern, rank), rank, file, fillers) for rank in ranks if any(fillers))


def _carried(hole: Mapping[str, Any], context: Context) -> Filler | None:
    size, before, layout = context.size, hole.get("job_size"), everywhere(context.size)
    if "bytes" in hole:
        return lambda rank: Payload(None, layout, BARE, hole["bytes"])
    kind, name = table.TABLE[hole["record"]], f"{DETAILS}/{RANK.sub('*', hole['part'])}"
    labelled = ((info.attributes.get(RUDA_PART), info) for info in context.catalog.tensors.values())
    if not (held := {at[1]: info for at, info in labelled if at and at[0] == hole["part"]}):
        report(f"{name} was left out, so the job's files have nil for it, or lack its file")
        return None
    context.written.update(info.name for info in held.values())
    cut = [p.layout for own in context.by_id.values() for p in own if context.is_cut(p)]
    saved = context.details.get("copies") or [range(before or 1)]  # A new mesh may be of one size.
    is_moved = before != size or not copy_numbers(cut, size) <= {*map(tuple, saved)}
    if kind.category == table.SAMPLER and is_moved:
        with blame(tensor=name):
            epoch = Epoch(read_whole(context.source, info).tobytes() for info in held.values())
        world, told = epoch.state["world_size"], [x for x in cut if x.mesh.axes.keys() != {"dp"}]
        follows_copies = world == len({*saved[0]})  # Ranks with one partition each share samples.
        if guides := cut if world != before else told * follows_copies:
            layout = as_box(guides[0], size, True)
        places = [replica_number(layout, n) for n in range(size)]
        if (guides or follows_copies or world == before) and None not in places:
            world = replica_count(layout)
            return lambda n: Payload(None, layout, BARE, epoch.dealt(places[n] or 0, world))
    is_stale = context.is_converted and kind.category == table.OPAQUE
    if before is not None and (is_moved or is_stale):
        cause = f"it is a {kind.name} that each of {before} ranks had for itself, and cannot follow"
        cause += " the job to other ranks or shards; to do without it, export with "
        raise Error(Code.RESIZE_REFUSED, cause + option("exclude", name), tensor=name)
    return lambda n: (info := held.get(n if before else min(held))) and Payload(info, layout, BARE)


def _losses(context: Context) -> Iterator[str]:
    catalog, ours = context.catalog, {DETAILS, ACCUMULATION, RUDA_ID, RUDA_PART, SPELLING}
    yield from (f"the value {name!r}" for name in catalog.values if name not in ours)
    own = {n for rank in range(catalog.value_ranks) for n in context.source.rank_values(rank)}
    yield from (f"the per-rank value {name!r}" for name in sorted(own - ours))
    for name, optimizer in catalog.optimizers.items():
        if any(group.hyperparameters for group in optimizer.groups.values()):
            yield f"the hyperparameters of {name!r}"
        held = {key for each in optimizer.state.values() if TEMPLATE not in each for key in each}
        held -= {STEP, VELOCITY, WRAPPERS}
        held |= without_hints(optimizer.attributes).keys()
        yield from (f"the {key!r} of {name!r}" for key in sorted(held - ours))
    for name, info in catalog.tensors.items():
        if info.attributes.keys() - ours and without_hints(info.attributes).keys() - ours:
            yield f"the attributes of {name!r}"
