"""ReshardPlan, on NumPy arrays and on the GPU."""

import gc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anyshard import FlatBuffer, FlatShard, Mesh, ReshardPlan, Shard
from anyshard_conformance import oracle, strategies
from anyshard_conformance.reference import _layout
from support.helpers import arange, assert_same, chunk, random_bits, refused

ROWS, COLUMNS = Mesh(dp=2).split("dp", 0), Mesh(tp=3).split("tp", 1)


def by_rows(on, whole, **details):
    return [
        {"w": Shard(on.put(chunk(whole, 2, rank)), whole.shape, ROWS, **details)}
        for rank in range(2)
    ]


@settings(max_examples=120)
@given(data=st.data())
def test_any_layout_to_any_other_as_the_oracle_says(anywhere, data):
    shape, dtype = data.draw(strategies.shapes()), data.draw(strategies.dtypes())
    whole = random_bits(shape, dtype)
    old, new = (data.draw(strategies.layouts(shape, data.draw(strategies.meshes()))) for _ in "ab")

    def held(layout):
        views = {rank: oracle.view(shape, layout, rank) for rank in oracle.ranks_of(layout["mesh"])}
        return {rank: oracle.take(whole, view) for rank, view in views.items() if view is not None}

    sources = {r: {"w": Shard(anywhere.put(a), shape, _layout(old))} for r, a in held(old).items()}
    expected = held(new)
    arrays = {rank: anywhere.junk(array.shape, dtype) for rank, array in expected.items()}
    ReshardPlan(sources, {r: {"w": Shard(a, shape, _layout(new))} for r, a in arrays.items()}).run()
    for rank, array in arrays.items():
        assert_same(anywhere.get(array), expected[rank])


def test_a_plan_changes_nothing_until_it_runs_and_then_follows_its_sources(anywhere):
    first, second = arange(5, 7), -arange(5, 7)
    sources = by_rows(anywhere, first)
    targets = [anywhere.put(np.zeros_like(chunk(first, 3, rank, 1))) for rank in range(3)]
    plan = ReshardPlan(sources, [{"w": Shard(array, layout=COLUMNS)} for array in targets])
    assert not anywhere.get(targets[0]).any()
    for whole in (first, second):
        ReshardPlan([{"w": anywhere.put(whole)}], sources).run()
        plan.run()
        for rank, array in enumerate(targets):
            assert_same(anywhere.get(array), chunk(whole, 3, rank, 1))


def test_a_plan_keeps_its_arrays(anywhere):
    target = anywhere.junk((5, 7), np.int32)
    plan = ReshardPlan(by_rows(anywhere, arange(5, 7)), [{"w": target}])
    gc.collect(0)
    reusing = by_rows(anywhere, -arange(5, 7))
    plan.run()
    assert_same(anywhere.get(target), arange(5, 7))
    del reusing


def test_strided_sources_and_targets(anywhere):
    whole = random_bits((40, 300), "bfloat16")
    source = anywhere.put(whole.T[::-1])[::-1].T
    room = anywhere.put(np.zeros((40, 601), "bfloat16"))
    ReshardPlan([{"w": source}], [{"w": room[:, 1::2]}]).run()
    expected = np.zeros((40, 601), "bfloat16")
    expected[:, 1::2] = whole
    assert_same(anywhere.get(room), expected)


def test_flat_buffers_and_their_padding(anywhere):
    a, b = arange(5) + 1, arange(3) + 11
    buffer = FlatBuffer("bucket", Mesh(dp=3), {"a": (5,), "b": (3,)}, axis="dp", align=4)
    flats = [anywhere.junk((buffer.local_length(rank),), np.int32) for rank in range(3)]
    states = [{"flat": FlatShard(flat, buffer)} for flat in flats]
    ReshardPlan([{"a": anywhere.put(a), "b": anywhere.put(b)}], states).run()
    joined = np.concatenate([anywhere.get(flat) for flat in flats])
    assert joined.tolist() == [1, 2, 3, 4, 5, 0, 0, 0, 11, 12, 13, 0]
    back = anywhere.junk((3,), np.int32)
    ReshardPlan(states, [{"renamed": back}], rename={"renamed": "b"}).run()
    assert_same(anywhere.get(back), b)


def test_regions_and_ties(anywhere):
    whole = arange(4, 6)
    parts = [
        Shard(anywhere.put(whole[where]), whole.shape, region=where, aliases=["head"])
        for where in (np.s_[:1, :], np.s_[1:, :])
    ]
    tied, corner = anywhere.junk((4, 6), np.int32), anywhere.junk((2, 2), np.int32)
    targets = [{"w": tied, "head": tied}, {"w": Shard(corner, region=np.s_[:2, 4:])}]
    ReshardPlan([{"w": parts}], targets).run()
    assert_same(anywhere.get(tied), whole)
    assert_same(anywhere.get(corner), whole[:2, 4:])
    with refused("gap", "'w'", "rows 1-3"):
        ReshardPlan([{"w": parts[:1]}], targets)


def test_only_the_needed_ranks_are_needed(anywhere):
    whole, quarters = arange(8, 2), Mesh(dp=4).split("dp", 0)
    sources, target = {1: by_rows(anywhere, whole)[1]}, anywhere.junk((2, 2), np.int32)
    ReshardPlan(sources, {3: {"w": Shard(target, layout=quarters)}}).run()
    assert_same(anywhere.get(target), whole[6:])
    with refused("gap", "'w'", "rank 0"):
        ReshardPlan(sources, {1: {"w": Shard(target, layout=quarters)}})


def test_source_rank_picks_the_replica(anywhere):
    sources = [
        {"w": Shard(anywhere.put(arange(2) + r), None, Mesh(dp=3), source_rank=1)} for r in range(3)
    ]
    target = anywhere.junk((2,), np.int32)
    ReshardPlan(sources, [{"w": target}]).run()
    assert anywhere.get(target).tolist() == [1, 2]


def test_a_target_is_its_own_source_or_apart_from_all(anywhere):
    array = anywhere.put(arange(4, 4))
    ReshardPlan([{"w": array}], [{"w": array}]).run()
    assert_same(anywhere.get(array), arange(4, 4))
    for source, target in [(array, array.T), (array[:3], array[1:]), (array[1:3], array[3:1:-1])]:
        with refused("invalid_argument", "'w'", "memory of a source"):
            ReshardPlan([{"w": source}], [{"w": target}])
    ReshardPlan([{"w": array[:2]}], [{"w": array[2:]}]).run()
    assert_same(anywhere.get(array), np.tile(arange(2, 4), (2, 1)))


def test_what_does_not_fit_is_refused(host):
    sources, out = by_rows(host, arange(4, 2)), arange(4, 2)
    with refused("mismatch", "no source for 'v'"):
        ReshardPlan(sources, [{"v": out}])
    with refused("mismatch", "'w'", "float32", "int32") as caught:
        ReshardPlan(sources, [{"w": out.astype(np.float32)}])
    assert "cast" not in str(caught.value)
    assert "saved" not in str(caught.value)
    with refused("mismatch", "'w'", "(2, 4)"):
        ReshardPlan(sources, [{"w": arange(2, 4)}])
    with refused("mismatch", "'b'", "also that of 'a'"):
        ReshardPlan([{"a": arange(4, 2), "b": arange(4, 2)}], [{"a": out, "b": out}])
    with refused("disagreement", "'w'", "dtype"):
        ReshardPlan([sources[0], by_rows(host, arange(4, 2, dtype=np.int8))[1]], [{"w": out}])
    with refused("invalid_argument", "[state]"):
        ReshardPlan({"w": arange(4, 2)}, [{"w": out}])
    with refused("invalid_argument", "'w'", ">i4"):  # A swapped copy would not follow the array.
        ReshardPlan([{"w": arange(4, 2).astype(">i4")}], [{"w": out}])


def test_each_device_copies_its_own_tensors(gpu):
    targets = {"w": gpu.junk((3,), np.int32), "step": np.zeros((), np.int64)}
    ReshardPlan([{"w": gpu.put(arange(3)), "step": np.array(7)}], [targets]).run()
    assert (gpu.get(targets["w"]).tolist(), targets["step"]) == ([0, 1, 2], 7)
    with refused("device", "'w'", "cpu", "cuda:0"):
        ReshardPlan([{"w": arange(3)}], [{"w": targets["w"]}])


def test_each_run_follows_the_callers_stream(gpu):
    source, target = gpu.put(arange(100)), gpu.junk((100,), np.int32)
    plan = ReshardPlan([{"w": source}], [{"w": target}])
    with gpu.late_write(source.data.ptr, -arange(100)):
        plan.run()
    assert_same(gpu.get(target), -arange(100))


@pytest.mark.parametrize("count", [1, 300])
def test_a_run_is_one_launch_and_no_transfer(simulated, count):
    sources = [
        {f"w{n}": by_rows(simulated, arange(4, 6) + n)[r]["w"] for n in range(count)}
        for r in (0, 1)
    ]
    targets = {f"w{n}": simulated.junk((4, 6), np.int32) for n in range(count)}
    plan = ReshardPlan(sources, [targets])
    simulated.simulator.log.clear()
    plan.run()
    assert [kind for kind, _ in simulated.simulator.log] == ["wait", "kernel", "wait"]
    assert_same(simulated.get(targets[f"w{count - 1}"]), arange(4, 6) + count - 1)
