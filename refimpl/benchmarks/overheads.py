"""What anyshard costs beside its I/O: checksums, memory, many regions, and starting up.

Memory is the rise of the peak resident size during one call, in a new process. It needs Linux.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from fastcrc import crc32
from harness import (
    PeakMemory,
    argument_parser,
    check_equal,
    describe_run,
    gpt2_with_adam,
    in_new_process,
    print_table,
    seconds,
)

import anyshard


def extra_mib(action, path, threads):
    state = gpt2_with_adam()
    with PeakMemory() as peak:
        if action == "save":
            anyshard.save(path, state, threads=threads)
        else:
            anyshard.open(path, threads=threads).load_into(state)
    return peak.nbytes / 2**20


def checksum_seconds(rounds, threads):
    data = [array.ravel().view(np.uint8).data for array in gpt2_with_adam().values()]
    with ThreadPoolExecutor(threads) as pool:
        times = [seconds(lambda: list(pool.map(crc32.iscsi, data))) for _ in range(rounds)]
    return statistics.median(times)


def many_regions_seconds(folder, rounds, rows=16_384):
    """CPU time, since nearly all of it is Python's."""
    whole = np.random.default_rng(0).random((rows, 8), np.float32)
    pieces = [np.s_[n : n + 1, :] for n in range(rows)]
    state = {"w": [anyshard.Shard(whole[at], whole.shape, region=at) for at in pieces]}
    times = []
    for number in range(rounds):
        start = time.process_time()
        anyshard.save(path := f"{folder}/rows-{number}", state)
        times.append(time.process_time() - start)
    check_equal({"w": anyshard.open(path).read("w")}, {"w": whole})
    return statistics.median(times)


def start_seconds(rounds, *command):
    run = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
    run()  # To warm up, and to let Python write its bytecode.
    return statistics.median(seconds(run) for _ in range(rounds))


def main():
    arguments = argument_parser(__doc__).parse_args()
    print(describe_run(arguments))
    alone = checksum_seconds(arguments.rounds, arguments.threads)
    rows = [["the state's CRC-32C, and nothing else", f"{alone:.3f} s"]]
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        path, narrow = f"{folder}/gpt2", f"{folder}/bfloat16"
        for action in ("save", "load"):
            extra = in_new_process(extra_mib, action, path, arguments.threads)
            rows.append([f"a {action}", f"{extra:.1f} MiB"])
        took = in_new_process(many_regions_seconds, folder, arguments.rounds)
        rows.append(["a save of 16,384 explicit one-row regions, in CPU time", f"{took:.2f} s"])
        anyshard.save(narrow, {"weight": np.ones((4, 4), ml_dtypes.bfloat16)})
        program = Path(sys.executable).with_name("anyshard")
        commands = {
            '`python -c "import numpy"`': (sys.executable, "-c", "import numpy"),
            "`anyshard --help`": (program, "--help"),
            "`anyshard inspect`": (program, "inspect", path),
            "`anyshard inspect`, one bfloat16 tensor": (program, "inspect", narrow),
        }
        for what, command in commands.items():
            rows.append([what, f"{start_seconds(arguments.rounds, *command):.2f} s"])
    print_table([None, "Result"], rows)


if __name__ == "__main__":
    main()
