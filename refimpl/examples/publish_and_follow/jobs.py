"""The two jobs: an FSDP2 trainer that publishes each step, and a tensor-parallel follower.

Each notes a digest of its weights at each step, gathered by PyTorch alone, for run.py to compare.
"""

import hashlib
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM

import anyshard.torch


def train(settings, note):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=1e-6)}
    manager = anyshard.torch.Manager(settings.checkpoints, keep_last=1)
    start = manager.resume(state) or 0
    torch.seed()  # So that after a restart, the same steps have other weights.

    with anyshard.torch.Publisher(
        settings.folder, dtype="bfloat16", full_every=20, keep_last=3
    ) as publisher:
        for step in range(start + 1, settings.steps + 1):
            tokens = torch.randint(model.config.vocab_size, (1, 16))
            model(tokens, labels=tokens).loss.backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            note("trained", step, digest_of(model))
            publisher.publish_async(step, {"model": model})
            if step % 10 == 0 and step < settings.steps:
                manager.save(step, state)


def follow(settings, note):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    config = AutoConfig.from_pretrained(settings.model)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    plan = {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
    plan["mlp.down_proj"] = RowwiseParallel()
    # SmolLM2 has nine heads, which two ranks cannot share, so attention sees whole activations.
    plan |= {f"self_attn.{x}_proj": ColwiseParallel(output_layouts=Replicate()) for x in "qkv"}
    plan["self_attn.o_proj"] = RowwiseParallel(input_layouts=Replicate())
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)

    follower, step, seen = anyshard.torch.Follower(settings.folder), None, None
    while step != settings.steps:
        newest = [follower.prefetch()]  # The old weights could be generating meanwhile.
        dist.broadcast_object_list(newest)
        if newest[0] in (None, seen):
            time.sleep(0.5)
            continue
        note("updating", seen := newest[0])
        step = follower.update({"model": model})
        note("followed", step, digest_of(model))
        with torch.no_grad():
            model(torch.tensor([[1, 2, 3]]))


def digest_of(model):
    digest = hashlib.sha256()
    for _, weight in sorted(model.named_parameters()):
        weight = weight.detach().to(torch.bfloat16)
        whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
        if dist.get_rank() == 0:
            digest.update(whole.contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()
