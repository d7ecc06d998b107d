"""Run by test_dcp.py: save DTensors on four ranks, import, export, and load in other placements."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import anyshard

CASES = {
    "hybrid": {"rows": (Replicate(), Shard(0)), "copies": (Replicate(), Replicate())},
    "grid": {
        "both": (Shard(1), Shard(2)),
        "nested": (Shard(0), Shard(0)),
        "tp": (Replicate(), Shard(1)),
    },
}


def run(rank, folder):
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=200), world_size=4, rank=rank
    )
    mesh = init_device_mesh("cpu", (2, 2))
    for case, placements in CASES.items():
        torch.manual_seed(0)
        whole = {name: torch.randn(7, 5, 3).bfloat16() for name in placements}
        state = {name: distribute_tensor(whole[name], mesh, placements[name]) for name in whole}
        dcp.save({"model": state}, checkpoint_id=folder / f"{case}-in")
        if rank == 0:
            anyshard.import_checkpoint(folder / f"{case}-in", folder / case, fsync=False)
            anyshard.export(folder / case, folder / f"{case}-out", to="dcp")
        dist.barrier()
        other = (Shard(2), Shard(0))
        state = {name: distribute_tensor(whole[name] * 0, mesh, other) for name in whole}
        dcp.load({"model": state}, checkpoint_id=folder / f"{case}-out")
        for name, tensor in state.items():
            assert torch.equal(tensor.full_tensor(), whole[name]), name
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.multiprocessing.start_processes(run, (Path(sys.argv[1]),), 4, start_method="fork")
