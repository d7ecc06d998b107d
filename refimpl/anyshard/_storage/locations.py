"""From what a user typed to a Store."""

from __future__ import annotations

import os
import posixpath
import re
from typing import Any, Protocol

from anyshard._errors import Code, Error
from anyshard._storage.files import storage_errors
from anyshard._storage.local import LocalStore
from anyshard._storage.store import UPLOAD_BYTES, Store, bound


class OwnStore(Protocol):
    """obstore's S3Store, GCSStore or AzureStore, whose prefix is the path."""

    @property
    def retry_config(self) -> Any: ...


Location = str | os.PathLike[str] | OwnStore

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_CLOUD_URL = re.compile(r"((?:s3|gs|az)://[A-Za-z0-9$][A-Za-z0-9._-]*)(?:/([^\x00-\x1f\x7f]*))?")
_FOLDED_URL = re.compile(r"(s3|gs|az):/[^/]")  # what pathlib makes of one


def is_url(location: Location) -> bool:
    return isinstance(location, str) and bool(_URL.match(location))


def local_path(location: Location) -> str:
    """An absolute path, so that a later change of directory does not move it."""
    path = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(path, str) or not path or "\0" in path:
        raise Error(Code.INVALID_ARGUMENT, f"{location!r} is not a path")
    if is_url(path):
        raise Error(Code.INVALID_ARGUMENT, "only local paths are supported here", file=path)
    if _FOLDED_URL.match(path):
        cause = "this looks like a URL that lost a slash in a pathlib.Path; pass it as a str"
        raise Error(Code.INVALID_ARGUMENT, cause, file=path)
    path = os.path.expanduser(path)
    if not os.path.isabs(path):
        with storage_errors(path, "find the working directory for"):
            path = os.path.join(os.getcwd(), path)
    return path.rstrip("/") or "/"


def open_store(
    location: Location, *, fsync: bool = True, upload_bytes: int = UPLOAD_BYTES
) -> Store:
    if type(location).__module__.startswith("obstore"):
        from anyshard._storage.connection import url_of

        location = url_of(location)
    if not is_url(location):
        return LocalStore(local_path(location), fsync=fsync)
    bucket, prefix = _split(str(location))
    try:
        from anyshard._storage.cloud import CloudStore
    except ModuleNotFoundError as error:
        cause = "object stores need obstore: pip install 'anyshard[cloud]'"
        raise Error(Code.STORAGE, cause, file=str(location)) from error
    return CloudStore(bucket, prefix, getattr(location, "own", None), upload_bytes)


def relative_locator(start: Store, target: Store) -> str | None:
    """How a checkpoint in `start` names its base in `target`, if a relative path can."""
    (bucket, here), (other_bucket, there) = _place(start), _place(target)
    is_near = (bucket, start.server) == (other_bucket, target.server)
    return posixpath.relpath(there, here) if is_near else None


def follow_locator(start: Store, locator: str) -> str:
    """Whatever the locator says, the result is on the same file system or in the same bucket."""
    bucket, here = _place(start)
    place = bucket + posixpath.normpath(posixpath.join(here, locator))
    return bound(place, getattr(start.location, "own", None))


def _place(store: Store) -> tuple[str, str]:
    """The bucket, or nothing for a local store, and the absolute path."""
    if not is_url(store.location):
        return "", os.path.realpath(store.location)
    bucket, prefix = _split(store.location)
    return bucket, f"/{prefix}"


def _split(url: str) -> tuple[str, str]:
    match = _CLOUD_URL.fullmatch(url)
    if not match:
        cause = "a URL must be s3://, gs:// or az://, then a bucket, then a path"
        raise Error(Code.INVALID_ARGUMENT, cause, file=url)
    return match[1], posixpath.normpath("/" + (match[2] or "").lstrip("/")).strip("/")
