"""The transformers and PEFT models in a state. Neither library is imported to look for them."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from anyshard._documents.tags import MODEL, RECORDED
from anyshard._formats.huggingface.carried import Carried
from anyshard._formats.huggingface.folder import GENERATION_CONFIG
from anyshard._formats.huggingface.inquiry import MODELING
from anyshard._formats.huggingface.table import own_class
from anyshard._transforms.sizes import CONFIG
from anyshard.torch._live.entries import Entries, join_name
from anyshard.torch._live.modules import Models, Submodule, submodules_of

_PEFT = "peft.peft_model"


class Pretrained(NamedTuple):
    """A transformers model that is not a part of another."""

    prefix: str  # of its tensors' names in the job
    modules: dict[str, Any]  # by their names within it, without wrappers
    is_whole_entry: bool


def pretrained_in(entries: Entries) -> Iterator[Pretrained]:
    for entry in entries.modules:
        for root in entry.item:
            found: list[tuple[str, dict[str, Any]]] = []
            for each in submodules_of(root):
                if found and each.clean.startswith(top := found[-1][0]):
                    found[-1][1][each.clean[len(top) : -1]] = each.module  # The innermost stays.
                elif _is_a(each.module, MODELING, "PreTrainedModel"):
                    found.append((each.clean, {"": each.module}))
            for top, modules in found:
                yield Pretrained(join_name(entry.name, top), modules, not top)


def record_of(models: Models) -> dict[str, Any] | None:
    """The value from which an export makes the model's files. It never fails a save."""
    states = [each for each in models.states if each.entry.name == MODEL] or models.states
    if MODELING not in sys.modules or len({each.entry.name for each in states}) != 1:
        return None
    with suppress(Exception):
        tops = (each for state in states for each in state.submodules if not each.clean)
        for top in tops:
            if carried := _carried_by(top, states[0].entry.name):
                return carried.value()
    return None


def _carried_by(top: Submodule, key: str) -> Carried | None:
    model: Any = top.module
    is_peft = _is_a(model, _PEFT, "PeftModel")
    base = model.get_base_model() if is_peft else model
    is_pretrained = _is_a(base, MODELING, "PreTrainedModel")
    if not (is_peft or is_pretrained):
        return None
    configs = _configs_of(base) if is_pretrained else {}
    return Carried(configs, RECORDED, key=key, adapters=_adapters_of(model))


def _configs_of(model: Any) -> dict[str, str]:
    # The short form would make a config with defaults, and some of those look at the Hub.
    config = json.loads(model.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    config["architectures"] = [own_class(model).__name__]
    config["torch_dtype" if "torch_dtype" in config else "dtype"] = str(model.dtype).split(".")[1]
    texts = {CONFIG: _text_of(config)}
    with suppress(Exception):
        if model.can_generate():
            generation = json.loads(model.generation_config.to_json_string())
            generation.pop("compile_config", None)
            texts[GENERATION_CONFIG] = _text_of(generation)
    return texts


def _adapters_of(model: Any) -> dict[str, list[str]]:
    """The active one comes first."""
    if not (configs := getattr(model, "peft_config", None)):
        return {}
    active = model.active_adapters
    prefixes = sys.modules["peft.mapping"].PEFT_TYPE_TO_PREFIX_MAPPING
    return {
        name: [
            _text_of(configs[name].to_dict() | {"inference_mode": True}),
            prefixes.get(configs[name].peft_type, ""),
        ]
        for name in (*(active() if callable(active) else active), *configs)
    }


def _text_of(config: dict[str, Any]) -> str:
    def plain(item: object) -> object:
        return sorted(item) if isinstance(item, set | frozenset) else str(item)

    return json.dumps(config, indent=2, sort_keys=True, default=plain) + "\n"


def _is_a(item: object, module: str, kind: str) -> bool:
    return isinstance(item, getattr(sys.modules.get(module), kind, ()))
