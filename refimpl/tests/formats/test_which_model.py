"""Checkpoints that hold more than one model, or more state than their format's own files."""

import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import anyshard
from anyshard._formats.importing.file_source import StoredTensor
from anyshard._formats.orbax.train_state import read_state
from support.foreign import as_numpy, assert_holds_expected, copy_of, imported, read_safetensors
from support.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("error", "ignore:torch.distributed is disabled")


def trained(parameters=nn.Module.parameters):
    model = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(4)))
    optimizer = torch.optim.Adam(parameters(model))
    model(torch.randn(5, 3)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def through_a_file(content, tmp_path):
    torch.save(content, tmp_path / "in.pt")
    return imported(tmp_path / "in.pt", tmp_path / "out")


def test_numbered_state_follows_the_model_and_not_the_ranks_that_wrote_it(tmp_path, path):
    model, optimizer = trained()
    state = {"model": model.state_dict(), "optim": optimizer.state_dict()}
    dcp.save(state, checkpoint_id=tmp_path / "in")
    # Under DDP the tensors are dealt out to the ranks, and then listed rank by rank.
    file = tmp_path / "in/.metadata"
    metadata = pickle.loads(file.read_bytes())
    entries = list(metadata.state_dict_metadata.items())
    metadata.state_dict_metadata = dict(entries[::2] + entries[1::2])
    file.write_bytes(pickle.dumps(metadata))
    with pytest.warns(UserWarning, match="named by matching their order"):
        checkpoint = imported(tmp_path / "in", path)
    for name, parameter in model.named_parameters():
        expected = as_numpy(optimizer.state[parameter]["exp_avg"])
        assert_same(checkpoint.read(anyshard.slot_name(name, "exp_avg")), expected)


@pytest.mark.parametrize("key", ["model", "generator"])
@pytest.mark.parametrize("wrap", [dict, lambda weights: {"module": weights}])
@pytest.mark.parametrize("with_optimizer", [False, True])
def test_an_average_is_not_the_model(tmp_path, key, wrap, with_optimizer):
    model, optimizer = trained(nn.Module.named_parameters)
    weights = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    content = {"ema": wrap({name: torch.randn(3, 3) for name in weights}), key: weights}
    content |= {"optimizer": optimizer.state_dict()} if with_optimizer else {}
    assert_same(through_a_file(content, tmp_path).read("0.weight"), as_numpy(weights["0.weight"]))


def test_a_choice_between_models_is_reported(tmp_path):
    content = {"encoder": {"w": torch.ones(2)}, "decoder": {"w": torch.ones(3)}}
    with pytest.warns(UserWarning, match="'decoder' is taken for the model.* under encoder"):
        assert through_a_file(content, tmp_path).tensors["encoder.w"].role == "other"


def test_an_optimizer_with_other_names_is_reported(tmp_path):
    model, optimizer = trained(lambda model: model.named_parameters("module"))
    with pytest.warns(UserWarning, match=r"module\.0\.weight.* no such names"):
        through_a_file({"model": model.state_dict(), "opt": optimizer.state_dict()}, tmp_path)


def test_an_array_beside_an_optimizer(tmp_path):
    model, optimizer = trained(nn.Module.named_parameters)
    trainer = {"optimizer": optimizer.state_dict(), "losses": np.arange(3.0)}
    checkpoint = through_a_file({"model": model.state_dict(), "trainer": trainer}, tmp_path)
    assert_same(checkpoint.values["trainer"]["losses"], np.arange(3.0))


def leaves_at(*names):
    return {tuple(name.split(".")): StoredTensor((2,), np.dtype("f4"), ()) for name in names}


def test_orbax_state_is_not_given_to_another_model():
    names = ("batch_stats.mean", "opt_state.0.mu.w", "params.w")
    leaves = leaves_at(*(f"{key}.{name}" for key in ("critic", "gen") for name in names))
    leaves |= leaves_at("gen.params.b")
    with pytest.warns(UserWarning, match=r"'gen\.params' is taken for the model"):
        inventory = read_state(leaves)
    assert inventory.stored["optimizer/w/exp_avg"] is leaves["gen", "opt_state", "0", "mu", "w"]
    assert inventory.stored["mean"] is leaves["gen", "batch_stats", "mean"]
    assert {inventory.tensors[f"critic.{name}"].role for name in names} == {"other"}


def test_an_orbax_average_is_not_the_model():
    leaves = leaves_at("ema.params.w", "model.params.w", "opt_state.0.mu.w")
    inventory = read_state(leaves)
    assert inventory.stored["w"] is leaves["model", "params", "w"]
    assert inventory.tensors.keys() == {"w", "optimizer/w/exp_avg", "ema.params.w"}


@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "pytorch_model.bin", "dcp-3x2", "megatron-tp4", "deepspeed-zero2-fp16"],
)
def test_state_beside_the_checkpoint_is_reported(tmp_path, path, name):
    if "." in name:
        (folder := tmp_path / "in").mkdir()
        save = save_file if name.endswith("safetensors") else torch.save
        save({"w": torch.ones(2)}, folder / name)
    else:
        folder = copy_of(name, tmp_path)
    torch.save({"last_epoch": 3}, folder / "scheduler.pt")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        imported(folder, path)
    assert f"{folder} also holds scheduler.pt; not imported" in [str(w.message) for w in caught]


def test_an_adapter_goes_back_under_the_name_that_peft_reads(tmp_path, path):
    (folder := tmp_path / "in").mkdir()
    save_file({"a": torch.ones(2), "b": torch.ones(3)}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    imported(folder, path)
    anyshard.export(path, tmp_path / "back", to="huggingface", max_file_size=8)
    assert read_safetensors(tmp_path / "back/adapter_model.safetensors").keys() == {"a", "b"}


def test_weights_in_a_dcp_folder_do_not_hide_it(tmp_path, path):
    folder = copy_of("dcp-3x2", tmp_path)
    save_file({"w": torch.ones(2)}, folder / "model.safetensors")
    with pytest.warns(UserWarning, match=r"also holds model\.safetensors"):
        assert_holds_expected(imported(folder, path), "dcp-3x2")


def test_a_dcp_run_with_a_latest_file_is_not_deepspeed(tmp_path, path):
    (run := tmp_path / "run").mkdir()
    copy_of("dcp-3x2", tmp_path).rename(run / "step-5")
    (run / "latest").write_text("step-5")
    with pytest.warns(UserWarning, match="step-5, the newest"):
        assert_holds_expected(imported(run, path), "dcp-3x2")


def test_a_tensor_with_a_name_that_the_model_has(tmp_path):
    content = {"step": torch.tensor(4), "model": {"step": torch.tensor(1)}}
    checkpoint = through_a_file(content, tmp_path)
    assert (checkpoint.read("step"), checkpoint.read("other/step")) == (1, 4)


def test_a_tensor_goes_back_to_its_place_in_a_list(tmp_path):
    content = {"model": {"w": torch.ones(2)}, "rng": [torch.tensor(3), 7]}
    anyshard.export(through_a_file(content, tmp_path).path, tmp_path / "back", to="dcp")
    dcp_to_torch_save(tmp_path / "back", tmp_path / "back.pt")
    assert torch.load(tmp_path / "back.pt")["rng"] == [3, 7]
