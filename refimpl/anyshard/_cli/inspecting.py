"""inspect: what a checkpoint holds, from its manifest alone."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import IO

import click

from anyshard._cli.drawing import as_svg, as_text
from anyshard._cli.ownership import OwnershipMap
from anyshard._cli.terminal import base_option, counted, json_option, say, size_text, table
from anyshard._documents.catalog import ROLES, Catalog, Explicit, TensorInfo
from anyshard._documents.contents import encode_catalog
from anyshard._engine.reader import SaveReader
from anyshard._engine.relayout import natural
from anyshard._errors import some
from anyshard._layout.holders import stored_pieces
from anyshard._layout.integers import Shape
from anyshard._layout.layout import Layout, describe_step
from anyshard._layout.steps import Member
from anyshard._storage.locations import open_store

_NUMBER = re.compile(r"(?<![^./_])([0-9]{1,9})(?![^./_])")


@click.command()
@click.argument("path")
@click.option(
    "--all", "unfolded", is_flag=True, help="A line for every tensor, with no layers folded."
)
@click.option("--ranks", "by_rank", is_flag=True, help="The bytes that each rank stores.")
@click.option("--map", "mapped", metavar="TENSOR", help="Draw which rank stores which elements.")
@click.option("--svg", type=click.File("w", "utf-8"), metavar="FILE", help="Draw the map as SVG.")
@base_option
@json_option
def inspect(
    path: str,
    unfolded: bool,
    by_rank: bool,
    mapped: str | None,
    svg: IO[str] | None,
    base: str | None,
    as_json: bool,
) -> None:
    """Show a checkpoint's tensors, layouts and values."""
    if svg is not None and mapped is None:
        raise click.UsageError("--svg needs --map TENSOR")
    if unfolded + by_rank + as_json + (mapped is not None) > 1:
        raise click.UsageError("give only one of --all, --ranks, --map and --json")
    reader = SaveReader(open_store(path), base=base)
    if mapped is not None:
        ownership = OwnershipMap.of(reader, mapped)
        click.echo(as_svg(ownership) if svg else as_text(ownership), file=svg, nl=not svg)
    elif by_rank:
        say(_bytes_by_rank(reader))
    else:
        _show_manifest(reader, unfolded, as_json)


def _bytes_by_rank(reader: SaveReader) -> str:
    """Neighbouring ranks that store the same amounts share a row."""
    catalog = reader.catalog
    roles = list(dict.fromkeys(info.role for info in catalog.tensors.values()))
    stored = [[0] * len(roles) for _ in range(catalog.world_size)]
    alike: Counter[tuple[Shape, Layout, int, str]] = Counter()
    for info in catalog.tensors.values():
        if isinstance(info.layout, Layout):
            alike[info.shape, info.layout, info.replica, info.role] += info.dtype.itemsize
        elif info.layout is not None:
            for rank, region in reader.explicit_pieces(info):
                stored[rank][roles.index(info.role)] += region.size * info.dtype.itemsize
    for (shape, layout, replica, role), width in alike.items():
        for rank, region in stored_pieces(shape, layout, replica):
            stored[rank][roles.index(role)] += region.size * width
    rows = [("rank", *roles, "total")]
    for sizes, ranks in groupby(range(catalog.world_size), key=stored.__getitem__):
        rows.append((_ranges(list(ranks)), *map(size_text, [*sizes, sum(sizes)])))
    return table(rows, right=range(1, len(roles) + 2))


def _show_manifest(reader: SaveReader, unfolded: bool, as_json: bool) -> None:
    root, catalog, base = reader.root, reader.catalog, reader.manifest.base
    if as_json:
        head = {"id": root.save_id, "version": root.version, "features": sorted(root.features)}
        click.echo(json.dumps(head | {"base": base and vars(base)} | encode_catalog(catalog)))
        return
    facts = [("save", root.save_id), ("format", " ".join([root.version, *sorted(root.features)]))]
    if base is not None:
        facts.append(
            ("base", f"{base.locator or '(no locator)'}, manifest {base.manifest_sha256[:12]}")
        )
    say(table([*facts, *_summary(catalog)]))
    if catalog.tensors:
        heading = ("tensor", "shape", "dtype", "size", "layout", "")
        say("\n" + table([heading, *_tensor_rows(catalog, unfolded)], right=[3]))


def say_written(path: str) -> None:
    catalog = SaveReader(open_store(path)).catalog
    size = size_text(sum(info.nbytes for info in catalog.tensors.values()))
    tensors, ranks = counted(len(catalog.tensors), "tensor"), counted(catalog.world_size, "rank")
    say(f"wrote {path}: {tensors}, {size}, {ranks}")


def _summary(catalog: Catalog) -> Iterator[tuple[str, str]]:
    tensors = catalog.tensors.values()
    meshes = {
        info.layout.mesh: None
        for info in tensors
        if isinstance(info.layout, Layout) and info.layout.steps
    }
    yield "ranks", f"{catalog.world_size:,}" + (f": {some(meshes, 4)}" if meshes else "")
    counts, sizes = Counter(info.role for info in tensors), Counter[str]()
    for info in tensors:
        sizes[info.role] += info.nbytes
    yield "total", f"{counted(len(tensors), 'tensor')}, {size_text(sizes.total())}"
    for role, size in sizes.items():
        yield f"  {role}", f"{counted(counts[role], 'tensor')}, {size_text(size)}"
    for name, optimizer in catalog.optimizers.items():
        algorithm = optimizer.algorithm or "algorithm not recorded"
        yield "optimizer", f"{name!r}: {algorithm}, {counted(len(optimizer.groups), 'group')}"
    if catalog.values:
        yield "values", some(f"{name}={_brief(value)}" for name, value in catalog.values.items())
    if catalog.value_ranks:
        yield "rank values", f"from {counted(catalog.value_ranks, 'rank')}"


def _tensor_rows(catalog: Catalog, unfolded: bool) -> Iterator[tuple[str, ...]]:
    """Tensors that differ only in the numbers in their names share a row."""
    groups: defaultdict[tuple[object, ...], list[TensorInfo]] = defaultdict(list)
    layouts: dict[object, str] = {}
    for info in sorted(
        catalog.tensors.values(), key=lambda t: (ROLES.index(t.role), natural(t.name))
    ):
        if info.layout not in layouts:
            layouts[info.layout] = _layout_text(info)
        pattern = info.name if unfolded else tuple(_NUMBER.split(info.name)[::2])
        groups[pattern, info.shape, info.dtype, layouts[info.layout], _notes(info)].append(info)
    for (*_, layout, notes), group in groups.items():
        first, size = group[0], size_text(sum(info.nbytes for info in group))
        shape = " x ".join(map(str, first.shape)) or "scalar"
        yield (
            _folded([info.name for info in group]),
            shape,
            str(first.dtype),
            size,
            str(layout),
            str(notes),
        )


def _folded(names: list[str]) -> str:
    columns = list(zip(*map(_NUMBER.split, names), strict=True))
    return "".join(
        column[0] if len(set(column)) == 1 else "{" + _ranges(sorted(set(map(int, column)))) + "}"
        for column in columns
    )


def _ranges(numbers: list[int]) -> str:
    present = set(numbers)
    starts = [number for number in numbers if number - 1 not in present]
    stops = [number for number in numbers if number + 1 not in present]
    runs = (f"{a}..{b}" if a < b else str(a) for a, b in zip(starts, stops, strict=True))
    return some(runs, 4, ",")


def _layout_text(info: TensorInfo) -> str:
    if info.layout is None:
        return "in the base"
    if isinstance(info.layout, Explicit):
        return "explicit regions"
    steps = [
        f"member({step.buffer.name!r})" if isinstance(step, Member) else describe_step(step)
        for step in info.layout.steps
    ]
    ranks = info.layout.mesh.ranks
    return (".".join(steps) or "replicated") + (
        f" on ranks {_ranges(sorted(ranks))}" if ranks else ""
    )


def _notes(info: TensorInfo) -> str:
    notes = [info.role] if info.role in ("buffer", "other") else []
    notes += ["frozen"] if info.trainable is False and info.role == "parameter" else []
    notes += [f"unreduced ({info.reduction})"] if info.reduction else []
    notes += [f"tied to {some(info.aliases, 3)}"] if info.aliases else []
    return ", ".join(notes)


def _brief(value: object) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 40 else text[:37] + "..."
