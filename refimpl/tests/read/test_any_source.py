"""A load fills its targets from any Source, as it does from a checkpoint of our own."""

import numpy as np
import pytest
import safetensors.numpy
import torch

import anyshard
from anyshard import Checkpoint, FlatBuffer, FlatShard, Mesh, Shard
from anyshard._formats.registry import open_foreign
from anyshard._job.collective_load import load_from
from anyshard._read.loader import Loader
from anyshard.torch._framework import pytorch
from support.foreign import FIXTURES
from support.helpers import arange, assert_same, chunk, random_bits, refused

TENSORS = {"w": random_bits((1201, 1003), np.float32), "b": arange(7), "none": arange(0, 3)}


def loader_of(path):
    return Loader(open_foreign(path), str(path), "id", threads=2)


@pytest.fixture
def file(tmp_path):
    safetensors.numpy.save_file(TENSORS, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("atomic", [False, True])
def test_whole_cut_padded_strided_and_cast_targets(anywhere, file, atomic):
    checkpoint, columns = Checkpoint(loader_of(file)), Mesh(tp=2).pad(1, axis="tp").split("tp", 1)
    whole, seen = {name: anywhere.junk(a.shape, a.dtype) for name, a in TENSORS.items()}, []
    checkpoint.load_into(whole, atomic=atomic, progress=lambda *counts: seen.append(counts))
    for name, array in TENSORS.items():
        assert_same(anywhere.get(whole[name]), array)
    assert seen[-1] == (sum(array.nbytes for array in TENSORS.values()),) * 2

    half, wide = anywhere.junk((502, 1201), np.float32).T, anywhere.junk((7,), np.float64)
    state = {"w": Shard(half, layout=columns), "b": wide}
    checkpoint.load_into(state, rank=1, partial=True, cast=True, atomic=atomic)
    assert_same(anywhere.get(half), np.pad(TENSORS["w"][:, 502:], [(0, 0), (0, 1)]))
    assert_same(anywhere.get(wide), arange(7, dtype=np.float64))


def test_flat_targets_regions_and_refusals(file):
    checkpoint = Checkpoint(loader_of(file))
    buffer, flat = FlatBuffer("bucket", Mesh(dp=2), {"b": (7,)}, axis="dp"), np.full(4, 9, np.int32)
    checkpoint.load_into({"bucket": FlatShard(flat, buffer)}, rank=1, partial=True)
    assert flat.tolist() == [4, 5, 6, 0]
    assert_same(checkpoint.read("w", region=np.s_[5:9, 1000:]), TENSORS["w"][5:9, 1000:])
    with refused("mismatch", "'b'", "(8,)", file):
        checkpoint.load_into({"b": arange(8)}, partial=True)
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(anyshard.Error) as caught:
        checkpoint.load_into({"w": TENSORS["w"].copy()}, partial=True)
    assert caught.value.touched == ("w",)


@pytest.mark.parametrize("fixture", ["dcp-fsdp2-tp", "deepspeed-zero3-bf16", "orbax-ocdbt-bf16"])
def test_real_checkpoints_read_as_their_imports_do(path, fixture):
    anyshard.import_checkpoint(source := FIXTURES / fixture / "checkpoint", path, fsync=False)
    direct, imported = Checkpoint(loader_of(source)), anyshard.open(path)
    assert list(direct.tensors) == list(imported.tensors) != []
    for name, info in imported.tensors.items():
        if info.shape:
            last = Mesh(tp=3).split("tp", len(info.shape) - 1)
            expected = chunk(imported.read(name), 3, 1, dim=-1)
            assert_same(direct.read(name, layout=last, rank=1), expected)


def test_a_jobs_load_takes_one_too(tmp_path):
    saved, model, framework = torch.nn.Linear(3, 4), torch.nn.Linear(3, 4), pytorch()
    torch.save(saved.state_dict(), file := tmp_path / "model.pt")
    with torch.no_grad():
        report = load_from(framework, framework.team("load", {}), loader_of(file), model, {})
    assert sorted(report.loaded) == ["bias", "weight"]
    assert torch.equal(model.weight, saved.weight) and torch.equal(model.bias, saved.bias)
