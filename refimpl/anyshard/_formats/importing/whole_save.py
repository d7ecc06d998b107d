"""A folder is one whole save, or the import says why not. Every importer gets these rules."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from anyshard._errors import list_some
from anyshard._formats.importing.markers import is_step_name, names_in
from anyshard._formats.importing.request import TWO_SAVES
from anyshard._sources.problems import malformed, report

_STATE_SUFFIXES = (".pt", ".pth", ".bin", ".pkl", ".ckpt", ".safetensors", ".ot", ".bpk")
_STATE_SUFFIXES += (".mpk", ".mpk.gz")  # type: ignore[assignment]
# As ruda and boostr name a file until it is complete, and as a script or a download does.
_UNFINISHED = re.compile(
    r"\.(.+)\.(?:ruda-[0-9]+-[0-9]+\.tmp|tmp-[0-9]+-[0-9]+)|(.+)\.(?:tmp|part|incomplete)"
)


def check_surroundings(source: str, read: Iterable[str]) -> None:
    """Look at what lies beside the files that were read, in their folders and in `source`."""
    read = {os.path.normpath(path) for path in read}
    source = os.path.normpath(source)
    if not os.path.isdir(source):
        folder = os.path.dirname(source)
        if os.access(folder or ".", os.R_OK):
            _check_finished(folder, [n for n in names_in(folder or ".") if _target(n)], read)
        return
    inside = (os.path.dirname(path) for path in read if path.startswith(source + os.sep))
    used = dict.fromkeys([source, *sorted(inside)])
    for folder in used:
        names = [name for name in names_in(folder) if os.path.join(folder, name) not in read]
        if unfinished := _check_finished(folder, [name for name in names if _target(name)], read):
            report(f"{folder} holds {list_some(unfinished)}, of a save that did not finish")
        paths = {name: os.path.join(folder, name) for name in names}
        notes = (
            name + note for name, path in paths.items() if path not in used for note in _notes(path)
        )
        if unread := list(notes):
            report(f"{folder} also holds {list_some(unread)}; not imported")


def _target(name: str) -> str | None:
    found = _UNFINISHED.fullmatch(name)
    return found and (found[1] or found[2])


def _check_finished(folder: str, names: list[str], read: set[str]) -> list[str]:
    """A write that began after a file was saved may have replaced the other ranks' already."""
    for name in names:
        path, target = os.path.join(folder, name), os.path.join(folder, _target(name) or "")
        is_later = target in read and os.lstat(path).st_mtime_ns >= os.stat(target).st_mtime_ns
        if is_later and name.startswith(".") and len(read) > 1:
            cause = f"{TWO_SAVES}, or may: this write was not finished. If you know that the other"
            raise malformed(f"{cause} files are of one step, delete it", file=path)
    return names


def _notes(path: str) -> list[str]:
    """What to add to its name, once for each thing there that may be state."""
    name = os.path.basename(path)
    if not os.path.isdir(path):
        is_dangling = os.path.islink(path) and not os.path.exists(path)
        return [" (a link to nothing)"] if is_dangling else [""] * name.endswith(_STATE_SUFFIXES)
    try:
        names = [] if name.startswith(".") else names_in(path)
    except OSError:
        return [" (which cannot be read)"] * (name != "lost+found")
    if ".metadata" in names:
        return [""]
    return [
        f"/{each}" for each in names if each.endswith(_STATE_SUFFIXES) and not is_step_name(name)
    ]
