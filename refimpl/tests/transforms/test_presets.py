"""What the presets refuse, and their settings. The real trainers have files of their own."""

import numpy as np
import pytest

import anyshard
from support.helpers import arange, assert_same, refused

LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 8, "vocab_size": 5}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 3}
LLAMA |= {"tie_word_embeddings": False}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 3}
ATTENTION = {
    "embedding.word_embeddings.weight": arange(6, 8),
    "output_layer.weight": -arange(6, 8),
    "decoder.final_layernorm.weight": arange(8),
    "decoder.layers.self_attention.linear_qkv.layer_norm_weight": arange(2, 8),
    "decoder.layers.self_attention.linear_qkv.weight": arange(2, 16, 8),
    "decoder.layers.self_attention.linear_proj.weight": arange(2, 8, 8),
}
DENSE = ATTENTION | {
    "decoder.layers.mlp.linear_fc1.layer_norm_weight": arange(2, 8),
    "decoder.layers.mlp.linear_fc1.weight": arange(2, 6, 8),
    "decoder.layers.mlp.linear_fc2.weight": arange(2, 8, 3),
}
SPARSE = ATTENTION | {  # as with Transformer Engine
    "decoder.layers.pre_mlp_layernorm.weight": arange(2, 8),
    "decoder.layers.mlp.router.weight": arange(2, 3, 8),
    "decoder.layers.mlp.experts.experts.linear_fc1.weight": arange(2, 3, 6, 8),
    "decoder.layers.mlp.experts.experts.linear_fc2.weight": arange(2, 3, 8, 3),
}


def opened(path, config, *presets):
    return anyshard.open(path, transform={"steps": presets, "config": config})


def test_a_moment_follows_and_extra_state_goes(path):
    name = "decoder.layers.self_attention.linear_qkv.weight"
    moment = anyshard.Shard(-DENSE[name], (2, 16, 8), anyshard.Mesh(dp=1), parameter=name, slot="m")
    anyshard.save(path, DENSE | {"m": moment, "decoder.final_layernorm._extra_state": arange(3)})
    found, key = opened(path, LLAMA, "megatron-to-hf"), "model.layers.1.self_attn.k_proj.weight"
    assert_same(found.read(key), DENSE[name][1, [4, 5, 12, 13]])
    assert_same(found.read(anyshard.slot_name(key, "m")), -found.read(key))
    assert sum(not info.slot for info in found.tensors.values()) == 21


@pytest.mark.parametrize(("tensors", "config"), [(DENSE, LLAMA), (SPARSE, MIXTRAL)])
def test_the_way_back_pads_the_vocabulary_if_asked(path, tensors, config):
    anyshard.save(path, tensors)
    presets = "megatron-to-hf", "hf-to-megatron"
    assert opened(path, config, *presets).tensors["output_layer.weight"].shape == (5, 8)
    back = opened(path, config | {"padded_vocab_size": 6}, *presets)
    assert back.tensors.keys() == tensors.keys()
    for name, array in tensors.items():
        is_padded = not name.startswith("decoder.")
        assert_same(back.read(name), np.pad(array[:5], [(0, 1), (0, 0)]) if is_padded else array)


@pytest.mark.parametrize(
    ("tensors", "config", "words"),
    [
        (DENSE, {"model_type": "gemma"}, ["requires model_type", '"llama"', 'not "gemma"']),
        (DENSE, {"num_hidden_layers": 3}, ["count is 2, not 3"]),
        (DENSE, {"num_key_value_heads": 1}, ["linear_qkv.weight"]),
        (DENSE, {"intermediate_size": 2}, ["linear_fc1.weight"]),
        (DENSE, {"vocab_size": 7}, ["embed_tokens"]),
        (DENSE, {"tie_word_embeddings": True}, ["output_layer.weight", "no place"]),
        (DENSE, {"model_type": "qwen3"}, ["_layernorm.weight", "matches none"]),
        (DENSE, MIXTRAL, ["router.weight", "matches none"]),
        (SPARSE, {}, ["no place"]),
        (SPARSE, MIXTRAL | {"num_local_experts": 4}, ["count is 3, not 4"]),
        (DENSE | {"embedding.position_embeddings.weight": arange(4, 8)}, {}, ["position_emb"]),
        (DENSE | {"decoder.final_layernorm.bias": arange(8)}, {}, ["final_layernorm.bias"]),
    ],
)
def test_a_config_of_another_model_is_refused(path, tensors, config, words):
    anyshard.save(path, tensors)
    with refused("invalid_argument", "megatron-to-hf", *words):
        opened(path, LLAMA | config, "megatron-to-hf")


@pytest.mark.parametrize("flag", ["apply_layernorm_1p", "layernorm_zero_centered_gamma"])
def test_norms_that_are_stored_less_one_are_refused(path, flag):
    anyshard.save(path, DENSE, values={"args": {"state": {flag: True}}})
    with refused("invalid_argument", f"{flag} to be false"):
        opened(path, LLAMA, "megatron-to-hf")


def test_torchtitan_gets_its_rope_order_and_a_tied_head(path):
    anyshard.save(path, {n: a for n, a in DENSE.items() if n != "output_layer.weight"})
    config = LLAMA | {"tie_word_embeddings": True, "num_attention_heads": 2}
    config |= {"num_key_value_heads": 1}
    found = opened(path, config, "megatron-to-hf", "hf-to-torchtitan")
    rows = [0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 13, 14, 15]
    assert_same(found.read("layers.1.attention.qkv_linear.wqkv.weight"), arange(2, 16, 8)[1, rows])
    assert found.tensors["tok_embeddings.weight"].aliases == ("lm_head.weight",)
    with refused("invalid_argument", "has no inverse"):
        opened(path, config, "inverse:hf-to-torchtitan")
