import numpy as np

import anyshard
from anyshard._storage.locations import open_store
from support.helpers import assert_same


def test_a_manager_saves_prunes_and_resumes(url):
    frozen = np.arange(5)
    with anyshard.Manager(url, keep_last=1) as manager:
        manager.save(1, {"frozen": frozen, "w": np.array(1)})
        for step in (2, 3):
            manager.save_async(step, {"w": np.array(step)}, base=manager.path(1))
    assert open_store(url).children() == ["step-1", "step-3"]
    state = {"frozen": np.zeros_like(frozen), "w": np.array(0)}
    assert manager.resume(state) == state["w"] == 3
    assert_same(state["frozen"], frozen)
