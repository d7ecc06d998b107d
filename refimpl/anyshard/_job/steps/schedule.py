"""When to save: after some minutes, or on a signal, at a step that all ranks agree on.

The ranks count their calls, and each call has one verdict: that of the first rank to propose one.
So no rank waits for another, however far ahead it is. A rank that has had a signal proposes a save
for its own call. If a faster rank has passed that already, it proposes one for later calls until it
finds one that no rank has reached.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from enum import IntEnum
from numbers import Real

from anyshard._errors import Code, Error, list_some, log
from anyshard._job.steps.signals import SignalWatch, signals_in
from anyshard._job.team import Team

_KEPT_VERDICTS = 64  # They leave the store in batches of this many.


class _Verdict(IntEnum):
    GO_ON = 0
    SAVE = 1
    STOP = 2


class SaveSchedule:
    def __init__(
        self, minutes: float | None, save_on: int | Iterable[int], stop_on: int | Iterable[int]
    ) -> None:
        if minutes is not None and not (isinstance(minutes, Real) and float(minutes) > 0):
            cause = f"save_minutes must be a number above 0, not {minutes!r}"
            raise Error(Code.INVALID_ARGUMENT, cause)
        self._interval = math.inf if minutes is None else 60 * float(minutes)
        self._wishes = dict.fromkeys(signals_in(save_on, "save_on"), _Verdict.SAVE)
        self._wishes |= dict.fromkeys(signals_in(stop_on, "stop_on"), _Verdict.STOP)
        self._is_set = minutes is not None or bool(self._wishes)
        self._team: Team | None = None
        self._calls = 0
        self.should_stop = False
        self.restart_clock()
        self._signals = SignalWatch(self._wishes)

    def restart_clock(self) -> None:
        self._due = time.monotonic() + self._interval

    def should_save(self, new_team: Callable[[], Team]) -> bool:
        if not self._is_set:
            cause = "should_save needs a manager with save_minutes, save_on or stop_on"
            raise Error(Code.INVALID_ARGUMENT, cause)
        team = self._team = self._team or new_team()
        call, self._calls = self._calls, self._calls + 1
        received = self._signals.take()
        wish = max((self._wishes[each] for each in received), default=_Verdict.GO_ON)
        # A rank that is behind leaves the clock to the one ahead, or both would ask for a save.
        verdict = team.propose(call, max(wish, _Verdict(time.monotonic() >= self._due)))
        ahead = 1
        while verdict < wish and team.propose(call + ahead, wish) < wish:
            ahead *= 2  # This overtakes ranks whose steps are as quick as a proposal.
        if self._calls % _KEPT_VERDICTS == 0:
            team.forget(range(self._calls - _KEPT_VERDICTS, self._calls))
        if received:
            log.warning("%s received: saving", list_some(each.name for each in received))
        if verdict:
            self.restart_clock()
        self.should_stop |= verdict == _Verdict.STOP
        return bool(verdict)

    def close(self) -> None:
        self._signals.close()
        if (late := self._signals.take()) and not self.should_stop:
            names = list_some(each.name for each in late)
            log.warning("%s came after the last call of should_save, and led to no save", names)
        if self._team is not None:  # The first rank may host the store that slower ones still ask.
            self._team.leave()
