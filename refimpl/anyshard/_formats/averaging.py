"""Average the weights of checkpoints in any formats and layouts."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from anyshard._documents import tags
from anyshard._documents.catalog import Catalog, TensorInfo, everywhere
from anyshard._documents.conventions import ACCUMULATION, QUANTIZED
from anyshard._documents.values import same
from anyshard._errors import Code, Error, option
from anyshard._formats.importing.request import Request
from anyshard._formats.registry import open_any
from anyshard._options import (
    DEFAULT_MAX_MEMORY,
    WriteOptions,
    WriteSettings,
    listing_options,
    parse_size,
)
from anyshard._sources.averaged import Addend, AveragedSource, is_extra_state
from anyshard._sources.problems import refused
from anyshard._sources.selection import WEIGHT_ROLES
from anyshard._sources.source import Source
from anyshard._state.trees import decode_tree
from anyshard._storage.locations import Location, open_store
from anyshard._storage.versions import FileVersions
from anyshard._tools.rewrite import Conversion
from anyshard._write.commit import check_destination


@listing_options(WriteOptions)
def average(
    sources: Iterable[Location],
    destination: Location,
    *,
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    overwrite: bool = False,
    **options: Unpack[WriteOptions],
) -> str:
    """Write the mean of several checkpoints' weights, and return the save id.

    Float parameters and buffers are summed in float64 or wider, and rounded once. Quantized weights
    must be the same in all. Counters, masks, layouts and values are those of the last source.
    Optimizer state, gradients, other tensors and per-rank values are left out.

    Args:
        sources: two or more checkpoints, or anything that `import_checkpoint` reads.
    """
    locations = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if len(locations) < 2:
        raise refused(f"an average takes two sources or more, not {len(locations)}")
    settings, versions = WriteSettings.of(options), FileVersions()
    check_destination(store := open_store(destination, fsync=settings.fsync), overwrite=overwrite)
    request = Request(
        parse_size(max_memory, option("max_memory")), needs_state=False, weights_only=True
    )
    opened = [(open_store(at).location, open_any(at, None, versions, request)) for at in locations]
    catalog = _catalog_of([source for _, source in opened])
    if not catalog.tensors:
        raise _unlike("it has no parameters or buffers", None, opened[-1][0])
    addends = [
        Addend(path, source, _counterparts(catalog, opened[-1][0], source.catalog, path))
        for path, source in opened
    ]
    conversion = Conversion(AveragedSource(addends, catalog), catalog, settings, max_memory)
    progress = options.get("progress")
    return conversion.write(
        store, overwrite=overwrite, progress=progress, confirm=versions.check_all
    )


def _catalog_of(sources: Sequence[Source]) -> Catalog:
    last = sources[-1].catalog
    tensors = {
        name: replace(
            info,
            layout=info.layout or everywhere(last.world_size),
            attributes={k: v for k, v in info.attributes.items() if k != tags.PER_RANK_ATTRIBUTE},
        )
        for name, info in last.tensors.items()
        if info.role in WEIGHT_ROLES or (is_extra_state(info) and info.role == "other")
    }
    values = {
        name: value
        for name, value in last.values.items()
        if name != ACCUMULATION and _tensors_in(value) <= tensors.keys()
    }
    for source in sources:  # A job's own saves may lack the config that its first folder had.
        if tags.HUGGINGFACE_FILES in source.catalog.values:
            values[tags.HUGGINGFACE_FILES] = source.catalog.values[tags.HUGGINGFACE_FILES]
    return Catalog(last.world_size, tensors, values=values)


def _tensors_in(value: Any) -> set[str]:
    found: list[Any] = []
    decode_tree(value, lambda _, leaf: found.append(tags.tag_of(leaf)))
    return {str(name) for kind, name in filter(None, found) if kind == tags.STORED_TENSOR}


def _counterparts(wanted: Catalog, last: str, own: Catalog, path: str) -> Mapping[str, TensorInfo]:
    """A tied tensor may be there under any of its names."""
    found: dict[str, TensorInfo] = {}
    for name, info in wanted.tensors.items():
        other = next(filter(None, map(own.find, (name, *info.aliases))), None)
        if is_extra_state(info):  # It is read from the last source alone.
            found[name] = info
            continue
        if other is None:
            raise _unlike(f"it is not here, though it is in {last}", name, path)
        if (other.shape, other.dtype) != (info.shape, info.dtype):
            cause = f"it is {other.dtype} {other.shape} here, and {info.dtype} {info.shape} in"
            raise _unlike(f"{cause} {last}", name, path)
        if not same(other.attributes.get(QUANTIZED), info.attributes.get(QUANTIZED)):
            raise _unlike(f"it is not quantized here as it is in {last}", name, path)
        found[name] = other
    used = {info.name for info in found.values()}
    for name, info in own.tensors.items():
        if info.role in WEIGHT_ROLES and name not in used and not is_extra_state(info):
            there = "tied to another" if wanted.find(name) else "not"
            raise _unlike(f"it is a tensor here, and {there} in {last}", name, path)
    return found


def _unlike(cause: str, tensor: str | None, path: str) -> Error:
    return Error(Code.INVALID_ARGUMENT, cause, tensor=tensor, file=path)
