import gc
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anyshard
from anyshard._state import snapshot
from support.helpers import arange, assert_same, chunk, random_bits, refused


@pytest.fixture
def gate(monkeypatch):
    """A background save does nothing until this is set."""
    gate, run = threading.Event(), anyshard.PendingSave._run

    def stalled(pending, write):
        gate.wait(60)
        run(pending, write)

    monkeypatch.setattr(anyshard.PendingSave, "_run", stalled)
    yield gate
    gate.set()


def test_later_changes_do_not_leak_in_and_the_next_save_is_not_stale(tmp_path, gate):
    saver, w, history, cursor = anyshard.AsyncSaver(), np.array([1]), [1], np.array([1])
    pending = saver.save(
        tmp_path / "a", {"w": w}, values={"history": history}, rank_values={"cursor": cursor}
    )
    w[0] = history[0] = cursor[0] = 2
    with pytest.raises(TimeoutError):
        pending.wait(0.01)
    assert not pending.done()
    gate.set()
    saver.save(tmp_path / "b", {"w": np.array([3])}).wait()

    first = anyshard.open(tmp_path / "a")
    assert pending.done() and pending.wait() == first.id
    assert first.read("w").tolist() == first.values["history"] == [1]
    assert first.rank_values(0, 1)["cursor"].tolist() == [1]
    assert anyshard.open(tmp_path / "b").read("w").tolist() == [3]


def test_any_arrays_survive_a_snapshot_in_many_batches(path, gate, monkeypatch):
    monkeypatch.setattr(snapshot, "_HOST_BATCH_BYTES", 48)
    state = {
        "odd": random_bits((3,), "int8"),
        "scalar": np.array(7.0),
        "empty": np.zeros((0, 4), np.float32),
        "transposed": random_bits((13, 7), "float32").T,
        "reversed": random_bits((41,), "bfloat16")[::-2],
        "complex": random_bits((9, 2), "complex128"),
        "carried": random_bits((7, 9), "float8_e5m2").T,
        "contiguous": random_bits((70,), "bfloat16"),
        "other byte order": arange(30, dtype=">i2"),
        "plain": random_bits((50,), "float32", seed=1),
    }
    expected = {name: array.astype(array.dtype.newbyteorder("=")) for name, array in state.items()}
    pending = anyshard.AsyncSaver().save(path, state, threads=3, chunk_bytes=64)
    for array in state.values():
        array[...] = 0
    gate.set()
    pending.wait()
    for name, array in expected.items():
        assert_same(anyshard.open(path).read(name), array)


def test_ranks_save_their_parts(path):
    rows, w = anyshard.Mesh(dp=2).split("dp", 0), arange(5, 3)
    replicated = {f"r{n}": random_bits((1000,), "float32", n) for n in range(4)}
    save_id, savers = anyshard.new_save_id(), [anyshard.AsyncSaver() for _ in range(2)]
    pending = [
        saver.save_part(
            path,
            {"w": anyshard.Shard(chunk(w, 2, rank), w.shape, rows), **replicated},
            rank=rank,
            world_size=2,
            save_id=save_id,
        )
        for rank, saver in enumerate(savers)
    ]
    anyshard.commit(path, save_id=save_id, receipts=[each.wait() for each in pending])
    for name, array in {"w": w, **replicated}.items():
        assert_same(anyshard.open(path).read(name), array)


def test_flat_arrays_regions_and_optimizers_are_snapshots_too(tmp_path, gate, monkeypatch):
    flat, w, steps, label = arange(5), arange(4, 2), {"a": {"step": 1}}, {"seen": [1]}
    buffer = anyshard.FlatBuffer("bucket", anyshard.Mesh(dp=1), {"a": (2,), "b": (3,)}, axis="dp")
    halves = [np.s_[:2], np.s_[2:]]
    state = {
        "flat": anyshard.FlatShard(flat, buffer),
        "w": [anyshard.Shard(w[at], w.shape, region=at, attributes=label) for at in halves],
    }
    monkeypatch.chdir(tmp_path)
    pending = anyshard.AsyncSaver().save("here", state, optimizers=anyshard.Optimizer(state=steps))
    monkeypatch.chdir(tmp_path.parent)
    flat[:] = w[:] = steps["a"]["step"] = label["seen"][0] = 9
    gate.set()
    pending.wait()
    saved = anyshard.open(tmp_path / "here")
    assert_same(saved.read("b"), arange(5)[2:])
    assert_same(saved.read("w"), arange(4, 2))
    assert saved.optimizers["optimizer"].state == {"a": {"step": 1}}
    assert saved.tensors["w"].attributes == {"seen": [1]}


def test_the_buffer_is_reused_until_the_saver_is_closed(tmp_path):
    with anyshard.AsyncSaver() as saver:
        saver.save(tmp_path / "a", {"w": arange(1000)})
        buffer = saver._buffer._bytes
        saver.save(tmp_path / "b", {"w": arange(999)})
        assert saver._buffer._bytes is buffer
        saver.save(tmp_path / "c", {"w": arange(2000)})
    assert not len(saver._buffer._bytes)
    for name, size in {"a": 1000, "b": 999, "c": 2000}.items():
        assert_same(anyshard.open(tmp_path / name).read("w"), arange(size))


def test_a_pending_save_does_not_keep_the_arrays_alive(path, gate):
    array = np.ones(10)
    alive = weakref.ref(array)
    pending = anyshard.AsyncSaver().save(path, {"w": array})
    del array
    gc.collect()
    assert alive() is None
    gate.set()
    pending.wait()


def test_an_error_surfaces_on_wait_or_else_on_the_next_save(tmp_path, caplog):
    saver, state = anyshard.AsyncSaver(), {"w": arange(3)}
    anyshard.save(tmp_path / "taken", state)
    with refused("exists"):
        saver.save(tmp_path / "taken", state).wait()
    saver.save(tmp_path / "taken", state)
    with refused("exists", "taken"):
        saver.save(tmp_path / "next", state)
    assert not (tmp_path / "next").exists()
    assert "a background save failed" in caplog.text
    saver.save(tmp_path / "next", state).wait()
    with refused("exists"), saver:
        saver.save(tmp_path / "taken", state)


def test_what_is_no_array_is_refused_at_once(path):
    with refused("invalid_argument", "'w'"):
        anyshard.AsyncSaver().save(path, {"w": object()})


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_exit_waits_for_the_save_and_needs_no_pytorch(path, compression):
    script = f"""
import sys, threading, numpy, anyshard
from anyshard._storage.local import LocalStore

children = LocalStore.children
def after_the_main_thread(store):
    threading.main_thread().join()
    return children(store)
LocalStore.children = after_the_main_thread

state = {{"w": numpy.arange(100_000)}}
anyshard.AsyncSaver().save(sys.argv[1], state, compression={compression!r}, object_bytes=2**16)
assert "torch" not in sys.modules
"""
    ended = subprocess.run(
        [sys.executable, "-c", script, path], capture_output=True, text=True, timeout=120
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    assert_same(anyshard.open(path).read("w"), np.arange(100_000))


def test_threads_that_share_a_saver_never_get_each_others_arrays(tmp_path, monkeypatch):
    saver, copy = anyshard.AsyncSaver(), snapshot.SnapshotBuffer.copy
    saver.save(tmp_path / "first", {"w": np.full(4, -1)}).wait()
    monkeypatch.setattr(snapshot.SnapshotBuffer, "copy", lambda *a: (copy(*a), time.sleep(0.05))[0])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda n: saver.save(tmp_path / str(n), {"w": np.full(4, n)}).wait(), (0, 1)))
    for number in (0, 1):
        assert_same(anyshard.open(tmp_path / str(number)).read("w"), np.full(4, number))


def test_a_forked_child_does_not_wait_for_its_parents_save(tmp_path):
    script = """
import os, signal, sys, threading, numpy, anyshard

gate, run = threading.Event(), anyshard.PendingSave._run
anyshard.PendingSave._run = lambda *arguments: (gate.wait(), run(*arguments))
manager, state = anyshard.Manager(sys.argv[1]), {"w": numpy.zeros(2)}
manager.save(1, state)
manager.save_async(2, state)
if not os.fork():
    signal.alarm(20)
    os._exit(manager.resume(state))
print(os.waitstatus_to_exitcode(os.wait()[1]))
gate.set()
print(manager.resume(state))
"""
    command = [sys.executable, "-c", script, tmp_path]
    assert subprocess.run(command, capture_output=True, timeout=120).stdout.split() == [b"1", b"2"]
