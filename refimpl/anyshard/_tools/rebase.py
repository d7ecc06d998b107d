"""Move a delta onto another base that has the same content."""

from __future__ import annotations

from dataclasses import replace
from typing import Unpack

from anyshard._errors import Code, Error, option
from anyshard._options import DEFAULT_MAX_MEMORY, WriteOptions, WriteSettings, listing_options
from anyshard._read.save_reader import SaveReader
from anyshard._sources.adapted import AdaptedSource
from anyshard._storage.locations import Location, follow_locator, open_store
from anyshard._tools.diff import compare
from anyshard._tools.rewrite import Conversion
from anyshard._write.delta import Inheritance, open_as_base


@listing_options(WriteOptions)
def rebase(
    delta: Location,
    new_base: Location,
    *,
    base: Location | None = None,
    unchecked: bool = False,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    **options: Unpack[WriteOptions],
) -> str:
    """Write a delta again in its place, on a base that was resharded or imported anew.

    Every tensor that it inherits must have the same bits in both bases. Returns the save id.

    Args:
        base: where the present base is, if it has moved.
        unchecked: take your word for the bits, because the present base is gone.
        max_memory: the most to hold in data buffers while it writes.
    """
    settings = WriteSettings.of(options)
    store = open_store(delta, fsync=settings.fsync)
    reader, new = SaveReader(store), open_as_base(new_base)
    if reader.manifest.base is None:
        raise Error(Code.INVALID_ARGUMENT, "it is not a delta", file=store.location)
    if reader.has_patches:
        cause = "it is part of a chain of patches, which cannot be moved; materialize it"
        raise Error(Code.INVALID_ARGUMENT, cause, file=store.location)
    inherited = tuple(info for info in reader.catalog.tensors.values() if info.layout is None)
    inheritance = Inheritance.of(new, store, inherited)
    reader.manifest.check_supplied_by(new.catalog, store.location)
    if not unchecked and new.root.manifest_sha256 != reader.manifest.base.manifest_sha256:
        locator = reader.manifest.base.locator
        _check_equal(reader, base or (locator and follow_locator(store, locator)), new, settings)
    conversion = Conversion(reader, reader.catalog, settings, max_memory)
    progress = options.get("progress")
    return conversion.write(store, overwrite=True, inheritance=inheritance, progress=progress)


def _check_equal(
    delta: SaveReader, base: Location | None, new: SaveReader, settings: WriteSettings
) -> None:
    try:
        old = SaveReader(delta.store, base=base, root=delta.root).base()
    except Error as error:
        error.cause += ". If it is gone, and you know the two to be equal, pass "
        error.cause += option("unchecked", True)
        raise
    assert old is not None
    inherited = {name: info for name, info in delta.catalog.tensors.items() if info.layout is None}
    catalog = replace(delta.catalog, tensors=inherited)
    one, other = (AdaptedSource(each, catalog, each.catalog.tensors) for each in (old, new))
    for found in compare(one, other, tensors_only=True, threads=settings.threads, progress=None):
        cause = f"it is not as in {old.store.location}: {found.detail}"
        raise Error(Code.BASE_MISMATCH, cause, tensor=found.name, file=new.store.location)
