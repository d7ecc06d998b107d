"""Files that are not in the page cache are read past it, with the same results and errors."""

import errno
import os

import numpy as np
import pytest

import anyshard
from anyshard._storage import direct, files
from support.helpers import assert_same, data_files, random_bits, refused

MIB = 2**20


@pytest.fixture
def direct_reads(monkeypatch):
    """Takes every file for cold, and gains the outcome of each direct read."""
    outcomes, read = [], direct._read_directly
    monkeypatch.setattr(direct, "_is_cold", lambda *arguments: True)
    monkeypatch.setattr(
        direct, "_read_directly", lambda *a: outcomes.append(read(*a)) or outcomes[-1]
    )
    return outcomes


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "file").write_bytes(random_bits((7 * MIB + 5,), np.uint8))
    try:
        os.close(os.open(file, os.O_RDONLY | os.O_DIRECT))
    except (OSError, AttributeError):
        pytest.skip("the temporary folder has no direct reads")
    return file


@pytest.mark.parametrize("offset", [0, 4, 4095, MIB + 5])
def test_any_range_comes_into_any_buffers(file, direct_reads, offset):
    buffers = [memoryview(bytearray(n)) for n in (3, 0, 5 * MIB + 1, 4, MIB - 8)]
    files.read_into(str(file), offset, buffers, may_bypass_cache=True)
    assert direct_reads == [True]
    assert b"".join(buffers) == file.read_bytes()[offset : offset + 6 * MIB]


def test_a_file_that_ends_too_soon_is_corrupt(file, direct_reads):
    with refused("corrupt", "cut short"):
        files.read_into(str(file), 6, [memoryview(bytearray(7 * MIB))], may_bypass_cache=True)
    assert direct_reads == [False]


def test_a_load_is_checked_as_ever(file, path, direct_reads):
    anyshard.save(path, {"w": (saved := random_bits((3 * MIB + 1,), np.uint16))}, fsync=False)
    assert_same(anyshard.open(path).read("w"), saved)
    assert direct_reads
    with open(data_files(path)[0], "r+b") as stored:
        stored.write(bytes(8))
    with refused("corrupt", "'w'"):
        anyshard.open(path).read("w")


def test_a_file_system_that_refuses_is_read_in_the_usual_way(file, direct_reads, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EINVAL, "not here")

    monkeypatch.setattr(direct, "_read_directly", refuse)
    files.read_into(str(file), 1, [buffer := memoryview(bytearray(MIB))], may_bypass_cache=True)
    assert buffer == file.read_bytes()[1 : MIB + 1]


def test_what_is_in_the_cache_is_read_from_there(file):
    with open(file, "rb") as opened:
        assert not direct.read_if_cold(opened.fileno(), 0, [memoryview(bytearray(MIB))])
