"""DCP in both directions, held against torch.distributed.checkpoint."""

import collections
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import anyshard
import anyshard.torch
from support.foreign import (
    FIXTURES,
    as_numpy,
    assert_holds_expected,
    copy_of,
    flip_bit,
    imported,
    read_safetensors,
)
from support.helpers import assert_same, random_bits, refused, save_rows

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))
    groups = [
        {"params": model[0].parameters(), "lr": 0.1 + seed},
        {"params": model[1:].parameters()},
    ]
    return model, torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9))


def train(model, optimizer, steps):
    for step in steps:
        model(torch.arange(12.0).reshape(4, 3).add(step).sin()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def by_layer(weights):
    return {n: {k[2:]: v for k, v in weights.items() if k[0] == n} for n in "012"}


@pytest.mark.parametrize(
    ("wrap", "flatten"),
    [
        (lambda model, optim: {"net": model, "adam": optim}, False),
        (lambda model, optim: {"app": {"model": model, "optim": optim}}, False),
        (lambda model, optim: {**by_layer(model), "optim": optim}, False),
        (lambda model, optim: {**model, "optimizer": optim}, True),  # as torchtitan saves
    ],
    ids=["own keys", "nested", "by layer", "flattened"],
)
def test_the_model_is_found_under_any_keys(tmp_path, path, wrap, flatten):
    model, optimizer = build(0)
    train(model, optimizer, range(3))
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    state = wrap(*get_state_dict(model, optimizer, options=options))
    state["trainer"] = {"seen": torch.tensor(9), "history": [{"loss": 0.5}], "name": "é"}
    dcp.save(
        state, storage_writer=dcp.FileSystemWriter(tmp_path / "in", single_file_per_rank=False)
    )
    checkpoint = imported(tmp_path / "in", path)
    for name, tensor in model.state_dict().items():
        assert_same(checkpoint.read(name), as_numpy(tensor))
    saved = checkpoint.optimizers["optimizer"]
    for name, parameter in model.named_parameters():
        expected = optimizer.state[parameter]["exp_avg"]
        assert_same(checkpoint.read(anyshard.slot_name(name, "exp_avg")), as_numpy(expected))
        assert saved.state[name] == {"step": 3}
        assert checkpoint.tensors[name].role == "parameter"
    groups = [(len(each.parameters), each.hyperparameters["lr"]) for each in saved.groups.values()]
    assert groups == [(2, 0.1), (4, 0.01)]
    assert checkpoint.tensors["trainer.seen"].role == "other"
    assert checkpoint.values == {"trainer": {"history": [{"loss": 0.5}], "name": "é"}}


def test_two_models_keep_their_keys(tmp_path, path):
    generator, critic = nn.Linear(2, 3), nn.Linear(2, 3)
    state = {}
    for key, model in (("generator", generator), ("critic", critic)):
        state[key], state[f"{key}_opt"] = get_state_dict(
            model, torch.optim.Adam(model.parameters())
        )
    dcp.save(state, checkpoint_id=tmp_path / "in")
    checkpoint = imported(tmp_path / "in", path)
    assert checkpoint.tensors["critic_opt/critic.bias/exp_avg"].parameter == "critic.bias"
    assert_same(checkpoint.read("generator.weight"), as_numpy(generator.weight))


def test_ranks_save_and_ranks_resume(tmp_path):
    """Four gloo ranks save in several placements, then load an export in others."""
    script = Path(__file__).parents[1] / "support/dcp_ranks.py"
    result = subprocess.run(
        [sys.executable, script, tmp_path], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    layouts = {
        name: {
            key: repr(info.layout) for key, info in anyshard.open(tmp_path / name).tensors.items()
        }
        for name in ("hybrid", "grid")
    }
    assert layouts["hybrid"]["rows"] == "Mesh(dp=2).split('dp', dim=0)"
    assert layouts["grid"]["both"] == "Mesh(dp=2, tp=2).split('tp', dim=2).split('dp', dim=1)"
    anyshard.reshard(tmp_path / "hybrid", tmp_path / "five", world_size=5, fsync=False)


def test_a_resumed_run_continues_exactly(tmp_path, path):
    model, optimizer = build(0)
    train(model, optimizer, range(3))
    weights, optim = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": optim, "step": 3}, checkpoint_id=tmp_path / "in")
    imported(tmp_path / "in", path)
    anyshard.export(path, tmp_path / "out", to="dcp", model_key="app.net", optimizer_key="adam")

    resumed, its_optimizer = build(1)
    weights, optim = get_state_dict(resumed, its_optimizer)
    state = {"app": {"net": weights}, "adam": optim, "step": 0}
    dcp.load(state, checkpoint_id=tmp_path / "out")
    set_state_dict(resumed, its_optimizer, model_state_dict=weights, optim_state_dict=optim)
    train(resumed, its_optimizer, range(state["step"], 5))
    train(model, optimizer, range(3, 5))
    for name, tensor in model.state_dict().items():
        assert_same(as_numpy(resumed.state_dict()[name]), as_numpy(tensor))


def test_dcp_resumes_from_a_native_save(tmp_path, path):
    model, optimizer = build(0)
    train(model, optimizer, range(3))
    job = {"model": model, "optimizer": optimizer, "ema": build(2)[0]}
    anyshard.torch.save(path, job | {"counts": collections.Counter(a=2)})
    anyshard.export(path, tmp_path / "out", to="dcp")

    weights, optim = get_state_dict(*build(1))
    state = {"model": weights, "optim": optim, "ema": build(3)[0].state_dict(), "counts": {"a": 0}}
    dcp.load(state, checkpoint_id=tmp_path / "out")
    expected = get_state_dict(model, optimizer)
    assert optim["param_groups"] == expected[1]["param_groups"]
    assert state["counts"] == {"a": 2}
    torch.testing.assert_close(
        [weights, optim["state"], state["ema"]],
        [expected[0], expected[1]["state"], job["ema"].state_dict()],
        rtol=0,
        atol=0,
    )


def test_a_native_load_resumes_from_an_import(tmp_path, path):
    model, optimizer = build(0)
    train(model, optimizer, range(3))
    weights, optim = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": optim}, checkpoint_id=tmp_path / "in")
    imported(tmp_path / "in", path)
    resumed, its_optimizer = build(1)
    anyshard.torch.load(path, {"model": resumed, "optimizer": its_optimizer})
    train(resumed, its_optimizer, range(3, 5))
    train(model, optimizer, range(3, 5))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_list_that_held_a_tensor_is_whole_again(tmp_path, path):
    torch.save({"model": {"w": torch.ones(9)}, "rng": [torch.arange(3), 7]}, tmp_path / "in.pt")
    anyshard.export(tmp_path / "in.pt", tmp_path / "out", to="dcp")
    state = {"rng": [torch.zeros(3, dtype=torch.int64), 0]}
    dcp.load(state, checkpoint_id=tmp_path / "out")
    assert (state["rng"][0].tolist(), state["rng"][1]) == ([0, 1, 2], 7)


def read_with_torch(folder, tmp_path):
    dcp_to_torch_save(folder, tmp_path / "whole.pt")
    return torch.load(tmp_path / "whole.pt", weights_only=False)


def test_an_export_has_the_items_of_its_origin(tmp_path, path):
    origin = FIXTURES / "dcp-fsdp2-tp/checkpoint"
    imported(origin, path)
    anyshard.export(path, tmp_path / "out", to="dcp")
    ours, theirs = (read_with_torch(each, tmp_path) for each in (tmp_path / "out", origin))
    assert ours["optim"].pop("param_groups") == theirs["optim"].pop("param_groups")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_deepspeed_through_dcp_and_back(tmp_path, path):
    anyshard.export(FIXTURES / "deepspeed-zero3-bf16/checkpoint", tmp_path / "out", to="dcp")
    checkpoint = imported(tmp_path / "out", path)
    assert_holds_expected(checkpoint, "deepspeed-zero3-bf16")
    assert checkpoint.tensors["embed.weight"].aliases == ("head.weight",)


def test_large_odd_and_empty_tensors_export(tmp_path, path, monkeypatch):
    monkeypatch.setattr("anyshard._formats.dcp.exporter._CHUNK_BYTES", 100)
    dtypes = ("bfloat16", "float8_e5m2", "uint16", "uint8", "complex64")
    tensors = {dtype: random_bits((3, 5, 31), dtype) for dtype in dtypes}
    tensors["empty"] = np.zeros((4, 0), np.float32)
    save_rows(path, tensors, 2)
    anyshard.export(path, tmp_path / "out", to="dcp", max_file_size=2000)
    assert len(list((tmp_path / "out").glob("*.distcp"))) > 2
    loaded = read_with_torch(tmp_path / "out", tmp_path)["model"]
    back = imported(tmp_path / "out", tmp_path / "back")
    for name, array in tensors.items():
        assert_same(as_numpy(loaded[name]), array)
        assert_same(back.read(name), array)


def test_a_run_folder_gives_its_newest_finished_step(tmp_path, path):
    for step in (9, 10, 11):
        dcp.save({"w": torch.zeros(1), "step": step}, checkpoint_id=tmp_path / f"run/step-{step}")
    (tmp_path / "run/step-11/.metadata").unlink()
    with pytest.warns(UserWarning, match="step-10, the newest"):
        assert imported(tmp_path / "run", path).values == {"step": 10}


def edit_metadata(change):
    def edit(folder):
        metadata = pickle.loads((folder / ".metadata").read_bytes())
        change(metadata)
        (folder / ".metadata").write_bytes(pickle.dumps(metadata))

    return edit


def edit_places(**fields):
    return edit_metadata(lambda m: [vars(each).update(fields) for each in m.storage_data.values()])


def cut(file, length):
    file.write_bytes(file.read_bytes()[:length])


def flip_a_weight(folder):
    expected = read_safetensors(FIXTURES / "dcp-fsdp2/expected.safetensors")
    flip_bit(folder / "__2_0.distcp", expected["param:pos"][-1].tobytes())


@pytest.mark.parametrize(
    ("damage", "code", "words"),
    [
        (lambda f: (f / "__1_0.distcp").unlink(), "missing_object", ["__1_0.distcp"]),
        (lambda f: cut(f / "__2_0.distcp", -1), "corrupt", ["__2_0.distcp", "cut short"]),
        (lambda f: (f / ".metadata").unlink(), "invalid_source", ["did not finish"]),
        (lambda f: cut(f / ".metadata", 5000), "invalid_source", [".metadata", "cut short"]),
        (
            lambda f: shutil.copy(
                FIXTURES / "dcp-fsdp2-tp/checkpoint/__3_0.distcp", f / "__1_0.distcp"
            ),
            "invalid_source",
            ["__1_0.distcp", "another save"],
        ),
        (flip_a_weight, "corrupt", ["__2_0.distcp", "'pos'", "CRC"]),
        (
            edit_metadata(lambda m: m.state_dict_metadata["model.pos"].chunks.pop()),
            "gap",
            ["model.pos"],
        ),
        (edit_places(relative_path="../__0_0.distcp"), "invalid_source", ["outside"]),
        (edit_places(transform_descriptors=["stream.zstd/1"]), "unsupported_source", ["zstd"]),
    ],
)
def test_damage_is_refused(tmp_path, path, damage, code, words):
    damage(folder := copy_of("dcp-fsdp2", tmp_path))
    with refused(code, *words):
        anyshard.import_checkpoint(folder, path)
    assert not path.exists()
