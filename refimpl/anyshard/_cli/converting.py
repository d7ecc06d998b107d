"""import and export."""

from __future__ import annotations

from typing import Any

import click

import anyshard
from anyshard._cli.inspecting import say_written
from anyshard._cli.terminal import (
    Command,
    base_option,
    counted,
    progress_bar,
    say,
    streaming_options,
    writing_options,
)
from anyshard._formats.registry import EXPORTERS, IMPORTERS


def _renames(_: click.Context, __: click.Parameter, rules: tuple[str, ...]) -> dict[str, str]:
    pairs = [[side.strip() for side in rule.split("=", 1)] for rule in rules]
    for rule, pair in zip(rules, pairs, strict=True):
        if len(pair) != 2 or not all(pair):
            raise click.BadParameter(f"{rule!r} is not OLD=NEW, as in 'module.*=*'")
    renames = {pair[0]: pair[1] for pair in pairs}
    if len(renames) < len(pairs):
        raise click.BadParameter("a pattern is given twice")
    return renames


def _selecting_options(command: Command) -> Command:
    pattern: dict[str, Any] = {"multiple": True, "metavar": "PATTERN"}
    for option in (
        click.option("--cast", metavar="DTYPE", help="Convert the weights that are floats."),
        click.option(
            "--rename",
            multiple=True,
            metavar="OLD=NEW",
            callback=_renames,
            help="As in 'module.*=*'. Several apply in turn.",
        ),
        click.option("--exclude", **pattern, help="Leave out the tensors that match."),
        click.option("--select", **pattern, help="Keep only the tensors that match."),
    ):
        command = option(command)
    return command


@click.command("import")
@click.argument("source")
@click.argument("destination")
@click.option("--from", "format", type=click.Choice(list(IMPORTERS)), help="[default: detected]")
@_selecting_options
@writing_options
def import_(source: str, destination: str, **options: Any) -> None:
    """Convert another tool's checkpoint to anyshard.

    SOURCE is a file, a step's folder, or a run's folder, which stands for its latest step.
    """
    with progress_bar("import") as progress:
        anyshard.import_checkpoint(source, destination, progress=progress, **options)
    say_written(destination)


@click.command()
@click.argument("source")
@click.argument("destination")
@click.option("--to", required=True, type=click.Choice(list(EXPORTERS)))
@click.option("--everything", is_flag=True, help="Write optimizer state too, not only weights.")
@_selecting_options
@click.option(
    "--max-file-size", default="5GB", show_default=True, metavar="SIZE", help="In a folder."
)
@click.option("--config", metavar="PATH", help="huggingface: a config.json to put beside it.")
@click.option("--model-key", metavar="KEY", help="dcp: the model's key.  [default: model]")
@click.option("--optimizer-key", metavar="KEY", help="dcp: the optimizer's.  [default: optim]")
@click.option("--raw", is_flag=True, help="zarr: bfloat16 and float8 as bits, not as float32.")
@base_option
@streaming_options
def export(source: str, destination: str, **options: Any) -> None:
    """Convert a checkpoint to another tool's format."""
    with progress_bar("export") as progress:
        names = anyshard.export(source, destination, progress=progress, **options)
    say(f"wrote {destination}: {counted(len(names), 'tensor')}")
