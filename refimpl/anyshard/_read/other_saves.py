"""The saves that lie beside the one which the root names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from anyshard._documents import keys
from anyshard._documents.envelope import sha256
from anyshard._documents.manifest import TOMBSTONE, Root, features_for
from anyshard._errors import Error, log
from anyshard._read.documents import read_if_present
from anyshard._storage.store import Store


def kept_save(store: Store, root: Root, manifest_sha256: str) -> Root | None:
    """A root for a save that an overwrite has left in place, since deltas need it."""
    for save_id, manifest in _manifests(store, root):
        if sha256(manifest) == manifest_sha256:
            return Root.of(save_id, manifest_sha256, features_for(manifest))
    return None


def warn_of_newer_save(store: Store, root: Root, root_bytes: bytes) -> None:
    """A tool that syncs folders may bring a new save and pass over the root that names it."""
    with suppress(Error):
        for save_id, manifest in _manifests(store, root):
            began, ours = keys.time_of(save_id), keys.time_of(root.save_id)
            if sha256(root_bytes).encode() in manifest or (ours and began > ours):
                _warn_once(store.location, root.save_id, save_id)


def _manifests(store: Store, root: Root) -> Iterator[tuple[str, bytes]]:
    for name in store.names():
        if name != root.save_id and keys.SAVE_ID.fullmatch(name):
            manifest = read_if_present(store, keys.manifest(name))
            if manifest and manifest != TOMBSTONE and b'"manifest"' in manifest:
                yield name, manifest


@lru_cache(maxsize=64)
def _warn_once(location: str, ours: str, newer: str) -> None:
    log.warning(
        "%s: reading save %s, but the newer save %s lies beside it. Either a commit has not"
        " finished, or a copy skipped %s; `anyshard copy` never does",
        *(location, ours, newer, keys.ROOT),
    )
