"""Sound files of Rust's frameworks that no importer reads. Each is refused by its name."""

from __future__ import annotations

import gzip
import os
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress

from anyshard._sources.problems import unsupported

_RECORDER = rb"(?s).*(ruda_model|burn_core)::record::"
_ENCODINGS = {  # by the end of a file's name: how it starts, and what it is
    (".bin", ".bin.gz"): (_RECORDER, "bincode, from a BinFileRecorder or BinGzFileRecorder"),
    (".json", ".json.gz"): (_RECORDER, "JSON, from a PrettyJsonFileRecorder or JsonGzFileRecorder"),
    (".bpk",): (rb"NRUB|BURN", "a Rudapack or Burnpack file"),
}


def start_of(path: str) -> bytes:
    """Unpacked, if it is gzipped. Nothing, if it cannot be read."""
    with suppress(OSError, EOFError, zlib.error):
        if os.path.isfile(path):  # A look at it is no read of the save, so it goes unwatched.
            with gzip.open(path) if path.endswith(".gz") else open(path, "rb") as file:
                return file.read(256)
    return b""


def other_encoding(path: str) -> str | None:
    for suffixes, (start, what) in _ENCODINGS.items():
        if path.endswith(suffixes) and re.match(start, start_of(path)):
            return what
    return None


def refuse_by_name(paths: Iterable[str]) -> None:
    for path in paths:
        if what := other_encoding(path):
            cause = f"it is {what}, which anyshard does not read; save it with NamedMpkFileRecorder"
            raise unsupported(f"{cause}, or its weights as safetensors", file=path)
