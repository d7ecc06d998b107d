"""A finished call holds none of the caller's arrays, even before a garbage collection."""

import gc
import weakref

import numpy as np

import anyshard


def test_a_save_and_a_load_let_go_of_their_arrays(path):
    state = {"w": np.ones(4)}
    array = weakref.ref(state["w"])
    gc.disable()
    try:
        anyshard.save(path, state, fsync=False)
        anyshard.open(path).load_into(state)
        del state
        assert array() is None
    finally:
        gc.enable()
