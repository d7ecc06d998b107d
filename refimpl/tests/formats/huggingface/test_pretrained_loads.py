"""A load into a transformers model gives what `from_pretrained` gives."""

import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import anyshard
from anyshard.torch import load, save
from support.helpers import refused
from support.pretrained import assert_same_weights, tiny, weights
from support.torch_ranks import assert_equal, on_ranks

pytestmark = pytest.mark.integration

MIXTRAL = "MixtralForCausalLM"
VARIED = [
    *(MIXTRAL, "Qwen3MoeForCausalLM", "ViTForImageClassification", "Dinov2Model"),
    "LlavaForConditionalGeneration",
]


def published(name, hub, change=None, **settings):
    (model := tiny(name, **settings)).save_pretrained(hub)
    if change:
        file = hub / "model.safetensors"
        save_file(change(load_file(file)), file, {"format": "pt"})
    return model


@pytest.mark.parametrize("name", VARIED)
def test_a_model_loads_its_own_folder_and_the_import_of_it(hub, path, name):
    model = published(name, hub)
    assert load_file(hub / "model.safetensors").keys() != model.state_dict().keys()
    anyshard.import_checkpoint(hub, path)
    for source in (hub, hub / "model.safetensors", path):
        loaded = tiny(name, 1)
        assert load(source, loaded, format="auto").unused == ()
        assert_same_weights(loaded, model)


def test_legacy_names_and_a_base_model_from_a_folder_with_a_head(hub):
    def legacy(name):
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    model = published("BertForPreTraining", hub, lambda held: {legacy(n): held[n] for n in held})
    held = load_file(hub / "model.safetensors")
    load(hub, loaded := tiny("BertForPreTraining", 1), format="safetensors")
    assert_same_weights(loaded, model)
    (hub / "model.safetensors").unlink()
    torch.save(held, hub / "pytorch_model.bin")
    report = load(hub, base := tiny("BertModel", 1), format="auto")
    assert_same_weights(base, model.bert)
    assert {name.split(".")[0] for name in report.unused} == {"cls"}


def test_a_model_with_a_head_from_a_base_folder_with_keys_that_are_ignored(hub):
    model = published("GPT2Model", hub, lambda held: held | {"h.0.attn.bias": torch.ones(8, 8)})
    report = load(hub, loaded := tiny("GPT2LMHeadModel", 1), format="auto")
    assert_same_weights(loaded.transformer, model)
    assert report.unused == ("h.0.attn.bias",)
    with refused("mismatch", "score.weight"):
        load(hub, tiny("GPT2ForSequenceClassification"), format="auto")


@pytest.mark.parametrize("key", ["model", "policy"])
@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda held: held | {"stray": torch.ones(1)}, "stray"),
        (
            lambda held: {n: held[n] for n in held if ".1.block_sparse_moe.experts.3." not in n},
            "10",
        ),
        (lambda held: {n: held[n] for n in held if "experts.3.w1" not in n}, "gate_up_proj"),
    ],
)
def test_a_folder_with_too_much_or_too_little_is_refused(hub, key, change, word):
    published(MIXTRAL, hub, change)
    with pytest.raises(anyshard.Error, match=word):
        load(hub, {key: (model := tiny(MIXTRAL, 1))}, format="auto")
    assert_same_weights(model, tiny(MIXTRAL, 1))


def test_under_any_key_and_compiled(hub):
    model = published(MIXTRAL, hub)
    policy, reference = tiny(MIXTRAL, 1), tiny(MIXTRAL, 2)
    reference.model.layers[0] = torch.compile(layer := reference.model.layers[0])
    with torch.inference_mode():
        load(hub, {"policy": torch.compile(policy), "reference": reference}, format="auto")
    reference.model.layers[0] = layer
    assert_same_weights(policy, model)
    assert_same_weights(reference, model)


def test_after_a_transform_and_beside_a_rename(path):
    model = tiny(MIXTRAL)
    model.save_pretrained(hub := path.with_name("hub"))
    held = load_file(hub / "model.safetensors")
    held |= {"old.head": torch.rand(32, 16)}
    anyshard.save(path, {f"net.{name}": tensor for name, tensor in held.items()})
    steps = [{"rename": "net.*", "to": "*"}]
    rename = {"lm_head.weight": "old.head"}
    report = load(path, loaded := tiny(MIXTRAL, 1), transform=steps, rename=rename, partial=True)
    assert_equal(weights(loaded), weights(model) | {"lm_head.weight": held["old.head"]})
    assert report.unused == ("lm_head.weight",)


def test_megatrons_tensors_go_through_the_preset_and_then_the_table(hub, path):
    model = published(MIXTRAL, hub)
    anyshard.export(hub, path, to="safetensors", transform="hf-to-megatron")
    assert any("linear_qkv" in name for name in load_file(path))
    loaded = tiny(MIXTRAL, 1)
    load(path, {"policy": loaded}, format="auto", transform="megatron-to-hf")
    assert_same_weights(loaded, model)


def test_optimizer_state_follows_a_legacy_name(path):
    (model := tiny("BertModel")).embeddings.LayerNorm.register_parameter(
        "gamma", gamma := model.embeddings.LayerNorm._parameters.pop("weight")
    )
    gamma.grad = torch.rand(16)
    (optimizer := torch.optim.Adam([gamma])).step()
    save(path, {"model": model, "optimizer": optimizer})
    weight = (loaded := tiny("BertModel", 1)).embeddings.LayerNorm.weight
    load(path, {"model": loaded, "optimizer": (resumed := torch.optim.Adam([weight]))})
    assert_equal(resumed.state[weight], optimizer.state[gamma])


@pytest.fixture
def register():
    """Give Llama an entry in the table, as the library lets a program do."""
    from transformers import conversion_mapping, core_model_loading

    def add(operation):
        entry = core_model_loading.WeightConverter("q_proj.weight", "q_proj.weight", [operation])
        conversion_mapping.register_checkpoint_conversion_mapping("llama", [entry], overwrite=True)

    yield add
    conversion_mapping.register_checkpoint_conversion_mapping("llama", None, overwrite=True)


def test_a_conversion_that_keeps_names_and_shapes_is_made_exactly_once(register, hub, path, out):
    from transformers.core_model_loading import PermuteForRope

    register(PermuteForRope())
    model, name = published("LlamaForCausalLM", hub), "model.layers.0.self_attn.q_proj.weight"
    assert not torch.equal(load_file(hub / "model.safetensors")[name], model.state_dict()[name])
    save(path, model)
    anyshard.import_checkpoint(hub, imported := path.with_name("imported"))
    # A job may keep its first folder's config as a value of its own.
    save(keeping := path.with_name("keeping"), {"model": model, **anyshard.open(imported).values})
    for source in (hub, imported, path, keeping):
        load(source, loaded := tiny("LlamaForCausalLM", 1), format="auto")
        assert_same_weights(loaded, model)
        load(source, base := tiny("LlamaModel", 1), format="auto")
        assert_same_weights(base, model.model)
        anyshard.export(source, out, to="huggingface", overwrite=True)
        assert anyshard.diff(hub, out, tensors_only=True) == []


@pytest.mark.parametrize(
    "move",
    [
        lambda w: w.t().reshape(4, 4, 16).permute(1, 2, 0).flatten(1).reshape(16, 16),
        lambda w: torch.cat([w[-3:], w[:-3]])[:, [*range(8, 16), *range(-16, -8)]],
        lambda w: torch.stack(w.unbind(1)[::-1], -1).unsqueeze(0).squeeze(),
        lambda w: torch.cat([*w.split(5, 1)[::-1]], 1).transpose(-1, 0).contiguous(),
        lambda w: torch.cat([w[-1][None], *w.split([7, 8, 1])[:2]]).unflatten(0, (-1, 1))[:, 0],
    ],
)
def test_whatever_only_moves_elements_is_followed(register, hub, move):
    model = published("LlamaForCausalLM", hub)
    register(operation(move))
    load(hub, loaded := tiny("LlamaForCausalLM", 1), format="auto")
    assert_same_weights(loaded, type(model).from_pretrained(hub))
    assert not torch.equal(*(m.model.layers[0].self_attn.q_proj.weight for m in (loaded, model)))


def operation(function):
    from transformers.core_model_loading import ConversionOps

    class Own(ConversionOps):
        def convert(self, input_dict, **_):
            return {name: function(tensors[0]) for name, tensors in input_dict.items()}

    return Own()


def test_a_conversion_that_changes_values_is_refused_by_name(register, hub, path):
    save(path, model := published("LlamaForCausalLM", hub))
    register(operation(lambda weight: 2 * weight))
    with refused("invalid_argument", "layers.0.self_attn.q_proj.weight", "mul", hub):
        load(hub, tiny("LlamaForCausalLM"), format="auto")
    load(path, loaded := tiny("LlamaForCausalLM", 1))
    assert_same_weights(loaded, model)


@pytest.mark.parametrize("is_older", [True, False])
def test_a_version_with_another_table_loads_what_needs_none(hub, monkeypatch, is_older):
    model, loaded = published("LlamaForCausalLM", hub), tiny("LlamaForCausalLM", 1)
    if is_older:
        monkeypatch.setitem(sys.modules, "transformers.core_model_loading", None)
    else:
        monkeypatch.delattr("transformers.core_model_loading.rename_source_key")
    load(hub, loaded, format="auto")
    assert_same_weights(loaded, model)


def sharded_and_staged(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    for name, parts in (
        (MIXTRAL, lambda model: [*model.model.layers, model.model, model]),
        ("LlavaForConditionalGeneration", lambda model: [model.model.vision_tower, model]),
    ):
        for part in parts(model := tiny(name, 1)):
            fully_shard(part, mesh=mesh)
        load(folder / name, model, format="auto")
        assert_same_weights(model, tiny(name))
        model.config.seen_by = rank
        save(folder / f"{name}-saved", model)

    load(folder / MIXTRAL, DistributedDataParallel(model := tiny(MIXTRAL, 1)), format="auto")
    assert_same_weights(model, tiny(MIXTRAL))

    stage, expected = (tiny(MIXTRAL, seed, tie_word_embeddings=True) for seed in (1, 0))
    stage.model.layers[1 - rank] = None
    if rank:
        stage.model.embed_tokens = None
    else:
        stage.lm_head = stage.model.norm = None
    assert load(folder / "tied", stage, format="auto").unused == ()
    assert_equal(weights(stage), {n: expected.state_dict()[n] for n in stage.state_dict()})


def test_ranks_that_shard_wrap_or_each_hold_a_stage(tmp_path, out):
    names = [MIXTRAL, "LlavaForConditionalGeneration"]
    for name in names:
        published(name, tmp_path / name)
    published(MIXTRAL, tmp_path / "tied", tie_word_embeddings=True)
    on_ranks(2, sharded_and_staged, tmp_path)
    for name in names:
        anyshard.export(tmp_path / f"{name}-saved", out, to="huggingface", overwrite=True)
        assert anyshard.diff(tmp_path / name, out, tensors_only=True) == []


@pytest.mark.download
@pytest.mark.parametrize(
    ("repository", "name"),
    [
        ("openai-community/gpt2", "GPT2LMHeadModel"),
        ("google-bert/bert-base-uncased", "BertForPreTraining"),
        ("google-bert/bert-base-uncased", "BertModel"),
        ("google-t5/t5-small", "T5ForConditionalGeneration"),
    ],
)
def test_published_folders(repository, name):
    import transformers
    from huggingface_hub import hf_hub_download

    files = [hf_hub_download(repository, each) for each in ("config.json", "model.safetensors")]
    folder = files[0].removesuffix("config.json")
    expected = getattr(transformers, name).from_pretrained(folder)
    load(folder, model := type(expected)(expected.config), format="auto")
    assert_same_weights(model, expected)
