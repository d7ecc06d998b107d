"""A reshard reads a chunk once for all the ranks that it writes together."""

import errno
import os

import pytest

import anyshard
from anyshard import Mesh
from anyshard._read import shared_chunks
from anyshard._storage import files
from anyshard._storage.local import LocalStore
from anyshard._tools import rewrite
from support.helpers import assert_same, random_bits, record_reads, refused, save_rows

STATE = {
    "a": random_bits((509, 1000), "float32"),
    "b": random_bits((300, 64), "bfloat16", 1),
    "narrow": random_bits((40, 3), "int8", 2),  # Some ranks get none of it.
}
SMALL = {"chunk_bytes": "4KiB", "object_bytes": "128KiB", "fsync": False}


@pytest.fixture
def source(tmp_path):
    save_rows(tmp_path / "source", STATE, 4, chunk_bytes="16KiB")
    return tmp_path / "source"


def columns(size):
    return {"*": Mesh(tp=size).split("tp", 1)}


def times_read(reads):
    nbytes = sum(size for key, size in reads if "/parameter." in key and "/c." in key)
    return nbytes / sum(array.nbytes for array in STATE.values())


def assert_whole(path):
    anyshard.verify(path)
    for name, array in STATE.items():
        assert_same(anyshard.open(path).read(name), array)


@pytest.mark.parametrize(
    ("layout", "options", "most"),
    [
        (columns(8), {}, 1.1),
        (columns(7), {"compression": "zstd"}, 1.3),  # The shards differ in size.
        (columns(8), {"max_memory": "1MiB"}, 1.2),
        (columns(32), {}, 2.2),  # two groups
        ({"*": Mesh(dp=3, tp=8).split("tp", 1).split("dp", 0)}, {}, 1.5),
    ],
)
def test_rows_become_columns(source, path, monkeypatch, layout, options, most):
    reads, reports = record_reads(monkeypatch), []
    progress = lambda *now: reports.append(now)  # noqa: E731
    anyshard.reshard(source, path, layout=layout, progress=progress, **SMALL | options)
    assert 1 <= times_read(reads) < most
    assert reports[-1][0] == reports[-1][1]
    assert_whole(path)


def test_through_a_transform(source, path, monkeypatch):
    reads, rename = record_reads(monkeypatch), {"rename": "a", "to": "c"}
    anyshard.reshard(source, path, layout=columns(8), transform=rename, **SMALL)
    assert times_read(reads) < 1.1
    assert_same(anyshard.open(path).read("c"), STATE["a"])


def test_only_the_start_of_a_large_tensor_is_planned_ahead(source, path, monkeypatch):
    monkeypatch.setattr(shared_chunks, "BATCH_BYTES", 2**16)
    reads, planned, plan = record_reads(monkeypatch), [], shared_chunks._bytes_read
    monkeypatch.setattr(shared_chunks, "_bytes_read", lambda p: planned.append(plan(p)) or plan(p))
    anyshard.reshard(source, path, layout=columns(8), **SMALL)
    assert 0 < max(planned) < STATE["a"].nbytes / 8
    assert times_read(reads) < 1.1


def test_a_worker_reads_once_for_its_share(source, path, monkeypatch):
    reads = record_reads(monkeypatch)
    for number in range(2):
        anyshard.reshard(source, path, layout=columns(8), worker=(number, 2), **SMALL)
    assert times_read(reads) < 2.2
    assert_whole(path)


def test_a_rival_that_saves_some_of_a_group_first(source, path, monkeypatch):
    create, reshard = LocalStore.create, anyshard.reshard

    def after_a_rival(store, key, data):
        if key.endswith("rank-00000/zarr.json"):
            monkeypatch.setattr(LocalStore, "create", create)
            reshard(source, path, layout=columns(8), worker=(1, 4), **SMALL)
        return create(store, key, data)

    monkeypatch.setattr(LocalStore, "create", after_a_rival)
    reshard(source, path, layout=columns(8), worker=(0, 1), **SMALL)
    assert len(list(path.glob("*/rank-*/index.*"))) == 8
    assert_whole(path)


def test_large_parts_that_share_nothing_are_finished_one_by_one(source, path, monkeypatch):
    monkeypatch.setattr(rewrite, "_LARGE_PART_BYTES", 1)
    finished = set()

    def progress(*_):
        finished.add(len(list(path.glob("*/rank-*/zarr.json"))))

    anyshard.reshard(source, path, world_size=2, progress=progress, **SMALL)
    assert finished == {0, 1}
    assert_whole(path)


def test_the_file_that_fails_is_named_and_nothing_is_left(source, path, monkeypatch):
    failing, write_all, open_file = set(), files.write_all, os.open

    def watched(name, *arguments):
        descriptor = open_file(name, *arguments)
        is_chosen = "rank-00002/parameter" in str(name) and "/c." in str(name)
        (failing.add if is_chosen else failing.discard)(descriptor)
        return descriptor

    def write(descriptor, buffers):
        if descriptor in failing:
            raise OSError(errno.ENOSPC, "No space left")
        write_all(descriptor, buffers)

    monkeypatch.setattr(os, "open", watched)
    monkeypatch.setattr(files, "write_all", write)
    with refused("storage", "rank-00002", "No space left"):
        anyshard.reshard(source, path, layout=columns(8), **SMALL)
    assert not path.exists()
