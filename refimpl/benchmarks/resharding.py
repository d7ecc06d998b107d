"""Resharding GPT-2 + Adam: while loading, and offline.

A load's limit is plain preadv of exactly the ranges that it read. The new ranks load one after
another in this process, each with all the threads. Offline, the limit is copying the files.
"""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from harness import argument_parser, describe_run, gpt2_with_adam, interleaved, seconds

import anyshard
from anyshard import Mesh, Shard
from anyshard._storage import files


def rows(size):
    return Mesh(dp=size).split("dp", 0)


def columns(size):
    return Mesh(tp=size).split("tp", -1)


def flat(size):
    return Mesh(dp=size).flatten().pad(axis="dp").split("dp")


def local_part(array, kind, size, rank):
    """What `rank` holds in one of the three layouts above, cut with NumPy."""
    if kind is flat:
        array = np.pad(array.ravel(), (0, -array.size % size))
    dim = -1 if kind is columns else 0
    each = -(-array.shape[dim] // size)
    return np.split(array, [rank * each, (rank + 1) * each], axis=dim)[1]


def save_as(path, state, kind, size):
    save_id = anyshard.new_save_id()
    for rank in range(size):
        shards = {
            k: Shard(local_part(a, kind, size, rank), a.shape, kind(size)) for k, a in state.items()
        }
        anyshard.save_part(path, shards, rank=rank, world_size=size, save_id=save_id)
    anyshard.commit(path, save_id=save_id)


class Load:
    """Every rank of a new layout loads its share."""

    def __init__(self, path, state, kind, size, threads):
        self.path, self.threads = path, threads
        layout = kind(size)
        self.targets = [
            {
                k: Shard(np.ones(layout.local_shape(a.shape, r), a.dtype), layout=layout)
                for k, a in state.items()
            }
            for r in range(size)
        ]
        with mock.patch.object(files, "read_into", wraps=files.read_into) as spy:
            self.run()
        self.ranges = [
            (f, at, sum(map(len, buffers))) for (f, at, buffers), _ in spy.call_args_list
        ]
        self.nbytes = sum(length for *_, length in self.ranges)
        for rank, targets in enumerate(self.targets):
            for name, shard in targets.items():
                if not np.array_equal(shard.array, local_part(state[name], kind, size, rank)):
                    raise SystemExit(f"rank {rank} did not load {name} as it was saved")

    def run(self):
        for rank, targets in enumerate(self.targets):
            anyshard.open(self.path, threads=self.threads).load_into(targets, rank=rank)

    def read_plainly(self, memory):
        """Into memory as large as the targets, so that the cache helps no more than in a load."""

        def read(number):
            own, at = np.array_split(memory, self.threads)[number].data, 0
            for file, offset, length in self.ranges[number :: self.threads]:
                at = 0 if at + length > len(own) else at
                descriptor = os.open(file, os.O_RDONLY)
                at += os.preadv(descriptor, [own[at : at + length]], offset)
                os.close(descriptor)

        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(read, range(self.threads)))


def copy_files(source, destination, threads):
    def copy(file):
        target = destination / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
        with open(target, "rb") as written:
            os.fsync(written.fileno())

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(copy, [file for file in source.rglob("*") if file.is_file()]))


def report(label, rounds, limit, ours, amplification, after=lambda: None):
    def timed(work):
        times = {"time": seconds(work)}
        after()
        return times

    medians = interleaved(rounds, {"limit": partial(timed, limit), "ours": partial(timed, ours)})
    limit, ours = medians["limit"]["time"], medians["ours"]["time"]
    print(f"| {label} | {limit:.3f} | {ours:.3f} | {ours / limit:.2f} | {amplification} |")


def main():
    arguments = argument_parser(__doc__).parse_args()
    threads, state = arguments.threads, gpt2_with_adam()
    memory = np.ones(sum(array.nbytes for array in state.values()), np.uint8)
    print(f"{describe_run(arguments)}; seconds")
    print("| Work | The limit | anyshard | Time / the limit's | Bytes read / needed |")
    print("|---" * 5 + "|")
    loads = [
        (rows, 4, rows, 3),
        (rows, 4, columns, 2),
        (flat, 3, rows, 2),
        (rows, 8, rows, 64),
        (rows, 64, rows, 8),
    ]
    for saved, before, loaded, after in loads:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as path:
            save_as(path, state, saved, before)
            load = Load(path, state, loaded, after, threads)
            label = f"load: {saved.__name__} {before} -> {loaded.__name__} {after}"
            ratio = f"{load.nbytes / memory.nbytes:.2f}"
            report(label, arguments.rounds, partial(load.read_plainly, memory), load.run, ratio)

    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        source, new = Path(folder, "eight"), Path(folder, "three")
        save_as(source, state, rows, 8)
        reshard = partial(anyshard.reshard, source, new, world_size=3, threads=threads)
        copy = partial(copy_files, source, new, threads)
        report(
            "offline: rows 8 -> rows 3",
            arguments.rounds,
            copy,
            reshard,
            "",
            partial(shutil.rmtree, new),
        )
        reshard()
        Load(new, state, rows, 1, threads)


if __name__ == "__main__":
    main()
