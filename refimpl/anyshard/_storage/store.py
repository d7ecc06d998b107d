"""What the format needs from storage (spec/writers.md, "What storage provides")."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from anyshard._threads import thread_count

Append = Callable[[Sequence[memoryview]], None]


UPLOAD_BYTES = 25 * 2**20  # what one upload to a bucket holds, unless a budget says less
LEAST_UPLOAD_BYTES = 10 * 2**20  # S3's smallest part, filling while another is sent


def single_request_bytes(upload_bytes: int) -> int:
    """The largest object that goes whole. Handing it to an upload in parts takes as much again."""
    return upload_bytes // 2


class BoundUrl(str):
    """A URL that carries the caller's own obstore store, so that it is reached the same way."""

    own: Any

    @classmethod
    def of(cls, url: str, own: Any) -> BoundUrl:
        made = cls(url)
        made.own = own
        return made


def bound(url: str, own: Any) -> str:
    return url if own is None else BoundUrl.of(url, own)


class StoredObject(NamedTuple):
    key: str
    size: int
    modified: float  # or that of a folder around it, which tells of a copy that keeps files' times


class Store(Protocol):
    """The objects under one checkpoint's path. Safe to use from several threads.

    A failure is an Error that names the file: `missing_object` for one that is absent, `corrupt`
    for one that ends too soon, and `storage` for the rest.
    """

    location: str
    server: str  # tells apart two buckets of one name
    lookups: int  # how many requests are worth having in flight; 1 where there is no latency
    upload_bytes: int  # the most that one `write` holds in memory; 0 where it holds nothing

    def locate(self, key: str) -> str:
        """The path or URL of `key`, for messages."""

    def read(self, key: str, limit: int) -> bytes:
        """A whole object, which is refused if it is larger than `limit` bytes."""

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill `buffers` in order from `offset`."""

    def read_end(self, key: str, offset: int, size: int) -> memoryview | None:
        """An object from `offset` to its end, or None if it does not have `size` bytes."""

    def size(self, key: str) -> int: ...

    def write(self, key: str) -> AbstractContextManager[Append]:
        """Write an object that no one else will. Buffers are free again when append returns."""

    def create(self, key: str, data: bytes) -> bool:
        """Make an object appear whole, unless one is there. Says whether it did.

        Where the object already holds `data`, either answer may come.
        """

    def swap(self, key: str, expected: bytes, data: bytes) -> bool:
        """Replace an object atomically, if it holds `expected`. Says whether it did."""

    def flush(self, others: Iterable[str] = ()) -> None:
        """Make every change so far survive a power cut, and the creation of `others` by others."""

    def adopt(self, key: str) -> None:
        """Make the content durable of an object whose writer may have died before it did so."""

    def names(self) -> list[str]:
        """As `children`, with one request, but it may name folders that have been emptied."""

    def children(self) -> list[str] | None:
        """The names at the top level, or None if the location does not exist."""

    def entries(self, prefix: str) -> Iterator[StoredObject]:
        """Every object below the folder `prefix`. Links to folders are not followed."""

    def delete(self, keys: Iterable[str]) -> None:
        """Remove objects, and any folders that this empties. Absent ones are no fault."""

    def remove_if_empty(self) -> None:
        """Remove the location itself, if it holds nothing."""


def reading_threads(store: Store, requested: int | None) -> int:
    """By default, enough to hide the store's latency as well as to use the cores."""
    return (
        thread_count(requested) if requested is not None else max(thread_count(None), store.lookups)
    )
