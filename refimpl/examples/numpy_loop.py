"""Async saves, pruning and resume-or-start, with no framework. Run it twice.

python numpy_loop.py run 20
python numpy_loop.py run 40
"""

import sys

import numpy as np

import anyshard


def train(directory, steps):
    """Fit a line by gradient descent with momentum."""
    weight, momentum = np.zeros(8), np.zeros(8)
    state = {
        "weight": weight,
        "momentum": anyshard.Shard(momentum, parameter="weight", slot="momentum"),
    }
    with anyshard.Manager(directory, keep_last=2, keep_every=20) as manager:
        start = manager.resume(state) or 0
        for step in range(start + 1, steps + 1):
            inputs = np.random.default_rng(step).normal(size=(32, 8))
            errors = inputs @ (weight - np.arange(8))
            momentum[:] = 0.5 * momentum + inputs.T @ errors / len(inputs)
            weight -= 0.1 * momentum
            if step % 5 == 0:
                manager.save_async(step, state)
    print(f"steps {start} to {steps}: weight {weight.round(3)}; kept {manager.steps()}")


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))
