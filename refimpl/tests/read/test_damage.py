"""A damaged checkpoint gives an error that names the tensor and the file."""

import numpy as np
import pytest

import anyshard
from anyshard._storage.codecs import crc32c, joined_crc
from support.helpers import (
    arange,
    assert_same,
    data_files,
    random_bits,
    refused,
    rewrite,
    rewrite_manifest,
    save_rows,
)

TENSORS = {"a": arange(64), "b": arange(64) + 100}


def flip(file, at=5):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def swap_chunks(file):
    data = file.read_bytes()
    file.write_bytes(data[68:136] + data[:68] + data[136:])


@pytest.fixture
def saved(path):
    save_rows(path, TENSORS, 2, chunk_bytes=64, object_bytes=128)  # One object for each piece.
    return path


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (flip, "corrupt"),
        (lambda file: flip(file, -10), "corrupt"),
        (swap_chunks, "corrupt"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "corrupt"),
        (lambda file: file.write_bytes(b""), "corrupt"),
        (lambda file: file.write_bytes(file.with_name("c.1").read_bytes()), "corrupt"),
        (lambda file: file.unlink(), "missing_object"),
    ],
    ids=["bit", "shard index", "swapped chunks", "truncated", "empty", "other object", "deleted"],
)
def test_damaged_data(saved, damage, code):
    file = data_files(saved, rank=1)[0]
    damage(file)
    checkpoint = anyshard.open(saved)
    with refused(code, "tensor 'a'", file) as caught:
        checkpoint.load_into({"a": np.zeros(64, np.int32)}, partial=True)
    assert caught.value.touched == ("a",)
    assert_same(checkpoint.read("b"), TENSORS["b"])
    anyshard.validate(saved)
    with refused(code, file) as caught:
        anyshard.verify(saved)
    assert [problem.tensor for problem in caught.value.problems] == ["a"]


@pytest.mark.parametrize(
    "pattern",
    ["rank-00001/zarr.json", "rank-00001/index.*/c.0", "rank-00001/parameter.*/zarr.json"],
)
def test_damaged_documents_fail_before_any_array_changes(saved, pattern):
    (file,) = saved.glob(f"*/{pattern}")
    flip(file)
    target = np.zeros(64, np.int32)
    with refused("corrupt", "tensor 'b'", file):
        anyshard.open(saved).load_into({"b": target}, partial=True)
    assert not target.any()
    with refused("corrupt", file) as caught:
        anyshard.validate(saved)
    assert [problem.tensor for problem in caught.value.problems] == ["a", "b"]


def test_checking_can_be_turned_off_for_data_alone(saved):
    flip(data_files(saved)[0], at=0)
    assert anyshard.open(saved, verify=False).read("a")[0] == 1
    flip(next(saved.glob("*/zarr.json")))
    with refused("corrupt"):
        anyshard.open(saved, verify=False)


def test_a_manifest_that_contradicts_the_index(saved):
    rewrite_manifest(saved, lambda body: body["layouts"][0]["steps"][0].update(rule=[31, 33]))
    with refused("invalid_document", "tensor 'a'", "index"):
        anyshard.open(saved).read("a")


def test_versions_and_features(saved):
    rewrite(saved / "zarr.json", lambda root: root.update(version="1.7", novelty=1))
    assert_same(anyshard.open(saved).read("a"), TENSORS["a"])
    rewrite(saved / "zarr.json", lambda root: root.update(features=["sparse"]))
    with refused("unsupported_feature", "'sparse'"):
        anyshard.open(saved)
    rewrite(saved / "zarr.json", lambda root: root.update(version="2.0"))
    with refused("unsupported_version", "2.0", "1.1"):
        anyshard.open(saved)


def test_paths_that_are_no_checkpoint(saved):
    with refused("not_found", "elsewhere"):
        anyshard.open(saved / "elsewhere")
    with refused("not_a_checkpoint", "no zarr.json"):
        anyshard.open(saved.parent)
    with refused("not_a_checkpoint", "it is a file"):
        anyshard.open(saved / "zarr.json")
    with refused("not_a_checkpoint", "folder above"):
        anyshard.open(saved / anyshard.open(saved).id)


@pytest.mark.parametrize("chunk_bytes", [1, 7, 4096])
def test_chunk_crcs_join_into_the_crc_of_the_whole(chunk_bytes):
    chunks = [row.data for row in random_bits((9, chunk_bytes), "uint8")]
    assert joined_crc([crc32c([chunk]) for chunk in chunks], chunk_bytes) == crc32c(chunks)
    assert crc32c([memoryview(b"1234"), memoryview(b"56789")]) == 0xE3069283
