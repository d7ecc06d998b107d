"""Real Trainers and Fabrics save, stop and resume through the plug-ins."""

import argparse
import dataclasses
import os
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import anyshard
import anyshard.torch
from support.pretrained import assert_same_weights, weights
from support.torch_ranks import assert_equal, on_ranks, state_by_name

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore")]
BEST_TWO = {"monitor": "score", "save_top_k": 2}


@pytest.fixture(autouse=True)
def with_lightning():
    pytest.importorskip("lightning")
    import_hosts()


def import_hosts(rank=None):
    global lightning, ours, jobs
    if rank is not None:
        os.environ["LOCAL_RANK"] = str(rank)  # So Lightning starts no processes of its own.
    import lightning

    import anyshard.integrations.lightning as ours
    from support import lightning_jobs as jobs


def fit(module, folder, epochs, **options):
    return jobs.fit(module, folder, epochs, **{"plugins": ours.CheckpointIO(), **options})


def sharded(data, tensor=1, kind=None, **options):
    kind = kind or ours.ModelParallelStrategy
    return {"strategy": kind(data, tensor, **options), "devices": data * tensor}


def names_in(folder):
    return sorted(os.listdir(folder))


@dataclasses.dataclass
class Settings:
    depth: int


@pytest.mark.parametrize("first", ["ours", "stock", "async"])
@pytest.mark.parametrize("kind", ["Net", "Pair"])
def test_a_resumed_run_equals_the_unbroken_one(tmp_path, kind, first):
    kind, last = getattr(jobs, kind), tmp_path / "run/last.ckpt"
    unbroken = jobs.outcome(jobs.fit(kind(), tmp_path / "unbroken", 3))
    plugin = None if first == "stock" else ours.CheckpointIO()
    if first == "async":
        plugin = lightning.pytorch.plugins.io.AsyncCheckpointIO(plugin)
    fit(kind(), last.parent, 1, plugins=plugin)
    assert last.is_file() == (first == "stock")
    trainer = fit(module := kind(seed=1), last.parent, 3, resume="last")
    assert_equal(jobs.outcome(trainer), unbroken)
    assert_equal(module.note, {"epoch": 0, "seen": torch.arange(3)})
    assert names_in(last.parent) == ["epoch=2.ckpt", "last.ckpt"]
    assert anyshard.open(last).values["epoch"] == 2


@pytest.mark.parametrize("kind", ["Net", "Pair"])
def test_it_is_an_ordinary_checkpoint(tmp_path, kind):
    trainer = fit(getattr(jobs, kind)(), tmp_path, 1)
    anyshard.verify(path := tmp_path / "last.ckpt")
    tensors = anyshard.open(path).tensors
    assert tensors["model.0.weight"].role == "parameter"
    assert tensors["norm.running_mean"].role == "buffer"
    assert {i.slot for i in tensors.values()} >= {"exp_avg", "exp_avg_sq"}
    optimizers = (module := getattr(jobs, kind)(seed=1)).configure_optimizers()
    if kind == "Net":
        assert tensors["optimizer/model.2.bias/exp_avg"].parameter == "model.2.bias"
        state = {"optimizer": (optimizers := optimizers[0])[0]}
    else:
        state = {"optimizer_states.0": optimizers[0], "optimizer_states.1": optimizers[1]}
    anyshard.torch.load(path, {"model": module, **state})
    states = [state_by_name(module, each) for each in optimizers]
    assert_equal(states, jobs.outcome(trainer)["optimizers"])


def test_the_plugin_gives_back_what_lightning_would_have(tmp_path):
    trainer = jobs.fit(jobs.Pair(), tmp_path, 3, keep=BEST_TWO | {"filename": "{score:.1f}"})
    stock = torch.load(trainer.checkpoint_callback.best_model_path)
    stock["state_dict"] = dict(stock["state_dict"])
    (plugin := ours.CheckpointIO()).save_checkpoint(stock, tmp_path / "ours")
    assert_equal(plugin.load_checkpoint(tmp_path / "ours"), stock)
    assert_equal(plugin.load_checkpoint(trainer.checkpoint_callback.best_model_path), stock)
    bare = {"a.weight": torch.ones(2), "a._extra_state": {"t": torch.ones(3)}}  # as ddp_spawn's
    plugin.save_checkpoint(bare, tmp_path / "ours")
    assert_equal(plugin.load_checkpoint(tmp_path / "ours"), bare)


@pytest.mark.parametrize("last", [True, "link"])
def test_the_same_checkpoints_are_kept_as_by_lightning(tmp_path, last):
    found = []
    for run, folder in (jobs.fit, tmp_path / "stock"), (fit, tmp_path / "ours"):
        keep = BEST_TWO | {"save_last": last}
        run(jobs.Net(), folder, 3, keep=keep)
        trainer = run(jobs.Net(), folder, 6, keep=keep, resume=folder / "last.ckpt")
        kept = {
            name: (
                (folder / name).is_symlink(),
                ours.CheckpointIO().load_checkpoint(folder / name)["epoch"],
            )
            for name in names_in(folder)
        }
        found.append([kept, trainer.test(dataloaders=jobs.batches(), ckpt_path="best")])
    assert found[0] == found[1]
    assert {"epoch=1.ckpt", "epoch=3.ckpt"} < found[1][0].keys()


def test_only_what_was_asked_for_is_replaced_or_removed(tmp_path):
    plugin, best, link = ours.CheckpointIO(), tmp_path / "best", tmp_path / "last"
    plugin.save_checkpoint({"epoch": 1}, best)
    for change in plugin.remove_checkpoint, lambda at: plugin.save_checkpoint({"epoch": 2}, at):
        link.symlink_to("best")
        change(link)
        assert not link.is_symlink()
        assert plugin.load_checkpoint(best) == {"epoch": 1}
    (best / "notes.txt").write_text("mine")
    plugin.remove_checkpoint(best)
    plugin.remove_checkpoint(tmp_path / "absent")
    assert names_in(best) == ["notes.txt"]
    with pytest.raises(anyshard.Error, match="holds other files"):
        plugin.save_checkpoint({"epoch": 3}, best)


def test_a_base_of_a_delta_is_not_removed(tmp_path):
    plugin, ones = ours.CheckpointIO(), torch.ones(2)
    plugin.save_checkpoint({"model": {"w": ones}}, tmp_path / "base")
    anyshard.save(tmp_path / "delta", {"v": ones}, base=tmp_path / "base")
    plugin.remove_checkpoint(tmp_path / "base")
    assert_equal(anyshard.torch.load_tree(tmp_path / "delta")["model"], {"v": ones, "w": ones})


def test_a_replaced_base_and_a_damaged_checkpoint_are_left(tmp_path, caplog):
    plugin, ones, base = ours.CheckpointIO(), torch.ones(2), tmp_path / "base"
    plugin.save_checkpoint({"model": {"w": ones}}, base)
    anyshard.save(tmp_path / "delta", {"v": ones}, base=base)
    plugin.save_checkpoint({"epoch": 2}, base)
    plugin.remove_checkpoint(base)
    assert "may be the base of" in caplog.text and "zarr.json" in names_in(base)
    (base / "zarr.json").write_text("{")
    plugin.remove_checkpoint(base)
    assert "is not removed" in caplog.text


def test_a_module_is_made_of_its_hyperparameters(tmp_path):
    extra = {"sizes": (1, 2), "dtype": torch.float16, "flags": argparse.Namespace(a=Path("b"))}
    trainer = fit(jobs.Net(width=3, extra=extra), tmp_path, 1, keep={"save_weights_only": True})
    module = ours.load_from_checkpoint(jobs.Net, tmp_path / "last.ckpt", seed=5)
    assert dict(module.hparams) == {"width": 3, "seed": 5, "extra": extra}
    assert_same_weights(module, trainer.lightning_module)
    with pytest.raises(KeyError, match="contains only the model"):
        fit(jobs.Net(width=3), tmp_path, 2, resume="last")


@pytest.mark.parametrize("extra", [torch.nn.Linear(2, 2), torch.optim.Adam, Settings(2), object()])
def test_an_object_among_the_hyperparameters_must_be_given_again(tmp_path, extra):
    fit(jobs.Net(extra=[extra]), tmp_path, 1)
    assert fit(jobs.Net(extra=[extra]), tmp_path, 2, resume="last").global_step == 12
    with pytest.raises(anyshard.Error, match="pass extra="):
        ours.load_from_checkpoint(jobs.Net, tmp_path / "last.ckpt")
    assert ours.load_from_checkpoint(jobs.Net, tmp_path / "last.ckpt", extra=1).hparams.extra == 1


def test_mistakes_are_named(tmp_path):
    plugin = ours.CheckpointIO()
    with pytest.raises(anyshard.Error, match=r"callbacks\.mine"):
        plugin.save_checkpoint({"callbacks": {"mine": Settings(2)}}, tmp_path / "a")
    with pytest.raises(anyshard.Error, match="mine"):
        plugin.save_checkpoint({"mine": object()}, tmp_path / "a")
    assert names_in(tmp_path) == []
    with pytest.raises(TypeError, match="compresion"):
        ours.CheckpointIO(compresion="zstd")
    with pytest.raises(TypeError, match="compresion"):
        ours.ModelParallelStrategy(save_options={"compresion": "zstd"})
    with pytest.raises(anyshard.Error, match="save_distributed_checkpoint"):
        ours.ModelParallelStrategy(save_distributed_checkpoint=False)
    anyshard.torch.save(tmp_path / "a", jobs.Net())
    with pytest.raises(anyshard.Error, match="no Trainer saved it"):
        ours.load_from_checkpoint(jobs.Net, tmp_path / "a")


def test_lightnings_optimizer_wrapper_is_looked_through(tmp_path):
    trainer = fit(module := jobs.Net(), tmp_path, 1)
    anyshard.torch.save(tmp_path / "a", {"model": module, "optimizer": module.optimizers()})
    assert anyshard.open(tmp_path / "a").optimizers["optimizer"].algorithm == "AdamW"
    other = fit(module := jobs.Net(seed=1), tmp_path / "other", 0)
    anyshard.torch.load(tmp_path / "a", {"model": module, "optimizer": module.optimizers()})
    assert_equal(jobs.outcome(other)["optimizers"], jobs.outcome(trainer)["optimizers"])


def fabric_run(options, steps, seed=0, resume=None, save=None):
    (fabric := lightning.Fabric(accelerator="cpu", **options)).launch()
    torch.manual_seed(seed)
    model = fabric.setup(jobs.network())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}
    if resume:
        assert fabric.load(resume, state) == {"loss": 0.0}
    for batch in list(jobs.batches())[state["step"] : steps]:
        fabric.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    if save:
        fabric.save(save, state | {"step": steps, "loss": float(fabric.global_rank)})
    return state_by_name(model.module, optimizer.optimizer)


def test_fabric_resumes_through_the_plugin(tmp_path):
    plugin = {"plugins": ours.CheckpointIO()}
    for name, options in ("ours", plugin), ("stock", {}):
        fabric_run(options, 2, save=tmp_path / name)
        assert_equal(fabric_run(plugin, 5, 1, tmp_path / name), fabric_run({}, 5))
    assert anyshard.open(tmp_path / "ours").tensors["optimizer/0.bias/exp_avg"].slot == "exp_avg"
    torch.save((saved := jobs.network()).state_dict(), tmp_path / "bare.pt")
    lightning.Fabric(accelerator="cpu", **plugin).load_raw(
        tmp_path / "bare.pt", m := jobs.network()
    )
    assert_same_weights(m, saved)


def fabric_sharded(data, tensor=1, kind=None):
    kind = kind or ours.FabricModelParallelStrategy
    return {"strategy": kind(jobs.parallelize, data, tensor), "devices": data * tensor}


def on_two_ranks(rank, top):
    import_hosts(rank)
    stock, found = lightning.pytorch.strategies.ModelParallelStrategy, {}
    ways = {
        "fsdp": (jobs.Net, lambda: sharded(2)),
        "tp": (jobs.Net, lambda: sharded(1, 2)),
        "pair": (jobs.Pair, lambda: sharded(2)),
        "frozen": (lambda seed=0: jobs.PartlyFrozen(), lambda: sharded(2)),
        "ddp": (
            jobs.Net,
            lambda: {"strategy": "ddp", "devices": 2, "plugins": ours.CheckpointIO()},
        ),
    }
    for name, (kind, options) in ways.items():
        keep = BEST_TWO | {"save_last": "link" if name == "tp" else True}
        unbroken = jobs.fit(kind(), top / "unbroken" / name, 4, keep=keep, **options())
        jobs.fit(kind(), top / name, 2, keep=keep, **options())
        resumed = jobs.fit(kind(seed=1), top / name, 4, keep=keep, resume="last", **options())
        assert_equal(found.setdefault(name, jobs.outcome(resumed)), jobs.outcome(unbroken), name)
    tested = resumed.test(jobs.Net(seed=1), jobs.batches(), ckpt_path=top / "ddp/last.ckpt")
    trainer = jobs.fit(jobs.Net(seed=1), top / "tested", 1, **sharded(2))
    assert trainer.test(None, jobs.batches(), ckpt_path=top / "ddp/last.ckpt") == tested

    def run(folder, epochs, resume=None, **options):
        options = sharded(2, **options) | {"counter": jobs.Counter(False), "keep": BEST_TWO}
        return jobs.outcome(jobs.fit(jobs.Net(), top / folder, epochs, resume=resume, **options))

    run("stock", 2, kind=stock)
    assert_equal(run("stock", 4, "last"), run("unbroken/stock", 4))

    for name, kind in (
        ("fabric", None),
        ("stock fabric", lightning.fabric.strategies.ModelParallelStrategy),
    ):
        found[name] = fabric_run(fabric_sharded(2, kind=kind), 2, save=top / name)
        assert_equal(
            fabric_run(fabric_sharded(2), 5, 1, top / name), fabric_run(fabric_sharded(2), 5)
        )
    (fabric := lightning.Fabric(accelerator="cpu", **fabric_sharded(2))).launch()
    biases = {"model": lambda name, _: name.endswith("bias")}
    fabric.save(top / "filtered", {"model": fabric.setup(jobs.network())}, biases)
    found["language"] = weights(
        jobs.fit(jobs.Language(), top / "language", 1, **sharded(2)).model.model
    )
    return found


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """Each run on two ranks has been stopped, resumed, and compared with an unbroken one."""
    pytest.importorskip("lightning")
    top = tmp_path_factory.mktemp("two")
    return top, on_ranks(2, on_two_ranks, top)[0]


def test_ranks_resume_exactly_and_keep_the_best(two_ranks):
    top, _ = two_ranks
    callbacks = anyshard.torch.load_tree(top / "fsdp/last.ckpt")["callbacks"].values()
    assert [each["best_model_score"] for each in callbacks if "monitor" in each] == [1.0]
    for name in "fsdp", "tp", "pair", "ddp", "stock":
        assert names_in(top / name) == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
        anyshard.verify(top / name / "last.ckpt")
    frozen = anyshard.open(top / "frozen/last.ckpt").tensors
    assert ("model.0.weight" in frozen, frozen["model.0.bias"].trainable) == (False, False)
    assert list(anyshard.open(top / "filtered").tensors) == ["0.bias", "2.bias"]
    assert len(names_in(top / "stock/last.ckpt")) == 2  # The root and its save.
    saved = anyshard.open(top / "pair/last.ckpt")
    assert [each.algorithm for each in saved.optimizers.values()] == ["SGD", "Adam"]
    assert saved.tensors["optimizer_states.0/critic.0.bias/momentum_buffer"].role == "optimizer"


def on_three_ranks(rank, top, mine):
    import_hosts(rank)
    found = {"fabric": fabric_run(fabric_sharded(3), 2, 1, top / "fabric")}
    for name, kind in ("fsdp", jobs.Net), ("tp", jobs.Net), ("pair", jobs.Pair), ("ddp", jobs.Net):
        last = top / name / "last.ckpt"
        found[name] = jobs.outcome(jobs.fit(kind(seed=1), mine, 4, resume=last, **sharded(3)))
    found["file"] = jobs.outcome(
        jobs.fit(jobs.Pair(seed=1), mine, 1, resume=mine / "one/last.ckpt", **sharded(3))
    )
    return found


def test_it_resumes_on_another_number_of_ranks(two_ranks, tmp_path):
    top, expected = two_ranks
    stock = jobs.outcome(jobs.fit(jobs.Pair(), tmp_path / "one", 1)) | {"buffers": None}
    found = on_ranks(3, on_three_ranks, top, tmp_path)[0]
    assert_equal(found.pop("file"), stock)
    assert_equal(found, {name: expected[name] for name in found})
    for name, kind in ("fsdp", jobs.Net), ("pair", jobs.Pair), ("ddp", jobs.Net):
        anyshard.reshard(top / name / "last.ckpt", path := tmp_path / f"{name}-5", world_size=5)
        alone = fit(kind(seed=1), tmp_path / name, 4, resume=path)
        assert_equal(jobs.outcome(alone) | {"buffers": None}, expected[name])


@pytest.mark.parametrize("saved_by", ["strategy", "plugin"])
def test_an_export_is_a_folder_that_from_pretrained_loads(two_ranks, tmp_path, saved_by):
    transformers = pytest.importorskip("transformers")
    path, expected, options = two_ranks[0] / "language", two_ranks[1]["language"], {}
    if saved_by == "plugin":
        model = fit(jobs.Language(), path := tmp_path / "run", 1).model.model
        model.config.save_pretrained(tmp_path / "config")
        expected = weights(model)
        options = {"config": tmp_path / "config", "rename": lambda n: n.removeprefix("model.")}
    anyshard.export(path / "last.ckpt", tmp_path / "hf", to="huggingface", **options)
    assert_equal(weights(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "hf")), expected)


def killed(rank, folder, number, size):
    import_hosts(rank)
    dying = {"progress": jobs.dies_in_save(number)} if rank == size - 1 else {}
    if size == 1:
        options = {"plugins": ours.CheckpointIO(**dying)}
    else:
        options = sharded(2, save_options={"timeout": 3, **dying})
    with suppress(anyshard.Error):
        jobs.fit(jobs.Net(), folder, 3, **options)


def resumed_on_two(rank, folder):
    import_hosts(rank)
    return jobs.outcome(jobs.fit(jobs.Net(seed=1), folder, 4, resume="last", **sharded(2)))


def test_a_kill_in_a_new_save_leaves_no_half_checkpoint(two_ranks, tmp_path):
    on_ranks(2, killed, tmp_path, 3, 2, dead=[1])
    assert [name for name in names_in(tmp_path) if name[0] != "."] == ["epoch=0.ckpt", "last.ckpt"]
    assert_equal(on_ranks(2, resumed_on_two, tmp_path)[0], two_ranks[1]["fsdp"])
    assert names_in(tmp_path) == ["epoch=3.ckpt", "last.ckpt"]


def test_a_kill_while_the_last_is_replaced_leaves_the_one_before(tmp_path):
    on_ranks(1, killed, run := tmp_path / "run", 4, 1, dead=[0])
    assert len(names_in(run / "last.ckpt")) > 2
    assert anyshard.open(run / "last.ckpt").values["epoch"] == 0
    resumed = fit(jobs.Net(seed=1), run, 3, resume="last")
    assert_equal(jobs.outcome(resumed), jobs.outcome(jobs.fit(jobs.Net(), tmp_path / "whole", 3)))
    assert len(names_in(run / "last.ckpt")) == 2
