"""materialize."""

from __future__ import annotations

from typing import Any

import click

import anyshard
from anyshard._cli.inspecting import say_written
from anyshard._cli.terminal import base_option, progress_bar, writing_options


@click.command()
@click.argument("source")
@click.argument("destination")
@base_option
@writing_options
def materialize(source: str, destination: str, **options: Any) -> None:
    """Write a delta again, so that it needs no base."""
    with progress_bar("materialize") as progress:
        anyshard.materialize(source, destination, progress=progress, **options)
    say_written(destination)
