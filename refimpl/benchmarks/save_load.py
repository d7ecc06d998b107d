"""Save and load in one process: anyshard beside plain writev/readv and its peers.

All fsync what they write, and have their output compared. Only anyshard computes and checks
checksums of the data. Loads read from a warm page cache, except those that --cold adds.
"""

import os
import shutil
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import (
    argument_parser,
    check_equal,
    describe_run,
    gpt2_with_adam,
    interleaved,
    seconds,
    small_tensors,
    warm_free_memory,
)
from peers import CONTENDERS

ALWAYS = ("writev/readv", "anyshard", "DCP")


WORKLOADS = {"gpt2": ("GPT-2 + Adam", gpt2_with_adam), "small": ("5,000 x 32 KiB", small_tensors)}


def evict(path):
    """Drop a folder's files from the page cache. They are all synced, so none stays."""
    for file in Path(path).rglob("*"):
        if file.is_file():
            with open(file, "rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round(contender, path, state, targets, threads, cold):
    save, load = contender(path, state, targets, threads)

    def checked_load():
        for target in targets.values():
            target.fill(-1)
        start = time.perf_counter()
        loaded = load()
        took = time.perf_counter() - start
        check_equal(loaded, state)
        return took

    warm_free_memory(state.values())
    times = {"save": seconds(save), "load": checked_load()}
    if cold:
        evict(path)
        times["cold load"] = checked_load()
    shutil.rmtree(path)
    os.sync()  # Or the next contender's fsync would pay for the removal.
    return times


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, action="append")
    parser.add_argument("--quick", action="store_true", help="DCP is the only peer")
    parser.add_argument("--cold", action="store_true", help="also load from a cold cache")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    torch.set_num_threads(arguments.threads)
    names = ALWAYS if arguments.quick else tuple(CONTENDERS)
    print(f"{describe_run(arguments)}, torch {torch.__version__}; seconds")
    print(f"| Work | {' | '.join(names)} | Time / baseline's | Speed / DCP's |")
    print("|---" * (len(names) + 3) + "|")
    for label, make in map(WORKLOADS.get, arguments.workload or WORKLOADS):
        state = make()
        targets = {name: np.empty_like(array) for name, array in state.items()}
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            work = f"{folder}/run", state, targets, arguments.threads, arguments.cold
            rounds = {name: partial(one_round, CONTENDERS[name], *work) for name in names}
            medians = interleaved(arguments.rounds, rounds)
        for measure in medians["anyshard"]:
            limit, ours, dcp, *_ = times = [medians[name][measure] for name in names]
            cells = " | ".join(f"{each:.3f}" for each in times)
            print(f"| {label}: {measure} | {cells} | {ours / limit:.2f} | {dcp / ours:.1f} |")


if __name__ == "__main__":
    main()
