"""The presets against Megatron-Core's own model, save and load, on two tensor-parallel ranks."""

import argparse

import pytest

import anyshard
from support.helpers import assert_same, refused

torch = pytest.importorskip("torch")

from support import twins  # noqa: E402
from support.megatron_jobs import megatron_on_cpu  # noqa: E402
from support.torch_ranks import on_ranks  # noqa: E402

pytestmark = pytest.mark.integration

PADDED = 64
MOE = {"num_moe_experts": twins.EXPERTS, "moe_router_topk": twins.TOP_K}
QWEN_MOE = MOE | {"moe_ffn_hidden_size": twins.EXPERT_INNER}
QWEN3 = {"qk_layernorm": True, "kv_channels": 16}
SHARED = {"moe_shared_expert_intermediate_size": 28, "moe_shared_expert_gate": True}
# By name: the model's type, its settings in transformers, and those in Megatron.
FAMILIES = {
    "llama": ("llama", {}, {}),
    "llama, by layer": (
        "llama",
        {"non_homogeneous_layers": True, "attention_bias": True, "mlp_bias": True},
        {"hetereogenous_dist_checkpoint": True, "add_bias_linear": True},
    ),
    "mistral": ("mistral", {}, {}),
    "mixtral": ("mixtral", {}, MOE),
    "qwen2, tied": ("qwen2", {"tie_word_embeddings": True}, {"add_qkv_bias": True}),
    "qwen2_moe": (
        "qwen2_moe",
        {"shared_expert_intermediate_size": 28, "norm_topk_prob": False},
        QWEN_MOE | SHARED | {"add_qkv_bias": True, "moe_router_pre_softmax": True},
    ),
    "qwen3": ("qwen3", {"head_dim": 16}, QWEN3),
    "qwen3_moe": ("qwen3_moe", {"head_dim": 16}, QWEN3 | QWEN_MOE),
    "qwen3_moe, one dense layer": (
        "qwen3_moe",
        {"head_dim": 16, "mlp_only_layers": [0]},
        QWEN3 | QWEN_MOE | {"moe_layer_freq": [0, 1, 1]},
    ),
}


def build(family):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import TransformerConfig

    _, theirs, own = FAMILIES[family]
    config = TransformerConfig(
        num_layers=twins.LAYERS,
        hidden_size=twins.WIDTH,
        num_attention_heads=twins.HEADS,
        num_query_groups=twins.KV_HEADS,
        ffn_hidden_size=twins.INNER,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        normalization="RMSNorm",
        layernorm_epsilon=twins.EPSILON,
        tensor_model_parallel_size=2,
        expert_tensor_parallel_size=2,
        use_cpu_initialization=True,
        transformer_impl="local",
        **{"add_bias_linear": False} | own,
    )
    return GPTModel(
        config,
        get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm"),
        PADDED,
        len(twins.TOKENS),
        share_embeddings_and_output_weights=theirs.get("tie_word_embeddings", False),
        position_embedding_type="rope",
        rotary_base=twins.THETA,
        parallel_output=False,
    ).eval()


def logits_of(model):
    count = len(twins.TOKENS)
    future = torch.ones(1, 1, count, count, dtype=torch.bool).triu(1)
    with torch.no_grad():
        return model(twins.TOKENS[None], torch.arange(count)[None], future)[
            0, :, : twins.VOCABULARY
        ]


def save_and_reload(rank, folder):
    """For each family, the logits of the saved model, and of one that loaded the way back."""
    with megatron_on_cpu():
        from megatron.core import dist_checkpointing, parallel_state

        parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
        results = {}
        for family in FAMILIES:
            model, own = build(family), folder / family
            twins.randomize(model, rank)
            for parameter in model.parameters():
                if not getattr(parameter, "tensor_model_parallel", False):
                    torch.distributed.broadcast(parameter.data, 0)
            dist_checkpointing.save({"model": model.sharded_state_dict()}, own / "megatron")
            if rank == 0:
                there_and_back(own)
            torch.distributed.barrier()
            fresh = build(family)
            wanted = {"model": fresh.sharded_state_dict()}
            fresh.load_state_dict(dist_checkpointing.load(wanted, str(own / "back"))["model"])
            results[family] = logits_of(model), logits_of(fresh)
        args = argparse.Namespace(rotary_interleaved=True)  # as Megatron-LM keeps its flags
        state = {"model": build("llama").sharded_state_dict(), "args": args}
        dist_checkpointing.save(state, folder / "interleaved")
        return results


def there_and_back(folder):
    options = {"transform": "megatron-to-hf", "config": folder}
    anyshard.export(folder / "megatron", folder / "hf", to="huggingface", **options)
    anyshard.export(folder / "hf", folder / "back", to="megatron", transform="hf-to-megatron")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    for family, (model_type, settings, _) in FAMILIES.items():
        (folder / family / "megatron").mkdir(parents=True)
        job = {"padded_vocab_size": PADDED, "transformer_impl": "local"}
        twins.write_config(folder / family, model_type, **settings, **job)
    (folder / "interleaved").mkdir()
    return folder, on_ranks(2, save_and_reload, folder)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_there_and_back(saved, family, tmp_path):
    folder, (logits, reloaded) = saved[0] / family, saved[1][family]
    twin = twins.twin_of(folder / "megatron", tmp_path / "ours", "megatron-to-hf", folder)
    assert twins.largest_difference(twin, logits) < 2e-5
    assert torch.equal(reloaded, logits)

    twin.save_pretrained(tmp_path / "theirs")
    assert (
        twins.weights_in(tmp_path / "ours").keys() == twins.weights_in(tmp_path / "theirs").keys()
    )
    original = anyshard.open(folder / "megatron", format="auto")
    back = anyshard.open(tmp_path / "theirs", format="auto", transform="hf-to-megatron")
    assert back.tensors.keys() == original.tensors.keys()
    for name in original.tensors:
        expected = original.read(name)
        if not name.startswith("decoder."):
            expected[twins.VOCABULARY :] = 0
        assert_same(back.read(name), expected)


def test_a_flag_that_changes_what_the_weights_mean_is_refused(saved):
    options = {"format": "auto", "transform": "megatron-to-hf", "config": saved[0] / "llama"}
    with refused("invalid_argument", "rotary_interleaved to be false or null, not true"):
        anyshard.open(saved[0] / "interleaved", **options)
