"""Hold each master copy against its weight. Every importer gets this check.

It finds optimizer state that is shifted, given to the wrong parameter, or of another save. A sound
run's weights need not be their masters rounded to nearest: they may be rounded stochastically,
pruned, passed through float8, or a step behind. So only numbers that are unrelated count.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from anyshard._documents.catalog import Catalog, TensorInfo
from anyshard._documents.conventions import QUANTIZED
from anyshard._documents.tags import MASTER_SLOT
from anyshard._dtypes import Array, DType
from anyshard._errors import Code, Error, list_some, option
from anyshard._formats.importing.checksums import without_crcs
from anyshard._formats.importing.request import Request
from anyshard._layout.integers import ceil_div
from anyshard._layout.region import Region, subrange, whole
from anyshard._sources.adapted import AdaptedSource, is_float
from anyshard._sources.problems import report
from anyshard._sources.selection import Selection
from anyshard._sources.source import Read, Source

# A script's own optimizer names its slots as it likes.
_MASTER_SLOTS = {MASTER_SLOT, "master", "master_param", "master_weight", "main_param", "fp32_param"}
_WINDOW = 128
_LEAST_WINDOW = 8  # Fewer numbers cannot be called unrelated, and scripts clamp their scalars.
# Windows to share out by size, beyond the two of each tensor. Each rank of a load reads its own.
_TO_CONVERT, _TO_LOAD = 2**12, 2**8
_RATES, _USUAL_RATE = ("lr", "initial_lr", "max_lr"), 1e-3


class _MasterPair(NamedTuple):
    master: TensorInfo
    weight: TensorInfo
    step: float  # how far one step of its optimizer may move a number


def with_checked_masters(source: Source, request: Request, path: str, strays: float) -> Source:
    """A conversion is checked now. A load may want only weights, so it is when it reads state.

    Args:
        strays: the share of masters that may differ with only a warning.
    """
    catalog = source.catalog
    if not (pairs := list(_pairs(catalog))):
        return source
    if not request.needs_state:
        check = partial(_check, source, pairs, _TO_LOAD, path, strays)
        return _GuardedSource(source, catalog, catalog.tensors, [check])
    is_kept = partial((request.selection or Selection.of((), (), None, None)).keeps, catalog)
    slots = [catalog.slots[pair.master.optimizer, pair.master.parameter] for pair in pairs]
    pairs = [
        pair for pair, own in zip(pairs, slots, strict=True) if any(map(is_kept, own.values()))
    ]
    # Whoever leaves the masters out, and keeps the moments, is only warned.
    has_masters = any(is_kept(pair.master) for pair in pairs)
    _check(source, pairs, _TO_CONVERT, path, strays if has_masters else 1)
    return source


@dataclass(frozen=True)
class _GuardedSource(AdaptedSource):
    pending: list[Callable[[], None]]  # the check, until it has passed
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, repr=False)

    def read_regions(self, reads: Sequence[Read], buffer: memoryview) -> None:
        if self.pending and any(self.origins[info.name].slot for info, _ in reads):
            with self._lock:
                for check in self.pending:
                    check()
                self.pending.clear()
        self.inner.read_regions(reads, buffer)


def _pairs(catalog: Catalog) -> Iterator[_MasterPair]:
    masters = [info for info in catalog.tensors.values() if info.slot in _MASTER_SLOTS]
    step = 2 * _highest_rate(catalog) if masters else 0
    for master in masters:
        weight = catalog.find(master.parameter or "")
        if (
            weight is not None
            and weight.shape == master.shape
            and weight.size >= _LEAST_WINDOW
            and is_float(master.dtype)
            and is_float(weight.dtype)
        ):
            yield _MasterPair(master, weight, step)


def _highest_rate(catalog: Catalog) -> float:
    groups = [group for each in catalog.optimizers.values() for group in each.groups.values()]
    rates = [group.hyperparameters.get(key) for group in groups for key in _RATES]
    known = [rate for rate in rates if isinstance(rate, float) and 0 < rate < np.inf]
    return max(known, default=_USUAL_RATE)


def _check(
    source: Source, pairs: Sequence[_MasterPair], shared: int, path: str, strays: float
) -> None:
    if not (found := _misfits(source, pairs, shared)):
        return
    names, master = list_some((repr(pair.weight.name) for pair in found), 2), found[0].master
    finding = f"{len(found)} of {len(pairs)} master copies are not their weights: those of {names}"
    if len(found) > strays * len(pairs):
        cause = f"the optimizer's state is corrupt, or of another save. {finding}. For the weights"
        cause += " alone, convert it with " + option("exclude", f"{master.optimizer}/*")
        raise Error(Code.CORRUPT, cause, tensor=master.name, file=path)
    report(f"{path}: the optimizer's state may be corrupt, since {finding}")


def _misfits(source: Source, pairs: Sequence[_MasterPair], shared: int) -> list[_MasterPair]:
    total = sum(pair.weight.size for pair in pairs)

    def is_misfit(pair: _MasterPair) -> bool:
        windows = _windows(pair.weight, 2 + shared * pair.weight.size // total)
        masters = _sample(source, pair.master, windows)
        return _are_unrelated(masters, _sample(source, pair.weight, windows), pair)

    with without_crcs():
        found = list(filter(is_misfit, pairs))
    if found:
        is_misfit(found[0])  # Again with CRCs, which raise if it is a file that is damaged.
    return found


def _windows(info: TensorInfo, most: int) -> list[Region]:
    """Of equal length, spread evenly from the first element to the last."""
    length = min(info.size, _WINDOW)
    count = min(most, ceil_div(info.size, length))
    starts = [(info.size - length) * number // max(count - 1, 1) for number in range(count)]
    return [subrange(whole(info.shape), start, start + length) for start in starts]


def _sample(source: Source, info: TensorInfo, windows: Sequence[Region]) -> Array:
    rows = np.empty(len(windows) * windows[0].size, info.dtype)
    source.read_regions([(info, window) for window in windows], rows.view(np.uint8).data)
    return rows.reshape(len(windows), -1)


def _are_unrelated(masters: Array, weights: Array, pair: _MasterPair) -> bool:
    """Whether, in any row, more than a quarter of the masters are far from their weights."""
    with np.errstate(all="ignore"):
        masters, weights = masters.astype(np.float32), weights.astype(np.float32)
        if pair.weight.dtype.itemsize == 1 or QUANTIZED in pair.weight.attributes:
            # Its scales are kept elsewhere, so only the signs can be compared.
            is_near = np.sign(weights) * masters >= -pair.step
        else:
            precision = max(_precision(pair.master.dtype), _precision(pair.weight.dtype))
            spread = np.abs(weights - weights.mean(1, keepdims=True)).mean(1, keepdims=True)
            slack = 2 * precision * np.abs(weights) + spread / 4 + pair.step
            is_near = np.abs(masters - weights) <= slack
            is_near |= ~np.isfinite(slack)  # The run has diverged, or overflowed float16.
        is_far = ~is_near & np.isfinite(weights) & (weights != 0)
    return bool((4 * is_far.sum(1) > weights.shape[1]).any())


@cache
def _precision(dtype: DType) -> float:
    import ml_dtypes  # Slow to import.

    limits_of: Callable[[DType], Any] = ml_dtypes.finfo
    return float(limits_of(dtype).eps)
