"""Imports and exports that must not lose anything quietly, nor refuse without saying why."""

import json

import numpy as np
import pytest
import torch

import anyshard
from anyshard import Quantized, Shard
from support.foreign import imported, read_safetensors
from support.helpers import arange, assert_same, files_under, refused

W = arange(2, 3, dtype=np.float32)


@pytest.fixture
def saved(path):
    anyshard.save(path, {"w": W}, fsync=False)
    return path


@pytest.mark.parametrize("times", [1, 2])
def test_a_zarr_export_leaves_the_checkpoints_in_its_folder(saved, times):
    before = files_under(saved)
    for _ in range(times):
        anyshard.export(saved, saved.parent, to="zarr", overwrite=True)
    assert files_under(saved) == before


def test_a_zarr_export_leaves_other_hierarchies_in_a_plain_folder(saved, tmp_path):
    anyshard.export(saved, tmp_path / "all/earlier", to="zarr")
    anyshard.export(saved, tmp_path / "all", to="zarr", overwrite=True)
    assert (tmp_path / "all/earlier/w/c.0.0").exists()


def test_an_export_does_not_replace_the_file_that_it_reads(tmp_path):
    torch.save({"model": {"w": torch.ones(2)}, "step": 7}, file := tmp_path / "state.pt")
    with refused("invalid_argument", "is the source"):
        anyshard.export(file, file, to="safetensors", overwrite=True)
    assert torch.load(file)["step"] == 7


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_destination_of_the_wrong_kind(saved, tmp_path, overwrite):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    with refused("exists", "it is a folder, and this format is one file"):
        anyshard.export(saved, tmp_path / "folder", to="safetensors", overwrite=overwrite)
    with refused("exists", "it is a file, and this format is a folder"):
        anyshard.export(saved, tmp_path / "file", to="dcp", overwrite=overwrite)


def test_a_cast_does_not_take_a_quantized_weight_out_of_its_scheme(path, tmp_path):
    weight = Quantized("k", "nf4", (2, 4), ["packed", "scales"], {"block_size": 4})
    parts = {"packed": arange(4, dtype=np.uint8), "scales": np.float32([0.1, 0.3])}
    state = {name: Shard(a, attributes=weight.attributes(name)) for name, a in parts.items()}
    anyshard.save(path, {"w": W, **state}, fsync=False)
    with refused("invalid_argument", "'scales'", "float32"):
        anyshard.export(path, tmp_path / "out", to="safetensors", cast="bf16")
    anyshard.export(path, tmp_path / "out", to="safetensors", cast="bf16", select="w")
    assert read_safetensors(tmp_path / "out")["w"].dtype == "bfloat16"


def test_a_cast_replaces_the_whole_dtype_in_a_config(saved, tmp_path):
    (config := tmp_path / "config.json").write_text('{"dtype": "float8_e4m3fn"}')
    anyshard.export(saved, tmp_path / "hub", to="huggingface", cast="bf16", config=config)
    assert json.loads((tmp_path / "hub/config.json").read_text()) == {"dtype": "bfloat16"}


def test_state_under_both_names_of_a_tied_weight(tmp_path, path):
    weight, moments = torch.ones(2), {"embed": torch.rand(2), "head": torch.rand(2)}
    optimizer = {
        "state": {name: {"m": moment} for name, moment in moments.items()},
        "param_groups": [{"params": list(moments)}],
    }
    torch.save({"model": dict.fromkeys(moments, weight), "optim": optimizer}, tmp_path / "in.pt")
    checkpoint = imported(tmp_path / "in.pt", path)
    assert checkpoint.tensors["embed"].aliases == ("head",)
    for name, moment in moments.items():
        assert_same(checkpoint.read(f"optimizer/{name}/m"), moment.numpy())


def test_a_lone_file_is_not_taken_for_a_shard_by_its_name(saved, tmp_path):
    anyshard.export(saved, tmp_path / "hub/mixture-of-experts.safetensors", to="safetensors")
    assert_same(imported(tmp_path / "hub", tmp_path / "back").read("w"), W)


@pytest.mark.parametrize("name", ["boostr", "dcp", "deepspeed", "megatron", "orbax"])
def test_a_file_given_for_a_format_of_folders(tmp_path, path, name):
    (tmp_path / "file").touch()
    with refused("invalid_source", f"it is a file, and a {name} checkpoint is a folder"):
        anyshard.import_checkpoint(tmp_path / "file", path, format=name)


def test_a_folder_with_no_safetensors(tmp_path, path):
    with refused("invalid_source", "it has no *.safetensors file"):
        anyshard.import_checkpoint(tmp_path, path, format="safetensors")


def test_boostr_names_what_lies_unread_beside_it(saved, tmp_path):
    anyshard.reshard(saved, tmp_path / "two", world_size=2, layout="fsdp2", fsync=False)
    anyshard.export(tmp_path / "two", tmp_path / "ranks", to="boostr")
    (tmp_path / "ranks/rank_2").mkdir()
    (tmp_path / "ranks/rank_1/ema.safetensors").touch()
    with pytest.warns(UserWarning) as caught:
        imported(tmp_path / "ranks", tmp_path / "back")
    said = "\n".join(str(each.message) for each in caught)
    assert "rank_2, past its 2 ranks; not imported" in said
    assert "ema.safetensors; not imported" in said
