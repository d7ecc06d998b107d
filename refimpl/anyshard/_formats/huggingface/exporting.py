"""What an export to Hugging Face writes: which tensors, and which files beside them."""

from __future__ import annotations

import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from anyshard._documents.catalog import Catalog
from anyshard._documents.tags import FOLDER, MODEL, RECORDED
from anyshard._dtypes import DType
from anyshard._errors import Error, list_some, option
from anyshard._formats.huggingface.adapters import adapter_in
from anyshard._formats.huggingface.carried import Carried, Shapes, outline_of, shapes_of
from anyshard._formats.huggingface.folder import ADAPTER_CONFIG
from anyshard._formats.huggingface.inquiry import Question, ask
from anyshard._formats.huggingface.repacking import Repacking
from anyshard._formats.safetensors.importer import open_source
from anyshard._sources.problems import report
from anyshard._sources.source import Source
from anyshard._storage.locations import Location, local_path
from anyshard._storage.versions import FileVersions
from anyshard._transforms.expressions import stored
from anyshard._transforms.following import transformed
from anyshard._transforms.sizes import CONFIG, Config, parse_config

_DTYPE = re.compile(r'("(?:torch_)?dtype"\s*:\s*")b?float\w+')
_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")
_PRESETS = {".linear_qkv.": "megatron-to-hf", ".attention.qkv_linear.": "torchtitan-to-hf"}


@dataclass(frozen=True)
class FolderRequest:
    """Attributes:
    read: the files of the source.
    destination: the folder that is written.
    """

    config: Location | None
    cast: DType | None
    is_transformed: bool
    with_optimizers: bool
    read: list[str]
    destination: str


def as_folder(
    source: Source, original: Source, request: FolderRequest
) -> tuple[Source, dict[str, bytes]]:
    """`source` was made of `original`. With the tensors come the other files, by name."""

    def changed(change: Repacking) -> Source:
        with_optimizers = request.with_optimizers
        return transformed(source, change, with_optimizers=with_optimizers) if change else source

    carried = Carried.of(original.catalog)
    is_there = os.path.isfile(os.path.join(request.destination, CONFIG))
    if is_there and request.config is None and carried.origin == RECORDED:
        carried = carried.given(request.destination)  # The user may have put it there.
    carried = carried.given(request.config)
    configs = dict(carried.configs)
    source = changed(_without_key(shapes_of(source.catalog), carried.key))
    if adapter := adapter_in(source.catalog, carried):
        source, configs = changed(adapter.change), {ADAPTER_CONFIG: adapter.config}
    elif config := _readable(configs).get(CONFIG):
        source = changed(_for_transformers(source.catalog, carried, config, request))
        configs[CONFIG] = _with_true_dtype(configs[CONFIG], config, source.catalog, request.cast)
    files = {name: text.encode() for name, text in configs.items()}
    return source, files | carried.companions(request.config, request.read)


def _without_key(shapes: Shapes, key: str) -> Repacking:
    """A state's only model needs no prefix, under whichever key it was saved."""
    if key == MODEL or not all(name.startswith(f"{key}.") for name in shapes):
        return Repacking()
    return Repacking.giving({n.removeprefix(f"{key}."): stored(n, shapes[n]) for n in shapes})


def _readable(texts: dict[str, str]) -> dict[str, Config]:
    configs: dict[str, Config] = {}
    for name, text in texts.items():
        try:
            configs[name] = parse_config(text)
        except Error as error:
            report(f"transformers cannot read the {name} that the checkpoint carries: {error}")
    return configs


def _for_transformers(
    catalog: Catalog, carried: Carried, config: Config, request: FolderRequest
) -> Repacking:
    """Asking takes seconds, so it is the last resort. A quantizer's tensors are not the model's."""
    shapes = shapes_of(catalog)
    if not isinstance(config.get("model_type"), str) or config.get("quantization_config"):
        return Repacking()
    ties = {alias: info.name for info in catalog.tensors.values() for alias in info.aliases}
    is_from_folder = carried.origin == FOLDER
    if carried.outline == outline_of(shapes):
        return Repacking()
    if (is_from_folder or request.is_transformed) and (twin := _weights_in(request.config)):
        copies = {n for n in shapes if n not in twin and request.is_transformed}
        copies &= {n for tie in ties.items() if twin.keys() & tie for n in tie}
        if {name: shapes[name] for name in shapes.keys() - copies} == twin:
            return Repacking(gone=copies)
    question = Question(
        carried.configs[CONFIG], shapes, ties, is_from_folder, request.is_transformed
    )
    preset = next((_PRESETS[mark] for mark in _PRESETS if any(mark in n for n in shapes)), None)
    advice = "; try " + option("transform", preset) if preset else ""
    if (answer := ask(question)) is None:
        if preset and not is_from_folder:
            names = list_some(map(repr, shapes), 3)
            report(f"transformers has no model with such names as {names}" + advice)
        elif carried.origin == RECORDED:
            report(
                "the tensors are written as the model held them, and not checked: that takes"
                f" PyTorch, and a transformers that has {config.get('architectures')}"
            )
        return Repacking()
    if answer.faults:
        report(f"{answer.model} may not load this folder: {'; '.join(answer.faults)}" + advice)
    return answer.change


def _weights_in(config: Location | None) -> Shapes:
    """Those that lie beside the config, if it is given as a folder."""
    with suppress(Error, OSError), FileVersions().watching():
        if config is not None and os.path.isdir(folder := local_path(config)):
            return shapes_of(open_source(folder).catalog)
    return {}


def _with_true_dtype(text: str, config: Config, catalog: Catalog, cast: DType | None) -> str:
    """transformers converts the weights to what it says. Of several, most elements decide."""
    if cast is not None:
        return _DTYPE.sub(rf"\g<1>{cast.name}", text)
    sizes: Counter[str] = Counter()
    for info in catalog.tensors.values():
        if info.role == "parameter" and info.dtype.name in _MODEL_DTYPES:
            sizes[info.dtype.name] += info.size
    dtype = max(sizes, key=sizes.__getitem__, default=None)
    if dtype in (None, config.get("dtype") or config.get("torch_dtype")):
        return text
    return text if config.get("quantization_config") else _DTYPE.sub(rf"\g<1>{dtype}", text)
