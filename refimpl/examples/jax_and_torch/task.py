"""What both frameworks train: sizes, data, the learning rate, and how their weights differ."""

import numpy as np

VOCABULARY, WIDTH, HIDDEN = 64, 32, 80
WEIGHT_DECAY = 0.1

# Flax keeps a matrix as (inputs, outputs), and PyTorch the other way round.
TO_TORCH = [
    {"permute": "*.kernel", "dims": [1, 0]},
    {"rename": "*.kernel", "to": "*.weight"},
    {"rename": "embed.embedding", "to": "embed.weight"},
    {"rename": "norm.scale", "to": "norm.weight"},
]
TO_JAX = {"inverse": TO_TORCH}


def batch(step):
    """Tokens, and the token that should follow each."""
    tokens = np.random.default_rng(step).integers(VOCABULARY, size=48)
    return tokens, (5 * tokens + 3) % VOCABULARY


def learning_rate(step):
    return 0.01 * 0.97**step
