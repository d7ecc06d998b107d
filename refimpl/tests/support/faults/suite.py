"""What the fault tests share. ANYSHARD_FAULTS=long makes them search far wider."""

import os

import numpy as np

import anyshard
from support.helpers import assert_same, random_bits, save_rows

LONG = os.environ.get("ANYSHARD_FAULTS") == "long"
SEED = int(os.environ.get("ANYSHARD_FAULTS_SEED", "0"))


def effort(quick, long):
    return long if LONG else quick


def tensors_of(step):
    return {
        "w": random_bits((6, 5), "float32", seed=step),
        "step": np.full(2, step, "float32"),
    }


def save_step(path, step, world_size=2, **options):
    return save_rows(path, tensors_of(step), world_size, **{"threads": 1, **options})


def step_at(path):
    """The step of the checkpoint at `path`, which must be whole, or None if none is committed."""
    if not (path / "zarr.json").exists():
        return None
    anyshard.verify(path, threads=1)
    checkpoint = anyshard.open(path, threads=1)
    step = int(checkpoint.read("step")[0])
    for name, array in tensors_of(step).items():
        assert_same(checkpoint.read(name), array)
    return step
