"""Keep Python's cycle collector out of planning.

Planning makes a few small objects for each piece, and no cycles. The collector would scan them
again and again as they pile up, which makes the cost per tensor grow with the number of tensors.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """Only the call that turns the collector off turns it on again, so calls may overlap."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
