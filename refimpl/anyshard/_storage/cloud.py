"""A Store in S3, Google Cloud Storage or Azure Blob Storage, through obstore.

Endpoints, credentials and time-outs come from obstore's environment variables (docs/storage.md).
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np
import obstore
from obstore import exceptions
from obstore.store import ObjectStore, from_url

from anyshard import _limits
from anyshard._errors import Code, Error, blame
from anyshard._storage.store import Append, StoredObject
from anyshard._threads import map_threads

if TYPE_CHECKING:
    from obstore import PutMode, UpdateVersion
    from obstore.store import RetryConfig

RETRIES: RetryConfig | None = None  # obstore's own: 10 within 3 minutes
_CONDITIONAL_ATTEMPTS = 5
_PART_BYTES = 8 * 2**20
_PARTS_AT_ONCE = 4  # for each object, and each thread writes one
_LIST_PAGE = 1000
_FAILURES = (exceptions.BaseError, OSError, ValueError)
_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_")
_BAD_RANGE = re.compile(r"\b(416|range)\b")  # obstore has no exception of its own for this
_MARKUP = re.compile(r"<\?xml.*?\?>|</?\w+>")


class CloudStore:
    lookups = 16

    def __init__(self, bucket: str, prefix: str) -> None:
        """`bucket` is a URL such as s3://name, and `prefix` has no slash at either end."""
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self.location = f"{bucket}/{prefix}".rstrip("/")
        settings = tuple(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
        with self._reporting("", "open"):
            self._client = _client(bucket, settings)

    def locate(self, key: str) -> str:
        return f"{self.location}/{key}" if key else self.location

    def read(self, key: str, limit: int) -> bytes:
        with self._reporting(key, "read"), blame(file=self.locate(key)):
            reply = obstore.get(self._client, self._prefix + key)
            _limits.check("the size of the file", reply.meta["size"], limit)
            return reply.bytes().to_bytes()

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview]) -> None:
        length = sum(map(len, buffers))
        if not length:
            return
        try:
            with self._reporting(key, "read"):
                reply = obstore.get_range(
                    self._client, self._prefix + key, start=offset, length=length
                )
        except Error as error:
            # A range that starts past the end is refused, and one that only ends there is cut.
            if _BAD_RANGE.search(error.cause) and self.size(key) <= offset:
                raise self._cut_short(key) from None
            raise
        data = np.frombuffer(memoryview(reply), np.uint8)
        if len(data) != length:
            raise self._cut_short(key)
        start = 0
        for buffer in buffers:  # Through NumPy, which copies without the GIL.
            np.asarray(buffer)[:] = data[start : start + len(buffer)]
            start += len(buffer)

    def size(self, key: str) -> int:
        with self._reporting(key, "read"):
            return obstore.head(self._client, self._prefix + key)["size"]

    @contextmanager
    def write(self, key: str) -> Iterator[Append]:
        """One request for a small object, and a multipart upload for a large one."""
        written = 0

        def append(buffers: Sequence[memoryview]) -> None:
            nonlocal written
            data = b"".join(buffers)
            with self._reporting(key, "write"):
                file.write(data)
            written += len(data)

        with self._reporting(key, "write"):
            file = obstore.open_writer(
                self._client,
                self._prefix + key,
                buffer_size=_PART_BYTES,
                max_concurrency=_PARTS_AT_ONCE,
            )
        yield append  # After a failure the file is not closed, so no half object appears.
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

    def children(self) -> list[str] | None:
        with self._reporting("", "list"):
            found = obstore.list_with_delimiter(self._client, self._prefix or None)
        # Some servers, such as SeaweedFS, go on listing a folder whose objects are all deleted.
        folders = found["common_prefixes"]
        in_use = compress(folders, map_threads(self._has_objects, folders, self.lookups))
        paths = [*in_use, *(each["path"] for each in found["objects"])]
        names = {path[len(self._prefix) :] for path in paths if path.startswith(self._prefix)}
        return sorted(names - {""}) or None

    def entries(self, prefix: str) -> Iterator[StoredObject]:
        with self._reporting(prefix, "list"):
            for page in obstore.list(self._client, self._prefix + prefix, chunk_size=_LIST_PAGE):
                for each in page:
                    key = each["path"][len(self._prefix) :]
                    yield StoredObject(key, each["size"], each["last_modified"].timestamp())

    def delete(self, keys: Iterable[str]) -> None:
        paths = [self._prefix + key for key in keys]
        with self._reporting("", "delete from"):
            try:
                obstore.delete(self._client, paths)
            except FileNotFoundError:  # GCS and Azure stop at an object that is already gone.
                for path in paths:
                    with suppress(FileNotFoundError):
                        obstore.delete(self._client, path)

    def remove_if_empty(self) -> None:
        """A prefix without objects does not exist."""

    def _has_objects(self, folder: str) -> bool:
        with self._reporting("", "list"):
            return any(obstore.list(self._client, folder, chunk_size=1))

    def _put_if(self, key: str, expected: bytes | None, data: bytes) -> bool:
        """Write `data` if the object holds `expected`, where None stands for no object.

        A failed request may have landed, and a refused one may have met its own earlier try, or a
        rival that then failed too. So what is stored decides, and not the reply.
        """
        failure = None
        mode: PutMode = "create"
        for attempt in range(_CONDITIONAL_ATTEMPTS + 1):
            if attempt or expected is not None:
                found, mode = self._current(key, max(len(data), len(expected or b"")))
                if found != expected:
                    return found == data
            if attempt < _CONDITIONAL_ATTEMPTS:
                time.sleep(0.02 * (2**attempt - 1))
                try:
                    with self._reporting(key, "write"):
                        obstore.put(self._client, self._prefix + key, data, mode=mode)
                    return True
                except Error as error:
                    failure = error
        assert failure is not None
        raise failure

    def _current(self, key: str, most: int) -> tuple[bytes | None, PutMode]:
        """The object (no bytes if it has over `most`), and the mode that replaces only that."""
        with self._reporting(key, "read"):
            try:
                reply = obstore.get(self._client, self._prefix + key)
            except FileNotFoundError:
                return None, "create"
            meta = reply.meta
            data = reply.bytes().to_bytes() if meta["size"] <= most else b""
        version: UpdateVersion = {"e_tag": meta["e_tag"]}
        if meta["version"] is not None:
            version["version"] = meta["version"]
        return data, version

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
            words = _MARKUP.sub(" ", str(error).partition("\n\nDebug source")[0]).split()
            cause = f"cannot {action} it: {' '.join(words):.600}"
            raise Error(Code.STORAGE, cause, file=self.locate(key)) from error

    def _cut_short(self, key: str) -> Error:
        cause = f"the file is cut short, at {self.size(key):,} bytes"
        return Error(Code.CORRUPT, cause, file=self.locate(key))


@cache
def _first_process() -> int:
    return os.getpid()


@lru_cache(maxsize=16)
def _client(bucket: str, _settings: object) -> ObjectStore:
    """Shared, with its connections and credentials, while the environment is the same."""
    return from_url(bucket, retry_config=RETRIES)
