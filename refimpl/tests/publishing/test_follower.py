"""A Follower reaches the published bits, and reads no more than it must."""

import gc
import shutil
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anyshard
from anyshard import FlatBuffer, FlatShard, Follower, Mesh
from anyshard._job.publishing import follower as follower_module
from anyshard._job.publishing import spool
from support.helpers import assert_same, data_files, random_bits, refused
from support.published import Run, assert_all_same, columns_of, watch_steps_read
from support.steps import flip_a_bit


@pytest.fixture
def read(monkeypatch):
    return watch_steps_read(monkeypatch)


def following(run, **options):
    follower, state = Follower(run.publisher.folder, **options), run.zeros()
    follower.update(state)
    return follower, state


def test_with_no_step_nothing_changes(path):
    follower, state = Follower(path), {"w": np.ones(3)}
    assert follower.update(state) is follower.latest() is follower.prefetch() is None
    assert state["w"].tolist() == [1, 1, 1]
    with refused("not_found", "no step 3"):
        follower.update(state, step=3)


def test_one_step_is_not_taken_for_a_folder_of_steps(path):
    step = Run(path).publish(1).publisher.path(1)
    for use in (Follower(step).latest, lambda: Run(step).publish(2)):
        with refused("invalid_argument", step, "a checkpoint itself"):
            use()


@pytest.mark.parametrize("rank", [0, 1])
def test_it_reads_only_the_steps_that_it_has_missed(path, read, rank):
    run, follower = Run(path, full_every=5), Follower(path)
    state = columns_of(run.zeros(), rank)
    for steps, needed in [((0, 1), {0, 1}), ((2,), {2}), ((), set()), ((3, 4), {3, 4}),
                          ((5, 6), {5, 6}), ((7, 8, 9, 10, 11), {10, 11})]:  # fmt: skip
        run.publish(*steps)
        read.clear()
        assert follower.update(state, rank=rank) == max(run.history)
        assert read == needed
        assert_all_same(state, columns_of(run.state, rank))


def test_it_goes_to_the_step_that_it_is_given(path):
    run = Run(path).publish(1, 2, 3)
    follower, state = following(run)
    for step in (1, 3, 2):
        assert follower.update(state, step=step) == step
        assert_all_same(state, run.history[step])


def test_the_step_that_it_holds_need_not_be_there_any_more(path):
    run = Run(path).publish(1, 2)
    follower, state = following(run)
    run.publish(3)
    for step in (1, 2):
        shutil.rmtree(path / f"step-{step}")
    assert follower.update(state) == 3
    assert_all_same(state, run.state)


@pytest.mark.parametrize("fetch_ahead", [False, True])
@pytest.mark.parametrize("new_steps", [(), (3,)])
@pytest.mark.parametrize("name", ["w", "frozen"])
def test_an_array_that_the_caller_changed_is_read_whole(path, name, new_steps, fetch_ahead):
    run = Run(path).publish(1, 2)
    follower, state = following(run)
    run.publish(*new_steps)
    if fetch_ahead:
        follower.prefetch()
    state[name].view(np.uint8)[-1, -1] ^= 128
    follower.update(state)
    assert_all_same(state, run.state)


def test_other_arrays_are_judged_by_what_they_hold(path, read):
    run = Run(path).publish(1, 2)
    follower, state = following(run)
    run.publish(3)
    read.clear()
    follower.update(copies := {name: array.copy() for name, array in state.items()})
    assert read == {3}
    follower.update(state)  # These still hold step 2.
    follower.update(other_rank := columns_of(run.zeros(), 1), rank=1)
    assert_all_same(copies, run.state)
    assert_all_same(state, run.state)
    assert_all_same(other_rank, columns_of(run.state, 1))


@pytest.mark.parametrize("wiped", [False, True])
@pytest.mark.parametrize("steps", [(1,), (1, 2), (1, 2, 3), (2, 3), (3, 4)])
def test_a_new_run_in_the_same_folder_is_not_taken_for_the_old(path, steps, wiped):
    follower, state = following(old := Run(path).publish(1, 2))
    old.publish(3)
    follower.prefetch()
    if wiped:
        shutil.rmtree(path)
    new = Run(path, seed=1).publish(*steps)
    assert follower.update(state) == steps[-1]
    assert_all_same(state, new.state)


def test_an_abandoned_step_is_not_taken_for_the_new_runs(path):
    follower, state = following(Run(path).publish(1, 2))
    new = Run(path, seed=1).publish(1)
    with refused("not_found", "step 2", "abandoned"):
        follower.update(state, step=2)
    new.publish(2)
    assert follower.update(state, step=2) == 2
    assert_all_same(state, new.state)


def test_a_step_that_is_pruned_as_it_is_found_gives_way_to_the_next(path, monkeypatch):
    run, live_steps = Run(path, full_every=1, keep_last=1).publish(1), follower_module.live_steps

    def and_move_on(names):
        run.publish(*{2} - run.history.keys())
        return live_steps(names)

    monkeypatch.setattr(follower_module, "live_steps", and_move_on)
    assert Follower(path).latest() == 2


def test_an_array_whose_own_elements_share_memory_is_not_patched(path, monkeypatch):
    def windows(array):
        return {"w": np.lib.stride_tricks.sliding_window_view(array, 32, writeable=True)}

    monkeypatch.setattr(follower_module, "_WINDOW_BYTES", 256)
    trained, served = np.zeros(35), np.zeros(35)
    publisher, follower = anyshard.Publisher(path, fsync=False), Follower(path, threads=1)
    for step in range(2):
        trained[9] += 1
        publisher.publish(step, windows(trained))
        follower.update(windows(served))
        assert_same(served, trained)


def test_after_a_failure_half_way_the_next_update_mends_all(path, monkeypatch):
    monkeypatch.setattr(follower_module, "_WINDOW_BYTES", 256)
    run = Run(path).publish(1)
    follower, state = following(run, threads=1)
    run.publish(2)
    file = max(data_files(path / "step-2"), key=lambda each: each.stat().st_size)
    sound = file.read_bytes()
    file.write_bytes(sound[:120] + bytes([sound[120] ^ 1]) + sound[121:])
    with refused("corrupt", "'w'", "step-2") as caught:
        follower.update(state)
    assert "w" in caught.value.touched
    assert state["w"].tobytes() not in [each["w"].tobytes() for each in run.history.values()]
    file.write_bytes(sound)
    assert follower.update(state) == 2
    assert_all_same(state, run.state)


def test_a_missing_link_is_named_before_anything_changes(path):
    run = Run(path).publish(1)
    follower, state = following(run)
    run.publish(2, 3, 4)
    shutil.rmtree(path / "step-2")
    with refused("base_mismatch", path / "step-2"):
        follower.update(state)
    assert_all_same(state, run.history[1])
    run.publish(5)
    assert follower.update(state) == 5


def test_a_step_that_is_pruned_while_it_is_read_gives_way_to_the_next(path, monkeypatch):
    run = Run(path, full_every=2, keep_last=1).publish(0, 1)
    opened = follower_module.BaseFollower._open

    def and_move_on(follower, number, root):
        loader = opened(follower, number, root)
        run.publish(*[2] * (number == 1))
        return loader

    monkeypatch.setattr(follower_module.BaseFollower, "_open", and_move_on)
    state = run.zeros()
    assert Follower(path).update(state) == 2
    assert_all_same(state, run.state)


@pytest.mark.parametrize("in_memory", [1, 2**20])
def test_what_was_fetched_ahead_is_not_read_again(path, read, monkeypatch, in_memory):
    monkeypatch.setattr(spool, "_IN_MEMORY_BYTES", in_memory)
    run, follower = Run(path, full_every=5).publish(0), Follower(path)
    follower.update(state := columns_of(run.zeros(), 1), rank=1)
    held = 0
    for fetches in [(1,)], [(2,), (3,)], [(4,), (5, 6), (7,)]:
        for steps in fetches:
            run.publish(*steps)
            assert follower.prefetch() == steps[-1]
            assert_all_same(state, columns_of(run.history[held], 1))
        read.clear()
        held = follower.update(state, rank=1)
        assert not read
        assert_all_same(state, columns_of(run.state, 1))
    run.publish(8)
    follower.prefetch()
    run.publish(9)
    read.clear()
    assert (follower.update(state, rank=1), read) == (9, {9})
    assert_all_same(state, columns_of(run.state, 1))


def test_steps_that_wait_to_be_applied_do_not_pile_up_in_memory(path):
    trained, served = {"w": np.zeros(2**17)}, {"w": np.zeros(2**17)}
    publisher, follower = anyshard.Publisher(path, fsync=False), Follower(path)
    for step in range(5):
        trained["w"][::3] += 1
        publisher.publish(step, trained)
    follower.update(served, step=0)
    follower.prefetch(1)
    tracemalloc.start()
    try:
        for step in (2, 3, 4):
            follower.prefetch(step)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < trained["w"].nbytes
    finally:
        tracemalloc.stop()
    follower.update(served)
    assert_same(served["w"], trained["w"])


def test_damage_that_a_prefetch_finds_leaves_the_arrays_whole(path):
    run = Run(path).publish(1)
    follower, state = following(run)
    run.publish(2)
    flip_a_bit(path / "step-2")
    with refused("corrupt", path / "step-2"):
        follower.prefetch()
    assert follower.update(state, step=1) == 1
    assert_all_same(state, run.history[1])


def test_arrays_that_share_memory_are_not_patched_twice(path, read):
    fused, publisher = random_bits((8, 6), "uint16"), anyshard.Publisher(path, fsync=False)

    def views(array):
        return {"tied": anyshard.Shard(array, aliases=["head"]), "top": array[:2]}

    tied, interleaved, overlapping = (np.zeros_like(fused) for _ in range(3))
    states = [
        {"tied": tied, "head": tied},
        {"even": interleaved[:, ::2], "odd": interleaved[:, 1::2]},
        {"tied": overlapping, "top": overlapping[:2]},
    ]
    followers = [Follower(path) for _ in states]
    for step in range(3):
        fused[step] += 1
        publisher.publish(step, views(fused) | {"even": fused[:, ::2], "odd": fused[:, 1::2]})
        for follower, state in zip(followers, states, strict=True):
            read.clear()
            follower.update(state, partial=True)
            assert read == ({*range(step + 1)} if "top" in state else {step})
        for array in (tied, interleaved, overlapping):
            assert_same(array, fused)
    anyshard.open(path / "step-2").load_into(states[0], partial=True)
    assert_same(tied, fused)


@pytest.mark.parametrize("fetch_ahead", [False, True])
def test_a_transform_is_applied_to_the_patches(path, read, fetch_ahead):
    steps = [
        {"permute": "w", "dims": [1, 0]},
        {"rename": "w", "to": "wt"},
        {"grow": "v", "size": 11},
    ]
    run, follower = Run(path), Follower(path, transform=steps)
    state = {"wt": np.zeros((30, 40), "bfloat16"), "v": np.ones((11, 6), np.float32)}
    for step in range(3):
        run.publish(step)
        read.clear()
        if fetch_ahead:
            follower.prefetch()
        follower.update(state, partial=True)
        assert read == {step}
        assert_same(state["wt"], run.state["w"].T)
        assert_same(state["v"], np.concatenate([run.state["v"], np.ones((2, 6), np.float32)]))


@pytest.mark.parametrize("fetch_ahead", [False, True])
def test_a_target_of_another_dtype_is_cast_and_never_patched(path, fetch_ahead):
    run, follower = Run(path).publish(0), Follower(path)
    state = {"w": np.zeros((40, 30), np.float32)}
    with refused("mismatch", "cast=True"):
        follower.update(state, partial=True)
    for step in (1, 2):
        run.publish(step)
        if fetch_ahead:
            follower.prefetch()
        follower.update(state, partial=True, cast=True)
        assert_same(state["w"], run.state["w"].astype(np.float32))


def test_a_flat_buffer_follows_with_its_padding_zero(path):
    run, follower = Run(path), Follower(path)
    buffer = FlatBuffer("flat", Mesh(dp=7), {"w": (40, 30)}, axis="dp")
    flat = np.ones(172, "bfloat16")
    for step in range(3):
        run.publish(step)
        flat[-1] = 1
        follower.update({"flat": FlatShard(flat, buffer)}, rank=6, partial=True)
        assert flat.tobytes() == run.state["w"].tobytes()[6 * 172 * 2 :] + bytes(8)


def test_it_follows_a_managers_checkpoints_too(path):
    manager, follower, state = anyshard.Manager(path), Follower(path), {"w": np.zeros(3)}
    for step in (1, 2):
        manager.save(step, {"w": np.full(3, float(step))}, fsync=False)
        assert (follower.update(state), state["w"].tolist()) == (step, [step] * 3)


def test_arrays_on_a_gpu_are_published_and_patched(gpu, path, read):
    check_on_device(gpu, path, read)


def test_pytorchs_tensors_on_an_accelerator_are_too(accelerator, path, read):
    check_on_device(accelerator, path, read)


def check_on_device(device, path, read):
    whole, follower = random_bits((60, 50), "int16"), Follower(path)
    publisher, room = anyshard.Publisher(path, fsync=False), device.put(np.zeros((50, 62), "int16"))
    for step in range(3):
        whole[step::9, ::7] += 1
        (publisher.publish_async if step == 2 else publisher.publish)(
            step, {"w": device.put(whole)}
        )
        publisher.wait()
        read.clear()
        follower.update({"w": room[:, 1:-1].T})
        assert read == {step}
        assert_same(device.get(room), np.pad(whole.T, [(0, 0), (1, 1)]))


ACTIONS = ["publish"] * 3 + ["update", "prefetch"] * 2 + ["spoil", "restart", "reshape", "go back"]


@pytest.mark.integration
@settings(max_examples=100)
@given(st.lists(st.sampled_from(ACTIONS), min_size=12, max_size=24), st.integers(1, 6))
def test_whatever_happens_an_update_gives_the_published_bits(tmp_path_factory, actions, full_every):
    path = tmp_path_factory.mktemp("run")
    options = {"full_every": full_every, "keep_last": 2}
    run, step = Run(path, **options).publish(5), 5
    follower, state = following(run)
    for number, action in enumerate([*actions, "update"]):
        if action == "update":
            state["v"] = state["v"].reshape(run.state["v"].shape)
            assert follower.update(state) == step
            assert_all_same(state, run.state)
        elif action == "prefetch":
            assert follower.prefetch() == step
        elif action == "spoil":
            state["wv"[number % 2]].view(np.uint8)[0, 0] ^= 1 + number
        else:
            if action in ("restart", "go back"):
                run = Run(path, seed=number, **options)
            elif action == "reshape":
                run.state["v"] = run.state["v"].reshape(run.state["v"].shape[::-1])
            run.publish(step := max(step - 2, 0) if action == "go back" else step + 1)
