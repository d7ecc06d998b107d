"""How a base knows of its deltas, so that no overwrite, gc or pruning takes it from them.

A delta's commit leaves a note in the base's save, which names the folder that the delta is in. So
a run leaves one note however many steps it saves, and what that folder holds now is the truth.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterable
from contextlib import suppress

from anyshard._documents import keys
from anyshard._documents.envelope import dump_json, parse_json, sha256
from anyshard._documents.manifest import BASE, Root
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


def has_notes(base: SaveReader) -> bool:
    save = open_store(base.store.locate(base.root.save_id))
    return any(
        keys.NOTE_OF_DELTAS.fullmatch(f"save/{name}/{keys.METADATA}") for name in save.names()
    )


def deltas_on(store: Store, save_id: str, entries: Iterable[StoredObject]) -> list[str]:
    """Where the deltas are that need the save whose objects are `entries`."""
    notes = [entry.key for entry in entries if keys.NOTE_OF_DELTAS.fullmatch(entry.key)]
    if not notes or (manifest := read_if_present(store, keys.manifest(save_id))) is None:
        return []
    digest = sha256(manifest)

    def is_dependent(place: str) -> bool:
        try:
            current = current_root(delta := open_store(place))
            return current is not None and base_digest(delta, current[0]) == digest
        except Error as error:
            # Another user's folder is no reason to give up, but a server that fails is.
            if error.code == Code.STORAGE and not isinstance(error.__cause__, PermissionError):
                raise
            return False

    found = []
    for note in notes:
        if (locator := _locator_in(read_if_present(store, note))) is not None:
            folder = open_store(follow_locator(store, locator))
            places = [folder.locate(name) for name in folder.names()]
            verdicts = map_threads(is_dependent, places, folder.lookups)
            found += [place for place, verdict in zip(places, verdicts, strict=True) if verdict]
    return found


def base_digest(store: Store, root: Root) -> str | None:
    base = SaveReader(store, root=root).manifest.base if BASE in root.features else None
    return base.manifest_sha256 if base else None


def _locator_in(note: bytes | None) -> str | None:
    with suppress(Error):
        match parse_json(note or b""):
            case {"attributes": dict(attributes)} if isinstance(attributes.get(_ATTRIBUTE), str):
                return str(attributes[_ATTRIBUTE])
    return None
