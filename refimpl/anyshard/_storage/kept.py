"""Small objects of a slow store, which one request has fetched whole for many reads."""

from __future__ import annotations

from collections import OrderedDict
from threading import Lock


class KeptObjects:
    """Those of one save that were used last. One that has been let go is read by ranges.

    Attributes:
        most_bytes: how much is kept.
    """

    def __init__(self) -> None:
        self.most_bytes = 0
        self._objects: OrderedDict[str, memoryview] = OrderedDict()
        self._nbytes = 0
        self._lock = Lock()

    def get(self, key: str) -> memoryview | None:
        with self._lock:
            if key in self._objects:
                self._objects.move_to_end(key)
            return self._objects.get(key)

    def add(self, key: str, data: memoryview) -> None:
        with self._lock:
            self._nbytes += len(data) - len(self._objects.get(key, b""))
            self._objects[key] = data
            while self._nbytes > self.most_bytes:
                self._nbytes -= len(self._objects.popitem(last=False)[1])

    def clear(self) -> None:
        with self._lock:
            self._objects, self._nbytes = OrderedDict(), 0
