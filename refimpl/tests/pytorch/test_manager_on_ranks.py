"""The manager on real ranks, with real signals and kills."""

import logging
import os
import random
import shutil
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import anyshard
from anyshard._storage.local import LocalStore
from anyshard.torch import Manager
from anyshard.torch._team import _sessions
from support.helpers import refused
from support.steps import flip_a_bit, names_in, steps_in
from support.torch_ranks import assert_equal, layers, on_ranks, state_by_name, take_steps

pytestmark = pytest.mark.integration


def new_state():
    model = fully_shard(layers(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def train(rank, path, last, signal_at=None, **options):
    """With a collective in each step, so a rank that waited for another would hang."""
    state = new_state()
    with Manager(path, stop_on=signal.SIGTERM, **options) as manager:
        start = manager.resume(state) or 0
        for step in range(start + 1, last + 1):
            take_steps(*state.values(), 1)
            time.sleep(0.05 * (rank == 1))
            if (rank, step) == (1, signal_at):
                os.kill(os.getpid(), signal.SIGTERM)
            if manager.should_save() or step % 10 == 0:
                manager.save_async(step, state, metric=torch.tensor(step - 100.0 * rank))
            if manager.should_stop:
                break
    return start, step, state_by_name(*state.values())


def stopped_and_resumed(rank, top):
    options = {"mirror": top / "slow", "keep_best": 1}
    first = train(rank, top / "fast", 20, 13, **options)
    dist.barrier()
    if rank == 0:
        shutil.rmtree(top / "fast")
    second = train(rank, top / "fast", 20, **options)
    assert_equal(second[2], train(rank, top / "unbroken", 20)[2])
    return first[1], second[0]


def test_one_ranks_sigterm_stops_all_and_the_mirror_resumes_bit_for_bit(tmp_path):
    results = on_ranks(3, stopped_and_resumed, tmp_path, tcp=True)
    assert results in ([(13, 13)] * 3, [(14, 14)] * 3)
    assert anyshard.Manager(tmp_path / "slow").metrics() == {10: 10, 20: 20}


def wait_for(file):
    deadline = time.monotonic() + 60
    while not file.exists():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def one_after_another(rank, top):
    """Rank 2 makes 200 calls before rank 1 makes its first, and rank 0 starts after both."""
    manager = Manager(top / "run", save_on=signal.SIGUSR1)
    manager.resume({})
    store = _sessions[dist.group.WORLD].store._store
    keys_before, answers = store.num_keys(), []
    for first, last in [(0, 200), (200, 640)]:
        if rank < 2:
            wait_for(top / f"{rank + 1} at {last}")
        for call in range(first, last):
            if (rank, call) == (1, 100):
                signal.raise_signal(signal.SIGUSR1)
            answers += [call] * manager.should_save()
        (top / f"{rank} at {last}").touch()
        wait_for(top / f"0 at {last}")
    assert store.num_keys() <= keys_before + 2
    manager.close()
    return answers


def test_no_rank_waits_for_another_however_far_apart(tmp_path):
    assert on_ranks(3, one_after_another, tmp_path, tcp=True) == [[100 + 128]] * 3


def drifting(rank, path):
    """Each rank has its own pace, and sends signals to the others at any moment."""
    chance, saved = random.Random(rank), []
    options = {"save_minutes": 0.004 * (1 + rank), "keep_last": 1}
    with Manager(path, save_on=signal.SIGUSR1, stop_on=signal.SIGTERM, **options) as manager:
        dist.all_gather_object(pids := [None] * dist.get_world_size(), os.getpid())
        for step in range(100_000):
            time.sleep(chance.choice([0, 0, 0.002, 0.004 * rank]))
            if step < 300 and chance.random() < 0.01:
                os.kill(chance.choice(pids), signal.SIGUSR1)
            if (rank, step) == (0, 400):
                os.kill(pids[-1], signal.SIGTERM)
            if manager.should_save():
                manager.save_async(step, {"step": step}, fsync=False)
                saved.append(step)
            if manager.should_stop:
                break
    return saved, step


@pytest.mark.parametrize("tcp", [False, True])
def test_ranks_that_drift_agree_on_every_save(path, tcp):
    (saved, last), *others = on_ranks(4, drifting, path, tcp=tcp)
    assert others == [(saved, last)] * 3
    assert len(saved) > 5 and 400 <= last < 99_999 and steps_in(path) == [last]


def three_steps(rank, path):
    state, manager = new_state(), Manager(path)
    for step in (1, 2, 3):
        take_steps(*state.values(), 1)
        manager.save(step, state)
        if step == 1:
            first = state_by_name(*state.values())
    return first


def falling_back(rank, path, expected):
    state, manager, said = new_state(), Manager(path), []
    logging.getLogger("anyshard").addFilter(lambda record: said.append(record.getMessage()))
    untouched = state_by_name(*state.values())
    with refused("disagreement", "fallback=True"):
        manager.resume(state, fallback=rank == 1)
    with refused("not_found", "no step 7"):
        manager.resume(state, step=7)
    assert_equal(state_by_name(*state.values()), untouched)

    assert manager.resume(state, fallback=True) == 1
    assert_equal(state_by_name(*state.values()), expected)
    manager.save_async(2, state)
    assert manager.resume(state) == 2
    return [each[:17] for each in said if "damaged" in each]


def test_all_ranks_fall_back_past_damage_that_one_finds(path):
    first = on_ranks(3, three_steps, path)[0]
    flip_a_bit(path / "step-3", rank=1)
    flip_a_bit(path / "step-2", rank=2)
    said = on_ranks(2, falling_back, path, first)
    assert said == [["step 3 is damaged", "step 2 is damaged"], []]


def killed_while_mirroring(rank, fast, slow):
    write = LocalStore.write

    def dying(store, key):
        if store.location == str(slow / "step-2") and "rank-00001" in key:
            os.kill(os.getpid(), signal.SIGKILL)
        return write(store, key)

    LocalStore.write = dying
    manager = Manager(fast, mirror=slow, keep_last=1)
    for step in (1, 2):
        manager.save(step, {"model": layers(), "step": step})
        manager.wait()


def resuming_a_delta(rank, fast, slow):
    state = {"model": layers(seed=1).requires_grad_(False), "step": 0}
    with Manager(fast, mirror=slow, keep_last=1) as manager:
        step = manager.resume(state)
        assert state["step"] == step
        assert_equal(state["model"].state_dict(), layers().state_dict())
        manager.save_async(3, state, base=manager.path(step))
    return step


@pytest.mark.parametrize(("is_lost", "step"), [(False, 2), (True, 1)])
def test_a_kill_while_the_first_rank_mirrors(tmp_path, is_lost, step):
    fast, slow = tmp_path / "fast", tmp_path / "slow"
    on_ranks(2, killed_while_mirroring, fast, slow, dead=[0])
    assert (steps_in(fast), steps_in(slow), names_in(slow)) == ([2], [1], ["step-1", "step-2"])
    if is_lost:
        shutil.rmtree(fast)
    assert on_ranks(3, resuming_a_delta, fast, slow) == [step] * 3
    assert names_in(fast) == names_in(slow) == [f"step-{step}", "step-3"]
    anyshard.verify(slow / "step-3")
