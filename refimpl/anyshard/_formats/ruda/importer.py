"""Find a job's files, whose names ruda leaves to the job, and read them as one checkpoint."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from anyshard._documents.catalog import TensorInfo
from anyshard._dtypes import Array
from anyshard._formats.importing.markers import is_step_name
from anyshard._formats.importing.other_encodings import other_encoding, refuse_by_name, start_of
from anyshard._formats.importing.packed_source import PackedSource
from anyshard._formats.importing.ranks import Testimony, rank_files, rank_label
from anyshard._formats.importing.request import Request
from anyshard._formats.importing.unpacking import Spool
from anyshard._formats.ruda.assembly import JobAssembly
from anyshard._formats.ruda.containers import GRADIENTS, OPTIMIZER
from anyshard._formats.ruda.outline import Outline
from anyshard._formats.ruda.scanning import Structure
from anyshard._formats.ruda.wire import convert
from anyshard._sources.adapted import AdaptedSource
from anyshard._sources.problems import as_source, malformed, report
from anyshard._sources.source import Source

_OF_STATE = re.compile(
    r"(?i)(?!.*(model|weight)).*(optim|\bopt[._/]|grad|adam|muon|sgd|sched|sampl)"
)


class _Narrowed(AdaptedSource):
    """A recorder may have widened the payloads from their real dtypes."""

    def _cast(self, info: TensorInfo, saved: Array, target: Array) -> None:
        convert(saved, target)


def recognises(path: str) -> bool:
    """A stray .mpk does not take a folder from the weights that lie at its top."""
    files = _record_files(path)
    if any(name.endswith((".safetensors", "pytorch_model.bin")) for name in _visible(path)):
        near = (f for f in files if f in _visible(path) or rank_label(os.path.relpath(f, path)))
        return any(b"metadata" in start_of(file) and ".mpk" in file for file in near)
    return bool(files)


def open_source(path: str, request: Request) -> Source:
    root, files = (
        (path, _record_files(path))
        if os.path.isdir(path)
        else (os.path.dirname(path) or ".", [path])
    )
    skipped = (OPTIMIZER, GRADIENTS) if request.skips_state else ()
    files = [
        file for file in files if not (skipped and _OF_STATE.match(os.path.relpath(file, root)))
    ]
    refuse_by_name(files)
    packed = (os.path.getsize(f) for f in files if f.endswith(".gz") and os.path.exists(f))
    spool, outlines = Spool(request.stages.unpacking(sum(packed))), {}
    for file in files:
        with as_source(file), spool.reading(file) as plain:
            if (outline := Outline(file, Structure(*plain, request.max_memory), skipped)).records:
                outlines[file] = outline
    if not outlines:
        raise malformed("it holds no .mpk or .mpk.gz file", file=path)
    if any("Half" in each.metadata.get("settings", "") for each in outlines.values()):
        report("ruda recorded it at half precision, which has rounded it")
    ranked, size = rank_files({file: _testimony(each) for file, each in outlines.items()}, root)
    job = {
        pattern: {r: outlines[file] for r, file in own.items()} for pattern, own in ranked.items()
    }
    with as_source(path):
        assembly = JobAssembly(job, size, path, request)
    source = PackedSource(assembly.in_files, assembly.pieces, assembly.rank_values, spool)
    is_narrowed = assembly.in_files.tensors != assembly.catalog.tensors
    return _Narrowed(source, assembly.catalog, source.catalog.tensors) if is_narrowed else source


def _testimony(outline: Outline) -> Testimony:
    seats, kinds = {(0, 0)}, [record.container.category for record in outline.records]
    for record in outline.records:
        for worlds, ranks in (
            (record["world"], record["rank"]),
            (record["job_size"], record["job_rank"]),
        ):
            seats |= {(world, ranks[number]) for number, world in worlds.items()}
    return Testimony(*max(seats), kinds, f"{kinds[0]}.mpk")


def _record_files(path: str) -> list[str]:
    """The files of any of ruda's recorders at `path`, in it, or in its folders other than steps."""
    found = [] if os.path.isdir(path) else [path]
    are_ranks = all(os.path.isdir(os.path.join(path, name)) for name in "01")
    for entry in _visible(path):
        if not os.path.isdir(entry):
            found.append(entry)
        elif not is_step_name(name := os.path.basename(entry)) or (name.isdecimal() and are_ranks):
            found += _visible(entry)
    return [file for file in found if file.endswith((".mpk", ".mpk.gz")) or other_encoding(file)]


def _visible(folder: str) -> list[str]:
    """Hidden names include ruda's unfinished writes."""
    with suppress(OSError):  # The rules for a whole save name a folder that cannot be read.
        return [os.path.join(folder, n) for n in sorted(os.listdir(folder)) if n[0] != "."]
    return []
