import os
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def top():
    """A folder in memory where there is one: these tests call fsync thousands of times."""
    shared_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=shared_memory, prefix="anyshard-") as folder:
        yield Path(folder)
