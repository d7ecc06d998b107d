"""Settings that every writing operation shares, and progress reports."""

from __future__ import annotations

import inspect
import re
import textwrap
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar

from anyshard import _limits
from anyshard._documents.arrays import check_compressor
from anyshard._errors import Code, Error, option
from anyshard._layout.integers import integer
from anyshard._threads import thread_count

KIB, MIB = 2**10, 2**20
# Large enough to spread the cost of a call, small enough to be in cache for its CRC.
BATCH_BYTES = 4 * MIB
LEAST_BATCH_BYTES = 256 * KIB
DEFAULT_MAX_MEMORY = 256 * MIB

Progress = Callable[[int, int], None]
Function = TypeVar("Function", bound=Callable[..., Any])

_SIZE = re.compile(
    r"([0-9]{1,20}(?:\.[0-9]*)?|\.[0-9]+)\s*(?:([kmgt])(i?)b?|b|bytes)?", re.IGNORECASE
)


class WriteOptions(TypedDict, total=False):
    """Keyword arguments of `save`, `save_part`, `reshard` and `import_checkpoint`.

    compression: None, "zstd" or "blosc".
    chunk_bytes: the most in one checksummed chunk, the unit of reading. 256 KiB by default.
    object_bytes: the most in one file. By default up to 256 MiB, less to keep all threads busy.
    threads: by default the number of cores, up to 8.
    fsync: False trades safety against a power cut for speed.
    progress: called with the bytes done and the total, from any thread.
    """

    compression: str | None
    chunk_bytes: int
    object_bytes: int | None
    threads: int | None
    fsync: bool
    progress: Progress | None


def listing_options(*kinds: type) -> Callable[[Function], Function]:
    """End a function's docstring with the keywords in those of `kinds`, so that help() has them."""
    listed = [inspect.cleandoc(kind.__doc__ or "").partition("\n\n")[2] for kind in kinds]

    def decorate(function: Function) -> Function:
        own = inspect.cleandoc(function.__doc__ or "")
        function.__doc__ = f"{own}\n\nOptions:\n" + textwrap.indent("\n".join(listed), "    ")
        return function

    return decorate


def check_keywords(given: Iterable[str], known: Iterable[str]) -> None:
    if unknown := set(given).difference(known):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


@dataclass(frozen=True)
class WriteSettings:
    compression: str | None
    chunk_bytes: int
    object_bytes: int | None
    threads: int
    fsync: bool
    batch_bytes: int = BATCH_BYTES

    @classmethod
    def of(cls, options: WriteOptions) -> WriteSettings:
        check_keywords(options, WriteOptions.__annotations__)
        check_compressor(options.get("compression"))
        chunk_bytes = parse_size(options.get("chunk_bytes", 256 * KIB), "chunk_bytes")
        _limits.check("chunk_bytes", chunk_bytes, _limits.CHUNK_BYTES)
        object_bytes = options.get("object_bytes")
        return cls(
            options.get("compression"),
            chunk_bytes,
            None if object_bytes is None else parse_size(object_bytes, "object_bytes"),
            thread_count(options.get("threads")),
            options.get("fsync", True),
        )


def parse_size(size: int | str, what: str) -> int:
    """Bytes from an integer, or from text: `MB` is a million, and `MiB` or a bare `M` is 2^20."""
    if isinstance(size, str):
        match = _SIZE.fullmatch(size.strip())
        if not match:
            raise Error(
                Code.INVALID_ARGUMENT, what + f" {size!r} is not a size such as 256MiB or 0.5G"
            )
        number, prefix, binary = match.groups()
        base = 1000 if size.strip()[-1] in "bB" and not binary else 1024
        size = int(float(number) * base ** (" kmgt".index(prefix.lower()) if prefix else 0))
    return integer(size, what, least=1, code=Code.INVALID_ARGUMENT)


def within_budget(max_memory: int | str, threads: int, chunk_bytes: int = 0) -> tuple[int, int]:
    """The number of threads, and the size of a batch, for streaming within `max_memory`.

    A thread holds a batch, a window of its source, and a compressed copy of each. The batch is
    twice the usual size, because each is planned by itself and reads its edge chunks again.
    """
    budget, least = (
        parse_size(max_memory, option("max_memory")),
        max(chunk_bytes, LEAST_BATCH_BYTES),
    )
    if budget < 4 * least:
        raise Error(
            Code.INVALID_ARGUMENT, option("max_memory") + f" must be at least {4 * least // KIB}KiB"
        )
    threads = min(threads, budget // (4 * least))
    return threads, max(least, min(2 * BATCH_BYTES, budget // (4 * threads)))


class Meter:
    """Counts bytes from several threads, and reports to a Progress callback."""

    def __init__(self, progress: Progress | None = None, total: int = 0) -> None:
        self._progress = progress
        self._total = total
        self._done = 0
        self._lock = threading.Lock()

    def advance(self, nbytes: int) -> None:
        if self._progress is not None:
            with self._lock:
                self._done += nbytes
                self._progress(self._done, self._total)
