"""Tiny transformers models. It is imported late, since `make test` collects their tests too."""

import torch

from support.torch_ranks import assert_equal, whole

_TEXT = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 2}
_DECODER = _TEXT | {"num_key_value_heads": 2}
_VISION = _TEXT | {"image_size": 8, "patch_size": 4}
SETTINGS = {
    "Llama": _DECODER,
    "Mixtral": _DECODER | {"num_local_experts": 11},  # So that 10 has to come after 9.
    "Qwen3Moe": _DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 4},
    "Bert": _TEXT,
    "GPT2": {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8},
    "ViT": _VISION,
    "Dinov2": _VISION | {"use_swiglu_ffn": True},
    "Llava": {
        "text_config": _DECODER | {"model_type": "llama"},
        "vision_config": _VISION | {"model_type": "clip_vision_model"},
    },
}


def tiny(name, seed=0, **settings):
    """By its class's name. No two of its tensors are equal."""
    import transformers

    kind = getattr(transformers, name)
    settings = SETTINGS[kind.config_class.__name__.removesuffix("Config")] | settings
    torch.manual_seed(seed)
    model = kind(kind.config_class(**settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.uniform_(-0.3, 0.3)
    return model


def weights(model):
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}


def assert_same_weights(actual, expected):
    assert_equal(weights(actual), weights(expected))
