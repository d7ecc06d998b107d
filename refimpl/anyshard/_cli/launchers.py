"""Which worker of how many this process is, from a flag or from its launcher's environment."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

import click

# The variables that hold a worker's number, the number of workers, and the name of the job.
# torchrun comes first, because it often runs inside srun. SLURM_NTASKS would not do: it is also
# set in a batch script, where only one process runs.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID"),
)
_SHARE = re.compile(r"([0-9]{1,9})/([0-9]{1,9})")


class Worker(NamedTuple):
    number: int
    total: int
    job: str


def parse_worker(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> Worker | None:
    if text is None:
        return None
    share, job = _from_environment() if text == "auto" else (text, "")
    match = _SHARE.fullmatch(share)
    if not match or int(match[1]) >= int(match[2]):
        raise click.BadParameter(f"{share!r} is not auto, or I/N with I from 0 to N - 1")
    return Worker(int(match[1]), int(match[2]), job)


def _from_environment() -> tuple[str, str]:
    for number, total, job in _LAUNCHERS:
        if number in os.environ and total in os.environ:
            return f"{os.environ[number]}/{os.environ[total]}", os.environ.get(job, "")
    raise click.BadParameter("auto needs torchrun or srun; give I/N under another launcher")
