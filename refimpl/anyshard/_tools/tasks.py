"""Run independent tasks on a caller's executor, which may be on other machines."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Executor
from typing import NamedTuple, TypeVar

from anyshard._errors import Code, Error
from anyshard._options import Meter
from anyshard._read.save_reader import SaveReader
from anyshard._storage.locations import open_store

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_TASKS = 256  # Each task reads a manifest, so thousands of ranks share tasks.


class PinnedSave(NamedTuple):
    """How a task finds the very save that its driver opened. Small enough to send with each."""

    location: str
    manifest_sha256: str
    nonce: str  # Dask hands back the earlier result of a task that it has seen before.

    @classmethod
    def of(cls, reader: SaveReader) -> PinnedSave:
        return cls(reader.store.location, reader.root.manifest_sha256, secrets.token_hex(8))

    def open(self) -> SaveReader:
        reader = SaveReader(open_store(self.location))
        if reader.root.manifest_sha256 != self.manifest_sha256:  # CORE-7
            cause = "it has been replaced, or this worker sees another checkpoint at this path"
            raise Error(Code.CONFLICT, cause, file=self.location)
        return reader


def check_executor(executor: Executor | None) -> None:
    if executor is not None and not isinstance(executor, Executor):
        cause = (
            "executor must be a concurrent.futures.Executor, such as Dask's client.get_executor()"
        )
        raise Error(Code.INVALID_ARGUMENT, cause)


def rank_share(ranks: int, number: int, count: int) -> range:
    """Adjacent ranks, since they tend to read the same parts of a source."""
    return range(ranks * number // count, ranks * (number + 1) // count)


def rank_shares(ranks: int) -> list[range]:
    count = min(ranks, _MOST_TASKS)
    return [rank_share(ranks, number, count) for number in range(count)]


def run_tasks(
    executor: Executor,
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    meter: Meter,
    total: int,
) -> list[Result]:
    """The results in order. A failure is raised once no task is known to be running."""
    submitted: list[futures.Future[Result]] = []
    try:
        for job in jobs:
            submitted.append(executor.submit(function, job))
        for done, future in enumerate(futures.as_completed(submitted)):
            future.result()
            meter.advance(len(rank_share(total, done, len(jobs))))
    except BaseException:
        futures.wait([future for future in submitted if not future.cancel()])
        raise
    return [future.result() for future in submitted]
