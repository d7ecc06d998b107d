"""Import and export ruda and boostr checkpoints with Adam's moments. Neither framework is run.

Large tensors are timed against a copy of the same files, and many small ones against a parse of
the same files by their format's library. Neither peer checks or reshards anything.
"""

import os
import shutil
import tempfile
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import numpy as np
from harness import (
    argument_parser,
    describe_run,
    gpt2_shapes,
    interleaved,
    seconds,
    warm_free_memory,
)
from safetensors.numpy import load_file

import anyshard


def small_shapes(count):
    kinds = [(64,), (16, 64), (64, 16), (16,), (24, 24)]
    return {f"layer.{n}.weight": kinds[n % len(kinds)] for n in range(count)}


def write_job(folder, form, shapes, world_size):
    """The framework's files: flat shards for ruda, and ZeRO-3's whole tensors for boostr."""
    random, state = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        state[name] = random.random(shape, np.float32)
        for slot in ("exp_avg", "exp_avg_sq"):
            array = random.random(shape, np.float32)
            state[anyshard.slot_name(name, slot)] = anyshard.Shard(array, parameter=name, slot=slot)
    adam = anyshard.Optimizer(state={name: {"step": 7} for name in shapes})
    anyshard.save(whole := folder.with_name("whole"), state, optimizers=adam, fsync=False)
    how = {"layout": {"*": anyshard.Mesh(dp=world_size).own("dp", 0)}, "order": list(shapes)}
    how = {"layout": "flat"} if form == "ruda" else how
    anyshard.reshard(whole, whole, world_size=world_size, overwrite=True, **how)
    anyshard.export(whole, folder, to=form)
    shutil.rmtree(whole)


def tensor_files(folder):
    return [file for file in sorted(folder.glob("*/*")) if file.suffix != ".json"]


def parse(source, destination, threads):
    destination.mkdir()
    for file in tensor_files(source):
        msgpack.unpackb(file.read_bytes()) if file.suffix == ".mpk" else load_file(file)


def copy(source, destination, threads):
    def one(number, file):
        with open(shutil.copyfile(file, destination / str(number)), "rb") as written:
            os.fsync(written.fileno())

    destination.mkdir()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(one, *zip(*enumerate(tensor_files(source)), strict=True)))


def measure(root, form, shapes, world_size, peer, arguments):
    job, imported, out = root / "job", root / "imported", root / "out"
    threads = {"threads": arguments.threads}
    write_job(job, form, shapes, world_size)
    anyshard.import_checkpoint(job, imported)
    size = sum(file.stat().st_size for file in tensor_files(job))
    operations = {
        "import": lambda: anyshard.import_checkpoint(job, out, **threads),
        "export": lambda: anyshard.export(imported, out, to=form, **threads),
        "peer": lambda: peer(job, out, **threads),
    }

    def timed(operation):
        warm_free_memory([np.empty(size, np.uint8)])
        taken = seconds(operation)
        shutil.rmtree(out)
        return {"seconds": taken}

    times = interleaved(arguments.rounds, {k: lambda v=v: timed(v) for k, v in operations.items()})
    least = times["peer"]["seconds"]
    cells = [form, f"{len(shapes):,}", world_size, f"{size / 1e6:,.0f}"]
    cells.append(f"{peer.__name__}, {least:.3f}")
    for name in ("import", "export"):
        tracemalloc.start()
        operations[name]()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        if anyshard.diff(job, out, tensors_only=True):
            raise SystemExit(f"{form}: the {name} differs from its source")
        shutil.rmtree(out)
        taken = times[name]["seconds"]
        cells += [f"{taken:.2f} ({taken / least:.1f}x)", f"{peak / 2**20:.0f}"]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    shutil.rmtree(job)
    shutil.rmtree(imported)


def main():
    workloads = {
        "large": [(gpt2_shapes(), 4, copy)],
        "small": [(small_shapes(3000), 8, parse)],
        "ranks": [(small_shapes(300), ranks, parse) for ranks in (16, 160)],
    }
    parser = argument_parser(__doc__)
    parser.add_argument("--workload", choices=workloads, action="append")
    parser.add_argument("--format", choices=("ruda", "boostr"), action="append")
    arguments = parser.parse_args()
    print(describe_run(arguments), end="\n\n")
    print("| Format | Parameters | Ranks | MB | Peer | Import | Peak MiB | Export | Peak MiB |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    warnings.filterwarnings("ignore", ".* did not come from ruda")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for form in arguments.format or ("ruda", "boostr"):
            for name in arguments.workload or workloads:
                for workload in workloads[name]:
                    measure(Path(folder), form, *workload, arguments)


if __name__ == "__main__":
    main()
