import itertools
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading

import pytest

import anyshard
from anyshard._job.steps import mirror
from anyshard._storage.local import LocalStore
from support.helpers import data_files, refused
from support.steps import flip_a_bit, names_in, resumed, save_steps, state_at, steps_in


@pytest.fixture
def fast(tmp_path):
    return tmp_path / "fast"


@pytest.fixture
def slow(tmp_path):
    return tmp_path / "slow"


@pytest.fixture
def manager(fast, slow):
    return lambda **options: anyshard.Manager(fast, mirror=slow, **options)


@pytest.fixture
def gate(monkeypatch):
    """Each copy announces itself, and then waits to be let through."""

    class Gate:
        def __init__(self):
            self.arrived, self.passes, self.steps = (
                threading.Semaphore(0),
                threading.Semaphore(0),
                [],
            )

        def copy(self, source, destination, **options):
            self.steps.append(int(source.rpartition("-")[2]))
            self.arrived.release()
            assert self.passes.acquire(timeout=60)
            anyshard.copy(source, destination, **options)

    monkeypatch.setattr(mirror, "copy", (made := Gate()).copy)
    yield made
    made.passes.release(100)


def test_both_places_are_pruned_and_the_mirror_outlives_the_disk(manager, fast, slow, caplog):
    with manager(keep_best=1, keep_every=4) as first:
        for step, metric in enumerate([5, 1, 5, 5, 5, 5], 1):
            first.save_async(step, state_at(step), metric=metric)
    assert names_in(fast) == names_in(slow) == ["step-2", "step-4", "step-6"]
    shutil.rmtree(fast)

    second = manager(keep_best=1, keep_every=4)
    assert (resumed(second), second.steps(), second.best()) == ((6, 6), [2, 4, 6], 2)
    assert f"resuming from step 6, at {slow}" in caplog.text
    assert anyshard.open(second.locate(2)).read("w")[0] == 2
    save_steps(second, 7, 9, metric=3)
    assert (steps_in(fast), steps_in(slow)) == ([7, 9], [2, 4, 9])
    assert second.locate(9) == second.path(9)


def test_a_resume_takes_the_newest_and_lets_the_mirror_catch_up(manager, fast, slow):
    save_steps(manager(), 1)
    save_steps(anyshard.Manager(fast), 2, 3)
    assert (resumed(manager()), steps_in(slow)) == ((3, 3), [1, 2, 3])
    save_steps(anyshard.Manager(slow), 4)
    assert resumed(manager()) == (4, 4)
    assert manager(keep_last=1).prune() == [1, 2, 3]
    assert (steps_in(fast), steps_in(slow)) == ([3], [4])


def test_a_slow_mirror_holds_up_no_save_and_fills_no_disk(manager, fast, slow, gate, caplog):
    run = manager(keep_last=2, keep_every=3)
    run.save(1, state_at(1))
    assert gate.arrived.acquire(timeout=60)
    for step in range(2, 9):
        run.save(step, state_at(step))
    assert steps_in(fast) == [1, 3, 6, 7, 8] and "the mirror is behind" in caplog.text
    gate.passes.release(100)
    run.wait()
    assert gate.steps == [1, 8, 3, 7, 6]
    assert steps_in(fast) == steps_in(slow) == [3, 6, 7, 8]


def test_a_failing_mirror_fails_no_save_and_is_tried_again(manager, fast, slow, caplog):
    run = save_steps(manager(keep_last=1), 1)
    (slow / "step-2").write_text("in the way")
    run.save(2, state_at(2))
    with pytest.raises(anyshard.Error, match="step 2 is saved, but not mirrored"):
        run.wait()
    assert "step 2 is saved, but not mirrored" in caplog.text
    assert (steps_in(fast), steps_in(slow)) == ([2], [1])
    (slow / "step-2").unlink()
    run.close()
    assert names_in(slow) == ["step-2"]


def test_damage_is_not_mirrored_and_costs_the_mirror_nothing(manager, fast, slow, gate):
    run = manager(keep_last=1)
    gate.passes.release()
    save_steps(run, 1).save(2, state_at(2))
    flip_a_bit(run.path(2))
    gate.passes.release(100)
    with refused("corrupt", "step 2 is saved, but not mirrored"):
        run.close()
    assert steps_in(slow) == [1]
    run = manager(keep_last=1)
    assert resumed(run, fallback=True) == (1, 1)
    assert steps_in(slow) == [1] and save_steps(run, 2).steps() == [2]


def test_a_damaged_step_of_an_earlier_run_is_only_logged(manager, fast, slow, caplog):
    save_steps(anyshard.Manager(fast), 1, 2, 3, 4)
    flip_a_bit(fast / "step-1")
    (fast / "step-3/zarr.json").write_bytes(b"")
    assert (resumed(manager()), steps_in(slow)) == ((4, 4), [2, 4])
    assert "step 1 is saved, but not mirrored" in caplog.text


@pytest.mark.parametrize("is_root", [False, True])
def test_a_fallback_takes_the_mirrors_copy_before_an_older_step(manager, fast, is_root):
    run = save_steps(manager(), 1, 2)
    (fast / "step-2/zarr.json").write_bytes(b"") if is_root else flip_a_bit(run.path(2))
    with pytest.raises(anyshard.Error):
        resumed(run)
    assert resumed(run, fallback=True) == (2, 2)
    assert save_steps(run, 3).steps() == [1, 2, 3]


def test_a_mirror_that_cannot_be_read_stops_a_resume_unless_it_may_fall_back(manager, slow, caplog):
    slow.symlink_to("not mounted")
    with refused("not_found", slow):
        manager().resume(state_at(0), fallback=True)
    run = manager()
    run.save(1, state_at(1))
    with pytest.raises(anyshard.Error):
        run.wait()
    with refused("not_found", slow):
        run.resume(state_at(0))
    assert run.resume(state_at(0), fallback=True) == 1 and "may hold a later step" in caplog.text
    with pytest.raises(anyshard.Error):
        run.close()


def test_going_back_holds_in_the_mirror_too(manager, fast, slow):
    run = save_steps(manager(keep_last=3), 1, 2, 3)
    (slow / "step-2/zarr.json").write_bytes(b"")
    shutil.rmtree(fast)
    resumed(run := manager(keep_last=3), step=1)
    run.save(2, state_at(-2))
    assert manager().latest() == 2  # Whether or not the mirror has heard of it yet.
    run.wait()
    shutil.rmtree(fast)
    run = manager(keep_last=3)
    assert resumed(run) == (2, -2)
    save_steps(run, 3, 4)
    assert (names_in(fast), names_in(slow)) == (
        ["step-3", "step-4"],
        ["step-2", "step-3", "step-4"],
    )


def test_only_an_overwrite_replaces_the_mirrors_step(manager, fast, slow):
    save_steps(manager(), 1)
    anyshard.Manager(fast).save(1, state_at(5), overwrite=True)
    resumed(manager())
    assert resumed(anyshard.Manager(slow)) == (1, 5)
    shutil.rmtree(fast)
    with refused("exists", "not mirrored"):  # A new run, given an old run's mirror.
        save_steps(manager(), 1)
    assert resumed(anyshard.Manager(slow)) == (1, 5)


def test_a_disk_that_comes_back_does_not_undo_later_work(manager, fast, slow, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(anyshard._documents.keys.time, "strftime", lambda *_: "20200101-000000")
        save_steps(anyshard.Manager(fast), 1)
    anyshard.Manager(slow).save(1, state_at(5))
    assert resumed(manager()) == resumed(anyshard.Manager(slow)) == (1, 5)


def test_a_base_goes_with_its_delta_and_comes_back_for_the_next(manager, fast, slow):
    alone = save_steps(anyshard.Manager(fast), 1)
    (run := manager(keep_last=1)).save(2, {}, base=alone.path(1))
    run.close()
    shutil.rmtree(fast)
    run = manager(keep_last=1)
    assert resumed(run) == (2, 1)
    run.save(3, {}, base=run.path(1))
    run.close()
    assert steps_in(fast) == steps_in(slow) == [1, 3]
    assert resumed(anyshard.Manager(slow)) == (3, 1)


def test_a_base_outside_the_run_is_found_from_the_mirror(tmp_path, fast, caplog):
    anyshard.save(tmp_path / "base", state_at(7))
    with anyshard.Manager(fast, mirror=tmp_path / "far/away") as run:
        run.save(1, {}, base=tmp_path / "base")
    assert "its base is not copied with it" in caplog.text
    shutil.rmtree(fast)
    assert resumed(run, fallback=True) == (1, 7)


def test_the_mirror_is_another_place(fast, slow):
    slow.symlink_to(fast)
    with refused("invalid_argument", "own folder"):
        anyshard.Manager(fast, mirror=slow)


@pytest.mark.integration
def test_the_interpreter_waits_for_the_mirror(fast, slow):
    code = (
        "import anyshard, sys; anyshard.Manager(sys.argv[1], mirror=sys.argv[2]).save_async(1, {})"
    )
    subprocess.run([sys.executable, "-c", code, fast, slow], check=True)
    assert steps_in(slow) == [1]


def die_in_the_mirror(fast, slow, count):
    changes = itertools.count()

    def guarded(method):
        def call(store, *arguments):
            if store.location.startswith(str(slow)) and next(changes) == count:
                os.kill(os.getpid(), signal.SIGKILL)
            return method(store, *arguments)

        return call

    for name in ("write", "create", "swap", "delete", "remove_if_empty"):
        setattr(LocalStore, name, guarded(getattr(LocalStore, name)))
    save_steps(anyshard.Manager(fast, mirror=slow, keep_last=1), 2)


@pytest.mark.integration
def test_a_kill_at_any_change_to_the_mirror(tmp_path):
    seen = set()
    for count in itertools.count():
        fast, slow = tmp_path / f"fast {count}", tmp_path / f"slow {count}"
        save_steps(anyshard.Manager(fast, mirror=slow), 1)
        context = multiprocessing.get_context("fork")
        (child := context.Process(target=die_in_the_mirror, args=(fast, slow, count))).start()
        child.join()
        step, held = resumed(anyshard.Manager(slow))  # As if the disk had gone too.
        assert step == held
        seen.add(step)

        run = anyshard.Manager(fast, mirror=slow, keep_last=1)
        assert resumed(run) == resumed(anyshard.Manager(slow)) == (2, 2)
        save_steps(run, 3)
        assert names_in(slow) == ["step-3"]
        if child.exitcode != -signal.SIGKILL:
            break
    assert (child.exitcode, seen) == (0, {1, 2}) and count > 10


def test_a_mirror_gives_up_no_step_for_one_that_lacks_files(manager, fast, slow):
    save_steps(anyshard.Manager(fast), 10, 20)
    shutil.copytree(fast / "step-20", slow / "step-20")
    data_files(slow / "step-20")[0].unlink()
    assert resumed(manager(keep_last=1)) == (20, 20)
    shutil.rmtree(fast)
    assert resumed(manager(), fallback=True) == (10, 10)
