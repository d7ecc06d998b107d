"""What Trainer and Accelerate put in a state, and the jobs that neither can checkpoint here."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from anyshard._documents.tags import HUGGINGFACE_FILES, HUGGINGFACE_NOTES
from anyshard._errors import Code, Error
from anyshard._formats.huggingface.adapters import own_names
from anyshard._formats.huggingface.folder import read_companions
from anyshard._job.job_names import without_wrappers
from anyshard.torch._live.entries import Entries
from anyshard.torch._live.modules import Models
from anyshard.torch._live.pretrained import record_of

_ENGINES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def refusal(what: str, remedy: str = "use the stock class") -> Error:
    return Error(Code.INVALID_ARGUMENT, f"anyshard cannot checkpoint a job with {what}; {remedy}")


def check_accelerator(accelerator: Any, *, on_each_node: bool) -> None:
    kind = accelerator.distributed_type.value
    if kind in _ENGINES:
        raise refusal(f"{_ENGINES[kind]}, which keeps the state to itself")
    if kind == "FSDP" and not accelerator.is_fsdp2:
        raise refusal("FSDP1, which hides its parameters", "choose version 2")
    if on_each_node:
        raise refusal("save_on_each_node", "all ranks must save to storage that they share")


@contextmanager
def leaving_out(model: nn.Module, names: Collection[str]) -> Iterator[None]:
    """Meanwhile, its state dict lacks these, and its load does not miss them."""
    hidden = set(map(without_wrappers, names))

    def hide(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
        for key in [key for key in state if without_wrappers(key[len(prefix) :]) in hidden]:
            del state[key]

    def excuse(module: nn.Module, found: Any) -> None:
        found.missing_keys[:] = [k for k in found.missing_keys if without_wrappers(k) not in hidden]

    if not hidden:
        yield
        return
    with (
        model.register_state_dict_post_hook(hide),  # type: ignore[no-untyped-call]
        model.register_load_state_dict_post_hook(excuse),  # type: ignore[no-untyped-call]
    ):
        yield


def frozen_base(model: Any, is_wanted: Callable[[str], bool]) -> list[str]:
    """What a PEFT job's checkpoint can do without. Any other model has none."""
    if not getattr(model, "peft_config", None):
        return []
    tensors = model.state_dict(keep_vars=True)
    kept = {
        id(each)
        for name, each in tensors.items()
        if getattr(each, "requires_grad", False) or is_wanted(without_wrappers(name))
    }
    return [name for name, each in tensors.items() if id(each) not in kept]


def adapters_own(model: Any) -> Callable[[str], bool]:
    """Every adapter's tensors, running statistics, and the embeddings that PEFT would save."""
    configs, names = getattr(model, "peft_config", None) or {}, set()
    for adapter, config in configs.items():
        from peft import get_peft_model_state_dict

        if not config.is_prompt_learning:  # For that kind, it would run the prompt's encoder.
            names |= set(get_peft_model_state_dict(model, adapter_name=adapter))
    names |= {name for name, each in model.named_buffers() if each.ndim < 2}
    names = set(map(without_wrappers, names))
    return lambda name: name in names or not configs.keys().isdisjoint(name.split("."))


def names_in_adapters_file(model: Any, saved: Collection[str]) -> dict[str, str]:
    """An import of a stock checkpoint has PEFT's names, which lack that of the adapter."""
    if "default" not in (getattr(model, "peft_config", None) or {}):
        return {}
    from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING

    prefix = PEFT_TYPE_TO_PREFIX_MAPPING.get(model.peft_config["default"].peft_type, "")
    names = own_names(dict.fromkeys(map(without_wrappers, model.state_dict())), "default", prefix)
    return {ours: name for ours, name in names.items() if name in saved and ours not in saved}


def packed_files_of(processor: Any) -> dict[str, bytes]:
    """A tokenizer's or a processor's, as a checkpoint carries them for its export."""
    if not hasattr(processor, "save_pretrained"):
        return {}
    with TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        return {name: zlib.compress(data, 1) for name, data in read_companions(folder).items()}


def record_with(model: nn.Module, packed: dict[str, bytes]) -> dict[str, Any]:
    """The entry that a save would add for the model's config, with those files too."""
    if not packed or not (record := record_of(Models(Entries(model)))):
        return {}
    record[HUGGINGFACE_NOTES]["packed"] = packed
    return {HUGGINGFACE_FILES: record}
