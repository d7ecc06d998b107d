"""Megatron's groups and buckets, and the export, without Megatron."""

import argparse
import shutil

import pytest

import anyshard
from support.foreign import (
    FIXTURES,
    NAMES,
    as_numpy,
    assert_holds_expected,
    copy_of,
    facts_of,
    imported,
)
from support.helpers import assert_same, refused

torch = pytest.importorskip("torch")

import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict  # noqa: E402

import anyshard.torch  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "error", "ignore:Megatron does not save", "ignore:torch.distributed"
)

MOE, FLATTENED = "megatron-moe-ep-fully-reshardable", "megatron-0.13-distopt-model-space"
EMBEDDING = "embedding.word_embeddings.weight"
BUCKET = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_(a, b).bucket_idx_0"
MARKS = {"lr": 0.5, "wd_mult": 1.0, "lr_mult": 1.0, "is_expert_parallel": False, "step": 7}


def job_of(name):
    """A module with the fixture's names, and AdamW with its groups but other settings."""
    model, facts = torch.nn.Module(), facts_of(name)
    shapes = anyshard.open(FIXTURES / name / "checkpoint", format="auto").tensors
    for key in facts["optimizer_steps"]:
        *path, leaf = key.split(".")
        module = model
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.register_parameter(leaf, torch.nn.Parameter(torch.zeros(shapes[key].shape)))
    groups = [
        {"params": map(model.get_parameter, each["params"])} for each in facts["param_groups"]
    ]
    return model, torch.optim.AdamW(groups, lr=9.0, weight_decay=9.0)


def settings_of(optimizer):
    return [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]


def members_of(checkpoint):
    return [set(group.parameters) for group in checkpoint.optimizers["optimizer"].groups.values()]


def written(folder, state, groups=(MARKS,), **common):
    """With Megatron's keys, by DCP itself."""
    dcp.save(state, checkpoint_id=folder)
    shutil.copy(FIXTURES / MOE / "checkpoint/metadata.json", folder)
    optimizer = {"optimizer": {"param_groups": list(groups)}, "param_state_sharding_type": "any"}
    torch.save({"optimizer": optimizer} | common, folder / "common.pt")
    return folder


def with_moments(shapes):
    weights = {name: torch.ones(shape) for name, shape in shapes.items()}
    return weights | {f"optimizer.state.exp_avg.{name}": each / 2 for name, each in weights.items()}


@pytest.fixture
def own_rule(tmp_path):
    """A run whose script has made its groups by a rule of its own."""
    folder = copy_of(FLATTENED, tmp_path)
    common = torch.load(folder / "common.pt")
    common["optimizer"]["optimizer"]["param_groups"][1]["lr_mult"] = 0.1
    torch.save(common, folder / "common.pt")
    return folder


def test_a_load_restores_the_settings(path):
    with pytest.warns(UserWarning, match="go by its rule"):
        imported(FIXTURES / MOE / "checkpoint", path)
    model, optimizer = job_of(MOE)
    anyshard.torch.load(path, {"model": model, "optimizer": optimizer}, cast=True)
    assert settings_of(optimizer) == [(0.01, 0.1), (0.01, 0.0)]


def test_a_dcp_export_steps(path):
    anyshard.export(FIXTURES / MOE / "checkpoint", path, to="dcp")
    model, optimizer = job_of(MOE)
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optim": state}, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    assert settings_of(optimizer) == [(0.01, 0.1), (0.01, 0.0)]
    assert {int(each["step"]) for each in optimizer.state.values()} == {4}


@pytest.mark.filterwarnings("error")
def test_the_order_of_the_state_decides_the_members_with_no_warning(path):
    checkpoint = imported(FIXTURES / "megatron-tp4/checkpoint", path)
    assert members_of(checkpoint) == [
        set(g["params"]) for g in facts_of("megatron-tp4")["param_groups"]
    ]


def test_members_that_nothing_decides_are_not_guessed(own_rule, path):
    with pytest.warns(UserWarning, match="the groups have no members.*groups="):
        assert members_of(imported(own_rule, path)) == [set(), set()]
    model, optimizer = job_of(FLATTENED)
    with pytest.warns(UserWarning, match="keeps its own settings"):
        anyshard.torch.load(path, {"model": model, "optimizer": optimizer}, cast=True)
    for to in ("dcp", "megatron"):
        with refused("invalid_argument", "have no members", "groups="):
            anyshard.export(path, path.parent / to, to=to)
    anyshard.export(path, path.parent / "dcp", to="dcp", groups={"*norm*": 1, "*": 0})
    expected = [set(group["params"]) for group in facts_of(FLATTENED)["param_groups"]]
    assert members_of(anyshard.open(path.parent / "dcp", format="dcp")) == expected


def test_the_flag_names_members(own_rule, path, cli):
    cli("import", own_rule, path, "--groups", "embedding.*=1", "--groups", "*=0")
    assert members_of(anyshard.open(path))[1] == {EMBEDDING}


def test_the_flag_need_name_only_exceptions_to_the_rule(path):
    checkpoint = imported(FIXTURES / MOE / "checkpoint", path, groups={"embedding.*": 1})
    assert members_of(checkpoint)[1] == {EMBEDDING, *facts_of(MOE)["param_groups"][1]["params"]}


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        ({"*": 2}, "names the group 2, and the source has 0, 1"),
        ({"nrom": 1}, "'nrom' matches no trained parameter"),
        ({"*norm*": 1}, "in no group"),
        (["*"], "takes a dict"),
    ],
)
def test_mistakes_in_the_flag(own_rule, path, groups, words):
    with refused("invalid_argument", words):
        imported(own_rule, path, groups=groups)


def test_the_rule_follows_the_jobs_flags(tmp_path, path):
    norm, bias = "decoder.layers.attention.q_layernorm.weight", "decoder.layers.3.linear.bias"
    state = with_moments({EMBEDDING: (4, 2), norm: (3, 2), bias: (2,)})
    groups = [MARKS, MARKS | {"wd_mult": 0.0}, MARKS | {"default_config": False}]
    args = argparse.Namespace(decoupled_lr=0.1, apply_wd_to_qk_layernorm=True)
    checkpoint = imported(written(tmp_path / "in", state, groups, args=args), path)
    assert members_of(checkpoint) == [{norm}, {bias}, {EMBEDDING}]


def test_weights_that_differ_only_late_are_told_apart_and_equal_ones_are_not(tmp_path, path):
    masters = torch.ones(4, 4096)
    masters[0, 3000], masters[1, 3001] = 2, 2
    state = {name: master.bfloat16() for name, master in zip("bacd", masters, strict=True)}
    moments = torch.arange(4 * 4096.0)
    state |= {f"{BUCKET}.param": masters.flatten(), f"{BUCKET}.exp_avg": moments}
    with pytest.warns(UserWarning, match="cannot be proved.*equal weights: c, d"):
        checkpoint = imported(written(tmp_path / "in", state), path)
    found = {
        i.name: checkpoint.read(i.name) for i in checkpoint.tensors.values() if "avg" in i.name
    }
    expected = {"optimizer/b/exp_avg": moments[:4096], "optimizer/a/exp_avg": moments[4096:8192]}
    expected[f"{BUCKET}.exp_avg[8192:16384]"] = moments[8192:]
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_same(found[name], as_numpy(tensor))


def test_a_frozen_twin_is_given_no_state(tmp_path, path):
    state = {name: torch.ones(64) for name in ("frozen", "trained", f"{BUCKET}.param")}
    with pytest.warns(UserWarning, match="equal weights: frozen, trained"):
        assert not imported(written(tmp_path / "in", state), path).tensors["frozen"].trainable


def test_remainders_are_no_masters(tmp_path, path):
    master = torch.linspace(-1, 1, 99)
    remainders = master.view(torch.int32).short().float()
    state = {"w": master.bfloat16(), "optimizer.state.param.w": remainders}
    imported(written(tmp_path / "in", state), path)
    anyshard.export(path, tmp_path / "out", to="megatron")
    back = anyshard.open(tmp_path / "out", format="megatron")
    assert_same(back.read("optimizer/w/param_remainder"), as_numpy(remainders))


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("megatron")])
def test_an_export_imports_as_its_source_does(name, tmp_path, path):
    original = imported(FIXTURES / name / "checkpoint", path)
    for _ in range(2):
        anyshard.export(path, tmp_path / "out", to="megatron", overwrite=True)
    again = imported(tmp_path / "out", tmp_path / "again")
    assert assert_holds_expected(again, name) == set(again.tensors)
    assert members_of(again) == members_of(original)
    assert again.optimizers["optimizer"].state == original.optimizers["optimizer"].state
    assert again.values["sharded_objects"] == original.values["sharded_objects"]
    places = dcp.FileSystemReader(tmp_path / "out").read_metadata().storage_data.values()
    distinct = {(place.relative_path, place.offset) for place in places}  # Extra keys cost nothing.
    assert len(distinct) == len(original.tensors) + len(original.values["sharded_objects"])


def test_the_loss_scale_goes_back_and_no_strangers_class_does(tmp_path, path):
    folder = written(tmp_path / "in", with_moments({"w": (2, 3)}))
    common = torch.load(folder / "common.pt")
    common["optimizer"]["grad_scaler"] = {"scale": torch.tensor([64.0]), "growth_tracker": 5}
    torch.save(common | {"call": {"__class__": "os.system", "args": ("",)}}, folder / "common.pt")
    with pytest.warns(UserWarning, match="os.system are written as dicts"):
        anyshard.export(folder, path, to="megatron")
    back = torch.load(path / "common.pt", weights_only=True)
    assert back["optimizer"]["grad_scaler"] == common["optimizer"]["grad_scaler"]
    assert back["optimizer"]["grad_scaler"]["scale"].shape == (1,)


def test_another_trainers_group_becomes_megatrons_two(tmp_path, path):
    model = torch.nn.Linear(3, 3)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.25)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    anyshard.torch.save(path, {"model": model, "optimizer": optimizer, "step": 1})
    anyshard.export(path, tmp_path / "out", to="megatron")
    common = torch.load(tmp_path / "out/common.pt")
    groups = common["optimizer"]["optimizer"]["param_groups"]
    assert [(g["wd_mult"], g["lr"], g["step"]) for g in groups] == [(1, 0.25, 1), (0, 0.25, 1)]
    assert common["iteration"] == 1


def test_state_that_megatron_has_no_place_for_is_refused(path):
    with refused("invalid_argument", "its groups' settings", "exclude="):
        anyshard.export(FIXTURES / "orbax-nnx/checkpoint", path, to="megatron")
    anyshard.export(FIXTURES / "orbax-nnx/checkpoint", path, to="megatron", exclude="*optimizer*")
    assert "optimizer" not in torch.load(path / "common.pt")


def test_a_tie_survives_an_export(tmp_path, path):
    source = FIXTURES / "deepspeed-zero2-bf16/checkpoint"
    with pytest.warns(UserWarning, match="objects of deepspeed"):
        anyshard.export(source, tmp_path / "megatron", to="megatron")
    checkpoint = imported(tmp_path / "megatron", path)
    assert checkpoint.tensors["embed.weight"].aliases == ("head.weight",)
    assert anyshard.diff(source, path, tensors_only=True) == []
    assert "head.weight" not in checkpoint.optimizers["optimizer"].state
