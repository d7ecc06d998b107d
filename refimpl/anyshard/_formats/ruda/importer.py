"""Find a job's files, whose names ruda leaves to the job, and read them as one checkpoint."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from anyshard._documents.catalog import TensorInfo
from anyshard._dtypes import Array
from anyshard._formats.importing.other_encodings import other_encoding, refuse_by_name, start_of
from anyshard._formats.importing.packed_source import PackedSource
from anyshard._formats.importing.ranks import Testimony, is_at_top, rank_files, without_steps
from anyshard._formats.importing.request import Request
from anyshard._formats.importing.unpacking import Spool
from anyshard._formats.ruda.assembly import JobAssembly
from anyshard._formats.ruda.containers import GRADIENTS, OPTIMIZER
from anyshard._formats.ruda.outline import Outline
from anyshard._formats.ruda.scanning import Skeleton
from anyshard._formats.ruda.wire import convert
from anyshard._sources.adapted import AdaptedSource
from anyshard._sources.problems import as_source, malformed, report
from anyshard._sources.source import Source

_STATE_WORDS = r"optim|\bopt[._/]|grad|adam|muon|sgd|sched|sampl"
_OF_STATE = re.compile(rf"(?i)(?!.*(model|weight)).*({_STATE_WORDS})")  # a file with no weights


class _Narrowed(AdaptedSource):
    """A recorder may have widened the payloads from their real dtypes."""

    def _cast(self, info: TensorInfo, saved: Array, target: Array) -> None:
        convert(saved, target)


def recognises(path: str) -> bool:
    """A stray .mpk does not take a folder from the weights that lie at its top."""
    files = _record_files(path)
    if any(name.endswith((".safetensors", "pytorch_model.bin")) for name in _visible(path)):
        near = (f for f in files if is_at_top(os.path.relpath(f, path)))
        return any(b"metadata" in start_of(file) and ".mpk" in file for file in near)
    return bool(files)


def only_refuses(path: str) -> bool:
    return os.path.isdir(path) and all(map(other_encoding, _record_files(path)))


def open_source(path: str, request: Request) -> Source:
    root = path if os.path.isdir(path) else os.path.dirname(path) or "."
    files = _record_files(path) if root == path else [path]
    if request.skips_state:
        files = [file for file in files if not _OF_STATE.match(os.path.relpath(file, root))]
    refuse_by_name(files := [file for file in files if not file.endswith(".bpk")] or files)
    spool, read = _read(files, request)
    if not read:
        raise malformed("it holds no .mpk or .mpk.gz file", file=path)
    if any("Half" in each.metadata.get("settings", "") for each in read.values()):
        report("ruda recorded it at half precision, which has rounded it")
    ranked, size = rank_files({file: _testimony(each) for file, each in read.items()}, root)
    job = {pattern: {n: read[file] for n, file in own.items()} for pattern, own in ranked.items()}
    assembly = JobAssembly(job, size, path, request)
    source = PackedSource(assembly.in_files, assembly.pieces, assembly.rank_values, spool)
    is_narrowed = assembly.in_files.tensors != assembly.catalog.tensors
    return _Narrowed(source, assembly.catalog, source.catalog.tensors) if is_narrowed else source


def _read(files: list[str], request: Request) -> tuple[Spool, dict[str, Outline]]:
    skipped = (OPTIMIZER, GRADIENTS) if request.skips_state else ()
    packed = (os.path.getsize(f) for f in files if f.endswith(".gz") and os.path.exists(f))
    spool, read = Spool(request.stages.unpacking(sum(packed))), {}
    for file in files:
        with as_source(file), spool.reading(file) as plain:
            if (outline := Outline(file, Skeleton(*plain, request.max_memory), skipped)).records:
                read[file] = outline
    return spool, read


def _testimony(outline: Outline) -> Testimony:
    kinds = [record.container.category for record in outline.records]
    world, rank = max(seat for record in outline.records for seat in (*record.seats, (0, 0)))
    return Testimony(world, rank, kinds, f"{kinds[0]}.mpk")


def _testimonies(folder: str) -> list[Testimony]:
    files = [file for file in _visible(folder) if file.endswith((".mpk", ".mpk.gz"))]
    return [*map(_testimony, _read(files, Request(max_memory=0))[1].values())]  # the least


def _record_files(path: str) -> list[str]:
    """The files of any of ruda's recorders at `path`, in it, or in its folders other than steps."""
    entries = _visible(path) if os.path.isdir(path) else [path]
    folders = set(without_steps([*filter(os.path.isdir, entries)], _testimonies))
    found = (file for each in entries for file in (_visible(each) if each in folders else [each]))
    return [file for file in found if file.endswith((".mpk", ".mpk.gz")) or other_encoding(file)]


def _visible(folder: str) -> list[str]:
    """Hidden names include ruda's unfinished writes."""
    with suppress(OSError):  # The rules for a whole save name a folder that cannot be read.
        return [os.path.join(folder, n) for n in sorted(os.listdir(folder)) if n[0] != "."]
    return []
