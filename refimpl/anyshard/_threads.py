"""Run jobs on a few threads. File I/O, CRCs, codecs and NumPy copies all release the GIL."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from anyshard._errors import Code, Error

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_BY_DEFAULT = 8  # The ranks of one machine all save at once.


_own = threading.local()


def is_called_off() -> bool:
    """Whether the work that this thread shares has failed elsewhere, so that waiting is in vain."""
    return any(getattr(_own, "failures", ()))


def thread_count(requested: int | None) -> int:
    if requested is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, _MOST_BY_DEFAULT)
    if not isinstance(requested, int) or requested < 1:
        raise Error(Code.INVALID_ARGUMENT, f"threads must be at least 1, not {requested!r}")
    return requested


def share_out(jobs: Sequence[Job], worker: Callable[[Iterator[Job]], None], threads: int) -> None:
    """Call `worker` once per thread with an iterator over the jobs that no other has taken.

    The first failure ends every iterator, and is raised when all workers have stopped, so nothing
    touches the caller's arrays afterwards, even after Ctrl-C. This is no ThreadPoolExecutor because
    that refuses work at interpreter exit, when a background save may still be running.
    """
    waiting = deque(jobs)
    failures: list[BaseException] = []

    def take() -> Iterator[Job]:
        while not failures:
            try:
                job = waiting.popleft()
            except IndexError:
                return
            yield job

    inherited = getattr(_own, "failures", ())

    def work(done: threading.Event) -> None:
        _own.failures = (*inherited, failures)
        try:
            worker(take())
        except BaseException as error:
            failures.append(error)
        done.set()

    helpers: dict[threading.Thread, threading.Event] = {}
    try:
        for _ in range(min(threads, len(jobs)) - 1):
            done = threading.Event()
            helper = threading.Thread(target=work, args=[done], name="anyshard")
            helpers[helper] = done
            try:
                helper.start()
            except RuntimeError:  # No more threads to be had; those running take all the jobs.
                break
        _own.failures = (*inherited, failures)
        worker(take())
    except BaseException as error:
        failures.insert(len(failures) if isinstance(error, Exception) else 0, error)
    _own.failures = inherited
    while helpers:
        try:
            # One that has not begun will find no job. Thread.join cannot be called again after
            # Ctrl-C, which makes it take the thread for ended.
            for helper, done in helpers.items():
                if helper.ident is not None:
                    done.wait()
            helpers.clear()
        except BaseException as interruption:
            failures.insert(0, interruption)
    if failures:
        raise failures[0]


def map_threads(
    function: Callable[[Job], Result], jobs: Sequence[Job], threads: int
) -> list[Result]:
    results: dict[int, Result] = {}

    def worker(numbers: Iterator[int]) -> None:
        for number in numbers:
            results[number] = function(jobs[number])

    share_out(range(len(jobs)), worker, threads)
    return [results[number] for number in range(len(jobs))]


def call_all(calls: Sequence[Callable[[], object]], threads: int | None = None) -> None:
    """All at once, or begun in order on so many threads."""
    map_threads(lambda call: call(), calls, threads or len(calls))
