"""Stop and resume train.py in several ways, and compare each with a run that never stopped.

    python prove_resume.py

Each job is real processes over gloo on loopback. States are compared after gathering them with
PyTorch alone. The exit status is 1 if any comparison fails.
"""

import contextlib
import io
import logging
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import train
from torch.distributed.tensor import DTensor

import anyshard

STOP, END = 3, 6
ROUNDING = 1e-5  # Another mesh adds gradients in another order. A step is about 0.01.
PRELOADED = ["anyshard.torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.optim"]

SAME_MESH = [("fsdp", 3), ("fsdp-tp", 4), ("zero", 2)]
RESIZES = {
    ("fsdp", 3): [("fsdp", 2), ("fsdp-tp", 4), ("ddp", 2)],
    ("fsdp-tp", 4): [("fsdp", 1), ("zero", 3)],
    ("zero", 2): [("hsdp", 4)],
}


def gathered(state):
    """Every parameter, buffer, moment, step count and setting, whole and by its plain name."""
    model, optimizer = getattr(state["model"], "module", state["model"]), state["optimizer"]
    tensors = dict(model.state_dict())
    group_of = {p: group for group in optimizer.param_groups for p in group["params"]}
    states = getattr(optimizer, "optim", optimizer).state
    for name, parameter in model.named_parameters():
        tensors |= {f"{name}/{slot}": each for slot, each in states.get(parameter, {}).items()}
        for key in ("lr", "weight_decay") if parameter in group_of else ():
            tensors[f"{name}/{key}"] = torch.tensor(group_of[parameter][key], dtype=torch.float64)
    return {
        name: (each.full_tensor() if isinstance(each, DTensor) else each).clone()
        for name, each in tensors.items()
    }


def run_rank(rank, size, scratch, words):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    logging.disable()  # PyTorch warns of each gather over two mesh axes.
    store = dist.FileStore(f"{scratch}/store", size)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120)
    )
    seen = {}

    def observe(step, state):
        if not seen or step in (STOP, END):
            seen[step] = gathered(state)

    with contextlib.redirect_stdout(io.StringIO()):
        try:
            train.train(train.parse_arguments(words), observe)
        except anyshard.Error as error:
            seen["error"] = str(error)
    torch.save(seen, f"{scratch}/{rank}.pt")
    os._exit(0)  # Without waiting for peers, one of which may be dead.


def run_job(directory, mesh, *options):
    """The states that the job passed through by step, and the ranks' exit statuses."""
    style, size = mesh
    words = [directory, "--style", style, "--steps", END, "--save-every", STOP, *options]
    context = multiprocessing.get_context("forkserver")  # Imports PyTorch once for all jobs.
    context.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            context.Process(
                target=run_rank, args=(rank, size, scratch, list(map(str, words))), daemon=True
            )
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(300)
        seen = {}
        for file in sorted(Path(scratch).glob("*.pt"), reverse=True):
            for step, found in torch.load(file).items():  # ZeRO's ranks each have some moments.
                seen[step] = found if step == "error" else seen.get(step, {}) | found
    return seen, [process.exitcode for process in ranks]


def stopped_copy(run, name):
    """What the run's folder would hold had it been stopped after its first save."""
    shutil.copytree(run / f"step-{STOP}", run.with_name(name) / f"step-{STOP}")
    return run.with_name(name)


def is_identical(first, second):
    def bits(state):
        return {name: (t.dtype, t.shape, t.numpy().tobytes()) for name, t in state.items()}

    return bits(first) == bits(second)


def distance(first, second):
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)


def label(mesh):
    return f"{mesh[0]} on {mesh[1]}"


def same_mesh(scratch, mesh):
    """With dropout, so the generators count too. Another seed leaves nothing right by chance."""
    run = scratch / f"dropout {label(mesh)}"
    whole, _ = run_job(run, mesh, "--dropout", 0.1)
    resumed, _ = run_job(
        stopped_copy(run, f"{run.name} again"), mesh, "--dropout", 0.1, "--seed", 9
    )
    passed = min(resumed) == STOP and is_identical(resumed[END], whole[END])
    yield f"{label(mesh)}, resumed: step {END} is the same bit for bit", passed


def other_meshes(scratch, mesh):
    run = scratch / label(mesh)
    whole, _ = run_job(run, mesh)
    for other in RESIZES[mesh]:
        change = f"{label(mesh)} -> {label(other)}"
        resumed, _ = run_job(stopped_copy(run, change), other, "--seed", 9)
        exact = min(resumed) == STOP and is_identical(resumed[STOP], whole[STOP])
        yield f"{change}: all {len(whole[STOP])} tensors and settings are exact", exact
        apart = distance(resumed[END], whole[END])
        yield f"{change}: step {END} differs by {apart:.1e}", apart < ROUNDING


def killed(scratch, mesh):
    run = scratch / "killed"
    first, statuses = run_job(run, mesh, "--die-in-save", END, "--timeout", 10)
    passed = statuses[-1] == -signal.SIGKILL and f"rank {mesh[1] - 1} " in first.get("error", "")
    yield f"{label(mesh)}, killed in a save: {first.pop('error', 'no error')}", passed
    resumed, _ = run_job(run, mesh, "--seed", 9)
    passed = min(resumed) == STOP and is_identical(resumed[END], first[END])
    yield f"it resumes from step {STOP}, and step {END} is the same bit for bit", passed


def main():
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        proofs = [(same_mesh, mesh) for mesh in SAME_MESH]
        proofs += [(other_meshes, mesh) for mesh in RESIZES] + [(killed, ("fsdp", 2))]
        for proof, mesh in proofs:
            for claim, passed in proof(Path(scratch), mesh):
                print("ok    " if passed else "FAILED", claim, flush=True)
                failures += not passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
