"""Save and load in one process: anyshard beside plain I/O and its peers.

All fsync what they write, load both in place and into fresh memory, and have their output compared.
Loads read from a warm page cache, or with --cold from the disk.
"""

import ctypes
import gc
import os
import re
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from harness import (
    PAGE,
    argument_parser,
    check_equal,
    describe_run,
    gpt2_with_adam,
    in_new_process,
    interleaved,
    print_ratios,
    print_table,
    seconds,
    small_tensors,
    warm_free_memory,
)
from peers import BASELINE, NAMES, contender_named

SAVE, IN_PLACE, FRESH = "save", "load in place", "load into fresh memory"
FIRST_SAVE, FIRST_LOAD = "first save", "first load in place"
WORKLOADS = {
    "gpt2": gpt2_with_adam,
    "small": lambda scale: small_tensors(max(round(5000 * scale), 16)),
}
_MOST_FIRSTS = 3  # Each takes a process of its own.


def files_in(path):
    return [file for file in Path(path).rglob("*") if file.is_file()]


def evict(path):
    """Drop a folder's files from the page cache, and return their size."""
    for file in (files := files_in(path)):
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sum(file.stat().st_size for file in files)


def bytes_from_disk():
    return int(re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.M)[1])


def release_memory():
    """Unmap the last load's files, and leave the heap no used pages to pass off as fresh."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def touch(arrays):
    """Write to every page, so that an array which only maps its file has to be read and copied."""
    for array in arrays.values():
        array.reshape(-1).view(np.uint8)[::PAGE] |= 0


def timed_save(contender):
    release_memory()
    warm_free_memory(contender.state.values())
    return seconds(contender.save)


def timed_load(contender, measure, way, cold=False):
    state, loaded = contender.state, contender.targets
    for target in loaded.values():
        target.fill(-1)
    release_memory()
    if cold:
        needed = min(evict(contender.path), sum(array.nbytes for array in state.values()))
        before = bytes_from_disk()
    warm_free_memory(state.values())
    start = time.perf_counter()
    if measure == FRESH:
        touch(loaded := contender.load(way))
    else:
        contender.load_into(loaded, way)
    took = time.perf_counter() - start
    if cold and (read := bytes_from_disk() - before) < 0.99 * needed:
        raise SystemExit(
            f"{type(contender).__name__} read only {read:,} of {needed:,} bytes from a disk,"
            " so its cache was not cold. Is --folder on a local disk?"
        )
    check_equal(loaded, state)
    return took


def remove(path):
    shutil.rmtree(path)
    os.sync()  # Or the next contender's fsync would pay for the removal.


def one_round(contender, cold):
    took = timed_save(contender)
    times = {(SAVE, None): took} if contender.has_writer else {}
    for measure in (IN_PLACE, FRESH):
        for way in contender.ways + contender.cold_ways * cold:
            times[measure, way] = timed_load(contender, measure, way, cold)
    remove(contender.path)
    return times


def compare(workload, names, arguments, cold=False):
    """By contender and measure: the median seconds of its best way, and which way that is."""
    state = WORKLOADS[workload](arguments.scale)
    targets = {name: np.empty_like(array) for name, array in state.items()}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        job = os.path.abspath(f"{folder}/run"), state, targets, arguments.threads
        rounds = {name: partial(one_round, contender_named(name)(*job), cold) for name in names}
        gc.freeze()  # Or each collection would search the modules of all the libraries.
        medians = interleaved(arguments.rounds, rounds)
        gc.unfreeze()
    times, ways = ({name: {} for name in names} for _ in range(2))
    for name in names:
        for (measure, way), took in sorted(medians[name].items(), key=lambda item: -item[1]):
            times[name][measure], ways[name][measure] = took, way
    return times, ways


def first_time(name, way, path, scale, threads):
    """A save of the small tensors or, given a way, a load. Imports are not timed."""
    state = WORKLOADS["small"](scale)
    targets = {key: np.empty_like(array) for key, array in state.items()}
    contender = contender_named(name)(path, state, targets, threads)
    return timed_load(contender, IN_PLACE, way) if way else timed_save(contender)


def add_first_times(times, ways, arguments):
    """A save and a load each get a new process, as at the start of a job and of its resume."""
    samples = {}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        path = os.path.abspath(f"{folder}/run")
        for name in [*times] * min(arguments.rounds, _MOST_FIRSTS):
            for measure, way in ((FIRST_SAVE, None), (FIRST_LOAD, ways[name][IN_PLACE])):
                job = name, way, path, arguments.scale, arguments.threads
                samples.setdefault((name, measure), []).append(in_new_process(first_time, *job))
            remove(path)
    for (name, measure), each in samples.items():
        if measure == FIRST_LOAD or SAVE in times[name]:
            times[name][measure] = statistics.median(each)


def report(title, times, ways, columns):
    """`columns` has, for each measure, its heading and the name of its row among the ratios."""
    rows = [[name, *map(own.get, columns)] for name, own in times.items()]
    print_table([title, *(heading for heading, _ in columns.values())], rows)
    print()
    for name, best in ways.items():
        if len(contender_named(name).ways + contender_named(name).cold_ways) > 1:
            print(f"- {name} was fastest in place by {best[IN_PLACE]!r}, fresh by {best[FRESH]!r}")
    sides = [times.get(name, {}) for name in (BASELINE, "anyshard", "DCP")]
    print_ratios({work: [each.get(key) for each in sides] for key, (_, work) in columns.items()})


def main():
    parser = argument_parser(__doc__, scalable=True)
    parser.add_argument("--workload", choices=WORKLOADS, action="append")
    parser.add_argument("--peer", choices=NAMES[2:], action="append", help="default: all")
    parser.add_argument("--quick", action="store_true", help="the same as --peer DCP")
    parser.add_argument("--cold", action="store_true", help="load from a cold cache; needs Linux")
    arguments = parser.parse_args()
    names = [*NAMES[:2], *(arguments.peer or (["DCP"] if arguments.quick else NAMES[2:]))]
    in_memory, cold = str(arguments.folder).startswith("/dev/shm"), arguments.cold
    place = "tmpfs" if in_memory else "disk"
    source, load = ("a cold disk", "cold load") if cold else (place, "load")
    print(f"{describe_run(arguments)}; seconds")
    for workload in arguments.workload or WORKLOADS:
        times, ways = compare(workload, names, arguments, cold)
        if workload == "gpt2":
            title = f"On {place}"
            columns = {
                SAVE: (SAVE, f"save to {place}"),
                IN_PLACE: (f"{load} in place", f"load from {source}"),
                FRESH: (f"{load} into fresh memory", f"load from {source} into fresh memory"),
            }
        else:
            add_first_times(times, ways, arguments)
            tensors = f"{len(WORKLOADS[workload](arguments.scale)):,} tensors"
            title = f"{tensors} of 32 KiB, on {place}"
            columns = {
                FIRST_SAVE: (FIRST_SAVE, f"{tensors}, first save"),
                SAVE: ("later saves", f"{tensors}, save"),
                FIRST_LOAD: (FIRST_LOAD, f"{tensors}, first load"),
                IN_PLACE: (f"later {load}s in place", f"{tensors}, {load}"),
                FRESH: (f"later {load}s into fresh memory", f"{tensors}, {load} into fresh memory"),
            }
        report(title, times, ways, columns)


if __name__ == "__main__":
    main()
