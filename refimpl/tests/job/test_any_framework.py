"""The ranks' shared save, load and manager, under an adapter for NumPy whose ranks are threads."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import Queue
from types import SimpleNamespace

import numpy as np
import pytest

import anyshard
from anyshard._errors import Hint
from anyshard._formats.huggingface.repacking import Repacking
from anyshard._job import collective_load, collective_save
from anyshard._job.exchange import schedule
from anyshard._job.exchange.rounds import Exchange
from anyshard._job.framework import Described
from anyshard._job.ownership import Layouts, RankShare, Spread, find_replica_sets
from anyshard._job.steps import collective_manager
from anyshard._job.team import Membership, StoreLost, Team
from anyshard._read.fill import fill
from support.dict_store import DictStore
from support.helpers import arange, assert_same, chunk

WHOLE = arange(7, 3)


class Numpy:
    """Its state is a dict of Shards."""

    own_save_options, load_options = frozenset(["timeout"]), frozenset(["timeout", "link"])

    def __init__(self, membership):
        self.advice, self.membership = {Hint.REPLICAS_DIFFER: "ask NumPy"}, membership

    def team(self, operation, options):
        return Team(operation, self.membership, options.get("timeout", 60))

    def describe(self, team, state, options):
        return SimpleNamespace(agree=lambda: Described(state, {}, {}, {}))

    def repacking(self, state, names, *, is_transformed):
        return Repacking()

    def plan_load(self, team, state, plan):
        plan.keys = ["model"]
        for name, shard in state.items():
            if info := plan.names.find(name):
                plan.add(name, shard, info)
            else:
                plan.missing.append(name)
        return plan.tensors

    def share_reading(self, team, plan, options):
        team.barrier("check its state")
        return Exchange(team, options["link"](team)).fill if "link" in options else fill

    def arrays_in(self, state):
        return [(name, shard.array) for name, shard in state.items()]


def on_threads(size, work, store=None, absent=()):
    """Each rank's result, or its error."""
    store = store or DictStore()
    with ThreadPoolExecutor(size) as threads:
        ranks = [Numpy(Membership(store, rank, size)) for rank in range(size) if rank not in absent]
        futures = [threads.submit(work, each, each.membership.rank) for each in ranks]
    return [future.exception() or future.result() for future in futures]


def rows(array):
    return anyshard.Shard(array, WHOLE.shape, anyshard.Mesh(dp=3).split("dp"))


def save(path, **options):
    def work(framework, rank):
        state = {"w": rows(chunk(WHOLE, 3, rank))}
        return collective_save.save(framework, path, state, {"fsync": False, **options})

    return work


def test_it_needs_no_framework():
    code = "import sys, anyshard._job.steps.collective_manager; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_three_ranks_save_steps_and_two_resume(path):
    def first_run(framework, rank):
        folders, state = collective_manager.JobFolders(path, keep_last=1), {}
        assert collective_manager.resume(framework, folders, state, {}) is None
        for step in (1, 2):
            state = {"w": rows(chunk(WHOLE * step, 3, rank))}
            collective_manager.save_step(framework, folders, step, state, {})

    def second_run(framework, rank):
        columns = anyshard.Mesh(tp=2).split("tp", 1)
        state = {"w": anyshard.Shard(np.zeros((7, 2 - rank), np.int32), layout=columns)}
        step = collective_manager.resume(framework, collective_manager.JobFolders(path), state, {})
        assert_same(state["w"].array, chunk(WHOLE * 2, 2, rank, dim=1))
        return step

    assert on_threads(3, first_run) == [None] * 3
    assert anyshard.Manager(path).steps() == [2]
    assert on_threads(2, second_run) == [2, 2]


def test_one_ranks_mismatch_stops_all_before_any_changes(path):
    on_threads(3, save(path))
    arrays = [np.zeros((7, 3 + rank), np.int32) for rank in range(2)]

    def load(framework, rank):
        return collective_load.load(framework, path, {"w": anyshard.Shard(arrays[rank])}, {})

    assert [error.code for error in on_threads(2, load)] == ["mismatch"] * 2
    assert not arrays[0].any()


def test_the_advice_is_the_frameworks(path):
    def differ(framework, rank):
        return collective_save.save(framework, path, {"w": anyshard.Shard(arange(2) + rank)}, {})

    for error in on_threads(2, differ):
        assert error.cause.endswith("hold different data; ask NumPy")


def test_an_absent_rank_and_a_lost_store_are_named(path):
    for error in on_threads(3, save(path, timeout=2), absent=[1]):
        assert (error.code, "rank 1 did not start" in error.cause) == ("missing_rank", True)

    def lost(*arguments):
        raise StoreLost("it hung up")

    broken = SimpleNamespace(set=lost, has=lost)
    for error in on_threads(3, save(path), broken):
        assert (error.code, "it hung up" in error.cause) == ("missing_rank", True)
    assert not path.exists()


def test_only_one_rank_asks_who_is_absent():
    class Counting(DictStore):
        asked = 0

        def has(self, keys):
            self.asked += len(keys) == 1 and keys[0].endswith("/1/0/11")
            return super().has(keys)

    def meet(framework, rank):
        team = Team("save", framework.membership, 3)
        return None if rank == 11 else team.barrier("arrive")

    *errors, _ = on_threads(12, meet, store := Counting())
    assert all("rank 11 did not arrive" in error.cause for error in errors)
    assert store.asked == 1


def test_what_ranks_say_of_their_meshes_grows_as_the_job_does():
    def claimed(size):
        stages = [tuple(range(start, start + size // 2)) for start in (0, size // 2)]
        shares = [{str(n): RankShare(None, (9,), Spread(stages[n], (), ()))} for n in (0, 1)]
        claims = [Layouts(size, rank).claims(shares[2 * rank // size]) for rank in range(size)]
        assert find_replica_sets(claims) == [((stages[n],), [str(n)]) for n in (0, 1)]
        return len(json.dumps(claims))

    assert claimed(1000) < 11 * claimed(100)


def test_an_unknown_option_is_a_type_error(path):
    with pytest.raises(TypeError, match="'strikt'"):
        collective_load.load(Numpy(None), path, {}, {"strikt": False})


class QueueLink:
    def __init__(self, queues, team):
        self.queues, self.rank = queues, team.rank

    def buffers(self, sent, received):
        self.outbox, self.inbox = np.empty(sent, np.uint8), np.empty(received, np.uint8)
        return self.outbox, self.inbox

    def swap(self, receiver, sent, sender, received):
        self.queues[self.rank, receiver].put(self.outbox[:sent].copy())
        self.inbox[:received] = self.queues[sender, self.rank].get(timeout=60)


def test_an_exchange_goes_between_padded_and_flat_layouts(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "ROUND_BYTES", 8)
    mesh = anyshard.Mesh(dp=3)
    padded = np.pad(WHOLE, [(0, 0), (0, 3)])
    held = {  # each layout, and the array that its ranks share out
        mesh.pad(0, 9).split("dp"): np.pad(WHOLE, [(0, 2), (0, 0)]),
        mesh.flatten().pad(0, 12).split("dp"): np.pad(WHOLE.ravel(), (0, 3)),
        mesh.pad(1, 6).flatten().split("dp"): padded.ravel(),
    }
    link = partial(QueueLink, {(a, b): Queue() for a in range(3) for b in range(3)})

    def work(framework, rank):
        for number, (saved, array) in enumerate(held.items()):
            state = {"w": anyshard.Shard(chunk(array, 3, rank), WHOLE.shape, saved)}
            collective_save.save(framework, tmp_path / str(number), state, {"fsync": False})
            for layout, expected in held.items():
                target = np.full_like(chunk(expected, 3, rank), -1)
                state = {"w": anyshard.Shard(target, layout=layout)}
                collective_load.load(framework, tmp_path / str(number), state, {"link": link})
                assert_same(target, chunk(expected, 3, rank))

    assert on_threads(3, work) == [None] * 3
