"""Find a job's files, and give each its rank. ruda leaves their names to the job."""

from __future__ import annotations

import gzip
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from anyshard._errors import Error, list_some
from anyshard._formats.importing.markers import is_step_name
from anyshard._formats.ruda.outline import Outline
from anyshard._sources.problems import malformed, report, unsupported
from anyshard._storage.files import opened

Job = dict[str, dict[int, Outline]]  # by a path with RANK in it, and then by rank

RANK = re.compile(r"\{rank(?::0([1-9]))?\}")
_LABELS = [  # The first that a path has: a name that starts with the rank, or has it anywhere.
    re.compile(rf"(?i).*{before}rank[-_.]?([0-9]{{1,7}})(?![0-9])")
    for before in ("(?<![^/])", "(?<![a-z])")
]
_NUMBERED_FOLDER = re.compile(r"[^/0-9]*([0-9]{1,7})/")
_SUFFIXES = (".mpk", ".mpk.gz")
_UNREAD = {
    **dict.fromkeys((".bin", ".bin.gz"), "bincode, from a BinFileRecorder or BinGzFileRecorder"),
    **dict.fromkeys(
        (".json", ".json.gz"), "JSON, from a PrettyJsonFileRecorder or JsonGzFileRecorder"
    ),
}


def record_files(path: str) -> list[str]:
    """The files of any of ruda's recorders at `path`, in it, or in its folders other than steps."""
    found = [path] if not os.path.isdir(path) else []
    for entry in _visible(path):
        name = os.path.basename(entry)
        if not os.path.isdir(entry):
            found.append(entry)
        elif not is_step_name(name) or (name.isdecimal() and _are_ranks(path)):
            found += _visible(entry)
    return [file for file in found if file.endswith(_SUFFIXES) or _other_encoding(file)]


def is_job(path: str) -> bool:
    """A stray .mpk does not take a folder from the weights that lie at its top."""
    files = record_files(path)
    if any(name.endswith((".safetensors", "pytorch_model.bin")) for name in _visible(path)):
        near = (f for f in files if os.path.dirname(f) == path or _label(os.path.relpath(f, path)))
        return any(b"metadata" in _start(file) or _other_encoding(file) for file in near)
    return bool(files)


def check_readable(files: Sequence[str], root: str) -> None:
    for file in files:
        if what := _other_encoding(file):
            cause = f"it is {what}, which anyshard does not read; save it with NamedMpkFileRecorder"
            raise unsupported(f"{cause}, or its weights as safetensors", file=file)
    for folder in _visible(root):
        if _label(os.path.basename(folder)) and os.path.isdir(folder):
            os.listdir(folder)
    if not files:
        raise malformed("it holds no .mpk or .mpk.gz file", file=root)


def _visible(folder: str) -> list[str]:
    """Hidden names include ruda's unfinished writes."""
    with suppress(OSError):  # lost+found, say. The import names it later.
        return [os.path.join(folder, n) for n in sorted(os.listdir(folder)) if n[0] != "."]
    return []


def _are_ranks(folder: str) -> bool:
    return all(os.path.isdir(os.path.join(folder, name)) for name in "01")


def _start(path: str) -> bytes:
    with suppress(Error, EOFError, zlib.error), opened(path) as (descriptor, _):
        file = open(descriptor, "rb", closefd=False)  # noqa: SIM115
        return (gzip.open(file) if path.endswith(".gz") else file).read(256)
    return b""


def _other_encoding(path: str) -> str | None:
    if path.endswith(".bpk") and _start(path).startswith((b"NRUB", b"BURN")):
        return "a Rudapack or Burnpack file"
    what = next((what for suffix, what in _UNREAD.items() if path.endswith(suffix)), None)
    return what if what and re.search(rb"(ruda_model|burn_core)::record::", _start(path)) else None


def _label(inside: str) -> re.Match[str] | None:
    return next(filter(None, (each.match(inside) for each in _LABELS)), None)


def _seat(outline: Outline) -> tuple[int, int]:
    """The size of the widest group that its records name, and its rank in that."""
    seats = {(0, 0)}
    for each in outline.records:
        seats |= {(world, each["rank"].get(n, 0)) for n, world in each["world"].items()}
        seats |= {(each["world_size"][None], rank) for rank in each["world_rank"].values()}
    return max(seats)


def rank_files(outlines: Sequence[Outline], root: str) -> tuple[Job, int]:
    """Ranks come from the records where those span the job, and otherwise from the paths."""
    root = root if os.path.isdir(root) else os.path.dirname(root)
    inside = {each.path: os.path.relpath(each.path, root).removesuffix(".gz") for each in outlines}
    seats = {each.path: _seat(each) for each in outlines}
    labels = _labels(inside, seats)
    numbers = {int(found[1]) for found in labels.values()}
    width = max((len(found[1]) for found in labels.values() if found[1][0] == "0"), default=1)
    mark = f"{{rank:0{width}}}" if width > 1 else "{rank}"

    claims: defaultdict[int, set[int]] = defaultdict(set)
    for path, found in labels.items():
        if seats[path][0] >= len(numbers):
            claims[int(found[1])].add(seats[path][1])
    ranks = {number: min(claimed) for number, claimed in claims.items()}
    if len(set(ranks.values())) < len(numbers):  # Groups that each span the job are its copies.
        ranks, claims = {number: number for number in numbers}, defaultdict(set)

    job: Job = defaultdict(dict)
    for outline in outlines:
        pattern, (world, rank) = inside[outline.path], seats[outline.path]
        if found := labels.get(outline.path):  # type: ignore[assignment]
            pattern = pattern[: found.start(1)] + mark + pattern[found.end(1) :]
            rank = rank if claims and world >= len(numbers) else ranks[int(found[1])]
        elif world > 1:
            pattern = f"rank-{mark}/{outline.records[0].container.category}.mpk"
        if (other := job[pattern].setdefault(rank, outline)) is not outline:
            raise malformed(f"it is rank {rank}'s file, and so is {other.path}", file=outline.path)
    world_size = max(rank for files in job.values() for rank in files) + 1
    _check_whole(job, world_size, root)
    return {pattern: dict(sorted(files.items())) for pattern, files in job.items()}, world_size


def _labels(inside: dict[str, str], seats: dict[str, tuple[int, int]]) -> dict[str, re.Match[str]]:
    """The number in each path that stands for a rank."""
    labels = {path: found for path, text in inside.items() if (found := _label(text))}
    if not labels:
        labels = {p: found for p, text in inside.items() if (found := _NUMBERED_FOLDER.match(text))}
        if (numbers := {int(found[1]) for found in labels.values()}) != set(range(len(numbers))):
            labels = {}
    numbers = {int(found[1]) for found in labels.values()}
    if len(numbers) == 1 and numbers != {0} and not any("/" in inside[path] for path in labels):
        if max(seats.values())[0] == 0:  # as in lora_rank16.mpk
            report(f"{list_some(labels)} has no other rank beside it, and is read as a whole job")
        labels = {}
    for path, (world, rank) in seats.items():
        found = re.match(rf".*(?<![0-9])(0*{rank})(?![0-9])", inside[path])
        if world > 1 and found and path not in labels:
            labels[path] = found
    return labels


def _check_whole(job: Job, world_size: int, root: str) -> None:
    """A pipeline stage's file completes no other's group, and so could go missing unnoticed."""
    present = {rank for pattern, files in job.items() for rank in files if RANK.search(pattern)}
    if present and len(present) < world_size:
        absent = list_some(rank for rank in range(world_size) if rank not in present)
        raise malformed(f"it has files of {world_size} ranks, but none of rank {absent}", file=root)
    holders: defaultdict[str, set[int]] = defaultdict(set)
    for files in job.values():
        for rank, outline in files.items():
            for record in outline.records:
                holders[record.container.category].add(rank)
    for pattern, files in job.items():
        if RANK.search(pattern) and len(files) < world_size:
            absent = list_some(path_of(pattern, r) for r in range(world_size) if r not in files)
            kinds = {each.container.category for each in next(iter(files.values())).records}
            cause = f"it has {path_of(pattern, min(files))}, but lacks {absent}"
            if [*files] != [0] and any(len(holders[k]) < world_size for k in kinds):
                raise malformed(cause, file=root)
            report(f"{root}: {cause}")


def path_of(pattern: str, rank: int) -> str:
    return RANK.sub(lambda found: str(rank).zfill(int(found[1] or 0)), pattern)
