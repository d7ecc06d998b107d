"""A checkpoint written by format 1.0 always loads. Its files are never to be regenerated."""

import shutil
from pathlib import Path

import anyshard
from helpers import arange, assert_same, refused, rewrite

FROZEN = Path(__file__).with_name("format-1.0")
VALUES = {
    "scheduler": {"milestones": {25: 1, "25": [2, (3, {})]}, "lr": [[0.1], {"a.b": {"c": None}}]},
    "step": 2**70,
}


def test_the_frozen_checkpoint_loads():
    anyshard.verify(FROZEN)
    checkpoint = anyshard.open(FROZEN)
    assert repr(dict(checkpoint.values)) == repr(VALUES)
    assert_same(checkpoint.read("layers.0/w"), arange(5, 3, dtype="bfloat16"))
    assert checkpoint.rank_values(1, 2) == {"cursor": [1, {"epoch": 3}]}


def test_a_future_major_version_is_refused_with_both_versions(path):
    shutil.copytree(FROZEN, path)
    rewrite(path / "zarr.json", lambda root: root.update(version="2.3"))
    for use in (anyshard.open, anyshard.gc, lambda at: anyshard.save(at, {}, overwrite=True)):
        with refused("unsupported_version", "2.3", "1.0"):
            use(path)
