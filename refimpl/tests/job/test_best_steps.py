import math

import numpy as np
import pytest

import anyshard
from support.helpers import data_files, refused, save_ranks
from support.steps import save_steps, state_at


def save_all(manager, metrics):
    for step, metric in metrics.items():
        save_steps(manager, step, metric=metric)
    return manager


@pytest.mark.parametrize(("mode", "kept", "best"), [("min", [2, 4, 6], 4), ("max", [1, 3, 6], 3)])
def test_the_best_are_kept_across_restarts(path, mode, kept, best):
    for step, metric in enumerate([5, 2, 9, 1, 3, 4], 1):
        manager = anyshard.Manager(path, keep_best=2, best_mode=mode)
        manager.save_async(step, state_at(step), metric=np.float32(metric), values={"a": 1})
        manager.close()
    assert (manager.steps(), manager.best()) == (kept, best)
    assert anyshard.open(manager.path(best)).values["a"] == 1


@pytest.mark.parametrize("mode", ["min", "max"])
def test_nan_and_no_metric_are_never_best_and_a_tie_goes_to_the_earlier(path, mode):
    manager = anyshard.Manager(path, keep_best=1, best_mode=mode, keep_every=5)
    assert save_all(manager, {1: math.nan, 2: None}).best() is None
    save_all(manager, {3: 0, 4: 0.0, 5: None, 6: math.nan, 7: math.nan})
    assert (manager.steps(), manager.best()) == ([3, 5, 7], 3)
    assert str(manager.metrics()) == "{3: 0.0, 7: nan}"


def test_forgetting_the_metric_is_logged(path, caplog):
    assert save_steps(anyshard.Manager(path, keep_best=1), 1, 2).steps() == [2]
    assert "no step was saved with metric=" in caplog.text


def test_a_best_delta_keeps_its_base_for_as_long_as_it_is_best(path):
    manager = save_all(anyshard.Manager(path, keep_best=1), {1: 9})
    manager.save(2, {}, base=manager.path(1), metric=1)
    assert save_all(manager, {3: 5, 4: 5}).steps() == [1, 2, 4]
    assert save_all(manager, {5: 0}).steps() == [5]


def test_a_best_step_that_lacks_files_does_not_displace_a_sound_one(path):
    manager = save_all(anyshard.Manager(path), {1: 1, 2: 2, 3: 3})
    data_files(path / "step-1")[0].unlink()
    assert save_all(anyshard.Manager(path, keep_best=1), {4: 4}).steps() == [1, 2, 4]
    save_steps(manager, 2, metric=7, overwrite=True)
    assert manager.metrics() == {1: 1, 2: 7, 4: 4}


def test_ranks_that_save_parts_give_the_metric_as_a_value(path):
    manager = anyshard.Manager(path, keep_best=1)
    for step in (1, 2, 3):
        values = {"anyshard.torch.metric": step}
        save_id = save_ranks(manager.path(step), [state_at(step)] * 2, commit=False, values=values)
        manager.commit(step, save_id=save_id)
    assert manager.steps() == [1, 3]


@pytest.mark.parametrize("metric", ["0.5", {"loss": 1}, np.ones(2), 1j])
def test_a_metric_is_one_number(path, metric):
    with refused("invalid_argument", "metric must be one number"):
        anyshard.Manager(path).save_async(1, state_at(1), metric=metric)
    assert not path.exists()


@pytest.mark.parametrize("options", [{"keep_best": 0}, {"keep_best": True}, {"best_mode": "low"}])
def test_faulty_options(path, options):
    with refused("invalid_argument", *options):
        anyshard.Manager(path, **options)
