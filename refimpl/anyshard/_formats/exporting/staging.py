"""Exports appear whole or not at all."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anyshard._errors import Code, Error, option
from anyshard._storage.files import storage_errors, sync_directory


@contextmanager
def staged_file(path: str, *, overwrite: bool) -> Iterator[str]:
    """Yields a path to write, which becomes `path` when the block ends well."""
    if os.path.isdir(path):
        raise Error(Code.EXISTS, "it is a folder, and this format is one file", file=path)
    _check_free(path, overwrite)
    with _workspace(path) as workspace:
        yield os.path.join(workspace, "file")
        _check_free(path, overwrite)
        os.replace(os.path.join(workspace, "file"), path)


@contextmanager
def staged_folder(path: str, *, overwrite: bool, is_stale: Callable[[str], bool]) -> Iterator[str]:
    """Yields a folder to fill, which becomes `path` when the block ends well.

    When overwriting, the folder keeps its other files (a tokenizer, say), and loses those that
    `is_stale` names as belonging to an earlier export.
    """
    if os.path.isfile(path):
        raise Error(Code.EXISTS, "it is a file, and this format is a folder", file=path)
    with storage_errors(path, "write"):
        if not os.path.isdir(path) or os.listdir(path):
            _check_free(path, overwrite)
    with _workspace(path) as workspace:
        yield workspace
        sync_directory(workspace)
        if not os.path.exists(path):
            os.rename(workspace, path)
            return
        written = sorted(os.listdir(workspace))
        stale = [name for name in os.listdir(path) if name in written or is_stale(name)]
        # Everything old moves out before anything new moves in, so the two are never mixed.
        retired = os.path.join(workspace, ".retired")
        os.mkdir(retired)
        for name in stale:
            shutil.move(os.path.join(path, name), retired)
        for name in written:
            shutil.move(os.path.join(workspace, name), path)
        sync_directory(path)


def write_whole(path: str, *buffers: bytes | memoryview) -> None:
    """Write a new file inside a staged folder."""
    with open(path, "xb") as file:
        file.writelines(buffers)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _workspace(path: str) -> Iterator[str]:
    parent, name = os.path.split(path)
    workspace = os.path.join(parent, f".{name[:100]}.{secrets.token_hex(6)}.tmp")
    with storage_errors(path, "write"):
        os.makedirs(workspace)
        try:
            yield workspace
            sync_directory(parent)
        finally:
            shutil.rmtree(workspace, ignore_errors=True)


def _check_free(path: str, overwrite: bool) -> None:
    if os.path.lexists(path) and not overwrite:
        raise Error(
            Code.EXISTS,
            "it exists; pass " + option("overwrite", True) + " to replace it",
            file=path,
        )
