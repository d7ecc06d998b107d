"""Give each of a job's files its rank: from its content first, and from its path second."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from anyshard._errors import Error, list_some
from anyshard._formats.importing.markers import is_step_name
from anyshard._sources.problems import malformed, report

FilesByRank = dict[str, dict[int, str]]  # by a path inside the folder with RANK in it, then by rank

RANK = re.compile(r"\{rank(?::0([1-9]))?\}")

_LABELS = [  # A name that starts with the rank goes before one that has it anywhere.
    re.compile(rf"(?i).*{before}rank[-_.]?([0-9]{{1,7}})(?![0-9])")
    for before in ("(?<![^/])", "(?<![a-z])")
]
_NUMBERED_FOLDER = re.compile(r"[^/0-9]*([0-9]{1,7})/")
_STEP_OR_RANK = re.compile(r"(?:(?:checkpoint|ckpt)[-_=]?)?([0-9]{1,7})")


class Testimony(NamedTuple):
    """What a file says of itself. `world` is the size of its widest group, or 0 if it has none."""

    world: int
    rank: int
    kinds: Collection[str]  # of what it holds
    usual_name: str  # for a file whose own does not say what it is


def rank_label(path: str) -> re.Match[str] | None:
    return next(filter(None, (each.match(path) for each in _LABELS)), None)


def is_at_top(inside: str) -> bool:
    """Whether a path inside a folder is that of a file of its own, or of a first rank's."""
    folder = _NUMBERED_FOLDER.match(inside)
    return "/" not in inside or bool(rank_label(inside) or (folder and not int(folder[1])))


def without_steps(folders: list[str], ask: Callable[[str], Iterable[Testimony]]) -> list[str]:
    """Folders such as `1` or `ckpt1` may be steps or ranks. The last one's files can tell."""
    named = ((_STEP_OR_RANK.fullmatch(os.path.basename(each)), each) for each in folders)
    numbered = {int(found[1]): each for found, each in named if found}
    are_ranks = {"0", "1"} <= {*map(os.path.basename, folders)}
    size = len(numbered)
    if not are_ranks and size > 1 and sorted(numbered) in ([*range(size)], [*range(1, size + 1)]):
        with suppress(Error):  # The import of that folder will name the fault.
            seats = {(each.world, each.rank) for each in ask(numbered[max(numbered)]) if each.world}
            are_ranks = seats == {(size, size - 1)}
    ranks = set(numbered.values()) if are_ranks else ()
    return [each for each in folders if each in ranks or not is_step_name(os.path.basename(each))]


def path_of(pattern: str, rank: int) -> str:
    return RANK.sub(lambda found: str(rank).zfill(int(found[1] or 0)), pattern)


def rank_files(said: Mapping[str, Testimony], root: str) -> tuple[FilesByRank, int]:
    """The files and the world size. A group that spans the job overrules the paths."""
    inside = {path: os.path.relpath(path, root).removesuffix(".gz") for path in said}
    labels = _labels(inside, said)
    numbers = {int(found[1]) for found in labels.values()}
    width = max((len(found[1]) for found in labels.values() if found[1][0] == "0"), default=1)
    mark = f"{{rank:0{width}}}" if width > 1 else "{rank}"
    spanning = {path for path in labels if said[path].world >= max(len(numbers), 2)}
    ranks = {int(labels[path][1]): said[path].rank for path in sorted(spanning)}
    if len({said[path].rank for path in spanning}) < len(numbers):  # They are copies, or damaged.
        spanning, ranks = set(), {}

    job: FilesByRank = defaultdict(dict)
    for path, (world, rank, _, usual_name) in said.items():
        pattern = inside[path]
        if found := labels.get(path):
            pattern = pattern[: found.start(1)] + mark + pattern[found.end(1) :]
            rank = rank if path in spanning else ranks.get(int(found[1]), int(found[1]))
        elif world > 1:
            pattern = f"rank-{mark}/{usual_name}"
        if (other := job[pattern].setdefault(rank, path)) != path:
            raise malformed(f"it is rank {rank}'s file, and so is {other}", file=path)
    world_size = max(rank for files in job.values() for rank in files) + 1
    _check_whole(job, said, world_size, root)
    return {pattern: dict(sorted(files.items())) for pattern, files in job.items()}, world_size


def _labels(inside: Mapping[str, str], said: Mapping[str, Testimony]) -> dict[str, re.Match[str]]:
    """The number in each path that stands for a rank."""
    labels = {path: found for path, text in inside.items() if (found := rank_label(text))}
    if not labels:
        labels = {p: found for p, text in inside.items() if (found := _NUMBERED_FOLDER.match(text))}
        if (numbers := {int(found[1]) for found in labels.values()}) != set(range(len(numbers))):
            labels = {}
    numbers = {int(found[1]) for found in labels.values()}
    if len(numbers) == 1 and numbers != {0} and not any("/" in inside[path] for path in labels):
        if not any(each.world for each in said.values()):  # as in lora_rank16.mpk
            report(f"{list_some(labels)} has no other rank beside it, and is read as a whole job")
        labels = {}
    for path, (world, rank, _, _) in said.items():
        if world > 1 and (found := re.match(rf".*(?<![0-9])(0*{rank})(?![0-9])", inside[path])):
            labels.setdefault(path, found)
    return labels


def _check_whole(job: FilesByRank, said: Mapping[str, Testimony], size: int, root: str) -> None:
    """A pipeline stage's file completes no other's group, and so could go missing unnoticed."""
    ranked = {pattern: files for pattern, files in job.items() if RANK.search(pattern)}
    if (present := set().union(*ranked.values())) and len(present) < size:
        absent = list_some(rank for rank in range(size) if rank not in present)
        raise malformed(f"it has files of rank {size - 1}, but none of rank {absent}", file=root)
    holders: defaultdict[str, set[int]] = defaultdict(set)
    for rank, path in (each for files in job.values() for each in files.items()):
        for kind in said[path].kinds:
            holders[kind].add(rank)
    for pattern, files in ranked.items():
        if len(files) < size:
            absent = list_some(path_of(pattern, rank) for rank in range(size) if rank not in files)
            cause = f"it has {path_of(pattern, min(files))}, but lacks {absent}"
            if [*files] != [0] and any(
                len(holders[k]) < size for k in said[files[min(files)]].kinds
            ):
                raise malformed(cause, file=root)
            report(f"{root}: {cause}")
