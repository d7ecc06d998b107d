"""DeepSpeed's parallel runs: parts that are not the whole, wrong files, and the way back."""

import os
import shutil
import zipfile

import numpy as np
import pytest
import torch

import anyshard
from anyshard import Mesh, Optimizer, ParameterGroup, Shard
from anyshard._formats.pytorch import saving
from support.foreign import (
    FIXTURES,
    as_numpy,
    assert_holds_expected,
    copy_of,
    imported,
    read_safetensors,
)
from support.helpers import assert_same, refused

pytestmark = pytest.mark.filterwarnings(
    "error", "ignore:the optimizer only numbers", "ignore:DeepSpeed"
)

TP, TP_ZERO = "deepspeed-autotp-nozero-fp32", "deepspeed-autotp-zero2-bf16"
MOE, MOE_ZERO = "deepspeed-moe-nozero-fp32", "deepspeed-moe-zero2-bf16"
PIPELINE, PLAIN = "deepspeed-pipeline-zero1-bf16", "deepspeed-nozero-bf16"
STEP, UNIVERSAL = "global_step3", "deepspeed-universal"
MODEL, SECOND = "mp_rank_00_model_states.pt", "mp_rank_01_model_states.pt"
EXPERT, LAYER = "layer_0_expert_2_mp_rank_00_model_states.pt", "layer_01-model_states.pt"
EXPERTS_STATE = "expp_rank_1_mp_rank_00_optim_states.pt"


def step_of(name, tmp_path):
    return copy_of(name, tmp_path) / STEP


def edit(file, change):
    content = torch.load(file, weights_only=False)
    change(content)
    torch.save(content, file)


def shake(tree):
    """Other numbers in the same shapes, as another run would have."""
    for held in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(held, dict | list):
            shake(held)
        elif torch.is_tensor(held) and held.ndim:
            held.add_(1).mul_(-2)


def assert_holds_weights(checkpoint, name):
    for key, expected in read_safetensors(FIXTURES / name / "expected.safetensors").items():
        if not key.startswith("optim:"):
            assert_same(checkpoint.read(key.partition(":")[2]), expected)
    assert not checkpoint.optimizers


@pytest.mark.parametrize("given", [None, "torch", "deepspeed"])
@pytest.mark.parametrize(
    ("name", "file", "words"),
    [
        (TP, MODEL, "one of 2 model-parallel ranks"),
        (MOE, MODEL, "without its experts"),
        (MOE, EXPERT, "only one expert"),
        (PIPELINE, MODEL, "a pipeline saves by layer"),
        (PIPELINE, LAYER, "only one layer"),
        ("deepspeed-zero3-bf16", f"zero_pp_rank_0_{MODEL}", "stage 3"),
    ],
)
def test_a_part_is_not_taken_for_the_model(tmp_path, path, name, file, words, given):
    file = FIXTURES / name / "checkpoint" / STEP / file
    is_sound = file.name in (LAYER, EXPERT)
    for source in (file, shutil.copy(file, tmp_path / "model.pt"))[: 1 + (given != "deepspeed")]:
        if given == "torch" or (is_sound and given is None):
            with pytest.warns(UserWarning) as warned:
                checkpoint = imported(source, path, format=given, overwrite=True)
            assert any(words in str(each.message) for each in warned)
            content = torch.load(file, weights_only=True) if is_sound else {}
            for key, tensor in content.items():
                assert_same(checkpoint.read(key), as_numpy(tensor))
        else:
            with refused("unsupported_source", words, "import the folder"):
                imported(source, path, format=given)


def test_float8_weights_are_their_masters_rounded(tmp_path, path):
    source = FIXTURES / "deepspeed-zero2-bf16/checkpoint"
    anyshard.export(source, tmp_path / "new", to="deepspeed-universal", cast="float8_e4m3fn")
    master = "optimizer/embed.weight/fp32_master"
    expected = anyshard.open(source, format="auto").read(master)
    assert_same(imported(tmp_path / "new", path).read(master), expected)


def test_the_one_file_of_a_run_without_zero_is_all_of_it(path):
    checkpoint = imported(FIXTURES / PLAIN / "checkpoint" / STEP / MODEL, path)
    assert assert_holds_expected(checkpoint, PLAIN) == {i.name for i in checkpoint.tensors.values()}
    assert checkpoint.tensors["scale"].role == "buffer"
    assert sorted(checkpoint.values["buffer_names"]) == ["calls", "scale"]


def test_a_model_file_with_a_strange_optimizer_is_still_a_torch_file(tmp_path, path):
    file = step_of(PLAIN, tmp_path) / MODEL
    edit(file, lambda content: content.update(optimizer={"own": torch.ones(2)}))
    with pytest.warns(UserWarning, match="as any other file"):
        assert imported(file, path).read("optimizer.own").tolist() == [1, 1]


@pytest.mark.parametrize("name", [TP, TP_ZERO, MOE, MOE_ZERO, PIPELINE])
def test_each_missing_file_is_named(tmp_path, path, name):
    step = step_of(name, tmp_path)
    for file in sorted(step.iterdir()):
        file.rename(tmp_path / "aside")
        with pytest.raises(anyshard.Error) as caught:
            imported(step, path)
        assert caught.value.code in ("missing_rank", "missing_object")
        words = {"layer_00-model_states.pt": "tied_modules.embed.weight", MODEL: "model_states"}
        assert words.get(file.name, file.name) in str(caught.value)
        (tmp_path / "aside").rename(file)


@pytest.mark.parametrize(
    ("name", "file", "other"),
    [
        (TP, SECOND, "mp_rank_02_model_states.pt"),
        (MOE, EXPERT, EXPERT.replace("expert_2", "expert_4")),
        (MOE, EXPERT, EXPERT.replace("layer_0", "layer_1")),
        (MOE, EXPERTS_STATE, EXPERTS_STATE.replace("rank_1", "rank_2")),
        (TP, SECOND, LAYER),
    ],
)
def test_a_file_too_many(tmp_path, path, name, file, other):
    step = step_of(name, tmp_path)
    torch.save(torch.load(step / file, weights_only=False), step / other)
    with refused("invalid_source", other, "from another"):
        imported(step, path)


@pytest.mark.parametrize(
    ("name", "file", "other"),
    [
        (TP, MODEL, SECOND),
        (MOE, EXPERT, EXPERT.replace("expert_2", "expert_3")),
        (MOE, EXPERTS_STATE, EXPERTS_STATE.replace("rank_1", "rank_0")),
        (PIPELINE, LAYER, "layer_02-model_states.pt"),
    ],
)
def test_files_that_changed_places(tmp_path, path, name, file, other):
    step = step_of(name, tmp_path)
    for old, new in ((file, "aside"), (other, file), ("aside", other)):
        os.rename(step / old, step / new)
    with refused("invalid_source", "it was saved as"):
        imported(step, path)


@pytest.mark.parametrize(
    ("name", "file", "change"),
    [
        (TP, SECOND, shake),
        (TP, SECOND, lambda content: content.update(global_steps=4)),
        (TP_ZERO, SECOND, shake),
        (MOE, EXPERTS_STATE, shake),
        (MOE_ZERO, EXPERT, shake),
        (PIPELINE, LAYER, shake),
        (PIPELINE, SECOND, lambda content: content.update(global_steps=4)),
    ],
)
def test_a_file_of_another_save(tmp_path, path, name, file, change):
    edit((step := step_of(name, tmp_path)) / file, change)
    with refused("invalid_source", file, "saves"):
        imported(step, path)


def with_map(change):
    name = r"^blocks\.0\.q\.weight$"
    return lambda content: change(
        content["universal_checkpoint_info"]["affine_map"]["params"], name
    )


def second_piece(**fields):
    return with_map(lambda maps, name: maps[name]["ranks"][1]["pieces"][0].update(fields))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (with_map(dict.pop), "does not record how"),
        (second_piece(scale=0.5), "scaled"),
        (second_piece(source=[0, [22, 1]]), "its copy is not"),
        (second_piece(source=[220, [22, 1]]), "overlap"),
        (second_piece(source=[11, [1, 22]]), "not a slice"),
    ],
)
def test_a_cut_is_never_guessed(tmp_path, path, change, words):
    edit((step := step_of(TP, tmp_path)) / MODEL, change)
    with pytest.raises(anyshard.Error, match=words) as caught:
        imported(step, path)
    assert caught.value.tensor == "blocks.0.q.weight"


def test_a_universal_checkpoint_needs_no_map_for_what_it_trains(tmp_path, path):
    folder = copy_of(name := "deepspeed-universal-autotp", tmp_path)
    edit(folder / f"{STEP}_universal" / MODEL, with_map(dict.pop))
    assert_holds_expected(imported(folder, path), name)


def test_a_parameter_too_many_in_a_universal_checkpoint(tmp_path, path):
    zero = copy_of("deepspeed-universal-pipeline", tmp_path) / f"{STEP}_universal/zero"
    shutil.copytree(zero / "3.bias", zero / "4.bias")
    with refused("unsupported_source", "from another save", "exclude='4.bias'"):
        imported(zero.parent, path)
    with pytest.warns(UserWarning, match="'4.bias'.*not imported"):
        assert "4.bias" not in imported(zero.parent, path, exclude="4.bias").tensors


def test_a_warning_that_each_rank_gives_is_shown_once(cli, path):
    result = cli("import", FIXTURES / TP / "checkpoint", path)
    assert result.stderr.count("only numbers its parameters") == 1


def test_state_that_two_parameters_could_own(tmp_path, path):
    step = step_of(TP, tmp_path)
    for file in (MODEL, SECOND):
        edit(step / file, lambda content: content["module"].update(frozen=torch.ones(22)))
    with refused(
        "unsupported_source", "only numbers its state", "'blocks.0.down.bias'", "'norm.weight'"
    ):
        imported(step, path)


def test_masters_name_a_group_that_is_out_of_order(tmp_path, path):
    def reverse(content):
        content["optimizer"]["fp32_groups"][0].reverse()
        content["optimizer"]["optimizer_state_dict"]["param_groups"][0]["params"].reverse()

    edit((step := step_of(PLAIN, tmp_path)) / MODEL, reverse)
    assert_holds_expected(imported(step, path), PLAIN)


@pytest.mark.parametrize("name", [TP_ZERO, MOE_ZERO, PIPELINE])
def test_the_weights_need_no_optimizer_files(tmp_path, path, name):
    for file in (step := step_of(name, tmp_path)).glob("*_optim_states.pt"):
        file.unlink()
    with refused("missing_rank", "exclude"):
        imported(step, path)
    with pytest.warns(UserWarning, match="only the weights"):
        assert_holds_weights(imported(step, path, exclude="optimizer/*"), name)


def test_tensor_parallelism_becomes_a_layout(path):
    tensors, mesh = imported(FIXTURES / TP_ZERO / "checkpoint", path).tensors, Mesh(dp=2, tp=2)
    assert tensors["blocks.0.o.weight"].layout == mesh.split("tp", 1)
    flat = mesh.split("tp", 0).flatten().pad(axis="dp").split("dp")
    assert tensors["optimizer/blocks.0.q.weight/exp_avg"].layout == flat


@pytest.mark.parametrize("name", [TP_ZERO, MOE_ZERO, PIPELINE, PLAIN, "deepspeed-zero2-fp16"])
def test_an_export_comes_back_the_same(tmp_path, path, name):
    first = imported(FIXTURES / name / "checkpoint", path)
    anyshard.export(path, tmp_path / "out", to=UNIVERSAL)
    second = imported(tmp_path / "out", tmp_path / "back")
    assert not anyshard.diff(first.path, second.path, tensors_only=True)
    ours, theirs = (each.optimizers["optimizer"] for each in (first, second))
    assert (theirs.groups, theirs.state) == (ours.groups, ours.state)
    assert second.values["global_steps"] == 3
    if name.endswith("fp16"):
        scalers = [each.values["zero_optimizer"]["loss_scaler"] for each in (first, second)]
        assert scalers[0] == scalers[1]


def test_an_export_from_pytorch(tmp_path):
    """It has no masters, no state for `unused`, and the head as a tensor of its own."""
    with pytest.warns(UserWarning, match="restores only what it trains.*pos"):
        anyshard.export(FIXTURES / "dcp-fsdp2/checkpoint", tmp_path / "out", to=UNIVERSAL)
    expected = read_safetensors(FIXTURES / "dcp-fsdp2/expected.safetensors")
    zero = tmp_path / "out" / (tmp_path / "out/latest_universal").read_text() / "zero"
    assert zero.parent.name == f"{STEP}_universal"
    master = torch.load(zero / "gate/fp32.pt", mmap=True)["param"]
    assert_same(as_numpy(master), expected["param:gate"])
    assert master.data_ptr() % 64 == 0
    assert torch.equal(torch.load(zero / "unused/exp_avg.pt")["param"], torch.zeros(5, 3))
    assert torch.load(zero / "unused/step.pt") == 3


def test_a_record_that_needs_zip64(tmp_path, path, monkeypatch):
    monkeypatch.setattr(saving, "_MOST_PLAIN_BYTES", 1000)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 2000)
    anyshard.export(FIXTURES / PLAIN / "checkpoint", tmp_path / "out", to=UNIVERSAL)
    module = torch.load(tmp_path / f"out/{STEP}_universal" / MODEL, mmap=True)["module"]
    assert {tensor.data_ptr() % 64 for tensor in module.values()} == {0}
    checkpoint = imported(tmp_path / "out", path)
    assert_holds_expected(checkpoint, PLAIN)
    assert_same(as_numpy(module["head.weight"]), checkpoint.read("head.weight"))


def test_an_overwrite_keeps_the_rest_of_the_run(tmp_path, path):
    run = copy_of(PLAIN, tmp_path)
    for source in (PIPELINE, TP_ZERO):
        anyshard.export(FIXTURES / source / "checkpoint", run, to=UNIVERSAL, overwrite=True)
    assert_holds_expected(imported(run / STEP, path), PLAIN)
    assert not list(run.glob("*/zero/1.*/*"))
    assert_holds_expected(imported(run / f"{STEP}_universal", tmp_path / "back"), TP_ZERO)


def test_a_models_own_cuts_are_carried(tmp_path, path):
    folder = copy_of("deepspeed-universal-zero2", tmp_path)
    edit(folder / f"{STEP}_universal/zero/gate/fp32.pt", lambda held: held.update(cat_dim=1))
    anyshard.export(imported(folder, path).path, tmp_path / "out", to=UNIVERSAL)
    assert torch.load(tmp_path / f"out/{STEP}_universal/zero/gate/exp_avg.pt")["cat_dim"] == 1


@pytest.mark.parametrize(
    ("name", "slot", "shape", "words"),
    [
        ("../w", "exp_avg", (2, 3), "cannot be a name"),
        ("w", "../exp_avg", (2, 3), "cannot be a name"),
        ("w", "exp_avg_sq_row", (2,), "shape of their parameter"),
    ],
)
def test_what_deepspeed_cannot_hold(tmp_path, path, name, slot, shape, words):
    state = {name: np.ones((2, 3), "float32")}
    state["m"] = Shard(np.ones(shape, "float32"), parameter=name, slot=slot)
    optimizer = Optimizer("", {"0": ParameterGroup([name])})
    anyshard.save(path, state, optimizers={"optimizer": optimizer}, fsync=False)
    with refused("invalid_argument", words):
        anyshard.export(path, tmp_path / "out", to=UNIVERSAL)
    assert not (tmp_path / "out").exists()
