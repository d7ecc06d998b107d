"""The short way for many whole pieces gives what the long way does, and hides no fault."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anyshard
from anyshard._layout.region import Region
from anyshard._read.save_reader import SaveReader
from anyshard._storage.locations import open_store
from support.helpers import data_files, random_bits, refused, save_rows

# Equal shapes and sizes, so that one tensor's piece could pass for another's.
TENSORS = {
    f"t{number}": random_bits((6, 4), dtype, seed=number)
    for number, dtype in enumerate(["float32", "int32", "bfloat16", "uint8"] * 3)
}
STORED = [(0, 2), (2, 4), (4, 6)]
EVERY_PIECE = [(name, rows) for rows in STORED for name in TENSORS]


@pytest.fixture(scope="module", params=[None, "zstd"])
def saved(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("pieces") / "ckpt"
    save_rows(path, TENSORS, 3, chunk_bytes=24, object_bytes=96, compression=request.param)
    return path


def read(path, wanted):
    reader = SaveReader(open_store(path))
    reads = [(reader.catalog.tensors[n], Region([rows, (0, 4)])) for n, rows in wanted]
    buffer = bytearray(b"\xff" * len(expected(wanted)))
    reader.read_regions(reads, memoryview(buffer))
    return buffer


def expected(wanted):
    return b"".join(TENSORS[name][slice(*rows)].tobytes() for name, rows in wanted)


def test_whole_pieces_are_not_planned_one_by_one(saved, monkeypatch):
    planned, plan = [], SaveReader.plan_stored
    monkeypatch.setattr(
        SaveReader, "plan_stored", lambda self, x: planned.extend(x) or plan(self, x)
    )
    wanted = [*EVERY_PIECE, ("t0", (1, 3))]
    assert read(saved, wanted) == expected(wanted)
    assert [target.name for target in planned] == ["t0"]


@settings(max_examples=60, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from([*TENSORS]), st.sampled_from([*STORED * 3, (1, 3), (0, 1)])),
        min_size=16,
        max_size=40,
    )
)
def test_pieces_and_other_regions_in_any_order_and_repeated(saved, wanted):
    assert read(saved, wanted) == expected(wanted)


def test_inherited_pieces_come_from_the_base(saved, path):
    own = {"t0": np.zeros_like(TENSORS["t0"])}
    anyshard.save(path, own, base=saved, inherit=[*TENSORS][1:], fsync=False)
    wanted = [each for each in EVERY_PIECE if each[0] != "t0"]
    assert read(path, wanted) == expected(wanted)


def test_damage_is_named(path):
    save_rows(path, TENSORS, 3)
    file = next(each for each in data_files(path, rank=2) if "uint8" in each.parent.name)
    file.write_bytes(bytes([file.read_bytes()[0] ^ 1]) + file.read_bytes()[1:])
    with refused("corrupt", file) as caught:
        read(path, EVERY_PIECE)
    assert TENSORS[caught.value.tensor].dtype == np.uint8
