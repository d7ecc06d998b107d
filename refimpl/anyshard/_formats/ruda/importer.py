"""Read the records of all of a job's ranks as one checkpoint."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from anyshard._documents.catalog import TensorInfo
from anyshard._dtypes import Array
from anyshard._errors import Error
from anyshard._formats.importing.file_source import FileSource
from anyshard._formats.importing.request import Request
from anyshard._formats.ruda import folder
from anyshard._formats.ruda.assembly import Assembly
from anyshard._formats.ruda.containers import GRADIENTS, OPTIMIZER
from anyshard._formats.ruda.outline import read_outline
from anyshard._formats.ruda.scanning import Spool, Structure
from anyshard._formats.ruda.wire import convert
from anyshard._sources.adapted import AdaptedSource
from anyshard._sources.problems import as_source, report
from anyshard._storage.files import storage_errors

recognises = folder.is_job


@dataclass(frozen=True)
class _Narrowed(AdaptedSource):
    """A recorder may have widened the payloads from their real dtypes."""

    spool: Spool  # Unpacked files last as long as this does.

    def _cast(self, info: TensorInfo, saved: Array, target: Array) -> None:
        convert(saved, target)


def open_source(path: str, request: Request) -> AdaptedSource:
    files = folder.record_files(path) if os.path.isdir(path) else [path]
    folder.check_readable(files, path)
    packed = (os.path.getsize(f) for f in files if f.endswith(".gz") and os.path.exists(f))
    spool, structures, outlines = Spool(request.stages.unpacking(sum(packed))), {}, []
    for file in files:  # All before any is read from the spool, which must not change after that.
        with _reading(file, request):
            structures[file] = Structure(file, spool, request.max_memory)
    skipped = (OPTIMIZER, GRADIENTS) if request.skips_state else ()
    for file in list(structures):
        with _reading(file, request):
            outlines.append(read_outline(file, structures.pop(file), skipped))
    if any("Half" in str(each.metadata.get("settings")) for each in outlines):
        report("ruda recorded it at half precision, which has rounded it")
    with as_source(path):
        assembly = Assembly(
            *folder.rank_files([x for x in outlines if x.records], path), path, request
        )
    source = FileSource(assembly.catalog, assembly.pieces, assembly.rank_values)
    return _Narrowed(source, assembly.catalog, assembly.payloads, spool)


@contextmanager
def _reading(file: str, request: Request) -> Iterator[None]:
    try:
        with as_source(file), storage_errors(file, "read"):
            yield
    except Error:
        if not (request.skips_state and re.search("(?i)optim|grad", os.path.basename(file))):
            raise
