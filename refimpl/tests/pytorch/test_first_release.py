"""What the first release saved in other forms than today's still resumes.

Commit ce9a57d wrote the fixture, from `trained()`.
"""

import torch
from torch import optim

import anyshard
from anyshard.torch import load
from support.helpers import REPOSITORY
from support.resuming import WithExtra
from support.torch_ranks import assert_equal

FIXTURE = REPOSITORY / "refimpl/tests/fixtures/anyshard-pytorch"


class Halving(optim.SGD):
    """Its state dict loses bits, which a save of the state as it is kept did not."""

    calls = 0

    def state_dict(self):
        given = super().state_dict()
        states = {key: own | {"m": own["m"].half()} for key, own in given["state"].items()}
        return given | {"state": states, "calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
        super().load_state_dict(state)


class AcceleratedOptimizer(optim.Optimizer):
    """The fixture has only this name of Accelerate's wrapper."""

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.state, self.param_groups = optimizer.state, optimizer.param_groups

    def state_dict(self):
        return self.optimizer.state_dict()


def fresh():
    model = WithExtra(1, 1)
    wrapped = AcceleratedOptimizer(optim.SGD([model.bias]))
    last = {"loss": None, "epoch": 0}
    return {"model": model, "own": Halving([model.weight]), "wrapped": wrapped, "last": last}


def trained():
    job = fresh()
    model = job["model"]
    model.weight.data, model.bias.data = torch.ones(1, 1), torch.ones(1)
    model.extra, job["own"].calls = torch.arange(3), 4
    job["own"].state[model.weight] = {"m": torch.full((1, 1), 1 / 3), "q": [torch.eye(2), None]}
    job["wrapped"].state[model.bias] = {"momentum_buffer": torch.full((1,), 0.5)}
    return job | {"last": {"loss": torch.tensor(0.25), "epoch": 2}}


def summary(job):
    states = [list(job[key].state.values()) for key in ("own", "wrapped")]
    return job["model"].state_dict(), states, job["own"].calls, job["last"]


def test_it_resumes():
    assert anyshard.open(FIXTURE).optimizers["wrapped"].algorithm == "AcceleratedOptimizer"
    job = fresh()
    assert load(FIXTURE, job).unused == ()
    assert_equal(summary(job), summary(trained()))
