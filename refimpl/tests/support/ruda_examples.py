"""Parameters and optimizer states for the ruda tests."""

import ml_dtypes  # noqa: F401  (gives NumPy the name bfloat16)
import numpy as np

import anyshard
from support.ruda_writer import Param

BIG_ID = 2**64 - 59


def numbers(shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def adam(t):
    return {"momentum": {"time": 7, "moment_1": t(), "moment_2": t(), "max_moment_2": None}}


# Each takes a function that makes the next buffer. But for Adam's, no real file has these.
STATES = {
    "adam": adam,
    "long run": lambda t: {"lr_decay": {"time": 2**63, "sum": t()}},
    "choice": lambda t: {"Right": {"Left": adam(t)}},
    "master alone": lambda t: [t(), None],
    "master among choices": lambda t: {"Left": [t(), {"Right": {"momentum": None}}]},
    "an application's": lambda t: {"history": [t(), t()], "decay": 0.5, "note": "", "more": None},
    "no tensors": lambda t: {"calls": 3},
}


def trained(number, shape, dtype="float32", algorithm="adam", **details):
    """A parameter whose buffer n is `numbers(shape, seed=n)`, counting from 1."""
    param = Param(number, numbers(shape, dtype), gradient=numbers(shape, seed=99), **details)
    working, made = "float32" if "master" in algorithm else dtype, []

    def state(cut):
        made.clear()

        def buffer():
            made.append("F32" if "master" in algorithm else param.code)
            return cut(numbers(shape, working, len(made)))

        return STATES[algorithm](buffer)

    param.state, param.buffers = state, made
    return param


def imported(source, **options):
    anyshard.import_checkpoint(source, source.with_name("imported"), fsync=False, **options)
    return anyshard.open(source.with_name("imported"))


def model(algorithm="adam"):
    """Uneven cuts, empty shards, a scalar, an id past 2^53, and state for only some."""
    return [
        trained(1, (5, 3), "bfloat16", algorithm),
        trained(123456, (1,), "float32", algorithm),
        trained(BIG_ID, (), "float16", algorithm),
        Param(2**53 + 1, numbers((7,))),
        Param(40, numbers((2, 3)), trainable=False),
    ]
