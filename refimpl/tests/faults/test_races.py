"""Jobs, collectors and readers at one path, interleaved at every storage operation by a seed."""

import random
import shutil
import subprocess
import sys
import threading
from collections import Counter

import pytest

import anyshard
from anyshard._storage.local import LocalStore
from support.faults.disk import image_of, restore
from support.faults.scenarios import collect, foreign_files_remain, old_checkpoint, write_parts
from support.faults.suite import SEED, effort, save_step, step_at, tensors_of
from support.helpers import arange, assert_same, files_under, refused, rewrite

OPERATIONS = "read read_into size write create swap flush children entries remove_if_empty"


class Turns:
    """Runs one actor at a time, and may switch to another ahead of any storage operation."""

    def __init__(self, monkeypatch):
        self._actors = {}
        for name in OPERATIONS.split():
            monkeypatch.setattr(LocalStore, name, self._pausing(getattr(LocalStore, name)))
        delete = self._pausing(LocalStore.delete)
        monkeypatch.setattr(
            LocalStore, "delete", lambda store, keys: [delete(store, [key]) for key in keys]
        )

    def run(self, seed, *actors):
        """What each actor returns, or the code of its Error."""
        self._chance, outcomes = random.Random(f"{SEED} {seed}"), {}
        self._restlessness = self._chance.choice([0.03, 0.1, 0.4])

        def act(actor):
            self._actors[threading.current_thread()].acquire()
            try:
                outcomes[actor] = actor()
            except anyshard.Error as error:
                outcomes[actor] = error.code
            finally:
                del self._actors[threading.current_thread()]
                self._hand_over()

        threads = [threading.Thread(target=act, args=(actor,), daemon=True) for actor in actors]
        self._actors = {thread: threading.Semaphore(0) for thread in threads}
        for thread in threads:
            thread.start()
        self._hand_over()
        for thread in threads:
            thread.join(60)
        return [outcomes[actor] for actor in actors]

    def _hand_over(self):
        if self._actors:
            self._chance.choice(list(self._actors.values())).release()

    def _pausing(self, operation):
        def paused(*arguments):
            turn = self._actors.get(threading.current_thread())
            if turn and self._chance.random() < self._restlessness:
                self._hand_over()
                turn.acquire()
            return operation(*arguments)

        return paused


@pytest.fixture
def turns(monkeypatch):
    return Turns(monkeypatch)


def rounds(top, count):
    """Seeds, with the folder put back for each."""
    start = image_of(top)
    for seed in range(count):
        yield seed
        shutil.rmtree(top)
        restore(start, top)


def saving(path, step, **options):
    return lambda: anyshard.save(path, tensors_of(step), threads=1, **options) and "saved"


def test_two_jobs_race_for_an_empty_path(top, turns):
    path, seen = top / "checkpoint", Counter()
    for seed in rounds(top, effort(60, 1000)):
        outcomes = turns.run(seed, saving(path, 0), saving(path, 1))
        assert sorted(outcomes) == ["exists", "saved"]
        assert step_at(path) == outcomes.index("saved")
        assert len(list(path.iterdir())) == 2, "the loser left its save"
        seen[step_at(path)] += 1
    assert len(seen) == 2


def test_two_jobs_race_to_overwrite_while_a_third_reads(top, turns):
    old_checkpoint(top)
    seen = Counter()

    def read():
        checkpoint = anyshard.open(top, threads=1)
        step = int(checkpoint.read("step")[0])
        assert_same(checkpoint.read("w"), tensors_of(step)["w"])
        return "read"

    for seed in rounds(top, effort(100, 2000)):
        writers = [saving(top, step, overwrite=True) for step in (2, 3)]
        *outcomes, reading = turns.run(seed, *writers, read)
        assert outcomes[step_at(top) - 2] == "saved"
        assert foreign_files_remain(top)
        seen.update([*outcomes, reading])
    assert set(seen) == {"saved", "conflict", "read", "missing_object"}


@pytest.mark.parametrize("written", [False, True], ids=["from the first part", "the commit"])
def test_impatient_collectors_race_a_job(top, turns, written):
    old_checkpoint(top)
    if written:
        write_parts(top, "s")
    seen = Counter()

    def job():
        if not written:
            write_parts(top, "s")
        anyshard.commit(top, save_id="s", overwrite=True)
        return "saved"

    for seed in rounds(top, effort(120, 3000)):
        outcome, *collected = turns.run(seed, job, lambda: collect(top), lambda: collect(top))
        assert step_at(top) == (2 if outcome == "saved" else 1)
        assert (collected, foreign_files_remain(top)) == ([None, None], True)
        seen[outcome] += 1
    assert {"saved", "conflict"} <= set(seen)


def test_a_patient_collector_never_troubles_a_job(top, turns):
    old_checkpoint(top)
    for seed in rounds(top, effort(30, 1000)):
        outcomes = turns.run(seed, saving(top, 2, overwrite=True), lambda: anyshard.gc(top))
        assert (outcomes, step_at(top)) == (["saved", []], 2)


def test_two_commits_of_one_save_both_succeed(top, turns):
    old_checkpoint(top)
    write_parts(top, "s")
    for seed in rounds(top, effort(40, 1000)):
        commits = [lambda: anyshard.commit(top, save_id="s", overwrite=True) for _ in range(2)]
        assert (turns.run(seed, *commits), step_at(top)) == ([None, None], 2)


def test_two_writers_of_one_rank(top, turns):
    write_parts(top, "s", step=0, ranks=[0])
    for seed in rounds(top, effort(30, 1000)):
        writers = [lambda step=step: write_parts(top, "s", step, ranks=[1]) for step in (0, 1)]
        outcomes = turns.run(seed, *writers)
        assert set(outcomes) == {None, "exists"}
        anyshard.commit(top, save_id="s")
        assert_same(anyshard.open(top).read("w")[3:], tensors_of(outcomes.index(None))["w"][3:])


@pytest.mark.parametrize("damage", ["another save", "another digest", "deleted"])
def test_gc_spares_the_only_good_save_when_the_root_is_damaged(top, damage):
    save_step(top, 1)
    save_step(top, 2, overwrite=True)
    if damage == "deleted":
        (top / "zarr.json").unlink()
    else:
        change = {"save": "other"} if damage == "another save" else {"manifest_sha256": "0" * 64}
        rewrite(top / "zarr.json", lambda root: root.update(change))
    files = files_under(top)
    if damage == "deleted":
        assert anyshard.gc(top, min_age=0) == []
    else:
        with pytest.raises(anyshard.Error, match="removes nothing"):
            anyshard.gc(top, min_age=0)
    assert files_under(top) == files


def test_gc_of_the_folder_above_touches_no_checkpoint(top):
    save_step(top / "step-1", 1)
    save_step(top / "step-2", 2, commit=False)
    (top / "step-2/.zarr.json.0123456789ab.tmp").write_text("a root on its way")
    files = files_under(top)
    assert anyshard.gc(top, min_age=0) == []
    assert files_under(top) == files


def test_overwrite_and_gc_delete_nothing_through_a_link(top):
    save_id = save_step(top / "kept", 1)
    (top / "view").mkdir()
    for name in (save_id, "zarr.json"):
        (top / "view" / name).symlink_to(top / "kept" / name)
    dead = save_step(top / "view", 3, commit=False)
    (top / "view" / dead / "rank-00007").symlink_to(top / "kept" / save_id / "rank-00000")
    files = files_under(top / "kept")
    save_step(top / "view", 2, overwrite=True)
    collect(top / "view")
    assert (files_under(top / "kept"), step_at(top / "view")) == (files, 2)


def test_a_root_cannot_have_another_folder_deleted(top):
    save_step(top, 1)
    (top / "dataset").mkdir()
    (top / "dataset/zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
    rewrite(top / "zarr.json", lambda root: root.update(save="dataset"))
    save_step(top, 2, overwrite=True)
    collect(top)
    assert (top / "dataset/zarr.json").exists()


def test_a_commit_notices_that_gc_came_and_went(top, monkeypatch):
    save_step(top, 1)
    write_parts(top, "s")
    create = LocalStore.create

    def late(store, key, data):
        monkeypatch.setattr(LocalStore, "create", create)
        collect(top)
        write_parts(top, "s", ranks=[0])  # A retried task brings back one part.
        return create(store, key, data)

    monkeypatch.setattr(LocalStore, "create", late)
    with refused("conflict", "gc"):
        anyshard.commit(top, save_id="s", overwrite=True)
    assert step_at(top) == 1


WRITER = """
import sys, anyshard, numpy
folder, rank = sys.argv[1], int(sys.argv[2])
start, stop = [(0, 5), (5, 12)][rank]
region = anyshard.Region([[(0, 3)], [(0, 4)]], (start, stop))
state = {"w": anyshard.Shard(numpy.arange(start, stop) + 1, (3, 4), region=region)}
for line in sys.stdin:
    anyshard.save_part(f"{folder}/{line.strip()}", state, rank=rank, world_size=2, save_id="s")
    print(flush=True)
"""


def test_two_processes_write_adjacent_flat_ranges_at_once(top):
    """In a plain Zarr array the two would share a chunk, and one would leave the other zeros."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    command = [sys.executable, "-c", WRITER, top]
    with (
        subprocess.Popen([*command, "0"], **pipes) as first,
        subprocess.Popen([*command, "1"], **pipes) as second,
    ):
        for number in range(100):
            for writer in (first, second):
                writer.stdin.write(b"%d\n" % number)
            assert first.stdout.readline() == second.stdout.readline() == b"\n"
            anyshard.commit(top / str(number), save_id="s")
            assert_same(anyshard.open(top / str(number)).read("w"), arange(3, 4, dtype=int) + 1)
