"""copy, materialize, rebase and gc."""

from __future__ import annotations

from typing import Any

import click

import anyshard
from anyshard._cli.flags import (
    WholeNumber,
    base_option,
    compression_option,
    threads_option,
    writing_options,
)
from anyshard._cli.terminal import progress_bar, say, say_written, size_text
from anyshard._write.garbage import DEFAULT_MIN_AGE


@click.command()
@click.argument("source")
@click.argument("destination")
@click.option("--overwrite", is_flag=True, help="Replace another checkpoint at DESTINATION.")
@threads_option
def copy(source: str, destination: str, **options: Any) -> None:
    """Copy a checkpoint between folders and buckets, and verify it.

    If it is cut off, run it again: it keeps what has arrived.
    """
    with progress_bar("copy") as progress:
        anyshard.copy(source, destination, progress=progress, **options)
    say_written(destination)


@click.command()
@click.argument("delta")
@click.argument("new_base")
@base_option
@click.option("--unchecked", is_flag=True, help="Do not compare the bases: the old one is gone.")
@compression_option
@threads_option
def rebase(delta: str, new_base: str, **options: Any) -> None:
    """Move a delta onto another base that has the same tensors."""
    with progress_bar("rebase") as progress:
        anyshard.rebase(delta, new_base, progress=progress, **options)
    say_written(delta)


@click.command()
@click.argument("source")
@click.argument("destination")
@base_option
@writing_options
def materialize(source: str, destination: str, **options: Any) -> None:
    """Write a delta checkpoint again, so that it needs no base."""
    with progress_bar("materialize") as progress:
        anyshard.materialize(source, destination, progress=progress, **options)
    say_written(destination)


@click.command()
@click.argument("path")
@click.option(
    "--min-age",
    type=WholeNumber(least=0),
    default=int(DEFAULT_MIN_AGE),
    show_default=True,
    metavar="SECONDS",
    help="Spare a save that was written to in the last SECONDS.",
)
@click.option("--dry-run", is_flag=True, help="Only list what would be removed.")
def gc(path: str, min_age: int, dry_run: bool) -> None:
    """Remove a checkpoint's abandoned and replaced saves.

    The committed save always stays. PATH is one checkpoint, not a folder of steps.
    """
    dead = anyshard.gc(path, min_age=min_age, dry_run=dry_run)
    verb = "would remove" if dry_run else "removed"
    lines = [f"{verb} {save.save_id} ({size_text(save.nbytes)})" for save in dead]
    say("\n".join(lines) or f"no dead saves older than {min_age:,} seconds")
