"""Train the small transformer, resuming from the latest checkpoint if there is one.

torchrun --nproc-per-node 3 train.py run --style fsdp --steps 20
torchrun --nproc-per-node 4 train.py run --style fsdp-tp --steps 40
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from transformer import STYLES, Batches, Transformer, make_optimizer, parallelize

import anyshard.torch

ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def train(arguments, observe=lambda step, state: None):
    """`observe` sees the state at the start, and after each step."""
    torch.manual_seed(arguments.seed)
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    model = Transformer(arguments.dropout).to(device)
    model, share, shares = parallelize(model, arguments.style, device)
    torch.manual_seed(arguments.seed + share)
    optimizer = make_optimizer(model, arguments.style)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5, 30], gamma=0.8)
    batches = Batches(share, shares)

    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "batches": batches,
        "rng": anyshard.torch.RNG(),
    }
    manager = anyshard.torch.Manager(arguments.directory, keep_last=2)
    start = manager.resume(state, policy="fresh") or 0
    say(f"resumed from step {start}" if start else "starting afresh")
    observe(start, state)

    for step in range(start + 1, arguments.steps + 1):
        loss = model(next(batches).to(device))
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        observe(step, state)
        if step % arguments.save_every == 0:
            say(f"step {step}: loss {loss.item():.4f}")
            dies = step == arguments.die_in_save and dist.get_rank() == dist.get_world_size() - 1
            options = {"timeout": arguments.timeout, "progress": die if dies else None}
            manager.save_async(step, state, overlap=True, **options)
    manager.wait()


def die(done, total):
    """End this process with its part half written, unless torchrun has restarted it."""
    if ATTEMPT == 0:
        os.kill(os.getpid(), signal.SIGKILL)


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def parse_arguments(words=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", help="where the checkpoints go")
    parser.add_argument("--style", choices=STYLES, default="fsdp")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=5)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=60, help="for a rank that has died")
    parser.add_argument("--die-in-save", type=int, metavar="STEP", help="kill the last rank then")
    return parser.parse_args(words)


def join_job():
    """Over NCCL if each rank has a GPU, and otherwise over gloo."""
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and the dead ranks' addresses must not be found in it.
    own_keys = dist.PrefixStore(f"attempt {ATTEMPT}", store)
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "nccl" if has_gpus else "gloo"
    dist.init_process_group(backend, store=own_keys, rank=rank, world_size=size)
    say(f"{size} ranks over {backend}")


if __name__ == "__main__":
    join_job()
    train(parse_arguments())
    dist.destroy_process_group()
