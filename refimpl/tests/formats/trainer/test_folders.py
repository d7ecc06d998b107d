"""Folders of Trainer and Accelerate, held against their runs. Neither library is needed."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import anyshard
from support.foreign import FIXTURES, as_numpy, facts_of, imported, read_safetensors
from support.helpers import assert_same, refused
from support.rust import said

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURES / "trainers/hf-trainer/checkpoint", tmp_path / "run")


@pytest.fixture
def step(run):
    return run / "checkpoint-3"


def names_of_state(checkpoint):
    return {info.parameter for info in checkpoint.tensors.values() if info.optimizer}


@pytest.mark.parametrize("name", ["trainers/hf-trainer", "trainers/hf-accelerate"])
def test_each_tensor_step_and_group_is_the_runs(path, name):
    assert "order of transformers' Llama" in said(imported, FIXTURES / name / "checkpoint", path)
    checkpoint, facts = anyshard.open(path), facts_of(name)
    expected = read_safetensors(FIXTURES / name / "expected.safetensors")
    del expected["param:lm_head.weight"]  # It is tied, and not saved.
    assert len(checkpoint.tensors) == len(expected)
    for key, tensor in expected.items():
        _, parameter, *slot = key.split(":")
        found = checkpoint.read(anyshard.slot_name(parameter, *slot) if slot else parameter)
        assert_same(found, tensor)
    optimizer = checkpoint.optimizers["optimizer"]
    assert optimizer.state == {key: {"step": n} for key, n in facts["optimizer_steps"].items()}
    for group, theirs in zip(optimizer.groups.values(), facts["param_groups"], strict=True):
        ours = {**group.hyperparameters, "params": group.parameters}
        assert json.loads(json.dumps({key: ours[key] for key in theirs})) == theirs
    assert checkpoint.rank_values(0, 1)["rng"].keys() == {"python", "numpy", "torch"}


def test_a_run_means_its_latest_finished_step_or_its_final_weights(run, step, path, tmp_path):
    shutil.copytree(step, run / "checkpoint-10", ignore=shutil.ignore_patterns("trainer_state*"))
    assert "checkpoint-3, the newest" in said(imported, run, path)
    assert anyshard.open(path).values["scheduler"]["last_epoch"] == 3
    assert "may not have finished" in said(imported, run / "checkpoint-10", tmp_path / "cut")
    shutil.rmtree(run / "checkpoint-10")
    shutil.copy(step / "trainer_state.json", run)
    save_file({"w": torch.ones(1)}, run / "model.safetensors")
    assert list(imported(run, tmp_path / "final").tensors) == ["w"]
    assert imported(run, tmp_path / "named", format="trainer").values["step"] == 3


@pytest.mark.parametrize("damaged", ["optimizer.pt", "scheduler.pt", "rng_state.pth", None])
def test_uses_of_the_weights_alone_see_only_those(step, tmp_path, damaged):
    if damaged:
        (step / damaged).write_bytes(b"half")
    weights = read_safetensors(step / "model.safetensors")
    targets = {name: np.empty_like(each) for name, each in weights.items()}
    anyshard.open(step, format="auto").load_into(targets)
    assert {*anyshard.export(step, tmp_path / "hf", to="huggingface")} == {*weights}
    for name, tensor in read_safetensors(tmp_path / "hf/model.safetensors").items():
        assert_same(tensor, weights[name])
        assert_same(targets[name], weights[name])
    assert bool(anyshard.open(step, format="trainer").optimizers) == (
        damaged in (None, "rng_state.pth")
    )


@pytest.mark.parametrize(
    ("file", "pattern"),
    [
        ("optimizer.pt", "optimizer/*"),
        ("rng_state.pth", "rng"),
        ("rank0-of-2-optimizer.pt", "rank0-of-2-optimizer.pt"),
    ],
)
def test_an_import_drops_only_what_it_is_asked_to(step, path, file, pattern):
    (step / file).write_bytes(b"half")
    with pytest.raises(anyshard.Error) as caught:
        imported(step, path)
    assert file in str(caught.value) and str(caught.value).endswith(f"exclude={pattern!r}")
    assert str(caught.value).count("exclude=") == 1
    assert "matches no" not in said(imported, step, path, exclude=pattern)
    checkpoint = anyshard.open(path)
    assert checkpoint.values["scheduler"] and bool(checkpoint.optimizers) == (
        file != "optimizer.pt"
    )


@pytest.mark.parametrize("change", [{"auto_map": {"AutoModel": "own.Model"}}, {"model_type": 7}])
def test_a_model_of_unknown_order_keeps_its_numbers(step, path, change):
    config = json.loads((step / "config.json").read_text())
    (step / "config.json").write_text(json.dumps(config | change))
    assert "kept under those numbers" in said(imported, step, path)
    assert names_of_state(anyshard.open(path)) == set(map(str, range(20)))


@pytest.mark.parametrize(
    ("inner", "is_named"), [(["up.weight"], True), (["up.weight", "gate.weight"], False)]
)
def test_layers_of_one_shape_go_by_their_numbers(tmp_path, path, inner, is_named):
    names = [f"blocks.{number}.{name}" for number in range(11) for name in inner]
    weights = {name: torch.nn.Parameter(torch.rand(2, 3)) for name in names}
    optimizer = torch.optim.SGD(weights.values(), momentum=0.9)
    sum(each.square().sum() for each in weights.values()).backward()
    optimizer.step()
    (folder := tmp_path / "in").mkdir()
    save_file(weights, folder / "model.safetensors")
    torch.save(optimizer.state_dict(), folder / "optimizer.bin")
    checkpoint = imported(folder, path)
    for number, (name, weight) in enumerate(weights.items()):
        found = checkpoint.read(f"optimizer/{name if is_named else number}/momentum_buffer")
        assert_same(found, as_numpy(weight.grad))


@pytest.mark.parametrize(
    ("file", "prefix"),
    [("lora_weights.safetensors", ""), ("unet/diffusion_pytorch_model.safetensors", "unet.")],
)
def test_a_model_that_a_hook_has_saved(tmp_path, path, file, prefix):
    folder = shutil.copytree(FIXTURES / "trainers/hf-accelerate/checkpoint", tmp_path / "in")
    weights = (folder / "model.safetensors").rename(tmp_path / "weights")
    with refused("invalid_source", "no model's file"):
        imported(folder, path)
    (folder / "unet").mkdir()
    (folder / "unet/config.json").write_text("{}")
    weights.rename(folder / file)
    checkpoint = imported(folder, path)
    assert names_of_state(checkpoint) == {prefix + n for n in read_safetensors(folder / file)}


def test_fsdps_own_weights_go_with_its_optimizer_in_an_import_only(step, path):
    model = torch.nn.Linear(2, 2, bias=False)
    optimizer = {"state": {"weight": {"step": 3}}, "param_groups": [{"params": ["weight"]}]}
    torch.save(model.state_dict(), step / "pytorch_model_fsdp.bin")
    (step / "optimizer.pt").unlink()
    torch.save(optimizer, step / "optimizer.bin")
    assert list(imported(step, path).tensors) == ["weight"]
    assert "model.norm.weight" in anyshard.open(step, format="trainer").tensors


def test_an_optimizer_of_another_step_is_named(step, path):
    (step / "trainer_state.json").write_text('{"global_step": 9, "best_metric": NaN}')
    assert "counts 3 steps, and trainer_state.json 9" in said(imported, step, path)


def test_each_rank_gets_the_random_state_of_its_own_gpu(step, path):
    state = torch.load(step / "rng_state.pth", weights_only=False)
    for name in ("rng_state.pth", "training_args.bin"):
        (step / name).unlink()
    for rank in range(4):
        gpus = [torch.tensor([rank, gpu], dtype=torch.uint8) for gpu in range(2)]
        torch.save(state | {"cuda": gpus}, step / f"rng_state_{rank}.pth")
    assert imported(step, path).rank_values(3, 4)["rng"]["cuda"]["value"].tolist() == [3, 1]
    shutil.copy(step / "rng_state_0.pth", step / "rng_state_2.pth")
    with refused("invalid_source", "rng_state_2.pth", "another rank's"):
        imported(step, path, overwrite=True)


def with_deepspeed(step, name="deepspeed-zero2-bf16"):
    shutil.copytree(source := FIXTURES / name / "checkpoint", step, dirs_exist_ok=True)
    for file in ("optimizer.pt", "training_args.bin"):
        (step / file).unlink(missing_ok=True)
    return source


@pytest.mark.parametrize("name", ["deepspeed-zero2-bf16", "deepspeed-universal-zero2"])
def test_deepspeeds_checkpoint_gains_the_trainers_state(step, path, tmp_path, name):
    source = with_deepspeed(step, name)
    checkpoint = imported(step.parent, path)
    assert anyshard.diff(path, source, tensors_only=True) == []
    assert checkpoint.values["step"] == checkpoint.values["scheduler"]["last_epoch"] == 3
    assert checkpoint.optimizers == imported(source, tmp_path / "alone").optimizers
    assert "rng" in checkpoint.rank_values(0, 1)


def test_faults_beside_deepspeed_are_named_once(step, path):
    with_deepspeed(step)
    (step / "trainer_state.json").write_text('{"global_step": 2}')
    assert "DeepSpeed counts 3 steps, and trainer_state.json 2" in said(imported, step, path)
    next(step.glob("*/*rank_1_*optim_states.pt")).unlink()
    with pytest.raises(anyshard.Error, match="rank 1") as caught:
        imported(step, path, overwrite=True)
    assert str(caught.value).count("For the weights alone") == 1
    assert not imported(step, path, exclude="optimizer/*", overwrite=True).optimizers


def test_a_run_stands_for_the_final_model_that_zero_3_saved_in_it(run, path):
    source = with_deepspeed(run, "deepspeed-zero3-bf16")
    imported(run, path)
    assert anyshard.diff(path, source, tensors_only=True) == []


def test_the_weights_metadata_is_kept(step, path):
    assert imported(step, path).values["safetensors_metadata"] == {"format": "pt"}


@pytest.mark.parametrize(
    ("to", "value"), [("megatron", "iteration"), ("deepspeed-universal", "global_steps")]
)
def test_without_a_step_an_export_takes_the_optimizers(tmp_path, path, to, value):
    anyshard.export(FIXTURES / "trainers/hf-accelerate/checkpoint", tmp_path / "theirs", to=to)
    assert imported(tmp_path / "theirs", path).values[value] == 3
