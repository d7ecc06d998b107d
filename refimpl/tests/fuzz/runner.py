"""Fuzz the parsers under a cap on memory and on each case's CPU time.

A case may succeed or raise an anyshard.Error. Anything else is a finding, printed with the case's
number, which `--first N --cases 1` replays.

    python -m fuzz.runner --seconds 180            # each target in turn, from refimpl/tests
"""

import argparse
import faulthandler
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import anyshard
from fuzz import importers, native

TARGETS = native.TARGETS | importers.TARGETS
MEMORY_BYTES = 2**30  # beyond what the process has mapped at the start
CASE_SECONDS = 5


class TooSlow(BaseException):
    pass


@contextmanager
def capped(seconds, memory):
    """Raise TooSlow or MemoryError in the block. CPU time, so that a busy machine is no failure."""

    def expire(*_):
        raise TooSlow

    handler, limits = signal.signal(signal.SIGPROF, expire), resource.getrlimit(resource.RLIMIT_AS)
    if os.path.exists("/proc/self/statm"):
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + memory, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def fuzz(name, numbers, seconds=float("inf"), report=print):
    """Counts of the outcomes, and the number of distinct findings."""
    outcomes, seen, deadline = Counter(), set(), time.process_time() + seconds
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=memory, prefix="anyshard-") as folder:
        target = TARGETS[name](Path(folder))
        for number in numbers:
            if time.process_time() > deadline:
                break
            Path(folder, "case").write_text(str(number))  # Still there after a segfault.
            try:
                with capped(CASE_SECONDS, MEMORY_BYTES), warnings.catch_warnings(action="ignore"):
                    target.run(random.Random(number))
                outcomes["accepted"] += 1
            except anyshard.Error as error:
                outcomes[str(error.code)] += 1
            except (Exception, TooSlow) as error:
                outcomes["FINDING"] += 1
                frames = traceback.extract_tb(error.__traceback__)
                ours = [each for each in frames if "/anyshard/_" in each.filename] or frames
                if (place := (type(error), ours[-1].filename, ours[-1].name)) not in seen:
                    seen.add(place)
                    where = "".join(traceback.format_list(ours[-3:]))
                    report(f"{name}, case {number}: {error!r:.300}\n{where}")
    return outcomes, len(seen)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=180, help="of CPU time, for each target")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int, default=10**9)
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"no target is called {min(unknown)}")
    faulthandler.enable()
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    findings = 0
    for name in arguments.targets or TARGETS:
        numbers = range(arguments.first, arguments.first + arguments.cases)
        outcomes, distinct = fuzz(name, numbers, arguments.seconds)
        print(f"{name}: {outcomes.total():,} cases: {dict(outcomes.most_common())}")
        findings += distinct
    sys.exit(1 if findings else 0)


if __name__ == "__main__":
    main()
