"""dcp.save and dcp.load, through anyshard's StorageWriter and StorageReader and through DCP's own.

The state is GPT-2 with Adam, as DTensors on real ranks over gloo. Both writers get the same
threads, and both sync their files. A time is that of the whole call on the slowest rank, DCP's
planning included, and every load is checked.
"""

import shutil
import tempfile
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import argument_parser, describe_run, interleaved, warm_free_memory
from pytorch_job import COLUMNS, ROWS, Job
from ranks import on_ranks, say, slowest

import anyshard.torch


def compare(folder, rounds, threads):
    job, path = Job(ROWS), f"{folder}/checkpoint"
    targets = {"load": job} | (
        {"load by columns": Job(COLUMNS)} if dist.get_world_size() > 1 else {}
    )

    def one_round(writer, reader):
        state = job.for_dcp()
        warm_free_memory(shard.numpy() for shard in job.shards())
        times = {"save": slowest(lambda: dcp.save(state, storage_writer=writer(path)))}
        for measure, target in targets.items():
            target.spoil()
            load = partial(dcp.load, target.for_dcp(), storage_reader=reader(path))
            times[measure] = slowest(load)
            target.check()
        if dist.get_rank() == 0:
            shutil.rmtree(path)
        return times

    ours = anyshard.torch.StorageWriter, anyshard.torch.StorageReader
    contenders = {
        "anyshard": partial(one_round, *(partial(each, threads=threads) for each in ours)),
        "DCP": partial(
            one_round, partial(dcp.FileSystemWriter, thread_count=threads), dcp.FileSystemReader
        ),
    }
    medians = interleaved(rounds, contenders)
    for measure, own in medians["anyshard"].items():
        theirs = medians["DCP"][measure]
        say(
            f"| {dist.get_world_size()} | {measure} | {own:.3f} s | {theirs:.3f} s"
            f" | {theirs / own:.1f}x the speed |"
        )


def main():
    arguments = argument_parser(__doc__).parse_args()
    print(f"{describe_run(arguments)}, torch {torch.__version__}, GPT-2 + Adam (1.49 GB)")
    print("\n| Ranks | Call | The plug-in | DCP's own | Against DCP |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for size in (1, 2):
            on_ranks(size, arguments.threads, compare, folder, arguments.rounds)


if __name__ == "__main__":
    main()
