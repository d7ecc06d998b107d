"""The training-state operations that go through the host, with their arrays on the GPU."""

import numpy as np

import anyshard
from anyshard import Mesh, Shard
from support.helpers import arange, assert_same, save_ranks

COLUMNS = Mesh(tp=2).pad(1, axis="tp").split("tp", 1)
WHOLE = arange(1500, 1501, dtype=np.float32)  # A rank's share takes more than one batch.
LAST = np.pad(WHOLE[:, 751:], [(0, 0), (0, 1)])


def test_whole_arrays_are_cut_on_their_device(gpu):
    whole = gpu.put(WHOLE)
    shard = anyshard.cut(whole, COLUMNS, rank=1)
    assert_same(gpu.get(shard.array), LAST)
    on_host = anyshard.squared_norm({"g": Shard(LAST, WHOLE.shape, COLUMNS)}, rank=1)
    assert anyshard.squared_norm({"g": shard}, rank=1) == on_host > 0

    target = Shard(gpu.junk(LAST.shape, LAST.dtype), layout=COLUMNS)
    anyshard.load_arrays({"m": target}, {"m": whole}, rank=1)
    assert_same(gpu.get(target.array), LAST)


def test_an_atomic_load_reduces_and_casts_into_the_gpu(gpu, path):
    details = {"role": "gradient", "parameter": "w", "reduction": "mean"}
    addend = Shard(WHOLE[None], (2, *WHOLE.shape), Mesh(dp=2).split("dp"), **details)
    save_ranks(path, [{"g": addend}] * 2)
    target = Shard(gpu.junk(LAST.shape, np.float64), layout=COLUMNS)
    anyshard.open(path).load_into({"g": target}, rank=1, reduce=True, cast=True, atomic=True)
    assert_same(gpu.get(target.array), LAST.astype(np.float64))
