"""The rule, with the real torchao, bitsandbytes, PEFT, Transformers, Accelerate and Fabric."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import anyshard
from anyshard.torch import load, save, save_async
from support.helpers import refused
from support.resuming import NATIVE, ROUTES, check_resumes, flattened, mlp, train, with_optimizer
from support.torch_ranks import assert_equal, on_ranks

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def without_compiling():
    with torch.compiler.set_stance("force_eager"):
        yield


def made_by(name):
    """Imported late, since `make test` collects this file too."""
    module, _, kind = name.rpartition(".")
    return getattr(__import__(module, fromlist=[kind]), kind)


LOW_BIT = [f"torchao.optim.AdamW{bits}" for bits in ("8bit", "4bit", "Fp8")]
OTHERS = [
    *(f"bitsandbytes.optim.{kind}" for kind in ("AdamW8bit", "Lion8bit", "AdEMAMix8bit", "Adam")),
    *(f"pytorch_optimizer.{kind}" for kind in ("SOAP", "Prodigy", "MADGRAD", "FlashAdamW", "SPAM")),
]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LOW_BIT + OTHERS)
def test_optimizers(path, name, dtype, route):
    if route == "dcp" and name.endswith(("MADGRAD", "SPAM")):
        pytest.skip("DCP's get_optimizer_state_dict fails on state that is no parameter's")

    def make():
        return with_optimizer(mlp(64).to(dtype), made_by(name), lr=0.01)

    check_resumes(make, route, path)


@pytest.mark.parametrize("route", ROUTES[:3])
def test_an_optimizer_around_another(path, route):
    def make():
        state = with_optimizer(mlp())
        return state | {
            "optimizer": made_by("pytorch_optimizer.Lookahead")(state["optimizer"], k=2)
        }

    check_resumes(make, route, path)


def frozen_then_head(frozen):
    return nn.Sequential(nn.Linear(4, 128), frozen.requires_grad_(False), nn.Linear(128, 2))


def int8():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(frozen := nn.Sequential(nn.Linear(128, 128)), Int8WeightOnlyConfig())
    return frozen_then_head(frozen)


def nf4():
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

    class Nf4(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(to_nf4(torch.randn(128, 128), 64, 64), requires_grad=False)

        def forward(self, inputs):
            return linear_nf4(inputs, self.weight)

    return frozen_then_head(Nf4())


def int8_training():
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import quantize_

    quantize_(model := mlp(64), int8_weight_only_quantized_training())
    return model


def bnb_int8():
    layer = made_by("bitsandbytes.nn.Linear8bitLt")(128, 128, has_fp16_weights=False)
    return frozen_then_head(layer.to("cpu"))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("model", [int8, nf4, int8_training, bnb_int8])
def test_quantized_weights(path, model, route):
    if (model, route) == (int8_training, "dcp"):
        pytest.skip("DCP cannot save this subclass")
    kind = made_by("torchao.optim._AdamW") if model is int8_training else optim.AdamW
    check_resumes(lambda: with_optimizer(model(), kind), route, path)


def test_a_4_bit_layer_of_bitsandbytes_is_restored_or_refused(path):
    def make(seed, **options):
        torch.manual_seed(seed)
        return made_by("bitsandbytes.nn.Linear4bit")(128, 128, quant_type="nf4", **options).to(
            "cpu"
        )

    save(path, first := make(0, compress_statistics=False))
    load(path, second := make(1, compress_statistics=False))
    assert_equal(second.state_dict(), first.state_dict())
    save(path, make(0), overwrite=True)  # Its nested offset is only written, as text.
    with refused("mismatch", "quant_state", "does not read it back"):
        load(path, make(1))


def llama():
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=32, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    return AutoModelForCausalLM.from_config(config)


def lora(model=None):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model or llama(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def language_loss(state):
    tokens = torch.randint(32, (2, 5))
    return state["model"](input_ids=tokens, labels=tokens).loss


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("model", [llama, lora])
@pytest.mark.parametrize("name", ["torch.optim.AdamW", "transformers.Adafactor"])
def test_transformers_and_peft(path, caplog, model, name, route):
    def make():
        kind = made_by(name)
        if "Adafactor" in name:
            kind = functools.partial(kind, relative_step=False)
        state = with_optimizer(model(), kind)
        schedule = made_by("transformers.get_cosine_schedule_with_warmup")
        return state | {"scheduler": schedule(state["optimizer"], 2, 10)}

    check_resumes(make, route, path, language_loss)
    assert not [each for each in caplog.records if each.name == "anyshard"]


def test_an_adapter_with_only_its_own_optimizer(path):
    def make(seed):
        torch.manual_seed(0)
        base = llama()
        torch.manual_seed(seed)
        job = with_optimizer(lora(base))
        return job, job | {"model": made_by("peft.get_peft_model_state_dict")(job["model"])}

    (first, saved), (second, loaded) = make(1), make(2)
    train(first, range(2), language_loss)
    save(path, saved)
    assert all("lora" in name for name in anyshard.open(path).tensors)
    load(path, loaded)
    assert_equal(*(train(job, range(2, 4), language_loss) for job in (second, first)))


def test_a_model_that_was_made_on_meta_is_told_of_its_rotary_buffer(path, caplog):
    save(path, llama())
    with torch.device("meta"):
        model = llama()
    model.to_empty(device="cpu").model.rotary_emb.inv_freq.zero_()
    load(path, model)
    assert "rotary_emb.inv_freq" in caplog.text


def accelerated(model, optimizer):
    return made_by("accelerate.Accelerator")(cpu=True).prepare(model, optimizer)


def with_fabric(model, optimizer):
    return made_by("lightning_fabric.Fabric")(accelerator="cpu", devices=1).setup(model, optimizer)


@pytest.mark.parametrize("route", ROUTES[:3])
@pytest.mark.parametrize("wrap", [accelerated, with_fabric])
def test_a_trainers_wrapper_counts_as_what_it_wraps(path, wrap, route):
    def make(kind=optim.AdamW):
        parts = wrap(*with_optimizer(mlp(), kind).values())
        return dict(zip(("model", "optimizer"), parts, strict=True))

    check_resumes(make, route, path)
    load(path, with_optimizer(mlp()))
    if route in NATIVE:
        with refused("mismatch", "is RAdam, but AdamW was saved"):
            load(path, make(optim.RAdam))


def sharded(model):
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


def low_bit_job(name, rows, seed):
    torch.manual_seed(seed)
    model = sharded(nn.Sequential(nn.Linear(4, 64), nn.Linear(64, rows)))
    return with_optimizer(model, made_by(name), lr=0.01)


def moments_of(state):
    return flattened(state["optimizer"].state[state["model"][1].weight]["exp_avg"])


def copied(moments):
    parts = moments.items() if isinstance(moments, dict) else ()
    return {key: each.view(torch.uint8).clone() for key, each in parts}


def low_bit(rank, path, name, rows):
    with torch.compiler.set_stance("force_eager"):
        train(first := low_bit_job(name, rows, 0), range(2))
        save_async(path, first).wait()
        saved = copied(moments_of(first))
        parts = dict(zip(first, get_state_dict(*first.values()), strict=True))
        dcp.save(parts, checkpoint_id=path.with_name("dcp"))
        if not rank:
            anyshard.import_checkpoint(path.with_name("dcp"), path.with_name("imported"))
        dist.barrier()
        expected = train(first, range(2, 5)), moments_of(first)
        for source in (path, path.with_name("imported")):
            second = low_bit_job(name, rows, 1)
            for _ in range(2):  # With no state, and then in place.
                load(source, second)
                assert_equal((train(second, range(2, 5)), moments_of(second)), expected)
    return saved


def low_bit_elsewhere(rank, path, name, rows):
    load(path, state := low_bit_job(name, rows, 1))
    loaded = copied(moments_of(state))
    with torch.compiler.set_stance("force_eager"):
        train(state, range(1))
    return loaded


def joined(shards):
    return {key: torch.cat([each[key] for each in shards]) for key in ("codes", "scale")}


@pytest.mark.parametrize(
    ("name", "rows", "before"), [*((name, 384, 2) for name in LOW_BIT), (LOW_BIT[1], 286, 3)]
)
def test_low_bit_state_under_fsdp_moves_to_other_ranks(path, name, rows, before):
    saved = joined(on_ranks(before, low_bit, path, name, rows))
    assert_equal(joined(on_ranks(4, low_bit_elsewhere, path, name, rows)), saved)
    assert_equal(joined([low_bit_elsewhere(0, path, name, rows)]), saved)


def off_the_blocks(rank, path, name, rows):
    with refused("mismatch", "'optimizer/1.weight/exp_avg'", "OptimState8bit"):
        load(path, low_bit_job(name, rows, 1))


@pytest.mark.parametrize("rows", [257, 136])
def test_low_bit_state_that_cannot_be_cut_again_is_refused(path, rows):
    """Of 257 rows, one rank's are quantized and the other's are not."""
    on_ranks(2, low_bit, path, LOW_BIT[0], rows)
    on_ranks(3, off_the_blocks, path, LOW_BIT[0], rows)


def float8():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model = nn.Sequential(nn.Linear(4, 32), nn.Sequential(nn.Linear(32, 32)))
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    convert_to_float8_training(model[1], config=config)
    return model


def quantized_and_sharded(rank, path, name):
    def make(seed):
        torch.manual_seed(seed)
        return sharded(globals()[name]())

    save(path, first := make(0))
    load(path, second := make(1))
    assert_equal(flattened(dict(second.state_dict())), flattened(dict(first.state_dict())))


@pytest.mark.parametrize("name", ["nf4", "int8_training", "float8"])
def test_quantized_weights_under_fsdp(path, name):
    on_ranks(2, quantized_and_sharded, path, name)
    if name == "float8":  # It only wraps its elements, so any job can load them.
        torch.manual_seed(0)
        expected = flattened(float8()[1][0].weight)["_tensor"]
        load(path, plain := nn.Sequential(nn.Linear(4, 32), nn.Sequential(nn.Linear(32, 32))))
        assert_equal(plain[1][0].weight, expected)
