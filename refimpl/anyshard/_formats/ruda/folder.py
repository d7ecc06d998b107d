"""Find ruda's files, and tell from its structure which record each holds: nothing in it says."""

from __future__ import annotations

import gzip
import os
import re
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Callable
from typing import Any

from anyshard._documents.envelope import invalid
from anyshard._formats.ruda import models, optimizers
from anyshard._formats.ruda.record import Record
from anyshard._formats.ruda.wire import read_tree
from anyshard._sources.problems import as_source, report, unsupported
from anyshard._storage.files import opened, storage_errors

_SUFFIXES = (".mpk", ".mpk.gz")
RANK_IN_NAME = re.compile(r"(?<![a-z])rank[-_.]?([0-9]{1,7})(?![0-9])", re.IGNORECASE)

_OTHER_RECORDERS = {
    ".bin": "BinFileRecorder",
    ".bin.gz": "BinGzFileRecorder",
    ".json": "PrettyJsonFileRecorder",
    ".json.gz": "JsonGzFileRecorder",
}
_GZIP = b"\x1f\x8b"


class Spool:
    """Room for decompressed files, which lasts as long as this object does."""

    def __init__(self) -> None:
        self._folder: str | None = None

    def decompressed(self, path: str) -> str:
        with storage_errors(tempfile.gettempdir(), "write"):
            if self._folder is None:
                self._folder = tempfile.mkdtemp(prefix="anyshard-ruda-")
                weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
            descriptor, copy = tempfile.mkstemp(dir=self._folder)
            try:
                with open(descriptor, "wb") as target, gzip.open(path) as source:
                    shutil.copyfileobj(source, target)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise invalid(f"its gzip stream is damaged: {error}") from None
        return copy


def record_files(path: str) -> list[str]:
    """The files of any of ruda's recorders at `path`, in it, or in its folders."""
    if not os.path.isdir(path):
        return [path] if _is_record(path) else []
    found = []
    for entry in _visible(path):
        found += _visible(entry) if os.path.isdir(entry) else [entry]
    return [file for file in found if _is_record(file)]


def read_record(path: str, spool: Spool) -> Record:
    with as_source(path), storage_errors(path, "read"):
        for suffix, recorder in _OTHER_RECORDERS.items():
            if path.endswith(suffix):
                cause = f"it is from ruda's {recorder}; save it with NamedMpkFileRecorder"
                raise unsupported(cause)
        with opened(path) as (descriptor, _):
            plain = spool.decompressed(path) if os.pread(descriptor, 2, 0) == _GZIP else path
        with opened(plain) as (descriptor, size), open(descriptor, "rb", closefd=False) as file:
            tree = read_tree(file, plain, size)
        match tree:
            case {"metadata": {"float": precision}, "item": item}:
                record = _parser_of(item)(item)
            case _:
                raise invalid("it is not a ruda record: a map of 'metadata' and 'item'")
    if precision == "f16" and any(
        held.payload.dtype.itemsize == 2 and held.dtype != held.payload.dtype
        for slots in record.tensors.values()
        for held in slots.values()
    ):
        report("ruda recorded it at half precision, which has rounded it")
    record.path = path
    return record


def _visible(folder: str) -> list[str]:
    """Hidden names include ruda's unfinished writes."""
    try:
        names = sorted(os.listdir(folder))
    except PermissionError:  # lost+found. A rank that is missing for this reason is refused later.
        return []
    return [os.path.join(folder, name) for name in names if not name.startswith(".")]


def _is_record(path: str) -> bool:
    if not path.endswith((*_SUFFIXES, *_OTHER_RECORDERS)) or not os.path.isfile(path):
        return False
    if path.endswith(_SUFFIXES):
        return True
    try:
        with gzip.open(path) if path.endswith(".gz") else open(path, "rb") as file:
            return b"ruda_model::record::" in file.read(256)
    except (OSError, EOFError, zlib.error):
        return False


def _parser_of(item: Any) -> Callable[[Any], Record]:
    if other := _other_record(item):
        cause = f"it holds {other}, which cannot be imported; move it aside to import the rest"
        raise unsupported(cause)
    match item:
        case [int(), list()]:
            return models.parse_module
        case [int(), list(), int(), int(), _, bool(), dict()]:
            return lambda item: models.parse_module([1, [item]])
        case [int(), list(), int(), int(), int(), dict()]:
            return lambda item: models.parse_storage([1, [], [item]])
        case [int(), list(), list()]:
            return models.parse_storage
        case [int(), str(), list(), list()]:
            return models.parse_delta
        case [int(), list(), dict(), list()]:
            return optimizers.parse_elementwise
        case [int(), list(), list(), int()]:
            return optimizers.parse_grouped
        case [int(), str(), list(), list(), dict()]:
            return optimizers.parse_flat_muon
        case [int(), str(), list(), dict(), dict()]:
            return optimizers.parse_whole_muon
        case [int(), str(), list(), list(), dict(), dict()]:
            return optimizers.parse_split_muon
        case [int(), {"gradients": _}, dict(), list()]:
            return models.parse_gradients
        case [[int(), {"gradients": _}, dict(), list()], dict()]:
            return lambda item: models.parse_gradients(*item)
        case [{"gradients": list()}, dict()]:
            return models.parse_unreduced
        case dict() if all(type(each) is dict and "V1" in each for each in item.values()):
            return optimizers.parse_adaptor
        case dict() | [dict() | list() | None, *_] if any(models.params_in(item)):
            return models.parse_plain
    cause = f"it holds a scheduler's or an application's record, or a damaged one: {item!r:.120}"
    raise unsupported(cause)


def _other_record(item: Any) -> str | None:
    match item:
        case [int(), str(), int(), list(), [_, str(), *_]]:
            return "a FullyShardedExpertOwnedAdapterRecord"
        case [int(), str(), int(), list(), list()]:
            return "a FullyShardedExpertOwnedStorageRecord"
        case [int(), int(), int(), list(), list(), {"momentum": _}]:
            return "a lone MuonShardedState, with no parameter id"
        case [int(), int(), int(), list(), list(), dict()]:
            return "a Zero1Record"
        case [int(), int(), int(), list(), dict()]:
            return "a Zero2Record"
        case [int(), int(), list(), {"history_s": _}]:
            return "an LBFGSShardedState"
        case [int(), int(), int(), {"shape": _}, _, dict()]:
            return "a lone MuonFlatShardedState, with no parameter id"
        case [int(), _, {"entries": _}, _, _, {"gradients": _}, _]:
            return "a ModelStateTrainingRecord or ModelGroupTrainingRecord"
        case [_, _, _, {"gradients": _}, _]:
            return "a TrainingRecord"
        case {"source_id": _, "remaining": _}:
            return "a ConsolidatedSamplerState"
        case {"source_id": _}:
            return "a SamplerState"
        case {"entries": [] | [[int(), *_], *_]}:
            return "a ModuleDTypeRecord"
        case {"gradients": [] | [[int(), *_], *_]}:
            return "a bare gradients record, which does not say whether they are reduced"
        case {"state": dict(), "placement": list()} | [{"state": dict(), "placement": list()}, _]:
            return "an accumulation contract"
        case {"schedulers": list()}:
            return "a composed scheduler"
    return None
