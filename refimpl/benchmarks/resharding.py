"""Resharding GPT-2 + Adam: while loading, and offline.

The new ranks are real processes that load at once, and a time is that of the slowest. A load's
limit is plain preadv of exactly the ranges that it read. Offline, it is copying the files.
"""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import (
    argument_parser,
    check_equal,
    describe_run,
    gpt2_with_adam,
    interleaved,
    print_ratios,
    print_table,
    seconds,
    warm_free_memory,
)
from peers import BASELINE
from ranks import on_ranks, slowest
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import init_device_mesh

import anyshard
from anyshard import Mesh, Shard
from anyshard._storage import files


def rows(size):
    return Mesh(dp=size).split("dp", 0)


def columns(size):
    return Mesh(tp=size).split("tp", -1)


def flat(size):
    return Mesh(dp=size).flatten().pad(axis="dp").split("dp")


TIMED = [(rows, 4, rows, 3), (rows, 4, columns, 2), (flat, 3, rows, 2)]
COUNTED = [*TIMED, (rows, 8, rows, 64), (rows, 64, rows, 8)]
OFFLINE = [(rows, 8, rows, 3), (rows, 8, columns, 8)]


def label(saved, before, loaded, after):
    return f"load {saved.__name__} on {before} as {loaded.__name__} on {after}"


def local_part(array, kind, size, rank):
    """What `rank` holds in one of the three layouts above, cut with NumPy."""
    if kind is flat:
        array = np.pad(array.ravel(), (0, -array.size % size))
    dim = -1 if kind is columns else 0
    each = -(-array.shape[dim] // size)
    return np.split(array, [rank * each, (rank + 1) * each], axis=dim)[1]


def ranges_read(work, needed):
    """The file, offset and length of each read of chunks that `work` makes."""
    ranges, read_into = [], files.read_into

    def noted(file, at, into, **options):
        ranges.append((file, at, sum(map(len, into))))
        read_into(file, at, into, **options)

    with mock.patch.object(files, "read_into", noted):
        work()
    if sum(length for *_, length in ranges) < sum(array.nbytes for array in needed.values()):
        raise SystemExit("it read past files.read_into, so its ranges are not known")
    return ranges


class Rank:
    """One rank's arrays, as Shards for anyshard and as DTensors for DCP."""

    def __init__(self, state, kind, size, rank):
        self.kind, self.rank, layout = kind, rank, kind(size)
        self.expected = {name: local_part(a, kind, size, rank) for name, a in state.items()}
        self.arrays = {name: array.copy() for name, array in self.expected.items()}
        self.shards = {name: Shard(a, state[name].shape, layout) for name, a in self.arrays.items()}

    def dtensors(self):
        mesh, tensors = init_device_mesh("cpu", (dist.get_world_size(),)), {}
        for name, shard in self.shards.items():
            split = dtensor.Shard(len(shard.shape) - 1 if self.kind is columns else 0)
            whole = torch.empty(shard.shape, device="meta")
            tensors[name] = dtensor.DTensor.from_local(
                torch.from_numpy(shard.array),
                mesh,
                [split],
                shape=whole.shape,
                stride=whole.stride(),
            )
        return tensors

    def load(self, path, threads):
        anyshard.open(path, threads=threads).load_into(self.shards, rank=self.rank)

    def checked(self, load):
        for array in self.arrays.values():
            array.fill(-1)
        result = load()
        check_equal(self.arrays, self.expected)
        return result

    def ranges_read(self, path):
        return ranges_read(partial(self.checked, partial(self.load, path, 1)), self.arrays)


def save_as(path, state, kind, size):
    save_id = anyshard.new_save_id()
    for rank in range(size):
        shards = Rank(state, kind, size, rank).shards
        anyshard.save_part(path, shards, rank=rank, world_size=size, save_id=save_id)
    anyshard.commit(path, save_id=save_id)


def save_with_dcp(path, state, kind, threads):
    own = Rank(state, kind, dist.get_world_size(), dist.get_rank())
    dcp.save(own.dtensors(), checkpoint_id=path)


def read_plainly(ranges, memory, threads):
    """Into memory as large as the targets, so that the cache helps no more than in a load."""

    def read(number):
        own, at = np.array_split(memory, threads)[number].data, 0
        for file, offset, length in ranges[number::threads]:
            at = 0 if at + length > len(own) else at
            descriptor = os.open(file, os.O_RDONLY)
            at += os.preadv(descriptor, [own[at : at + length]], offset)
            os.close(descriptor)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, range(threads)))


def load_on_rank(folder, state, case, rounds, threads):
    own, path = Rank(state, *case[2:], dist.get_rank()), f"{folder}/anyshard"
    memory = np.ones(sum(array.nbytes for array in own.arrays.values()), np.uint8)
    plainly = partial(read_plainly, own.ranges_read(path), memory, threads)

    def checked(load):
        return {"load": own.checked(partial(slowest, load))}

    contenders = {
        BASELINE: lambda: {"load": slowest(plainly)},
        "anyshard": partial(checked, partial(own.load, path, threads)),
    }
    if os.path.isdir(theirs := f"{folder}/dcp"):
        contenders["DCP"] = partial(
            checked, partial(dcp.load, own.dtensors(), checkpoint_id=theirs)
        )
    return {name: each["load"] for name, each in interleaved(rounds, contenders).items()}


def time_load(case, state, arguments):
    """Seconds by contender."""
    saved, before, _, after = case
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        save_as(f"{folder}/anyshard", state, saved, before)
        if saved is not flat:  # DCP cannot load a flattened tensor by rows.
            on_ranks(before, arguments.threads, save_with_dcp, f"{folder}/dcp", state, saved)
        job = folder, state, case, arguments.rounds
        return on_ranks(after, arguments.threads, load_on_rank, *job)


def copy_files(source, destination, threads):
    def copy(file):
        target = destination / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
        with open(target, "rb") as written:
            os.fsync(written.fileno())

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(copy, [file for file in source.rglob("*") if file.is_file()]))


def reshard(source, destination, case, threads):
    *_, kind, size = case
    anyshard.reshard(source, destination, layout={"*": kind(size)}, threads=threads)


def time_offline(case, state, arguments):
    """Seconds by contender."""

    def timed(work):
        warm_free_memory(state.values())
        took = seconds(work)
        checkpoint = anyshard.open(new)
        check_equal({name: checkpoint.read(name) for name in state}, state)
        shutil.rmtree(new)
        return {"time": took}

    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        source, new, threads = Path(folder, "source"), Path(folder, "new"), arguments.threads
        save_as(source, state, *case[:2])
        works = {
            BASELINE: partial(copy_files, source, new, threads),
            "anyshard": partial(reshard, source, new, case, threads),
        }
        medians = interleaved(arguments.rounds, {n: partial(timed, f) for n, f in works.items()})
    return {name: each["time"] for name, each in medians.items()}


def amplification(case, state, arguments):
    saved, before, loaded, after = case
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        save_as(path := f"{folder}/source", state, saved, before)
        if case in OFFLINE:
            work = partial(reshard, path, f"{folder}/new", case, arguments.threads)
            ranges = ranges_read(work, state)
        else:
            ranks = (Rank(state, loaded, after, rank) for rank in range(after))
            ranges = [each for own in ranks for each in own.ranges_read(path)]
    return sum(length for *_, length in ranges) / sum(array.nbytes for array in state.values())


def main():
    parser = argument_parser(__doc__, scalable=True)
    parser.add_argument("--only", choices=["loads", "offline", "bytes"])
    arguments = parser.parse_args()
    loads, offline, count = (arguments.only in (None, n) for n in ("loads", "offline", "bytes"))
    state, table, ratios = gpt2_with_adam(arguments.scale), [], {}
    print(f"{describe_run(arguments)}, torch {torch.__version__}; seconds")
    for case in COUNTED if count else TIMED * loads:
        saved, before, loaded, after = case
        cells = [None] * 3
        if loads and case in TIMED:
            times = time_load(case, state, arguments)
            ratios[label(*case)] = times[BASELINE], times["anyshard"], times.get("DCP")
            cells = times[BASELINE], times["anyshard"], times.get("DCP", "cannot")
        layouts = f"{saved.__name__} on {before}", f"{loaded.__name__} on {after}"
        read = f"{amplification(case, state, arguments):.2f}" if count else None
        table.append([*layouts, *cells, read])
    for case in OFFLINE * offline:
        saved, before, loaded, after = case
        result = f"to {loaded.__name__} on {after}"
        cells = *time_offline(case, state, arguments).values(), None
        ratios[f"offline reshard {result}"] = cells
        read = f"{amplification(case, state, arguments):.2f}"
        table.append([f"{saved.__name__} on {before}", f"offline, {result}", *cells, read])
    print_table(["Saved", "Loaded", "Baseline", "anyshard", "DCP", "Bytes read / needed"], table, 2)
    if ratios:
        print_ratios(ratios)


if __name__ == "__main__":
    main()
