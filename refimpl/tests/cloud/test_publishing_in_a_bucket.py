import pytest

from anyshard import Follower
from anyshard._storage.locations import open_store
from support.published import Run, assert_all_same, columns_of


@pytest.mark.integration
def test_a_run_is_followed_through_patches_pruning_and_going_back(url):
    follower, options = Follower(url), {"full_every": 2, "keep_last": 1}
    state = columns_of(Run(url).zeros(), 1)
    assert follower.update(state, rank=1) is None
    for seed, steps in enumerate([(1, 2, 3, 4), (3, 4, 5)]):
        run = Run(url, seed, **options)
        for step in steps:
            run.publish(step)
            if step % 2:
                assert follower.prefetch() == step
            assert follower.update(state, rank=1) == step
            assert_all_same(state, columns_of(run.state, 1))
    assert open_store(url).children() == ["published-by-anyshard", "step-5"]
