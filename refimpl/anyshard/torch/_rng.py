"""The process's random number generators, as one stateful object."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch


class RNG:
    """The global generators of Python, NumPy, PyTorch and the current GPU. Saved per rank."""

    def state_dict(self) -> dict[str, Any]:
        version, words, gaussian = random.getstate()
        state = {
            "python": (version, np.array(words, np.uint32), gaussian),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
        }
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            state["cuda"] = torch.cuda.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, words, gaussian = state["python"]
        random.setstate((version, tuple(words.tolist()), gaussian))
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"])


class GeneratorState:
    """Gives a torch.Generator the methods of a stateful object."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, Any]:
        return {"state": self._generator.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator.set_state(state["state"])
