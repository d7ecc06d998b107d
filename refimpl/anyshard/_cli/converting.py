"""import, export and average."""

from __future__ import annotations

from typing import Any

import click

import anyshard
from anyshard._cli.flags import (
    base_option,
    parse_mesh,
    streaming_options,
    together,
    transform_options,
    writing_options,
)
from anyshard._cli.terminal import counted, progress_bar, say, say_written
from anyshard._formats.registry import EXPORTERS, IMPORTERS


def _by_pattern(_: click.Context, flag: click.Parameter, rules: tuple[str, ...]) -> dict[str, str]:
    pairs = [[side.strip() for side in rule.split("=", 1)] for rule in rules]
    for rule, pair in zip(rules, pairs, strict=True):
        if len(pair) != 2 or not all(pair):
            example = "module.*=*" if flag.name == "rename" else "*norm*=1"
            raise click.BadParameter(f"{rule!r} is not {flag.metavar}, as in {example!r}")
    by_pattern = {pair[0]: pair[1] for pair in pairs}
    if len(by_pattern) < len(pairs):
        raise click.BadParameter("a pattern is given twice")
    return by_pattern


_selecting_options = together(
    click.option(
        "--select",
        multiple=True,
        metavar="PATTERN",
        help="Keep only tensors that match, such as 'layers.0.*'. May be repeated.",
    ),
    click.option(
        "--exclude",
        multiple=True,
        metavar="PATTERN",
        help="Leave out tensors that match. May be repeated.",
    ),
    click.option(
        "--rename",
        multiple=True,
        metavar="OLD=NEW",
        callback=_by_pattern,
        help="Rename tensors, as in 'module.*=*'. Several apply in turn.",
    ),
    click.option("--cast", metavar="DTYPE", help="Convert float weights, to bfloat16 for example."),
    click.option(
        "--groups",
        multiple=True,
        metavar="PATTERN=N",
        callback=_by_pattern,
        help="Put parameters that match in the optimizer's group N. May be repeated.",
    ),
    transform_options,
)


@click.command("import")
@click.argument("source")
@click.argument("destination")
@click.option(
    "--from",
    "format",
    type=click.Choice(sorted(IMPORTERS)),
    metavar="FORMAT",
    help=f"One of {', '.join(sorted(IMPORTERS))}.  [default: detected]",
)
@click.option(
    "--mesh", callback=parse_mesh, metavar="AXES", help="ruda: the job's mesh, such as dp=4,tp=2."
)
@click.option(
    "--layout",
    metavar="FILE",
    help="ruda: JSON rules that say how partitions were cut, to join them.",
)
@_selecting_options
@writing_options
def import_(source: str, destination: str, **options: Any) -> None:
    """Convert another tool's checkpoint to anyshard.

    SOURCE is a file, a step's folder, or a run's folder, which stands for its latest step.
    """
    with progress_bar("import") as progress:
        anyshard.import_checkpoint(source, destination, progress=progress, **options)
    if not options["dry_run"]:
        say_written(destination)


@click.command()
@click.argument("source")
@click.argument("destination")
@click.option(
    "--to",
    required=True,
    type=click.Choice(list(EXPORTERS)),
    metavar="FORMAT",
    help=f"One of {', '.join(EXPORTERS)}.",
)
@_selecting_options
@click.option(
    "--everything",
    is_flag=True,
    help="safetensors, huggingface: write optimizer state too, as the others always do.",
)
@click.option(
    "--max-file-size",
    metavar="SIZE",
    help="huggingface, dcp, megatron: start another file at this size.  [default: 5GB]",
)
@click.option("--model-key", metavar="KEY", help="dcp: the model's key.  [default: model]")
@click.option("--optimizer-key", metavar="KEY", help="dcp: the optimizer's key.  [default: optim]")
@click.option("--raw", is_flag=True, help="zarr: write bfloat16 and float8 as bits, not float32.")
@click.option(
    "--frozen",
    multiple=True,
    metavar="PATTERN",
    callback=lambda _, __, patterns: patterns or None,
    help="ruda: mark parameters that match as not trainable. May be repeated.",
)
@click.option(
    "--mesh", callback=parse_mesh, metavar="AXES", help="megatron: the next job's, such as ep=4."
)
@base_option
@streaming_options
def export(source: str, destination: str, **options: Any) -> None:
    """Convert a checkpoint to another tool's format.

    SOURCE is a checkpoint, or anything that `anyshard import` reads.
    """
    with progress_bar("export") as progress:
        names = anyshard.export(source, destination, progress=progress, **options)
    if not options["dry_run"]:
        say(f"wrote {destination}: {counted(len(names), 'tensor')}")


@click.command()
@click.argument("sources", nargs=-1, required=True)
@click.argument("destination")
@writing_options
def average(sources: tuple[str, ...], destination: str, **options: Any) -> None:
    """Write the mean of several checkpoints' weights.

    SOURCES are checkpoints, or anything that `anyshard import` reads. The last one gives the
    layouts, counters and values. Optimizer state and gradients are left out.
    """
    with progress_bar("average") as progress:
        anyshard.average(sources, destination, progress=progress, **options)
    say_written(destination)
