"""Unsharded state into a rank's shards: streamed, and all or nothing."""

import weakref

import numpy as np
import pytest

import anyshard
from anyshard import FlatBuffer, FlatShard, Mesh, Shard, slot_name
from support.helpers import arange, assert_same, chunk, data_files, random_bits, refused, save_rows

FLAT = Mesh(dp=4).flatten().pad(axis="dp").split("dp")


def ones(*shape):
    return np.ones(shape, np.int32)


@pytest.mark.parametrize(("rank", "expected"), [(0, [0, 1]), (2, [4, 0]), (3, [0, 0])])
def test_cut_pads_with_zeros(rank, expected):
    shard = anyshard.cut(arange(5), FLAT, rank=rank, trainable=True)
    assert (shard.array.tolist(), shard.shape, shard.trainable) == (expected, (5,), True)


def test_cut_copies_any_strides_and_dtype():
    whole = random_bits((6, 7), "bfloat16").T[::-1]
    layout = Mesh(dp=2, tp=3).split("tp", 1).split("dp", 0)
    for rank in range(6):
        local = anyshard.cut(whole, layout, rank=rank).array
        assert_same(local, chunk(chunk(whole, 3, rank % 3, 1), 2, rank // 3))
        assert not np.shares_memory(local, whole)


def test_only_one_whole_array_is_alive_at_a_time():
    alive = []

    def full_state():
        for number in range(5):
            assert not any(reference() is not None for reference in alive)
            array = arange(5) + number
            alive.append(weakref.ref(array))
            yield f"m{number}", array
            del array

    state = {f"m{number}": Shard(ones(2), (5,), FLAT) for number in range(5)}
    report = anyshard.load_arrays(state, full_state(), rank=2)
    assert report == anyshard.LoadReport(tuple(state), (), ())
    assert [shard.array.tolist() for shard in state.values()] == [[4 + n, 0] for n in range(5)]


def test_a_source_may_reuse_its_array_and_outgrow_a_batch():
    def full_state():
        array = arange(1500, 1500)
        for name in "ab":
            yield name, array
            array += 1

    state = {name: Shard(ones(1500, 750), layout=Mesh(tp=2).split("tp", 1)) for name in "ab"}
    anyshard.load_arrays(state, full_state(), rank=1)
    assert_same(state["a"].array, arange(1500, 1500)[:, 750:])
    assert_same(state["b"].array, arange(1500, 1500)[:, 750:] + 1)


def test_whole_arrays_fill_a_flat_buffer():
    buffer = FlatBuffer("bucket", Mesh(dp=2), {"a": (5,), "b": (2,)}, axis="dp", align=4)
    arrays = {slot_name("a", "m"): arange(5) + 10, slot_name("b", "m"): arange(2) + 20}
    flat = ones(6)
    anyshard.load_arrays({"moments": FlatShard(flat, buffer, slot="m")}, arrays, rank=1)
    assert flat.tolist() == [0, 0, 20, 21, 0, 0]


@pytest.mark.parametrize(
    ("last", "code", "words"),
    [
        ([("b", arange(6))], "mismatch", ["'b'", "(6,)"]),
        ([("b", arange(5, 1))], "mismatch", ["'b'", "(5, 1)"]),
        ([("b", arange(5, dtype=np.int64))], "mismatch", ["'b'", "int64"]),
        ([("b", arange(5)), ("stranger", arange(5))], "mismatch", ["'stranger'"]),
        ([("b", arange(5)), ("a", arange(5))], "invalid_argument", ["'a'", "twice"]),
        ([], "mismatch", ["'b'"]),
    ],
)
def test_a_late_fault_changes_nothing(last, code, words):
    state = {name: Shard(ones(2), (5,), FLAT) for name in "ab"}
    with refused(code, *words):
        anyshard.load_arrays(state, [("a", arange(5)), *last], rank=2)
    assert [shard.array.tolist() for shard in state.values()] == [[1, 1], [1, 1]]


def test_a_source_that_fails_changes_nothing():
    def full_state():
        yield "a", arange(5)
        raise OSError("the disk went away")

    state = {"a": Shard(ones(2), (5,), FLAT)}
    with pytest.raises(OSError, match="went away"):
        anyshard.load_arrays(state, full_state(), rank=0)
    assert state["a"].array.tolist() == [1, 1]


def test_absent_state_is_reported_and_casts_are_explicit():
    state = {name: Shard(ones(2), (5,), FLAT) for name in "ab"}
    arrays = {"a": arange(5, dtype=np.float64), "c": arange(1)}
    report = anyshard.load_arrays(state, arrays, rank=1, strict=False, cast=True)
    assert report == anyshard.LoadReport(("a",), ("b",), ("c",))
    assert [shard.array.tolist() for shard in state.values()] == [[2, 3], [1, 1]]


def test_tied_targets_take_only_equal_arrays():
    tied = ones(3)
    with refused("mismatch", "'head'", "'embed'", "differ"):
        anyshard.load_arrays({"embed": tied, "head": tied}, {"embed": arange(3), "head": ones(3)})
    anyshard.load_arrays({"embed": Shard(tied, aliases=["head"])}, {"head": arange(3)})
    assert_same(tied, arange(3))


def test_an_atomic_load_of_a_damaged_checkpoint_changes_nothing(path):
    save_rows(path, {"a": arange(5), "b": arange(5)}, 2)
    file = data_files(path, rank=1)[0]
    file.write_bytes(b"\xff" + file.read_bytes()[1:])
    state = {name: Shard(ones(6), layout=Mesh(dp=1).pad(0, 6)) for name in "ab"}
    with refused("corrupt") as caught:
        anyshard.open(path).load_into(state, rank=0, atomic=True)
    assert caught.value.touched == ()
    assert [shard.array.tolist() for shard in state.values()] == [[1] * 6] * 2


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_packed_words_are_never_converted(dtype):
    words = np.zeros(4, np.uint8)
    target = anyshard.Shard(
        words, attributes=anyshard.Quantized("w", "mine", (8,), ["packed"]).attributes("packed")
    )
    with refused("mismatch", "'w'", "packed words cannot be converted"):
        anyshard.load_arrays({"w": target}, {"w": np.array([300, 1, 2, 3], dtype)}, cast=True)
    assert not words.any()
    anyshard.load_arrays({"w": target}, {"w": np.uint8([4, 3, 2, 1])})
    assert words.tolist() == [4, 3, 2, 1]
