import os
import shutil
from functools import partial

import numpy as np
import pytest

import anyshard
from anyshard._storage.locations import open_store
from support.helpers import assert_same, refused, save_ranks
from support.proxy import Fault
from support.steps import resumed, save_steps, steps_in


def test_a_manager_saves_prunes_and_resumes(url):
    frozen = np.arange(5)
    with anyshard.Manager(url, keep_last=1) as manager:
        manager.save(1, {"frozen": frozen, "w": np.array(1)})
        for step in (2, 3):
            manager.save_async(step, {"w": np.array(step)}, base=manager.path(1))
    assert open_store(url).children() == ["step-1", "step-3"]
    state = {"frozen": np.zeros_like(frozen), "w": np.array(0)}
    assert manager.resume(state) == state["w"] == 3
    assert_same(state["frozen"], frozen)


def requests_of(proxy, action):
    before = len(proxy.requests)
    action()
    return len(proxy.requests) - before


@pytest.mark.parametrize("keep", [{}, {"keep_last": 100}, {"keep_last": 2, "keep_every": 2}])
def test_a_save_costs_the_same_beside_any_number_of_steps(url, proxy, keep):
    manager, state = anyshard.Manager(url, **keep), {"w": np.array(1)}
    costs = [requests_of(proxy, partial(manager.save, step, state)) for step in range(1, 17)]
    assert costs[-2:] == costs[4:6]
    if "keep_every" not in keep:  # Else it has to learn, once, which of the steps are deltas.
        fresh = anyshard.Manager(url, **keep)
        assert requests_of(proxy, partial(fresh.save, 17, state)) <= costs[4] + 1


def test_it_clears_dead_saves_and_spares_what_may_be_arriving(url):
    manager, state = anyshard.Manager(url, keep_last=2), {"w": np.array(1)}
    manager.save(1, state)
    save_ranks(manager.path(2), [state], commit=False)
    for step in (3, 4):
        assert "step-2" in open_store(url).children()
        manager.save(step, state)
    assert open_store(url).children() == ["step-3", "step-4"]


def test_prune_after_a_rollback(url):
    manager = anyshard.Manager(url, keep_last=2)
    for step in (900, 1000, 100, 200):
        manager.save(step, {"w": np.array(step)})
    assert (manager.prune(), manager.steps()) == ([], [100, 200, 900, 1000])


@pytest.mark.skipif("ANYSHARD_TEST_S3_PORT" in os.environ, reason="SeaweedFS tidies such a key")
def test_a_stray_key_does_not_stop_it(url, s3_client):
    bucket, prefix = url.removeprefix("s3://").split("/", 1)
    s3_client.put_object(Bucket=bucket, Key=f"{prefix}/logs//events.txt", Body=b"")
    manager, state = anyshard.Manager(url, keep_last=1), {"w": np.array(1)}
    assert manager.resume(state) is None
    for step in (1, 2):
        manager.save(step, state)
    assert (manager.resume(state), manager.steps()) == (2, [2])


def test_deltas_elsewhere_are_looked_for_once(url, proxy):
    manager, state = anyshard.Manager(f"{url}/run", keep_last=1), {"w": np.array(1)}
    manager.save(1, state)
    costs = []
    for step in range(2, 7):
        anyshard.save(f"{url}/tuning/step-{step}", {}, base=manager.path(1))
        costs.append(requests_of(proxy, partial(manager.save, step, state)))
    assert (manager.steps(), costs[-1]) == ([1, 6], costs[-3])


@pytest.mark.integration
def test_a_bucket_as_the_mirror_of_a_disk_that_is_lost(url, proxy, path):
    manager = anyshard.Manager(path, mirror=url, keep_best=1, keep_every=2)
    save_steps(manager, 1, metric=0)
    saves = [partial(save_steps, manager, step, metric=step) for step in range(2, 9)]
    costs = [requests_of(proxy, save) for save in saves]
    assert costs[-2:] == costs[-4:-2]
    assert steps_in(url) == [1, 2, 4, 6, 8]
    shutil.rmtree(path)

    manager = anyshard.Manager(path, mirror=url, keep_last=2)
    assert (resumed(manager, fallback=True), manager.best()) == ((8, 8), 1)
    assert resumed(manager, step=4) == (4, 4)
    manager.save(6, {}, base=manager.path(1))
    manager.close()
    assert (steps_in(url), resumed(anyshard.Manager(url))) == ([1, 4, 6], (6, 1))


def test_a_bucket_that_refuses_writes_and_then_everything(url, proxy, path):
    manager = save_steps(anyshard.Manager(path, mirror=url, keep_last=1), 1)
    proxy.choose = lambda each: Fault(403) if each.method == "PUT" and "/c." in each.path else None
    for step in (2, 3):
        with refused("storage", f"step {step} is saved, but not mirrored"):
            save_steps(manager, step)
    assert (steps_in(path), steps_in(url)) == ([3], [1])

    proxy.choose = lambda each: Fault(403)
    with refused("storage"):
        resumed(manager)
    with refused("storage", "mirror"):
        save_steps(manager, 4)
    proxy.choose = lambda each: None
    manager.close()
    assert open_store(url).children() == ["step-4"]
