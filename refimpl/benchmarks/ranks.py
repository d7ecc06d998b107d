"""Real ranks over gloo on loopback, for the benchmarks that need a job."""

import os
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from harness import seconds


def on_ranks(size, threads, work, *arguments):
    """Call `work(*arguments, threads)` on `size` forked ranks, which share the threads out.

    Returns what it returns on rank 0.
    """
    sys.stdout.flush()
    with tempfile.TemporaryDirectory() as folder:
        job = size, folder, max(threads // size, 1), work, arguments
        mp.start_processes(_run_rank, job, size, start_method="fork")
        return pickle.loads(Path(folder, "result").read_bytes())


def slowest(work):
    """The seconds that the slowest rank takes."""
    dist.barrier()
    took = torch.tensor(seconds(work))
    dist.all_reduce(took, dist.ReduceOp.MAX)
    return took.item()


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def _run_rank(rank, size, folder, threads, work, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    result = work(*arguments, threads)
    if rank == 0:
        Path(folder, "result").write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()
