"""The folder that a case runs in, and the steps that look at its files or change them."""

import fcntl
import shutil
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from anyshard_conformance.cases import unpack
from anyshard_conformance.encoder import Files
from anyshard_conformance.oracle import Json

_SECONDS_FOR_MANIFEST = 2.0
_SECONDS_LOCKED = 0.15


class CaseFolder:
    def __init__(self, files: Files) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="anyshard-conformance-"))
        self._given = files
        unpack(files, self.path)

    def take(self, step: Json) -> str | None:
        """What is wrong, if anything."""
        action, pattern = next((key, each) for key, each in step.items() if key != "to")
        if action == "kept":
            return self._first_lost(pattern)
        if action == "link":
            (self.path / pattern).parent.mkdir(parents=True, exist_ok=True)
            (self.path / pattern).symlink_to(self.path / step["to"])
            return None
        files = sorted(file for file in self.path.glob(pattern) if file.is_file())
        if action == "absent":
            return f"{files[0]} is still there" if files else None
        for file in files:
            if action == "alike" and file.read_bytes() != files[0].read_bytes():
                return f"{file} does not have the bytes of {files[0]}"
            if action == "move":
                file.replace(self.path / step["to"])
            elif action == "remove":
                file.unlink()
            elif action == "truncate":
                file.write_bytes(file.read_bytes()[:-1])
        return None if files else "there is no such file"

    def while_locked(self, step: Json, send: Callable[[], Json]) -> tuple[Json, str | None]:
        """Hold the root's lock as other commits would (WRI-8). Returns the reply, and any fault."""
        location, has_replied = self.path / step["request"]["path"], threading.Event()
        root, lock = location / "zarr.json", location / ".zarr.json.lock"
        manifest, before = location / step["request"]["save"] / "zarr.json", root.read_bytes()
        rewritten = []

        def hold(first: IO[bytes]) -> str | None:
            with first:
                for _ in range(int(_SECONDS_FOR_MANIFEST * 100)):
                    if manifest.exists() or has_replied.wait(0.01):
                        break
                has_replied.wait(_SECONDS_LOCKED)
                is_replaced = root.read_bytes() != before
                if step["while_locked"] == "rewrite" and manifest.exists() and not is_replaced:
                    rewritten.append(before + b" ")
                    root.write_bytes(rewritten[0])
                lock.unlink(missing_ok=True)
                if is_replaced:
                    return "the root was replaced while another commit held its lock"
                if rewritten:
                    return None
                second = _locked(lock)  # So whoever waits for the first then holds a removed file.
            with second:
                is_early = root.read_bytes() != before  # It took a new lock ahead of this one.
                has_replied.wait(_SECONDS_LOCKED)
                is_changed = root.read_bytes() != before
                lock.unlink(missing_ok=True)
            if is_changed and not is_early:
                return "the root was replaced under the lock of a file that had been removed"
            return None

        with ThreadPoolExecutor(1) as holder:
            # A shared lock holds back an exclusive one, and no other.
            verdict = holder.submit(hold, _locked(lock, fcntl.LOCK_SH))
            try:
                reply = send()
            finally:
                has_replied.set()
        if rewritten and (root.read_bytes() != rewritten[0] or reply["status"] == "accepted"):
            return reply, "the root changed while the commit waited for its lock, and it went on"
        return reply, verdict.result()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _first_lost(self, prefix: str) -> str | None:
        keys = [key for key in self._given if f"{key}/".startswith(f"{prefix}/")]
        for key in keys:
            if not (self.path / key).is_file():
                return f"{key} has been deleted"
            if (self.path / key).read_bytes() != self._given[key]:
                return f"{key} has been changed"
        return None if keys else "the case has no such file"


def _locked(path: Path, kind: int = fcntl.LOCK_EX) -> IO[bytes]:
    file = path.open("a+b")
    fcntl.flock(file, kind)
    return file
