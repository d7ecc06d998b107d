"""Find the way around a run's folder: small files such as `latest`, and numbered steps."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress

from anyshard import _limits
from anyshard._documents.envelope import IS_LFS_POINTER, LFS_POINTER, Object, expect_type
from anyshard._errors import Error
from anyshard._sources.problems import as_source, malformed, report
from anyshard._storage import files
from anyshard._storage.typed_files import parse_typed_json

_MOST_BYTES = 2**24
_FROM_MACOS = re.compile(r"\._|\.DS_Store$|__MACOSX$")
_APPLE_DOUBLE = b"\0\5\26\7"
_STEP = re.compile(r"((?:global_step|step|iter|checkpoint|ckpt|epoch)[-_=]?|)([0-9]+)")


def read_text(path: str) -> str:
    """A small file that a person may have edited, in any Unicode encoding."""
    with files.opened(path) as (descriptor, size):
        if size > _MOST_BYTES:
            raise malformed(f"at {size:,} bytes it is too large for what it should be", file=path)
        data = os.pread(descriptor, size, 0)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise malformed("it is not Unicode text", file=path) from None


def read_object(path: str) -> Object:
    with as_source(path):
        data = files.read_small(path, _limits.DOCUMENT_BYTES)
        return expect_type(parse_typed_json(data), dict, "its content")


def names_in(folder: str) -> list[str]:
    """Without what macOS leaves beside each file in an archive or on another system's disk."""
    return sorted(name for name in os.listdir(folder) if not _FROM_MACOS.match(name))


def stand_in(path: str) -> str | None:
    """What the file is, if another tool has left it in the place of data."""
    with suppress(Error), files.opened(path) as (descriptor, _):
        start = os.pread(descriptor, len(LFS_POINTER), 0)
        if start == LFS_POINTER:
            return IS_LFS_POINTER
        if start.startswith(_APPLE_DOUBLE):
            return "it holds the attributes that macOS keeps beside a file, and not the file"
    return None


def read_marker(path: str) -> str:
    name = read_text(path).strip().rstrip("/")
    if not name or not is_inside(name):
        raise malformed(f"it must name a folder beside it, not {name!r:.80}", file=path)
    return name


def step_folder(marker: str, name: str) -> str:
    folder = os.path.join(os.path.dirname(marker), name)
    if not os.path.isdir(folder):
        raise malformed(f"it names the folder {name!r:.80}, which is not there", file=marker)
    return folder


def is_inside(name: str) -> bool:
    """Whether a relative path from a file can be opened, and stays in that file's folder."""
    return name.isprintable() and not os.path.isabs(name) and ".." not in name.split("/")


def is_step_name(name: str) -> bool:
    return bool(_STEP.fullmatch(name))


def newest_step(run: str, is_finished: Callable[[str], bool]) -> str | None:
    """Among folders such as `step-100` and `step-200`, the finished one with the top number."""
    steps = [
        (int(match[2]), match[1], os.path.join(run, name))
        for name in os.listdir(run)
        if (match := _STEP.fullmatch(name))
    ]
    finished = [step for step in steps if os.path.isdir(step[2]) and is_finished(step[2])]
    if len({prefix for _, prefix, _ in finished}) != 1:
        return None
    return max(finished)[2]


def chosen_step(run: str, is_finished: Callable[[str], bool]) -> str:
    """The same, saying which it is, since no file has named it. With none, it is `run`."""
    step = newest_step(run, is_finished)
    if step is not None:
        report(f"reading {step}, the newest finished step")
    return step or run
