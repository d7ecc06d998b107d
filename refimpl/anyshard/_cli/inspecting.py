"""inspect: what a checkpoint holds, without reading tensor data."""

from __future__ import annotations

import json
import reprlib
from collections import Counter
from collections.abc import Iterator

import click

from anyshard._cli.flags import base_option, json_option
from anyshard._cli.folding import tensor_table
from anyshard._cli.notation import axes_text, shape_text
from anyshard._cli.ownership import OwnershipMap
from anyshard._cli.rank_bytes import rank_table
from anyshard._cli.svg_map import as_svg
from anyshard._cli.terminal import counted, say, size_text, table
from anyshard._cli.text_map import as_text
from anyshard._documents.catalog import ROLES, Catalog
from anyshard._documents.contents import encode_catalog
from anyshard._dtypes import Array, name_of
from anyshard._errors import list_some
from anyshard._layout.layout import Layout
from anyshard._read.save_reader import SaveReader
from anyshard._storage.locations import open_store


@click.command()
@click.argument("path")
@click.option("--ranks", "by_rank", is_flag=True, help="Show the bytes that each rank stores.")
@click.option("--map", "mapped", metavar="TENSOR", help="Draw which rank stores which elements.")
@click.option("--svg", is_flag=True, help="With --map: print the drawing as SVG.")
@click.option(
    "--all", "unfolded", is_flag=True, help="Fold nothing: a line for every tensor, rank or piece."
)
@base_option
@json_option
def inspect(
    path: str,
    by_rank: bool,
    mapped: str | None,
    svg: bool,
    unfolded: bool,
    base: str | None,
    as_json: bool,
) -> None:
    """Show a checkpoint's tensors, layouts and values."""
    if svg and mapped is None:
        raise click.UsageError("--svg needs --map TENSOR")
    if by_rank + as_json + (mapped is not None) > 1:
        raise click.UsageError("give only one of --ranks, --map and --json")
    reader = SaveReader(open_store(path), base=base)
    if mapped is not None:
        ownership = OwnershipMap.of(reader, mapped)
        click.echo(as_svg(ownership) if svg else as_text(ownership, unfolded=unfolded))
    elif by_rank:
        say(rank_table(reader, unfolded=unfolded))
    elif as_json:
        click.echo(_json(reader))
    else:
        say(table([*_identity(reader), *_summary(reader.catalog)]))
        if tensors := reader.catalog.tensors.values():
            say("\n" + tensor_table(tensors, unfolded=unfolded))


def _json(reader: SaveReader) -> str:
    root, base = reader.root, reader.manifest.base
    head = {"id": root.save_id, "version": root.version, "features": sorted(root.features)}
    return json.dumps(head | {"base": base and vars(base)} | encode_catalog(reader.catalog))


def _identity(reader: SaveReader) -> Iterator[tuple[str, str]]:
    yield "save", reader.root.save_id
    yield "format", ", ".join([reader.root.version, *sorted(reader.root.features)])
    if (base := reader.manifest.base) is not None:
        yield "base", f"{base.locator or '(no locator)'}, manifest {base.manifest_sha256[:12]}"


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
