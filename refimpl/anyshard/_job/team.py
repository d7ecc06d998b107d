"""How the ranks of one save or load agree: small messages through a key-value store.

The store, unlike a collective, works from a background thread and with any backend, and shows
which ranks have not arrived. An operation is a series of meetings. Each meeting has one verdict,
a result or a failure, and the first to be written stands, so all ranks see the same outcome.
"""

from __future__ import annotations

import json
import secrets
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

from anyshard._errors import Code, Error, list_some

DEFAULT_TIMEOUT = 600.0
_LINGER = 5.0  # seconds for which the first rank, which may host the store, waits for the others
_LATEST_SESSION = "anyshard/session"


class KeyValueStore(Protocol):
    """What the ranks of a job share. No call waits for a key. Any may raise StoreLost."""

    def has(self, keys: list[str]) -> bool: ...

    def get(self, keys: list[str]) -> list[bytes]: ...

    def set(self, key: str, value: bytes) -> None: ...

    def create(self, key: str, value: bytes) -> bytes:
        """Set the key unless it is set, atomically, and return the value that stands."""

    def add(self, key: str, amount: int) -> int:
        """Add to a counter that starts at 0, atomically, and return the sum."""

    def delete(self, key: str) -> None: ...


class StoreLost(Exception):
    """The store does not answer."""


class CalledOff(Error):
    """The operation was called off: every rank gets this failure, and none goes on."""


@dataclass
class Membership:
    """This process's place in a group of ranks. Keep it for as long as the group lasts."""

    store: KeyValueStore
    rank: int
    size: int
    session: str | None = None
    operations: int = 0  # Counted alike on every rank, so a late one never joins a later save.


class Team:
    """One operation by the ranks of a group, or by a process that is alone."""

    def __init__(
        self, operation: str, group: Membership | None, timeout: float | timedelta = DEFAULT_TIMEOUT
    ) -> None:
        self._timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not (isinstance(self._timeout, int | float) and self._timeout > 0):
            raise Error(Code.INVALID_ARGUMENT, f"timeout must be above 0 seconds, not {timeout!r}")
        self.rank, self.size = (group.rank, group.size) if group else (0, 1)
        self.operation = operation
        self._meeting = 0
        self._ended = self.size == 1
        self._failure: CalledOff | None = None
        if group is not None and self.size > 1:
            self._store = group.store
            group.operations += 1
            with self._using_store():
                group.session = group.session or self._join()
            self._prefix = f"anyshard/{group.session}/{group.operations}"

    def meet(self, stage: str, payload: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Wait for all ranks. The last to arrive combines the payloads, and all get the result.

        Payloads and results are JSON. `stage` completes "rank 3 did not ...".
        """
        if self.size == 1:
            return combine([payload])
        key = self._key()
        with self._using_store():
            self._store.set(f"{key}/{self.rank}", _pack([self.operation, payload]))
            if self._store.add(f"{key}/arrived", 1) == self.size:
                self._announce(key, lambda: combine(self._payloads(key)))
            return self._result(key, stage, lambda: self._absent(key))

    def barrier(self, stage: str) -> None:
        self.meet(stage, None, lambda payloads: None)

    def gather(self, stage: str, payload: Any) -> list[Any]:
        """Wait for all ranks. The first gets every payload, and the others get none."""
        if self.size == 1:
            return [payload]
        key = self._key()
        self.meet(stage, payload, lambda payloads: None)
        with self._using_store():
            return [] if self.rank else self._payloads(key)

    def ask_first(self, stage: str, work: Callable[[], Any]) -> Any:
        """The first rank does `work`, and all get its result."""
        if self.size == 1:
            return work()
        with self._using_store():
            if self.rank == 0:
                self._announce(self._key(), work)
            return self._result(self._key(), stage, lambda: [0])

    def propose(self, question: int, answer: int) -> int:
        """The first answer that any rank gives to a question stands. This waits for no rank."""
        if self.size == 1:
            return answer
        with self._using_store():
            return int(self._store.create(f"{self._prefix}/answer/{question}", b"%d" % answer))

    def forget(self, questions: range) -> None:
        """This rank is done with them. The last to say so takes their answers from the store."""
        if self.size == 1:
            return
        done = f"{self._prefix}/done/{questions.start}"
        with self._using_store():
            if self._store.add(done, 1) == self.size:
                for key in (done, *(f"{self._prefix}/answer/{each}" for each in questions)):
                    self._store.delete(key)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """A failure in the block ends the operation on every rank."""
        try:
            yield
        except BaseException as error:
            if self._ended:
                raise
            earlier = None
            with suppress(StoreLost):
                earlier = self._report(error)
            self.leave(failed=True)
            if earlier is not None and isinstance(error, Error):
                raise earlier from error  # Ours may be only a consequence of it.
            raise

    def leave(self, *, failed: bool = False) -> None:
        """End the operation. The keys of a failed one stay, for any rank that comes late."""
        if self._ended:
            return
        self._ended = True
        meetings = [f"{self._prefix}/{number}" for number in range(self._meeting)]
        left = f"{self._prefix}/left"
        with suppress(StoreLost):  # The outcome is settled, and the store may be gone.
            for key in meetings if not failed else ():
                self._store.delete(f"{key}/{self.rank}")
            self._store.add(left, 1)
            linger = min(_LINGER, self._timeout)
            all_left = self.rank == 0 and self._poll(
                lambda: self._store.add(left, 0) == self.size, linger
            )
            if all_left and not failed:
                for key in (left, *meetings, *(f"{key}/arrived" for key in meetings)):
                    self._store.delete(key)

    def _join(self) -> str:
        """A name for this run of the job: after a restart, the store holds the last run's keys."""
        if self.rank == 0:
            self._store.set(_LATEST_SESSION, secrets.token_hex(8).encode())
        joined: dict[str, bool] = {}  # whether each session seen can be this run's
        name = ""

        def has_begun() -> bool:
            nonlocal name
            if not self._store.has([_LATEST_SESSION]):
                return False
            name = self._store.get([_LATEST_SESSION])[0].decode()
            key = f"anyshard/{name}"
            if name not in joined:
                is_open = not self._store.has([key])
                joined[name] = is_open and self._store.add(f"{key}/{self.rank}", 1) == 1
            if self.rank == 0 and self._store.has([f"{key}/{n}" for n in range(self.size)]):
                self._decide(key, {"result": None})
            return joined[name] and self._store.has([key])

        if not self._poll(has_begun, self._timeout) and not joined.get(name):
            raise _error_of(self._timed_out("start", [0]))
        key = f"anyshard/{name}"
        verdict = self._give_up(key, "start", lambda: self._absent(key) or [0])
        if "result" not in verdict:
            time.sleep(0 if self.rank else min(1.0, self._timeout))  # Let the others read it.
            raise _error_of(verdict)
        return name

    def _key(self) -> str:
        return f"{self._prefix}/{self._meeting}"

    def _payloads(self, key: str) -> list[Any]:
        messages = self._store.get([f"{key}/{rank}" for rank in range(self.size)])
        operations, payloads = zip(*map(_unpack, messages), strict=True)
        for rank, operation in enumerate(operations):
            if operation != operations[0]:
                cause = f"rank 0 began a {operations[0]}, but rank {rank} began a {operation}"
                raise Error(Code.DISAGREEMENT, cause)
        return list(payloads)

    def _absent(self, key: str) -> list[int]:
        return [rank for rank in range(self.size) if not self._store.has([f"{key}/{rank}"])]

    def _announce(self, key: str, work: Callable[[], Any]) -> None:
        """An Error here is a finding about the whole operation, and not this rank's fault."""
        try:
            self._decide(key, {"result": work()})
        except Error as error:
            self._decide(key, _verdict_of(error, ""))

    def _result(self, key: str, stage: str, absent: Callable[[], list[int]]) -> Any:
        if self._poll(lambda: self._store.has([key]), self._timeout):
            verdict = _unpack(self._store.get([key])[0])
        else:
            verdict = self._give_up(key, stage, absent)
        if "result" not in verdict:
            self._failure = _error_of(verdict)
            raise self._failure
        self._meeting += 1
        return verdict["result"]

    def _give_up(self, key: str, stage: str, absent: Callable[[], list[int]]) -> dict[str, Any]:
        """Unless there is a verdict. One rank asks who is absent, since that takes a call each."""
        is_first = not self._store.has([key]) and self._store.add(f"{key}/late", 1) == 1
        patience = _LINGER + self.size / 100
        is_decided = not is_first and self._poll(lambda: self._store.has([key]), patience)
        return self._decide(key, self._timed_out(stage, [] if is_decided else absent()))

    def _report(self, error: BaseException) -> CalledOff | None:
        """Fail the first meeting that has no result. Returns a failure that was there before."""
        if self._failure is not None:
            return None
        ours = _verdict_of(error, f" (on rank {self.rank})")
        while "result" in (verdict := self._decide(self._key(), ours)):
            self._meeting += 1
        return None if verdict == ours else _error_of(verdict)

    def _decide(self, key: str, verdict: dict[str, Any]) -> dict[str, Any]:
        standing: dict[str, Any] = _unpack(self._store.create(key, _pack(verdict)))
        return standing

    def _timed_out(self, stage: str, absent: list[int]) -> dict[str, Any]:
        who = f"rank {list_some(absent)}" if absent else "the last rank to arrive"
        cause = f"the {self.operation} was given up: {who} did not {stage} in {self._timeout:g} s"
        return _verdict_of(Error(Code.MISSING_RANK, cause), "")

    def _poll(self, is_done: Callable[[], bool], timeout: float) -> bool:
        """A wait in the store would hold the connection, which the training thread may need."""
        start = time.monotonic()
        while not is_done():
            waited = time.monotonic() - start
            if waited > timeout:
                return False
            time.sleep(min(max(waited / 32, 0.0002), 0.05) * max(1, self.size / 256))
        return True

    @contextmanager
    def _using_store(self) -> Iterator[None]:
        try:
            yield
        except StoreLost as error:
            cause = (
                f"the {self.operation} was given up: the process group's store does not answer,"
                f" so rank 0 or the launcher that hosts it has ended ({error})"
            )
            raise Error(Code.MISSING_RANK, cause) from error


def _verdict_of(error: BaseException, where: str) -> dict[str, Any]:
    if not isinstance(error, Error):
        error = Error(Code.MISSING_RANK, f"{type(error).__name__}: {error}")
    return {
        "code": error.code,
        "cause": error.cause + where,
        "tensor": error.tensor,
        "file": error.file,
    }


def _error_of(verdict: dict[str, Any]) -> CalledOff:
    return CalledOff(
        Code(verdict["code"]), verdict["cause"], tensor=verdict["tensor"], file=verdict["file"]
    )


def _pack(message: Any) -> bytes:
    return zlib.compress(json.dumps(message).encode(), 1)


def _unpack(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))
