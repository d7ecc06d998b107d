"""Fetch documents from a store, each checked against the digest that leads to it."""

from __future__ import annotations

from anyshard import _limits
from anyshard._documents import keys
from anyshard._documents.envelope import check_digest, parsing
from anyshard._documents.manifest import TOMBSTONE, Declaration, Root
from anyshard._errors import Code, Error, blame, list_some
from anyshard._storage.store import Store, StoredObject


def read_if_present(store: Store, key: str, limit: int = _limits.DOCUMENT_BYTES) -> bytes | None:
    try:
        return store.read(key, limit)
    except Error as error:
        if error.code != Code.MISSING_OBJECT:
            raise
    return None


def read_pinned(store: Store, key: str, digest: str, limit: int = _limits.DOCUMENT_BYTES) -> bytes:
    data = store.read(key, limit)
    with blame(file=store.locate(key)):
        check_digest(data, digest)
    return data


def read_declaration(store: Store, save_id: str, digest: str) -> Declaration:
    key = keys.declaration(save_id, digest)
    with parsing(store.locate(key)):
        return Declaration.parse(read_pinned(store, key, digest))


def has_root(store: Store) -> bool:
    """Whether it is sound or not."""
    return read_if_present(store, keys.ROOT) is not None


def current_root(store: Store) -> tuple[Root, bytes] | None:
    """The committed root with its bytes, or None where nothing is committed."""
    data = read_if_present(store, keys.ROOT, _limits.SMALL_DOCUMENT_BYTES)
    if data is None:
        return None
    with parsing(store.locate(keys.ROOT)):
        return Root.parse(data), data


def unreadable_root(store: Store) -> bytes | None:
    """The bytes in the root's place, if they are no root, nor another tool's Zarr document."""
    data = read_if_present(store, keys.ROOT, _limits.SMALL_DOCUMENT_BYTES)
    try:
        if data is not None:
            Root.parse(data)
    except Error as error:
        is_zarr = data and b'"node_type"' in data and b'"manifest_sha256"' not in data
        if error.code == Code.INVALID_DOCUMENT or (
            error.code == Code.NOT_A_CHECKPOINT and not is_zarr
        ):
            return data
    return None


def require_root(store: Store) -> tuple[Root, bytes]:
    if current := current_root(store):
        return current
    children = store.children()
    if children is None:
        raise Error(Code.NOT_FOUND, "there is nothing at this path", file=store.location)
    if saves := [name for name in children if is_save(store, name)]:  # CORE-1
        cause = f"it holds the save {list_some(saves)}, but none was committed"
    else:
        cause = f"not an anyshard checkpoint: it has no {keys.ROOT}"
    raise Error(Code.NOT_A_CHECKPOINT, cause, file=store.location)


def is_save(store: Store, name: str) -> bool:
    """Whether the folder `name` holds a rank's files, or the tombstone that gc left of them."""

    def is_telling(entry: StoredObject) -> bool:
        if entry.key == keys.manifest(name):
            return entry.size == len(TOMBSTONE) and read_if_present(store, entry.key) == TOMBSTONE
        key = entry.key.removeprefix(f"{name}/")
        return "/" in key and bool(keys.WRITTEN_IN_SAVE.fullmatch(key))

    return bool(keys.SAVE_ID.fullmatch(name)) and any(map(is_telling, store.entries(name)))
