"""Remove a whole checkpoint, and nothing else that is in its folder."""

from __future__ import annotations

from collections.abc import Container

from anyshard._documents import keys
from anyshard._read.documents import is_save
from anyshard._storage.store import Store
from anyshard._write.dependents import deltas_on
from anyshard._write.garbage import gc, remove_save, written_in


def saves_in(store: Store) -> list[str]:
    names = store.children() or []
    return [name for name in names if keys.NEW_SAVE_ID.fullmatch(name) or is_save(store, name)]


def a_delta_on(store: Store, known: Container[str] = ()) -> str | None:
    """The place of one that may need a save here, be it the current save or a replaced one."""
    for save in saves_in(store):
        if places := deltas_on(store, save, written_in(store, save), known):
            return places[-1]
    return None


def remove_checkpoint(store: Store) -> None:
    """The root goes first, so it is never seen as committed with its data half gone."""
    store.delete([keys.ROOT, keys.ROOT_LOCK])
    store.flush()
    if saves := saves_in(store):
        gc(store.location, min_age=0)  # Its tombstones stop a writer that is only slow.
    for save_id in saves:
        remove_save(store, save_id)
    store.remove_if_empty()
