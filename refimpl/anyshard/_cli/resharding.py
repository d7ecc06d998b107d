"""reshard."""

from __future__ import annotations

from typing import Any

import click

import anyshard
from anyshard._cli.flags import (
    WholeNumber,
    base_option,
    parse_mesh,
    transform_options,
    writing_options,
)
from anyshard._cli.launchers import Worker, parse_worker
from anyshard._cli.terminal import progress_bar, say, say_written
from anyshard._layout.steps import RULES
from anyshard._storage.locations import open_store


@click.command()
@click.argument("source")
@click.argument("destination")
@click.option("--world-size", type=WholeNumber(), help="The new number of ranks, on one axis.")
@click.option(
    "--mesh", callback=parse_mesh, metavar="AXES", help="The new mesh, such as dp=4,tp=2."
)
@click.option(
    "--layout",
    metavar="NAME|FILE",
    help="Cut tensors anew: fsdp2, flat, replicated, or by a JSON file of rules.",
)
@click.option(
    "--rebalance", is_flag=True, help="Choose new owners for tensors that only some ranks hold."
)
@click.option(
    "--order",
    metavar="FILE",
    help="Deal owned tensors to ranks in turn, as boostr's ZeRO does. FILE lists the parameters.",
)
@click.option(
    "--split-rule",
    type=click.Choice(RULES),
    metavar="RULE",
    help=f"Replace explicit split sizes with a rule: {', '.join(RULES)}.",
)
@click.option(
    "--align",
    type=WholeNumber(),
    help="Replace a flat buffer's explicit offsets with multiples of N elements.",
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
    help="Write share I of N; auto asks torchrun or srun. The last to finish commits.",
)
@click.option("--job", metavar="NAME", help="With --worker: resume the job of this name.")
@transform_options
@base_option
@writing_options
def reshard(
    source: str, destination: str, worker: Worker | None, job: str | None, **options: Any
) -> None:
    """Write a checkpoint again, for other ranks.

    Without --layout, each tensor is cut as before, over the new ranks.

    \b
    anyshard reshard step-1000 on-8 --world-size 8
    anyshard reshard step-1000 on-8 --mesh dp=4,tp=2
    anyshard reshard step-1000 on-8 --world-size 8 --layout fsdp2
    """
    from anyshard._tools.reshard.workers import is_committed  # Too much for `--help` to import.

    changes = ("world_size", "mesh", "layout", "order", "transform", "compression")
    if not any(options[name] for name in changes):
        raise click.UsageError(
            "say what to change: --world-size, --mesh, --layout, --transform or --compression"
        )
    if worker is not None:
        options["worker"], job = (worker.number, worker.total), job or worker.job
    with progress_bar("reshard") as progress:
        save_id = anyshard.reshard(source, destination, job=job or "", progress=progress, **options)
    if options["dry_run"]:
        return
    if worker is None or is_committed(open_store(destination), save_id):
        say_written(destination)
    else:
        say(f"worker {worker.number}/{worker.total} wrote its share; the last to finish commits")
