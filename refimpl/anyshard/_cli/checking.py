"""validate, verify and diff."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import Any

import click

import anyshard
from anyshard._cli.flags import base_option, json_option, threads_option
from anyshard._cli.terminal import (
    COULD_NOT_RUN,
    INVALID,
    counted,
    error_text,
    exit_status,
    progress_bar,
    say,
)
from anyshard._errors import for_command


@click.command()
@click.argument("path")
@base_option
@json_option
def validate(path: str, base: str | None, as_json: bool) -> None:
    """Check a checkpoint's metadata, reading no tensor data."""
    _report(path, lambda: anyshard.validate(path, base=base), "the metadata is valid", as_json)


@click.command()
@click.argument("path")
@base_option
@threads_option
@json_option
def verify(path: str, base: str | None, threads: int | None, as_json: bool) -> None:
    """Check every byte, and list the damaged tensors."""

    def check() -> None:
        with progress_bar("verify") as progress:
            anyshard.verify(path, base=base, threads=threads, progress=progress)

    _report(path, check, "every byte matches its checksum", as_json)


@click.command()
@click.argument("first")
@click.argument("second")
@click.option(
    "--tensors-only", is_flag=True, help="Compare only names, shapes, dtypes and elements."
)
@base_option
@threads_option
@json_option
def diff(first: str, second: str, as_json: bool, **options: Any) -> None:
    """Compare two checkpoints bit for bit, whatever their sharding.

    FIRST and SECOND are checkpoints, or anything that `anyshard import` reads.
    """
    try:
        with progress_bar("diff") as progress:
            found = anyshard.diff(first, second, progress=progress, **options)
    except anyshard.Error as error:  # Status 1 must mean that the two were read, and differ.
        say(f"error: {error_text(error)}", err=True)
        sys.exit(COULD_NOT_RUN)
    if as_json:
        click.echo(
            json.dumps({"equal": not found, "differences": [each._asdict() for each in found]})
        )
    else:
        say(
            "\n".join(
                [*map(str, found), counted(len(found), "difference") if found else "identical"]
            )
        )
    sys.exit(INVALID if found else 0)


def _report(path: str, check: Callable[[], None], success: str, as_json: bool) -> None:
    problems: tuple[anyshard.Error, ...] = ()
    try:
        check()
    except anyshard.Error as error:
        problems = error.problems or (error,)
    if as_json:
        fields = ("code", "tensor", "file", "cause")
        listed = [
            {field: getattr(each, field) for field in fields} | {"cause": for_command(each.cause)}
            for each in problems
        ]
        click.echo(json.dumps({"valid": not problems, "problems": listed}))
    elif problems:
        lines = map(error_text, problems)
        say("\n".join([*lines, f"{path}: {counted(len(problems), 'problem')}"]), err=True)
    else:
        say(f"{path}: {success}")
    sys.exit(min(map(exit_status, problems), default=0))
