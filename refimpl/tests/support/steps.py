"""A tiny run for the manager's tests."""

import os
from pathlib import Path

import numpy as np

import anyshard
from support.helpers import data_files


def state_at(step):
    return {"w": np.full(4, step)}


def save_steps(manager, *steps, **options):
    """Each is mirrored before the next is saved."""
    for step in steps:
        manager.save(step, state_at(step), fsync=False, **options)
        manager.wait()
    return manager


def resumed(manager, **options):
    """The step, and what the state then holds."""
    state = state_at(-1)
    step = manager.resume(state, **options)
    manager.wait()
    return step, int(state["w"][0])


def steps_in(place):
    return anyshard.Manager(place).steps()


def names_in(folder):
    return sorted(os.listdir(folder))


def flip_a_bit(checkpoint, rank=0):
    file = data_files(Path(checkpoint), rank)[-1]
    data = bytearray(file.read_bytes())
    data[0] ^= 1
    file.write_bytes(data)
