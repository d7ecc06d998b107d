"""A power cut or Ctrl-C at any point leaves a follower with a published step, whole."""

import sys
import threading

import numpy as np
import pytest

from anyshard import Follower, Publisher, Shard
from anyshard._job.publishing import updating
from support.faults.cuts import PLACE, images_after_cuts, restored
from support.helpers import refused
from support.published import Run, assert_all_same, read_all

# The steps before the cut, the one that it falls in, and whether a new run publishes that.
CUTS = {
    "a patch": ([1], 2, False),
    "pruning": ([1, 2], 3, False),
    "going back": ([1, 2], 1, True),
    "going back past all that is kept": ([5, 6], 1, True),
    "reaching an abandoned step": ([2, 1], 2, True),
}


def state_of(version):
    return {"w": np.arange(64) == version}


def followed(folder):
    step = Follower(folder, threads=1).update(state := state_of(-1))
    return step, *state["w"].nonzero()[0]


@pytest.mark.integration
@pytest.mark.parametrize("name", CUTS)
def test_a_power_cut_at_every_system_call(top, name):
    def start():
        return Publisher(top / PLACE, full_every=2, keep_last=1, threads=1)

    (before, step, is_new_run), publisher = CUTS[name], start()
    for each in before:
        publisher.publish(each, state_of(each))
    publisher = start() if is_new_run else publisher
    during, after = images_after_cuts(top, lambda _: publisher.publish(step, state_of(50)))
    assert {followed(restored(image, top)) for image in after} == {(step, 50)}
    seen = set()
    for number, image in enumerate(during):
        seen.add(followed(restored(image, top)))
        if number % 4 == 0:
            start().publish(step, state_of(60))
            assert followed(top / PLACE) == (step, 60)
    assert {(before[-1], before[-1]), (step, 50)} <= seen
    assert seen <= {*zip(before, before, strict=True), (step, 50)}


def test_a_step_that_is_refused_abandons_nothing(path):
    Run(path).publish(9)
    with refused("gap", "'w'"):
        Publisher(path).publish(1, {"w": Shard(np.zeros(4), (8,), region=np.s_[:4])})
    assert Follower(path).latest() == 9


def test_ctrl_c_at_any_line_of_an_update_never_has_a_patch_applied_twice(path):
    run, follower = Run(path).publish(1, 2), Follower(path, threads=1)
    state, tracer, lines = run.zeros(), sys.gettrace(), set()

    def interrupt(frame, event, _):
        if frame.f_code is not updating.Updater.update.__code__:
            return None
        if event == "line" and frame.f_lineno not in lines:
            lines.add(frame.f_lineno)
            raise KeyboardInterrupt
        return interrupt

    while True:
        follower.update(state, step=1)
        sys.settrace(interrupt)
        try:
            follower.update(state)
            break
        except KeyboardInterrupt:
            sys.settrace(tracer)
            follower.update(state)
            assert_all_same(state, run.state)
        finally:
            sys.settrace(tracer)
    assert len(lines) > 10


def test_ctrl_c_as_a_background_step_starts_leaves_none_at_work_on_the_snapshot(path, monkeypatch):
    run, start, go, threads = Run(path, threads=1), threading.Thread.start, threading.Event(), []

    def interrupted(thread):
        work, thread.run = thread.run, lambda: go.wait(30) and work()
        threads.append(thread)
        start(thread)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted)
        run.publisher.publish_async(1, run.state)
    run.publish(2)
    go.set()
    threads[0].join()
    assert not (path / "step-1").exists()  # It would have had the elements of step 2.
    assert_all_same(read_all(run.publish(3).publisher.path(3)), run.state)
