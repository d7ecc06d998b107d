"""Checkpoints of other tools resume through anyshard.torch, and ours resume in DCP."""

import json
from collections import deque

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import anyshard
from anyshard.torch import load, save
from support import rust
from support.helpers import REPOSITORY, refused
from support.resuming import Holder, with_optimizer, write
from support.torch_ranks import assert_equal, layers, state_by_name, take_steps

FIXTURES = REPOSITORY / "refimpl/tests/fixtures"

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def model_like(expected, facts, dtype):
    """A module with the fixture's names, ties and frozen parameters, and the wrong values."""
    model, parameters = nn.Module(), {}
    tied = {alias: names[0] for names in facts["tied"] for alias in names}
    for key, tensor in expected.items():
        kind, name, *_ = key.split(":")
        *folders, last = name.split(".")
        module = model
        for folder in folders:
            if not hasattr(module, folder):
                module.add_module(folder, nn.Module())
            module = getattr(module, folder)
        if kind == "buffer":
            module.register_buffer(last, torch.zeros_like(tensor))
        elif kind == "param":
            new = nn.Parameter(torch.zeros(tensor.shape, dtype=dtype), name not in facts["frozen"])
            setattr(module, last, parameters.setdefault(tied.get(name, name), new))
    return model


@pytest.mark.parametrize(
    ("fixture", "dtype", "cast"),
    [
        ("dcp-fsdp2", torch.float32, False),
        ("dcp-3x2", torch.float32, False),
        ("deepspeed-zero3-fp32", torch.float32, False),
        ("deepspeed-zero1-bf16-aligned", torch.float32, True),
        ("deepspeed-universal-zero3", torch.bfloat16, True),
    ],
)
def test_a_real_checkpoint_resumes_in_a_fresh_adamw(path, fixture, dtype, cast):
    anyshard.import_checkpoint(FIXTURES / fixture / "checkpoint", path)
    expected = load_file(FIXTURES / fixture / "expected.safetensors")
    facts = json.loads((FIXTURES / fixture / "expected.json").read_text())
    model = model_like(expected, facts, dtype)
    groups = facts["param_groups"][::-1]
    optimizer = optim.AdamW({"params": map(model.get_parameter, g["params"][::-1])} for g in groups)
    state = {"model": model, "optimizer": optimizer}
    if cast:
        with refused("mismatch", "cast=True"):
            load(path, state)
    load(path, state, cast=cast)

    for group, live in zip(groups, optimizer.param_groups, strict=True):
        assert (live["lr"], list(live["betas"])) == (group["lr"], group["betas"])
    for key, tensor in expected.items():
        kind, name, *slot = key.split(":")
        if kind == "buffer":
            assert_equal(model.get_buffer(name), tensor, key)
        elif kind == "param" and name not in (tie[1] for tie in facts["tied"]):
            master = expected.get(f"optim:{name}:fp32_master") if dtype == torch.float32 else None
            assert_equal(
                model.get_parameter(name), (tensor if master is None else master).to(dtype)
            )
        elif kind == "optim" and slot != ["fp32_master"]:
            found = optimizer.state[model.get_parameter(name)]
            assert_equal(found[slot[0]], tensor.to(dtype), key)
            assert_equal(found["step"], torch.tensor(float(facts["step"])))
            assert found.keys() == {"step", "exp_avg", "exp_avg_sq"}
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()


class Average:
    def __init__(self, seed):
        self.state = {
            "mean": torch.full((3,), float(seed)),
            "count": seed,
            "recent": [torch.tensor([seed]), torch.tensor([-seed])],
            "mixed": [{"at": seed, "value": torch.tensor([seed])}],
            "by step": {10: torch.tensor([seed])},
        }

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def job(seed):
    model = layers(seed)
    optimizer = optim.AdamW([{"params": model[0].parameters()}, {"params": model[1].parameters()}])
    scheduler = optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    return {"model": model, "optim": optimizer, "scheduler": scheduler, "average": Average(seed)}


def advanced(state):
    for _ in range(3):
        take_steps(state["model"], state["optim"], 1)
        state["scheduler"].step()
    return state_by_name(state["model"], state["optim"]), state["average"].state


def for_dcp(state):
    model, optimizer = get_state_dict(state["model"], state["optim"])
    return state | {"model": model, "optim": optimizer}


def test_a_run_that_dcp_saved_goes_on_bit_for_bit(tmp_path):
    advanced(first := job(0))
    progress = {"step": 3, "best": torch.ones(1)}
    dcp.save(for_dcp(first) | {"progress": progress}, checkpoint_id=tmp_path / "dcp")
    anyshard.import_checkpoint(tmp_path / "dcp", tmp_path / "imported")
    load(
        tmp_path / "imported", second := job(1) | {"progress": {"step": 0, "best": torch.zeros(1)}}
    )
    assert_equal(second["progress"], progress)
    assert_equal(advanced(second), advanced(first))


def test_dcp_resumes_a_model_and_optimizer_that_were_exported(tmp_path):
    advanced(first := job(0))
    save(tmp_path / "ours", {"model": first["model"], "optimizer": first["optim"]})
    anyshard.export(tmp_path / "ours", tmp_path / "dcp", to="dcp")
    second = job(1)
    state = {key: for_dcp(second)[key] for key in ("model", "optim")}
    dcp.load(state, checkpoint_id=tmp_path / "dcp")
    parts = second["model"], second["optim"]
    set_state_dict(*parts, model_state_dict=state["model"], optim_state_dict=state["optim"])
    assert_equal(state_by_name(*parts), state_by_name(first["model"], first["optim"]))


def test_every_tagged_value_reaches_dcp_as_itself(path, tmp_path):
    state = {
        "seen": {1, 2},
        "frozen": frozenset({"a", (3, torch.int8)}),
        "dtype": torch.bfloat16,
        "device": torch.device("cuda:3"),
        "inside": (torch.float32, [torch.device("cpu")], {4}, -(2**40), 0.5, b"x"),
        "recent": deque([torch.float16, 7], 5),
    }
    anyshard.torch.save(path, {"extra": Holder(state), "w": torch.ones(2)})
    anyshard.export(path, tmp_path / "dcp", to="dcp")
    dcp.load({"extra": (loaded := Holder(dict.fromkeys(state)))}, checkpoint_id=tmp_path / "dcp")
    assert_equal(loaded.state, state)
    assert loaded.state["recent"].maxlen == 5


class AppState:
    """As in PyTorch's tutorial. With `flat`, as torchtitan keeps its optimizers."""

    def __init__(self, seed, flat):
        self.parts = (model := layers(seed)), optim.AdamW(model.parameters(), lr=seed + 0.1)
        self.options = StateDictOptions(flatten_optimizer_state_dict=flat)

    def state_dict(self):
        return dict(
            zip(("model", "optim"), get_state_dict(*self.parts, options=self.options), strict=True)
        )

    def load_state_dict(self, state):
        dicts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(*self.parts, **dicts, options=self.options)


@pytest.mark.parametrize("flat", [False, True])
def test_a_wrapper_around_get_state_dict_resumes_from_dcp_and_dcp_from_us(path, tmp_path, flat):
    first, second, third = (AppState(seed, flat) for seed in range(3))
    take_steps(*first.parts)
    dcp.save({"app": first}, checkpoint_id=tmp_path / "dcp")
    anyshard.import_checkpoint(tmp_path / "dcp", path)
    assert load(path, {"app": second}).unused == ()
    keys = {"model_key": "app.model", "optimizer_key": "app.optim"}
    anyshard.export(path, tmp_path / "back", to="dcp", **keys)
    dcp.load({"app": third}, checkpoint_id=tmp_path / "back")
    for each in (second, third):
        assert_equal(state_by_name(*each.parts), state_by_name(*first.parts))

    anyshard.export(path, tmp_path / "model.safetensors", to="safetensors")
    assert_equal(load_file(tmp_path / "model.safetensors"), dict(first.parts[0].state_dict()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("keys", [["net"], ["state_dict"], ["model", "critic"]])
@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda m: torch.compile(m, backend="eager")])
def test_a_torch_save_loads_under_the_keys_and_wrappers_that_it_had(path, keys, wrap):
    def make(seed):
        models = {key: wrap(layers(seed + n)) for n, key in enumerate(keys)}
        return models | {f"{k}_optim": optim.Adam(m.named_parameters()) for k, m in models.items()}

    first, second = make(0), make(5)
    for key in keys:
        sum(each.square().sum() for each in first[key].parameters()).backward()
        first[f"{key}_optim"].step()
    write("torch.save", path, first)
    assert load(path, second).unused == ()
    for key in first:
        assert_equal(second[key].state_dict(), first[key].state_dict())


def test_what_only_helps_a_load_is_no_difference(path, tmp_path):
    write("torch.save", path, {"net": layers()})
    write("torch.save", tmp_path / "other", {"model": layers()})
    assert anyshard.open(path).tensors["0.bias"].attributes
    assert not anyshard.diff(path, tmp_path / "other")


def test_an_imported_state_may_have_grown_or_shrunk(path):
    saved = {"by name": {"a": torch.ones(1), "b": torch.ones(2)}, "recent": [torch.ones(1)]}
    write("torch.save", path, {"model": layers(), "object": Holder(saved)})
    fresh = Holder({"by name": {"a": torch.zeros(1)}, "recent": [torch.zeros(1)] * 2})
    load(path, {"model": layers(), "object": fresh})
    assert_equal(fresh.state, saved)


def test_an_empty_state_may_be_absent_only_from_what_dcp_wrote(path, tmp_path, caplog):
    def make():
        return with_optimizer(layers()) | {"scaler": torch.amp.GradScaler("cpu", enabled=False)}

    write("dcp", path, make())
    load(path, make())
    assert "nothing was saved of 'scaler'" in caplog.text
    write("torch.save", tmp_path / "other", with_optimizer(layers()))
    with refused("mismatch", "not in the checkpoint: 'scaler'"):
        load(tmp_path / "other", make())


@pytest.mark.parametrize(
    ("framework", "case", "slot"),
    [
        ("boostr", "0.10.0-zero3", "exp_avg"),
        ("boostr", "0.10.0-zero2-bf16", "exp_avg"),
        ("ruda", "single-adamw", "moment_1"),
    ],
)
def test_a_rust_jobs_adamw_resumes(path, framework, case, slot):
    anyshard.import_checkpoint(rust.saved(framework, case), path)
    facts = rust.facts(framework, case)
    names = {key: each["names"] for key, each in facts.get("parameters", {}).items()}
    expected = {}
    for key, tensor in load_file(rust.unpacked(framework) / case / "expected.safetensors").items():
        kind, owner, *rest = key.split(":")
        expected |= {":".join([kind, name, *rest]): tensor for name in names.get(owner, [owner])}
    tied = {"tied": list(names.values()), "frozen": facts.get("frozen", ["position"])}
    model = model_like(expected, tied, expected["param:head.weight"].dtype)
    optimizer = optim.AdamW([each for each in model.parameters() if each.requires_grad])
    words = rust.said(load, path, {"model": model, "optimizer": optimizer}, cast="bf16" in case)
    assert ("[input, output]" in words) == (framework == "ruda")
    state = optimizer.state[model.head.weight]
    assert state["step"] == facts.get("optimizer_step", 2)
    wanted = expected[f"optim:head.weight:{slot}"]
    assert torch.equal(state["exp_avg"], wanted.to(state["exp_avg"].dtype))
    assert torch.equal(model.head.weight, expected["param:head.weight"])
