"""On a network file system each metadata call waits for a server, so several go at once."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar

from anyshard._threads import map_threads

Answer = TypeVar("Answer")

NETWORK_LOOKUPS = 16

_TABLE = "/proc/self/mounts"
_TABLE_SECONDS = 60
_NETWORK_KINDS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "weka", "panfs", "fuse")
_SLOW_SECONDS, _SLOW_CALLS = 0.001, 2


def is_on_network(path: str) -> bool:
    """False where the kernel does not say, as on macOS."""
    mounts = _mounts(_TABLE, int(time.monotonic() / _TABLE_SECONDS))
    if not any(mounts.values()):
        return False
    path = os.path.realpath(path)
    while path not in mounts and path != "/":
        path = os.path.dirname(path)
    return mounts.get(path, False)


def look_up(call: Callable[[str], Answer], keys: Sequence[str], at_once: int) -> list[Answer]:
    """Threads only slow down quick calls, so those go one by one unless they prove to wait."""
    answers: list[Answer] = []
    slow = 0
    while at_once == 1 and slow < _SLOW_CALLS and len(answers) < len(keys):
        start = time.perf_counter()
        answers.append(call(keys[len(answers)]))
        slow = slow + 1 if time.perf_counter() - start > _SLOW_SECONDS else 0
    rest = keys[len(answers) :]
    return answers + map_threads(call, rest, NETWORK_LOOKUPS) if rest else answers


@lru_cache(maxsize=1)
def _mounts(table: str, _minute: int) -> dict[str, bool]:
    """Whether each mount point is of a network file system."""
    mounts = {}
    with suppress(OSError), open(table, errors="surrogateescape") as lines:
        for _, place, kind, *_ in map(str.split, lines):
            is_network = kind.startswith(_NETWORK_KINDS) and not place.startswith(("/sys", "/proc"))
            mounts[place.replace("\\040", " ")] = is_network
    return mounts
