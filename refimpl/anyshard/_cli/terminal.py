"""What all commands share: exit statuses, progress bars, and text that is safe to print."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import click

from anyshard._documents.keys import ROOT
from anyshard._errors import Code, Error, command_message, list_some, printable
from anyshard._options import Progress
from anyshard._read.documents import is_save
from anyshard._read.save_reader import SaveReader
from anyshard._storage.locations import open_store

INVALID, COULD_NOT_RUN = 1, 2
_COULD_NOT_RUN = {
    *(Code.NOT_FOUND, Code.EXISTS, Code.CONFLICT, Code.RESIZE_REFUSED, Code.INVALID_ARGUMENT),
    *(Code.UNKNOWN_TENSOR, Code.UNSUPPORTED_SOURCE, Code.STORAGE, Code.DEVICE),
}


def exit_status(error: Error) -> int:
    """A layout that is at fault without any file being so is one that the user asked for."""
    asked_for = error.code in (Code.INVALID_LAYOUT, Code.LIMIT_EXCEEDED) and error.file is None
    return COULD_NOT_RUN if asked_for or error.code in _COULD_NOT_RUN else INVALID


def say(text: str, *, err: bool = False) -> None:
    """Print our own lines. A name inside them has been through `repr` or `printable`."""
    click.echo("\n".join(map(printable, text.split("\n"))), err=err)


def discard_output() -> None:
    """If it cannot be written, or Python would try again at exit, and complain."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def say_written(path: str) -> None:
    catalog = SaveReader(open_store(path)).catalog
    size = size_text(sum(info.nbytes for info in catalog.tensors.values()))
    tensors, ranks = counted(len(catalog.tensors), "tensor"), counted(catalog.world_size, "rank")
    say(f"wrote {path}: {tensors}, {size}, {ranks}")


def error_text(error: Error) -> str:
    """The message and code, and for a path that is not a checkpoint, what it is instead."""
    text = f"{command_message(error)} [{error.code}]"
    if error.code == Code.NOT_A_CHECKPOINT and error.file:
        with suppress(Error, OSError):
            return text + _hint(error.file)
    return text


def _hint(path: str) -> str:
    from anyshard._formats.registry import detect_format

    if name := detect_format(path):
        return f"\nIt looks like {name}. Convert it with `anyshard import` first."
    inside = [name for name in os.listdir(path) if os.path.isfile(os.path.join(path, name, ROOT))]
    inside = sorted(name for name in inside if not is_save(open_store(path), name))
    return f"\nTry one of the folders in it: {list_some(map(repr, inside), 4)}" if inside else ""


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
