"""Modules, optimizers and stateful objects, with no process group."""

import copy
import random
import threading
from collections import Counter, OrderedDict, deque
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import anyshard
from anyshard.torch import RNG, Manager, PerRank, load, save, save_async
from support.helpers import refused
from support.resuming import Holder
from support.torch_ranks import assert_equal, layers, state_by_name, take_steps

OPTIMIZERS = {
    "AdamW": partial(optim.AdamW, amsgrad=True),
    "fused Adam": partial(optim.Adam, fused=True),
    "Adam with a tensor rate": lambda ps: optim.Adam(ps, lr=torch.tensor(0.01), foreach=False),
    "SGD": optim.SGD,
    "SGD with momentum": partial(optim.SGD, momentum=0.9),
    "RMSprop": partial(optim.RMSprop, centered=True, momentum=0.5),
    "Adagrad": optim.Adagrad,
    "Adafactor": optim.Adafactor,
    "NAdam": optim.NAdam,
    "ASGD": optim.ASGD,
    "LBFGS": partial(optim.LBFGS, max_iter=2),
}
if hasattr(optim, "Muon"):
    OPTIMIZERS["Muon"] = lambda ps: optim.Muon([p for p in ps if p.ndim == 2])


def job(make_optimizer=optim.AdamW, seed=0, dtype=torch.float32):
    model = layers(seed).to(dtype)
    return {"model": model, "optimizer": make_optimizer(model.parameters())}


def trained(*arguments, **options):
    state = job(*arguments, **options)
    take_steps(*state.values())
    return state


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_fresh_optimizer_resumes_bit_for_bit(path, name):
    first, second = trained(OPTIMIZERS[name]), job(OPTIMIZERS[name], seed=1)
    first["optimizer"].param_groups[0]["lr"] *= 0.5
    save(path, first)
    load(path, second)
    assert_equal(state_by_name(*second.values()), state_by_name(*first.values()))
    for state in (first, second):
        take_steps(*state.values())
    assert_equal(state_by_name(*second.values()), state_by_name(*first.values()))


def test_the_checkpoint_has_plain_names_roles_and_ties(path):
    model = layers()
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    model.register_buffer("kept", torch.ones(2, dtype=torch.bfloat16))
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    optimizer = optim.AdamW([{"params": model.parameters(), "name": "all"}], weight_decay=0.2)
    take_steps(model, optimizer, 3)
    save(path, {"model": model, "optimizer": optimizer, "step": 3})

    saved = anyshard.open(path)
    assert {
        name: (info.role, info.trainable, info.aliases)
        for name, info in saved.tensors.items()
        if not info.slot
    } == {
        "0.weight": ("parameter", True, ("1.weight",)),
        "0.bias": ("parameter", True, ()),
        "1.bias": ("parameter", False, ()),
        "kept": ("buffer", None, ()),
    }
    assert saved.slots("0.bias")["exp_avg"].name == anyshard.slot_name("0.bias", "exp_avg")
    record = saved.optimizers["optimizer"]
    assert record.state == {"0.weight": {"step": 3}, "0.bias": {"step": 3}}
    assert record.groups["all"].hyperparameters["weight_decay"] == 0.2
    assert (record.algorithm, saved.values) == ("AdamW", {"step": 3})


def test_wrappers_do_not_leak_into_names(path):
    def wrapped(seed):
        inner = layers(seed)
        inner[0] = torch.compile(checkpoint_wrapper(inner[0]), backend="eager")
        inner[1] = checkpoint_wrapper(torch.compile(inner[1], backend="eager"))
        return torch.compile(nn.ModuleDict({"module": nn.DataParallel(inner)}), backend="eager")

    save(path, wrapped(0))
    assert set(anyshard.open(path).tensors) == {f"module.{key}" for key in layers().state_dict()}
    load(path, target := wrapped(1))
    assert_equal(list(map(torch.Tensor.detach, target.parameters())), [*layers(0).parameters()])


def test_only_the_state_that_was_saved_comes_back(path):
    def partly():
        model = nn.ParameterDict({name: torch.zeros(2) for name in "abcd"})
        return model, optim.Adam(model.values())

    model, optimizer = partly()
    optimizer.state[model["a"]] = {"m": torch.ones(2), "v": torch.zeros(2), "step": 7}
    optimizer.state[model["c"]] = {"m": torch.full((2,), 3.0)}
    optimizer.state[model["d"]] = {"m": None}
    save(path, {"model": model, "optimizer": optimizer})

    target, fresh = partly()
    target["a"].requires_grad_(False)
    fresh.state[target["b"]] = {"m": torch.ones(2)}
    load(path, {"model": target, "optimizer": fresh})
    assert_equal(state_by_name(target, fresh), state_by_name(model, optimizer))
    assert target["b"] not in fresh.state


def test_a_parameter_that_joins_or_leaves_the_optimizer_is_reported(path):
    model = layers()
    take_steps(model, first := optim.Adam(model[0].parameters()))
    save(path, {"model": model, "optimizer": first})
    state = {"model": model, "optimizer": optim.Adam([model[0].weight, model[1].weight])}
    with refused("mismatch", "optimizer/1.weight", "optimizer/0.bias/exp_avg"):
        load(path, state)
    assert load(path, state, strict=False).missing == ("optimizer/1.weight",)
    assert list(map(id, state["optimizer"].state)) == [id(model[0].weight)]


def test_groups_are_matched_by_their_parameters(path):
    def grouped(*decays):
        model = layers()
        groups = [{"params": [model[n].get_parameter(kind) for n in numbers], "weight_decay": decay}
                  for kind, numbers, decay in decays]  # fmt: skip
        return {"model": model, "optimizer": optim.AdamW(groups)}

    save(path, grouped(("weight", (0, 1), 0.1), ("bias", (0, 1), 0.0)))
    load(path, other := grouped(("bias", (1, 0), 9), ("weight", (1,), 9), ("weight", (0,), 9)))
    assert [group["weight_decay"] for group in other["optimizer"].param_groups] == [0, 0.1, 0.1]
    with refused("mismatch", "'0.bias'", "'0.weight'", "'weight_decay' were 0.0 and 0.1"):
        load(path, job())


def test_another_kind_of_optimizer_is_refused_unless_renamed(path):
    save(path, first := trained(optim.Adam))
    with refused("mismatch", "is AdamW, but Adam was saved"):
        load(path, second := job(optim.AdamW))
    load(path, second, rename={"AdamW": "Adam"})
    assert_equal(second["optimizer"].state_dict(), first["optimizer"].state_dict())


def test_a_refused_load_changes_nothing_and_lists_every_difference(path):
    save(path, {**trained(), "step": 2})
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 4, bias=False), nn.Linear(1, 1))
    state = {"model": model, "optimizer": optim.AdamW(model.parameters(), lr=5), "step": 0}
    before = state_by_name(model, state["optimizer"])
    with refused("mismatch", "'1.weight'", "'2.bias'", "'1.bias'", "'epoch'"):
        load(path, state := state | {"epoch": 0})
    assert_equal(state_by_name(model, state["optimizer"]), before)
    assert state["step"] == 0


def test_entries_load_by_themselves_and_never_take_anothers_tensors(path):
    save(path, {**trained(), "ema": layers(7), "nested": {"scale": torch.ones(2), "count": 3}})
    report = load(path, {"ema": (ema := layers(1))})
    assert_equal(ema.state_dict(), layers(7).state_dict())
    assert "0.weight" in report.unused and report.loaded[0] == "ema.0.weight"
    load(path, model := layers(1))
    assert_equal(model.state_dict(), trained()["model"].state_dict())
    load(path, state := {"nested": {"scale": torch.zeros(2), "count": 0}})
    assert_equal(state, {"nested": {"scale": torch.ones(2), "count": 3}})
    with refused("mismatch", "teacher.0.weight"):
        load(path, {"teacher": layers()})


def test_a_renamed_and_cast_load_takes_the_optimizer_along(path):
    save(path, first := trained(dtype=torch.bfloat16))
    model = nn.ModuleDict({"body": layers(1)})
    state = {"model": model, "optim": optim.AdamW(model.parameters())}
    with refused("mismatch", "cast=True"):
        load(path, state, rename=lambda name: name.removeprefix("body."))
    load(path, state, rename=lambda name: name.removeprefix("body."), cast=True)
    moment = first["optimizer"].state[first["model"][1].bias]["exp_avg"]
    assert_equal(state["optim"].state[model["body"][1].bias]["exp_avg"], moment.float())
    take_steps(model["body"], state["optim"])


def test_ties_load_into_untied_models_and_back(tmp_path):
    def tied(seed):
        model = layers(seed)
        model[1].weight = model[0].weight
        return {"model": model, "optimizer": optim.Adam(model.parameters())}

    take_steps(*(first := tied(0)).values())
    save(tmp_path / "tied", first)
    load(tmp_path / "tied", untied := job(optim.Adam, seed=1))
    found = state_by_name(*untied.values())
    assert_equal(found["1.weight"], state_by_name(*first.values())["0.weight"])

    save(tmp_path / "twice", untied["model"])
    load(tmp_path / "twice", model := tied(2)["model"])
    assert_equal(model.state_dict(), first["model"].state_dict())
    save(tmp_path / "unlike", layers())
    with refused("mismatch", "not saved as tied"):
        load(tmp_path / "unlike", model)


def test_extra_state_and_computed_entries_go_through_load_state_dict(path):
    class Fancy(nn.Linear):
        def __init__(self, history):
            super().__init__(2, 2)
            self.history = history
            self.register_state_dict_post_hook(lambda _, d, at, __: self.negate(d, at))
            self.register_load_state_dict_pre_hook(lambda _, d, at, *__: self.negate(d, at))

        def negate(self, state_dict, prefix):
            state_dict[prefix + "bias"] = -state_dict[prefix + "bias"]

        def get_extra_state(self):
            return self.history

        def set_extra_state(self, state):
            self.history = state

    first, second = Fancy(torch.arange(3)), Fancy(None)
    save(path, nn.Sequential(checkpoint_wrapper(first)))
    load(path, nn.Sequential(second))
    assert_equal([second.bias, second.history], [first.bias, first.history])


def test_stateful_objects_keep_their_types(path):
    tree = {
        "counter": Counter({25: 2}),
        "ordered": OrderedDict(b=1, a=(2.0, None)),
        "seen": {3, "x"},
        "window": deque([1, 2], 5),
        "dtype": torch.bfloat16,
        "tensors": [torch.tensor(1.5, dtype=torch.bfloat16), {1: torch.arange(6).view(2, 3).T}],
        "anyshard.torch": "a key like ours",
    }
    save(path, {"shared": Holder(tree), "own": PerRank(Holder(tree))})
    load(path, state := {"shared": Holder(), "own": PerRank(Holder())})
    assert_equal(state["shared"].state, tree)
    assert_equal(state["own"].value.state, tree)
    assert state["shared"].state["window"].maxlen == 5


def test_scheduler_scaler_and_generators_resume(path):
    def parts():
        state = job(optim.SGD)
        schedules = [
            optim.lr_scheduler.LinearLR(state["optimizer"], total_iters=2),
            optim.lr_scheduler.MultiStepLR(state["optimizer"], [3]),
        ]
        return state | {
            "scheduler": optim.lr_scheduler.SequentialLR(state["optimizer"], schedules, [2]),
            "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
            "rng": RNG(),
            "generator": torch.Generator(),
        }

    def run(state):
        seen = []
        for _ in range(3):
            state["optimizer"].zero_grad()
            state["scaler"].scale(state["model"](torch.rand(2, 5)).mean()).backward()
            state["scaler"].step(state["optimizer"])
            state["scaler"].update()
            state["scheduler"].step()
            seen += [state["scheduler"].get_last_lr(), state["scaler"].get_scale()]
            seen += [
                random.gauss(),
                np.random.normal(),
                torch.rand(1, generator=state["generator"]),
            ]
        return seen, copy.deepcopy(state["model"].state_dict())

    run(first := parts())
    save(path, first)
    expected = run(first)
    load(path, second := parts())
    assert_equal(run(second), expected)


@pytest.mark.parametrize("swap", [False, True])
def test_pending_gradients_are_saved_when_asked_for(path, monkeypatch, swap):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", swap)
    model, target = layers(), layers(1)
    model[0](torch.ones(5)).sum().backward()
    target(torch.ones(5)).sum().backward()
    save(path, model, gradients=True)
    load(path, target)
    assert_equal([p.grad for p in target.parameters()], [p.grad for p in model.parameters()])


def test_a_delta_leaves_out_only_the_frozen_parameters_that_are_unchanged(tmp_path):
    model = layers(count=3)
    save(tmp_path / "base", model)
    model[:2].requires_grad_(False)
    model[1].bias += 1
    save(tmp_path / "delta", model, base=tmp_path / "base")
    tensors = anyshard.open(tmp_path / "delta").tensors
    assert {name for name in tensors if not tensors[name].layout} == {
        "0.weight",
        "0.bias",
        "1.weight",
    }
    load(tmp_path / "delta", target := layers(1, count=3))
    assert_equal(target.state_dict(), model.state_dict())

    save(tmp_path / "trusting", model, base=tmp_path / "base", inherit=["1.bias"])
    assert anyshard.open(tmp_path / "trusting").tensors["1.bias"].layout is None
    with refused("base_mismatch", "'1.bias'"):
        save(tmp_path / "wrong", model.double(), base=tmp_path / "base", inherit=["1.bias"])


def test_a_load_waits_for_the_async_save_and_a_save_raises_its_error(tmp_path):
    manager, state = Manager(tmp_path / "run", keep_last=1), trained()
    assert manager.resume(state) is None
    for step in (1, 2):
        expected = state_by_name(*state.values())
        manager.save_async(step, state)
        take_steps(*state.values())
    assert manager.resume(state) == 2 and manager.steps() == [2]
    assert_equal(state_by_name(*state.values()), expected)
    save_async(manager.path(2), state)
    with refused("exists"):
        save(tmp_path / "next", state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nothing_that_changes_after_an_async_save_leaks_in(path, monkeypatch, dtype):
    def changing(seed):
        return trained(seed=seed, dtype=dtype) | {
            "own": PerRank(torch.tensor([seed])),
            "object": Holder({"sum": torch.tensor([seed]), "seen": [np.array(seed)]}),
        }

    gate, run = threading.Event(), anyshard.PendingSave._run
    monkeypatch.setattr(anyshard.PendingSave, "_run", lambda *both: (gate.wait(60), run(*both)))
    pending = save_async(path, state := changing(1))
    take_steps(state["model"], state["optimizer"])
    state["optimizer"].param_groups[0]["lr"] = 5
    for array in (state["own"].value, state["object"].state["sum"], *state["object"].state["seen"]):
        array[...] = 9
    gate.set()
    pending.wait()
    load(path, state)
    expected = changing(1)
    for key in ("model", "optimizer", "object"):
        assert_equal(state[key].state_dict(), expected[key].state_dict())
    assert state["own"].value == 1


def test_states_that_cannot_be_saved_are_refused(path):
    with refused("invalid_argument", "'weight'", "to_empty"):
        save(path, nn.Linear(2, 2, device="meta"))
    with refused("invalid_argument", "'0.weight'", "two tensors"):
        save(path, {"model": [layers(), layers()]})
    with refused("invalid_argument", "'loader'", "cannot be stored"):
        save(path, {"loader": iter([])})
    with refused("invalid_argument", "'sparse'"):
        save(path, {"sparse": torch.eye(2).to_sparse()})
    with refused("invalid_argument", "buffers is one of"):
        save(path, layers(), buffers="all")
    with pytest.raises(TypeError, match="overwite"):
        save(path, layers(), overwite=True)
    assert not path.exists()
