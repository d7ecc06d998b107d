import itertools
import os
import shutil

import numpy as np
import pytest

import anyshard
from anyshard._storage.local import LocalStore
from support.helpers import assert_same, random_bits, refused, save_ranks
from support.steps import state_at


class Killed(BaseException):
    pass


def folders(manager):
    return sorted(int(name.removeprefix("step-")) for name in os.listdir(manager.directory))


def kill_after(monkeypatch, count):
    """From change number `count` on, nothing reaches the storage, as if the process had died."""
    changes = itertools.count()

    def guarded(method):
        def call(*arguments):
            if next(changes) >= count:
                raise Killed
            return method(*arguments)

        return call

    def one_by_one(store, keys):
        for key in keys:
            delete(store, [key])

    delete = guarded(LocalStore.delete)
    monkeypatch.setattr(LocalStore, "delete", one_by_one)
    for name in ("write", "create", "swap", "remove_if_empty"):
        monkeypatch.setattr(LocalStore, name, guarded(getattr(LocalStore, name)))


def test_resume_or_start(path):
    manager, state = anyshard.Manager(path), state_at(-1)
    assert (manager.resume(state), manager.latest(), manager.steps()) == (None, None, [])
    assert manager.prune() == [] and not path.exists()
    assert_same(state["w"], np.full(4, -1))
    for step in (0, 9, 10):
        manager.save_async(step, state_at(step), values={"epoch": step // 5})
    assert manager.resume(state) == 10
    assert_same(state["w"], np.full(4, 10))
    assert manager.steps() == [0, 9, 10]
    assert anyshard.open(manager.path(9)).values == {"epoch": 1}


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_it_keeps_the_last_steps_and_every_kth(path, method):
    with anyshard.Manager(path, keep_last=2, keep_every=30) as manager:
        for step in range(10, 111, 10):
            getattr(manager, method)(step, state_at(step), fsync=False)
    assert manager.steps() == folders(manager) == [30, 60, 90, 100, 110]
    assert anyshard.Manager(path, keep_last=1).prune() == [30, 60, 90, 100]


def test_latest_is_whole_wherever_the_next_save_or_its_pruning_stops(tmp_path, monkeypatch):
    outcomes = set()
    for count in itertools.count():
        manager = anyshard.Manager(tmp_path / str(count), keep_last=1)
        manager.save(1, state_at(1), fsync=False)
        with monkeypatch.context() as patch:
            kill_after(patch, count)
            try:
                manager.save(2, state_at(2), fsync=False)
                break
            except Killed:
                pass
        manager, state = anyshard.Manager(manager.directory, keep_last=1), state_at(0)
        step = manager.resume(state)
        assert_same(state["w"], np.full(4, step))
        for kept in manager.steps():
            anyshard.verify(manager.path(kept))
        outcomes.add(tuple(manager.steps()))
        manager.save(step + 1, state_at(step + 1), fsync=False)
        assert manager.steps() == folders(manager) == [step + 1]
        assert len(list(tmp_path.glob(f"{count}/*/*/rank-*"))) == 1
    assert outcomes == {(1,), (1, 2), (2,)}


def test_a_failed_save_prunes_nothing(path):
    for step in (1, 2):
        anyshard.Manager(path).save(step, state_at(step))
    manager = anyshard.Manager(path, keep_last=1)
    save_id = save_ranks(manager.path(3), [state_at(0), state_at(1)], commit=False)
    with refused("disagreement"):
        manager.commit(3, save_id=save_id)
    assert manager.steps() == [1, 2]
    manager.commit(4, save_id=save_ranks(manager.path(4), [state_at(4)] * 2, commit=False))
    assert folders(manager) == [4]


def test_a_base_stays_while_a_kept_delta_needs_it(path):
    manager, frozen = anyshard.Manager(path, keep_last=2), random_bits((1000,), "float32")
    manager.save(0, {"frozen": frozen, **state_at(0)})
    for step in (1, 2, 3):
        manager.save(step, state_at(step), base=manager.path(0))
    assert manager.steps() == [0, 2, 3]
    for step in (2, 3):
        assert_same(anyshard.open(manager.path(step)).read("frozen"), frozen)
    with refused("conflict", "base of step 3"):
        manager.save(0, state_at(0), overwrite=True)
    manager.save(4, state_at(4))
    assert manager.steps() == [0, 3, 4]
    manager.save(5, state_at(5))
    assert folders(manager) == [4, 5]


def test_later_steps_are_left_alone(path):
    """They are still being written, or belong to a timeline that the run was wound back from."""
    manager = anyshard.Manager(path, keep_last=1)
    manager.save(50, state_at(50))
    save_id = save_ranks(manager.path(60), [state_at(60)], commit=False)
    assert manager.prune() == []
    manager.save(10, state_at(10))
    manager.save(20, state_at(20))
    assert manager.steps() == [20, 50]
    manager.commit(60, save_id=save_id)
    assert folders(manager) == [60]


def test_an_old_dead_save_of_a_later_step_is_cleared(path):
    manager = anyshard.Manager(path)
    save_ranks(manager.path(7), [state_at(7)], commit=False)
    for file in path.rglob("*"):
        os.utime(file, (0, 0))
    manager.save(5, state_at(5))
    assert not list(path.glob("step-7/*/rank-*"))


def test_pruning_removes_only_what_anyshard_wrote(tmp_path):
    anyshard.save(tmp_path / "pretrained", state_at(0))
    manager = anyshard.Manager(tmp_path / "run", keep_last=1)
    manager.save(1, state_at(1))
    (tmp_path / "run/step-0").symlink_to(tmp_path / "pretrained")
    others = ["step-1/notes.txt", "step-1/metrics/zarr.json", "step-2/.metadata", "step-best/x"]
    for name in others:
        (tmp_path / "run" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "run" / name).write_text("{}")
    manager.save(3, state_at(3))
    assert manager.steps() == [0, 3]
    assert all((tmp_path / "run" / name).exists() for name in others)
    anyshard.verify(tmp_path / "pretrained")


def test_a_damaged_latest_step_is_an_error_and_does_not_stop_pruning(path, caplog):
    manager = anyshard.Manager(path, keep_last=2)
    for step in (1, 2):
        manager.save(step, state_at(step))
    (path / "step-2/zarr.json").write_text("{")
    with refused("invalid_document", "step-2"):
        manager.resume(state_at(0))
    manager.save(3, state_at(3))
    assert folders(manager) == [1, 2, 3]  # The damaged one is not one of the two that are kept.
    manager.save(4, state_at(4))
    assert folders(manager) == [2, 3, 4] and "step 2 is damaged" in caplog.text


def test_a_copied_run_prunes_its_own_steps(tmp_path):
    anyshard.Manager(tmp_path / "a").save(1, state_at(1))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    anyshard.Manager(tmp_path / "b", keep_last=1).save(2, state_at(2))
    assert [anyshard.Manager(tmp_path / run).steps() for run in "ab"] == [[1], [2]]


@pytest.mark.parametrize("options", [{"keep_last": 0}, {"keep_last": 1.5}, {"keep_every": 5}])
def test_a_faulty_policy_is_refused(path, options):
    with refused("invalid_argument", "keep_last"):
        anyshard.Manager(path, **options)


def test_a_linked_step_keeps_its_base_and_its_owners_unfinished_save(tmp_path):
    manager = anyshard.Manager(tmp_path / "run", keep_last=1)
    manager.save(0, {"frozen": np.ones(2), **state_at(0)})
    anyshard.save(tmp_path / "other", state_at(1), base=manager.path(0))
    (tmp_path / "run/step-1").symlink_to(tmp_path / "other")
    save_id = save_ranks(tmp_path / "other", [state_at(9)], commit=False)
    manager.save(2, state_at(2))
    assert_same(anyshard.open(tmp_path / "other").read("frozen"), np.ones(2))
    anyshard.commit(tmp_path / "other", save_id=save_id, overwrite=True)


def test_a_resume_that_would_not_take_the_newest_work_is_logged(path, caplog):
    manager = anyshard.Manager(path)
    (path / "step-900").mkdir(parents=True)
    (path / "step-900/__0_0.distcp").touch()
    (path / "step-3").touch()
    assert manager.resume(state_at(0)) is None
    assert "no anyshard commit in step-900, step-3; starting afresh" in caplog.text
    manager.save(50, state_at(50))
    assert manager.resume(state_at(0)) == 50 and "would take" not in caplog.text
    assert "no anyshard commit in step-900; resuming from step 50" in caplog.text
    manager.save(10, state_at(10))
    assert "step 10 is saved, but a resume would take step 50" in caplog.text
    assert "pruning failed" not in caplog.text and folders(manager) == [3, 10, 50, 900]


def test_faulty_arguments_are_refused_before_they_matter(path):
    with pytest.raises(TypeError, match="strcit"):
        anyshard.Manager(path).resume(state_at(0), strcit=False)
    with refused("invalid_argument", "the step"):
        anyshard.Manager(path).save_async(-1, state_at(0))
