"""The Trainer, with the real transformers, accelerate and peft."""

import dataclasses
import json
import shutil

import pytest
import torch

import anyshard
import anyshard.torch
from support import hugging_face_jobs as jobs
from support.hugging_face_jobs import alone_and_offline, names_in  # noqa: F401
from support.pretrained import assert_same_weights, tiny, weights
from support.torch_ranks import assert_equal, on_ranks, state_by_name

pytestmark = pytest.mark.integration

DATA = [{"input_ids": row, "labels": row} for row in jobs.ROWS]


def llama(seed=0):
    return tiny("LlamaForCausalLM", seed, attention_dropout=0.2, tie_word_embeddings=True)


def lora(seed=0, base=None):
    import peft

    base = base or llama()
    torch.manual_seed(seed)
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], modules_to_save=["norm"], lora_dropout=0.1
    )
    return peft.get_peft_model(base, config)


def trainer_in(run, model=None, *, kind=None, stock=False, extra=None, **settings):
    import transformers

    from anyshard.integrations.transformers import Trainer

    kind = kind or (transformers.Trainer if stock else Trainer)
    usual = {"max_steps": 8, "save_steps": 2, "per_device_train_batch_size": 4, "use_cpu": True}
    usual |= {"learning_rate": 0.01, "weight_decay": 0.1, "warmup_steps": 2, "logging_steps": 2}
    usual |= {"report_to": [], "disable_tqdm": True}
    arguments = transformers.Seq2SeqTrainingArguments(str(run), **usual | settings)
    data = {"train_dataset": DATA, "eval_dataset": DATA[:4]}
    return kind(model or llama(), arguments, **data, **extra or {})


def state_of(trainer):
    model = trainer.accelerator.unwrap_model(trainer.model)
    return state_by_name(model, trainer.optimizer), trainer.lr_scheduler.state_dict()


def trained(trainer, resume=None):
    trainer.train(resume)
    losses = [(each["step"], each["loss"]) for each in trainer.state.log_history if "loss" in each]
    return state_of(trainer), losses


def callback(**events):
    import transformers

    methods = {name: lambda *_, act=act, **__: act() and None for name, act in events.items()}
    return type("Watcher", (transformers.TrainerCallback,), methods)()


def steps_in(run):
    return sorted(int(name.partition("-")[2]) for name in names_in(run))


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize("make", [llama, lora])
def test_a_resumed_run_equals_the_stock_trainers_unbroken_one(tmp_path, make, async_save):
    expected = trained(trainer_in(tmp_path / "stock", make(), stock=True, save_strategy="no"))
    run, extra = tmp_path / "run", {"async_save": async_save}
    assert_equal(trained(trainer_in(run, make(), extra=extra)), expected)
    assert steps_in(run) == [2, 4, 6, 8]
    for step in (4, 6):  # Within an epoch, and at its end.
        resumed = trainer_in(run, make(seed=1), extra=extra)
        assert_equal(trained(resumed, run / f"checkpoint-{step}"), expected)
    assert len(names_in(run / "checkpoint-8")) == len(names_in(run / "checkpoint-2")) == 3


def test_it_takes_over_from_the_stock_trainer(tmp_path):
    expected = trained(trainer_in(tmp_path, stock=True))
    old = (tmp_path / "checkpoint-6/model.safetensors").read_bytes()
    shutil.rmtree(tmp_path / "checkpoint-8")
    (tmp_path / "checkpoint-6/trainer_state.json").unlink()  # As after a kill.
    assert_equal(trained(trainer_in(tmp_path, llama(1), save_total_limit=2), True), expected)
    assert steps_in(tmp_path) == [2, 4, 6, 8]
    assert not (tmp_path / "checkpoint-6/model.safetensors").exists()
    assert (tmp_path / "checkpoint-6/replaced-stock-files/model.safetensors").read_bytes() == old
    assert_equal(trained(trainer_in(tmp_path, llama(1)), tmp_path / "checkpoint-6"), expected)


def test_a_copy_resumes_without_the_json_file_and_is_left_as_it_is(tmp_path):
    expected = trained(trainer_in(tmp_path / "run"))
    anyshard.reshard(tmp_path / "run/checkpoint-4", copy := tmp_path / "copy", world_size=1)
    assert_equal(trained(trainer_in(tmp_path / "other", llama(1)), str(copy)), expected)
    assert "trainer_state.json" not in names_in(copy)


def killed(rank, run):
    jobs.die_before_committing("checkpoint-6")
    trainer_in(run, save_total_limit=1, extra={"async_save": True}).train()


def test_a_kill_during_a_save_costs_only_that_save(tmp_path):
    expected = trained(trainer_in(tmp_path / "whole", save_strategy="no"))
    on_ranks(1, killed, left := tmp_path / "left", dead=[0])
    assert steps_in(left) == [4, 6]
    with pytest.raises(anyshard.Error, match="never finished"):
        trainer_in(left).train(str(left / "checkpoint-6"))
    for save_steps in (2, 7):  # Step 6 is saved again, or never.
        run = shutil.copytree(left, tmp_path / str(save_steps))
        file = run / "checkpoint-4/trainer_state.json"  # Trainer takes its interval from here.
        file.write_text(json.dumps(json.loads(file.read_text()) | {"save_steps": save_steps}))
        assert_equal(trained(trainer_in(run, llama(1), save_total_limit=1), True), expected)
        assert steps_in(run) == [8]


@pytest.mark.parametrize(("limit", "kept"), [(1, [4]), (2, [4, 8]), (3, [4, 6, 8])])
@pytest.mark.parametrize(("make", "async_save"), [(llama, False), (lora, True)])
def test_the_best_is_kept_and_loaded(tmp_path, make, async_save, limit, kept):
    scores, seen = iter([1, 5, 2, 3]), []
    extra = {"async_save": async_save, "compute_metrics": lambda _: {"score": next(scores)}}
    extra["callbacks"] = [callback(on_save=lambda: seen.append(weights(model)))]
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_total_limit": limit}
    trainer = trainer_in(tmp_path, model := make(), extra=extra, **best, **settings)
    trainer.train()
    assert steps_in(tmp_path) == kept
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-4")
    assert_equal(weights(model), seen[1])


def test_rotation_spares_a_deltas_base_and_what_is_not_ours(tmp_path):
    trainer_in(run := tmp_path / "run", max_steps=2).train()
    (run / "checkpoint-1").mkdir()
    (run / "checkpoint-1/notes.txt").write_text("mine")
    base = {"base": run / "checkpoint-2", "inherit": ["model.norm.weight"]}
    anyshard.torch.save(tmp_path / "delta", llama(), **base)
    trainer_in(run, save_total_limit=1).train(True)
    assert steps_in(run) == [1, 2, 8]


def files_in(run):
    return {each: each.read_bytes() for each in run.rglob("*") if each.is_file()}


def test_rotation_takes_no_stock_file_and_no_checkpoint_of_another_kind(tmp_path):
    trainer_in(tmp_path, max_steps=2).train()
    trainer_in(tmp_path, max_steps=5, save_steps=1, stock=True).train()  # Step 2 now holds both.
    (tmp_path / "checkpoint-3/trainer_state.json").unlink()
    anyshard.torch.save(tmp_path / "checkpoint-0", llama())
    kept = {k: v for k, v in files_in(tmp_path).items() if k.parent.name != "checkpoint-4"}
    weights_at_4 = (tmp_path / "checkpoint-4/model.safetensors").read_bytes()
    kept[tmp_path / "checkpoint-4/replaced-stock-files/model.safetensors"] = weights_at_4
    anyshard.torch.save(tmp_path / "checkpoint-3", llama(), overwrite=True)
    (tmp_path / "checkpoint-3/zarr.json").unlink()  # As if it had never been committed.
    trainer_in(tmp_path, save_steps=4, save_total_limit=1).train()
    assert kept.items() <= files_in(tmp_path).items()
    assert not (tmp_path / "checkpoint-4/zarr.json").exists()
    for step in (3, 4):
        assert not list(tmp_path.glob(f"checkpoint-{step}/**/zarr.json"))


def test_rotation_takes_a_callbacks_files_but_follows_no_link(tmp_path):
    def add_files():
        folder = run / f"checkpoint-{trainer.state.global_step}"
        (folder / "samples.txt").write_text("a callback's")
        (folder / "link").symlink_to(other)

    run, other = tmp_path / "run", tmp_path / "other/checkpoint-2"
    trainer_in(other.parent, max_steps=2).train()
    before, extra = files_in(other), {"callbacks": [callback(on_save=add_files)]}
    trainer = trainer_in(run, max_steps=4, save_total_limit=1, extra=extra)
    (run / "checkpoint-1").symlink_to(other)
    trainer.train()
    assert steps_in(run) == [1, 4] and files_in(other) == before


def test_only_the_model_is_saved_on_request(tmp_path, caplog):
    (trainer := trainer_in(tmp_path, max_steps=2, save_only_model=True)).train()
    saved = anyshard.open(tmp_path / "checkpoint-2")
    assert {info.role for info in saved.tensors.values()} == {"parameter"}
    seen, model = [], llama(1)
    extra = {"callbacks": [callback(on_train_begin=lambda: seen.append(weights(model)))]}
    assert trainer_in(tmp_path, model, extra=extra).train(True).global_step == 8
    assert_equal(seen[0], weights(trainer.model))
    assert "optimizer starts afresh" in caplog.text


def test_a_subclass_that_skips_the_optimizer_still_gets_the_weights(tmp_path):
    (first := trainer_in(tmp_path, max_steps=2)).train()

    class Mine(type(first)):
        def _load_optimizer_and_scheduler(self, checkpoint):
            pass

    seen, model = [], llama(1)
    extra = {"callbacks": [callback(on_train_begin=lambda: seen.append(weights(model)))]}
    trainer_in(tmp_path, model, kind=Mine, max_steps=3, extra=extra).train(True)
    assert_equal(seen[0], weights(first.model))


def test_a_dataclass_in_the_log_is_saved_as_by_the_stock_trainer(tmp_path):
    note = dataclasses.make_dataclass("Note", ["size"])(3)
    noting = callback(on_train_begin=lambda: trainer.state.log_history.append({"note": note}))
    (trainer := trainer_in(tmp_path, max_steps=2, extra={"callbacks": [noting]})).train()
    state = json.loads((tmp_path / "checkpoint-2/trainer_state.json").read_text())
    assert state["log_history"][0] == {"note": {"size": 3}}


def test_a_relative_resumes_its_scaler_and_callbacks(tmp_path):
    import transformers

    from anyshard.integrations.transformers import TrainerMixin

    class Mine(TrainerMixin, transformers.Seq2SeqTrainer):
        pass

    def job(scale):
        stopping = transformers.EarlyStoppingCallback(99, early_stopping_threshold=100)
        settings = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
        settings["restore_callback_states_from_checkpoint"] = True
        trainer = trainer_in(tmp_path, kind=Mine, extra={"callbacks": [stopping]}, **settings)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", scale, growth_interval=3)
        return trainer

    (whole := job(4.0)).train()
    (resumed := job(1.0)).train(str(tmp_path / "checkpoint-4"))
    assert resumed.accelerator.scaler.get_scale() == whole.accelerator.scaler.get_scale() == 16
    stopping = resumed.pop_callback(transformers.EarlyStoppingCallback)
    assert stopping.early_stopping_patience_counter == 3
    with pytest.raises(TypeError, match="must come before"):
        type("Wrong", (transformers.Seq2SeqTrainer, TrainerMixin), {})


def test_a_checkpoint_exports_with_its_tokenizer_and_save_model_is_as_it_was(tmp_path):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a")
    extra = {"processing_class": tokenizer, "data_collator": transformers.default_data_collator}
    (trainer := trainer_in(tmp_path, max_steps=2, extra=extra)).train()
    trainer.save_model(tmp_path / "saved")
    anyshard.export(tmp_path / "checkpoint-2", tmp_path / "exported", to="huggingface")
    for folder in (tmp_path / "saved", tmp_path / "exported"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert_same_weights(loaded, trainer.model)
        assert transformers.AutoTokenizer.from_pretrained(folder).encode("b") == [1]


def test_a_peft_checkpoint_has_no_frozen_base_and_exports_as_an_adapter(tmp_path, caplog):
    import peft

    (trainer := trainer_in(tmp_path, lora(), max_steps=2)).train()
    saved = anyshard.open(path := tmp_path / "checkpoint-2")
    assert "base_model.model.model.embed_tokens.weight" not in saved.tensors
    assert len(trainer.model.state_dict()) == len(lora().state_dict())
    anyshard.export(path, tmp_path / "adapter", to="huggingface")
    assert_same_weights(
        peft.PeftModel.from_pretrained(llama(), tmp_path / "adapter"), trainer.model
    )
    (other := trainer_in(tmp_path, lora(1)))._load_from_checkpoint(str(path))
    assert_same_weights(other.model, trainer.model)
    assert not [each for each in caplog.records if each.name == "anyshard"]
    wider = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    with pytest.raises(anyshard.Error, match=r"v_proj\.lora_A"):
        trainer_in(tmp_path, wider).train(True)


def test_a_peft_checkpoint_has_embeddings_that_were_resized(tmp_path):
    import transformers

    def job(seed):
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        base.resize_token_embeddings(40, mean_resizing=False)
        return trainer_in(tmp_path / "run", lora(seed, base), max_steps=4)

    llama().save_pretrained(tmp_path / "base")
    with pytest.warns(UserWarning, match="resized"):
        expected = trained(job(0))
        assert_equal(trained(job(1), tmp_path / "run/checkpoint-2"), expected)


def test_a_failed_async_save_fails_the_training(tmp_path, monkeypatch):
    def full_disk(*arguments, **options):
        raise OSError("no space left")

    monkeypatch.setattr("anyshard._job.collective_save.commit_save", full_disk)
    with pytest.raises(OSError, match="no space"):
        trainer_in(tmp_path, max_steps=2, extra={"async_save": True}).train()


def test_a_resume_from_the_wrong_place_says_so(tmp_path):
    anyshard.torch.save(tmp_path / "weights", llama())
    for path, kind, words in [
        (True, ValueError, "No valid checkpoint"),
        (tmp_path / "absent", ValueError, "no such folder"),
        (tmp_path, ValueError, "valid checkpoint"),
        (tmp_path / "weights", anyshard.Error, "no Trainer saved it"),
    ]:
        with pytest.raises(kind, match=words):
            trainer_in(tmp_path).train(path)
    trainer_in(tmp_path, max_steps=2).train()
    trainer_in(tmp_path, max_steps=2, stock=True).train()
    with pytest.raises(anyshard.Error, match="holds both"):
        trainer_in(tmp_path).train(True)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("deepspeed", "zero3.json", "DeepSpeed"),
        ("save_on_each_node", True, "storage that they share"),
        ("push_to_hub", True, 'hub_strategy="end"'),
        ("output_dir", "memory://run", "only local paths"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(tmp_path, name, value, words):
    setattr(arguments := (trainer := trainer_in(tmp_path)).args, name, value)
    with pytest.raises(anyshard.Error, match=words):
        type(trainer)(llama(), arguments)


def test_a_changed_private_method_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.Trainer._save_checkpoint", lambda self, model, trial, new: 0)
    with pytest.raises(anyshard.Error, match=r"Trainer\._save_checkpoint.*trial, new"):
        trainer_in(tmp_path)


def on_two(rank, folder):
    jobs.as_launched(rank)
    found = {}
    for style in ("ddp", "fsdp"):
        if style == "fsdp":
            jobs.use_fsdp()
        for make in (lora, llama):
            run = folder / f"{style}-{make.__name__}"
            settings = {"accelerator_config": {"use_configured_state": style == "fsdp"}}
            settings |= {"extra": {"async_save": make is llama}, "save_total_limit": 3}
            expected = trained(trainer := trainer_in(run, make(), **settings))
            is_sharded = any(hasattr(each, "placements") for each in trainer.model.parameters())
            assert is_sharded == (style == "fsdp")
            assert steps_in(run) == [4, 6, 8]
            resumed = trainer_in(folder / "again", make(1), **settings)
            assert_equal(trained(resumed, run / "checkpoint-4"), expected)
            found[run] = make is lora, expected[0]
    trainer.save_model(folder / "saved")
    return found


def test_two_ranks_resume_exactly_and_one_takes_over(tmp_path):
    import transformers

    for run, (is_lora, expected) in on_ranks(2, on_two, tmp_path)[0].items():
        trainer = trainer_in(run, (lora if is_lora else llama)(1), max_steps=9, save_steps=9)
        seen = []
        trainer.add_callback(callback(on_train_begin=lambda: seen.append(state_of(trainer))))  # noqa: B023
        assert trainer.train(True).global_step == 9
        assert_equal(seen[0], expected)
    anyshard.export(run / "checkpoint-8", tmp_path / "exported", to="huggingface")
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert_same_weights(load(tmp_path / "exported"), load(tmp_path / "saved"))
