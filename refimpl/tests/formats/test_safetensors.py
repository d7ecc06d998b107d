"""Import and export, held against the safetensors library."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import anyshard
from anyshard._formats.safetensors.importer import DTYPES
from support.helpers import arange, files_under, refused, save_rows


def bits(tensors):
    return {
        name: (tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).tolist())
        for name, tensor in tensors.items()
    }


@pytest.fixture
def tensors():
    generator = torch.Generator().manual_seed(0)
    state = {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    for name in DTYPES.values():
        dtype = getattr(torch, name)
        high = 2 if dtype is torch.bool else 256
        raw = torch.randint(high, (7, 3 * dtype.itemsize), dtype=torch.uint8, generator=generator)
        state[name] = raw.view(dtype)
    return state


def test_a_file_survives_import_reshard_and_export(tmp_path, tensors):
    save_file(tensors, tmp_path / "in.safetensors", metadata={"format": "pt", "note": "é"})
    anyshard.import_checkpoint(tmp_path / "in.safetensors", tmp_path / "one")
    anyshard.reshard(tmp_path / "one", tmp_path / "five", world_size=5, layout="flat", fsync=False)
    anyshard.export(tmp_path / "five", tmp_path / "out.safetensors", to="safetensors")
    assert bits(load_file(tmp_path / "out.safetensors")) == bits(tensors)
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "note": "é"}


def test_a_folder_with_an_index_both_ways(tmp_path, tensors):
    save_file(tensors, tmp_path / "in.safetensors")
    folder = tmp_path / "model"
    anyshard.export(tmp_path / "in.safetensors", folder, to="huggingface", max_file_size=300)
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(places.values())) > 3
    assert bits({name: load_file(folder / file)[name] for name, file in places.items()}) == bits(
        tensors
    )
    anyshard.import_checkpoint(folder, tmp_path / "back")
    assert anyshard.diff(tmp_path / "back", tmp_path / "in.safetensors", tensors_only=True) == []

    (folder / "config.json").write_text("{}")
    with refused("exists", "overwrite=True"):
        anyshard.export(tmp_path / "back", folder, to="huggingface")
    anyshard.export(tmp_path / "back", folder, to="huggingface", overwrite=True)
    assert sorted(file.name for file in folder.iterdir()) == ["config.json", "model.safetensors"]


def test_export_writes_weights_under_every_tied_name(path, tmp_path):
    embed = anyshard.Shard(arange(4, 2), aliases=["head"])
    anyshard.save(
        path, {"embed": embed, "m": anyshard.Shard(arange(2), parameter="embed", slot="m")}
    )
    anyshard.export(path, tmp_path / "weights", to="safetensors")
    loaded = load_file(tmp_path / "weights")
    assert {name: t.tolist() for name, t in loaded.items()} == dict.fromkeys(
        ["embed", "head"], embed.array.tolist()
    )
    anyshard.export(path, tmp_path / "all", to="safetensors", everything=True)
    assert set(load_file(tmp_path / "all")) == {"embed", "head", "m"}


def test_a_failed_export_leaves_nothing(path, tmp_path):
    save_rows(path, {"w": np.zeros(2, np.complex128)}, 1)
    before = files_under(tmp_path)
    with refused("invalid_argument", "'w'", "complex128"):
        anyshard.export(path, tmp_path / "out", to="safetensors")
    assert files_under(tmp_path) == before
    assert list(tmp_path.iterdir()) == [path]


def raw_file(header, data=bytes(8)):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, stop, dtype="F32", shape=(1,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        (b"", "invalid_source", "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "invalid_source", "Git LFS"),
        (raw_file({"w": entry(0, 12, shape=[3])}), "invalid_source", "'w': the file is cut short"),
        (raw_file({"w": entry(0, 8)}), "invalid_source", "'w': offsets"),
        (raw_file({"a": entry(0, 4), "b": entry(0, 4)}), "invalid_source", "'b': its bytes start"),
        (raw_file({"w": entry(0, 4)}), "invalid_source", "4 bytes follow"),
        (raw_file({"w": entry(0, 6, "F6_E2M3", [8])}), "unsupported_source", "'w': dtype 'F6"),
        (raw_file({"w": entry(0, 3, "F4", [2, 3])}), "unsupported_source", "whole bytes"),
    ],
)
def test_a_bad_file_is_refused(path, tmp_path, content, code, words):
    (tmp_path / "bad.safetensors").write_bytes(content)
    with refused(code, "bad.safetensors", words):
        anyshard.import_checkpoint(tmp_path / "bad.safetensors", path)
    assert not path.exists()


@pytest.mark.parametrize(
    ("places", "code", "words"),
    [
        ({"w": "absent.safetensors"}, "missing_object", "absent.safetensors"),
        ({"w": "m-1-of-1.safetensors", "x": "m-1-of-1.safetensors"}, "invalid_source", "'x'"),
        ({"w": "../m.safetensors"}, "invalid_source", "outside"),
    ],
)
def test_a_bad_index_is_refused(path, tmp_path, places, code, words):
    save_file({"w": torch.zeros(1)}, tmp_path / "m-1-of-1.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with refused(code, words):
        anyshard.import_checkpoint(tmp_path, path)
