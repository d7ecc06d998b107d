"""What all commands share: options, progress bars, and text that is safe to print."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import click

from anyshard._documents.arrays import COMPRESSORS
from anyshard._engine.options import Progress
from anyshard._errors import Code, Error

Command = TypeVar("Command", bound=Callable[..., Any])

INVALID, COULD_NOT_RUN = 1, 2
_COULD_NOT_RUN = {
    *(Code.NOT_FOUND, Code.EXISTS, Code.CONFLICT, Code.RESIZE_REFUSED, Code.INVALID_ARGUMENT),
    *(Code.UNKNOWN_TENSOR, Code.UNSUPPORTED_SOURCE, Code.STORAGE, Code.DEVICE),
}

base_option = click.option(
    "--base", metavar="PATH", help="Where a delta's base is, if it has moved."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
threads_option = click.option(
    "--threads", type=click.IntRange(min=1), metavar="N", help="[default: the cores, up to 8]"
)


def streaming_options(command: Command) -> Command:
    command = threads_option(command)
    command = click.option(
        "--max-memory",
        default="256MiB",
        show_default=True,
        metavar="SIZE",
        help="For data buffers.",
    )(command)
    return click.option("--overwrite", is_flag=True, help="Replace the destination.")(command)


def writing_options(command: Command) -> Command:
    command = click.option(
        "--compression", type=click.Choice(COMPRESSORS), help="Compress the chunks."
    )(command)
    return streaming_options(command)


def exit_status(error: Error) -> int:
    """A layout that is at fault without any file being so is one that the user asked for."""
    asked_for = error.code in (Code.INVALID_LAYOUT, Code.LIMIT_EXCEEDED) and error.file is None
    return COULD_NOT_RUN if asked_for or error.code in _COULD_NOT_RUN else INVALID


def printable(text: str) -> str:
    """Names come from strangers, and must not move the cursor or start a new line."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(text: str, *, err: bool = False) -> None:
    """Print our own lines. A name inside them has been through `repr` or `printable`."""
    click.echo("\n".join(map(printable, text.split("\n"))), err=err)


def size_text(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Aligned columns. Those numbered in `right` hold numbers."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[column]) if column in right else cell.ljust(widths[column])
            for column, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )


@contextmanager
def progress_bar(label: str) -> Iterator[Progress | None]:
    """A bar on standard error once the work has proved long, and nothing off a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    with tqdm(
        desc=label, unit="B", unit_scale=True, unit_divisor=1024, delay=0.3, leave=False
    ) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield advance
