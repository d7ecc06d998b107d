"""save_state and load_state, with the real accelerate."""

from fractions import Fraction

import pytest
import torch

import anyshard
from support import hugging_face_jobs as jobs
from support.hugging_face_jobs import alone_and_offline, names_in  # noqa: F401
from support.pretrained import assert_same_weights, tiny
from support.torch_ranks import assert_equal, on_ranks, state_by_name, whole

pytestmark = pytest.mark.integration


class Tally:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Job:
    def __init__(self, run, seed=0, *, stock=False, limit=None, **options):
        import accelerate

        from anyshard.integrations.accelerate import Accelerator

        project = accelerate.utils.ProjectConfiguration(
            str(run), automatic_checkpoint_naming=True, total_limit=limit
        )
        kind = accelerate.Accelerator if stock else Accelerator
        self.accelerator = accelerator = kind(cpu=True, project_config=project, **options)
        model = tiny("LlamaForCausalLM", seed, attention_dropout=0.2).train()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        self.model, self.optimizer, self.scheduler = accelerator.prepare(
            model, optimizer, scheduler
        )
        self.tally = Tally(steps=0, loss=torch.zeros(()))  # The ranks' losses differ.
        accelerator.register_for_checkpointing(self.tally)
        torch.manual_seed(seed + 10 * accelerator.process_index)

    def train(self, until=6):
        while self.tally.state["steps"] < until:
            rows = jobs.ROWS[torch.randint(24, (4,))]
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(loss := self.model(rows, labels=rows).loss)
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
            self.tally.state = {"steps": self.tally.state["steps"] + 1, "loss": loss.detach()}
            if self.tally.state["steps"] % 2 == 0:
                self.accelerator.save_state()
        return self.state()

    def resume(self, *folder):
        self.accelerator.load_state(*folder)
        return self

    def state(self):
        tensors = state_by_name(self.accelerator.unwrap_model(self.model), self.optimizer)
        return tensors, self.scheduler.state_dict(), self.tally.state, self.accelerator.step


@pytest.mark.parametrize("async_save", [False, True])
def test_a_resumed_run_equals_the_stock_unbroken_one(tmp_path, async_save):
    import transformers

    expected = Job(tmp_path / "stock", stock=True, gradient_accumulation_steps=2).train()
    options = {"async_save": async_save, "limit": 2, "gradient_accumulation_steps": 2}
    Job(tmp_path, **options).train(4)
    assert_equal((job := Job(tmp_path, 1, **options).resume()).train(), expected)
    job.accelerator.wait_for_save()
    assert names_in(tmp_path / "checkpoints") == ["checkpoint_1", "checkpoint_2"]
    anyshard.export(tmp_path / "checkpoints/checkpoint_2", tmp_path / "out", to="huggingface")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same_weights(loaded, job.model)
    with pytest.raises(anyshard.Error, match="already here; call load_state"):
        (job := Job(tmp_path, **options)).accelerator.project_configuration.iteration = 1
        job.train()


def test_it_takes_over_from_a_stock_folder_and_may_save_onto_it(tmp_path):
    expected = Job(tmp_path / "whole", stock=True).train()
    Job(tmp_path, stock=True).train(2)
    job = Job(tmp_path, 1).resume()
    job.accelerator.project_configuration.automatic_checkpoint_naming = False
    folder = job.accelerator.save_state(tmp_path / "checkpoints/checkpoint_0")
    assert "optimizer.bin" in names_in(folder / "replaced-stock-files")
    assert_equal(Job(tmp_path, 2).resume(folder).train(), expected)


def test_a_model_that_was_saved_beside_the_state_stays(tmp_path):
    (job := Job(tmp_path)).accelerator.project_configuration.automatic_checkpoint_naming = False
    job.model.save_pretrained(tmp_path)
    job.accelerator.save_state(tmp_path)
    assert_same_weights(type(job.model).from_pretrained(tmp_path), job.model)


def test_a_load_before_prepare_says_that_it_left_the_weights(tmp_path, caplog):
    folder = (job := Job(tmp_path)).accelerator.save_state()
    job.resume()
    assert "no model is prepared" not in caplog.text
    (early := type(job.accelerator)(cpu=True)).register_for_checkpointing(Tally(**job.tally.state))
    early.load_state(folder)
    assert "no model is prepared" in caplog.text


def test_a_stock_folders_pickles_are_not_run(tmp_path):
    (job := Job(tmp_path, stock=True)).tally.state["share"] = Fraction(1, 3)
    job.accelerator.save_state()
    with pytest.raises(anyshard.Error, match=r"custom_checkpoint_0\.pkl.*add_safe_globals"):
        Job(tmp_path).resume()
    with torch.serialization.safe_globals([Fraction]):
        assert Job(tmp_path).resume().tally.state["share"] == Fraction(1, 3)


def killed(rank, run):
    jobs.die_before_committing("checkpoint_1")
    Job(run, limit=1).train()


def test_a_kill_during_a_save_costs_only_that_save(tmp_path):
    on_ranks(1, killed, tmp_path, dead=[0])
    assert names_in(tmp_path / "checkpoints") == ["checkpoint_0", "checkpoint_1"]
    assert_equal(Job(tmp_path, 1, limit=1).resume().train(), Job(tmp_path / "whole").train())
    assert names_in(tmp_path / "checkpoints") == ["checkpoint_2"]


def test_several_models_a_scaler_and_a_stateful_loader(path):
    from accelerate import DataLoaderConfiguration

    from anyshard.integrations.accelerate import Accelerator

    pytest.importorskip("torchdata")

    def job(seed):
        torch.manual_seed(seed)
        config = DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = Accelerator(cpu=True, dataloader_config=config)
        accelerator.scaler = torch.amp.GradScaler("cpu", 2.0 + seed)
        models = [accelerator.prepare(torch.nn.Linear(8, 8)) for _ in range(3)]
        optimizers = [torch.optim.Adam(each.parameters()) for each in models[:0:-1]]
        loader = torch.utils.data.DataLoader(jobs.ROWS.float(), batch_size=2)
        *prepared, loader = accelerator.prepare(*optimizers, loader)
        accelerator.register_for_checkpointing(
            models[0], optimizers[0], ema := torch.nn.Linear(2, 2)
        )
        parts = [*models, *prepared, ema, accelerator.scaler]
        return accelerator, torch.nn.Sequential(*models), prepared, loader, parts

    accelerator, network, optimizers, loader, parts = job(0)
    accelerator.backward(network(next(batches := iter(loader))).sum())
    for each in optimizers:
        each.step()
    accelerator.save_state(path)
    other, _, _, resumed, loaded = job(1)
    other.load_state(path)
    assert_equal([each.state_dict() for each in loaded], [each.state_dict() for each in parts])
    assert_equal(list(resumed), list(batches))
    other.register_for_checkpointing(Tally())
    with pytest.raises(anyshard.Error, match="3 objects were registered"):
        other.load_state(path)


def hooked(job):
    """As diffusers' scripts do: the first rank writes the model itself."""
    accelerator = job.accelerator

    def save(models, weights, folder):
        if accelerator.is_main_process:
            torch.save(weights.pop(), f"{folder}/own.pt")

    def load(models, folder):
        models.pop().load_state_dict(torch.load(f"{folder}/own.pt"))

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    return job


def test_a_hook_may_take_a_model_over(tmp_path):
    expected = hooked(Job(tmp_path)).train()
    saved = anyshard.open(folder := tmp_path / "checkpoints/checkpoint_0")
    assert "parameter" not in {info.role for info in saved.tensors.values()}
    assert_equal(hooked(Job(tmp_path / "again", 1)).resume(folder).train(), expected)
    with pytest.raises(anyshard.Error, match="embed_tokens"):
        Job(tmp_path).resume()


def test_a_hook_may_take_weights_out_but_not_change_them(tmp_path):
    (job := Job(tmp_path)).accelerator.register_save_state_pre_hook(
        lambda models, weights, folder: weights[0].pop("lm_head.weight")
    )
    expected = job.train(2)[0]
    (other := Job(tmp_path, 1)).accelerator.load_state(strict=False)
    found = other.state()[0]
    assert not torch.equal(*(each.pop("lm_head.weight")["value"] for each in (found, expected)))
    assert_equal(found, expected)
    job.accelerator.register_save_state_pre_hook(lambda _, weights, __: weights[0].update(x=1))
    with pytest.raises(anyshard.Error, match="not add or replace"):
        job.accelerator.save_state()


def test_what_cannot_work_is_refused_at_the_start(tmp_path):
    import accelerate

    from anyshard.integrations.accelerate import Accelerator

    project = accelerate.utils.ProjectConfiguration(save_on_each_node=True)
    with pytest.raises(anyshard.Error, match="storage that they share"):
        Accelerator(cpu=True, project_config=project)
    jobs.use_fsdp(version=1)
    with pytest.raises(anyshard.Error, match="FSDP1"):
        Accelerator(cpu=True)


def on_two(rank, folder):
    jobs.as_launched(rank)
    found = {}
    for style in ("hooks", "ddp", "fsdp"):
        if style == "fsdp":
            jobs.use_fsdp()
        prepare = hooked if style == "hooks" else lambda job: job
        expected = prepare(job := Job(folder / style, async_save=True, limit=2)).train()
        again = prepare(Job(folder / f"{style}-again", 1))
        assert_equal(again.resume(folder / style / "checkpoints/checkpoint_1").train(), expected)
        found[style] = expected

    def with_average(job):
        job.tally.state = {"average": job.model.lm_head.weight.detach().clone()}
        return job

    saved = with_average(job).accelerator.save_state()
    average = with_average(Job(folder, 1)).resume(saved).tally.state["average"]
    assert average.placements == job.model.lm_head.weight.placements
    assert_equal(whole(average), whole(job.tally.state.pop("average")))
    job.accelerator.end_training()
    return found


def test_two_ranks_resume_exactly_and_one_takes_over(tmp_path, caplog):
    found = on_ranks(2, on_two, tmp_path)[0]
    for style in ("ddp", "fsdp"):
        job = Job(tmp_path / "alone", 1).resume(tmp_path / style / "checkpoints/checkpoint_2")
        assert_equal(job.state(), found[style])
    assert "saved by 2 ranks" in caplog.text
