"""What must not grow with the job. These count work; benchmarks/scale.py times it."""

import os
import resource

import anyshard
from anyshard import FlatBuffer, FlatShard, Mesh
from anyshard._layout.coverage import check_cover
from fuzz.runner import capped
from support.helpers import (
    arange,
    assert_same,
    files_under,
    record_reads,
    refused,
    save_ranks,
    save_rows,
)


def test_a_thousand_parameters_in_one_buffer_are_written_once_and_never_read(top, monkeypatch):
    buffer = FlatBuffer("b", Mesh(dp=2), {f"p{n}": (1000,) for n in range(1000)}, axis="dp")
    flat, written, writev = arange(2, 500_000), [], os.writev
    monkeypatch.setattr(os, "writev", lambda *call: written.append(writev(*call)) or written[-1])
    reads = record_reads(monkeypatch)
    save_ranks(top, [{"b": FlatShard(half, buffer)} for half in flat])
    assert flat.nbytes < sum(written) < 1.15 * flat.nbytes
    assert all(key.endswith("zarr.json") for key, _ in reads)
    assert len(files_under(top)) < 15
    assert_same(anyshard.open(top).read("p700"), flat.ravel()[700_000:701_000])


def test_16384_pieces_are_checked_without_a_search_over_pairs():
    rows = [(n, anyshard.Region([[(n, n + 1)], [(0, 8)]])) for n in range(16_384)]
    overlapping = [*rows[:9000], (9000, anyshard.Region([[(8999, 9001)], [(0, 8)]])), *rows[9001:]]
    with capped(seconds=5, memory=2**28):  # Their 134 million pairs would take minutes.
        check_cover((16_384, 8), rows)
        with refused("overlap", "[8999, 0]", "ranks 8999, 9000"):
            check_cover((16_384, 8), overlapping)


def test_1024_parts_with_few_open_files_and_only_the_needed_ones_read(top, monkeypatch):
    whole, limits = arange(1024, 2), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        save_rows(top / "a", {"w": whole}, 1024)
        anyshard.verify(top / "a")
        anyshard.reshard(top / "a", top / "b", world_size=1)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_same(anyshard.open(top / "b").read("w"), whole)

    reads = record_reads(monkeypatch)
    mine = anyshard.open(top / "a").read("w", layout=Mesh(dp=512).split("dp"), rank=300)
    assert_same(mine, whole[600:602])
    assert {key.split("/")[1] for key, _ in reads if "rank" in key} == {"rank-00600", "rank-00601"}
