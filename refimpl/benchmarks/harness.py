"""What the benchmarks share: the workload, the plain-I/O limit, interleaved timing and tables."""

import argparse
import ctypes
import mmap
import os
import platform
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from anyshard import slot_name  # This imports the whole API, so that no timing includes that.

PAGE = mmap.PAGESIZE
_MOST_BUFFERS = 1024


def gpt2_shapes(scale=1):
    """The 148 parameters of GPT-2 small. For a rehearsal, `scale` cuts the matrices' rows."""
    shapes = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    layer = {
        "ln_1": (768,),
        "attn.c_attn": (768, 2304),
        "attn.c_proj": (768, 768),
        "ln_2": (768,),
        "mlp.c_fc": (768, 3072),
        "mlp.c_proj": (3072, 768),
    }
    modules = {f"h.{n}.{name}": shape for n in range(12) for name, shape in layer.items()}
    for name, shape in (modules | {"ln_f": (768,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {
        name: (max(round(rows * scale), 16), *rest) if rest else (rows,)
        for name, (rows, *rest) in shapes.items()
    }


def gpt2_with_adam(scale=1):
    """444 float32 arrays of random values, 1.49 GB in all."""
    random = np.random.default_rng(0)
    return {
        slot_name(name, slot) if slot else name: random.random(shape, np.float32)
        for name, shape in gpt2_shapes(scale).items()
        for slot in (None, "exp_avg", "exp_avg_sq")
    }


def small_tensors(count=5000):
    random = np.random.default_rng(0)
    return {f"layer.{n}.weight": random.random((64, 128), np.float32) for n in range(count)}


def _shares(arrays, threads):
    """The arrays' bytes end to end, in one share of whole pages per thread."""
    each = -(-sum(array.nbytes for array in arrays) // (threads * PAGE)) * PAGE
    shares, at = [[] for _ in range(threads)], 0
    for array in arrays:
        data = array.reshape(-1).view(np.uint8).data
        while len(data):
            taken = data[: each - at % each]
            shares[at // each].append(taken)
            data, at = data[len(taken) :], at + len(taken)
    return shares


def _plain_transfer(folder, arrays, threads, flags, call, fsync=False):
    def run(number, buffers):
        descriptor = os.open(os.path.join(folder, str(number)), flags)
        for start in range(0, len(buffers), _MOST_BUFFERS):
            some = buffers[start : start + _MOST_BUFFERS]
            if call(descriptor, some) != sum(map(len, some)):
                raise OSError("a short transfer")
        if fsync:
            os.fsync(descriptor)
        os.close(descriptor)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(run, range(threads), _shares(list(arrays), threads)))


def plain_write(folder, arrays, threads):
    """The limit for a save: writev into one file per thread, and fsync."""
    os.makedirs(folder)
    _plain_transfer(folder, arrays, threads, os.O_WRONLY | os.O_CREAT, os.writev, fsync=True)


def plain_read(folder, arrays, threads):
    """The limit for a load: readv straight into the arrays."""
    _plain_transfer(folder, arrays, threads, os.O_RDONLY, os.readv)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def warm_free_memory(arrays):
    """Touch and free as much memory as a save of `arrays` needs.

    A virtual machine may hand idle pages back to its host. Whoever writes to them next waits up to
    four times as long, so a save's time would depend on what ran before it.
    """
    np.ones(sum(array.nbytes for array in arrays), np.uint8)


def in_new_process(function, *arguments):
    """Call it where no cache of layouts or documents is warm."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


class PeakMemory:
    """How far the resident set rose in the block, by the kernel's own high-water mark."""

    def __enter__(self):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        self._before = self._status("VmRSS")
        return self

    def __exit__(self, *exception):
        self.nbytes = self._status("VmHWM") - self._before

    def _status(self, key):
        return int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0]) * 1024


def interleaved(rounds, contenders):
    """Medians by contender and measure. Each contender is a function returning {measure: seconds}.

    One more round comes first, to warm up, and the order rotates from round to round.
    """
    names, samples = list(contenders), {}
    for number in range(rounds + 1):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            for measure, value in contenders[name]().items():
                samples.setdefault(name, {}).setdefault(measure, []).append(value)
    return {
        name: {measure: statistics.median(values[1:]) for measure, values in samples[name].items()}
        for name in names
    }


def check_equal(loaded, expected):
    for name, array in expected.items():
        if not np.array_equal(loaded[name], array):
            raise SystemExit(f"{name} was not loaded as it was saved")


def argument_parser(description, scalable=False):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--folder", default="/dev/shm" if os.path.isdir("/dev/shm") else None)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    if scalable:
        parser.add_argument("--scale", type=float, default=1, help="below 1, to rehearse")
    return parser


def describe_run(arguments):
    scale = getattr(arguments, "scale", 1)
    return (
        f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()},"
        f" in {arguments.folder}, {arguments.threads} threads, medians of {arguments.rounds}"
        f"{'' if scale == 1 else f', a rehearsal at {scale} of the size'}"
    )


def print_table(header, rows, labels=1):
    """As docs/benchmarks.md holds it. A float is seconds, and None an empty cell."""

    def cell(value):
        if isinstance(value, float):
            return f" {value:.{3 if value < 1 else 2}f} |"
        return " |" if value is None else f" {value} |"

    lines = ["|" + "".join(map(cell, row)) for row in (header, *rows)]
    lines.insert(1, "|" + "---|" * labels + "--:|" * (len(header) - labels))
    print("", *lines, sep="\n", flush=True)


RATIOS = ("Work", "Time / the baseline's", "Speed / DCP's")


def print_ratios(works):
    """Rows for the page's table of ratios, from the baseline's, anyshard's and DCP's seconds."""
    rows = [
        [work, baseline and f"{ours / baseline:.2f}", dcp and f"{dcp / ours:.1f}"]
        for work, (baseline, ours, dcp) in works.items()
    ]
    print_table(RATIOS, rows)
