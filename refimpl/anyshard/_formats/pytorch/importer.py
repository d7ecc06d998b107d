"""Import one torch.save file, or the pytorch_model*.bin files of a Hugging Face folder."""

from __future__ import annotations

import os
from typing import Any

from anyshard._formats.deepspeed.lone_file import check_a_torch_file
from anyshard._formats.huggingface.folder import check_listed, config_values, read_weight_map
from anyshard._formats.importing.file_source import FileSource
from anyshard._formats.importing.markers import names_in
from anyshard._formats.importing.request import Request
from anyshard._formats.pytorch.inert import Instance, expect
from anyshard._formats.pytorch.plain import to_plain_tree
from anyshard._formats.pytorch.saved import is_saved, read_saved
from anyshard._formats.pytorch.state_dicts import read_state
from anyshard._sources.problems import as_source, malformed, unsupported

_INDEX_SUFFIX = ".bin.index.json"
_ENTRY_POINTS = ("pytorch_model.bin.index.json", "pytorch_model.bin", "adapter_model.bin")


def recognises(path: str) -> bool:
    if os.path.isdir(path):
        return _entry_point(path) is not None
    return path.endswith((".pt", ".pth", ".ckpt", _INDEX_SUFFIX)) or is_saved(path)


def only_refuses(path: str) -> bool:
    return os.path.isdir(path) and (_entry_point(path) or "").endswith(".ot")


def open_source(path: str, request: Request) -> FileSource:
    values = {}
    if os.path.isdir(path):
        values = config_values(path)
        path = _entry_point(path) or os.path.join(path, _ENTRY_POINTS[1])
    with as_source(path):
        inventory = read_state(read_file(path, is_named=request.names_format))
        inventory.add_rest(values)
        return inventory.source(1)


def read_file(path: str, *, is_named: bool = False) -> Any:
    """The tree in a torch.save file, or in those that an index lists."""
    return _read_index(path) if path.endswith(".json") else _read_tree(path, is_named)


def _entry_point(folder: str) -> str | None:
    paths = (os.path.join(folder, name) for name in _ENTRY_POINTS)
    archives = (os.path.join(folder, name) for name in names_in(folder) if name.endswith(".ot"))
    return next(filter(os.path.lexists, paths), None) or next(archives, None)


def _read_tree(path: str, is_named: bool = False) -> Any:
    saved = read_saved(path)
    check_a_torch_file(saved, is_named=is_named)
    match saved.content:
        case Instance(kind=kind, state={"_modules": _}):
            cause = f"it holds a whole {kind}, which takes code to rebuild"
            raise unsupported(f"{cause}; save its state_dict()", file=path)
    return to_plain_tree(saved.content, saved)


def _read_index(path: str) -> dict[Any, Any]:
    places = read_weight_map(path)
    merged: dict[Any, Any] = {}
    for file in sorted(set(places.values())):
        shard = os.path.join(os.path.dirname(path), file)
        with as_source(shard):
            for name, held in expect(_read_tree(shard), dict, "its content").items():
                if merged.setdefault(name, held) is not held:
                    raise malformed("it is in another file too", tensor=str(name))
    check_listed(places, merged)
    return merged
