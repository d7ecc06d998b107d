"""What a property's examples come to, while Hypothesis looks for a failure and then shrinks it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anyshard_conformance.session import Failure


class OutOfTime(BaseException):
    """Ends the shrinking. Hypothesis would take an Exception for one more failure."""


class Tally:
    """Counts the examples that pass before any fails, and keeps the last failure: the smallest.

    Args:
        seconds: how long the shrinking may go on.
        found: is given the first failure, before any shrinking.
    """

    def __init__(self, seconds: float, found: Callable[[Failure], None]) -> None:
        self.passed = 0
        self.failure: Failure | None = None
        self._seconds = seconds
        self._found = found
        self._deadline = float("inf")

    def begin(self) -> None:
        if time.monotonic() >= self._deadline:
            raise OutOfTime

    def count(self) -> None:
        self.passed += self.failure is None

    def note(self, failure: Failure) -> None:
        if self.failure is None:
            self._found(failure)
            self._deadline = time.monotonic() + self._seconds
        self.failure = failure

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.note(failure)
            raise
