"""Save from the GPU and load into it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anyshard
from anyshard import Mesh, Shard
from anyshard._devices.cuda import lanes
from anyshard._dtypes import NAMES
from anyshard._storage import objects
from support.gpu.simulator import PINNED
from support.helpers import (
    arange,
    assert_same,
    chunk,
    data_files,
    random_bits,
    refused,
    save_ranks,
    save_rows,
)

MIB = 2**20


def save(path, state, **options):
    anyshard.save(path, state, fsync=False, **options)


def test_every_dtype_keeps_its_bits(gpu, path):
    shapes = [(), (0, 3), (7, 5)]
    state = {f"{name}{shape}": random_bits(shape, name) for name in NAMES for shape in shapes}
    save(path, {name: gpu.put(array) for name, array in state.items()})
    checkpoint = anyshard.open(path)
    for name, array in state.items():
        assert_same(checkpoint.read(name), array)
        on_device = checkpoint.read(name, device="cuda")
        assert isinstance(on_device, gpu.cupy.ndarray)
        assert_same(gpu.get(on_device), array)


VIEWS = {
    "contiguous": lambda a: a,
    "columns": lambda a: a[:, 3:-2],
    "transposed": lambda a: a.T,
    "backwards": lambda a: a[::-1, ::-2],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("threads", [1, 3])
def test_many_batches_through_any_view(gpu, path, view, threads):
    """With one thread, each lane is used twice."""
    whole = random_bits((1301, 1501), np.float64)
    save(path, {"w": view(gpu.put(whole))}, threads=threads, object_bytes=16 * MIB // threads)
    checkpoint = anyshard.open(path, threads=threads)
    assert_same(checkpoint.read("w"), view(whole))
    room, expected = gpu.put(np.zeros_like(whole)), np.zeros_like(whole)
    checkpoint.load_into({"w": view(room)})
    view(expected)[...] = view(whole)
    assert_same(gpu.get(room), expected)


@pytest.mark.parametrize("options", [{"compression": "zstd"}, {"chunk_bytes": 9 * MIB}], ids=str)
def test_compressed_and_large_chunks(gpu, path, options):
    whole = arange(1100, 2000)
    save(path, {"w": gpu.put(whole)}, **options)
    columns = Mesh(tp=2).split("tp", 1)
    half = anyshard.open(path).read("w", layout=columns, rank=1, device="cuda")
    assert_same(gpu.get(half), whole[:, 1000:])


def test_padding_is_checked_and_cleared(gpu, path):
    layout = Mesh(tp=1).pad(1, 8)
    padded = np.pad(arange(3, 5) + 1, [(0, 0), (0, 3)])
    save(path, {"w": Shard(gpu.put(padded), (3, 5), layout)})
    target = gpu.junk((3, 8), np.int32)
    anyshard.open(path).load_into({"w": Shard(target, layout=layout)}, rank=0)
    assert_same(gpu.get(target), padded)
    padded[2, 7] = 1
    with refused("nonzero_padding", "'w'"):
        save(path, {"w": Shard(gpu.put(padded), (3, 5), layout)}, overwrite=True)


def test_host_and_device_arrays_mix_and_cast(gpu, path):
    save(path, {"a": gpu.put(arange(4, 3)), "b": arange(5), "c": gpu.put(arange(2))})
    state = {"a": gpu.junk((3, 4), "bfloat16").T, "b": gpu.junk((5,), np.int32), "c": -arange(2)}
    anyshard.open(path).load_into(state, cast=True)
    assert_same(gpu.get(state["a"]), arange(4, 3, dtype="bfloat16"))
    assert_same(gpu.get(state["b"]), arange(5))
    assert_same(state["c"], arange(2))


def test_replicas_are_compared_across_devices(gpu, path):
    state = {f"w{n}": arange(n + 1) for n in range(20)} | {"large": arange(MIB + 5)}
    on_device = {name: gpu.put(array) for name, array in state.items()}
    save_ranks(path, [state, on_device])
    for name in ("w7", "large"):
        changed = state[name].copy()
        changed[-1] += 1
        with refused("disagreement", repr(name)):
            save_ranks(path, [state, on_device | {name: gpu.put(changed)}], overwrite=True)


def test_a_save_and_a_load_come_after_the_callers_stream(gpu, path):
    array = gpu.put(np.zeros(1000, np.int32))
    anyshard.cut(array, Mesh(dp=1), rank=0)  # Opening the device can wait for all its streams.
    with gpu.late_write(array.data.ptr, arange(1000)):
        save(path, {"w": array})
    assert_same(anyshard.open(path).read("w"), arange(1000))
    with gpu.late_write(array.data.ptr, -arange(1000)):
        anyshard.open(path).load_into({"w": array})
    assert_same(gpu.get(array), arange(1000))


@pytest.mark.parametrize("view", [VIEWS["contiguous"], VIEWS["transposed"]])
def test_damaged_bytes_never_reach_the_device(gpu, path, view):
    save(path, {"w": np.ones((1536, 1536), np.int32)}, threads=1)
    (file,) = data_files(path)
    data = bytearray(file.read_bytes())
    data[5 * MIB : 5 * MIB + 64] = b"\x07" * 64
    file.write_bytes(data)
    target = gpu.put(np.zeros((1536, 1536), np.int32))
    with refused("corrupt", "'w'", file) as caught:
        anyshard.open(path, threads=1).load_into({"w": view(target)})
    assert caught.value.touched == ("w",)
    loaded = gpu.get(target)
    assert (loaded.min(), loaded.max()) == (0, 1)


def test_an_array_too_large_for_the_device_is_an_error(gpu, path):
    save(path, {"w": arange(2)})
    if gpu.simulator:
        gpu.simulator.capacity = 2**30
    with refused("device", "'w'", "cuda:0 is out of memory"):
        anyshard.open(path).read("w", layout=Mesh(dp=1).pad(0, 2**40), rank=0, device="cuda")
    with refused("device", "no cuda:99"):
        anyshard.open(path).read("w", device="cuda:99")
    assert_same(gpu.get(anyshard.open(path).read("w", device="cuda:0")), arange(2))


def test_no_memory_for_staging_fails_a_save_and_leaves_nothing(simulated, path):
    state = {"w": simulated.put(arange(500, 500)).T}
    simulated.simulator.capacity = simulated.simulator.used[0] + 1000
    with refused("device", "cuda:0 is out of memory"):
        save(path, state)
    assert not [file for file in path.rglob("*") if file.is_file()]


def test_small_tensors_cross_in_large_transfers(simulated, path):
    simulator = simulated.simulator
    state = {f"w{n}": simulated.put(arange(10, 10) + n) for n in range(400)}
    save_ranks(path, [state], threads=1)
    assert simulator.logged("download") == [400 * 400]
    simulator.log.clear()
    anyshard.open(path).load_into(state)
    assert (simulator.logged("kernel"), len(simulator.logged("upload"))) == ([400], 2)
    simulator.log.clear()
    anyshard.save_part(path, state, rank=0, world_size=2, save_id=anyshard.new_save_id())
    assert len(simulator.logged("download")) == 2  # the replicas' CRCs, and this rank's share


def test_transfers_overlap_with_crcs(simulated, path, monkeypatch):
    array, in_flight, crc32c = simulated.put(arange(4, MIB)), [], objects.crc32c

    def watching(buffers):
        if sum(map(len, buffers)) >= 2**18:
            in_flight.append(simulated.simulator.in_flight())
        return crc32c(buffers)

    monkeypatch.setattr(objects, "crc32c", watching)
    save(path, {"w": array}, threads=1, chunk_bytes=4 * MIB)
    assert in_flight == [1, 1, 1, 0]
    in_flight.clear()
    anyshard.open(path, threads=1).load_into({"w": array})
    assert in_flight == [0, 1, 1, 1]


def test_pinned_memory_is_bounded_and_reused(simulated, path):
    simulator, state = simulated.simulator, {"w": simulated.put(arange(6, MIB))}
    allocations = []
    for _ in range(2):
        save(path, state, threads=1, overwrite=True)
        anyshard.open(path, threads=1).load_into(state)
        allocations.append(simulator.allocations[PINNED])
    assert allocations[0] == allocations[1]
    assert simulator.peak[PINNED] <= 8 * MIB
    save(path, state, threads=1, overwrite=True, chunk_bytes=12 * MIB)
    assert simulator.used[PINNED] <= 8 * MIB


def test_a_rank_touches_only_its_own_gpu(simulated, path):
    simulator, whole = simulated.simulator, arange(1000, 300)
    simulator.setDevice(1)
    array = simulated.put(whole.T).T
    save(path, {"w": array}, threads=4, object_bytes=2**16)
    loaded = anyshard.open(path, threads=4).read("w", device="cuda")
    assert_same(simulated.get(loaded), whole)
    assert (loaded.data.device_id, simulator.contexts) == (1, {1})


def test_a_new_thread_opens_no_other_gpu(gpu, path):
    """A call that is made with no context current would make one on GPU 0, and keep it current."""
    if gpu.simulator:
        gpu.simulator.setDevice(1)
    state = {"w": gpu.put(arange(1000, 3000)).T, "b": gpu.put(arange(5))}

    def work():
        with anyshard.AsyncSaver() as saver:
            saver.save(path, state, fsync=False)
        save(path, state, overwrite=True, threads=1, chunk_bytes=8 * MIB)
        anyshard.open(path, threads=1).load_into(state)
        return gpu.cupy.cuda.driver.ctxGetCurrent()

    with ThreadPoolExecutor(1) as thread:
        assert not thread.submit(work).result()
    assert not gpu.simulator or gpu.simulator.contexts == {1}
    assert_same(gpu.get(state["w"]), arange(1000, 3000).T)


def test_the_callers_current_device_is_kept(simulated, path):
    simulator = simulated.simulator
    save_rows(path, {"w": arange(9, 4)}, 3)
    other = anyshard.open(path).read("w", layout=Mesh(tp=2).split("tp", 1), rank=0, device="cuda:1")
    save(path, {"a": other, "b": simulated.put(arange(3))}, overwrite=True)
    assert (other.data.device_id, simulator.getDevice()) == (1, 0)
    assert_same(anyshard.open(path).read("a"), chunk(arange(9, 4), 2, 0, dim=1))


def test_the_simulator_notices_a_missing_wait(simulated, path, monkeypatch):
    array = simulated.put(arange(100))
    with monkeypatch.context() as patch:
        patch.setattr(lanes.CudaLane, "wait", lambda lane: None)
        save(path, {"w": array})
    assert not np.array_equal(anyshard.open(path).read("w"), arange(100))
    save(path, {"w": array}, overwrite=True)
    assert_same(anyshard.open(path).read("w"), arange(100))
