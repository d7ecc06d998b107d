"""How a base knows of its deltas, so that no overwrite, gc or pruning takes it from them.

A delta's commit leaves a note in the base's save, which names the folder that the delta is in. So
a run leaves one note however many steps it saves, and what that folder holds now is the truth.
"""

from __future__ import annotations

import errno
import posixpath
from collections.abc import Container, Iterable
from contextlib import suppress
from functools import partial
from itertools import compress

from anyshard._documents import keys
from anyshard._documents.envelope import dump_json, parse_json, sha256
from anyshard._documents.manifest import BASE, PATCH, Base, Root
from anyshard._errors import Code, Error
from anyshard._read.documents import current_root, read_if_present
from anyshard._read.save_reader import SaveReader
from anyshard._storage.locations import follow_locator, open_store, relative_locator
from anyshard._storage.store import Store, StoredObject
from anyshard._threads import map_threads

_ATTRIBUTE = "anyshard.deltas_in"


def leave_note(base: SaveReader, delta: Store) -> None:
    """A base that cannot be written to gets none."""
    if (locator := relative_locator(base.store, delta)) is not None:
        attributes = {_ATTRIBUTE: posixpath.normpath(f"{locator}/..")}
        with suppress(Error, UnicodeError):
            note = dump_json({"zarr_format": 3, "node_type": "group", "attributes": attributes})
            base.store.create(keys.note_of_deltas(base.root.save_id, sha256(note)), note)
            base.store.flush()


def notes_in(base: SaveReader) -> list[str]:
    save_id = base.root.save_id
    names = open_store(base.store.locate(save_id)).names()
    places = (f"{save_id}/{name}/{keys.METADATA}" for name in names)
    notes = filter(keys.NOTE_OF_DELTAS.fullmatch, places)
    return [key for key in notes if read_if_present(base.store, key) is not None]


def deltas_on(
    store: Store, save_id: str, entries: Iterable[StoredObject], known: Container[str] = ()
) -> list[str]:
    """Where the deltas are that need the save whose objects are `entries`.

    A place that cannot be read may hold one, and so is listed too. Those that the caller has
    `known` bases for are not looked at.
    """
    notes = [entry.key for entry in entries if keys.NOTE_OF_DELTAS.fullmatch(entry.key)]
    if not notes or (manifest := read_if_present(store, keys.manifest(save_id))) is None:
        return []
    found, may_need = [], partial(may_be_delta_on, sha256(manifest))
    for note in notes:
        if (locator := _locator_in(read_if_present(store, note))) is None:
            continue
        place = follow_locator(store, locator)
        try:
            folder = open_store(place)
            places = [folder.locate(name) for name in folder.names() if name != "lost+found"]
            places = [each for each in places if each not in known]
        except Error as error:
            found += [place] if _is_hidden(error) else []
        else:
            found += compress(places, map_threads(may_need, places, folder.lookups))
    return found


def may_be_delta_on(digest: str, place: str) -> bool:
    try:
        current = current_root(delta := open_store(place))
        base = base_of(delta, current[0]) if current else None
    except Error as error:
        return _is_hidden(error)
    return base is not None and base.manifest_sha256 == digest


def is_link(place: str) -> bool:
    with suppress(Error):
        return (current := current_root(open_store(place))) is not None and PATCH in current[
            0
        ].features
    return False


def base_of(store: Store, root: Root) -> Base | None:
    return SaveReader(store, root=root).manifest.base if BASE in root.features else None


def _is_hidden(error: Error) -> bool:
    return error.code == Code.STORAGE and getattr(error.__cause__, "errno", None) != errno.ELOOP


def _locator_in(note: bytes | None) -> str | None:
    with suppress(Error):
        match parse_json(note or b""):
            case {"attributes": dict(attributes)} if isinstance(attributes.get(_ATTRIBUTE), str):
                return str(attributes[_ATTRIBUTE])
    return None
