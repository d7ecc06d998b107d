"""Deltas store what changed, against a pinned base."""

import shutil

import numpy as np
import pytest

import anyshard
from anyshard import FlatBuffer, FlatShard, Mesh, Shard
from support.helpers import arange, assert_same, body_of, chunk, refused, save_ranks, save_rows

FROZEN = arange(7, 3)


@pytest.fixture
def base(tmp_path):
    rows = Mesh(dp=3).split("dp")
    states = [
        {
            "frozen": Shard(chunk(FROZEN, 3, rank), (7, 3), rows, trainable=True, aliases=["head"]),
            "norm": arange(2),
            "moment": Shard(FROZEN, parameter="frozen", slot="m"),
        }
        for rank in range(3)
    ]
    save_ranks(tmp_path / "base", states, values={"step": 1000})
    return tmp_path / "base"


@pytest.fixture
def delta(tmp_path, base):
    changed = {"lora": arange(5, 2), "norm": arange(2) + 7}
    per_rank = [{"rank_values": {"rng": rank}} for rank in range(2)]
    save_id = save_rows(tmp_path / "delta", changed, 2, commit=False, per_rank=per_rank)
    anyshard.commit(tmp_path / "delta", save_id=save_id, base=base, fsync=False)
    return tmp_path / "delta"


def assert_is_the_adapted_model(path, **options):
    ckpt = anyshard.open(path, **options)
    assert set(ckpt.tensors) == {"frozen", "lora", "norm"}
    assert (ckpt.values, ckpt.rank_values(1, 2)) == ({}, {"rng": 1})
    assert ckpt.tensors["frozen"].trainable is False
    assert_same(ckpt.read("head"), FROZEN)
    assert_same(ckpt.read("lora"), arange(5, 2))
    assert_same(ckpt.read("norm"), arange(2) + 7)


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def test_a_frozen_base_is_not_saved_again(tmp_path):
    frozen = np.arange(2**24, dtype=np.int32)
    anyshard.save(tmp_path / "base", {"frozen": frozen}, fsync=False)
    for step in range(3):
        adapter = {"adapter": np.full(2**18, step, np.int32)}
        anyshard.save(tmp_path / f"step-{step}", adapter, base=tmp_path / "base", fsync=False)
        assert size_of(tmp_path / f"step-{step}") < 1.02 * 2**20
    shutil.rmtree(tmp_path / "step-0")
    for step in (1, 2):
        ckpt = anyshard.open(tmp_path / f"step-{step}")
        assert np.array_equal(ckpt.read("frozen"), frozen)
        assert (ckpt.read("adapter") == step).all()
    shutil.rmtree(tmp_path / "base")


def test_a_missing_or_wrong_base_is_refused(tmp_path, base, delta):
    assert_is_the_adapted_model(delta)
    base.rename(tmp_path / "moved")
    with refused("base_mismatch", "base="):
        anyshard.open(delta)
    assert_is_the_adapted_model(delta, base=tmp_path / "moved")
    anyshard.save(base, {"frozen": FROZEN + 1})
    with refused("base_mismatch", "not the base"):
        anyshard.open(delta)
    with refused("base_mismatch"):
        anyshard.materialize(delta, tmp_path / "whole")
    assert not (tmp_path / "whole").exists()


def test_what_cannot_be_a_delta(tmp_path, path, base, delta):
    with refused("base_mismatch", "materialize"):
        anyshard.save(path, {}, base=delta)
    with refused("base_mismatch", "'frozen'", "'head'"):
        anyshard.save(path, {"frozen": FROZEN}, base=base)
    with refused("unknown_tensor", "frozn"):
        anyshard.save(path, {}, base=base, inherit=["frozn"])
    with refused("invalid_argument", "own base"):
        anyshard.save(base, {}, base=base, overwrite=True)
    with refused("invalid_argument", "base"):
        anyshard.materialize(delta, base, overwrite=True)
    (tmp_path / "link").symlink_to(base)
    with refused("invalid_argument", "base"):
        anyshard.materialize(delta, tmp_path / "link", overwrite=True)


def test_inherit_chooses_the_tensors(path, base):
    anyshard.save(path, {}, base=base, inherit=["head", "moment"])
    assert list(anyshard.open(path).tensors) == ["frozen", "moment"]


def test_a_resharded_delta_is_a_delta_on_the_same_base(tmp_path, delta):
    anyshard.reshard(delta, tmp_path / "deep" / "five", world_size=5, fsync=False)
    assert anyshard.open(tmp_path / "deep" / "five").tensors["frozen"].layout is None
    assert_is_the_adapted_model(tmp_path / "deep" / "five")


@pytest.mark.parametrize("in_place", [False, True])
def test_materialize_needs_the_base_no_more(cli, path, base, delta, in_place):
    destination = delta if in_place else path
    cli("materialize", delta, destination, "--overwrite", "--max-memory", "1MiB")
    shutil.rmtree(base)
    assert_is_the_adapted_model(destination)
    assert anyshard.open(destination).tensors["frozen"].layout == Mesh(dp=2).split("dp")
    assert body_of(destination / "zarr.json")["features"] == []
    cli("verify", destination)


def test_materialize_takes_a_base_in_any_layout(tmp_path):
    mesh, whole = Mesh(dp=2, tp=2), arange(4, 4)
    buffer = FlatBuffer("bucket", Mesh(dp=4), {"a": (3,), "b": (5,)}, axis="dp")
    states = [
        {
            "grid": anyshard.cut(whole, mesh.split("tp", 1).split("dp", 0), rank=rank),
            "regions": Shard(whole[rank], (4, 4), region=np.s_[rank]),
            "flat": FlatShard(chunk(arange(8), 4, rank), buffer),
        }
        for rank in range(4)
    ]
    save_ranks(tmp_path / "base", states)
    anyshard.save(tmp_path / "delta", {"lora": arange(2)}, base=tmp_path / "base")
    anyshard.materialize(tmp_path / "delta", tmp_path / "whole")
    assert anyshard.diff(tmp_path / "delta", tmp_path / "whole") == []
    shutil.rmtree(tmp_path / "base")
    assert_same(anyshard.open(tmp_path / "whole").read("regions"), whole)
