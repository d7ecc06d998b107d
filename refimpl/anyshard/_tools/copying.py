"""Copy a checkpoint's very bytes, so that its digests, and the deltas that hold them, stay true."""

from __future__ import annotations

from contextlib import suppress

from anyshard import _limits
from anyshard._documents import keys
from anyshard._documents.manifest import TOMBSTONE, Root, sized_unlike
from anyshard._errors import Code, Error, list_some, log
from anyshard._options import BATCH_BYTES, Meter, Progress
from anyshard._read.documents import (
    current_root,
    is_save,
    read_if_present,
    read_pinned,
    unreadable_root,
)
from anyshard._read.save_reader import SaveReader
from anyshard._storage.locations import Location, open_store, relative_locator
from anyshard._storage.store import UPLOAD_BYTES, Store
from anyshard._threads import map_threads, thread_count
from anyshard._tools.verify import faults_of
from anyshard._write.commit import check_destination, publish
from anyshard._write.commit_checks import objects_of
from anyshard._write.dependents import leave_note, notes_in
from anyshard._write.garbage import remove_replaced, written_in

_UPLOADS_PER_OBJECT = 1000  # An upload's memory is five parts, and S3 takes 10,000.


def copy(
    source: Location,
    destination: Location,
    *,
    overwrite: bool = False,
    threads: int | None = None,
    fsync: bool = True,
    progress: Progress | None = None,
) -> str:
    """Copy a checkpoint between folders and buckets, and return its save id.

    The copy is read back and checked before its root is written, so it appears whole or not at
    all. Called again, it keeps what is already there and sound, and mends what is not.

    Args:
        overwrite: replace another checkpoint at `destination`. It stays whole until the copy is.
        threads, fsync, progress: as for `save`. The progress counts copying and checking.
    """
    reader = SaveReader(open_store(source))
    reader.look_for_newer_save()
    root, save_id = reader.root, reader.root.save_id
    manifest = read_pinned(reader.store, keys.manifest(save_id), root.manifest_sha256)
    sizes = objects_of(reader)
    upload_bytes = max(UPLOAD_BYTES, max(sizes.values()) // _UPLOADS_PER_OBJECT)
    store = open_store(destination, fsync=fsync, upload_bytes=upload_bytes)
    if relative_locator(store, reader.store) == ".":
        raise Error(Code.INVALID_ARGUMENT, "the destination is the source", file=store.location)
    old, old_bytes = _root_in_the_way(reader, store, manifest, overwrite)
    is_there = old == root
    _clear_way(store, save_id, manifest, is_committed=is_there)

    first = keys.declaration(save_id, reader.part(0).part.declaration)
    # So a store that cannot create, and could not commit, says so before the data.
    store.create(first, reader.store.read(first, _limits.DOCUMENT_BYTES))
    _transfer(reader, store, sizes, thread_count(threads), progress)
    store.flush()
    key = keys.manifest(save_id)
    if not store.create(key, manifest) and read_if_present(store, key) != manifest:  # COM-7
        raise _namesake(store, save_id)
    if not sizes.keys() <= {entry.key for entry in written_in(store, save_id)}:  # COM-7
        raise Error(Code.CONFLICT, "gc has removed some of the copy", file=store.location)
    store.flush()
    _keep_deltas_safe(reader, store)
    if not is_there:
        publish(store, sized_unlike(reader.root_bytes, old_bytes), old_bytes, overwrite)
    store.flush([keys.ROOT])
    with suppress(Error):  # The copy stands, and gc clears what is left.
        if old is not None and not is_there:
            remove_replaced(store, old)
        _report_others(reader.store)
    return save_id


def _root_in_the_way(
    reader: SaveReader, store: Store, manifest: bytes, overwrite: bool
) -> tuple[Root | None, bytes | None]:
    """A damaged one, beside an earlier copy of this save, comes as its bytes alone."""
    root, base = reader.root, reader.manifest.base
    has_ours = read_if_present(store, keys.manifest(root.save_id)) == manifest
    if has_ours and (damaged := unreadable_root(store)) is not None:
        return None, damaged
    old, old_bytes = current_root(store) or (None, None)
    if old is not None and old != root:
        if old.manifest_sha256 == root.manifest_sha256 or (
            has_ours and old.save_id == root.save_id
        ):
            return None, old_bytes
        if old.save_id == root.save_id:
            raise _namesake(store, root.save_id)
        if base is not None and base.manifest_sha256 == old.manifest_sha256:
            cause = "a delta cannot replace its own base"
            raise Error(Code.INVALID_ARGUMENT, cause, file=store.location)
    check_destination(store, overwrite=overwrite, own=root.save_id)
    return old, old_bytes


def _clear_way(store: Store, save_id: str, manifest: bytes, *, is_committed: bool) -> None:
    """Remove a damaged manifest of ours, or the tombstone of an earlier try that gc has cleared."""
    key = keys.manifest(save_id)
    found = read_if_present(store, key)
    if found is None or found == manifest:
        return
    if found == TOMBSTONE and len(written_in(store, save_id)) > 1:
        cause = "gc is removing an earlier try; let it finish, or run it again, and then copy"
        raise Error(Code.CONFLICT, cause, file=store.location)
    if not (is_committed or found == TOMBSTONE or manifest.startswith(found)):
        raise _namesake(store, save_id)
    store.delete([key])


def _transfer(
    reader: SaveReader, store: Store, sizes: dict[str, int], threads: int, progress: Progress | None
) -> None:
    total = 2 * sum(sizes.values())
    # Compressed chunks count for more when they are checked, and mending goes over some twice.
    meter = Meter(progress and (lambda done, _: progress(min(done, total - 1), total)))
    there = {entry.key: entry.size for entry in written_in(store, reader.root.save_id)}
    taken_on_trust = {store.locate(key): key for key in sizes if there.get(key) == sizes[key]}

    def send(key: str) -> None:
        if store.locate(key) in taken_on_trust:
            store.adopt(key)
            meter.advance(sizes[key])
            return
        if key in there:
            store.delete([key])
        window = memoryview(bytearray(min(sizes[key], BATCH_BYTES)))
        with store.write(key) as append:
            for at in range(0, sizes[key], BATCH_BYTES):
                reader.store.read_into(key, at, [data := window[: sizes[key] - at]])
                append([data])
                meter.advance(len(data))

    def send_all(some: list[str]) -> None:
        small = [key for key in some if sizes[key] <= _limits.SMALL_DOCUMENT_BYTES]
        map_threads(send, small, max(threads, store.lookups, reader.store.lookups))
        map_threads(send, sorted({*some} - {*small}), threads)

    send_all(list(sizes))
    while faults := faults_of(reader.as_if_in(store), threads, meter):
        files = taken_on_trust.keys() & {str(fault.file) for fault in faults}
        again = [taken_on_trust.pop(file) for file in files]
        if not again:
            fault = (faults_of(reader, threads, Meter()) or faults)[0]
            fault.cause += "; the copy is not committed"
            raise fault
        send_all(again)
    if progress:
        progress(total, total)


def _keep_deltas_safe(reader: SaveReader, store: Store) -> None:
    """A base's notes go with it, for deltas that are copied alike. A delta tells its new base."""
    for key in notes_in(reader):
        store.create(key, reader.store.read(key, _limits.SMALL_DOCUMENT_BYTES))
    store.flush()
    try:
        if base := reader.as_if_in(store).base():
            leave_note(base, store)
    except Error as error:
        log.warning("the copy is a delta, and its base is not copied with it: %s", error)


def _report_others(source: Store) -> None:
    names = [name for name in source.children() or [] if name != keys.ROOT and name[0] != "."]
    saves = {name for name in names if keys.NEW_SAVE_ID.fullmatch(name) or is_save(source, name)}
    if others := [name for name in names if name not in saves]:
        log.warning("%s also holds %s; not copied", source.location, list_some(others))


def _namesake(store: Store, save_id: str) -> Error:
    cause = f"it holds another save with the id {save_id}; copy to an empty place"
    return Error(Code.CONFLICT, cause, file=store.location)
