"""Hide a store's latency: ask side by side, and keep many requests under way in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Condition
from typing import Any, Generic, TypeVar

from anyshard._errors import Code, Error
from anyshard._storage.store import Store
from anyshard._threads import is_called_off, map_threads

Answer = TypeVar("Answer")


class Lookup(Generic[Answer]):
    """A read that is made when its answer is wanted, unless `ask_together` has made it already.

    Either way its Error comes when the answer is wanted, so faults are reported in one order.
    """

    def __init__(self, read: Callable[..., Answer], *arguments: Any) -> None:
        self._read, self._arguments = read, arguments
        self._outcome: tuple[Answer] | Error | None = None

    def ask(self) -> None:
        try:
            self._outcome = (self._read(*self._arguments),)
        except Error as error:
            self._outcome = error

    def answer(self) -> Answer:
        if isinstance(self._outcome, Error):
            raise self._outcome
        return self._outcome[0] if self._outcome else self._read(*self._arguments)


def ask_together(store: Store, lookups: Sequence[Lookup[Any]]) -> None:
    if store.lookups > 1:
        map_threads(Lookup.ask, lookups, store.lookups)


class Quota:
    """So much of something, for threads to borrow. One that is alone may have more."""

    def __init__(self, total: int) -> None:
        self._total, self._lent = total, 0
        self._changed = Condition()

    @contextmanager
    def borrowing(self, amount: int) -> Iterator[Callable[[int], None]]:
        """Waits until there is enough. Gives a function that returns all but so much early."""

        def keep(most: int) -> None:
            nonlocal amount
            with self._changed:
                self._lent -= max(amount - most, 0)
                amount = min(amount, most)
                self._changed.notify_all()

        with self._changed:
            wait_until(self._changed, lambda: not self._lent or self._lent + amount <= self._total)
            self._lent += amount
        try:
            yield keep
        finally:
            keep(0)


def wait_until(changed: Condition, is_ready: Callable[[], bool]) -> None:
    """Fails if the shared work has failed elsewhere. That failure is the one to be reported."""
    while not is_called_off():
        if changed.wait_for(is_ready, timeout=0.1) and not is_called_off():
            return
    raise Error(Code.STORAGE, "the work has failed in another thread")
