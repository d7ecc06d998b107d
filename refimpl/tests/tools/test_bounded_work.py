"""Memory that does not follow the source's chunks, and work that follows the answer."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import anyshard
from anyshard import Mesh, Region, Shard
from anyshard._layout.finder import Finder
from anyshard._read import save_reader
from support.helpers import (
    arange,
    assert_same,
    data_files,
    random_bits,
    record_reads,
    refused,
    save_ranks,
)

LARGE = {"a": random_bits((3001, 1001), "float32"), "b": random_bits((70_001,), "float32", 1)}


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_large_chunks_are_read_within_the_budget(path, tmp_path, monkeypatch, compression):
    anyshard.save(path, LARGE, chunk_bytes="7MiB", compression=compression, fsync=False)
    reads = record_reads(monkeypatch)
    tracemalloc.start()
    anyshard.reshard(path, tmp_path / "out", max_memory="2MiB", threads=1, fsync=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (20 if compression else 4) * 2**20  # A compressed chunk decodes only whole.
    # Once for the CRC, and once in batches of two blocks, which mostly touch three.
    assert sum(size for _, size in reads) < 3 * LARGE["a"].nbytes
    columns = {"a": Mesh(dp=3).split("dp", 1), "b": Mesh(dp=3)}
    anyshard.reshard(path, tmp_path / "columns", layout=columns, max_memory="2MiB")
    for name, array in LARGE.items():
        assert_same(anyshard.open(tmp_path / "out").read(name), array)
        assert_same(anyshard.open(tmp_path / "columns").read(name), array)


@pytest.mark.parametrize("when", ["before", "after its first check"])
def test_damage_in_a_large_chunk_is_found(path, tmp_path, when):
    anyshard.save(path, LARGE, chunk_bytes="7MiB", fsync=False)

    def damage(*_):
        with open(data_files(path)[0], "r+b") as file:
            file.seek(5 * 2**20)
            file.write(b"damage")

    if when == "before":
        damage()
    with refused("corrupt", "'a'", "c.0", "chunk 0"):
        anyshard.reshard(path, tmp_path / "out", max_memory="1MiB", progress=damage)


@pytest.mark.parametrize("dim", [0, 1])
def test_each_explicit_region_is_planned_only_for_its_neighbours(path, tmp_path, monkeypatch, dim):
    whole, count = arange(40, 40), 40
    boxes = [(slice(None),) * dim + (slice(n, n + 1),) for n in range(count)]
    save_ranks(path, [{"w": Shard(whole[box], whole.shape, region=box)} for box in boxes])
    planned, plan_copies = [], save_reader.plan_copies
    monkeypatch.setattr(save_reader, "plan_copies", lambda *a: planned.append(a) or plan_copies(*a))
    anyshard.reshard(
        path, tmp_path / "out", layout={"w": Mesh(dp=40).split("dp", dim)}, fsync=False
    )
    assert len(planned) == 2 * count  # to see whether ranks share chunks, and to read them
    assert_same(anyshard.open(tmp_path / "out").read("w"), whole)


@st.composite
def regions(draw):
    box = [tuple(sorted(draw(st.sets(st.integers(0, 6), min_size=2, max_size=2)))) for _ in "xy"]
    size = (box[0][1] - box[0][0]) * (box[1][1] - box[1][0])
    start = draw(st.integers(0, size - 1))
    flat = start, draw(st.integers(start + 1, size))
    return Region([[each] for each in box], flat), set(
        arange(6, 6)[slice(*box[0]), slice(*box[1])].ravel()[slice(*flat)].tolist()
    )


@given(st.lists(regions(), max_size=12), regions())
def test_the_finder_misses_nothing(held, wanted):
    finder = Finder((6, 6), [(region, number) for number, (region, _) in enumerate(held)])
    meeting = {number for number, (_, elements) in enumerate(held) if elements & wanted[1]}
    assert meeting <= set(finder.near(wanted[0]))
