"""State that a job keeps in its own classes and containers comes back, or is refused."""

from collections import Counter, defaultdict, deque

import numpy as np
import pytest
import torch
from torch import nn, optim

from anyshard.torch import RNG, Manager, PerRank, load, save
from support.helpers import refused
from support.torch_ranks import assert_equal, layers, state_by_name, take_steps


class Counting(optim.Adam):
    """Has more in its state dict, but only after a step."""

    extra = None

    def state_dict(self):
        return super().state_dict() | ({"extra": self.extra} if self.extra else {})

    def load_state_dict(self, state):
        self.extra = state.pop("extra", None)
        super().load_state_dict(state)


def test_an_optimizers_own_state_dict_entries_come_back(path):
    first, second = layers().bfloat16(), layers(1).bfloat16()
    saved, fresh = Counting(first.parameters()), Counting(second.parameters())
    save(path, {"model": first, "optimizer": saved})
    load(path, {"model": second, "optimizer": fresh})
    assert fresh.extra is None

    take_steps(first, saved)
    saved.extra = {"calls": 2, "norm": torch.ones(2)}
    saved.state[first[0].bias]["wide"] = torch.rand(5)
    save(path, {"model": first, "optimizer": saved}, overwrite=True)
    load(path, {"model": second, "optimizer": fresh})
    assert_equal(fresh.extra, saved.extra)
    assert_equal(state_by_name(second, fresh), state_by_name(first, saved))


class Wrapper(optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.inner = [optim.Adam(model.parameters())]


class Container(Wrapper):
    def state_dict(self):
        return self.inner[0].state_dict()

    def load_state_dict(self, state):
        self.inner[0].load_state_dict(state)


@pytest.mark.parametrize("kind", [Wrapper, Container])
def test_the_state_of_an_optimizer_inside_another_is_not_lost(path, kind):
    def job(model):
        state = {"model": model, "optimizer": kind(model)}
        if kind is Wrapper:
            with refused("invalid_argument", "'optimizer'", "'inner'"):
                save(path, state)
            state["inner"] = state["optimizer"].inner
        return state, (model, state["optimizer"].inner[0])

    (first, trained), (second, fresh) = job(layers()), job(layers(1))
    take_steps(*trained)
    save(path, first)
    load(path, second)
    assert_equal(state_by_name(*fresh), state_by_name(*trained))


def test_empty_groups_and_groups_that_share_a_rate_get_their_own_settings(path):
    def job(rate):
        model = layers()
        groups = [{"params": each} for each in (model[0].parameters(), [], model[1].parameters())]
        return {"model": model, "optimizer": optim.SGD(groups, lr=rate)}

    first = job(1.0)
    for group, rate in zip(first["optimizer"].param_groups, (0.5, 0.25, 0.125), strict=True):
        group["lr"] = rate
    save(path, first)
    for rate in (1.0, torch.tensor(1.0)):
        load(path, second := job(rate))
        assert [group["lr"] for group in second["optimizer"].param_groups] == [0.5, 0.25, 0.125]


def test_a_function_that_renames_parameters_leaves_the_kind_of_optimizer_alone(path):
    model = nn.ModuleDict({"body": layers()})
    take_steps(model["body"], optimizer := optim.Adam(model.parameters()))
    save(path, {"model": model, "optimizer": optimizer})
    state = {"model": (body := layers(1)), "optimizer": optim.Adam(body.parameters())}
    load(path, state, rename="body.{}".format)
    assert_equal(state_by_name(*state.values()), state_by_name(model["body"], optimizer))


def test_a_modules_load_hooks_see_the_loaded_tensors(path):
    def refresh(module, incompatible):
        module.cached = module.weight.detach() * 2

    save(path, layers())
    model = layers(1)
    model[1].register_load_state_dict_post_hook(refresh)
    load(path, model)
    assert_equal(model[1].cached, layers()[1].weight * 2)


class Shadow(nn.Module):
    def __init__(self, **tensors):
        super().__init__()
        self.tensors = tensors

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, state):
        self.tensors = state


def test_a_module_with_its_own_kind_of_state_dict_is_a_stateful_object(path):
    save(path, {"model": Shadow(a=torch.ones(2), b=torch.ones(1))})
    load(path, {"model": (shadow := Shadow())})
    assert_equal(shadow.tensors, {"a": torch.ones(2), "b": torch.ones(1)})
    with refused("mismatch", "saved but not asked for: 'b'"):
        load(path, nn.ParameterDict({"a": torch.zeros(2)}))


def test_containers_are_filled_in_place_as_the_job_may_refer_to_them(path):
    saved = {
        "progress": {"epoch": 3, "losses": [1.0, 0.5]},
        "history": {"accuracy": [0.9]},
        "tokens": Counter(a=2),
        "seen": {1},
        "window": deque([4], 2),
        "counts": np.arange(3),
    }
    save(path, saved | {"own": PerRank([7]), "first": [1], "second": [2], "grown": np.ones(2)})
    losses, own, placeholder = [], [], []
    held = {
        "progress": {"epoch": 0, "losses": losses, "stale": 1},
        "history": defaultdict(list),
        "tokens": Counter(a=5),
        "seen": {2},
        "window": deque([0], 2),
        "counts": np.zeros(3, int),
    }
    state = held | {"own": PerRank(own), "first": placeholder, "second": placeholder, "grown": None}
    load(path, state)
    assert all(state[key] is held[key] for key in held)
    assert held.pop("counts").tolist() == saved.pop("counts").tolist()
    assert held == saved and (losses, own) == ([1.0, 0.5], [7])
    assert (state["first"], state["second"], state["grown"].tolist()) == ([1], [2], [1, 1])


def test_a_number_that_became_a_tensor_comes_back_as_one(path):
    saved = {"best": torch.tensor(0.25), "last": {"loss": torch.tensor(0.5), "epoch": 2}}
    save(path, saved)
    load(path, state := {"best": float("inf"), "last": {"loss": None, "epoch": 0}})
    assert_equal(state, saved)


def test_a_saved_member_that_has_no_place_is_reported(path):
    save(path, {"stats": {"loss": torch.ones(1), "tokens": 5}, "step": 1})
    with refused("mismatch", "saved but not asked for: 'stats.tokens'"):
        load(path, state := {"stats": {"loss": torch.zeros(1)}})
    assert load(path, state, partial=True).unused == ("stats.tokens",)


def test_generators_resume_although_a_later_entry_draws_from_them(path):
    class Loader:
        def state_dict(self):
            return {"seed": torch.rand(1).item()}

        def load_state_dict(self, state):
            torch.rand(7)

    state = {"rng": RNG(), "loader": Loader()}
    save(path, state)
    expected = torch.rand(3)
    load(path, state)
    assert_equal(torch.rand(3), expected)


def test_faulty_options_are_refused_while_there_is_nothing_to_resume(path):
    with pytest.raises(TypeError, match="polcy"):
        Manager(path).resume({}, polcy="fresh")
    with refused("invalid_argument", "policy is one of"):
        Manager(path).resume({}, policy="new")
