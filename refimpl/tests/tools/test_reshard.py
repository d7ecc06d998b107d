"""How layouts follow a new mesh, and the memory budget."""

import json
import tracemalloc

import numpy as np
import pytest

import anyshard
from anyshard import FlatBuffer, FlatShard, Layout, Mesh, Shard
from support.helpers import arange, assert_same, chunk, random_bits, refused, save_ranks, save_rows

W = arange(6, 4)
PAIR = Mesh(dp=2)


@pytest.fixture
def reshard(path, tmp_path):
    """Reshard `path`, check that only layouts changed, and return them."""

    def run(**options):
        anyshard.reshard(path, tmp_path / "new", overwrite=True, fsync=False, **options)
        anyshard.verify(tmp_path / "new")
        assert anyshard.diff(path, tmp_path / "new") == []
        return {name: info.layout for name, info in anyshard.open(tmp_path / "new").tensors.items()}

    return run


def test_steps_are_kept(path, reshard):
    grid = Mesh(dp=2, tp=2).split("tp", 1).split("dp", 0)
    save_ranks(
        path,
        [{"w": Shard(chunk(chunk(W, 2, r % 2, 1), 2, r // 2), W.shape, grid)} for r in range(4)],
    )
    assert reshard(mesh=Mesh(tp=3, dp=5))["w"] == Mesh(tp=3, dp=5).split("tp", 1).split("dp", 0)
    with refused("resize_refused", "'w'", "mesh="):
        reshard(world_size=3)
    with refused("resize_refused", "'w'", "tp=1"):
        reshard(mesh=Mesh(dp=3))
    assert reshard(world_size=3, layout="fsdp2")["w"] == Mesh(dp=3).split("dp", 0)


@pytest.mark.parametrize("owner", ["{}", "tied.{}"])
def test_owners_change_only_on_request_and_state_goes_with_its_parameter(path, reshard, owner):
    def owned(rank):
        state = {}
        for name in (f"layer.{n}" for n in range(6 * rank, 6 * rank + 6)):
            state[name] = Shard(W, W.shape, PAIR.own("dp", rank), aliases=[f"tied.{name}"])
            state[f"m.{name}"] = Shard(
                W + 1, W.shape, PAIR.own("dp", rank), parameter=owner.format(name), slot="m"
            )
        return state

    save_ranks(path, [owned(0), owned(1)])
    with refused("resize_refused", "'layer.0'", "rebalance=True"):
        reshard(world_size=3)
    layouts = reshard(world_size=3, rebalance=True)
    for n in range(12):
        assert layouts[f"layer.{n}"] == layouts[f"m.layer.{n}"] == Mesh(dp=3).own("dp", n // 4)


def test_explicit_sizes_need_a_rule(path, reshard):
    layout = PAIR.split("dp", 0, [1, 5])
    save_ranks(path, [{"w": Shard(piece, W.shape, layout)} for piece in (W[:1], W[1:])])
    with refused("resize_refused", "'w'", "split_rule="):
        reshard(world_size=4)
    with refused("invalid_layout", "'w'", "evenly"):
        reshard(world_size=4, split_rule="even")
    assert reshard(world_size=4, split_rule="balanced")["w"] == Mesh(dp=4).split(
        "dp", 0, "balanced"
    )


def test_explicit_offsets_need_an_alignment(path, reshard):
    members = {"a": (3,), "b": (2,)}
    buffer = FlatBuffer("b", PAIR, members, axis="dp", offsets=[1, 5], length=8)
    save_ranks(path, [{"flat": FlatShard(chunk(arange(8), 2, r), buffer)} for r in range(2)])
    assert [anyshard.open(path).read(name).tolist() for name in "ab"] == [[1, 2, 3], [5, 6]]
    with refused("resize_refused", "'b'", "align="):
        reshard(world_size=3)
    expected = FlatBuffer("b", Mesh(dp=3), members, axis="dp", align=4)
    assert reshard(world_size=3, align=4)["b"] == expected.layout("b")


def test_explicit_regions_need_steps(path, reshard):
    first = [Shard(W[:1], W.shape, region=np.s_[:1]), Shard(W[4:], W.shape, region=np.s_[4:])]
    save_ranks(path, [{"w": first}, {"w": Shard(W[1:4], W.shape, region=np.s_[1:4])}])
    assert reshard(compression="zstd")["w"] == anyshard.Explicit((0, 1))
    with refused("resize_refused", "'w'", "layout="):
        reshard(world_size=3)
    assert reshard(world_size=3, layout="flat")["w"] == Mesh(dp=3).flatten().pad(axis="dp").split(
        "dp"
    )


def test_a_mesh_over_some_ranks_needs_a_new_one(path, reshard):
    save_ranks(path, [{}, {"w": Shard(W, W.shape, Mesh(ep=1, ranks=[1]).split("ep"))}])
    with refused("resize_refused", "'w'", "rebalance=True"):
        reshard(world_size=3)
    assert reshard(world_size=3, rebalance=True)["w"] == Mesh(ep=3).split("ep")


def test_state_follows_its_parameter_only_where_the_two_lay_alike(path, tmp_path, reshard):
    def state(rank):
        rows = PAIR.split("dp")
        return {
            "w": Shard(chunk(W, 2, rank), W.shape, rows),
            "m": Shard(chunk(W, 2, rank), W.shape, rows, parameter="w", slot="m"),
            "row": Shard(chunk(W[:, 0], 2, rank), (6,), rows, parameter="w", slot="row"),
            "master": Shard(W, parameter="w", slot="master"),
        }

    save_ranks(path, [state(0), state(1)])
    rules = [
        {"match": "w", "steps": [{"step": "split", "axis": "tp", "dim": 1}]},
        {"match": "typo*", "steps": []},
    ]
    (tmp_path / "rules.json").write_text(json.dumps({"rules": rules}), encoding="utf-8-sig")
    mesh = Mesh(dp=3, tp=2)
    with pytest.warns(UserWarning, match="typo"):
        layouts = reshard(mesh=mesh, layout=tmp_path / "rules.json")
    columns = mesh.split("tp", 1)
    assert layouts == {"w": columns, "m": columns, "row": mesh.split("dp"), "master": Layout(mesh)}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "not valid JSON"),
        ('{"rules": [{"steps": []}]}', "rule 1: 'match' is missing"),
        ('{"rules": [{"match": "*", "step": []}]}', "takes no 'step'"),
        (
            '{"rules": [{"match": "*", "steps": [{"step": "split", "axis": "dp"}]}]}',
            "'dim' is missing",
        ),
    ],
)
def test_a_bad_rules_file_is_named(path, tmp_path, reshard, text, words):
    save_rows(path, {"w": W}, 2)
    (tmp_path / "rules.json").write_text(text)
    with refused("invalid_argument", "rules.json", words):
        reshard(world_size=3, layout=tmp_path / "rules.json")


def test_a_checkpoint_can_be_resharded_in_place(path):
    save_rows(path, {"w": W}, 2)
    with refused("exists"):
        anyshard.reshard(path, path, world_size=5)
    anyshard.reshard(path, path, world_size=5, overwrite=True)
    assert anyshard.open(path).world_size == 5
    assert_same(anyshard.open(path).read("w"), W)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_tensor_far_larger_than_the_budget(path, tmp_path, compression):
    whole = random_bits((2048, 4096), "float32")  # 32 MiB
    save_rows(path, {"w": whole}, 2, compression=compression)
    tracemalloc.start()
    try:
        columns = {"w": Mesh(tp=3).split("tp", 1)}
        anyshard.reshard(
            path, tmp_path / "new", layout=columns, max_memory="4MiB", compression=compression
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * 2**20
    assert_same(anyshard.open(tmp_path / "new").read("w"), whole)


def test_a_mesh_that_lists_all_the_ranks_follows_the_world_size(path, tmp_path):
    layout = Mesh(dp=2, ranks=[0, 1]).split("dp")
    save_ranks(path, [{"w": anyshard.cut(arange(8), layout, rank=rank)} for rank in range(2)])
    anyshard.reshard(path, tmp_path / "out", world_size=4)
    assert anyshard.open(tmp_path / "out").tensors["w"].layout == Mesh(dp=4).split("dp")
