"""inspect: what a checkpoint holds. Only --stats reads tensor data."""

from __future__ import annotations

import json
import reprlib
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext

import click

from anyshard._cli.flags import base_option, json_option, threads_option
from anyshard._cli.folding import tensor_table
from anyshard._cli.notation import axes_text, shape_text
from anyshard._cli.ownership import OwnershipMap
from anyshard._cli.rank_bytes import rank_table
from anyshard._cli.stats import stats_json, stats_table
from anyshard._cli.svg_map import as_svg
from anyshard._cli.terminal import counted, progress_bar, say, size_text, table
from anyshard._cli.text_map import as_text
from anyshard._documents.catalog import ROLES, Catalog
from anyshard._documents.contents import encode_catalog
from anyshard._documents.envelope import Object
from anyshard._dtypes import Array, name_of
from anyshard._errors import list_some
from anyshard._formats.registry import foreign_format, is_foreign, open_foreign
from anyshard._layout.layout import Layout
from anyshard._read.save_reader import SaveReader
from anyshard._sources.source import Source
from anyshard._storage.locations import open_store
from anyshard._threads import thread_count
from anyshard._tools.statistics import measure

_UNCHECKED = "none over its tensors, so a changed byte can go unnoticed"


@click.command()
@click.argument("path")
@click.option("--ranks", "by_rank", is_flag=True, help="Show the bytes that each rank stores.")
@click.option("--map", "mapped", metavar="TENSOR", help="Draw which rank stores which elements.")
@click.option("--svg", is_flag=True, help="With --map: print the drawing as SVG.")
@click.option(
    "--stats", is_flag=True, help="Read every tensor, for its norm, range, NaNs and infinities."
)
@click.option(
    "--all", "unfolded", is_flag=True, help="Fold nothing: a line for every tensor, rank or piece."
)
@base_option
@threads_option
@json_option
def inspect(
    path: str,
    by_rank: bool,
    mapped: str | None,
    svg: bool,
    stats: bool,
    unfolded: bool,
    base: str | None,
    threads: int | None,
    as_json: bool,
) -> None:
    """Show a checkpoint's tensors, layouts and values.

    PATH is a checkpoint, or anything that `anyshard import` reads.
    """
    if svg and mapped is None:
        raise click.UsageError("--svg needs --map TENSOR")
    if by_rank + (as_json or stats) + (mapped is not None) > 1:
        raise click.UsageError("give only one of --ranks, --map and --json or --stats")
    source, head, identity = _opened(path, base)
    if mapped is not None:
        ownership = OwnershipMap.of(source, mapped, open_store(path).location)
        click.echo(as_svg(ownership) if svg else as_text(ownership, unfolded=unfolded))
        return
    if by_rank:
        say(rank_table(source, unfolded=unfolded))
        return
    with progress_bar("inspect") if stats else nullcontext() as progress:
        measured = measure(source, thread_count(threads), progress) if stats else {}
    if as_json:
        tail = {"stats": stats_json(measured)} if stats else {}
        click.echo(json.dumps(head | encode_catalog(source.catalog) | tail))
        return
    say(table([*identity, *_summary(source.catalog)]))
    if measured:
        say("\n" + stats_table(source.catalog, measured))
    elif tensors := source.catalog.tensors.values():
        say("\n" + tensor_table(tensors, unfolded=unfolded))


def _opened(path: str, base: str | None) -> tuple[Source, Object, list[tuple[str, str]]]:
    """With what it is, for JSON and for the table."""
    if not is_foreign(path):
        reader = SaveReader(open_store(path), base=base)
        root, link = reader.root, reader.manifest.base
        head: Object = {
            "id": root.save_id,
            "version": root.version,
            "features": sorted(root.features),
        }
        base_of_it = link and {k: v for k, v in vars(link).items() if v or k != "depth"}
        head |= {"patched": sorted(reader.manifest.patched)} if reader.has_patches else {}
        return reader, head | {"base": base_of_it}, list(_identity(reader))
    from anyshard._formats.importing.file_source import has_checksums
    from anyshard._formats.importing.request import Request

    source = open_foreign(path, request=Request(needs_state=False))
    name, is_checked = str(foreign_format(path)), has_checksums(source)
    checks = "CRC-32, checked as tensors are read" if is_checked else _UNCHECKED
    return (
        source,
        {"format": name, "checksums": is_checked},
        [("format", name), ("checksums", checks)],
    )


def _identity(reader: SaveReader) -> Iterator[tuple[str, str]]:
    yield "save", reader.root.save_id
    yield "format", ", ".join([reader.root.version, *sorted(reader.root.features)])
    if (base := reader.manifest.base) is not None:
        yield "base", f"{base.locator or '(no locator)'}, manifest {base.manifest_sha256[:12]}"
    if reader.has_patches:
        patched = counted(len(reader.manifest.patched), "tensor")
        yield "patches", f"{patched}, at depth {reader.manifest.depth}"


def _summary(catalog: Catalog) -> Iterator[tuple[str, str]]:
    tensors = catalog.tensors.values()
    layouts = {id(info.layout): info.layout for info in tensors}.values()
    meshes = {each.mesh: None for each in layouts if isinstance(each, Layout) and each.steps}
    axes = list_some(dict.fromkeys(map(axes_text, meshes)), 4, "; ")
    yield "ranks", f"{catalog.world_size:,}" + (f" ({axes})" if axes else "")
    counts, sizes = Counter(info.role for info in tensors), Counter[str]()
    for info in tensors:
        sizes[info.role] += info.nbytes
    yield "total", f"{counted(len(tensors), 'tensor')}, {size_text(sizes.total())}"
    for role in sorted(sizes, key=ROLES.index):
        yield f"  {role}", f"{counted(counts[role], 'tensor')}, {size_text(sizes[role])}"
    for name, optimizer in catalog.optimizers.items():
        algorithm = optimizer.algorithm or "algorithm not recorded"
        yield "optimizer", f"{name!r}: {algorithm}, {counted(len(optimizer.groups), 'group')}"
    if slots := {info.slot for info in tensors if info.slot}:
        yield "slots", list_some(sorted(slots))
    if catalog.values:
        yield (
            "values",
            list_some(f"{name}={_brief(value)}" for name, value in catalog.values.items()),
        )
    if catalog.value_ranks:
        yield "rank values", f"from {counted(catalog.value_ranks, 'rank')}"


class _Repr(reprlib.Repr):
    def repr_ndarray(self, array: Array, level: int) -> str:
        return f"<{shape_text(array.shape)} {name_of(array.dtype)}>"


def _brief(value: object) -> str:
    text = _Repr().repr(value)
    return text if len(text) <= 40 else text[:37] + "..."
