"""A folder is one whole save, or the import says why not. Every importer gets these rules."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from anyshard._errors import Code, Error, list_some
from anyshard._formats.importing.markers import is_step_name, names_in
from anyshard._formats.importing.ranks import rank_label
from anyshard._sources.problems import malformed, report

_STATE_SUFFIXES = (
    *(".pt", ".pth", ".bin", ".pkl", ".ckpt", ".safetensors"),
    *(".ot", ".bpk", ".mpk", ".mpk.gz"),
)
# As ruda and boostr name a file until it is complete, and as a script or a download does.
_UNFINISHED = re.compile(
    r"\.(.+)\.(?:ruda-[0-9]+-[0-9]+\.tmp|tmp-[0-9]+-[0-9]+)|(.+)\.(?:tmp|part|incomplete)"
)


def check_surroundings(source: str, read: Iterable[str]) -> None:
    """Look at what lies beside the files that were read, in their folders and in `source`."""
    read, source = set(map(os.path.abspath, read)), os.path.abspath(source)
    if not os.path.isdir(source):
        return
    inside = (os.path.dirname(path) for path in read if path.startswith(source + os.sep))
    used = dict.fromkeys([source, *sorted(inside)])
    is_a_run = any(is_step_name(os.path.relpath(each, source).split(os.sep)[0]) for each in used)
    unread, unfinished = list[str](), []
    for folder in used:
        is_top = folder == source or is_step_name(os.path.basename(folder))
        for name in names_in(folder):
            if (
                (path := os.path.join(folder, name)) in read
                or path in used
                or (is_a_run and is_step_name(name))
            ):
                continue
            if found := _UNFINISHED.fullmatch(name):
                if found[1]:
                    _check_is_older(path, os.path.join(folder, found[1]), read)
                unfinished.append(os.path.relpath(path, source))
            if not is_top and os.path.isdir(path):
                continue  # It is the format's own.
            unread += (os.path.relpath(each, source) for each in _state_at(path))
    if unfinished:
        report(f"{source} holds {list_some(unfinished)}, of a save that did not finish")
    if unread:
        report(f"{source} also holds {list_some(unread)}; not imported")


def _check_is_older(path: str, target: str, read: set[str]) -> None:
    """A save that began after `target` was written may have replaced other files already."""
    is_a_save = target in read and len(read) > 1
    if is_a_save and os.lstat(path).st_mtime_ns >= os.stat(target).st_mtime_ns:
        cause = "this write was not finished, so the folder may mix two saves. If you know that the"
        raise malformed(f"{cause} other files are of one step, delete it", file=path)


def _state_at(path: str) -> list[str]:
    """What may be state, there, one level down, or in the ranks' folders of another save."""
    name = os.path.basename(path)
    if not os.path.isdir(path):
        is_dangling = os.path.islink(path) and not os.path.exists(path)
        return [path] * (is_dangling or name.endswith(_STATE_SUFFIXES))
    if name.startswith(".") or name == "lost+found":
        return []
    try:
        names = names_in(path)
    except OSError as error:
        if rank_label(name):  # Without it, the job would seem to have had fewer ranks.
            raise Error(Code.STORAGE, f"cannot read it: {error.strerror}", file=path) from None
        report(f"{path} cannot be read, and may hold a part of the save")
        return []
    if ".metadata" in names:
        return [path]
    paths = (os.path.join(path, each) for each in names)
    if not rank_label(name) and any(map(_is_rank_folder, paths)):  # It is another save.
        return [path]
    return [os.path.join(path, each) for each in names if each.endswith(_STATE_SUFFIXES)]


def _is_rank_folder(path: str) -> bool:
    with suppress(OSError):
        if rank_label(os.path.basename(path)):
            return any(name.endswith(_STATE_SUFFIXES) for name in names_in(path))
    return False
