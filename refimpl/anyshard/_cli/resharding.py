"""reshard and gc."""

from __future__ import annotations

import re
from typing import Any

import click

import anyshard
from anyshard._cli.inspecting import say_written
from anyshard._cli.launchers import Worker, parse_worker
from anyshard._cli.terminal import (
    base_option,
    progress_bar,
    say,
    size_text,
    writing_options,
)
from anyshard._engine.cleanup import DEFAULT_MIN_AGE
from anyshard._engine.distributed import is_committed
from anyshard._layout.steps import RULES
from anyshard._storage.locations import open_store

_AXIS = re.compile(r"([^\s=,]+)\s*=\s*([0-9]{1,20})(?:\s*,\s*|\s+|$)")


def _parse_mesh(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> anyshard.Mesh | None:
    if text is None:
        return None
    pairs = _AXIS.findall(text.strip())
    if _AXIS.sub("", text.strip()) or len(dict(pairs)) != len(pairs) or not pairs:
        raise click.BadParameter(f"{text!r} is not a list of distinct axes such as dp=4,tp=2")
    return anyshard.Mesh({name: int(size) for name, size in pairs})


@click.command()
@click.argument("source")
@click.argument("destination")
@click.option(
    "--world-size", type=click.IntRange(min=1), metavar="N", help="The new size of a one-axis mesh."
)
@click.option(
    "--mesh", callback=_parse_mesh, metavar="AXES", help="The new mesh, such as dp=4,tp=2."
)
@click.option(
    "--layout", metavar="NAME", help="New steps: fsdp2, flat, replicated, or a rules file."
)
@click.option(
    "--rebalance", is_flag=True, help="Choose new owners for tensors that only some ranks hold."
)
@click.option("--split-rule", type=click.Choice(RULES), help="Replace explicit split sizes.")
@click.option(
    "--align", type=click.IntRange(min=1), metavar="N", help="Replace explicit buffer offsets."
)
@click.option(
    "--device",
    default="cpu",
    show_default=True,
    metavar="NAME",
    help="Where to work: cpu, cuda or cuda:N.",
)
@click.option(
    "--worker",
    callback=parse_worker,
    metavar="auto|I/N",
    help="Write only this worker's share; auto asks torchrun or srun. The last one commits.",
)
@click.option("--job", metavar="NAME", help="Workers take up what a job of this name has left.")
@base_option
@writing_options
def reshard(
    source: str, destination: str, worker: Worker | None, job: str | None, **options: Any
) -> None:
    """Write a checkpoint again, for other ranks."""
    if not any(options[name] for name in ("world_size", "mesh", "layout", "compression")):
        raise click.UsageError(
            "say what to change: --world-size, --mesh, --layout or --compression"
        )
    if worker is not None:
        options["worker"], job = (worker.number, worker.total), job or worker.job
    with progress_bar("reshard") as progress:
        save_id = anyshard.reshard(source, destination, job=job or "", progress=progress, **options)
    if worker is None or is_committed(open_store(destination), save_id):
        say_written(destination)
    else:
        say(f"worker {worker.number}/{worker.total} wrote its share; the last to finish commits")


@click.command()
@click.argument("path")
@click.option(
    "--min-age",
    type=click.FloatRange(min=0),
    default=DEFAULT_MIN_AGE,
    show_default=True,
    metavar="SECONDS",
    help="Leave saves that were written to more recently.",
)
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
def gc(path: str, min_age: float, dry_run: bool) -> None:
    """Remove saves that were abandoned or replaced."""
    dead = anyshard.gc(path, min_age=min_age, dry_run=dry_run)
    verb = "would remove" if dry_run else "removed"
    lines = [f"{verb} {save.save_id} ({size_text(save.nbytes)})" for save in dead]
    say("\n".join(lines) or f"no dead saves older than {min_age:g} seconds")
