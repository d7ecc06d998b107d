"""The PyTorch adapter's own conventions are frozen too: `1.0/pytorch` was saved from `trained`."""

import random
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import torch

import anyshard.torch
from support.resuming import Holder


def fresh():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    model.register_buffer("seen", torch.zeros(1, dtype=torch.bfloat16))
    return {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "extras": Holder(),
        "loader": anyshard.torch.PerRank(Holder()),
        "rng": anyshard.torch.RNG(),
        "step": 0,
    }


def trained():
    """Set without arithmetic, so that no version of PyTorch gives other bits."""
    job = fresh()
    job["model"].seen.fill_(2.5)
    job["optimizer"].param_groups[0].update(lr=0.25, betas=(0.5, 0.75))
    for number, parameter in enumerate(job["model"].parameters()):
        weights, gradient, first, second = torch.arange(4.0 * parameter.numel()).chunk(4)
        parameter.data, parameter.grad = weights.view_as(parameter), gradient.view_as(parameter)
        job["optimizer"].state[parameter] = {
            "step": torch.tensor(7.0 + number),
            "exp_avg": first.view_as(parameter),
            "exp_avg_sq": second.view_as(parameter),
        }
    job["optimizer"].state["restarts"] = 2
    job["extras"].state = {
        "average": torch.tensor([1.5, -2.0]),
        "mappings": [Counter({30: 1}), OrderedDict(b=1, a=2), {"anyshard.torch": 1}],
        "others": (deque([1, 2], 3), {4}, frozenset({5}), torch.bfloat16, torch.device("cpu")),
    }
    random.seed(1)
    np.random.seed(2)
    torch.manual_seed(3)
    loader = Holder({"cursor": 12, "order": torch.tensor([2, 0, 1])})
    return job | {"loader": anyshard.torch.PerRank(loader), "step": 1000}


def summary(job):
    group = job["optimizer"].param_groups[0]
    return repr(
        [
            *(job["model"].state_dict(), group["lr"], group["betas"], job["step"]),
            *((p.grad, sorted(job["optimizer"].state[p].items())) for p in group["params"]),
            *(job["optimizer"].state["restarts"], job["extras"].state, job["loader"].value.state),
            *(random.random(), np.random.random(), torch.rand(1).item()),
        ]
    )


def test_the_job_resumes():
    expected, job = summary(trained()), fresh()
    anyshard.torch.load(Path(__file__).with_name("1.0") / "pytorch", job)
    assert summary(job) == expected
