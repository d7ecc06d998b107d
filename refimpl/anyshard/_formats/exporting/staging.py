"""Exports appear whole or not at all, and replace nothing but an earlier export."""

from __future__ import annotations

import filecmp
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from anyshard._errors import Code, Error, option
from anyshard._formats.exporting.job import ExportJob
from anyshard._formats.exporting.workspace import (
    INSIDE,
    NEW,
    clear_dead,
    files_in,
    swap,
    workspace,
)
from anyshard._storage.files import storage_errors, sync, sync_directory

Earlier = Callable[[str], Iterable[str]]  # from a folder to the files of the export in it

_MOST_COMPARED_BYTES = 2**20


@contextmanager
def staged_file(job: ExportJob) -> Iterator[str]:
    """Yields a path to write, which becomes the destination when the block ends well."""
    path = job.destination
    if os.path.isdir(path):
        raise Error(Code.EXISTS, "it is a folder, and this format is one file", file=path)
    _check_unread(job, [path])
    _check_free(job)
    with storage_errors(path, "write"), _beside(path) as new:
        yield os.path.join(new, "file")
        job.confirm()
        _check_free(job)
        os.replace(os.path.join(new, "file"), path)


@contextmanager
def staged_folder(job: ExportJob, earlier: Earlier, planned: Iterable[str] = ()) -> Iterator[str]:
    """Yields a folder to fill, whose files go to the destination when the block ends well.

    They replace the `earlier` ones, and all others stay. If a `planned` file could not take its
    place, that is said before any is written.
    """
    path = os.path.realpath(job.destination)
    if os.path.isfile(path):
        raise Error(Code.EXISTS, "it is a file, and this format is a folder", file=job.destination)
    with storage_errors(job.destination, "write"):
        if not os.path.isdir(path):
            _check_free(job)
            with _beside(path) as new:
                yield new
                job.confirm()
                sync_directory(new)
                os.replace(new, path)
            return
        with suppress(OSError):  # The folder above need not be ours.
            clear_dead(*os.path.split(path))
        clear_dead(path, INSIDE)
        if os.listdir(path):
            _check_free(job)
        _outgoing(job, path, earlier, planned)
        with workspace(path, INSIDE) as place:  # Inside, to be on its disk if it is a mount point.
            yield (new := os.path.join(place, NEW))
            job.confirm()
            sync_directory(new)
            _publish(place, _outgoing(job, path, earlier, files_in(new)))


def write_whole(path: str, *buffers: bytes | memoryview) -> None:
    """Write a new file inside a staged folder."""
    with open(path, "xb") as file:
        file.writelines(buffers)
        file.flush()
        sync(file.fileno())


@contextmanager
def _beside(path: str) -> Iterator[str]:
    parent, name = os.path.split(path)
    changed = [parent]
    while not os.path.exists(changed[-1]):
        changed.append(os.path.dirname(changed[-1]))
    os.makedirs(parent, exist_ok=True)
    clear_dead(parent, name)
    with workspace(parent, name) as place:
        yield os.path.join(place, NEW)
        for folder in changed:
            sync_directory(folder)


def _publish(place: str, outgoing: set[str]) -> None:
    """Often only the file of weights differs, and one rename is all that it takes."""
    folder, new = os.path.dirname(place), os.path.join(place, NEW)
    written = {*files_in(new)}
    if written == outgoing and len(written) < 8:
        pairs = [(os.path.join(new, name), os.path.join(folder, name)) for name in sorted(written)]
        if len(differing := [pair for pair in pairs if not _is_same(*pair)]) == 1:
            os.replace(*differing[0])
            sync_directory(os.path.dirname(differing[0][1]))
            return
    swap(place, sorted(outgoing))


def _is_same(new: str, old: str) -> bool:
    is_small = os.path.getsize(new) <= _MOST_COMPARED_BYTES
    return is_small and os.path.isfile(old) and filecmp.cmp(new, old, shallow=False)


def _outgoing(job: ExportJob, folder: str, earlier: Earlier, incoming: Iterable[str]) -> set[str]:
    """The files that go. It refuses if the source, or anything of the user's, is in the way."""

    def obstacle(name: str) -> str | None:
        """What lies at `name`, or on the way to it and is no plain folder."""
        for count in range(1, len(steps := name.split("/")) + 1):
            path = os.path.join(folder, so_far := "/".join(steps[:count]))
            if not os.path.lexists(path):
                return None
            if os.path.islink(path) or not os.path.isdir(path):
                return so_far
        return name

    outgoing = {
        name
        for name in (earlier(folder) if job.overwrite else ())
        if obstacle(name) == name and not os.path.isdir(os.path.join(folder, name))
    }
    in_the_way = sorted({found for found in map(obstacle, incoming) if found} - outgoing)
    _check_unread(job, [os.path.join(folder, name) for name in (*in_the_way, *sorted(outgoing))])
    if in_the_way:
        cause = "the export needs this name, and no earlier export wrote it; move it away first"
        raise Error(Code.EXISTS, cause, file=os.path.join(job.destination, in_the_way[0]))
    return outgoing


def _check_unread(job: ExportJob, paths: Iterable[str]) -> None:
    """An export that replaced its source would lose what the other format cannot hold."""
    read = {identity for path in job.source_files for identity in _identities(path)}
    cleared = {"/"}
    for path in paths:
        place, inside = path, os.path.realpath(os.path.dirname(path))
        while place not in cleared:
            if read & _identities(place):
                cause = "it is the source, or a part of it, and the export would replace it"
                raise Error(Code.INVALID_ARGUMENT, cause, file=path)
            cleared.add(place)
            place, inside = inside, os.path.dirname(inside)


def _identities(path: str) -> set[tuple[int, ...]]:
    """Of the name itself and of what it leads to, however either is spelled.

    A hard link in another folder is another name, whose replacement leaves this one alone.
    """
    found: set[tuple[int, ...]] = set()
    for place in {path, os.path.realpath(path)}:
        with suppress(OSError):
            status = os.lstat(place)
            is_shared = status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode)
            folder = os.stat(os.path.dirname(place)).st_ino if is_shared else 0
            found.add((status.st_dev, status.st_ino, folder))
    return found


def _check_free(job: ExportJob) -> None:
    if os.path.lexists(job.destination) and not job.overwrite:
        cause = "it exists; pass " + option("overwrite", True) + " to replace it"
        raise Error(Code.EXISTS, cause, file=job.destination)
