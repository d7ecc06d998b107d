"""When one rank fails or dies, the others hear which, and the previous checkpoint stands."""

import errno
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import anyshard
from anyshard._storage import files
from anyshard._storage.local import LocalStore
from anyshard.torch import Manager, load, save, save_async
from anyshard.torch._team import _sessions
from support.helpers import refused
from support.torch_ranks import on_ranks

pytestmark = pytest.mark.integration

TIMEOUT = 5  # Waited out only for ranks that are dead, and long enough for the living to arrive.


def state_at(step):
    return {f"w{n}": torch.full((4,), step) for n in range(3)}


def assert_holds(path, step):
    anyshard.verify(path)
    assert anyshard.open(path).read("w2").tolist() == [step] * 4


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


class Faulty:
    def __init__(self, fails):
        self.fails = fails

    def state_dict(self):
        if self.fails:
            raise ZeroDivisionError("no state today")
        return {}

    def load_state_dict(self, state):
        self.state_dict()


def disk_full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def failing(rank, path):
    save_id = save(path, state_at(1) | {"object": Faulty(False)})
    for culprit in (0, 2):
        own = pytest.raises(ZeroDivisionError)
        others = refused("missing_rank", f"rank {culprit}", "no state today")
        with own if rank == culprit else others:
            save(path, state_at(2) | {"object": Faulty(rank == culprit)}, overwrite=True)

        for start in (save, lambda *arguments, **options: save_async(*arguments, **options).wait()):
            with pytest.MonkeyPatch.context() as patch:
                if rank == culprit:
                    patch.setattr(files, "write_all", disk_full)
                with refused("storage", f"rank-0000{culprit}", "No space left"):
                    start(path, state_at(2), overwrite=True)

    save_async(path, state_at(2))
    with refused("exists"):
        save_async(path, state_at(2), overwrite=True)

    state = state_at(0) | ({"w1": torch.zeros(5)} if rank == 1 else {})
    with refused("mismatch", "'w1'", *(["on rank 1"] if rank != 1 else [])):
        load(path, state)
    assert not state["w0"].any()
    with refused("disagreement", "step 1", "rank 2 began a save of step 2"):
        Manager(path.parent / "run").save(1 + rank // 2, state_at(1))

    save(path.parent / "other", state_at(3))
    with refused("conflict", "rank 2 found"):
        load(path.parent / "other" if rank == 2 else path, state_at(0))
    with refused("missing_rank", "rank 2", "one path"):
        save(path.parent / f"place {rank // 2}", state_at(3))
    with refused("disagreement", "rank 2 began a save with base="):
        save(path.parent / "delta", state_at(3), base=path if rank == 2 else None)

    def unreadable(done, total):
        raise ZeroDivisionError("no read today")

    state = state_at(0) | {"object": Faulty(False)}
    state["object"].load_state_dict = lambda state: pytest.fail("a collective here would hang")
    with pytest.raises(ZeroDivisionError) if rank == 1 else refused("missing_rank", "rank 1"):
        load(path, state, progress=unreadable if rank == 1 else None)

    load(path, state := state_at(0))
    return save_id, state["w0"].tolist()


def test_a_failure_on_one_rank_reaches_all_and_the_job_can_go_on(path):
    results = on_ranks(3, failing, path, tcp=True)
    assert results == [(anyshard.open(path).id, [1] * 4)] * 3
    assert_holds(path, 1)
    assert len(list(path.glob("*/rank-*/zarr.json"))) == 3


def dying(rank, path, victim, moment):
    if moment != "before any save":
        save(path, state_at(1))
    dist.barrier()
    if rank == victim and moment.startswith("before"):
        die()
    if moment == "in the commit":
        LocalStore.swap = die
    with pytest.raises(anyshard.Error) as caught:
        progress = die if rank == victim and moment == "in the write" else None
        save_async(path, state_at(2), overwrite=True, timeout=TIMEOUT, progress=progress).wait()
    return caught.value.code, str(caught.value)


@pytest.mark.parametrize(
    ("victim", "moment", "tcp"),
    [
        (1, "before any save", True),
        (2, "before the save", True),
        (1, "in the write", True),
        (0, "in the commit", False),
        (0, "in the write", True),  # The store goes with it.
    ],
)
def test_a_dead_rank_is_named(path, victim, moment, tcp):
    results = on_ranks(3, dying, path, victim, moment, dead=[victim], tcp=tcp)
    for code, message in filter(None, results):
        assert code == "missing_rank" and f"rank {victim} " in message
    if moment != "before any save":
        assert_holds(path, 1)


def late(rank, path):
    save(path, state_at(1))
    if rank == 1:
        while not (path.parent / "gave up").exists():
            time.sleep(0.01)
    with refused("missing_rank", "rank 1 did not start"):
        save(path, state_at(2), overwrite=True, timeout=0.2)
    (path.parent / "gave up").touch()
    save(path, state_at(3), overwrite=True)


def test_a_late_rank_does_not_join_the_next_save(path):
    on_ranks(2, late, path)
    assert_holds(path, 3)


def restarting(rank, path):
    """A launcher's store outlives the workers, and still holds the failure that ended them."""
    with refused("invalid_argument"):
        save(path, {"w": object()})
    dist.barrier()
    _sessions.clear()
    time.sleep(0.3 if rank == 0 else 0)
    save(path, state_at(1))

    store, counts = dist.group.WORLD.get_group_store(), []
    for _ in range(2):
        save(path, state_at(1), overwrite=True)
        load(path, state_at(0))
        dist.barrier()
        counts.append(store.num_keys())
        dist.barrier()
    assert counts[0] == counts[1]


def test_a_restarted_job_ignores_old_keys_and_leaves_none_behind(path):
    on_ranks(2, restarting, path, tcp=True)
    assert_holds(path, 1)


def training_on(rank, path):
    gate, state = threading.Event(), state_at(1)
    run = anyshard.PendingSave._run
    anyshard.PendingSave._run = lambda *arguments: (gate.wait(60), run(*arguments))
    pending = save_async(path, state)
    for tensor in state.values():
        dist.all_reduce(tensor)
    assert not pending.done() and state["w0"].tolist() == [2] * 4
    dist.barrier()
    dist.destroy_process_group()
    gate.set()
    return pending.wait()


def test_training_and_even_shutdown_go_on_beside_an_async_save(path):
    assert on_ranks(2, training_on, path, tcp=True) == [anyshard.open(path).id] * 2
    assert_holds(path, 1)


def in_part(rank, folder):
    group = dist.new_group([1, 2])
    if rank == 0:
        save(folder / "alone", state_at(1), distributed=False)
        with refused("invalid_argument", "has this rank"):
            save(folder / "pair", state_at(2), group=group)
    else:
        save(folder / "pair", state_at(2), group=group)


def test_some_ranks_can_save_without_the_others(tmp_path):
    on_ranks(3, in_part, tmp_path)
    assert [anyshard.open(tmp_path / name).world_size for name in ("alone", "pair")] == [1, 2]
    assert_holds(tmp_path / "pair", 2)
