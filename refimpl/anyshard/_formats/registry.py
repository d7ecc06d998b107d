"""The formats that anyshard reads and writes. A module is imported only when it is tried."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from anyshard._documents import keys
from anyshard._documents.catalog import TensorInfo, check_catalog
from anyshard._documents.contents import encode_catalog
from anyshard._errors import Code, Error, blame, option
from anyshard._read.save_reader import SaveReader
from anyshard._sources.problems import as_source, is_mixed, malformed, refused, report, unsupported
from anyshard._sources.source import Source
from anyshard._storage.files import storage_errors
from anyshard._storage.locations import Location, local_path, open_store
from anyshard._storage.versions import FileVersions

if TYPE_CHECKING:
    from anyshard._formats.exporting.job import ExportJob
    from anyshard._formats.importing.request import Request

    _Export = Callable[[ExportJob], list[TensorInfo] | None]  # It returns any that it left out.

AUTO = "auto"  # as a format's name

_OF_THE_SOURCE = {Code.INVALID_SOURCE, Code.UNSUPPORTED_SOURCE, Code.MISSING_OBJECT}
_OF_THE_SOURCE |= {Code.MISSING_RANK, Code.LIMIT_EXCEEDED, Code.STORAGE}


class Importer(NamedTuple):
    """A module with `recognises(path) -> bool` and `open_source(path) -> Source`."""

    module: str
    is_folder: bool = True  # and never a single file
    takes_request: bool = False  # in `open_source`, so it can leave out the optimizer's state
    takes_layouts: bool = False  # in that request, since its files do not say how they were cut
    refuses_by_name: bool = False  # It has `only_refuses(path) -> bool` too.
    stray_masters: float = 1 / 8  # the share that is only warned of: scripts set a few weights

    def recognises(self, path: str) -> bool:
        return bool(_module(self.module).recognises(path))

    def only_refuses(self, path: str) -> bool:
        return self.refuses_by_name and _module(self.module).only_refuses(path)

    def open(self, path: str, request: Request) -> Source:
        open_source: Callable[..., Source] = _module(self.module).open_source
        if self.takes_request:
            return _open_weights_first(partial(open_source, path), request)
        return open_source(path)


class Exporter(NamedTuple):
    module: str
    function: str
    weights_only: bool  # unless asked for everything

    def load(self) -> _Export:
        function: _Export = getattr(_module(self.module), self.function)
        return function


# They are tried in order, so a format that is built on another comes before it. A Trainer's folder
# may hold DeepSpeed's, and verl marks its latest step as Megatron does.
IMPORTERS = {
    "trainer": Importer("trainer.importer", takes_request=True),
    "torch-ranks": Importer("trainer.rank_files", takes_request=True),
    "deepspeed": Importer("deepspeed.importer", is_folder=False, takes_request=True),
    # It can shift the state of as little as its last parameter.
    "megatron": Importer("megatron.importer", takes_request=True, stray_masters=0),
    "boostr": Importer("boostr.importer", takes_request=True),
    "ruda": Importer(
        "ruda.importer",
        is_folder=False,
        takes_request=True,
        takes_layouts=True,
        refuses_by_name=True,
        stray_masters=1,  # A master is known only by its form, which other state may have.
    ),
    "safetensors": Importer("safetensors.importer", is_folder=False),
    "torch": Importer(
        "pytorch.importer", is_folder=False, takes_request=True, refuses_by_name=True
    ),
    "orbax": Importer("orbax.importer"),
    "dcp": Importer("dcp.importer"),
}
EXPORTERS = {
    "safetensors": Exporter("safetensors.exporter", "export_file", weights_only=True),
    "huggingface": Exporter("safetensors.exporter", "export_folder", weights_only=True),
    "dcp": Exporter("dcp.exporter", "export", weights_only=False),
    "orbax": Exporter("orbax.exporter", "export", weights_only=False),
    "megatron": Exporter("megatron.exporter", "export", weights_only=False),
    "deepspeed-universal": Exporter("deepspeed.exporter", "export", weights_only=False),
    "zarr": Exporter("zarr_arrays.exporter", "export", weights_only=False),
    "boostr": Exporter("boostr.exporter", "export_ranks", weights_only=False),
    "boostr-consolidated": Exporter("boostr.exporter", "export_consolidated", weights_only=False),
    "ruda": Exporter("ruda.exporter", "export", weights_only=False),
    "ruda-gz": Exporter("ruda.exporter", "export_gzipped", weights_only=False),
}


def open_foreign(
    location: Location,
    format: str | None = None,  # noqa: A002
    versions: FileVersions | None = None,
    request: Request | None = None,
) -> Source:
    """Its reads fail if a file has changed since. `versions` learns which files those are."""
    from anyshard._formats.exporting.workspace import check_not_half_swapped
    from anyshard._formats.importing.markers import stand_in
    from anyshard._formats.importing.request import Request
    from anyshard._formats.importing.whole_save import check_surroundings

    if format not in (None, AUTO, *IMPORTERS):
        raise refused(f"format {format!r} is not one of {', '.join([AUTO, *IMPORTERS])}")
    path, format = local_path(location), None if format == AUTO else format  # noqa: A001
    if not os.path.exists(path):
        raise Error(Code.NOT_FOUND, "there is nothing at this path", file=path)
    if format is not None and IMPORTERS[format].is_folder and not os.path.isdir(path):
        raise malformed(f"it is a file, and a {format} checkpoint is a folder", file=path)
    check_not_half_swapped(path)
    versions = versions or FileVersions()
    try:
        with storage_errors(path, "read"):
            path = _newest_save(path, format)
            found = format or detect_format(path)
            with versions.watching():
                request = replace(request or Request(), names_format=format is not None)
                source = _open(path, found, request)
            check_surroundings(path, versions.opened)
        versions.check_all()  # So there was a moment at which all the files were as they were read.
    except Error as error:
        for file in dict.fromkeys([error.file or path, *versions.paths]):
            if error.code != Code.CONFLICT and (what := stand_in(file)):
                raise malformed(what, file=file) from None
        raise
    return source


def _newest_save(path: str, name: str | None) -> str:
    """A run's folder stands for its latest step. Formats that mark that step find it themselves."""
    from anyshard._formats.importing.markers import chosen_step

    def is_save(folder: str) -> bool:
        return IMPORTERS[name].recognises(folder) if name else bool(detect_format(folder))

    return chosen_step(path, is_save) if os.path.isdir(path) and not is_save(path) else path


def _open_weights_first(open_source: Callable[[Request], Source], request: Request) -> Source:
    """A fault in the optimizer's state does not stand in the way of the weights."""
    from anyshard._formats.importing.request import Stages

    try:
        return open_source(request)
    except Error as error:
        if error.code not in _OF_THE_SOURCE:
            raise
        is_enough = request.excludes_state if is_mixed(error) else not request.needs_state
        try:
            with nullcontext() if is_enough else warnings.catch_warnings(action="ignore"):
                weights = open_source(replace(request, skips_state=True, stages=Stages()))
        except Error:
            raise error from None
        if not any(info.role == "parameter" for info in weights.catalog.tensors.values()):
            raise
        if not is_enough:
            advice = "If you trust the weights" if is_mixed(error) else "For the weights alone"
            error.cause += f". {advice}, pass " + option("exclude", "optimizer/*")
            raise
        report(f"only the weights are read, as the rest has a fault: {error}")
        return weights


def _open(path: str, name: str | None, request: Request) -> Source:
    from anyshard._formats.importing.claims import check_claims
    from anyshard._formats.importing.masters import with_checked_masters
    from anyshard._formats.importing.omissions import asked_for

    if name is None:
        cause = f"not in a format that anyshard imports ({', '.join(IMPORTERS)})"
        if os.path.exists(os.path.join(path, keys.ROOT)):
            cause = "it is a Zarr hierarchy; if it is an anyshard checkpoint, it needs no import"
        raise unsupported(cause, file=path)
    if (request.mesh or request.rules) and not IMPORTERS[name].takes_layouts:
        cause = f" say how ruda's partitions were cut, and {name} has that in its files; reshard it"
        raise refused(option("mesh") + " and " + option("layout") + cause)
    with blame(file=path), asked_for(request.selection):
        source = IMPORTERS[name].open(path, request)
    with as_source(path):
        check_catalog(source.catalog)
        marked = {name: info for name, info in source.catalog.tensors.items() if info.attributes}
        encode_catalog(replace(source.catalog, tensors=marked))  # Can all values be stored?
        check_claims(source)
    return with_checked_masters(source, request, path, IMPORTERS[name].stray_masters)


def open_any(
    location: Location,
    base: Location | None = None,
    versions: FileVersions | None = None,
    request: Request | None = None,
) -> Source:
    """An anyshard checkpoint, or anything that can be imported."""
    if is_foreign(location):
        return open_foreign(location, None, versions, request)
    reader = SaveReader(open_store(location), base=base)
    reader.check_claims()
    return reader


def is_foreign(location: Location) -> bool:
    return foreign_format(location) is not None or os.path.isfile(open_store(location).location)


def foreign_format(location: Location) -> str | None:
    """None for an anyshard checkpoint, and for what is in no known format."""
    store = open_store(location)
    if not os.path.exists(path := store.location) or os.path.exists(store.locate(keys.ROOT)):
        return None
    with storage_errors(path, "read"):
        return detect_format(_newest_save(path, None))


def files_of(source: Source, versions: FileVersions) -> list[str]:
    """The files that it reads, and folders all of whose files it may read."""
    if not isinstance(source, SaveReader):
        return versions.paths
    saves = source.chain()
    return [each.store.locate(key) for each in saves for key in (keys.ROOT, each.root.save_id)]


def detect_format(path: str) -> str | None:
    # Weights that were written into a DCP folder hold less than it does.
    is_dcp = any(os.path.isfile(os.path.join(path, n)) for n in (".metadata", "__0.metadata"))
    lesser = ("trainer", "torch-ranks", "safetensors", "torch")
    names = [name for name in IMPORTERS if not (is_dcp and name in lesser)]
    refusing = None  # A file that can only be refused does not hide a save that lies beside it.
    for name in (each for each in names if IMPORTERS[each].recognises(path)):
        if not IMPORTERS[name].only_refuses(path):
            return name
        refusing = refusing or name
    return refusing


def _module(name: str) -> ModuleType:
    return import_module(f"anyshard._formats.{name}")
