"""Keep what was worked out for each tensor of a state, since a job saves and loads it many times.

Nothing is ever invalidated. A key holds, by value, all that its result depends on, so a change
finds no entry. Neither may change once it is kept, or refer to a caller's array.
"""

from typing import Generic, NamedTuple, TypeVar

Value = TypeVar("Value")

MOST_ENTRIES = 8
MOST_BYTES = 32 * 2**20
_BYTES_PER_ITEM = 768  # about what a tensor's few small objects take


class _Kept(NamedTuple, Generic[Value]):
    key: object
    value: Value
    nbytes: int


class Memo(Generic[Value]):
    """The last few results of one kind. Keys are compared and not hashed, which costs less.

    It has no lock for a fork to leave held: its entries are replaced in one assignment, and the
    worst that threads can do to each other is to lose one.
    """

    def __init__(self) -> None:
        self._entries: tuple[_Kept[Value], ...] = ()

    def recall(self, key: object) -> Value | None:
        for entry in (entries := self._entries):
            if entry.key == key:
                self._entries = (entry, *(each for each in entries if each is not entry))
                return entry.value
        return None

    def remember(self, key: object, value: Value, items: int = 0, text_bytes: int = 0) -> None:
        """The counts say how much memory the two take. With None for a key, nothing is kept."""
        new = _Kept(key, value, items * _BYTES_PER_ITEM + text_bytes)
        if key is not None and new.nbytes <= MOST_BYTES:
            entries = [new, *(each for each in self._entries if each.key != key)][:MOST_ENTRIES]
            while sum(each.nbytes for each in entries) > MOST_BYTES:
                entries.pop()
            self._entries = tuple(entries)
