"""The runner's side of the subprocess contract (spec/conformance.md)."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Self

from anyshard_conformance.oracle import Json

# From a request to its reply. A function will do in place of a process.
Implementation = Callable[[Json], Json]

FIRST_FEATURES = ("compression", "base")  # Those of version 1.0.
FEATURES = (*FIRST_FEATURES, "patch")
_STATUSES = ("accepted", "rejected", "unsupported")


class Crashed(Exception):
    """The implementation ended, or wrote something that is not a reply."""


class Hung(Exception):
    """The implementation did not reply in time."""


class Process:
    """An implementation behind a command. One process serves until it crashes or hangs."""

    def __init__(self, command: str, timeout: float = 30) -> None:
        self._arguments = shlex.split(command)
        self._timeout = timeout
        self._running: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None

    def __call__(self, request: Json) -> Json:
        process, log = self._running = self._running or self._start()
        assert process.stdin and process.stdout
        is_late = threading.Event()

        def expire() -> None:
            is_late.set()
            _kill(process)

        watchdog = threading.Timer(self._timeout, expire)
        watchdog.start()
        try:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(json.dumps(request).encode() + b"\n")
                process.stdin.flush()
            line = process.stdout.readline()
            if not line:
                process.wait()
        finally:
            watchdog.cancel()
        if (reply := _parse(line)) and not is_late.is_set():
            return reply
        log.seek(max(log.seek(0, os.SEEK_END) - 2000, 0))
        errors = log.read().decode(errors="replace").strip()
        self.close(patience=0)
        if is_late.is_set():
            raise Hung(f"no reply in {self._timeout:g} s")
        cause = f"{line[:200]!r} is not a reply" if line else _ending(process.returncode)
        raise Crashed(f"{cause}\n{errors}".strip())

    def close(self, patience: float = 2) -> None:
        if self._running is None:
            return
        (process, log), self._running = self._running, None
        with log, contextlib.suppress(BrokenPipeError), process:
            with contextlib.suppress(subprocess.TimeoutExpired, BrokenPipeError):
                process.communicate(timeout=patience)
            _kill(process)

    def _start(self) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
        log, pipe = tempfile.TemporaryFile("a+b"), subprocess.PIPE  # noqa: SIM115  (see `close`)
        # In a session of its own, so that a wrapper script's children end with it.
        process = subprocess.Popen(
            self._arguments, stdin=pipe, stdout=pipe, stderr=log, start_new_session=True
        )
        return process, log

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _parse(line: bytes) -> Json:
    with contextlib.suppress(ValueError):
        reply = json.loads(line)
        if isinstance(reply, dict) and reply.get("status") in _STATUSES:
            return reply
    return None


def _ending(status: int) -> str:
    return f"killed by signal {-status}" if status < 0 else f"exited with status {status}"


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
