"""A resume from an earlier step, by name or past damage, and what becomes of the later ones."""

import errno
import shutil

import numpy as np
import pytest

import anyshard
from anyshard._storage import files
from support.helpers import data_files, files_under, refused
from support.steps import flip_a_bit, names_in, resumed, save_steps, state_at

DAMAGE = {
    "a bit": flip_a_bit,
    "a file": lambda step: data_files(step)[0].unlink(),
    "the root": lambda step: (step / "zarr.json").write_bytes(b""),
    "the manifest": lambda step: next(step.glob("*/zarr.json")).write_bytes(b"{}"),
}


def test_resuming_from_a_step_changes_no_file(path):
    manager = save_steps(anyshard.Manager(path), 0, 1, 2)
    before = files_under(path)
    assert resumed(manager, step=0) == (0, 0)
    assert files_under(path) == before
    assert resumed(manager) == (2, 2)
    assert save_steps(manager, 3).steps() == [0, 1, 2, 3]


@pytest.mark.parametrize("fallback", [False, True])
def test_a_step_that_is_not_there_is_an_error(path, fallback):
    with refused("not_found", "no step 5", "none"):
        resumed(anyshard.Manager(path), step=5, fallback=fallback)
    with refused("not_found", "no step 5", "2, 1"):
        resumed(save_steps(anyshard.Manager(path), 1, 2), step=5, fallback=fallback)
    with refused("invalid_argument", "'best'"):
        resumed(anyshard.Manager(path), step="best", fallback=fallback)


def test_the_next_save_abandons_the_later_steps(path, caplog):
    manager = save_steps(anyshard.Manager(path), 10, 20, 30, 40, metric=1)
    resumed(manager, step=10)
    save_steps(manager, 15, metric=2)
    assert "abandons what it saved as step 20, 30, 40" in caplog.text

    manager = anyshard.Manager(path, keep_last=2, keep_best=1)
    assert (resumed(manager), manager.metrics()) == ((15, 15), {10: 1, 15: 2})
    assert "has abandoned step 20, 30, 40" in caplog.text and "no anyshard" not in caplog.text
    manager.save(20, state_at(-20))  # It needs no overwrite=True, but only once.
    with refused("exists"):
        manager.save(20, state_at(20))
    assert resumed(manager) == (20, -20)
    assert resumed(anyshard.Manager(path), step=40) == (40, 40)

    assert save_steps(manager, 35).steps() == [10, 20, 35]
    assert (path / "step-30").exists() and manager.prune() == []
    save_steps(manager, 45, 50)
    assert names_in(path) == ["step-10", "step-45", "step-50"]


def test_deleting_its_mark_brings_a_step_back(path):
    manager = save_steps(anyshard.Manager(path), 1, 3)
    resumed(manager, step=1)
    save_steps(manager, 2)
    next(path.glob("abandoned-step-3-*")).unlink()
    assert resumed(manager) == (3, 3)


def test_a_run_with_only_abandoned_steps_does_not_start_afresh(path):
    manager = save_steps(anyshard.Manager(path), 1, 3)
    resumed(manager, step=1)
    save_steps(manager, 2)
    for step in (1, 2):
        shutil.rmtree(manager.path(step))
    with refused("not_found", "only abandoned steps (3)"):
        resumed(manager)


def test_an_abandoned_base_can_be_saved_again(path):
    manager = save_steps(anyshard.Manager(path, keep_last=3), 1, 2)
    manager.save(3, {}, base=manager.path(2))
    resumed(manager, step=1)
    manager.save(2, state_at(-2))
    manager.save(3, {}, base=manager.path(2))
    assert resumed(manager) == (3, -2)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_fallback_is_loud_and_the_run_goes_on(path, caplog, damage):
    manager = save_steps(anyshard.Manager(path, keep_last=3), 1, 2, 3)
    for step in (2, 3):
        DAMAGE[damage](path / f"step-{step}")
    with pytest.raises(anyshard.Error):
        resumed(manager)
    assert resumed(manager, fallback=True) == (1, 1)
    errors = [each.getMessage() for each in caplog.records if each.levelname == "ERROR"]
    assert [each[:17] for each in errors] == ["step 3 is damaged", "step 2 is damaged"]
    assert str(path / "step-3") in errors[0] and "resuming from step 1" in caplog.text
    assert resumed(save_steps(manager, 2)) == (2, 2)
    assert resumed(save_steps(manager, 3)) == (3, 3)
    assert names_in(path) == ["step-1", "step-2", "step-3"]


def test_nothing_of_a_damaged_step_reaches_the_state(path):
    manager = save_steps(anyshard.Manager(path), 1)
    manager.save(2, {"new": np.ones(2, np.int8), **state_at(2)}, chunk_bytes=8, object_bytes=8)
    flip_a_bit(path / "step-2")
    state = {"new": np.zeros(2, np.int8), **state_at(0)}
    assert manager.resume(state, step=2, fallback=True, strict=False) == 1
    assert (state["new"].tolist(), state["w"].tolist()) == ([0, 0], [1] * 4)


def test_with_no_sound_step_it_does_not_start_afresh(path):
    manager, state = anyshard.Manager(path), state_at(0)
    assert manager.resume(state, fallback=True) is None
    save_steps(manager, 1, 2)
    for step in (1, 2):
        flip_a_bit(manager.path(step))
    with refused("corrupt", "step-2", "no sound step"):
        manager.resume(state, fallback=True)
    assert not state["w"].any()


@pytest.mark.parametrize("damage", [flip_a_bit, shutil.rmtree])
def test_a_delta_is_as_damaged_as_its_base(path, damage):
    manager = save_steps(anyshard.Manager(path), 1, 2)
    manager.save(3, {}, base=manager.path(2))
    damage(path / "step-2")
    assert resumed(manager, fallback=True) == (1, 1)


def test_only_damage_is_a_reason_to_go_back(tmp_path, monkeypatch):
    manager = save_steps(anyshard.Manager(tmp_path / "run"), 1)
    manager.save(2, {"other": np.ones(1)})
    with refused("mismatch"):
        resumed(manager, fallback=True)

    anyshard.save(tmp_path / "base", state_at(3))
    manager.save(3, {}, base=tmp_path / "base")
    (tmp_path / "base").rename(tmp_path / "moved")
    with refused("base_mismatch"):
        resumed(manager, fallback=True)
    assert resumed(manager, fallback=True, base=tmp_path / "moved") == (3, 3)

    def failing(path, *arguments, **options):
        with files.storage_errors(path, "read"):
            raise OSError(errno.ETIMEDOUT, "timed out")

    save_steps(manager, 4)
    monkeypatch.setattr(files, "read_into", failing)
    with refused("storage", "step-4") as caught:
        resumed(manager, fallback=True)
    assert "no sound step" not in str(caught.value)


@pytest.mark.parametrize("how", [{"step": 20}, {"fallback": True}])
def test_pruning_after_going_back_keeps_the_step_that_was_loaded(tmp_path, how):
    fast, slow = places = tmp_path / "fast", tmp_path / "slow"
    save_steps(anyshard.Manager(fast, mirror=slow), 10, 20, 30)
    for place in places:
        flip_a_bit(place / "step-30")
    manager = anyshard.Manager(fast, mirror=slow, keep_last=1)
    assert resumed(manager, **how) == (20, 20)
    assert manager.prune() == [10]
    assert names_in(fast) == names_in(slow) == ["step-20", "step-30"]

    save_steps(manager, 40)
    save_steps(anyshard.Manager(fast), 50)
    assert manager.prune() == [40]
