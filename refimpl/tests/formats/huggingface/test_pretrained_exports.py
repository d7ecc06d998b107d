"""An export is the folder that transformers or PEFT would have written."""

import json
import subprocess
import sys
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader

import anyshard
from anyshard.torch import load, save
from support.foreign import FIXTURES
from support.pretrained import assert_same_weights, tiny
from support.torch_ranks import assert_equal

pytestmark = pytest.mark.integration

LLAMA, MIXTRAL = "LlamaForCausalLM", "MixtralForCausalLM"
TOKENS = torch.tensor([[3, 1, 4, 1, 5]])


def said(source, out, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        anyshard.export(source, out, to="huggingface", overwrite=True, **options)
    return "\n".join(str(each.message) for each in caught)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (MIXTRAL, {"tie_word_embeddings": True}),
        ("Qwen3MoeForCausalLM", {}),
        ("ViTForImageClassification", {}),
        ("Dinov2Model", {}),
        ("LlavaForConditionalGeneration", {}),
    ],
)
def test_a_saved_model_comes_out_as_save_pretrained_writes_it(path, hub, out, name, settings):
    model = tiny(name, **settings).bfloat16()
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    (optimizer := torch.optim.Adafactor(model.parameters())).step()  # It could not follow.
    save(path, {"policy": model, "optimizer": optimizer})
    model.save_pretrained(hub)
    assert said(path, out) == ""
    assert anyshard.diff(hub, out, tensors_only=True) == []
    assert {each.name for each in out.iterdir()} == {each.name for each in hub.iterdir()}
    assert_same_weights(type(model).from_pretrained(out), model)
    # With no record of where the tensors are from, their names show that they are converted.
    assert said(hub / "model.safetensors", out, config=hub / "config.json") == ""
    assert anyshard.diff(hub, out, tensors_only=True) == []


def test_a_tie_keeps_both_names_unless_the_tensors_are_converted(path, hub, out):
    save(path, model := tiny(LLAMA, tie_word_embeddings=True))
    model.save_pretrained(hub)
    assert said(path, out) == ""
    assert load_file(out / "model.safetensors").keys() == model.state_dict().keys()
    steps = [{"rename": "model.norm.weight", "to": "x"}, {"rename": "x", "to": "model.norm.weight"}]
    for config in (None, hub):
        assert said(path, out, transform=steps, config=config) == ""
        assert anyshard.diff(hub, out, tensors_only=True) == []


def test_the_generation_config_and_the_tokenizer_travel(path, hub, out):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "tea": 1, "time": 2}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    templates = {"default": "{{ messages[0].content }} time", "tool_use": "tea"}
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=templates).save_pretrained(hub)
    save(path, model := tiny(LLAMA))
    model.generation_config.eos_token_id = [2, 5]
    model.save_pretrained(hub)
    assert said(path, out, config=hub) == ""
    assert AutoModelForCausalLM.from_pretrained(out).generation_config.eos_token_id == [2, 5]
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer.chat_template == templates
    assert tokenizer.apply_chat_template([{"content": "tea"}])["input_ids"] == [1, 2]


def test_a_folder_that_its_model_cannot_load_warns(path, out, tmp_path):
    save(path, tiny(LLAMA))
    assert "lacks 'model.norm.weight'" in said(path, out, exclude="model.norm.weight")
    assert "no place for 'head'" in said(path, out, rename={"lm_head.weight": "head"})
    tiny(LLAMA, vocab_size=40).config.save_pretrained(tmp_path)  # It names no class.
    message = said(path, out, config=tmp_path)
    assert "'lm_head.weight' ((32, 16), not (40, 16))" in message and LLAMA in message
    megatron = FIXTURES / "megatron-torch-dist/checkpoint"
    assert "try transform='megatron-to-hf'" in said(megatron, out, config=tmp_path)


def test_a_configs_own_code_is_never_run(path, hub, out):
    save(path, model := tiny(MIXTRAL))
    model.save_pretrained(hub)
    (hub / "own.py").write_text("raise SystemExit")
    config = json.loads((hub / "config.json").read_text())
    config |= {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (hub / "config.json").write_text(json.dumps(config | {"attn_implementation": "someone/own"}))
    assert said(path, out, config=hub) == ""
    assert anyshard.diff(hub, out, tensors_only=True) == []
    (hub / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    assert "not checked" in said(path, out, config=hub)
    assert not (out / "own.py").exists()


@pytest.mark.parametrize("absent", [None, "transformers"])
def test_a_program_that_exports_does_not_load_the_libraries(path, hub, out, absent):
    save(path, model := tiny(MIXTRAL))
    model.save_pretrained(hub)
    program = f"""if True:
        import sys, anyshard
        sys.modules[{absent!r}] = None
        anyshard.export(*sys.argv[1:], to="huggingface")
        assert not sys.modules.get("torch") and not sys.modules.get("transformers")
    """
    run = subprocess.run([sys.executable, "-c", program, path, out], capture_output=True, text=True)
    assert (run.returncode, "not checked" in run.stderr) == (0, bool(absent)), run.stderr
    assert (anyshard.diff(hub, out, tensors_only=True) == []) != bool(absent)
    assert_same_weights(type(model).from_pretrained(out), model)


def test_a_config_that_cannot_be_recorded_does_not_fail_the_save(path):
    (model := tiny(LLAMA)).config.hook = lambda: None
    save(path, model)
    load(path, loaded := tiny(LLAMA, 1))
    assert_same_weights(loaded, model)
    save(path, {"model": loaded, "huggingface_files": "mine"}, overwrite=True)
    assert anyshard.open(path).values == {"huggingface_files": "mine"}


@pytest.mark.filterwarnings("error:.*huggingface_files")
def test_what_a_save_records_is_not_among_the_jobs_values(path, hub, out):
    save(path, {"model": (model := tiny(LLAMA)), "step": 3})
    assert anyshard.open(path).values == {"step": 3}
    anyshard.export(path, out, to="dcp", model_key="")
    keys = FileSystemReader(out).read_metadata().state_dict_metadata.keys()
    assert keys == {*model.state_dict(), "step"}
    anyshard.export(path, hub, to="boostr")


def adapted(kind, name="default", **settings):
    import peft

    config = getattr(peft, kind)(task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(tiny(LLAMA, attention_bias=True), config, adapter_name=name)
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter.uniform_(-0.3, 0.3)
    return model.eval()


def assert_loads_as(folder, model):
    from peft import PeftModel

    loaded = PeftModel.from_pretrained(tiny(LLAMA, attention_bias=True), folder)
    assert_equal(loaded(input_ids=TOKENS).logits, model(input_ids=TOKENS).logits)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "name", "settings"),
    [
        ("LoraConfig", "default", {"modules_to_save": ["lm_head"]}),
        ("LoraConfig", "model", {"use_dora": True, "bias": "lora_only"}),
        ("LoraConfig", "layers", {"target_modules": ["embed_tokens", "k_proj"], "bias": "all"}),
        ("LoraConfig", "default", {"trainable_token_indices": [1, 3]}),
        ("IA3Config", "default", {}),
        ("PrefixTuningConfig", "default", {"num_virtual_tokens": 2}),
    ],
)
def test_a_peft_model_comes_out_as_its_adapter(path, hub, out, kind, name, settings):
    save(path, model := adapted(kind, name, **settings))
    model.save_pretrained(hub)
    assert said(path, out) == ""
    assert anyshard.diff(hub if name == "default" else hub / name, out, tensors_only=True) == []
    assert not (out / "config.json").exists()
    assert_loads_as(out, model)


def test_of_several_adapters_the_active_one_or_the_one_that_is_left(path, out):
    from peft import LoraConfig

    model = adapted("LoraConfig")
    model.add_adapter("other", LoraConfig(r=3, init_lora_weights=False))
    model.set_adapter("other")
    model.base_model.model.lm_head.weight.requires_grad = True
    save(path, model)
    message = said(path, out)
    assert "exclude '*.other.*'" in message and "lm_head.weight', which the job was" in message
    assert_loads_as(out, model)
    said(path, out, exclude="*.other.*")
    model.set_adapter("default")
    assert_loads_as(out, model)


def test_an_adapter_that_transformers_added(path, out):
    from peft import LoraConfig

    (model := tiny(LLAMA, attention_bias=True)).add_adapter(LoraConfig(init_lora_weights=False))
    save(path, model)
    assert said(path, out) == ""
    assert_loads_as(out, model)


def test_an_adapter_that_peft_has_to_compute_warns(path, out):
    save(path, adapted("PromptEncoderConfig", num_virtual_tokens=2))
    assert "only PEFT can make this P_TUNING adapter" in said(path, out)
    assert not (out / "adapter_config.json").exists()


def test_a_config_in_the_destination_comes_before_the_recorded_one(path, tmp_path):
    save(path, model := tiny(LLAMA))
    model.config.max_position_embeddings = 77
    model.config.save_pretrained(tmp_path / "out")
    assert said(path, tmp_path / "out") == ""
    assert json.loads((tmp_path / "out/config.json").read_text())["max_position_embeddings"] == 77


def test_names_that_the_user_has_chosen_are_kept(path, tmp_path):
    save(path, model := tiny(MIXTRAL))
    said(path, tmp_path / "out", rename={"model.*": "*"})
    names = {name.removeprefix("model.") for name in model.state_dict()}
    assert load_file(tmp_path / "out/model.safetensors").keys() == names
