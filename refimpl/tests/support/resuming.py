"""The rule of the PyTorch adapter, as a check: what plain state dicts resume, anyshard resumes."""

import copy
import io
import pickle
import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.tensor import DTensor

import anyshard
from anyshard.torch import load, save, save_async
from support.torch_ranks import assert_equal

ROUTES = ("blocking", "async", "torch.save", "dcp")
NATIVE = ROUTES[:2]


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class WithExtra(nn.Linear):
    def __init__(self, *shape, extra=None):
        super().__init__(*shape)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def mlp(width=6):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width))


def with_optimizer(model, kind=torch.optim.AdamW, **settings):
    trained = [each for each in model.parameters() if each.requires_grad]
    return {"model": model, "optimizer": kind(trained, **{"lr": 0.05} | settings)}


def square_loss(state):
    dtype = next(p.dtype for p in state["model"].parameters() if p.is_floating_point())
    return (state["model"](torch.randn(3, 4).to(dtype)) - 1).float().square().mean()


def train(state, steps, loss=square_loss):
    """The losses, which show any difference that a state dict would hide."""
    losses = []

    @torch.enable_grad()
    def closure():
        state["optimizer"].zero_grad()
        losses.append(loss(state))
        losses[-1].backward()
        return losses[-1]

    for step in steps:
        torch.manual_seed(step)
        state["optimizer"].step(closure)
        if "scheduler" in state:
            state["scheduler"].step()
    state["optimizer"].zero_grad()
    return [each.detach() for each in losses]


def flattened(tree):
    """With this rank's plain tensors for any other kind."""
    if isinstance(tree, DTensor):
        return flattened(tree.to_local())
    if hasattr(tree, "__tensor_flatten__"):
        return {name: flattened(getattr(tree, name)) for name in tree.__tensor_flatten__()[0]}
    if isinstance(tree, io.BytesIO):
        return tree.getvalue()
    if isinstance(tree, dict):
        return {key: flattened(each) for key, each in tree.items()}
    return tree.detach().contiguous() if isinstance(tree, torch.Tensor) else tree


def write(route, path, state):
    if route in NATIVE:
        return save(path, state) if route == "blocking" else save_async(path, state).wait()
    dicts = {key: getattr(each, "state_dict", lambda x=each: x)() for key, each in state.items()}
    source = path.with_suffix(".source")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if route == "torch.save":
            torch.save(dicts, source)
        else:
            if isinstance(state.get("optimizer"), torch.optim.Optimizer):
                dicts["optimizer"] = get_optimizer_state_dict(state["model"], state["optimizer"])
            dcp.save(dicts, checkpoint_id=source)
        return anyshard.import_checkpoint(source, path)


def carried(state):
    try:
        torch.save(state, file := io.BytesIO())
    except (pickle.PicklingError, AttributeError):  # It holds a local function.
        return copy.deepcopy(state)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def check_resumes(make, route, path, loss=square_loss):
    """A new job that has loaded must go on exactly as the one that saved.

    Plain PyTorch is first shown to manage that.
    """

    def new(seed):
        torch.manual_seed(seed)
        return make()

    def future(state):
        return train(state, range(3, 6), loss), flattened(dict(state["model"].state_dict()))

    train(first := new(0), range(3), loss)
    write(route, path, first)
    control = new(1)
    for key in first:
        control[key].load_state_dict(carried(first[key].state_dict()))
    expected = future(first)
    assert_equal(future(control), expected, "plain PyTorch")
    load(path, second := new(1))
    assert_equal(future(second), expected)
    return second
