"""Optimizer state returns as it was: on its parameters, in its form, and in place."""

import pytest
import torch
from torch import nn, optim

import anyshard
from anyshard.torch import load, save
from support.helpers import refused
from support.resuming import ROUTES, Holder, check_resumes, mlp, train, with_optimizer, write
from support.torch_ranks import assert_equal


@pytest.mark.parametrize("route", ROUTES[:3])
@pytest.mark.parametrize(
    "holder", [lambda t: t, lambda t: {"a": t.detach()}, lambda t: Holder([t])]
)
def test_a_parameter_outside_any_module_has_its_state(path, route, holder):
    def job(value):
        bare = torch.full((2,), value, requires_grad=True)
        state = with_optimizer(mlp()) | {"bare": holder(bare), "its": optim.Adam([bare])}
        return state, bare

    (first, trained), (second, fresh) = job(1.0), job(2.0)
    trained.square().sum().backward()
    first["its"].step()
    write(route, path, first)
    load(path, second)
    assert_equal(second["its"].state_dict(), first["its"].state_dict())
    assert_equal(second["bare"].state[0] if isinstance(second["bare"], Holder) else fresh, trained)


def test_an_optimizer_alone_goes_by_the_order_of_its_parameters(path, caplog):
    train(first := with_optimizer(mlp()), range(2))
    save(path, {"optimizer": first["optimizer"]})
    load(path, {"optimizer": (fresh := with_optimizer(mlp())["optimizer"])})
    assert_equal(fresh.state_dict(), first["optimizer"].state_dict())
    assert not caplog.text
    save(path, first | {"model": first["model"][0]}, overwrite=True)
    assert "(6, 6) that is in no module" in caplog.text


def test_a_bare_parameter_keeps_its_pending_gradient(path):
    first, second = torch.ones(2, requires_grad=True), torch.zeros(2, requires_grad=True)
    first.square().sum().backward()
    save(path, {"scale": first}, gradients=True)
    load(path, {"scale": second})
    assert_equal(second.grad, first.grad)


class Reloading(optim.SGD):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.was_loaded = True


@pytest.mark.parametrize("route", ROUTES[:3])
@pytest.mark.parametrize("kind", [optim.SGD, Reloading])
def test_state_returns_with_its_strides_and_in_place(path, route, kind):
    def job(scale):
        state = with_optimizer(nn.Linear(3, 3), kind, lr=torch.tensor(scale))
        own = {"momentum_buffer": torch.rand(3, 3).T, "bases": [torch.rand(4, 2).T, None]}
        state["optimizer"].state[state["model"].weight] = own
        return state, dict(own, bases=own["bases"][0], lr=state["optimizer"].param_groups[0]["lr"])

    def found(state):
        own = state["optimizer"].state[state["model"].weight]
        assert own["bases"][1:] == [None]
        return dict(own, bases=own["bases"][0], lr=state["optimizer"].param_groups[0]["lr"])

    (first, saved), (second, live) = job(0.5), job(1.0)
    write(route, path, first)
    assert "optimizer/weight/bases.0" in anyshard.open(path).tensors
    for state in (second, fresh := with_optimizer(nn.Linear(3, 3), kind, lr=torch.tensor(1.0))):
        load(path, state)
        assert_equal(found(state), saved)
        assert [found(state)[key].stride() for key in saved] == [(1, 3), (1, 2), ()]
    assert all(each is live[key] for key, each in found(second).items())
    assert hasattr(fresh["optimizer"], "was_loaded") == (kind is Reloading)


@pytest.mark.parametrize("route", ROUTES)
def test_sparse_adam_resumes(path, route):
    def make():
        return with_optimizer(nn.Embedding(5, 2, sparse=True), optim.SparseAdam)

    check_resumes(make, route, path, lambda s: s["model"](torch.randint(5, (3,))).square().sum())


@pytest.mark.parametrize("route", ROUTES[2:])
@pytest.mark.parametrize(("saved", "live"), [(optim.RMSprop, optim.Adam), (optim.Adam, optim.SGD)])
def test_an_import_of_another_kind_of_optimizer_is_refused(path, route, saved, live):
    train(first := with_optimizer(mlp(), saved), range(1))
    write(route, path, first)
    with refused("mismatch", "not in the checkpoint: 'optimizer/0.weight/"):
        load(path, with_optimizer(mlp(), live))


class Projector:
    pass


def test_an_object_that_only_a_pickle_can_hold_is_refused(path):
    state = with_optimizer(mlp(), optim.SGD)
    state["optimizer"].state[state["model"][0].bias] = {"projector": Projector()}
    with refused("invalid_argument", "Projector"):
        save(path, state)
    write("torch.save", path, state)
    with refused("mismatch", "Projector", "'0.bias'"):
        load(path, with_optimizer(mlp(), optim.SGD))


def test_an_import_is_matched_by_name_though_the_optimizer_has_its_own_load(path):
    train(
        first := with_optimizer(
            nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), Reloading, momentum=0.5
        ),
        range(1),
    )
    write("dcp", path, first)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    load(path, {"model": model, "optimizer": (backwards := Reloading([*model.parameters()][::-1]))})
    assert_equal(backwards.state[model[0].bias], first["optimizer"].state[first["model"][0].bias])


class Bare(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})


@pytest.mark.parametrize("route", ROUTES[:3])
def test_settings_and_counts_keep_their_shapes_and_types(path, route):
    first, second = (with_optimizer(mlp(), Bare) for _ in range(2))
    settings = {"sum": torch.ones(1), "pair": [torch.tensor(1.0)], "dtype": torch.half, "step": 2}
    first["optimizer"].param_groups[0].update(settings)
    write(route, path, first)
    load(path, second)
    assert_equal(second["optimizer"].state_dict(), first["optimizer"].state_dict())

    first["optimizer"].state[first["model"][0].bias] = {"step": torch.ones(1)}
    write(route, other := path.with_name("other"), first)
    load(other, second)
    assert_equal(second["optimizer"].state[second["model"][0].bias]["step"], torch.ones(1))


def test_state_that_is_no_dict_comes_back_and_a_mere_value_is_no_optimizer(path):
    first, second = (with_optimizer(mlp(), Bare) for _ in range(2))
    first["optimizer"].state[first["model"][0].bias] = torch.ones(6)
    save(path, first)
    load(path, second)
    assert_equal(second["optimizer"].state[second["model"][0].bias], torch.ones(6))
    save(path, first | {"optimizer": {"kind": "adamw"}}, overwrite=True)
    assert load(path, with_optimizer(mlp()), strict=False).missing == ("optimizer",)


def test_numbered_state_goes_by_the_imports_names_if_the_job_has_reordered_it(path):
    train(first := with_optimizer(mlp()), range(1))
    write("torch.save", path, first)
    backwards = optim.AdamW([*(model := mlp()).parameters()][::-1])
    load(path, {"model": model, "optimizer": backwards})
    assert_equal(backwards.state[model[0].bias], first["optimizer"].state[first["model"][0].bias])
