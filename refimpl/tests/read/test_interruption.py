"""A load that is interrupted has stopped by the time that it raises."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import anyshard
from anyshard._storage.local import LocalStore


def test_after_ctrl_c_nothing_writes_into_the_arrays(path, monkeypatch):
    state = {name: np.ones(2**20, np.float32) for name in "abcd"}
    anyshard.save(path, state, fsync=False)
    read_into, began = LocalStore.read_into, threading.Event()
    interrupted, busy = threading.Semaphore(0), []

    def interrupt(*_):
        interrupted.release()
        raise KeyboardInterrupt

    def slow(store, key, offset, buffers):
        is_data = sum(map(len, buffers)) > 2**20
        if is_data and threading.current_thread() is threading.main_thread():
            began.wait(20)
        elif is_data and not began.is_set():
            busy.append(key)
            began.set()
            for _ in range(2):  # An impatient user, while the main thread waits for this one.
                time.sleep(0.3)
                os.kill(os.getpid(), signal.SIGINT)
                interrupted.acquire(timeout=20)
            time.sleep(0.3)
            read_into(store, key, offset, buffers)
            return busy.clear()
        return read_into(store, key, offset, buffers)

    monkeypatch.setattr(LocalStore, "read_into", slow)
    handler = signal.signal(signal.SIGINT, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            anyshard.open(path, threads=2).load_into(state)
        assert began.is_set() and not busy
    finally:
        signal.signal(signal.SIGINT, handler)
