"""A small FSDP job on gloo, saved with the calls and file names of verl's FSDPCheckpointManager."""

import random
from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from support.torch_ranks import state_by_name, whole


class Net(nn.Module):
    def __init__(self, seed=0):
        torch.manual_seed(seed)
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("shift", torch.rand(6))
        self.embed = nn.Embedding(7, 6)
        self.frozen = nn.Linear(6, 6, bias=False).requires_grad_(False)
        self.mlp = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 6))
        self.twins = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.2), nn.Linear(6, 6))
        self.head = nn.Linear(6, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.mlp(self.frozen(self.embed(tokens)) + self.shift)
        return self.head(self.twins(hidden) * self.gain).square().mean()


def job(kind, seed=0):
    model, size = Net(seed), dist.get_world_size()
    if kind.startswith("fsdp1"):
        mesh = init_device_mesh("cpu", (size,)) if kind == "fsdp1-mesh" else None
        options = {"device_id": torch.device("cpu"), "device_mesh": mesh, "use_orig_params": True}
        if kind == "fsdp1-flat":
            model, options["use_orig_params"] = model.requires_grad_(True), False
        model = FullyShardedDataParallel(model, **options)
    else:
        mesh = init_device_mesh("cpu", (size,))
        if kind != "fsdp2":
            mesh = init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("dp", "tp"))
        if kind == "tp":
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(model.mlp, mesh["tp"], plan)
            mesh = mesh["dp"]
        fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
    torch.manual_seed(seed + (0 if kind == "tp" else dist.get_rank()))
    return model, optimizer, scheduler


def train(model, optimizer, scheduler, steps=2):
    for _ in range(steps):
        model(torch.randint(7, (5,))).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def save(folder, model, optimizer, scheduler):
    is_fsdp1 = isinstance(model, FullyShardedDataParallel)
    sharded = FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    rng = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state()}
    extra = {"lr_scheduler": scheduler.state_dict(), "rng": rng | {"random": random.getstate()}}
    with sharded if is_fsdp1 else nullcontext():
        states = {"model": model.state_dict(), "optim": optimizer.state_dict()}
    folder.mkdir(parents=True, exist_ok=True)
    for name, state in (states | {"extra_state": extra}).items():
        file = f"{name}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
        torch.save(state, folder / file)


def saved(kind, folder):
    """The state at the save. Of FSDP1, only the weights."""
    train(*(parts := job(kind)))
    save(folder, *parts)
    if not kind.startswith("fsdp1"):
        return state_by_name(*parts[:2])
    with FullyShardedDataParallel.summon_full_params(parts[0]):
        return {name: whole(each) for name, each in parts[0].named_parameters()}
