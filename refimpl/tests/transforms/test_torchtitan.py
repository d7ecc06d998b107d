"""The presets against torchtitan's own models, optimizer and CheckpointManager."""

import pytest

import anyshard
from support.helpers import assert_same

torch = pytest.importorskip("torch")

from support import twins  # noqa: E402
from support.titan import start_torchtitan  # noqa: E402
from support.torch_ranks import on_ranks  # noqa: E402

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:reading .* step")]

# By name: the model's type, and its settings in transformers.
FAMILIES = {
    "llama": ("llama", {}),
    "llama, tied": ("llama", {"tie_word_embeddings": True}),
    "qwen3, tied": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", {"head_dim": 16}),
}


def build(family):
    from torchtitan.models.common import Embedding, Linear, RMSNorm
    from torchtitan.models.common.rope import ComplexRoPE, CosSinRoPE
    from torchtitan.models.llama3 import flavors as llama
    from torchtitan.models.qwen3 import flavors as qwen

    model_type, settings = FAMILIES[family]
    head, length = settings.get("head_dim", twins.HEAD), len(twins.TOKENS)
    rope = ComplexRoPE if model_type == "llama" else CosSinRoPE
    sizes = {
        "n_layers": twins.LAYERS,
        "dim": twins.WIDTH,
        "n_heads": twins.HEADS,
        "n_kv_heads": twins.KV_HEADS,
        "rope": rope.Config(dim=head, max_context_length=length, theta=twins.THETA),
        "attn_backend": "flex",
        "enable_sp": False,
    }
    if model_type == "llama":
        layers = llama._build_llama3_layers(hidden_dim=twins.INNER, **sizes)
    elif model_type == "qwen3":
        layers = qwen._build_qwen3_layers(hidden_dim=twins.INNER, head_dim=head, **sizes)
    else:
        sizes |= {"num_experts": twins.EXPERTS, "top_k": twins.TOP_K, "enable_ep": False}
        sizes |= {"moe_hidden_dim": twins.EXPERT_INNER}
        layers = qwen._build_qwen3_moe_layers(head_dim=head, **sizes)
    config = (llama.Llama3Model if model_type == "llama" else qwen.Qwen3Model).Config(
        max_context_length=length,
        dim=twins.WIDTH,
        vocab_size=twins.VOCABULARY,
        tok_embeddings=Embedding.Config(num_embeddings=twins.VOCABULARY, embedding_dim=twins.WIDTH),
        layers=layers,
        norm=RMSNorm.Config(normalized_shape=twins.WIDTH),
        lm_head=Linear.Config(in_features=twins.WIDTH, out_features=twins.VOCABULARY),
        enable_weight_tying=settings.get("tie_word_embeddings", False),
    )
    model = config.build().eval()
    for module in model.modules():
        if isinstance(module, RMSNorm):
            module.eps = twins.EPSILON
    return model


def manager_of(model, folder, **settings):
    from torchtitan.components.checkpointer.dcp import CheckpointManager
    from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

    config = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", fused=False)])
    optimizers = config.build(model_parts=[model])
    return optimizers, CheckpointManager(
        CheckpointManager.Config(folder=str(folder), interval=1, keep_latest_k=0, **settings),
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=LRSchedulersContainer(optimizers, lambda _: 1.0),
        ema=None,
        extra_states={},
        sd_adapter=None,
    )


def logits_of(model):
    positions = torch.arange(len(twins.TOKENS))
    with torch.no_grad():
        return model(twins.TOKENS, positions, model._get_attention_metadata(positions))


def save_and_reload(_, folder):
    start_torchtitan()
    results = {}
    for family in FAMILIES:
        model, fresh, own = build(family), build(family), folder / family
        twins.randomize(model, 0)
        optimizers, manager = manager_of(model, own / "torchtitan")
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizers.step()
        assert manager.save(1)

        options = {"transform": "torchtitan-to-hf", "config": own}
        anyshard.export(own / "torchtitan", own / "hf", to="huggingface", **options)
        options = {"transform": "hf-to-torchtitan", "model_key": ""}
        anyshard.export(own / "hf", own / "back", to="dcp", **options)
        assert manager_of(fresh, own / "next", initial_load_path=str(own / "back"))[1].load()

        # What torchtitan's own adapter makes of a moment, if it takes that for the weights.
        (optimizer,) = optimizers
        moments = {n: optimizer.state[p]["exp_avg"] for n, p in model.named_parameters()}
        moments = model.state_dict_adapter_cls(model.config, None).to_hf(moments)
        results[family] = logits_of(model), logits_of(fresh), moments
    return results


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchtitan")
    for family, (model_type, settings) in FAMILIES.items():
        twins.write_config(folder / family, model_type, **settings)
    return folder, on_ranks(1, save_and_reload, folder)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_there_and_back(saved, family, tmp_path):
    folder, (logits, reloaded, _) = saved[0] / family, saved[1][family]
    twin = twins.twin_of(folder / "torchtitan", tmp_path / "ours", "torchtitan-to-hf", folder)
    assert twins.largest_difference(twin, logits) < 2e-5
    assert torch.equal(reloaded, logits)

    twin.save_pretrained(tmp_path / "theirs")
    original = anyshard.open(folder / "torchtitan", format="auto")
    back = anyshard.open(tmp_path / "theirs", format="auto", transform="hf-to-torchtitan")
    names = {name for info in back.tensors.values() for name in (info.name, *info.aliases)}
    assert names == {name for name, info in original.tensors.items() if not info.slot}
    for name in names:
        assert_same(back.read(name), original.read(name))


@pytest.mark.parametrize("family", FAMILIES)
def test_moments_follow_as_torchtitan_would_move_their_weights(saved, family):
    folder, (*_, moments) = saved[0] / family, saved[1][family]
    options = {"format": "auto", "transform": "torchtitan-to-hf", "config": folder}
    checkpoint = anyshard.open(folder / "torchtitan", **options)
    found = {i.parameter: n for n, i in checkpoint.tensors.items() if i.slot == "exp_avg"}
    assert found.keys() == moments.keys()
    for name, expected in moments.items():
        assert_same(checkpoint.read(found[name]), expected.numpy())
