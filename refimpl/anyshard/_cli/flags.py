"""The flags that several commands take, so that each is spelled and explained once."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

import anyshard
from anyshard._documents.arrays import COMPRESSORS

Command = TypeVar("Command", bound=Callable[..., Any])

_AXIS = re.compile(r"([^\s=,]+)\s*=\s*([0-9]{1,20})(?:\s*,\s*|\s+|$)")


class WholeNumber(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "n"

    def __init__(self, least: int = 1) -> None:
        self._least = least

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        text = str(value).strip()
        if not (text.isdecimal() and len(text) < 20 and int(text) >= self._least):
            self.fail(f"{value!r} is not a whole number of at least {self._least}", param, ctx)
        return int(text)


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """One decorator for several options, which the help lists in this order."""

    def add(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add


base_option = click.option(
    "--base", metavar="PATH", help="Where a delta's base is, if it has moved."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
threads_option = click.option(
    "--threads", type=WholeNumber(), help="Threads to use.  [default: the cores, up to 8]"
)
streaming_options = together(
    click.option("--overwrite", is_flag=True, help="Replace DESTINATION if it exists."),
    click.option(
        "--max-memory",
        default="256MiB",
        show_default=True,
        metavar="SIZE",
        help="The most to hold in data buffers.",
    ),
    threads_option,
)
transform_options = together(
    click.option(
        "--transform",
        multiple=True,
        metavar="NAME|FILE",
        help="Fuse, split, stack or transpose tensors: a preset such as megatron-to-hf, a JSON"
        " file, or inverse:FILE. Several apply in turn.",
    ),
    click.option(
        "--config",
        metavar="PATH",
        help="The model's config.json or its folder, for a transform's sizes and a huggingface"
        " export.",
    ),
    click.option(
        "--dry-run", is_flag=True, help="Show each result with its sources, and write nothing."
    ),
)
compression_option = click.option(
    "--compression",
    type=click.Choice(COMPRESSORS),
    metavar="NAME",
    help=f"Compress with {' or '.join(COMPRESSORS)}.  [default: none]",
)
writing_options = together(compression_option, streaming_options)


def parse_mesh(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> anyshard.Mesh | None:
    if text is None:
        return None
    pairs = _AXIS.findall(text.strip())
    if _AXIS.sub("", text.strip()) or len(dict(pairs)) != len(pairs) or not pairs:
        raise click.BadParameter(f"{text!r} is not a list of distinct axes such as dp=4,tp=2")
    return anyshard.Mesh({name: int(size) for name, size in pairs})
