"""Shared and per-rank values."""

import math
import random

import numpy as np
import pytest

import anyshard
from support.helpers import refused, save_ranks


def test_types_survive_two_rounds(tmp_path):
    original = {
        "milestones": {25: 1},
        "keys": {1: "a", "1": "b", (2, None): b"\0"},
        "empty": [{}, [], ()],
        "floats": (math.inf, -0.0, math.nan, 1.0),
        "big": 2**127 + 1,
    }
    values = original
    for name in ("first", "second"):
        anyshard.save(tmp_path / name, {}, values=values, rank_values=values)
        ckpt = anyshard.open(tmp_path / name)
        values = ckpt.values
        assert repr(values) == repr(ckpt.rank_values(0, 1)) == repr(original)


def test_random_number_generators_resume(path):
    python, numpy = random.Random(1), np.random.default_rng(1)
    states = {"python": python.getstate(), "numpy": numpy.bit_generator.state}
    anyshard.save(path, {}, rank_values=states)
    expected = python.random(), numpy.random()
    saved = anyshard.open(path).rank_values(0, 1)
    python.setstate(saved["python"])
    numpy.bit_generator.state = saved["numpy"]
    assert (python.random(), numpy.random()) == expected


def test_a_shared_value_must_agree(path):
    with refused("disagreement", "'epoch'"):
        save_ranks(path, [{}, {}], per_rank=[{"values": {"epoch": n}} for n in (1, 2)])


@pytest.mark.parametrize("world_size", [2, 8])
def test_data_positions_need_a_policy_after_a_resize(tmp_path, world_size):
    per_rank = [{"rank_values": {"cursor": 10 + rank}} for rank in range(4)]
    save_ranks(tmp_path / "four", [{}] * 4, per_rank=per_rank)
    anyshard.reshard(tmp_path / "four", tmp_path / "other", world_size=world_size, fsync=False)
    for name in ("four", "other"):
        ckpt, last = anyshard.open(tmp_path / name), world_size - 1
        with refused("resize_refused", "policy"):
            ckpt.rank_values(last, world_size)
        assert ckpt.rank_values(last, world_size, policy="cycle") == {"cursor": 10 + last % 4}
        assert ckpt.rank_values(last, world_size, policy="fresh") == {}
        assert [ckpt.rank_values(rank, 4)["cursor"] for rank in range(4)] == [10, 11, 12, 13]
