"""What a Hugging Face folder has beside its weights: an index, configs, and a tokenizer's files."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

from anyshard._documents.envelope import expect_type, member
from anyshard._documents.tags import HUGGINGFACE_FILES
from anyshard._errors import Error
from anyshard._formats.importing.markers import is_inside, names_in, read_object, read_text
from anyshard._sources.problems import as_source, malformed, report
from anyshard._storage.files import read_small, storage_errors
from anyshard._transforms.sizes import CONFIG

GENERATION_CONFIG, ADAPTER_CONFIG = "generation_config.json", "adapter_config.json"
CONFIG_FILES = (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG)

# Of all together, so that a checkpoint's documents stay within their limit.
MOST_COMPANION_BYTES = 2**27

_TEMPLATES = "additional_chat_templates"
# No code, no weights, and no way out of the folder.
_COMPANION = re.compile(
    r"(?!\.)[\w.-]{0,80}(?:tokenizer|vocab|processor)[\w-]{0,80}\.(?:json|txt)"
    r"|(?!\.)[\w.-]{0,80}(?:tokenizer|piece|spm|bpe|tiktoken)[\w.-]{0,80}\.model(?:\.v\w{1,8})?"
    r"|\w[\w.-]{0,80}\.(?:spm|tiktoken|tokenizer)"
    r"|(?:special_tokens_map|added_tokens|chat_template|normalizer|tekken|emoji|byte_maps)\.json"
    r"|(?:merges|dict)\.txt|bpe\.codes|chat_template\.jinja"
    rf"|{_TEMPLATES}/\w[\w.-]{{0,80}}\.jinja",
    re.ASCII,
)


def read_weight_map(path: str) -> dict[str, str]:
    """The file that holds each tensor."""
    with as_source(path):
        index = read_object(path)
        places: dict[str, Any] = member(index, "weight_map", dict)
        for file in places.values():
            if not is_inside(expect_type(file, str, "a file's name")):
                raise malformed(f"the index names {file!r}, which is outside its folder")
        if not places:
            raise malformed("the index lists no tensors")
        return places


def check_listed(places: Mapping[str, str], found: Container[str]) -> None:
    for name, file in places.items():
        if name not in found:
            raise malformed(f"the index puts it in {file}, which does not hold it", tensor=name)


def config_values(folder: str) -> dict[str, Any]:
    """The files are kept as text: transformers writes Infinity, which is not JSON."""
    paths = {name: os.path.join(folder, name) for name in CONFIG_FILES}
    kept = {name: read_text(path) for name, path in paths.items() if os.path.isfile(path)}
    return {HUGGINGFACE_FILES: kept} if kept else {}


def folder_of(paths: Iterable[str]) -> str | None:
    """The Hugging Face folder, if these files that an importer has read are of one."""
    return next((os.path.dirname(p) for p in paths if os.path.basename(p) in CONFIG_FILES), None)


def is_companion(name: object) -> bool:
    """Whether it is the name of a tokenizer's or a processor's file, or of a chat template."""
    return isinstance(name, str) and bool(_COMPANION.fullmatch(name))


def read_companions(folder: str) -> dict[str, bytes]:
    """One that cannot be read does not stand in the way of the weights."""
    with storage_errors(folder, "read"):
        names = names_in(folder)
        if os.path.isdir(templates := os.path.join(folder, _TEMPLATES)):
            names += [f"{_TEMPLATES}/{name}" for name in names_in(templates)]
    found, room = {}, MOST_COMPANION_BYTES
    for name in filter(is_companion, names):
        try:
            found[name] = read_small(os.path.join(folder, name), room)
            room -= len(found[name])
        except Error as error:
            report(f"{name} is left behind: {error}")
    return found
