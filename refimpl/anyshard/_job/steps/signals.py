"""Signal handlers that only take note, call the handlers before them, and can be taken away."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterable
from contextlib import suppress
from signal import Signals
from types import FrameType
from typing import Any

from anyshard._errors import Code, Error


def signals_in(given: Any, option: str) -> list[Signals]:
    numbers = list(given) if isinstance(given, Iterable) else [given]
    if any(isinstance(each, bool) or each not in list(Signals) for each in numbers):
        cause = f"{option} takes signals, such as signal.SIGTERM, not {given!r}"
        raise Error(Code.INVALID_ARGUMENT, cause)
    found = list(map(Signals, numbers))
    for each in {signal.SIGKILL, signal.SIGSTOP}.intersection(found):
        raise Error(Code.INVALID_ARGUMENT, f"no process can catch {each.name}")
    if found and threading.current_thread() is not threading.main_thread():
        raise Error(
            Code.INVALID_ARGUMENT, f"a manager with {option} must be made on the main thread"
        )
    return found


class SignalWatch:
    def __init__(self, signals: Iterable[Signals]) -> None:
        self._received: set[Signals] = set()
        self._process, self._is_closed = os.getpid(), False
        self._previous = {each: signal.getsignal(each) or signal.SIG_DFL for each in signals}
        for each in self._previous:
            signal.signal(each, self._handle)

    def take(self) -> list[Signals]:
        """Those received since the last call. A handler may run between any two lines here."""
        return [self._received.pop() for _ in range(len(self._received))]

    def close(self) -> None:
        self._is_closed = True
        with suppress(ValueError):  # Off the main thread. The handler then steps aside by itself.
            for each in self._previous:
                self._restore(each)

    def _restore(self, number: Signals) -> bool:
        """A handler that was set after ours stays, and may go on calling ours."""
        if is_ours := signal.getsignal(number) == self._handle:
            signal.signal(number, self._previous[number])
        return is_ours

    def _handle(self, received: int, frame: FrameType | None) -> None:
        number = Signals(received)
        is_forked = os.getpid() != self._process  # Its parent ends a worker with SIGTERM.
        if not (self._is_closed or (is_forked and number == signal.SIGTERM)):
            self._received.add(number)
        elif self._restore(number):
            signal.raise_signal(number)
            return
        previous = self._previous[number]
        if callable(previous) and previous is not signal.default_int_handler:
            previous(number, frame)
