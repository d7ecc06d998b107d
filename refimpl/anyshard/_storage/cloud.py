"""A Store in S3, Google Cloud Storage or Azure Blob Storage, through obstore."""

from __future__ import annotations

import mmap
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from itertools import chain, compress
from typing import TYPE_CHECKING, Any, TypeVar

import obstore
from obstore import exceptions

from anyshard import _limits
from anyshard._errors import Code, Error, blame
from anyshard._storage.buffers import joined, spread
from anyshard._storage.connection import connect
from anyshard._storage.patience import Patience, is_passing, message_of
from anyshard._storage.store import Append, StoredObject, bound, single_request_bytes
from anyshard._threads import map_threads

if TYPE_CHECKING:
    from obstore import PutMode, UpdateVersion, WritableFile
    from obstore.store import ObjectStore, RetryConfig

Reply = TypeVar("Reply")

# obstore draws each pause from up to `base` times the last, so with its own 2 they hardly grow.
RETRIES: RetryConfig = {
    "retry_timeout": timedelta(minutes=3),
    "max_retries": 1000,
    "backoff": {
        "init_backoff": timedelta(seconds=0.1),
        "max_backoff": timedelta(seconds=10),
        "base": 4,
    },
}
_CONDITIONAL_ATTEMPTS = 5
_SMALL_BYTES = 2**18  # sent in less than a time-out over any link
_LEAST_PART_BYTES = 5 * 2**20
_PARTS_AT_ONCE = 4  # for each object, and each thread writes one
_FAILURES = (exceptions.BaseError, OSError, ValueError)
_BAD_RANGE = re.compile(r"\b(416|range)\b")  # obstore has no exception of its own for this
_MARKUP = re.compile(r"<\?xml.*?\?>|</?\w+>")


class CloudStore:
    lookups = 16

    def __init__(self, bucket: str, prefix: str, own: Any, upload_bytes: int) -> None:
        """`bucket` is a URL such as s3://name, and `prefix` has no slash at either end."""
        self._prefix = f"{prefix}/" if prefix else ""
        self._own = own
        self.upload_bytes = upload_bytes
        self._part_bytes = max(upload_bytes // (_PARTS_AT_ONCE + 1), _LEAST_PART_BYTES)
        self._parts_at_once = max(upload_bytes // self._part_bytes - 1, 1)
        self.location = bound(f"{bucket}/{prefix}".rstrip("/"), own)
        with self._reporting("", "open"):
            self._connection = connect(bucket, own, RETRIES)
        self.server = self._connection.server

    def locate(self, key: str) -> str:
        return bound(f"{self.location}/{key}", self._own) if key else self.location

    def read(self, key: str, limit: int) -> bytes:
        def get(client: ObjectStore, path: str) -> bytes:
            reply = obstore.get(client, path)
            _limits.check("the size of the file", reply.meta["size"], limit)
            return reply.bytes().to_bytes()

        with blame(file=self.locate(key)):
            return self._request(key, "read", get)

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        length = sum(map(len, buffers))
        if not length:
            return
        try:
            get = partial(obstore.get_range, start=offset, length=length)
            reply = self._request(key, "read", get)
        except Error as error:
            # A range that starts past the end is refused, and one that only ends there is cut.
            if _BAD_RANGE.search(error.cause) and self.size(key) <= offset:
                raise self._cut_short(key) from None
            raise
        if len(data := memoryview(reply)) != length:
            raise self._cut_short(key)
        spread(data, buffers)

    def read_end(self, key: str, offset: int, size: int) -> memoryview | None:
        def get(client: ObjectStore, path: str) -> memoryview | None:
            reply = obstore.get(client, path, options={"range": (offset, size)})
            # The reply to a range gives the size of the whole, so no HEAD is needed.
            return memoryview(reply.bytes()) if reply.meta["size"] == size else None

        try:
            return self._request(key, "read", get)
        except Error as error:
            if _BAD_RANGE.search(error.cause) and self.size(key) != size:
                return None
            raise

    def size(self, key: str) -> int:
        return self._request(key, "read", obstore.head)["size"]

    @contextmanager
    def write(self, key: str) -> Iterator[Append]:
        """One request where that fits in memory, since an upload in parts takes three in series."""
        most = single_request_bytes(self.upload_bytes)
        # Unlike the heap of each of many threads, a mapping gives its pages back when it is freed.
        held = memoryview(mmap.mmap(-1, most, mmap.MAP_PRIVATE))
        written = 0
        file: WritableFile | None = None

        def append(buffers: Sequence[memoryview]) -> None:
            nonlocal written, held, file
            if file is None and written + sum(map(len, buffers)) <= most:
                written += len(joined(buffers, held[written:]))
                return
            with self._reporting(key, "write"):
                if file is None:
                    file = obstore.open_writer(
                        self._connection.uploader,
                        self._prefix + key,
                        buffer_size=self._part_bytes,
                        max_concurrency=self._parts_at_once,
                    )
                    file.write(held[:written])
                    held = memoryview(b"")
                file.write(data := b"".join(buffers))
                written += len(data)

        yield append  # After a failure the file is not closed, so no half object appears.
        if file is None:
            put = partial(obstore.put, file=held[:written], use_multipart=False)
            if written <= _SMALL_BYTES:
                self._request(key, "write", put)
            else:
                with self._reporting(key, "write"):
                    put(self._connection.uploader, self._prefix + key)
            return
        try:
            with self._reporting(key, "write"):
                file.close()
        except Error:
            # If the reply to a completed upload is lost, the retry finds no such upload.
            with suppress(Error):
                if self.size(key) == written:
                    return
            raise

    def create(self, key: str, data: bytes) -> bool:
        return self._put_if(key, None, data)

    def swap(self, key: str, expected: bytes, data: bytes) -> bool:
        return self._put_if(key, expected, data)

    def flush(self, others: Iterable[str] = ()) -> None:
        """An object is durable as soon as it can be seen."""

    def adopt(self, key: str) -> None:
        """As for `flush`."""

    def names(self) -> list[str]:
        return sorted({name for listed in self._top_level() for name in listed})

    def children(self) -> list[str] | None:
        folders, objects = self._top_level()
        # Some servers, such as SeaweedFS, go on listing a folder whose objects are all deleted.
        in_use = compress(folders, map_threads(self._has_objects, folders, self.lookups))
        return sorted({*in_use, *objects}) or None

    def entries(self, prefix: str) -> Iterator[StoredObject]:
        patience, seen = Patience(self._connection), set()
        with self._reporting(prefix, "list"):
            while True:
                try:
                    client, path = self._connection.client, self._prefix + prefix
                    for each in chain.from_iterable(obstore.list(client, path, chunk_size=1000)):
                        if (key := each["path"][len(self._prefix) :]) not in seen:
                            seen.add(key)
                            yield StoredObject(key, each["size"], each["last_modified"].timestamp())
                    return
                except exceptions.GenericError as error:
                    if not patience.waits_after(error):
                        raise

    def delete(self, keys: Iterable[str]) -> None:
        paths = [self._prefix + key for key in keys]

        def delete_all(client: ObjectStore, _: str) -> None:
            try:
                obstore.delete(client, paths)
            except FileNotFoundError:  # GCS and Azure stop at an object that is already gone.
                for path in paths:
                    with suppress(FileNotFoundError):
                        obstore.delete(client, path)

        self._request("", "delete from", delete_all)

    def remove_if_empty(self) -> None:
        """A prefix without objects does not exist."""

    def _top_level(self) -> tuple[list[str], list[str]]:
        """The names of the folders, and of the objects."""
        found = self._request(
            "", "list", lambda client, path: obstore.list_with_delimiter(client, path or None)
        )

        def names(paths: Iterable[str]) -> list[str]:
            inside = [path for path in paths if path.startswith(self._prefix)]
            return list(filter(None, (path[len(self._prefix) :] for path in inside)))

        return names(found["common_prefixes"]), names(each["path"] for each in found["objects"])

    def _has_objects(self, folder: str) -> bool:
        def has_any(client: ObjectStore, path: str) -> bool:
            try:
                return any(obstore.list(client, path, chunk_size=1))
            except exceptions.InvalidPathError:  # A key with two slashes in a row, say.
                return True

        return self._request(folder, "list", has_any)

    def _put_if(self, key: str, expected: bytes | None, data: bytes) -> bool:
        """Write `data` if the object holds `expected`, where None stands for no object.

        A failed request may have landed, and a refused one may have met its own earlier try, or a
        rival that then failed too. So what is stored decides, and not the reply.
        """
        patience, refusals = Patience(self._connection), 0
        mode: PutMode = "create"
        failure: Error | None = None
        while True:
            if failure or expected is not None:
                found, mode = self._current(key, max(len(data), len(expected or b"")))
                if found != expected:
                    return found == data
            if failure and not patience.waits_after(failure):
                if (refusals := refusals + 1) == _CONDITIONAL_ATTEMPTS or is_passing(failure):
                    raise failure
                time.sleep(0.02 * (2**refusals - 1))
            is_small = len(data) <= _SMALL_BYTES
            client = self._connection.client if is_small else self._connection.uploader
            try:
                with self._reporting(key, "write"):
                    obstore.put(client, self._prefix + key, data, mode=mode)
                return True
            except Error as error:
                failure = error

    def _current(self, key: str, most: int) -> tuple[bytes | None, PutMode]:
        """The object (no bytes if it has over `most`), and the mode that replaces only that."""

        def get(client: ObjectStore, path: str) -> tuple[bytes | None, PutMode]:
            try:
                reply = obstore.get(client, path)
            except FileNotFoundError:
                return None, "create"
            meta = reply.meta
            version: UpdateVersion = {"e_tag": meta["e_tag"]}
            if meta["version"] is not None:
                version["version"] = meta["version"]
            return reply.bytes().to_bytes() if meta["size"] <= most else b"", version

        return self._request(key, "read", get)

    def _request(self, key: str, action: str, send: Callable[[ObjectStore, str], Reply]) -> Reply:
        """For a request that may safely be repeated."""
        patience = Patience(self._connection)
        with self._reporting(key, action):
            while True:
                try:
                    return send(self._connection.client, self._prefix + key)
                except exceptions.GenericError as error:
                    if not patience.waits_after(error):
                        raise

    @contextmanager
    def _reporting(self, key: str, action: str) -> Iterator[None]:
        if os.getpid() != _first_process():  # obstore would wait for threads that are not there.
            cause = 'a forked process cannot use obstore once its parent has; start it with "spawn"'
            raise Error(Code.STORAGE, cause, file=self.locate(key))
        try:
            yield
        except _FAILURES as error:
            if action == "read" and isinstance(error, FileNotFoundError):  # CORE-3
                file = self.locate(key)
                raise Error(Code.MISSING_OBJECT, "the file is missing", file=file) from None
            words = _MARKUP.sub(" ", message_of(error)).split()
            cause = f"cannot {action} it: {' '.join(words):.600}"
            raise Error(Code.STORAGE, cause, file=self.locate(key)) from error

    def _cut_short(self, key: str) -> Error:
        cause = f"the file is cut short, at {self.size(key):,} bytes"
        return Error(Code.CORRUPT, cause, file=self.locate(key))


@cache
def _first_process() -> int:
    return os.getpid()
