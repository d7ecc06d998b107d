import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import anyshard
from anyshard._job.steps import schedule
from support.helpers import refused
from support.steps import resumed, state_at

USR1, USR2 = signal.SIGUSR1, signal.SIGUSR2


@pytest.fixture(autouse=True)
def heard():
    """What the program's own handlers have received."""
    numbers = []
    before = {each: signal.signal(each, lambda n, _: numbers.append(n)) for each in (USR1, USR2)}
    yield numbers
    for each, handler in before.items():
        signal.signal(each, handler)


def test_the_minutes_count_from_the_last_save(path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 60 * minute)
    monkeypatch.setattr(schedule, "time", clock)
    minute = 0
    with anyshard.Manager(path, save_minutes=10) as manager:
        for minute in range(1, 41):
            if manager.should_save() or minute == 15:
                manager.save_async(minute, state_at(minute))
    assert (manager.steps(), manager.should_stop) == ([10, 15, 25, 35], False)


def test_handlers_are_set_only_on_request_chained_and_put_back(path, heard, caplog):
    before = {each: signal.getsignal(each) for each in signal.valid_signals()}
    anyshard.Manager(path, save_minutes=1)
    assert {each: signal.getsignal(each) for each in before} == before
    with anyshard.Manager(path, save_on=USR1, stop_on=[USR2, signal.SIGINT]) as manager:
        assert not manager.should_save()
        signal.raise_signal(USR1)
        assert [manager.should_save(), manager.should_save(), manager.should_stop] == [1, 0, 0]
        signal.raise_signal(USR2)
        signal.raise_signal(signal.SIGINT)  # No KeyboardInterrupt, which would prevent the save.
        assert [manager.should_stop, manager.should_save(), manager.should_stop] == [0, 1, 1]
    assert heard == [USR1, USR2]
    assert {each: signal.getsignal(each) for each in before} == before
    with anyshard.Manager(path, save_on=USR1):
        signal.raise_signal(USR1)
    assert "SIGUSR1 came after the last call" in caplog.text


def test_managers_may_close_in_any_order_and_on_any_thread(path, heard):
    own = signal.getsignal(USR1)
    first, second = (anyshard.Manager(path, save_on=USR1) for _ in range(2))
    first.close()
    signal.raise_signal(USR1)
    assert (first.should_save(), second.should_save(), heard) == (False, True, [USR1])
    (closing := threading.Thread(target=second.close)).start()
    closing.join()
    signal.raise_signal(USR1)
    assert (heard, signal.getsignal(USR1)) == ([USR1] * 2, own)


PROGRAM = """
import multiprocessing, signal, sys, time
import numpy as np, anyshard

with anyshard.Manager(sys.argv[1], stop_on=signal.SIGTERM) as manager:
    has_begun = multiprocessing.get_context("fork").Event()
    work = lambda: (has_begun.set(), time.sleep(60))
    (worker := multiprocessing.get_context("fork").Process(target=work)).start()
    has_begun.wait()
    worker.terminate()
    worker.join()
    print(worker.exitcode, flush=True)
    for step in range(60000):
        time.sleep(0.001)
        if manager.should_save():
            manager.save_async(step, {"w": np.full(4, step)})
        if manager.should_stop:
            break
print(step, flush=True)
time.sleep(60)
"""


@pytest.mark.integration
def test_sigterm_saves_and_still_ends_a_worker_or_the_program_afterwards(path):
    with subprocess.Popen([sys.executable, "-c", PROGRAM, path], stdout=subprocess.PIPE) as child:
        assert int(child.stdout.readline()) == -signal.SIGTERM
        os.kill(child.pid, signal.SIGTERM)
        step = int(child.stdout.readline())
        os.kill(child.pid, signal.SIGTERM)
    assert (child.returncode, resumed(anyshard.Manager(path))) == (-signal.SIGTERM, (step, step))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"save_minutes": 0}, "above 0"),
        ({"save_minutes": "5"}, "above 0"),
        ({"save_on": "SIGTERM"}, "signal.SIGTERM"),
        ({"stop_on": True}, "signal.SIGTERM"),
        ({"save_on": USR1, "stop_on": signal.SIGKILL}, "catch SIGKILL"),
        ({}, "should_save needs"),
    ],
)
def test_faulty_options(path, options, words):
    own = signal.getsignal(USR1)
    with refused("invalid_argument", words):
        anyshard.Manager(path, **options).should_save()
    assert signal.getsignal(USR1) is own


def test_signals_need_the_main_thread(path):
    with ThreadPoolExecutor(1) as threads, refused("invalid_argument", "main thread"):
        threads.submit(anyshard.Manager, path, save_on=USR1).result()
