"""Which of a run's steps are worth keeping."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from anyshard._documents.tags import METRIC
from anyshard._errors import Code, Error
from anyshard._layout.integers import integer


@dataclass(frozen=True)
class Retention:
    last: int | None
    every: int | None
    best: int | None
    best_mode: str

    @classmethod
    def of(cls, last: int | None, every: int | None, best: int | None, best_mode: str) -> Retention:
        last, every, best = (
            None if value is None else count(value, f"keep_{name}", 1)
            for name, value in {"last": last, "every": every, "best": best}.items()
        )
        if best_mode not in ("min", "max"):
            raise Error(Code.INVALID_ARGUMENT, f"best_mode is 'min' or 'max', not {best_mode!r}")
        if last is None and best is not None:
            last = 1  # A resume needs the latest, however bad it is.
        if every is not None and last is None:
            raise Error(Code.INVALID_ARGUMENT, "keep_every needs keep_last, or all steps are kept")
        return cls(last, every, best, best_mode)

    def is_periodic(self, step: int) -> bool:
        return bool(self.every and step % self.every == 0)

    def ranked(self, metrics: Mapping[int, float]) -> list[int]:
        """The best first, and of equals the earlier. NaN has no place among them."""
        sign = 1 if self.best_mode == "min" else -1
        steps = (step for step, metric in metrics.items() if not math.isnan(metric))
        return sorted(steps, key=lambda step: (sign * metrics[step], step))


def metric_values(metric: Any) -> dict[str, float]:
    """The shared values that record it. Being in the commit, it goes wherever the step does."""
    if metric is None:
        return {}
    try:
        if not isinstance(metric, str | bytes):
            return {METRIC: float(metric.item() if hasattr(metric, "item") else metric)}
    except (TypeError, ValueError, RuntimeError):
        pass
    raise Error(Code.INVALID_ARGUMENT, f"metric must be one number, not {metric!r}")


def count(value: int, what: str, least: int) -> int:
    return integer(value, what, least=least, code=Code.INVALID_ARGUMENT)
