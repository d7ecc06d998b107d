"""Convert numbers to another dtype, and notice those that it cannot hold."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from anyshard._dtypes import Array, DType


def cast_into(target: Array, saved: Array) -> bool:
    """Whether every number was within the range of the target's dtype. Rounding does not count."""
    if not np.can_cast(saved.dtype, target.dtype, "unsafe"):  # as between some float8 types
        saved = saved.astype(np.float32)
    with np.errstate(all="ignore"):
        np.copyto(target, saved, casting="unsafe")
        if not saved.size or target.dtype.kind == "b":
            return True
        if target.dtype.kind in "iu":
            limits = np.iinfo(target.dtype)
            least, most = saved.min().item(), saved.max().item()
            return bool(limits.min - 1 < least and most < limits.max + 1)  # NaN fails both.
        if saved.dtype.kind not in "iub" and _exponent(target.dtype) >= _exponent(saved.dtype):
            return True
        return bool(np.count_nonzero(np.isfinite(target)) >= np.count_nonzero(np.isfinite(saved)))


@cache
def _exponent(dtype: DType) -> int:
    import ml_dtypes  # Slow to import.

    limits_of: Callable[[DType], Any] = ml_dtypes.finfo
    return int(limits_of(dtype).maxexp)
