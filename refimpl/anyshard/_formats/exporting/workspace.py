"""The hidden folder in which an export is written, and from which it is swapped into place.

Several files cannot be replaced at one stroke. So the old ones all move out before any new one
moves in, and the folders' names say how far that got:

    new             being written, and worth nothing
    new, old        the old files are moving out: put them back
    ready, old      the new files are moving in: finish that
"""

from __future__ import annotations

import os
import re
import secrets
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from anyshard._documents.envelope import sha256
from anyshard._errors import Code, Error
from anyshard._storage.files import sync_directory
from anyshard._storage.locks import locked

NEW = "new"
INSIDE = "anyshard-export"  # the label of a workspace that is in its destination

_OLD, _READY, _DONE, _LOCK = "old", "ready", "done", "lock"
# Without these, a reader takes a folder for no export at all. They leave first and arrive last.
_ENTRY = re.compile(
    r"(^|/)(zarr\.json|\.metadata|.*\.index\.json|sharding_meta\.json|model\.\w+(\.gz)?)$"
)
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def workspace(parent: str, label: str) -> Iterator[str]:
    """Locked while it is in use, which is how the next export tells a dead one from a live one."""
    path = os.path.join(parent, f".{_shortened(label)}.{secrets.token_hex(6)}.tmp")
    os.mkdir(path)
    with _emptied(path):
        os.mkdir(os.path.join(path, NEW))
        yield path


def clear_dead(parent: str, label: str) -> None:
    """Leave whole what a killed export was replacing, and remove the rest of its work."""
    for path in _workspaces(parent, label):
        try:
            with suppress(FileNotFoundError), _emptied(path):
                pass
        except BlockingIOError:
            raise Error(Code.CONFLICT, "another export is writing here", file=path) from None


def check_not_half_swapped(folder: str) -> None:
    if any(os.path.exists(os.path.join(path, _OLD)) for path in _workspaces(folder, INSIDE)):
        cause = "an export to it is replacing its files, or was killed doing so; export again"
        raise Error(Code.CONFLICT, cause, file=folder)


def swap(path: str, outgoing: Sequence[str]) -> None:
    """Replace the files `outgoing`, in the folder around the workspace, with the new ones."""
    folder = os.path.dirname(path)
    new, old, ready = (os.path.join(path, name) for name in (NEW, _OLD, _READY))
    incoming = files_in(new)
    with _signals_held():
        os.mkdir(old)
        sync_directory(path)
        sync_directory(folder)
        _move(outgoing, folder, old, entries_first=True)
        os.replace(new, ready)
        try:
            sync_directory(path)
            _move(incoming, ready, folder, entries_first=False)
        except OSError:  # Perhaps there is no room for a name. Then the old export comes back.
            arrived = [name for name in incoming if not os.path.lexists(os.path.join(ready, name))]
            _move(arrived, folder, ready, entries_first=True)
            os.replace(ready, new)
            sync_directory(path)
            raise
        _settle(path)


def files_in(folder: str) -> list[str]:
    """Relative paths."""

    def fail(error: OSError) -> None:
        raise error

    return sorted(
        os.path.relpath(os.path.join(parent, name), folder)
        for parent, _, names in os.walk(folder, onerror=fail)
        for name in names
    )


def _shortened(label: str) -> str:
    whole = os.fsencode(label)
    return label if len(whole) <= 200 else label[:30] + sha256(whole)


def _workspaces(parent: str, label: str) -> list[str]:
    ours = re.compile(rf"\.{re.escape(_shortened(label))}\.[0-9a-f]{{12}}\.tmp")
    found = []
    with suppress(OSError):
        for path in [
            os.path.join(parent, each) for each in os.listdir(parent) if ours.fullmatch(each)
        ]:
            with suppress(OSError):
                is_ours = {*os.listdir(path)} <= {NEW, _OLD, _READY, _DONE, _LOCK}
                found += [path] if is_ours and not os.path.islink(path) else []
    return found


@contextmanager
def _emptied(path: str) -> Iterator[None]:
    with ExitStack() as leaving:
        leaving.callback(_remove_if_empty, path)
        leaving.enter_context(locked(os.path.join(path, _LOCK), wait=False))
        try:
            yield
        finally:
            with _signals_held():
                _settle(path)
                with suppress(OSError):  # The next export removes what is left.
                    for name in (NEW, _READY, _DONE):
                        _remove_tree(os.path.join(path, name))


def _settle(path: str) -> None:
    """End a swap, in whichever direction the names say."""
    old, ready = os.path.join(path, _OLD), os.path.join(path, _READY)
    if os.path.exists(old):
        origin, folder = ready if os.path.exists(ready) else old, os.path.dirname(path)
        # A file that is in the way has been put there since, and is the user's.
        names = [n for n in files_in(origin) if not os.path.lexists(os.path.join(folder, n))]
        _move(names, origin, folder, entries_first=False)
        os.replace(old, os.path.join(path, _DONE))
        sync_directory(path)


def _move(names: Sequence[str], origin: str, target: str, *, entries_first: bool) -> None:
    folders = _folders_of(names)
    if absent := [each for each in folders if not os.path.isdir(os.path.join(target, each))]:
        for folder in absent:
            os.mkdir(os.path.join(target, folder))
        for folder in sorted({*map(os.path.dirname, absent)}):
            sync_directory(os.path.join(target, folder))
    for is_entry in (entries_first, not entries_first):
        some = [name for name in names if bool(_ENTRY.search(name)) == is_entry]
        for name in some:
            os.replace(os.path.join(origin, name), os.path.join(target, name))
        for folder in sorted({*map(os.path.dirname, some)}):
            sync_directory(os.path.join(target, folder))
            sync_directory(os.path.join(origin, folder))
    for folder in reversed(folders):
        _remove_if_empty(os.path.join(origin, folder))


def _folders_of(names: Iterable[str]) -> list[str]:
    folders = set()
    for name in names:
        while name := os.path.dirname(name):
            folders.add(name)
    return sorted(folders)


def _remove_tree(path: str) -> None:
    if not os.path.islink(path):
        for parent, _, names in os.walk(path, topdown=False):
            for name in names:
                os.unlink(os.path.join(parent, name))
            os.rmdir(parent)


def _remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)


@contextmanager
def _signals_held() -> Iterator[None]:
    """Deliver them after the block. Only the main thread can do that."""
    held: list[int] = []

    def deliver() -> None:
        for number in held:
            signal.raise_signal(number)

    with ExitStack() as restoring:
        restoring.callback(deliver)
        if threading.current_thread() is threading.main_thread():
            for number in _ENDING_SIGNALS:
                if (handler := signal.getsignal(number)) is not None:
                    restoring.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, _: held.append(number))
        yield
