"""Import, export, diff and the Zarr view: the operations that take other tools' formats."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from threading import current_thread, main_thread
from typing import TYPE_CHECKING, Any, Unpack

from anyshard._documents.catalog import TensorInfo
from anyshard._errors import Code, Error, option
from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.huggingface.carried import carrying, for_other_formats
from anyshard._formats.huggingface.exporting import FolderRequest, as_folder
from anyshard._formats.importing.groups import GroupsByPattern, regrouped
from anyshard._formats.importing.request import Request, Stages
from anyshard._formats.registry import EXPORTERS, files_of, open_any, open_foreign
from anyshard._layout.layout import Mesh
from anyshard._options import (
    DEFAULT_MAX_MEMORY,
    Progress,
    WriteOptions,
    WriteSettings,
    listing_options,
    parse_size,
    within_budget,
)
from anyshard._read.save_reader import SaveReader
from anyshard._sources.origins import report_entering_ruda, report_leaving_ruda
from anyshard._sources.problems import report
from anyshard._sources.selection import WEIGHT_ROLES, NewNames, Patterns, Selection, as_patterns
from anyshard._sources.source import Source
from anyshard._storage.locations import Location, local_path, open_store
from anyshard._storage.store import reading_threads
from anyshard._storage.versions import FileVersions
from anyshard._threads import thread_count
from anyshard._tools.diff import Difference, compare
from anyshard._tools.reshard.rules import PRESETS, LayoutChoice, as_mesh, rules_for
from anyshard._tools.rewrite import Conversion
from anyshard._transforms.dry_run import print_origins
from anyshard._transforms.parsing import TransformChoice
from anyshard._transforms.transform import Transform
from anyshard._write.commit import check_destination

if TYPE_CHECKING:
    from zarr.abc.store import Store

_RUDA = ("ruda", "ruda-gz")
_OBJECTS_PER_COLLECTION = 500_000


@contextmanager
def _few_collections() -> Iterator[None]:
    """Each piece takes several objects, in no cycle. Scanning those again and again doubles the
    time that small tensors take."""
    usual = gc.get_threshold()
    # Beside another thread, the program goes on, and a worker that it forked would keep this.
    is_ours = current_thread() is main_thread() and 0 < usual[0] < _OBJECTS_PER_COLLECTION
    if is_ours:
        gc.set_threshold(_OBJECTS_PER_COLLECTION, *usual[1:])
    try:
        yield
    finally:
        if is_ours and gc.get_threshold()[0] == _OBJECTS_PER_COLLECTION:
            gc.set_threshold(*usual)


@listing_options(WriteOptions)
@_few_collections()
def import_checkpoint(
    source: Location,
    destination: Location,
    *,
    format: str | None = None,  # noqa: A002
    select: Patterns = (),
    exclude: Patterns = (),
    rename: NewNames | None = None,
    cast: Any = None,
    transform: TransformChoice | None = None,
    config: Location | None = None,
    mesh: Mesh | None = None,
    layout: LayoutChoice | None = None,
    groups: GroupsByPattern | None = None,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    overwrite: bool = False,
    dry_run: bool = False,
    **options: Unpack[WriteOptions],
) -> str:
    """Convert another tool's checkpoint, whose format is detected, and return the save id.

    Args:
        source: a file, a step's folder, or a run's folder, which stands for its latest step.
        select, exclude: patterns of names to keep, and to leave out. Optimizer state goes with
            its parameter.
        rename: new names by pattern, applied in turn, as in `{"module.*": "*"}`; or a function
            from the source's name to the new one.
        cast: a float dtype for the parameters and buffers that are floats.
        transform: fuse, split, stack or transpose tensors, after all of the above: a preset's
            name, a JSON file's path, or a list of steps.
        config: a config.json, or a folder that has one, for the transform's sizes. The checkpoint
            carries it, and that folder's tokenizer, for a later export.
        mesh, layout: for ruda, whose files do not say how tensor-parallel and expert partitions
            were cut: the job's mesh, and a rules file's path or Layouts by name pattern.
        groups: the optimizer's group for the parameters that match each pattern, as in
            `{"*norm*": 1, "*": 0}`. The first match counts.
        dry_run: print each result with its sources, write nothing, and return "".
    """
    settings, selection = WriteSettings.of(options), Selection.of(select, exclude, rename, cast)
    change, store = Transform.of(transform, config), open_store(destination, fsync=settings.fsync)
    if os.path.lexists(local_path(source)):  # Before a source that is slow to open.
        check_destination(store, overwrite=overwrite)
    request = _request(selection, max_memory, options.get("progress"))
    request = replace(request, mesh=as_mesh(mesh), rules=rules_for(layout, mesh))
    request = replace(request, config=config, has_groups=bool(groups))
    unselected = open_foreign(source, format, versions := FileVersions(), request)
    foreign = change.apply(selection.apply(regrouped(unselected, groups)))
    for number, rule in enumerate(request.rules if layout not in PRESETS else ()):
        if number not in request.used_rules:
            report(f"the rule for {', '.join(rule.patterns)} matches no tensor")
    whole = carrying(foreign, unselected, config, versions.paths)
    conversion = Conversion(whole, whole.catalog, settings, max_memory)
    if dry_run:
        print_origins(foreign, foreign.catalog.tensors.values())
        return ""
    return conversion.write(
        store, overwrite=overwrite, progress=request.stages.converting, confirm=versions.check_all
    )


def _prefetch(source: Source, wanted: Iterable[TensorInfo]) -> None:
    """Where much of a checkpoint is wanted, so that no batch waits for a document or an index."""
    total = sum(info.nbytes for info in source.catalog.tensors.values())
    if isinstance(source, SaveReader) and 8 * sum(info.nbytes for info in wanted) >= total:
        with suppress(Error):  # It may not be needed, and a read that needs it names the tensor.
            source.prefetch()


def _request(
    selection: Selection, max_memory: int | str, progress: Progress | None, is_all: bool = True
) -> Request:
    return Request(
        parse_size(max_memory, option("max_memory")),
        Stages(progress),
        needs_state=is_all and not selection.excludes_state,
        excludes_state=selection.excludes_state,
        weights_only=not is_all,
        selection=selection if is_all else None,
    )


@_few_collections()
def export(
    source: Location,
    destination: Location,
    *,
    to: str,
    everything: bool = False,
    select: Patterns = (),
    exclude: Patterns = (),
    rename: NewNames | None = None,
    cast: Any = None,
    transform: TransformChoice | None = None,
    max_file_size: int | str | None = None,
    config: Location | None = None,
    model_key: str | None = None,
    optimizer_key: str | None = None,
    raw: bool = False,
    frozen: Patterns | None = None,
    groups: GroupsByPattern | None = None,
    mesh: Mesh | None = None,
    base: Location | None = None,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    overwrite: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[str]:
    """Write a checkpoint in another tool's format, and return the names of the tensors written.

    Args:
        to: "safetensors" for one file, "huggingface" for a folder, "dcp", "megatron", "orbax",
            "deepspeed-universal", "zarr", "boostr", "boostr-consolidated", "ruda" or "ruda-gz".
        everything: in safetensors, write optimizer state and the rest too, not only weights.
        select, exclude, rename, cast, transform, groups: as for `import_checkpoint`.
        max_file_size: where a Hugging Face or DCP folder starts another file; 5 GB by default.
        config: a config.json to put in a Hugging Face folder, or a folder that has one, whose
            tokenizer and generation config come too. A transform takes its sizes from it.
        model_key, optimizer_key: in DCP, the top-level keys; "model" and "optim" by default.
        raw: in Zarr, write bfloat16 and float8 as unsigned integers of their bits, not as float32.
        frozen: in ruda's sharded records, patterns of the parameters to mark as not trainable.
        mesh: for Megatron, that of the job that will resume, of which only the axis "ep" matters.
        dry_run: print each result with its sources, and write nothing.
    """
    if to not in EXPORTERS:
        raise Error(Code.INVALID_ARGUMENT, f"format {to!r} is not one of {', '.join(EXPORTERS)}")
    for keyword, formats, is_given in (
        ("max_file_size", ("huggingface", "dcp", "megatron"), max_file_size is not None),
        ("config", ("huggingface",), config is not None and not transform),
        ("model_key", ("dcp",), model_key is not None),
        ("optimizer_key", ("dcp",), optimizer_key is not None),
        ("raw", ("zarr",), raw),
        ("frozen", _RUDA, frozen is not None),
        ("mesh", ("megatron",), mesh is not None),
    ):
        if is_given and to not in formats:
            cause = option(keyword) + " goes with " + option("to") + f" {' or '.join(formats)}"
            cause += f", not {to}"
            raise Error(Code.INVALID_ARGUMENT, cause)
    selection = Selection.of(select, exclude, rename, cast)
    change, exporter, versions = Transform.of(transform, config), EXPORTERS[to], FileVersions()
    parent, name = os.path.split(local_path(destination))
    target = os.path.normpath(os.path.join(os.path.realpath(parent), name))
    request = _request(selection, max_memory, progress, everything or not exporter.weights_only)
    unselected = open_any(source, base, versions, replace(request, has_groups=bool(groups)))
    selected = selection.apply(regrouped(unselected, groups))
    opened = change.apply(selected, with_optimizers=request.needs_state)
    origin = open_store(source).location
    if os.path.exists(origin) and os.path.exists(target) and os.path.samefile(origin, target):
        raise Error(Code.INVALID_ARGUMENT, "the destination is the source", file=target)
    files: dict[str, bytes] = {}
    if to == "huggingface":
        asked = FolderRequest(
            config, selection.cast, bool(change.steps), request.needs_state, versions.paths
        )
        opened, files = as_folder(opened, unselected, asked)
    tensors = [
        info
        for info in opened.catalog.tensors.values()
        if everything or not exporter.weights_only or info.role in WEIGHT_ROLES
    ]
    if opened.catalog.tensors and not tensors:
        cause = "it has no parameters or buffers; for the rest, pass " + option("everything", True)
        raise Error(Code.INVALID_ARGUMENT, cause, file=str(source))
    if dry_run:
        print_origins(opened, tensors)
        return [info.name for info in tensors]
    _prefetch(unselected, tensors)
    left_out = exporter.load()(
        ExportJob(
            for_other_formats(opened, is_transformed=bool(change.steps)),
            files_of(unselected, versions),
            versions.check_all,
            tensors,
            target,
            overwrite,
            *within_budget(max_memory, reading_threads(open_store(source), threads)),
            parse_size("5GB" if max_file_size is None else max_file_size, option("max_file_size")),
            request.stages.converting,
            files,
            "model" if model_key is None else model_key,
            "optim" if optimizer_key is None else optimizer_key,
            raw,
            None if frozen is None else as_patterns(frozen),
            as_mesh(mesh),
        )
    )
    if to in _RUDA:
        report_entering_ruda(tensors)
    else:
        report_leaving_ruda(tensors, opened.catalog.tensors.values())
    absent = {info.name for info in left_out or ()}
    return [info.name for info in tensors if info.name not in absent]


def zarr_view(path: Location, *, base: Location | None = None, raw: bool = False) -> Store:
    """A read-only Zarr store with each tensor of a checkpoint as an array. Nothing is converted.

    Args:
        base: where a delta's base is, if it has moved.
        raw: give bfloat16 and float8 as unsigned integers of their bits. By default they are
            float32, which holds each of their numbers exactly.
    """
    from anyshard._formats.zarr_arrays.view import CheckpointView  # zarr is slow to import.

    return CheckpointView(path, base, raw)


def diff(
    first: Location,
    second: Location,
    *,
    tensors_only: bool = False,
    base: Location | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[Difference]:
    """How two checkpoints differ in logical content. Layouts and world sizes do not count.

    Either may be in a format that can be imported. With `tensors_only`, only the tensors' names,
    shapes, dtypes and elements are compared. `base` is for a delta that cannot find its own.
    """

    def opened(location: Location) -> Source:
        try:
            return open_any(location)
        except Error as error:
            if base is None or error.code != Code.BASE_MISMATCH:
                raise
        return open_any(location, base)

    sources = opened(first), opened(second)
    return compare(
        *sources, tensors_only=tensors_only, threads=thread_count(threads), progress=progress
    )
