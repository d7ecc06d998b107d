"""Background saves of state that is on the GPU."""

import anyshard
from support.helpers import arange, assert_same


def test_an_async_save_keeps_the_values_of_its_call(gpu, path):
    whole = arange(1500, 2000)
    state = {"w": gpu.put(whole), "t": gpu.put(whole[:9]).T}
    pending = anyshard.AsyncSaver().save(path, state, fsync=False, threads=1)
    anyshard.load_arrays(state, {"w": -whole, "t": gpu.put(-whole[:9].T)})
    pending.wait()
    assert_same(gpu.get(state["w"]), -whole)
    assert_same(gpu.get(state["t"]), -whole[:9].T)
    anyshard.open(path).load_into(state, atomic=True)
    assert_same(gpu.get(state["w"]), whole)
    assert_same(gpu.get(state["t"]), whole[:9].T)
