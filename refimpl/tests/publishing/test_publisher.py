"""What a Publisher writes, and what it leaves of a folder."""

import errno
import shutil
import threading

import ml_dtypes
import numpy as np
import pytest

import anyshard
from anyshard import Shard
from anyshard._storage.local import LocalStore
from support.helpers import arange, body_of, data_files, files_under, random_bits, refused
from support.published import (
    Run,
    assert_all_same,
    depth_of,
    kinds_in,
    read_all,
    watch_steps_read,
)


def steps_in(path):
    return sorted(int(each.name[5:]) for each in path.glob("step-*"))


def test_the_first_step_is_whole_and_the_next_are_patches(path, monkeypatch):
    read = watch_steps_read(monkeypatch)
    run = Run(path).publish(0, 1, 5)
    assert not read
    assert set(kinds_in(path / "step-0").values()) == {"whole"}
    assert kinds_in(path / "step-5") == {"w": "patch", "v": "patch", "frozen": "nothing"}
    roots = [body_of(path / f"step-{step}/zarr.json") for step in (0, 5)]
    assert [(each["version"], each["features"]) for each in roots] == [
        ("1.0", []),
        ("1.1", ["base", "compression", "patch"]),
    ]
    for step, expected in run.history.items():
        assert_all_same(read_all(run.publisher.path(step)), expected)


def test_a_step_that_changes_nothing_stores_nothing(path):
    run = Run(path).publish(1)
    run.publisher.publish(2, run.state, values={"loss": 0.5})
    assert not data_files(path / "step-2")
    assert anyshard.open(path / "step-2").values == {"loss": 0.5}
    assert_all_same(read_all(path / "step-2"), run.history[1])


@pytest.mark.parametrize("at", [0, 2**20 + 7, -1])
def test_one_changed_bit_is_found_wherever_the_samples_fall(path, at):
    state = {"w": np.zeros(3 * 2**19, np.float32)}
    with anyshard.Publisher(path, fsync=False) as publisher:
        publisher.publish(1, state)
        state["w"][at] = -0.0
        publisher.publish(2, state)
    assert kinds_in(path / "step-2") == {"w": "patch"}
    assert_all_same(read_all(path / "step-2"), state)
    assert sum(file.stat().st_size for file in data_files(path / "step-2")) < 4096


def test_a_full_step_comes_every_so_often_and_after_a_restart(path):
    Run(path, full_every=3).publish(*range(5))
    run = Run(path).publish(5, 6)
    run.publisher.close()
    run.publish(7)
    assert [depth_of(path / f"step-{step}") for step in range(8)] == [0, 1, 2, 0, 1, 0, 1, 0]


def test_a_full_step_comes_when_a_patch_would_not_pay(path):
    run = Run(path).publish(1)
    run.state["w"] = random_bits((40, 30), "bfloat16", 9)
    run.publish(2, 3)
    assert [depth_of(path / f"step-{step}") for step in (2, 3)] == [0, 1]
    assert_all_same(read_all(path / "step-3"), run.state)


def test_tensors_may_come_go_and_change_their_form(path):
    run = Run(path).publish(1)
    del run.state["frozen"]
    run.state |= {"new": arange(3), "v": run.state["v"].reshape(6, 9)}
    run.publish(2)
    assert kinds_in(path / "step-2") == {"w": "patch", "v": "whole", "new": "whole"}
    run.state["new"] = run.state["new"].view(np.float32)
    run.publish(3)
    assert kinds_in(path / "step-3") == {"w": "patch", "v": "patch", "new": "whole"}
    for step, expected in run.history.items():
        assert_all_same(read_all(path / f"step-{step}"), expected)


def test_a_description_that_changes_is_published_though_the_elements_do_not(path):
    attributes, publisher = {"scale": 1}, anyshard.Publisher(path, fsync=False)
    state = {"w": Shard(arange(9), trainable=True, attributes=attributes, aliases=["head"])}
    for step in range(3):
        attributes["scale"] = max(step, 1)
        publisher.publish(step, state)
        info = anyshard.open(publisher.path(step)).tensors["head"]
        assert (info.trainable, info.attributes) == (True, attributes)
    assert kinds_in(path / "step-1") == {"w": "nothing"}


def test_a_region_that_goes_missing_is_a_gap_though_the_rest_is_unchanged(path):
    halves = [Shard(arange(4), (8,), region=np.s_[at : at + 4]) for at in (0, 4)]
    publisher = anyshard.Publisher(path, fsync=False)
    publisher.publish(1, {"w": halves, "other": arange(99)})
    with refused("gap", "'w'"):
        publisher.publish(2, {"w": halves[:1], "other": arange(99)})


def test_a_cast_hides_the_changes_that_it_rounds_away(path):
    state = {"w": np.linspace(1, 2, 999, dtype=np.float32), "count": arange(3)}
    publisher = anyshard.Publisher(path, dtype="bfloat16", fsync=False)
    state["w"][:] = state["w"].astype(ml_dtypes.bfloat16)
    publisher.publish(1, state)
    state["w"] += 1e-5
    publisher.publish(2, state)
    assert set(kinds_in(path / "step-2").values()) == {"nothing"}
    state["w"][::50] += 0.1
    publisher.publish(3, state)
    assert kinds_in(path / "step-3") == {"w": "patch", "count": "nothing"}
    assert_all_same(read_all(path / "step-3"), state | {"w": state["w"].astype("bfloat16")})


def test_a_transform_is_applied_on_the_way_out(path):
    run = Run(path, transform=[{"permute": "w", "dims": [1, 0]}]).publish(1, 2)
    assert kinds_in(path / "step-2")["w"] == "patch"
    assert anyshard.open(path / "step-2").read("w").tobytes() == run.state["w"].T.tobytes()


def test_in_the_background_the_arrays_and_values_are_free_at_once(path, monkeypatch):
    run, go, names = Run(path), threading.Event(), LocalStore.names
    monkeypatch.setattr(LocalStore, "names", lambda store: go.wait(30) and names(store))
    for step in range(3):
        go.clear()
        expected, values = {name: a.copy() for name, a in run.state.items()}, {"seen": [step]}
        pending = run.publisher.publish_async(step, run.state, values=values)
        run.train()
        values["seen"].append(-1)
        assert not pending.done()
        go.set()
        assert pending.wait() == anyshard.open(path / f"step-{step}").id
        assert anyshard.open(path / f"step-{step}").values == {"seen": [step]}
        assert depth_of(path / f"step-{step}") == step
        assert_all_same(read_all(path / f"step-{step}"), expected)


@pytest.mark.parametrize("method", ["write", "create"])
def test_after_a_failure_the_next_step_is_whole(path, monkeypatch, method):
    def full_disk(*arguments):
        raise OSError(errno.ENOSPC, "full")

    run = Run(path).publish(1, 2)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(LocalStore, method, full_disk)
        run.publish(3)
    run.publish(4)
    assert (steps_in(path), depth_of(path / "step-4")) == ([1, 2, 4], 0)
    assert_all_same(read_all(path / "step-4"), run.state)


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("loss", ["the base", "an earlier link", "replaced"])
def test_a_chain_that_is_no_longer_as_it_was_left_is_not_continued(path, loss, in_background):
    run = Run(path).publish(1, 2, 3)
    if loss == "replaced":
        anyshard.save(path / "step-3", run.zeros(), overwrite=True)
    else:
        shutil.rmtree(path / ("step-3" if loss == "the base" else "step-2"))
    run.train()
    (run.publisher.publish_async if in_background else run.publisher.publish)(4, run.state)
    run.publisher.wait()
    assert depth_of(path / "step-4") == 0
    assert_all_same(read_all(path / "step-4"), run.state)


def test_pruning_keeps_what_the_kept_steps_need(path):
    run = Run(path, full_every=4, keep_last=2)
    for step in range(11):
        run.publish(step)
        oldest = max(step - 1, 0)
        assert steps_in(path) == list(range(oldest - oldest % 4, step + 1))
        assert_all_same(read_all(path / f"step-{oldest}"), run.history[oldest])


def test_a_manager_prunes_a_chain_from_its_end(path):
    run = Run(path, full_every=3).publish(*range(6))
    assert anyshard.Manager(path, keep_last=1).prune() == [0, 1, 2]
    state = run.zeros()
    assert anyshard.Manager(path).resume(state, fallback=True) == 5
    assert_all_same(state, run.state)


def test_a_run_that_goes_back_abandons_the_later_steps_and_deletes_none(path, caplog):
    old = Run(path).publish(1, 2, 3, 4)
    new = Run(path, seed=1).publish(2)
    assert caplog.messages == ["the run has gone back to step 2, and abandons step 3, 4"]
    assert anyshard.Follower(path).latest() == 2 == anyshard.Manager(path).latest()
    assert_all_same(read_all(path / "step-4"), old.history[4])
    new.publish(3, 4, 5)
    assert [depth_of(path / f"step-{step}") for step in range(2, 6)] == [0, 1, 2, 3]
    assert not list(path.glob("abandoned-*"))
    assert_all_same(read_all(path / "step-5"), new.state)


def test_a_step_that_a_killed_run_left_unfinished_is_in_no_ones_way(path):
    Run(path).publish(1, 2, 3)
    (path / "step-3/zarr.json").unlink()
    run = Run(path, seed=1).publish(1, 2, 3)
    assert [depth_of(path / f"step-{step}") for step in (1, 2, 3)] == [0, 1, 2]
    assert_all_same(read_all(path / "step-3"), run.state)


def test_a_folder_of_training_checkpoints_is_refused(path):
    anyshard.Manager(path).save(100, {"w": arange(3)})
    before = files_under(path)
    with refused("exists", "step 100", "a folder of its own"):
        Run(path, keep_last=1).publish(200)
    assert files_under(path) == before


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"full_every": 0}, "invalid_argument"),
        ({"full_every": 257}, "limit_exceeded"),
        ({"keep_last": 0}, "invalid_argument"),
        ({"dtype": "int8"}, "invalid_argument"),
    ],
)
def test_a_bad_option_is_refused_at_once(path, options, code):
    with refused(code, *options):
        anyshard.Publisher(path, **options)
