"""Compare stretches of other tools' files, which keep replicas without checking them."""

from __future__ import annotations

from anyshard._storage import files

_WINDOW = 2**17


def same_bytes(first: tuple[str, int], second: tuple[str, int], nbytes: int) -> bool:
    """Whether `nbytes` from two (path, offset) places are equal."""
    for done in range(0, nbytes, _WINDOW):
        ours, theirs = (bytearray(min(_WINDOW, nbytes - done)) for _ in range(2))
        files.read_into(first[0], first[1] + done, [memoryview(ours)])
        files.read_into(second[0], second[1] + done, [memoryview(theirs)])
        if ours != theirs:
            return False
    return True
