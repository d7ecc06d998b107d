"""Real ranks over gloo on loopback, for the benchmarks that need a job."""

import os
import sys
import tempfile
import warnings

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from harness import seconds


def on_ranks(size, threads, work, *arguments):
    """Call `work(*arguments, threads)` on `size` forked ranks, which share the threads out."""
    sys.stdout.flush()
    with tempfile.TemporaryDirectory() as folder:
        job = size, f"{folder}/store", max(threads // size, 1), work, arguments
        mp.start_processes(_run_rank, job, size, start_method="fork")


def slowest(work):
    """The seconds that the slowest rank takes."""
    dist.barrier()
    took = torch.tensor(seconds(work))
    dist.all_reduce(took, dist.ReduceOp.MAX)
    return took.item()


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def _run_rank(rank, size, store, threads, work, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    work(*arguments, threads)
    dist.barrier()
    dist.destroy_process_group()
