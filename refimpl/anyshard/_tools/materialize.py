"""Make a delta stand alone."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import islice
from typing import Unpack

from anyshard._documents.catalog import Catalog, TensorInfo, everywhere
from anyshard._errors import Code, Error
from anyshard._layout.layout import Layout
from anyshard._layout.steps import Member
from anyshard._options import DEFAULT_MAX_MEMORY, WriteOptions, listing_options
from anyshard._read.save_reader import SaveReader
from anyshard._storage.locations import Location, open_store, relative_locator
from anyshard._storage.store import Store
from anyshard._tools.reshard.relayout import Resize, relayout
from anyshard._tools.rewrite import Conversion, settings_for


@listing_options(WriteOptions)
def materialize(
    source: Location,
    destination: Location,
    *,
    base: Location | None = None,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    overwrite: bool = False,
    **options: Unpack[WriteOptions],
) -> str:
    """Write a delta again with all that it takes from its bases, and return the save id.

    An inherited tensor keeps the base's layout, resized to the delta's world size. Where that would
    take a choice (several axes, owners, explicit sizes), it is listed as replicated instead, which
    changes neither its size on disk nor the layouts that it loads into.

    Args:
        base: where the base is, if it has moved.
        max_memory: the most to hold in data buffers, however large a tensor is.
    """
    reader = SaveReader(open_store(source), base=base)
    settings = settings_for(reader, options)
    store = open_store(destination, fsync=settings.fsync)
    conversion = Conversion(reader, standing_alone(reader, store), settings, max_memory)
    return conversion.write(store, overwrite=overwrite, progress=options.get("progress"))


def standing_alone(delta: SaveReader, store: Store) -> Catalog:
    """Its catalog, with a layout over its ranks for each inherited tensor, for `store`."""
    for base in islice(delta.chain(), 1, None):
        if relative_locator(store, base.store) == ".":
            cause = "this is the delta's base, which other deltas may need"
            raise Error(Code.INVALID_ARGUMENT, cause, file=store.location)
    tensors, size = dict(delta.catalog.tensors), delta.catalog.world_size
    alike: defaultdict[tuple[int, object], dict[str, TensorInfo]] = defaultdict(dict)
    for name, info in delta.catalog.tensors.items():
        if info.layout is None:
            tensors[name], stored = replace(info, layout=everywhere(size)), delta.layers(name)[0]
            if isinstance(layout := stored.catalog.tensors[name].layout, Layout):
                buffers = [step.buffer for step in layout.steps if isinstance(step, Member)]
                kind = stored.catalog.world_size, buffers[0] if buffers else layout
                alike[kind][name] = replace(info, layout=layout)
    for (saved_size, _), group in alike.items():
        try:
            tensors |= relayout(Catalog(saved_size, group), Resize(size)).tensors
        except Error as error:
            if error.code not in (Code.RESIZE_REFUSED, Code.INVALID_LAYOUT):
                raise
    return replace(delta.catalog, tensors=tensors)
