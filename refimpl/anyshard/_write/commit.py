"""The commit: the manifest, created once, and then the root, swapped conditionally."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from anyshard._documents import keys
from anyshard._documents.catalog import check_catalog
from anyshard._documents.envelope import parsing, sha256
from anyshard._documents.manifest import BASE, PATCH, Manifest, Root, seal_of, sized_unlike
from anyshard._errors import Advice, Code, Error, Hint, advise, list_some, option
from anyshard._read.documents import current_root, is_save, read_if_present, read_pinned
from anyshard._storage.locations import Location, is_url, open_store
from anyshard._storage.overlap import Lookup, ask_together
from anyshard._storage.store import Store
from anyshard._write.commit_checks import assemble
from anyshard._write.delta import Inheritance, inherit_from
from anyshard._write.garbage import abandon, remove_replaced, written_in
from anyshard._write.part_writer import Receipt

_OVERWRITE = "pass " + option("overwrite", True)
_ADVICE = {Hint.REPLICAS_DIFFER: "give it a layout, save it in rank_values, or name a source_rank"}


def commit(
    path: Location,
    *,
    save_id: str,
    receipts: Iterable[Receipt] | None = None,
    base: Location | None = None,
    inherit: Iterable[str] | None = None,
    overwrite: bool = False,
    fsync: bool = True,
) -> None:
    """Check that the parts of a save are complete and agree, then publish them atomically.

    Calling it again for the same save is harmless, and finishes a commit that stopped short.

    Args:
        receipts: what each rank's `save_part` returned. No other parts are then accepted.
        base: a checkpoint that supplies the tensors which this one does not store.
        inherit: which tensors it supplies. By default, all but optimizer state and gradients.
        overwrite: replace the checkpoint at `path`. It stays whole until the new one is.
    """
    keys.check_save_id(save_id)
    store = open_store(path, fsync=fsync)
    given = None if receipts is None else list(receipts)
    inheritance = inherit_from(base, inherit, store, may_patch=True)
    commit_save(store, save_id, given, inheritance, overwrite=overwrite)


def commit_save(
    store: Store,
    save_id: str,
    receipts: Sequence[Receipt] | None,
    inheritance: Inheritance | None,
    *,
    overwrite: bool,
    advice: Advice = _ADVICE,
) -> None:
    key = keys.manifest(save_id)
    # These only read. Whatever changes after any of them, the steps of COM-7 notice.
    in_place, sealed = Lookup(current_root, store), Lookup(read_if_present, store, key)
    assembly = Lookup(assemble, store, save_id, receipts)
    ask_together(store, [in_place, sealed, assembly])
    old, old_bytes = in_place.answer() or (None, None)
    is_committed = old is not None and old.save_id == save_id
    if old is not None and not is_committed and not overwrite:  # COM-8
        raise _occupied(store)

    replaces, earlier = old_bytes and sha256(old_bytes), sealed.answer()
    if is_committed and earlier is None:  # A rival commit of it may lie between the two reads.
        earlier = read_if_present(store, key)
    if earlier is not None:  # COM-9
        with parsing(store.locate(key)):
            if (seal := seal_of(earlier)) is None:
                raise _lost(store, f"gc has removed save {save_id}")
            if not is_committed and seal.replaces != replaces:
                raise _lost(store, f"another save was committed ahead of {save_id}")
            replaces = seal.replaces

    try:
        catalog, part_digests, features, patched, objects = assembly.answer()
    except Error as error:
        advise(error, advice)
        raise
    if inheritance is not None:
        inheritance = inheritance.for_patches() if PATCH in features else inheritance.for_delta()
        catalog, features = inheritance.added_to(catalog), features | {BASE}
    elif PATCH in features:  # COM-15
        cause = "its parts are patches, so the commit needs " + option("base")
        raise Error(Code.INVALID_ARGUMENT, cause, file=store.locate(save_id))
    check_catalog(catalog)  # COM-11
    base = inheritance.base if inheritance else None
    ours = Manifest(save_id, catalog, part_digests, replaces or None, base, patched)
    if inheritance is not None and not is_committed:
        inheritance.secure(store, ours)
    if old is not None and is_committed:  # COM-9: it changes nothing, so it cannot mend this.
        read_pinned(store, key, old.manifest_sha256)
    manifest = _claim(store, ours, features)
    present = written_in(store, save_id)
    if not objects <= {entry.key for entry in present}:  # COM-7
        raise _lost(store, f"gc has removed save {save_id}")  # And its tombstone, meanwhile.
    # Without its receipt, a rank may have stopped just before it made its part durable.
    store.flush(() if receipts else [keys.part(save_id, rank) for rank in range(len(part_digests))])

    if not is_committed:
        root = Root.of(save_id, sha256(manifest), features).encode()
        publish(store, sized_unlike(root, old_bytes), old_bytes, overwrite)
    store.flush([keys.ROOT])
    with suppress(Error):  # The commit stands, and gc clears what is left.
        if old is not None and not is_committed:  # COM-10
            remove_replaced(store, old)
        # Arrays that no part names: a rank's earlier try left them, or a later one is in vain.
        if strays := [e.key for e in present if e.key not in objects and e.key.count("/") == 3]:
            store.delete(strays)


def check_destination(store: Store, *, overwrite: bool, own: str | None = None) -> None:
    """Refuse, before any work is done, a place that is taken by anything but the save `own`."""
    in_place, listed = Lookup(current_root, store), Lookup(_strangers, store)
    ask_together(store, [] if overwrite else [in_place, listed])
    if (current := in_place.answer()) is not None:
        if not overwrite and current[0].save_id != own:
            raise _occupied(store)
    elif not overwrite and (strangers := [name for name in listed.answer() if name != own]):
        shown = list_some(strangers, 3)
        cause = f"the folder holds other files ({shown}); " + _OVERWRITE + " to save beside them"
        raise Error(Code.EXISTS, cause, file=store.location)


@contextmanager
def new_save(store: Store, *, overwrite: bool) -> Iterator[str]:
    """A save id for a writer that is alone with it, and so can clear up after a failure."""
    check_destination(store, overwrite=overwrite)
    save_id = keys.new_save_id()
    was_absent = not is_url(store.location) and store.children() is None  # A bucket has no folders.
    try:
        yield save_id
    except BaseException:
        with suppress(Error):
            abandon(store, save_id)
            if was_absent:
                store.remove_if_empty()
        raise


def publish(store: Store, root: bytes, old: bytes | None, overwrite: bool) -> None:  # COM-7
    done = store.create(keys.ROOT, root) if old is None else store.swap(keys.ROOT, old, root)
    if not done and read_if_present(store, keys.ROOT) != root:
        raise _lost(store, "another save was committed first") if overwrite else _occupied(store)


def _claim(store: Store, manifest: Manifest, features: frozenset[str]) -> bytes:  # COM-7, COM-9
    """Create the manifest, or take on one that says the same. Returns the bytes that are stored."""
    key, ours = keys.manifest(manifest.save_id), manifest.encode()
    if store.create(key, ours) or (theirs := read_if_present(store, key)) == ours:
        return ours
    with suppress(Error):
        root = Root.of(manifest.save_id, "", features)
        if theirs and Manifest.parse(theirs, root).says_the_same_as(manifest):
            return theirs
    raise _lost(store, f"gc or a different commit has claimed save {manifest.save_id}")


def _strangers(store: Store) -> list[str]:
    return [
        name
        for name in store.children() or []
        if not (name.startswith(".") or keys.NEW_SAVE_ID.fullmatch(name) or is_save(store, name))
        and name != keys.ROOT  # It has only just been committed, and the commit will say so.
    ]


def _occupied(store: Store) -> Error:
    return Error(
        Code.EXISTS,
        "a checkpoint is already here; " + _OVERWRITE + " to replace it",
        file=store.location,
    )


def _lost(store: Store, cause: str) -> Error:
    return Error(Code.CONFLICT, cause, file=store.location)
