import os
from functools import partial

import numpy as np
import pytest

import anyshard
from anyshard._storage.locations import open_store
from support.helpers import assert_same, save_ranks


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
