"""Find the base of a delta, and check that it is the right one (READ-4, READ-8)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from anyshard._errors import Code, Error, option
from anyshard._read.other_saves import kept_save
from anyshard._storage.locations import Location, follow_locator, open_store

if TYPE_CHECKING:
    from anyshard._read.save_reader import SaveReader


def open_base(delta: SaveReader, given: Location | None) -> SaveReader:
    link = delta.manifest.base
    assert link is not None
    location = given or (link.locator and follow_locator(delta.store, link.locator))
    if not location and link.depth:
        raise _mismatch(delta, "it is a link of a chain, and does not say where its base is")
    if not location:
        raise _mismatch(
            delta, "it is a delta, and needs " + option("base") + " to say where its base is"
        )
    store, opened = open_store(location), type(delta)
    try:
        base = opened(store)
    except Error as error:
        if error.code not in (Code.NOT_FOUND, Code.NOT_A_CHECKPOINT):
            raise
        advice = "" if link.depth else "; give it as " + option("base")
        raise _mismatch(delta, f"its base is not at {store.location}" + advice) from None
    if base.root.manifest_sha256 != link.manifest_sha256:
        kept = kept_save(store, base.root, link.manifest_sha256)
        if kept is None:
            cause = f"{store.location} is not the base that it was saved against"
            advice = "; if its tensors are the same, `rebase` moves the delta onto it"
        else:
            cause = f"its base at {store.location} has been replaced"
            advice = ". To read the replaced save, which is still there, give that path as "
            advice += option("base") + "; `rebase` moves the delta onto the new one"
        if kept is None or not (given or link.depth):  # No one can name each base of a chain.
            raise _mismatch(delta, cause + ("" if link.depth else advice))
        base = opened(store, root=kept)
    if link.depth is None and base.manifest.base is not None:  # MOD-8
        raise _mismatch(delta, f"its base, {store.location}, is a delta too")
    if delta.manifest.depth != base.manifest.depth + 1:  # MOD-14
        cause = f"its depth is {link.depth}, and that of its base, {store.location}, is"
        raise _mismatch(delta, f"{cause} {base.manifest.depth}")
    delta.manifest.check_supplied_by(base.catalog, delta.store.location)
    return base


def _mismatch(delta: SaveReader, cause: str) -> Error:
    return Error(Code.BASE_MISMATCH, cause, file=delta.store.location)
