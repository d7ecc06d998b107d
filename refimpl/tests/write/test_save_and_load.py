"""Dtypes, kinds of array, compression, and what is read."""

import array
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import anyshard
from anyshard import Mesh, Shard
from anyshard._dtypes import NAMES
from support.helpers import (
    arange,
    assert_same,
    body_of,
    data_files,
    random_bits,
    record_reads,
    refused,
    save_ranks,
    save_rows,
)


@pytest.mark.parametrize("compression", [None, "zstd", "blosc"])
def test_every_dtype_keeps_every_bit(path, compression):
    tensors = {name: random_bits((37, 5), name) for name in NAMES}
    save_rows(path, tensors, 3, compression=compression, chunk_bytes=48, object_bytes=200)
    anyshard.verify(path)
    checkpoint = anyshard.open(path)
    for name, whole in tensors.items():
        assert_same(checkpoint.read(name), whole)
        assert_same(checkpoint.read(name, region=np.s_[3:30, 1:2]), whole[3:30, 1:2])


@pytest.mark.parametrize("compression", ["zstd", "blosc"])
def test_compression_makes_files_smaller(path, compression):
    anyshard.save(path, {"w": arange(100_000) % 7}, compression=compression)
    assert sum(file.stat().st_size for file in data_files(path)) < 40_000
    assert body_of(path / "zarr.json")["features"] == ["compression"]


def test_scalars_empty_tensors_and_odd_names(path):
    state = {
        "../../x": np.float32(3),
        "zarr.json": np.empty((0, 3)),
        "重み\n\0": arange(1),
        "a/b": arange(2, 0, 4),
    }
    anyshard.save(path, state)
    checkpoint = anyshard.open(path)
    assert list(checkpoint.tensors) == list(state)
    for name, value in state.items():
        assert_same(checkpoint.read(name), np.asarray(value))


def test_a_checkpoint_may_hold_nothing(path):
    anyshard.save(path, {}, values={"step": 1})
    anyshard.verify(path)
    assert anyshard.open(path).values == {"step": 1}


VIEWS = {
    "transposed": lambda a: a[:6, :8].T,
    "strided": lambda a: a[:16:2, :18:3],
    "reversed": lambda a: a[7::-1, 10:4:-1],
    "unaligned": lambda a: a.reshape(-1).view(np.uint8)[1:193].view(np.int32).reshape(8, 6),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_arrays_need_not_be_contiguous(path, view):
    source = view(arange(20, 20))
    anyshard.save(path, {"w": source}, chunk_bytes=40)
    target, expected = np.full((20, 20), -1, np.int32), np.full((20, 20), -1, np.int32)
    anyshard.open(path).load_into({"w": view(target)})
    view(expected)[...] = source
    assert_same(target, expected)


def test_other_libraries_arrays(path):
    state = {
        "bf16": torch.randn(4, 3, dtype=torch.bfloat16).requires_grad_().T,
        "fp8": torch.randn(5).to(torch.float8_e4m3fn),
        "scalar": torch.tensor(3),
        "buffer": array.array("h", [1, 2, 3]),
    }
    anyshard.save(
        path,
        state | {"big": np.array([1, 2], ">i4"), "broadcast": np.broadcast_to(arange(2), (3, 2))},
    )
    targets = {name: torch.zeros_like(state[name]) for name in ("bf16", "fp8", "scalar")}
    buffer = array.array("h", [0, 0, 0])
    checkpoint = anyshard.open(path)
    checkpoint.load_into(targets | {"buffer": buffer}, partial=True)
    assert all(torch.equal(targets[name].float(), state[name].float()) for name in targets)
    assert buffer == state["buffer"]
    assert_same(checkpoint.read("big"), np.array([1, 2], "<i4"))
    assert checkpoint.read("broadcast").tolist() == [[0, 1]] * 3


def test_an_array_that_only_speaks_dlpack(path):
    class Foreign:
        def __init__(self, data):
            self.__dlpack__, self.__dlpack_device__ = data.__dlpack__, data.__dlpack_device__

        def __dlpack__(self, **_): ...

    anyshard.save(path, {"w": Foreign(arange(5))})
    assert_same(anyshard.open(path).read("w"), arange(5))


def test_only_the_needed_parts_and_chunks_are_read(path, monkeypatch):
    whole = arange(64, 1024)  # A row is four chunks.
    save_rows(path, {"w": whole}, 4, chunk_bytes=1024)
    reads = record_reads(monkeypatch)
    assert_same(anyshard.open(path).read("w", region=np.s_[16:24, 300:400]), whole[16:24, 300:400])
    assert {key.split("/")[1] for key, _ in reads if "rank" in key} == {"rank-00001"}
    shard_index = 64 * 16 + 4
    assert (
        sum(size for key, size in reads if "/parameter." in key and "/c." in key)
        == 8 * 1028 + shard_index
    )


def test_a_load_of_the_weights_reads_no_optimizer_state(path, monkeypatch):
    anyshard.save(path, {"w": arange(9), "m": Shard(arange(9), parameter="w", slot="m")})
    reads = record_reads(monkeypatch)
    assert_same(anyshard.open(path).read("w"), arange(9))
    assert not [key for key, _ in reads if "/optimizer." in key]


def test_replicas_share_the_writing(path):
    save_ranks(path, [{f"w{n}": arange(1000) for n in range(8)}] * 4)
    assert [len(body_of(part)["pieces"]) for part in path.glob("*/rank-*/zarr.json")] == [2] * 4


def test_a_rank_may_list_a_tensor_that_it_does_not_hold(path):
    stage = Mesh(pp=2, dp=2).own("pp", 1)
    held = {"big": Shard(arange(9), (9,), stage), "small": Shard(arange(2), (2,), stage)}
    save_ranks(path, [{"small": Shard(arange(0), (2,), stage)}, {}, held, held])
    anyshard.verify(path)
    assert_same(anyshard.open(path).read("small"), arange(2))


def test_transfers_that_come_up_short_are_finished(path, monkeypatch):
    writev, preadv = os.writev, os.preadv
    monkeypatch.setattr(os, "writev", lambda fd, buffers: writev(fd, [buffers[0][:7]]))
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, at: preadv(fd, [buffers[0][:5]], at))
    anyshard.save(path, {"w": arange(50)}, chunk_bytes=64)
    assert_same(anyshard.open(path).read("w"), arange(50))


def test_more_buffers_than_one_system_call_takes(path):
    state = {f"t{n}": np.array([n]) for n in range(3000)}
    anyshard.save(path, state)
    targets = {name: np.zeros(1, int) for name in state}
    anyshard.open(path).load_into(targets)
    assert [int(each[0]) for each in targets.values()] == list(range(3000))


def test_progress_reaches_its_total(path):
    seen = []
    anyshard.save(path, {"w": arange(3_000_000)}, progress=lambda *pair: seen.append(pair))
    assert len(seen) > 1
    assert seen[-1] == (12_000_000, 12_000_000)


def test_every_difference_is_reported_before_any_array_changes(path):
    anyshard.save(path, {name: arange(4) + 1 for name in "abcd"})
    state = {
        "a": np.zeros(4, np.int32),
        "b": np.zeros(5, np.int32),
        "c": np.zeros(4),
        "e": np.zeros(4),
    }
    with refused("mismatch", "'b'", "(5,)", "'c'", "float64", "'d'", "'e'", path):
        anyshard.open(path).load_into(state)
    assert not any(target.any() for target in state.values())


def test_unusable_targets_are_refused(path):
    anyshard.save(path, {"a": arange(4), "b": arange(4) + 1})
    checkpoint, shared = anyshard.open(path), np.zeros(4, np.int32)
    with refused("mismatch", "'a'", "'b'", "tied"):
        checkpoint.load_into({"a": shared, "b": shared})
    with refused("invalid_argument", "'a'", "read-only"):
        checkpoint.load_into({"a": np.frombuffer(bytes(16), np.int32)}, partial=True)
    with refused("invalid_argument", "'a'", "broadcast"):
        checkpoint.load_into({"a": torch.zeros(1, dtype=torch.int32).expand(4)}, partial=True)
    with refused("invalid_argument", "'a'", "rank="):
        checkpoint.load_into({"a": Shard(shared[:2], layout=Mesh(dp=2).split("dp"))}, partial=True)
    with refused("invalid_argument", "rank 2 is outside"):
        checkpoint.read("a", layout=Mesh(dp=2).split("dp"), rank=2)
    with refused("unknown_tensor", "'aa'", "did you mean 'a'"):
        checkpoint.read("aa")


def test_importing_anyshard_imports_no_framework():
    heavy = "{'torch', 'cupy', 'jax', 'zarr', 'numcodecs', 'ml_dtypes'}"
    code = f"import sys, anyshard._api, anyshard._cli.main; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("compression", ["zstd", "blosc"])
def test_a_compressed_chunk_of_one_byte(path, compression):
    anyshard.save(path, {"w": np.uint8(7)}, compression=compression)
    assert anyshard.open(path).read("w") == 7


def test_no_call_switches_the_cycle_collector(path, monkeypatch):
    """A process that forked meanwhile, such as a data loader's worker, would stay that way."""
    calls, state = [], {"w": arange(3)}
    for name in ("disable", "enable", "freeze", "set_threshold"):
        monkeypatch.setattr(gc, name, lambda *_, name=name: calls.append(name))
    anyshard.AsyncSaver().save(path, state).wait()
    anyshard.open(path).load_into(state)
    with refused("mismatch"):
        anyshard.open(path).load_into({"w": arange(4)})
    anyshard.reshard(path, path.with_name("other"), world_size=2)
    monkeypatch.undo()
    assert calls == []


def test_an_export_raises_the_collector_s_threshold_only_while_it_has_the_main_thread(path):
    def highest(name):
        seen = []
        options = {"to": "safetensors", "progress": lambda *_: seen.append(gc.get_threshold())}
        anyshard.export(path, path.with_name(name), **options)
        return max(seen)

    anyshard.save(path, {"w": arange(3)})
    usual = gc.get_threshold()
    gc.set_threshold(700)
    try:
        assert highest("main")[0] > 700 == gc.get_threshold()[0]
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(highest, "other").result()[0] == 700
    finally:
        gc.set_threshold(*usual)
