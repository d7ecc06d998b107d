"""Make a delta stand alone."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Unpack

from anyshard._documents.catalog import Catalog, TensorInfo, everywhere
from anyshard._errors import Code, Error
from anyshard._layout.layout import Layout
from anyshard._layout.steps import Member
from anyshard._options import DEFAULT_MAX_MEMORY, WriteOptions, WriteSettings, listing_options
from anyshard._read.save_reader import SaveReader
from anyshard._storage.locations import Location, open_store, relative_locator
from anyshard._tools.reshard.relayout import Resize, relayout
from anyshard._tools.rewrite import Conversion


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
    """Write a delta again with all that it takes from its base, and return the save id.

    An inherited tensor keeps the base's layout, resized to the delta's world size. Where that would
    take a choice (several axes, owners, explicit sizes), it is listed as replicated instead, which
    changes neither its size on disk nor the layouts that it loads into.

    Args:
        base: where the base is, if it has moved.
        max_memory: the most to hold in data buffers, however large a tensor is.
    """
    settings = WriteSettings.of(options)
    reader = SaveReader(open_store(source), base=base)
    store = open_store(destination, fsync=settings.fsync)
    catalog = reader.catalog
    if (base_reader := reader.base()) is not None:
        if relative_locator(store, base_reader.store) == ".":
            cause = "this is the delta's base, which other deltas may need"
            raise Error(Code.INVALID_ARGUMENT, cause, file=store.location)
        inherited = _laid_out(catalog, base_reader.catalog)
        catalog = replace(catalog, tensors={**catalog.tensors, **inherited})
    conversion = Conversion(reader, catalog, settings, max_memory)
    return conversion.write(store, overwrite=overwrite, progress=options.get("progress"))


def _laid_out(delta: Catalog, base: Catalog) -> dict[str, TensorInfo]:
    """The inherited tensors, each with a layout over the delta's ranks."""
    tensors, replicated = {}, everywhere(delta.world_size)
    alike: defaultdict[object, dict[str, TensorInfo]] = defaultdict(dict)
    for name, info in delta.tensors.items():
        if info.layout is None:
            tensors[name] = replace(info, layout=replicated)
            if isinstance(layout := base.tensors[name].layout, Layout):
                buffers = [step.buffer for step in layout.steps if isinstance(step, Member)]
                alike[buffers[0] if buffers else layout][name] = replace(info, layout=layout)
    for group in alike.values():
        try:
            tensors |= relayout(Catalog(base.world_size, group), Resize(delta.world_size)).tensors
        except Error as error:
            if error.code not in (Code.RESIZE_REFUSED, Code.INVALID_LAYOUT):
                raise
    return tensors
