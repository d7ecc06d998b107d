"""Signs that a manager was given the wrong folder, and that a resume would miss work."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from anyshard._documents import keys
from anyshard._errors import Code, Error, list_some
from anyshard._job.steps.survey import STEP_FOLDER
from anyshard._storage.locations import follow_locator, is_url, open_store
from anyshard._storage.store import Store

_NUMBERED = re.compile(
    r"(?:global.?step|step|iter|checkpoint|ckpt|epoch)[-_=. ]?([0-9]+)(?:\.(?:pt|pth|ckpt|bin))?",
    re.IGNORECASE,
)
_FILE = re.compile(
    r"zarr\.json|\.metadata|_(CHECKPOINT_)?METADATA|pytorch_model.*"
    r"|.*\.(pt|pth|ckpt|safetensors|distcp)"
)
_UNEXPANDED = re.compile(r"\$\w|\$\{|\{\w*\}|(^|/)None(/|$)|/~/|\s$")
_MOST_OPENED = 64


def check_reachable(store: Store) -> None:
    """A link that leads nowhere is a disk that is not mounted, and not a new run."""
    path = store.location
    while not is_url(path) and not os.path.exists(path):
        if os.path.islink(path):
            cause = f"it is a link to {os.readlink(path)}, which is not there"
            raise Error(Code.NOT_FOUND, cause, file=path)
        path = os.path.dirname(path)


def doubts(store: Store, latest: int | None, abandoned: set[int]) -> Iterator[str]:
    """Each follows the folder's name in a sentence."""
    names = store.children() or [] if latest is None else store.names()
    numbers = {name: int(match[1]) for name in names if (match := _NUMBERED.fullmatch(name))}
    later = [name for name in numbers if latest is None or numbers[name] > latest]
    later = [name for name in later if numbers[name] not in abandoned]
    later.sort(key=numbers.__getitem__, reverse=True)
    if steps := list(filter(STEP_FOLDER.fullmatch, later)):
        yield f"has no anyshard commit in {list_some(steps)}"
    if misnamed := [name for name in later if name not in steps]:
        yield f"holds {list_some(misnamed, 3)}, but a step's name is step-N with no leading zeros"
    if latest is not None:
        return
    if keys.ROOT in names:
        yield "is a checkpoint itself, and not a folder of steps"
        return
    if found := _checkpoint_in(store, [name for name in names if name not in numbers]):
        yield f"has no steps, but what looks like a checkpoint at {found}"
    if _has_steps(above := follow_locator(store, "..")):
        yield f"has no steps, but {above} has"
    if mistake := _UNEXPANDED.search(store.location):
        yield f"has no steps, and {mistake[0]!r} in its path looks like a mistake"


def _checkpoint_in(store: Store, names: list[str]) -> str | None:
    """Looks in the nearest few folders."""
    waiting, opened = deque(names), 0
    while waiting:
        name = (key := waiting.popleft()).rpartition("/")[2]
        if _FILE.fullmatch(name) or _NUMBERED.fullmatch(name):
            return key
        place = store.locate(key)
        is_folder = "." not in name if is_url(place) else os.path.isdir(place) and name[0] != "."
        if is_folder and (opened := opened + 1) <= _MOST_OPENED:
            waiting += [f"{key}/{inner}" for inner in _names(place)]
    return None


def _has_steps(place: str) -> bool:
    return any(map(STEP_FOLDER.fullmatch, _names(place)))


def _names(place: str) -> list[str]:
    with suppress(Error):
        return open_store(place).names()
    return []
