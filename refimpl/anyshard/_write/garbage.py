"""Remove saves that can never be committed (spec/writers.md, "Collecting garbage")."""

from __future__ import annotations

import errno
import time
from typing import NamedTuple

from anyshard._documents import keys
from anyshard._documents.envelope import sha256
from anyshard._documents.manifest import TOMBSTONE, Root, seal_of
from anyshard._errors import Code, Error, list_some, log
from anyshard._read.documents import current_root, read_if_present, read_pinned, require_root
from anyshard._storage.locations import Location, open_store
from anyshard._storage.store import Store, StoredObject
from anyshard._write.dependents import deltas_on, is_link

DEFAULT_MIN_AGE = 3600.0


class DeadSave(NamedTuple):
    save_id: str
    nbytes: int


def gc(
    path: Location, *, min_age: float = DEFAULT_MIN_AGE, dry_run: bool = False
) -> list[DeadSave]:
    """Remove abandoned and replaced saves under `path`, and return them.

    Args:
        min_age: leave a save that was written to in the last so many seconds.
        dry_run: only say what would go.
    """
    if not min_age >= 0:
        raise Error(Code.INVALID_ARGUMENT, f"min_age must not be negative, and is {min_age}")
    store = open_store(path)
    children = store.children()
    if children is None:
        require_root(store)
    _check_root(store)

    def is_old(entries: list[StoredObject]) -> bool:
        now = time.time()
        return not min_age or all(now - entry.modified >= min_age for entry in entries)

    dead = []
    for name in children or []:
        if keys.SAVE_ID.fullmatch(name):
            entries = written_in(store, name)
            if entries and is_old(entries) and _collect(store, name, entries, dry_run):
                dead.append(DeadSave(name, sum(entry.size for entry in entries)))
        elif keys.STAGED_METADATA.fullmatch(name) and not dry_run:
            staged = [entry for entry in store.entries(name) if entry.key == name]
            store.delete([entry.key for entry in staged if is_old(staged)])
    return dead


def written_in(store: Store, save_id: str) -> list[StoredObject]:  # GC-3
    """The objects of a save, without whatever else has been put among them."""
    return [
        entry
        for entry in store.entries(save_id)
        if keys.WRITTEN_IN_SAVE.fullmatch(entry.key, len(save_id) + 1)
    ]


def remove_save(store: Store, save_id: str) -> None:
    _remove(store, save_id, written_in(store, save_id))


def remove_replaced(store: Store, root: Root) -> None:
    """Remove the save that `root` named, if it is one: a root can name any folder (GC-3)."""
    manifest = read_if_present(store, keys.manifest(root.save_id))
    if manifest is None or sha256(manifest) != root.manifest_sha256:
        return
    entries = written_in(store, root.save_id)
    if not (deltas := deltas_on(store, root.save_id, entries)):
        _remove(store, root.save_id, entries)
    elif not all(map(is_link, deltas)):  # A chain finds the replaced save by itself.
        log.warning(
            "%s may be the base of %s, so the replaced save stays. Move each delta onto the new one"
            " with `rebase`, or name this path as its base to go on reading the old",
            *(store.location, list_some(deltas, 3)),
        )


def abandon(store: Store, save_id: str) -> None:
    """Remove a save that only the caller could commit, unless it may yet prove committed."""
    manifest = read_if_present(store, keys.manifest(save_id))
    seal = None if manifest is None else seal_of(manifest)
    if seal is None or _is_overtaken(store, save_id, seal.replaces):
        remove_save(store, save_id)


def _check_root(store: Store) -> None:  # GC-1
    """A damaged root would make the only good save look dead."""
    current = current_root(store)
    while current is not None:
        root = current[0]
        try:
            read_pinned(store, keys.manifest(root.save_id), root.manifest_sha256)
            return
        except Error as error:
            earlier, current = current, current_root(store)
            if current == earlier:  # So the save has not merely been replaced since.
                error.cause += "; the root may be damaged, so gc removes nothing"
                raise


def _collect(store: Store, save_id: str, entries: list[StoredObject], dry_run: bool) -> bool:
    """Only `entries`, listed before the verdict, may go: what came later has not been judged."""
    key = keys.manifest(save_id)
    manifest = read_if_present(store, key)
    others = [entry for entry in entries if entry.key != key]
    if manifest is None:
        root = current_root(store)
        if root is not None and root[0].save_id == save_id:  # GC-1
            return False
        if all(entry.key.count("/") == 1 for entry in entries):
            return False  # No rank wrote here. It may be another checkpoint, about to get its root.
        return dry_run or _bury(store, save_id, others)
    try:
        seal = seal_of(manifest)
    except Error:
        return False  # GC-3: not known to be ours.
    if seal is not None and (
        seal.save_id != save_id  # GC-2: someone's copy of a save, under another name.
        or not _is_overtaken(store, save_id, seal.replaces)
        or deltas_on(store, save_id, entries)
    ):
        return False
    if not dry_run:
        _remove(store, save_id, entries)
    return seal is not None or bool(others)


def _bury(store: Store, save_id: str, entries: list[StoredObject]) -> bool:  # GC-2
    """Remove a save that has no manifest, unless its commit gets there first."""
    key = keys.manifest(save_id)
    try:
        is_ours = store.create(key, TOMBSTONE)
    except Error as error:
        if getattr(error.__cause__, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
            raise
        if not _remove_arrays(store, save_id, entries):
            return False
        try:
            is_ours = store.create(key, TOMBSTONE)
        except Error:  # Others have taken the room. The documents wait for a later gc.
            return True
    if is_ours:
        store.flush()
        _remove(store, save_id, entries)  # GC-4: the tombstone stays, against a slow writer.
    return is_ours


def _remove_arrays(store: Store, save_id: str, entries: list[StoredObject]) -> bool:  # GC-2
    """With no room for a tombstone, shut out the commit by taking the arrays' metadata away.

    A commit looks for those after it has created the manifest. So if there is still no manifest
    once they are gone, no commit can succeed with these arrays.
    """
    in_arrays = [entry.key for entry in entries if entry.key.count("/") == 3]
    taken = {
        key: data
        for key in in_arrays
        if key.endswith(keys.METADATA) and (data := read_if_present(store, key)) is not None
    }
    store.delete(taken)
    manifest = read_if_present(store, keys.manifest(save_id))
    if manifest is not None and manifest != TOMBSTONE:
        for key, data in taken.items():
            store.create(key, data)
        store.flush()
        return False
    store.delete([key for key in in_arrays if f"{key.rpartition('/')[0]}/{keys.METADATA}" in taken])
    return True


def _is_overtaken(store: Store, save_id: str, replaces: str | None) -> bool:  # GC-1
    """Whether the root, read after the manifest, rules a save out for good.

    Where the root is gone, the save may be the only copy, and nothing has overtaken it.
    """
    current = current_root(store)
    if current is None or current[0].save_id == save_id:
        return False
    if replaces == sha256(current[1]):
        return False  # Its commit can still succeed.
    store.flush([keys.ROOT])  # COM-10: whoever swapped the root may have stopped before this.
    return True


def _remove(store: Store, save_id: str, entries: list[StoredObject]) -> None:  # GC-2
    """Parts go first and the manifest last, so that a save cut off halfway is known to be dead."""
    manifest = keys.manifest(save_id)
    others = [entry.key for entry in entries if entry.key != manifest]
    store.delete(sorted(others, key=lambda key: (key.count("/"), key)))
    if len(others) < len(entries):
        store.delete([manifest])
