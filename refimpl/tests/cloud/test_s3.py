"""Every operation on an s3:// URL."""

import json
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import obstore
import pytest

import anyshard
from anyshard._storage.cloud import CloudStore
from anyshard._storage.locations import follow_locator, open_store
from support.helpers import (
    arange,
    assert_same,
    files_under,
    random_bits,
    refused,
    save_ranks,
    save_rows,
)
from support.proxy import Fault

TENSORS = {"a": random_bits((37, 11), "bfloat16"), "b": arange(100)}


def assert_holds(url, tensors):
    checkpoint = anyshard.open(url)
    assert set(checkpoint.tensors) == set(tensors)
    for name, array in tensors.items():
        assert_same(checkpoint.read(name), array)


def keys_of(store, prefix):
    return sorted(entry.key for entry in store.entries(prefix))


@pytest.mark.parametrize("kind", ["path", "url"])
def test_both_stores_keep_one_contract(kind, request):
    store = open_store(request.getfixturevalue(kind))
    assert store.children() is None
    assert store.create("a/one", b"0123456789")
    assert not store.create("a/one", b"other")
    assert not store.swap("a/one", b"012", b"other")
    assert not store.swap("a/absent", b"012", b"other")
    assert store.swap("a/one", b"0123456789", b"abcdef")
    with store.write("ab/c/two") as append:
        append([memoryview(b"x"), memoryview(b""), memoryview(b"yz")])
    store.flush()
    assert (store.read("a/one", 6), store.size("ab/c/two")) == (b"abcdef", 3)
    assert (store.children(), keys_of(store, "a")) == (["a", "ab"], ["a/one"])

    buffers = [memoryview(bytearray(size)) for size in (1, 0, 3)]
    store.read_into("a/one", 2, buffers)
    assert list(map(bytes, buffers)) == [b"c", b"", b"def"]
    for offset in (3, 6, 60):
        with refused("corrupt", "cut short", "a/one"):
            store.read_into("a/one", offset, buffers)
    with refused("limit_exceeded", "a/one"):
        store.read("a/one", 5)
    assert bytes(store.read_end("a/one", 2, 6)) == b"cdef"
    for offset, size in ((2, 5), (2, 7), (6, 8), (60, 70)):
        assert store.read_end("a/one", offset, size) is None
    with refused("missing_object", "a/absent"):
        store.read_end("a/absent", 0, 1)
    for read in (store.size, lambda k: store.read(k, 9), lambda k: store.read_into(k, 0, buffers)):
        with refused("missing_object", "a/absent"):
            read("a/absent")

    store.delete([])
    store.delete(["a/absent", "a/one", "ab/c/two"])
    store.remove_if_empty()
    assert store.children() is None


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_save_load_verify_and_reshard(url, path, compression):
    save_rows(url, TENSORS, 3, compression=compression, chunk_bytes=64)
    assert_holds(url, TENSORS)
    anyshard.verify(url)
    anyshard.reshard(url, path, world_size=2)
    anyshard.reshard(path, url + "/../four", world_size=4)
    assert anyshard.diff(url, url.replace("step 1", "four")) == []


def test_the_command_line(url, cli, tmp_path):
    save_rows(url, TENSORS, 2)
    assert json.loads(cli("inspect", url, "--json").stdout)["world_size"] == 2
    cli("verify", url + "/")
    cli("export", url, tmp_path / "model.safetensors", "--to", "safetensors", "--everything")
    cli("import", tmp_path / "model.safetensors", url + "-imported")
    cli("diff", url, url + "-imported", "--tensors-only")
    assert "nothing at this path" in cli("verify", url + "0", status=2).stderr


@pytest.mark.parametrize("name", ["é 日本", "50%20off", "a+b&c=d", "what?#", "[1]~*"])
def test_a_path_is_taken_literally(url, name):
    save_id = anyshard.save(f"{url}/{name}", TENSORS)
    assert_holds(f"{url}/{name}", TENSORS)
    assert open_store(url).children() == [name]
    assert open_store(f"{url}/{name}").children() == [save_id, "zarr.json"]


def test_a_large_object_goes_up_in_parts_and_comes_down_in_ranges(url, proxy):
    large = random_bits((20, 2**20), "uint8")
    anyshard.save(url, {"large": large}, object_bytes="64MiB")
    assert sum("partNumber=" in each.path for each in proxy.requests) == 5

    proxy.requests.clear()
    checkpoint = anyshard.open(url)
    assert_same(checkpoint.read("large", region=np.s_[7:8]), large[7:8])
    spans = [
        each.headers["range"].removeprefix("bytes=").split("-")
        for each in proxy.requests
        if each.method == "GET" and "uint8" in each.path and "/c." in each.path
    ]
    assert 2**20 <= sum(int(last) - int(first) for first, last in spans) < 2**21


def test_ranges_are_read_at_the_same_time(url, proxy, monkeypatch):
    tensors = {"w": arange(4, 1000)}
    save_rows(url, tensors, 4)
    store_type, together = type(open_store(url)), threading.Barrier(4, timeout=30)
    read_into = store_type.read_into

    def in_step(store, *arguments):
        together.wait()
        read_into(store, *arguments)

    monkeypatch.setattr(store_type, "read_into", in_step)
    anyshard.verify(url)
    assert_same(anyshard.open(url, threads=4).read("w"), tensors["w"])


def test_overwrite_and_gc_leave_other_objects(url):
    store = open_store(url)
    old = anyshard.save(url, {"old": arange(3)})
    dead = save_rows(url, TENSORS, 2, commit=False)
    for key in ("config.json", f"{old}/notes.txt", f"{dead}/notes.txt"):
        store.create(key, b"mine")
    with refused("exists", url):
        anyshard.save(url, TENSORS)
    anyshard.save(url, TENSORS, overwrite=True)
    assert anyshard.gc(url) == []
    assert [each.save_id for each in anyshard.gc(url, min_age=0)] == [dead]
    with refused("conflict", "gc"):
        anyshard.commit(url, save_id=dead, overwrite=True)
    anyshard.gc(url, min_age=0)
    assert keys_of(store, old) + keys_of(store, dead) == [f"{old}/notes.txt", f"{dead}/notes.txt"]
    assert store.read("config.json", 9) == b"mine"
    assert_holds(url, TENSORS)


@pytest.mark.parametrize("overwrite", [False, True])
def test_one_of_several_racing_commits_wins(url, overwrite, monkeypatch):
    if overwrite:
        anyshard.save(url, {"old": arange(3)})
    saves = [save_rows(url, {"w": arange(4) + n}, 1, commit=False) for n in range(4)]
    put, together = sys.modules["obstore"].put, threading.Barrier(len(saves), timeout=30)
    arrived = set()

    def in_step(client, key, *arguments, **options):
        if key.endswith("step 1/zarr.json") and threading.get_ident() not in arrived:
            arrived.add(threading.get_ident())
            together.wait()
        return put(client, key, *arguments, **options)

    def commit(save_id):
        try:
            anyshard.commit(url, save_id=save_id, overwrite=overwrite)
        except anyshard.Error as error:
            return error.code
        return "won"

    monkeypatch.setattr("obstore.put", in_step)
    with ThreadPoolExecutor(len(saves)) as pool:
        outcomes = list(pool.map(commit, saves))
    assert sorted(outcomes) == [*["conflict" if overwrite else "exists"] * 3, "won"]
    assert_holds(url, {"w": arange(4) + outcomes.index("won")})


def test_damage_names_the_tensor_and_the_url(url):
    store = open_store(url)
    save_id = save_rows(url, TENSORS, 2)
    key = next(key for key in keys_of(store, save_id) if "int32" in key and "/c." in key)
    data = store.read(key, 2**20)
    store.swap(key, data, bytes([data[0] ^ 1]) + data[1:])
    with refused("corrupt", "tensor 'b'", f"{url}/{key}"):
        anyshard.open(url).read("b")
    store.delete([key])
    with refused("missing_object", "tensor 'b'", f"{url}/{key}"):
        anyshard.verify(url)
    assert_same(anyshard.open(url).read("a"), TENSORS["a"])


def test_a_delta_finds_its_base_in_the_bucket_or_is_told(url, path):
    anyshard.save(f"{url}/base", TENSORS)
    anyshard.save(f"{url}/runs/1", {"c": arange(2)}, base=f"{url}/base")
    assert_holds(f"{url}/runs/1", TENSORS | {"c": arange(2)})
    anyshard.save(path, {"c": arange(2)}, base=f"{url}/base")
    with refused("base_mismatch", "base="):
        anyshard.open(path)
    assert_same(anyshard.open(path, base=f"{url}/base").read("b"), TENSORS["b"])


@pytest.mark.parametrize("locator", ["../../../../other/x", "gs://other/x", "a/../../../../.."])
def test_a_locator_cannot_leave_the_bucket(url, bucket, locator):
    assert follow_locator(open_store(url), locator).startswith(f"s3://{bucket}/")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_is_refused_and_does_not_hang(url):
    def read():
        with refused("storage", "spawn"):
            checkpoint.read("a")

    anyshard.save(url, TENSORS)
    checkpoint = anyshard.open(url)
    child = multiprocessing.get_context("fork").Process(target=read)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_a_missing_bucket_is_named(proxy):
    with refused("storage", "s3://no-such-bucket/x"):
        anyshard.open("s3://no-such-bucket/x")


@pytest.mark.parametrize("location", ["ftp://127.0.0.1/x", "s3://", "s3:///x", Path("s3://b/x")])
def test_malformed_urls(location, proxy):
    with refused("invalid_argument", "URL"):
        anyshard.open(location)


def test_the_extra_is_named_when_obstore_is_absent(url, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    monkeypatch.delitem(sys.modules, "anyshard._storage.cloud")
    with refused("storage", "anyshard[cloud]"):
        anyshard.open(url)


def test_tasks_and_workers_reshard_within_a_bucket(url):
    save_rows(url, TENSORS, 2)
    with ThreadPoolExecutor(2) as pool:
        anyshard.reshard(url, url + "-tasks", world_size=3, executor=pool)
        anyshard.verify(url + "-tasks", executor=pool)
    for number in (1, 0, 1):
        anyshard.reshard(url + "-tasks", url + "-workers", world_size=2, worker=(number, 2))
    assert_holds(url + "-workers", TENSORS)


def test_copy_to_within_and_from_a_bucket(url, path, tmp_path, proxy, cli):
    tensors = TENSORS | {"large": random_bits((9 * 2**20,), "uint8")}
    save_rows(path, tensors, 1)
    proxy.spoil(lambda each: each.method == "PUT" and "index" in each.path, Fault(403))
    cli("copy", path, url, status=2)
    with refused("not_a_checkpoint"):
        anyshard.open(url)
    cli("copy", path, url)
    cli("copy", url, url + "-again")
    cli("copy", url + "-again", tmp_path / "back")
    assert files_under(tmp_path / "back") == files_under(path)


@pytest.mark.parametrize(("budget", "parts_at_once"), [("8MiB", 0), ("24MiB", 1)])
def test_uploads_keep_to_the_memory_budget(url, path, proxy, monkeypatch, budget, parts_at_once):
    anyshard.save(path, {"w": arange(3 * 2**20)}, fsync=False)
    held, open_writer = [], obstore.open_writer

    def recording(*arguments, buffer_size, max_concurrency):
        held.append((buffer_size, max_concurrency))
        return open_writer(*arguments, buffer_size=buffer_size, max_concurrency=max_concurrency)

    monkeypatch.setattr(obstore, "open_writer", recording)
    anyshard.reshard(path, url, max_memory=budget, threads=8, object_bytes="16MiB")
    assert set(held) == {(5 * 2**20, 1)}
    assert any("partNumber" in each.path for each in proxy.requests) == bool(parts_at_once)
    assert anyshard.diff(path, url) == []


def meet_at(monkeypatch, method, is_wanted):
    """Four calls must be in progress at once. Returns a list of their keys."""
    meeting, request, met = threading.Barrier(4, timeout=20), getattr(CloudStore, method), []

    def together(store, key, *arguments):
        if is_wanted(key):
            met.append(key)
            meeting.wait()
        return request(store, key, *arguments)

    monkeypatch.setattr(CloudStore, method, together)
    return met


def test_a_reshard_writes_small_parts_at_the_same_time(url, path, monkeypatch):
    anyshard.save(path, {"w": arange(4)}, fsync=False)
    met = meet_at(monkeypatch, "create", lambda key: "/rank-" in key and key.count("/") == 2)
    anyshard.reshard(path, url, world_size=4, layout="fsdp2", threads=4)
    assert (len(met), anyshard.diff(path, url)) == (4, [])


def test_the_parts_of_explicit_regions_are_read_at_the_same_time(url, monkeypatch):
    states = [{"w": anyshard.Shard(arange(1), (4,), region=np.s_[n : n + 1])} for n in range(4)]
    save_ranks(url, states)
    met = meet_at(monkeypatch, "read", lambda key: "/rank-" in key and key.count("/") == 2)
    assert (anyshard.open(url).read("w", region=np.s_[:1]).tolist(), len(met)) == ([0], 4)
