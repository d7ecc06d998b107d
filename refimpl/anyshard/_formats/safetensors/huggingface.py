"""What a Hugging Face folder has beside its weights: an index, and configuration files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Container, Mapping
from typing import Any

from anyshard._documents.envelope import expect_type, member
from anyshard._documents.tags import HUGGINGFACE_FILES
from anyshard._dtypes import DType
from anyshard._errors import Code, Error
from anyshard._formats.importing.markers import is_inside, read_object, read_text
from anyshard._sources.problems import as_source, malformed, report
from anyshard._storage.locations import Location, local_path

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
CONFIG_FILES = (CONFIG, "generation_config.json", ADAPTER_CONFIG)

_DTYPE = re.compile(r'("(?:torch_)?dtype"\s*:\s*")b?float\w+')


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


def configs_for(
    values: Mapping[str, Any], config: Location | None, cast: DType | None
) -> dict[str, str]:
    """The files to write beside exported weights: those that were imported, or the one given."""
    kept = values.get(HUGGINGFACE_FILES)
    found = kept if isinstance(kept, dict) else {}
    texts = {name: found[name] for name in CONFIG_FILES if isinstance(found.get(name), str)}
    if config is not None:
        path = local_path(config)
        path = os.path.join(path, CONFIG) if os.path.isdir(path) else path
        texts[CONFIG] = read_text(path)
        if fault := _fault_in(texts[CONFIG]):
            raise Error(Code.INVALID_ARGUMENT, fault, file=path)
    if cast is not None and CONFIG in texts:  # transformers converts weights to what it says.
        texts[CONFIG] = _DTYPE.sub(rf"\g<1>{cast.name}", texts[CONFIG])
    return texts


def report_broken(configs: Mapping[str, str]) -> None:
    for name, text in configs.items():
        if fault := _fault_in(text):
            report(f"transformers cannot read the {name} that the checkpoint carries: {fault}")


def _fault_in(config: str) -> str | None:
    try:
        return None if isinstance(json.loads(config), dict) else "it is not a JSON object"
    except (ValueError, RecursionError) as error:
        return f"not valid JSON: {error}"
