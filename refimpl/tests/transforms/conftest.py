import numpy as np
import pytest

import anyshard
from support.helpers import arange


@pytest.fixture
def attention(path):
    """Two layers of Q, K and V for four heads in two groups, and a norm."""
    rows = {"q": 8, "k": 4, "v": 4}
    tensors = {
        f"layers.{layer}.{name}.weight": arange(count, 3) + 1000 * layer + 100 * number
        for layer in range(2)
        for number, (name, count) in enumerate(rows.items())
    }
    tensors["norm"] = np.ones(3, np.float32)
    anyshard.save(path, tensors, fsync=False)
    return tensors
