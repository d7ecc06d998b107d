"""Every step and option, cut by hand with NumPy, saved, and loaded in every other layout."""

import pickle

import numpy as np
import pytest
import torch

import anyshard
from anyshard import FlatBuffer, FlatShard, Layout, Mesh, Region, Shard
from support.helpers import arange, assert_same, chunk, refused, save_ranks

W = arange(12, 7) + 1
NOTHING = np.empty(0, W.dtype)
LINE, GRID = Mesh(dp=5), Mesh(dp=2, tp=3)


def pad(array, dim, extent):
    widths = [(0, 0)] * array.ndim
    widths[dim] = (0, extent - array.shape[dim])
    return np.pad(array, widths)


def fused(array, sections, count, number):
    return np.concatenate([chunk(part, count, number) for part in np.split(array, sections)])


LAYOUTS = {
    "replicated": (Layout(LINE), lambda r: W),
    "ceil": (LINE.split("dp", 0), lambda r: chunk(W, 5, r)),
    "last dim": (LINE.split("dp", -1), lambda r: chunk(W, 5, r, 1)),
    "balanced": (LINE.split("dp", 0, "balanced"), lambda r: np.array_split(W, 5)[r]),
    "even": (GRID.split("tp", 0, "even"), lambda r: np.split(W, 3)[r % 3]),
    "sizes": (LINE.split("dp", 1, [1, 0, 4, 2, 0]), lambda r: np.split(W, [1, 1, 5, 7], 1)[r]),
    "unit": (LINE.split("dp", 0, unit=5), lambda r: W[5 * r : 5 * r + 5]),
    "parts": (Mesh(tp=6).split("tp", 0, parts=2), lambda r: np.split(W, 2)[r // 3]),
    "sections": (GRID.split("tp", 0, sections=[8, 4]), lambda r: fused(W, [8], 3, r % 3)),
    "strided": (
        GRID.split("tp", 0, sections=2).split("dp", 0),
        lambda r: chunk(fused(W, 2, 3, r % 3), 2, r // 3),
    ),
    "two axes": (GRID.split(("tp", "dp"), 0), lambda r: chunk(W, 6, r % 3 * 2 + r // 3)),
    "own": (
        GRID.own("tp", [0, 2]).split("dp", 1),
        lambda r: NOTHING if r % 3 == 1 else chunk(W, 2, r // 3, 1),
    ),
    "pad": (LINE.pad(1, 2, axis="dp").split("dp", 1), lambda r: chunk(pad(W, 1, 10), 5, r, 1)),
    "zero3": (
        LINE.flatten().pad(axis="dp").split("dp"),
        lambda r: chunk(pad(W.ravel(), 0, 85), 5, r),
    ),
    "hybrid": (
        GRID.pad(1, axis="tp").split("tp", 1).flatten().pad(0, 5, axis="dp").split("dp"),
        lambda r: chunk(pad(chunk(pad(W, 1, 9), 3, r % 3, 1).ravel(), 0, 40), 2, r // 3),
    ),
}


@pytest.mark.parametrize("saved", LAYOUTS)
def test_each_layout_loads_as_every_other(path, saved):
    layout, local = LAYOUTS[saved]
    states = [{"w": Shard(local(r), W.shape, layout)} for r in range(layout.mesh.size)]
    save_ranks(path, states, chunk_bytes=20, object_bytes=60)
    anyshard.verify(path)
    checkpoint = anyshard.open(path)
    assert_same(checkpoint.read("w"), W)
    for other, expected in LAYOUTS.values():
        for rank in range(other.mesh.size):
            target = np.full(other.local_shape(W.shape, rank), -1, W.dtype)
            checkpoint.load_into({"w": Shard(target, layout=other)}, rank=rank)
            assert_same(target, expected(rank))


@pytest.mark.parametrize("target", LAYOUTS)
def test_offline_reshard_reaches_each_layout(tmp_path, target):
    strided, local = LAYOUTS["strided"]
    save_ranks(tmp_path / "a", [{"w": Shard(local(r), W.shape, strided)} for r in range(6)])
    layout = LAYOUTS[target][0]
    anyshard.reshard(
        tmp_path / "a", tmp_path / "b", layout={"w": layout}, chunk_bytes=24, fsync=False
    )
    anyshard.verify(tmp_path / "b")
    checkpoint = anyshard.open(tmp_path / "b")
    assert (checkpoint.world_size, checkpoint.tensors["w"].layout) == (layout.mesh.size, layout)
    assert_same(checkpoint.read("w"), W)


def test_ceil_is_torch_chunk():
    for extent in range(1, 20):
        for count in range(1, 9):
            sizes = [len(piece) for piece in torch.arange(extent).chunk(count)]
            layout = Mesh(dp=count).split("dp")
            ours = [layout.local_shape((extent,), rank)[0] for rank in range(count)]
            assert ours == sizes + [0] * (count - len(sizes))


def test_meshes_over_some_ranks_share_a_checkpoint(path):
    first, second = Mesh(dp=2, ranks=[2, 0]).split("dp"), Mesh(ep=1, ranks=[1])
    states = [
        {"a": Shard(W[6:], W.shape, first)},
        {"b": Shard(W, layout=second)},
        {"a": Shard(W[:6], W.shape, first)},
    ]
    save_ranks(path, states)
    checkpoint = anyshard.open(path)
    assert_same(checkpoint.read("a"), W)
    assert_same(checkpoint.read("b"), W)
    assert_same(checkpoint.read("a", layout=first, rank=1), NOTHING)


def test_a_buffer_over_tensor_parallel_has_offsets_per_coordinate(tmp_path):
    """The replicas of `norm` start at different offsets, so dp cuts them at different places."""
    norm = arange(20) + 500

    def buffer_on(mesh):
        members = {"w": W.shape, "norm": norm.shape}
        return FlatBuffer(
            "b", mesh, members, axis="dp", layouts={"w": mesh.split("tp", 1)}, align=4
        )

    def flat_on(mesh, rank):
        dp, tp = divmod(rank, mesh.axes["tp"])
        joined = np.concatenate([chunk(W, mesh.axes["tp"], tp, 1).ravel(), norm])
        count = mesh.axes["dp"]
        return chunk(pad(joined, 0, -(-len(joined) // count) * count), count, dp)

    states = [{"m": FlatShard(flat_on(GRID, r), buffer_on(GRID), slot="m")} for r in range(6)]
    save_ranks(tmp_path / "a", states)
    mesh = Mesh(dp=3, tp=2)
    anyshard.reshard(tmp_path / "a", tmp_path / "b", mesh=mesh, fsync=False)
    for name in "ab":
        checkpoint = anyshard.open(tmp_path / name)
        assert_same(checkpoint.read("optimizer/norm/m"), norm)
        for rank in range(6):
            target = np.full(buffer_on(mesh).local_length(rank), -1, W.dtype)
            checkpoint.load_into({"m": FlatShard(target, buffer_on(mesh), slot="m")}, rank=rank)
            assert_same(target, flat_on(mesh, rank))
    assert checkpoint.tensors["optimizer/w/m"].layout == buffer_on(mesh).layout("w")


def test_zero3_cuts_each_member_and_then_joins(path):
    mesh = Mesh(dp=2)
    cut = mesh.flatten().pad(axis="dp").split("dp")
    buffer = FlatBuffer("group", mesh, {"a": (3,), "b": (2, 2)}, layouts=cut)
    arrays = [np.array([0, 1, 10, 11]), np.array([2, -7, 12, 13])]
    save_ranks(path, [{"flat": FlatShard(array, buffer)} for array in arrays])
    assert anyshard.open(path).read("a").tolist() == [0, 1, 2]
    assert anyshard.open(path).read("b").tolist() == [[10, 11], [12, 13]]


def test_a_flat_array_may_lack_its_end_padding_but_nothing_else(path):
    buffer = FlatBuffer("b", Mesh(dp=2), {"a": (5,)}, axis="dp", per_rank=2)
    save_ranks(path, [{"f": FlatShard(arange(5)[4 * r : 4 * r + 4], buffer)} for r in range(2)])
    target = np.full(1, -1, np.int32)
    anyshard.open(path).load_into({"f": FlatShard(target, buffer)}, rank=1)
    assert target.tolist() == [4]
    with refused("mismatch", "4 or 1 elements", "'b'"):
        anyshard.open(path).load_into({"f": FlatShard(arange(2), buffer)}, rank=1)


def test_regions_read_layers_and_fill_views_of_a_fused_array(path):
    stack = arange(3, 4, 5)
    anyshard.save(path, {"stack": stack, "q": W[:8], "k": W[8:]})
    checkpoint = anyshard.open(path)
    assert_same(checkpoint.read("stack", region=np.s_[..., -2:]), stack[..., -2:])
    assert_same(
        checkpoint.read("stack", region=Region([(0, 3), (0, 4), (0, 5)], (7, 44))),
        stack.ravel()[7:44],
    )
    layer, qk = np.zeros((4, 5), np.int32), np.zeros((7, 12), np.int32)
    checkpoint.load_into({"stack": Shard(layer, region=np.s_[1]), "q": qk.T[:8], "k": qk.T[8:]})
    assert_same(layer, stack[1])
    assert_same(qk.T, W)
    with refused("invalid_layout", "'stack'", "within shape"):
        checkpoint.read("stack", region=np.s_[2:4])


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Mesh(), "needs an axis"),
        (lambda: Mesh(dp=0), "at least 1"),
        (lambda: Mesh(dp=2.0), "integer"),
        (lambda: Mesh({"a b": 2}), "identifier"),
        (lambda: Mesh(dp=2, ranks=[1, 1]), "2 distinct ranks"),
        (lambda: GRID.split("pp"), "no axis 'pp'"),
        (lambda: GRID.split("dp", 0).split("dp", 1), "second time"),
        (lambda: GRID.split("dp").own("tp", 0), "out of order"),
        (lambda: GRID.flatten().flatten(), "out of order"),
        (lambda: GRID.own("dp", 2), "past the axis"),
        (lambda: GRID.split("dp", 0, "floor"), "not one of"),
        (lambda: GRID.split("dp", 0, [1, 2, 3]), "needs 2 sizes"),
        (lambda: GRID.split("tp", 0, parts=2), "divide"),
        (lambda: GRID.flatten().split("tp", sections=2), "follow flatten"),
        (lambda: GRID.split("tp", 2).local_shape((4, 4), 0), "dimension 2"),
        (lambda: GRID.split("tp", 0, sections=3).local_shape((4,), 0), "sections"),
        (lambda: GRID.split("dp", 0, [1, 2]).local_shape((4,), 0), "sum of the sizes"),
        # Rank 0 has 2 elements, which split evenly, but rank 2 has 1.
        (lambda: GRID.split("tp").split("dp", 0, "even").local_shape((5,), 0), "evenly"),
        (lambda: Region([[(0, 3), (2, 4)]]), "overlap"),
        (lambda: Region([(0, 3)], flat=(1, 4)), "past its end"),
        (lambda: FlatBuffer("b", GRID, {"a": (4,), "b": (1,)}, offsets=[0, 3]), "inside"),
        (
            lambda: FlatBuffer("b", GRID, {"a": (4,)}, axis="dp", layouts=GRID.split("dp")),
            "second time",
        ),
    ],
)
def test_a_malformed_layout_is_refused(build, words):
    with refused("invalid_layout", words):
        build()


def test_layouts_and_errors_cross_processes():
    layout = FlatBuffer("b", GRID, {"a": (4,)}, axis="dp").layout("a")
    assert pickle.loads(pickle.dumps(layout)) == layout
    with refused("invalid_layout") as caught:
        Mesh(dp=0)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
