"""Lightning takes a checkpoint for one file: there if it is whole, and free to be replaced."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from anyshard._errors import Code, Error, log
from anyshard._formats.dcp.items import DATA_SUFFIX, METADATA
from anyshard._read.documents import current_root, has_root
from anyshard._storage.files import storage_errors
from anyshard._storage.locations import Location, is_url, local_path, open_store
from anyshard._storage.store import Store
from anyshard._write.garbage import gc
from anyshard._write.removal import a_delta_on, remove_checkpoint

_STOCK_VALUES = "meta.pt"


def values_file(path: str) -> str | None:
    """Lightning's own sharded checkpoint is DCP's, with this beside it for all but the tensors."""
    file = os.path.join(path, _STOCK_VALUES)
    return file if os.path.isfile(file) and not _is_ours(path) else None


@contextmanager
def saving_at(
    path: Location,
    options: Mapping[str, Any],
    is_first: bool = True,
    broadcast: Callable[[Any], Any] = lambda place: place,
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Gives where to write, and with what options. All ranks go by the first one's path.

    A new folder has a hidden name until it is committed, since ckpt_path="last" and
    ModelCheckpoint's version counter go by names alone.
    """
    if options.get("base") is not None:
        raise Error(Code.INVALID_ARGUMENT, "base= is not supported under Lightning")
    path = str(path) if is_url(path) else os.path.normpath(local_path(path))
    place, overwrite = broadcast(_prepared(path) if is_first else None)
    yield place, {"overwrite": overwrite, **options}
    if is_first and not is_url(path):
        with storage_errors(path, "replace"):
            if place == path:
                _remove_stock_files(path)
            else:
                if os.path.lexists(path):
                    os.remove(path)
                os.rename(place, path)
                folder, name = os.path.split(path)
                open_store(folder, fsync=options.get("fsync", True)).flush([name])


def remove(path: Location) -> None:
    """A link goes and not what it leads to, and of a folder only the checkpoint's files go."""
    store = open_store(path)
    with storage_errors(path := store.location, "remove"):
        if os.path.islink(path) or os.path.isfile(path):
            os.remove(path)
        elif _has_sound_root(store):
            if delta := a_delta_on(store):
                log.warning("%s is kept, as it may be the base of %s", path, delta)
            else:
                remove_checkpoint(store)
        elif values_file(path):
            _remove_stock_files(path)
            store.remove_if_empty()


def _prepared(path: str) -> tuple[str, bool]:
    """The place to write to, and whether what is there may be replaced."""
    is_taken = _is_ours(path) or bool(values_file(path))
    # Writing through last.ckpt, if it is a link, would replace the best checkpoint.
    if not is_url(path) and (not os.path.isdir(path) or (os.path.islink(path) and is_taken)):
        folder, name = os.path.split(path)
        path, is_taken = os.path.join(folder, f".{name}.partial"), True
    if is_taken and open_store(path).children():
        gc(path, min_age=0)  # A save that was cut off may have filled the disk.
    return path, is_taken


def _has_sound_root(store: Store) -> bool:
    """A damaged old checkpoint is no reason to end the training."""
    try:
        return current_root(store) is not None
    except Error as error:
        log.warning("%s is not removed: %s", store.location, error)
        return False


def _is_ours(path: str) -> bool:
    is_folder = is_url(path) or os.path.isdir(path)
    return is_folder and has_root(open_store(path))


def _remove_stock_files(folder: str) -> None:
    if os.path.isfile(os.path.join(folder, _STOCK_VALUES)):
        for pattern in (METADATA, f"*{DATA_SUFFIX}", _STOCK_VALUES):
            for name in glob.glob(pattern, root_dir=folder):
                os.remove(os.path.join(folder, name))
