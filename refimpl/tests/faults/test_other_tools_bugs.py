"""Small inputs on which other checkpoint tools are reported to have gone wrong."""

import numpy as np
import pytest

import anyshard
from anyshard import FlatBuffer, FlatShard, Mesh, Region, Shard
from support.helpers import arange, assert_same, body_of, chunk, refused, save_ranks, save_rows


def assert_loads_by_rows(path, name, whole, world_sizes):
    checkpoint = anyshard.open(path)
    for size in world_sizes:
        for rank in range(size):
            loaded = checkpoint.read(name, layout=Mesh(dp=size).split("dp"), rank=rank)
            assert_same(loaded, chunk(whole, size, rank))


def test_an_empty_last_shard(path):
    save_rows(path, {"w": arange(6)}, 4)
    assert_loads_by_rows(path, "w", arange(6), [1, 3, 4, 8])
    assert anyshard.open(path).read("w", layout=Mesh(dp=4).split("dp"), rank=3).shape == (0,)


def test_an_empty_shard_at_offset_zero_displaces_nothing(path):
    spans = [(0, 0), (0, 2), (2, 4), (4, 6)]
    save_ranks(
        path, [{"w": Shard(arange(6)[a:b], (6,), region=Region([(a, b)]))} for a, b in spans]
    )
    assert_loads_by_rows(path, "w", arange(6), [1, 3, 4, 8])


def test_replicated_scalars_keep_their_shapes_and_are_stored_once(tmp_path):
    state = {"step": np.array(7), "scale": np.array([0.5], np.float32)}
    save_ranks(tmp_path / "eight", [state] * 8)
    anyshard.reshard(tmp_path / "eight", tmp_path / "one", world_size=1)
    for path in (tmp_path / "eight", tmp_path / "one"):
        for name, array in state.items():
            assert_same(anyshard.open(path).read(name), array)
        stored = [
            name for part in path.glob("*/rank-*/zarr.json") for name in body_of(part)["pieces"]
        ]
        assert sorted(stored) == ["scale", "step"]


def test_half_a_tensor_does_not_commit(path):
    half = Shard(arange(2, 4), (4, 4), region=np.s_[0:2])
    with refused("gap", "'expert'", "rows 2-3"):
        save_ranks(path, [{"expert": half}])
    half = Shard(arange(2, 4), (4, 4), Mesh(tp=2).split("tp"))
    with refused("gap", "'expert'", "rows 2-3", "rank 1"):
        save_ranks(path, [{"expert": half}, {}])
    with refused("not_a_checkpoint", "none was committed"):
        anyshard.open(path)


def test_several_buckets_with_nan_padding(path):
    nan = np.nan
    flats = {"a": np.array([1, 2, 3, 4, 5, nan, nan, nan]), "b": np.array([6, 7, 8, nan])}

    def buckets(size, array_for):
        shapes = {"a": (5,), "b": (3,)}
        return {
            name: FlatShard(
                array_for(name), FlatBuffer(name, Mesh(dp=size), {name: shape}, axis="dp")
            )
            for name, shape in shapes.items()
        }

    save_ranks(path, [buckets(4, lambda name, r=r: chunk(flats[name], 4, r)) for r in range(4)])
    expected = [{"a": [1, 2], "b": [6]}, {"a": [3, 4], "b": [7]}, {"a": [5, 0], "b": [8]}]
    for rank in range(3):
        state = buckets(3, lambda name: np.full(len(expected[0][name]), nan))
        anyshard.open(path).load_into(state, rank=rank)
        assert {name: flat.array.tolist() for name, flat in state.items()} == expected[rank]


@pytest.mark.parametrize("details", [{}, {"parameter": "embed", "slot": "exp_avg"}])
def test_vocabulary_padding_does_not_leak(path, details):
    def padded(size):
        return Mesh(tp=size).pad(0, axis="tp").split("tp", 0)

    whole = arange(7, 2) + 1
    held = np.pad(whole, [(0, 1), (0, 0)])
    save_ranks(
        path, [{"e": Shard(chunk(held, 2, r), (7, 2), padded(2), **details)} for r in range(2)]
    )
    checkpoint = anyshard.open(path)
    assert_same(checkpoint.read("e"), whole)
    on_three = [checkpoint.read("e", layout=padded(3), rank=rank) for rank in range(3)]
    assert_same(np.concatenate(on_three), np.pad(whole, [(0, 2), (0, 0)]))


def test_gate_and_up_keep_their_pairing(path):
    rows = arange(8, 3)  # g0 g1 g2 g3 u0 u1 u2 u3
    save_rows(path, {"w": rows}, 3)
    checkpoint, layout = anyshard.open(path), Mesh(tp=2).split("tp", 0, sections=2)
    assert_same(checkpoint.read("w", layout=layout, rank=0), rows[[0, 1, 4, 5]])
    assert_same(checkpoint.read("w", layout=layout, rank=1), rows[[2, 3, 6, 7]])
    blocked = Region([[(0, 2), (4, 6), (2, 4), (6, 8)], (0, 3)])
    assert_same(checkpoint.read("w", region=blocked), rows[[0, 1, 4, 5, 2, 3, 6, 7]])


def test_fewer_kv_heads_than_ranks(path):
    rows = arange(8, 3)  # q0 q1 k0 v0 q2 q3 k1 v1
    save_rows(path, {"qkv": rows}, 4)
    q, k, v = (np.zeros((count, 3), np.int32) for count in (4, 2, 2))
    state = {
        "q": Shard(q, region=[slice(0, 2), slice(4, 6)]),
        "k": Shard(k, region=[2, 6]),
        "v": Shard(v, region=[3, 7]),
    }
    anyshard.open(path).load_into(state, rename=lambda name: "qkv")
    assert_same(q, rows[[0, 1, 4, 5]])
    assert_same(k, rows[[2, 6]])
    assert_same(v, rows[[3, 7]])
