"""The order of a model's parameters, which safetensors loses by sorting them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from anyshard._errors import Error
from anyshard._formats.huggingface.inquiry import Question, ask
from anyshard._formats.huggingface.repacking import Repacking
from anyshard._formats.trainer.training_state import ParameterOrder, Weights
from anyshard._sources.source import Source
from anyshard._transforms.expressions import Expressions, stored
from anyshard._transforms.following import transformed
from anyshard._transforms.sizes import parse_config
from anyshard._transforms.source import TransformedSource, over

_WRAPPERS = ("module.", "_orig_mod.", "base_model.model.")
# What is inside a layer, with or without an adapter.
_ADAPTED = ("base_layer", "lora_A", "lora_B", "lora_magnitude_vector")
_INNER = (*_ADAPTED, "default", "weight", "bias")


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
        places = {word: at for at, word in enumerate([*self.words.split(), *_INNER])}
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


class KnownOrder:
    """The `Ordering` of a model that may have a config.json.

    Attributes:
        packing: from parameters that were trained as one, such as experts, to the saved weights.
    """

    def __init__(self, config: str | None) -> None:
        self._config, self.packing = config, Repacking()

    def __call__(self, weights: Weights) -> ParameterOrder | None:
        try:
            settings = parse_config(self._config or "{}")
        except Error:
            return None
        if settings.get("auto_map"):  # The code was the model's own.
            return None
        kind = settings.get("model_type")
        for family in FAMILIES:
            is_member = kind in family.model_types if kind else family.is_shown_by(weights)
            if is_member and (names := family.order(weights)):
                return ParameterOrder(
                    {n: weights[n] for n in names}, f"transformers' {family.name}"
                )
        return self._asked(self._config or "", weights) if isinstance(kind, str) else None

    def _asked(self, config: str, weights: Weights) -> ParameterOrder | None:
        places = {name: _place_of(name) for name in weights}
        shapes = {layer: weights[name] for name, (layer, _) in places.items()}
        if not (answer := ask(Question(config, shapes, {}, True, False, is_for_optimizer=True))):
            return None
        inside: defaultdict[str, list[str]] = defaultdict(list)
        for name in sorted(places, key=places.__getitem__):
            inside[places[name][0]].append(name)
        is_plain = all(name == layer for name, (layer, _) in places.items())
        self.packing = answer.change if is_plain else Repacking()
        parameters: Weights = {}
        for layer, shape in answer.parameters.items():
            parameters |= {layer: shape} if layer in self.packing.gone else {}
            parameters |= {name: weights[name] for name in inside[layer]}
        return ParameterOrder(parameters, f"transformers' {answer.model}")

    def packed(self, source: Source) -> Source:
        """With the optimizers' state cut up as the weights were when they were saved."""
        catalog = source.catalog
        state = {name: info for name, info in catalog.tensors.items() if info.optimizer}
        if not any(info.parameter in self.packing.gone for info in state.values()):
            return source
        cut = transformed(source, self._packing_of, replace(catalog, tensors=state))
        assert isinstance(cut, TransformedSource)
        trained = {info.parameter for info in cut.catalog.tensors.values()}
        tensors = {
            name: replace(info, trainable=True) if name in trained else info
            for name, info in catalog.tensors.items()
            if name not in state
        }
        expressions = {name: stored(name, info.shape) for name, info in tensors.items()}
        catalog = replace(cut.catalog, tensors=tensors | dict(cut.catalog.tensors))
        return over(source, catalog, expressions | dict(cut.expressions))

    def _packing_of(self, trained: Expressions) -> Expressions:
        """A frozen parameter has no state to cut."""
        made = {n: e for n, e in self.packing.made.items() if {*e.stored_names()} <= trained.keys()}
        return Repacking.giving(made)(trained)


def _place_of(name: str) -> tuple[str, list[int]]:
    """The model's own parameter that it is, or that it adapts, and its place in the adapter."""
    parts = _unwrapped(name).split(".")
    depth = next((at for at, part in enumerate(parts) if part in _ADAPTED), None)
    if depth is None or not {*parts[depth:]} <= {*_INNER}:
        return ".".join(parts), []
    return ".".join([*parts[:depth], "weight"]), [*map(_INNER.index, parts[depth:])]


def _unwrapped(name: str) -> str:
    for wrapper in _WRAPPERS:
        name = name.removeprefix(wrapper)
    return name


def _is_index(part: str) -> bool:
    return part.isdecimal() and len(part) < 10
