"""The order of a model's parameters, which safetensors loses by sorting them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from anyshard._errors import Error
from anyshard._formats.huggingface.inquiry import Question, ask
from anyshard._formats.trainer.training_state import Weights
from anyshard._transforms.sizes import parse_config

_WRAPPERS = ("module.", "_orig_mod.", "base_model.model.")
# What is inside a layer, with or without an adapter.
_INNER = "base_layer lora_A lora_B lora_magnitude_vector default weight bias"


class Family(NamedTuple):
    """Models that need no question to transformers. A test holds each against its classes.

    Attributes:
        words: the parts of names. Of two that lie side by side in a model, the first comes first.
        signs: those by which it is known with no config, since no other model has them all.
    """

    name: str
    model_types: Sequence[str]
    words: str
    signs: str

    def order(self, names: Iterable[str]) -> list[str] | None:
        places = {word: at for at, word in enumerate(f"{self.words} {_INNER}".split())}
        parts = {name: _unwrapped(name).split(".") for name in names}
        if not all(each in places or _is_index(each) for own in parts.values() for each in own):
            return None
        return sorted(parts, key=lambda n: [places[x] if x in places else int(x) for x in parts[n]])

    def is_shown_by(self, names: Iterable[str]) -> bool:
        return {*self.signs.split()} <= {part for name in names for part in name.split(".")}


FAMILIES = (
    Family(
        "Llama",
        ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "smollm3"),
        "model embed_tokens layers self_attn q_proj k_proj v_proj o_proj q_norm k_norm mlp"
        " gate_proj up_proj down_proj input_layernorm post_attention_layernorm"
        " pre_feedforward_layernorm post_feedforward_layernorm norm lm_head score",
        "layers self_attn q_proj k_proj v_proj o_proj mlp gate_proj up_proj down_proj",
    ),
    Family(
        "GPT-2",
        ("gpt2",),
        "transformer wte wpe h ln_1 attn c_attn ln_2 mlp c_fc c_proj ln_f lm_head score",
        "wte wpe h ln_1 attn c_attn ln_2 mlp c_fc c_proj ln_f",
    ),
)


def known_order(weights: Weights, config: str | None) -> tuple[list[str], str] | None:
    """An `Ordering`, for the weights of a model that may have a config.json."""
    try:
        settings = parse_config(config or "{}")
    except Error:
        return None
    if settings.get("auto_map"):  # The code was the model's own.
        return None
    kind = settings.get("model_type")
    for family in FAMILIES:
        is_member = kind in family.model_types if kind else family.is_shown_by(weights)
        if is_member and (order := family.order(weights)):
            return order, f"transformers' {family.name}"
    if config is None or not isinstance(kind, str):
        return None
    shapes = {_unwrapped(name): shape for name, shape in weights.items()}
    answer = ask(Question(config, shapes, {}, is_from_folder=True, is_transformed=False))
    order = answer and _following(answer.order, weights)
    return (order, f"transformers' {answer.model}") if answer and order else None


def _following(parameters: Sequence[str], weights: Weights) -> list[str]:
    """The weights that are among `parameters`, or in an adapter on the layer of one."""
    places = {name: at for at, name in enumerate(parameters)}
    inner = _INNER.split()
    keys: dict[str, list[int]] = {}
    for name in weights:
        parts = _unwrapped(name).split(".")
        depth = next((at for at, part in enumerate(parts) if part in inner), len(parts))
        if (place := places.get(".".join(parts))) is not None:
            keys[name] = [place]
        elif (place := places.get(".".join([*parts[:depth], "weight"]))) is not None:
            if not {*parts[depth:]} <= {*inner}:
                return []
            keys[name] = [place, *map(inner.index, parts[depth:])]
    return sorted(keys, key=keys.__getitem__)


def _unwrapped(name: str) -> str:
    for wrapper in _WRAPPERS:
        name = name.removeprefix(wrapper)
    return name


def _is_index(part: str) -> bool:
    return part.isdecimal() and len(part) < 10
