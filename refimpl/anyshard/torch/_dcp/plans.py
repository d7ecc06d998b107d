"""DCP's words for a box and for a result, in ours."""

from __future__ import annotations

from functools import lru_cache
from typing import TypeVar

from torch.futures import Future

from anyshard._layout.region import Region

_T = TypeVar("_T")


@lru_cache(maxsize=4096)
def box_of(offsets: tuple[int, ...], sizes: tuple[int, ...]) -> Region:
    return Region([(start, start + size) for start, size in zip(offsets, sizes, strict=True)])


def finished(result: _T) -> Future[_T]:
    future: Future[_T] = Future()
    future.set_result(result)
    return future
