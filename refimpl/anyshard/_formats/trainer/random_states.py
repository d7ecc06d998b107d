"""Each trainer's record of its random numbers, in the form that `anyshard.torch.RNG` loads."""

from __future__ import annotations

from typing import Any

import numpy as np

from anyshard._formats.pytorch.inert import expect
from anyshard._formats.pytorch.optimizers import inlined
from anyshard._sources.problems import malformed

RNG = "rng"

_OURS = {  # by the keys of Accelerate, Trainer and verl
    **dict.fromkeys(("random_state", "random"), "python"),
    "numpy_random_seed": "numpy",
    **dict.fromkeys(("torch_manual_seed", "cpu"), "torch"),
    "torch_cuda_manual_seed": "cuda",
}


def as_rng(saved: Any, rank: int) -> dict[str, Any]:
    state = {_OURS.get(key, key): each for key, each in expect(saved, dict, "it").items()}
    match state:
        case {"python": (version, tuple(words), gaussian), "numpy": _, "torch": _} if all(
            type(word) is int and 0 <= word < 2**32 for word in words
        ):
            state["python"] = version, np.array(words, np.uint32), gaussian
        case _:
            raise malformed("it lacks the random state of Python, NumPy or PyTorch")
    if isinstance(every := state.get("cuda"), list):  # A launcher gives a node's GPUs out in turn.
        state["cuda_devices"] = state.pop("cuda")
        state |= {"cuda": every[rank % len(every)]} if every else {}
    made: dict[str, Any] = inlined(state)
    return made
