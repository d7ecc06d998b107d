"""Imports of what the real Trainer and Accelerate write, and runs that resume from them."""

import pytest
import torch

import anyshard
import anyshard.torch
from anyshard._formats.trainer.orders import FAMILIES
from support import hugging_face_jobs as jobs
from support.foreign import as_numpy, imported
from support.helpers import assert_same
from support.hugging_face_jobs import alone_and_offline  # noqa: F401
from support.pretrained import assert_same_weights, tiny
from support.rust import said
from support.torch_ranks import assert_equal, on_ranks, state_by_name

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore::UserWarning")]

DATA = [{"input_ids": row, "labels": row} for row in jobs.ROWS]
SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 11, "num_attention_heads": 2}


def llama(seed=0):
    return tiny("LlamaForCausalLM", seed, attention_dropout=0.2, tie_word_embeddings=True)


def opt(seed=0):
    """Its order is k, v, q, and its layer 10 sorts before its layer 2."""
    import transformers

    torch.manual_seed(seed)
    return transformers.OPTForCausalLM(
        transformers.OPTConfig(**SIZES, ffn_dim=8, word_embed_proj_dim=16)
    )


def mixtral(seed=0):
    """Its experts are saved one by one, and trained as one tensor."""
    return tiny("MixtralForCausalLM", seed)


def lora(seed=0, targets="all-linear", base=llama):
    import peft

    model = base()
    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets))


def lora_on_opt(seed=0):
    return lora(seed, ["q_proj", "v_proj"], opt)


def trainer_in(run, model, *, ours=False, **settings):
    import transformers

    from anyshard.integrations.transformers import Trainer

    usual = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 4, "use_cpu": True}
    usual |= {"learning_rate": 0.01, "weight_decay": 0.1, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(run), **usual | settings)
    return (Trainer if ours else transformers.Trainer)(model, arguments, train_dataset=DATA)


def trained(trainer, resume=None):
    trainer.train(resume and str(resume))
    model = trainer.accelerator.unwrap_model(trainer.model)
    return state_by_name(model, trainer.optimizer), trainer.lr_scheduler.state_dict()


def assert_named(checkpoint, live, optimizer="optimizer", prefix=""):
    """Each slot of the live job is there under its parameter's name, and no other is."""
    slots = {
        (prefix + name.replace(".default", ""), slot): tensor
        for name, each in live.items()
        for slot, tensor in each["state"].items()
        if slot != "step"
    }
    found = {(i.parameter, i.slot) for i in checkpoint.tensors.values() if i.optimizer == optimizer}
    assert found == slots.keys()
    for (name, slot), tensor in slots.items():
        assert_same(checkpoint.read(anyshard.slot_name(name, slot, optimizer)), as_numpy(tensor))


def is_numbered(checkpoint, optimizer="optimizer"):
    return all(map(str.isdecimal, checkpoint.optimizers[optimizer].state))


@pytest.mark.parametrize("make", [llama, opt, mixtral, lora, lora_on_opt])
def test_our_trainer_resumes_from_an_import_of_the_stock_ones(tmp_path, path, make):
    expected = trained(trainer_in(tmp_path / "run", make()))
    last = imported(tmp_path / "run", tmp_path / "last")
    assert last.values["step"] == 4
    if make is lora_on_opt:  # Nothing in its folder tells q from v, until the config does.
        assert is_numbered(last)
        opt().config.save_pretrained(tmp_path / "base")
        last = imported(tmp_path / "run", tmp_path / "named", config=tmp_path / "base")
    if make is mixtral:
        fused = expected[0]["model.layers.1.mlp.experts.gate_up_proj"]["state"]["exp_avg"]
        up = last.read("optimizer/model.layers.1.block_sparse_moe.experts.10.w3.weight/exp_avg")
        assert_same(up, as_numpy(fused[10, 24:]))
    else:
        assert_named(last, expected[0])
    imported(tmp_path / "run/checkpoint-2", path)
    assert_equal(trained(trainer_in(tmp_path / "on", make(1), ours=True), path), expected)


@pytest.mark.parametrize("optim", ["adafactor", "adamw_bnb_8bit"])
def test_slots_of_other_shapes_find_their_parameters(tmp_path, path, optim):
    def model(seed):
        return tiny("LlamaForCausalLM", seed, hidden_size=64)  # Smaller ones are kept in 32 bits.

    expected = trained(trainer_in(tmp_path / "run", model(0), optim=optim))
    last = imported(tmp_path / "run", tmp_path / "last")
    name = "model.layers.1.self_attn.k_proj.weight"
    slot = "exp_avg_sq_row" if optim == "adafactor" else "state1"
    (found,) = [i.name for i in last.tensors.values() if i.parameter == name and slot in i.slot]
    assert_same(last.read(found), as_numpy(expected[0][name]["state"][slot]))
    imported(tmp_path / "run/checkpoint-2", path)
    resumed = trainer_in(tmp_path / "on", model(1), ours=True, optim=optim)
    assert_equal(trained(resumed, path), expected)


def test_sharded_weights_and_a_save_of_only_the_model(tmp_path, path):
    live, _ = trained(trainer := trainer_in(tmp_path / "run", llama(), max_steps=2))
    ((folder := tmp_path / "run/checkpoint-2") / "model.safetensors").unlink()
    trainer.model.save_pretrained(folder, max_shard_size=4000)
    assert len(list(folder.glob("model-*.safetensors"))) > 2
    assert_named(imported(folder, path), live)
    anyshard.export(path, tmp_path / "hf", to="huggingface")
    assert_same_weights(type(trainer.model).from_pretrained(tmp_path / "hf"), trainer.model)

    trained(trainer_in(tmp_path / "light", llama(), max_steps=2, save_only_model=True))
    assert said(imported, tmp_path / "light/checkpoint-2", tmp_path / "weights") == ""
    weights = anyshard.open(tmp_path / "weights")
    assert (weights.values["step"], weights.optimizers) == (2, {})


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_a_familys_order_is_that_of_transformers(family):
    import transformers

    for kind in family.model_types:
        settings = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}
        config = transformers.AutoConfig.for_model(kind, **settings)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        names = [name for name, _ in model.named_parameters()]
        assert family.order(sorted(names)) == names


def on_two(rank, folder):
    jobs.as_launched(rank)
    for style in ("ddp", "FULL_STATE_DICT", "SHARDED_STATE_DICT"):
        if style != "ddp":
            jobs.use_fsdp(state_dict_type=style)
        settings = {"accelerator_config": {"use_configured_state": style != "ddp"}}
        expected = trained(trainer_in(run := folder / style, llama(), **settings))
        torch.distributed.barrier()
        if rank == 0:
            assert_named(imported(run, folder / f"{style}-4"), expected[0])
            imported(run / "checkpoint-2", folder / f"{style}-2")
        torch.distributed.barrier()
        resumed = trainer_in(folder / "on", llama(1), ours=True, save_strategy="no", **settings)
        assert_equal(trained(resumed, folder / f"{style}-2"), expected)


def test_two_ranks_resume_from_ddps_and_fsdps_files(tmp_path, path):
    on_ranks(2, on_two, tmp_path)
    assert (tmp_path / "FULL_STATE_DICT/checkpoint-4/pytorch_model_fsdp.bin").is_file()
    assert (tmp_path / "SHARDED_STATE_DICT/checkpoint-4/optimizer_0").is_dir()
    (tmp_path / "ddp/checkpoint-4/rng_state_1.pth").unlink()
    with pytest.raises(anyshard.Error, match=r"rank 1, of 2, is missing.*exclude='rng'"):
        imported(tmp_path / "ddp", path)
    assert imported(tmp_path / "ddp", path, exclude="rng").optimizers


class Tally:
    def __init__(self):
        self.state = {"total": torch.zeros(2)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def accelerated(seed, second, ours=False):
    import accelerate

    from anyshard.integrations.accelerate import Accelerator

    accelerator = (Accelerator if ours else accelerate.Accelerator)(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (seed + 3))
    models = [llama(seed).train(), second(seed + 5).train()]
    optimizers = [torch.optim.AdamW(each.parameters(), 0.01) for each in models]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers]
    accelerator.register_for_checkpointing(tally := Tally())
    accelerator.prepare(*models, *optimizers, *schedulers)

    def train():
        for _ in range(2):
            rows = jobs.ROWS[torch.randint(24, (4,))]
            for model, optimizer, scheduler in zip(models, optimizers, schedulers, strict=True):
                (loss := model(rows, labels=rows).loss).backward()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                tally.state = {"total": tally.state["total"] + loss.detach()}
        others = (*schedulers, tally, accelerator.scaler)
        return [*map(state_by_name, models, optimizers)], [each.state_dict() for each in others]

    return accelerator, train


def gpt2(seed):
    return tiny("GPT2LMHeadModel", seed)


@pytest.mark.parametrize(("second", "is_safe"), [(gpt2, True), (gpt2, False), (llama, True)])
def test_our_accelerator_resumes_several_models(tmp_path, path, second, is_safe):
    accelerator, train = accelerated(0, second)
    live, _ = train()
    accelerator.save_state(tmp_path / "saved", safe_serialization=is_safe)
    expected, checkpoint = train(), imported(tmp_path / "saved", path)
    if second is llama:  # Either optimizer could be either twin's.
        assert is_numbered(checkpoint) and is_numbered(checkpoint, "optimizer_1")
    else:
        assert_named(checkpoint, live[0])
        assert_named(checkpoint, live[1], "optimizer_1", "model_1.")
    accelerator, train = accelerated(1, second, ours=True)
    accelerator.load_state(path)
    assert_equal(train(), expected)
    written = anyshard.export(tmp_path / "saved", tmp_path / "w.safetensors", to="safetensors")
    assert not any(name.startswith("model_1.") for name in written)


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_plain_job_resumes_from_accelerates_state(tmp_path, path, is_in_place):
    import accelerate

    def job(seed):
        model = llama(seed).train()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def train(model, optimizer, scheduler):
        rows = jobs.ROWS[torch.randint(24, (4,))]
        model(rows, labels=rows).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return state_by_name(model, optimizer)

    project = accelerate.utils.ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
    accelerator = accelerate.Accelerator(cpu=True, project_config=project)
    train(*(parts := accelerator.prepare(*job(0))))
    accelerator.save_state()
    expected = train(*parts)
    state = dict(zip(("model", "optimizer", "scheduler"), parts := job(1), strict=True))
    source = tmp_path if is_in_place else imported(tmp_path, path).path
    anyshard.torch.load(source, state | {"rng": anyshard.torch.RNG()}, format="auto")
    assert_equal(train(*parts), expected)
