"""Pending gradients, their window and their norm, and parameters on groups of their own."""

import math

import numpy as np
import pytest

import anyshard
from anyshard import Accumulation, FlatBuffer, FlatShard, Mesh, Shard
from support.helpers import arange, assert_same, chunk, refused, rewrite_manifest, save_ranks

WINDOW = Accumulation(microbatches=3, loss_scale=1024.0, count=2**60 + 1, weight=12.5)
WHOLES = {
    name: arange(4, 6, dtype=np.float32) + 100 * number
    for number, name in enumerate(["data", "tensor", "expert0", "expert1", "norm"])
}


def gradient(array, shape=None, layout=None, parameter="w", **details):
    return Shard(array, shape, layout, role="gradient", parameter=parameter, **details)


def mixed(rank):
    """Four ranks: data parallel, tensor parallel with replicas, two experts, and a replica."""
    name, experts = f"expert{rank % 2}", Mesh(edp=2, ranks=[rank % 2, rank % 2 + 2])
    held = {
        "data": (chunk(WHOLES["data"], 4, rank), Mesh(dp=4).split("dp")),
        "tensor": (chunk(WHOLES["tensor"], 2, rank % 2, 1), Mesh(dp=2, tp=2).split("tp", 1)),
        name: (chunk(WHOLES[name], 2, rank // 2), experts.split("edp")),
        "norm": (WHOLES["norm"], None),
    }
    return {name: gradient(array, (4, 6), layout, name) for name, (array, layout) in held.items()}


def save_addends(path, addends, reduction="sum", **options):
    layout = Mesh(dp=len(addends)).split("dp")
    states = [
        {"g": gradient(row[None], addends.shape, layout, reduction=reduction)} for row in addends
    ]
    save_ranks(path, states, **options)
    return anyshard.open(path)


def test_each_group_is_resharded_by_itself(tmp_path):
    save_ranks(tmp_path / "four", [mixed(rank) for rank in range(4)])
    with refused("resize_refused"):
        anyshard.reshard(tmp_path / "four", tmp_path / "six", world_size=6)
    layouts = {
        "data": Mesh(dp=6).split("dp"),
        "tensor": Mesh(dp=2, tp=3).split("tp", 1),
        "expert0": Mesh(edp=1, ranks=[5]).split("edp"),
        "expert1": Mesh(edp=3, ranks=[4, 0, 2]).split("edp"),
    }
    anyshard.reshard(tmp_path / "four", tmp_path / "six", layout=layouts, fsync=False)
    ckpt = anyshard.open(tmp_path / "six")
    assert {name: ckpt.tensors[name].layout for name in layouts} == layouts
    for name, whole in WHOLES.items():
        assert_same(ckpt.read(name), whole)


def test_the_norm_counts_each_element_once(path):
    expected = sum(float((whole.astype(np.float64) ** 2).sum()) for whole in WHOLES.values())
    assert sum(anyshard.squared_norm(mixed(rank), rank=rank) for rank in range(4)) == expected
    save_ranks(path, [mixed(rank) | {"not a gradient": arange(9)} for rank in range(4)])
    assert anyshard.open(path).gradient_norm() == math.sqrt(expected)


def test_the_norm_skips_padding_and_counts_a_tie_once():
    buffer = FlatBuffer("bucket", Mesh(replica=2, dp=2), {"a": (3,), "b": (2,)}, axis="dp", align=4)
    flat = np.array([1, 2, 3, np.nan, 4, 5, np.nan, np.nan], "bfloat16")
    tie = np.array([3 + 4j], np.complex64)

    def state(rank):
        return {"flat": FlatShard(chunk(flat, 2, rank % 2), buffer), "embed": tie, "head": tie}

    assert [anyshard.squared_norm(state(rank), rank=rank) for rank in range(4)] == [39, 41, 0, 0]


def test_a_live_norm_refuses_what_it_cannot_place():
    with refused("invalid_argument", "'g'", "unreduced"):
        anyshard.squared_norm({"g": gradient(arange(1, 2), reduction="sum")}, rank=0)
    with refused("invalid_argument", "'g'", "logical shape"):
        anyshard.squared_norm({"g": gradient(arange(2), None, Mesh(dp=2).split("dp"))}, rank=0)


def test_reduced_gradients_and_their_window_are_only_copied(tmp_path):
    whole, rows = WHOLES["data"], Mesh(dp=3).split("dp")
    states = [
        {"g": gradient(chunk(whole, 3, rank), (4, 6), rows), "r": gradient(whole, parameter="r")}
        for rank in range(3)
    ]
    save_ranks(tmp_path / "three", states, values=WINDOW.to_values())
    anyshard.reshard(tmp_path / "three", tmp_path / "two", world_size=2, fsync=False)
    ckpt = anyshard.open(tmp_path / "two")
    assert Accumulation.from_values(ckpt.values) == WINDOW
    assert_same(ckpt.read("g", reduce=True), whole)
    assert_same(ckpt.read("r", reduce=True), whole)


def test_addends_survive_a_reshard_until_they_are_summed_in_order(tmp_path):
    addends = np.array([[1e8, 1, 2], [1, 1, 2], [-1e8, 1, 2]], np.float32)
    windows = [Accumulation(2, weight=rank + 0.5) for rank in range(3)]
    per_rank = [{"rank_values": window.to_values()} for window in windows]
    save_addends(tmp_path / "three", addends, per_rank=per_rank)
    anyshard.reshard(tmp_path / "three", tmp_path / "two", world_size=2, fsync=False)

    ckpt = anyshard.open(tmp_path / "two")
    assert_same(ckpt.read("g"), addends)
    assert [Accumulation.from_values(ckpt.rank_values(rank, 3)) for rank in range(3)] == windows
    assert ckpt.read("g", reduce=True).tolist() == [0, 3, 6]  # In any other order, 1 survives.
    assert ckpt.gradient_norm() == math.sqrt(45)
    for atomic in (False, True):
        target = Shard(np.ones(2, np.float32), (3,), Mesh(dp=2).pad(axis="dp").split("dp"))
        with refused("mismatch", "reduce=True"):
            ckpt.load_into({"g": target}, rank=1)
        ckpt.load_into({"g": target}, rank=1, reduce=True, atomic=atomic)
        assert target.array.tolist() == [6, 0]


def test_a_mean_of_narrow_floats_is_rounded_once(path):
    ckpt = save_addends(path, np.array([256, 1, 1, 0], "bfloat16"), "mean")
    assert_same(ckpt.read("g", reduce=True), np.array(64.5, "bfloat16"))


def test_integers_have_a_sum_and_no_mean(tmp_path):
    assert save_addends(tmp_path / "sum", arange(2, 2)).read("g", reduce=True).tolist() == [2, 4]
    with refused("invalid_argument", "'g'", "mean"):
        save_addends(tmp_path / "mean", arange(2, 2), "mean").read("g", reduce=True)


@pytest.mark.parametrize(
    ("window", "factor"),
    [
        (Accumulation(4, 2), 1 / 8),
        (Accumulation(4, 2, count=16), 1 / 32),
        (Accumulation(4, 2, count=0), 1 / 2),
        (Accumulation(np.int64(4), np.float32(2), count=16, weight=0.25), 2),
        (Accumulation(4, 2, weight=0), 0),
    ],
)
def test_the_mean_factor(window, factor):
    assert Accumulation.from_values(window.to_values()).mean_factor == factor


@pytest.mark.parametrize(
    "fields",
    [
        {"microbatches": -1},
        {"microbatches": 1.5},
        {"microbatches": 1, "loss_scale": 0},
        {"microbatches": 1, "loss_scale": math.inf},
        {"microbatches": 1, "weight": -1.0},
        {"microbatches": 1, "weight": math.nan},
        {"microbatches": 0, "count": 1},
    ],
)
def test_an_impossible_window_is_refused(fields):
    with refused("invalid_argument"):
        Accumulation(**fields)


def test_a_window_is_checked_at_commit_and_at_open(tmp_path):
    state = {"g": gradient(arange(2))}
    with refused("invalid_argument", "'g'", "no microbatches"):
        anyshard.save(tmp_path / "empty", state, values=Accumulation(0).to_values())
    per_rank = [{"values": Accumulation(count).to_values()} for count in (1, 2)]
    with refused("disagreement", "accumulation"):
        save_ranks(tmp_path / "differing", [state, state], per_rank=per_rank)

    anyshard.save(tmp_path / "edited", state, values=WINDOW.to_values())
    rewrite_manifest(
        tmp_path / "edited", lambda m: m["values"].update({"anyshard.accumulation": 3})
    )
    with refused("invalid_document", "anyshard.accumulation"):
        anyshard.open(tmp_path / "edited")
