"""Saving a step again where its root is damaged."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from anyshard._documents import keys
from anyshard._errors import Error, log
from anyshard._read.documents import is_save, unreadable_root
from anyshard._storage.store import Store


@contextmanager
def without_damaged_root(store: Store, step: int) -> Iterator[None]:
    """No commit replaces a root that it cannot read (COM-8), so that one is taken away.

    It comes back after a failure, or a resume would pass over the step.
    """
    if (damaged := _damaged_root(store)) is not None:
        log.warning("step %d has a damaged root, and is being replaced", step)
        store.delete([keys.ROOT])
        store.flush()
    try:
        yield
    except BaseException:
        if damaged is not None:
            with suppress(Error):
                store.create(keys.ROOT, damaged)
        raise


def _damaged_root(store: Store) -> bytes | None:
    """Only beside a save of ours, and never another tool's Zarr document."""
    data = unreadable_root(store)
    is_ours = data is not None and any(is_save(store, name) for name in store.children() or [])
    return data if is_ours else None
