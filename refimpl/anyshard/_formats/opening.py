"""Open a checkpoint for loading, in our own format or in any that can be imported."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from dataclasses import replace

from anyshard._errors import Code, Error, option
from anyshard._formats.registry import AUTO, foreign_format, is_foreign, open_foreign
from anyshard._read.checkpoint import Checkpoint
from anyshard._read.loader import Loader
from anyshard._storage import files
from anyshard._storage.locations import Location, local_path
from anyshard._storage.versions import FileVersions
from anyshard._threads import thread_count
from anyshard._transforms.parsing import TransformChoice
from anyshard._transforms.transform import Transform

_SAMPLED_FILES, _SAMPLE_BYTES = 16, 4096


def open(  # noqa: A001
    path: Location,
    *,
    id: str | None = None,  # noqa: A002
    base: Location | None = None,
    verify: bool = True,
    threads: int | None = None,
    format: str | None = None,  # noqa: A002
    transform: TransformChoice | None = None,
    config: Location | None = None,
) -> Checkpoint:
    """Open the checkpoint that is committed at `path`.

    Args:
        id: refuse any other save than this one, so that all ranks load the same.
        base: where a delta's base is, if it has moved.
        verify: False skips the CRCs of tensor data. Documents are always checked.
        threads: by default the number of cores, up to 8, and 16 for an object store.
        format: "auto", or a format's name, also opens whatever `import_checkpoint` reads, in
            place. Bytes for which that format has no checksum are not checked.
        transform: how the saved tensors become those that are wanted: a preset's name, a JSON
            file's path, or a list of steps.
        config: a config.json, or a folder that has one, for the transform's sizes.
    """
    change = Transform.of(transform, config)
    # A program may take all of a Trainer's folder for weights, unless it names that format.
    loader = open_loader(path, format, base, verify, threads, as_model_folder=format == AUTO)
    if id is not None and id != loader.id:  # CORE-7
        raise Error(Code.CONFLICT, f"the committed save is {loader.id}, not {id}", file=loader.path)
    return Checkpoint(replace(loader, source=change.apply(loader.source)))


def open_loader(
    path: Location,
    format: str | None,  # noqa: A002
    base: Location | None = None,
    verify: bool = True,
    threads: int | None = None,
    as_model_folder: bool = False,
) -> Loader:
    if format is not None and (format != AUTO or is_foreign(path)):
        from anyshard._formats.importing.request import Request

        request = Request(needs_state=False, as_model_folder=as_model_folder)
        source = open_foreign(path, format, versions := FileVersions(), request)
        path = local_path(path)
        return Loader(source, path, _fingerprint(path, versions), thread_count(threads))
    try:
        return Loader.of_checkpoint(path, base, verify, threads)
    except Error as error:
        with suppress(Error, OSError):
            if error.code == Code.NOT_A_CHECKPOINT and (name := foreign_format(path)):
                error.cause += f". To read it as {name}, pass " + option("format", AUTO)
        raise


def _fingerprint(root: str, versions: FileVersions) -> str:
    """Stands for a save id. Copies on several machines agree in it, and two steps seldom do."""
    paths = sorted(versions.paths)
    names = [os.path.relpath(path, root) for path in paths]
    digest = hashlib.sha256(ascii([names, versions.nbytes]).encode())
    with versions.watching():
        for path in paths[:: len(paths) // _SAMPLED_FILES + 1]:
            with files.opened(path) as (descriptor, size):
                digest.update(os.pread(descriptor, _SAMPLE_BYTES, size // 2))
    return f"files-{digest.hexdigest()[:32]}"
