"""Tiny transformers models, as the twins of those that a trainer has saved."""

import torch
import transformers
from safetensors.torch import load_file

import anyshard

VOCABULARY, LAYERS, WIDTH, HEADS, KV_HEADS, HEAD = 50, 3, 48, 6, 2, 8
INNER, EXPERTS, EXPERT_INNER, TOP_K = 40, 4, 24, 2
THETA, EPSILON = 10_000.0, 1e-6
TOKENS = torch.randint(VOCABULARY, (17,), generator=torch.Generator().manual_seed(0))


def randomize(model, seed):
    """No norm stays at one and no bias at zero, so that each shows in the logits."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data.copy_(0.15 * noise + ("norm" in name))


def write_config(folder, model_type, **settings):
    sizes = {
        "vocab_size": VOCABULARY,
        "num_hidden_layers": LAYERS,
        "hidden_size": WIDTH,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "intermediate_size": INNER,
        "rope_parameters": {"rope_type": "default", "rope_theta": THETA},
        "rms_norm_eps": EPSILON,
    }
    if model_type == "mixtral":
        sizes |= {"num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K}
    elif model_type.endswith("_moe"):
        sizes |= {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "norm_topk_prob": True}
        sizes |= {"moe_intermediate_size": EXPERT_INNER}
    transformers.AutoConfig.for_model(model_type, **sizes | settings).save_pretrained(folder)
    return folder


def twin_of(source, folder, preset, config):
    anyshard.export(source, folder, to="huggingface", transform=preset, config=config)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def largest_difference(model, logits):
    assert logits.std() > 0.5
    with torch.no_grad():
        return (model(TOKENS[None]).logits[0] - logits).abs().max().item()


def weights_in(folder):
    return load_file(folder / "model.safetensors")
