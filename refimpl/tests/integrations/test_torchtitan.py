"""The checkpoint manager in torchtitan's own Trainer, with its Llama, EMA and data loader."""

import json
import os
import signal
from dataclasses import dataclass, replace

import numpy as np
import pytest

import anyshard
from anyshard._write import part_writer

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

from support.titan import start_trainer  # noqa: E402
from support.torch_ranks import assert_equal, on_ranks, whole  # noqa: E402

pytestmark = pytest.mark.integration

STEPS, TOKENS = 6, 16


def trainer_of(folder, run, *, stock=False, **settings):
    from torchtitan.components import data, optim
    from torchtitan.components.checkpointer import dcp
    from torchtitan.components.loss import CrossEntropyLoss
    from torchtitan.config import DebugConfig, TrainingConfig
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.llama3 import build_model_config
    from torchtitan.trainer import Trainer

    from anyshard.integrations.torchtitan import CheckpointManager

    class Rows(data.SampleProcessor):
        @dataclass(kw_only=True, slots=True)
        class Config(data.SampleProcessor.Config):
            pass

        def __init__(self, config, context):
            pass

        def __call__(self, row, rng):
            return data.TextSequence(input_ids=np.array(row[:-1]), labels=np.array(row[1:]))

    parallelism = ParallelismConfig()
    model = build_model_config(
        "debugmodel", parallelism=parallelism, seq_len=TOKENS, attn_backend="flex"
    )
    source = data.IndexedJsonlSource.Config(patterns=(str(folder / "rows.jsonl"),))
    rows = data.SingleDatasetConfig(source=source, processor=Rows.Config())
    settings = {"interval": 2, "keep_latest_k": 0, "last_save_model_only": False} | settings
    config = Trainer.Config(
        model=replace(model, layers=model.layers[:1]),
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        hf_assets_path=str(folder / "assets"),
        dump_folder=str(folder / run),
        dataloader=data.GrainDataLoader.Config(
            dataset=data.ConcatThenSplitPackingConfig(dataset=rows)
        ),
        optim=optim.Optim.Config(
            optimizer=optim.OptimizersContainer.Config(
                optimizers=[
                    optim.AdamW.Config(pattern="norm", weight_decay=0.0, fused=False),
                    optim.AdamW.Config(pattern=".*", fused=False),
                ]
            ),
            lr_scheduler=optim.LRSchedulersContainer.Config(warmup_steps=2),
            ema=optim.EMA.Config(decays=[0.9]),
        ),
        training=TrainingConfig(
            steps=STEPS,
            max_context_length=TOKENS,
            num_tokens_per_microbatch_per_dp_rank=TOKENS,
            mixed_precision_param="float32",
            disable_cuda_graphs=True,
        ),
        parallelism=parallelism,
        activation_remat=None,
        debug=DebugConfig(seed=0),
    )
    config.checkpointer = (dcp.CheckpointManager if stock else CheckpointManager).Config(**settings)
    return config.build()


def state_of(trainer):
    """All but the loader's, which shows in the weights that follow."""
    states = dict(trainer.engine.checkpointer.states)
    del states["dataloader"]
    return {
        key: {k: whole(v) if torch.is_tensor(v) else v for k, v in each.state_dict().items()}
        for key, each in states.items()
    }


def train(trainer, until=STEPS):
    trainer.should_continue_training = lambda: trainer.engine.num_completed_steps < until
    trainer.train()
    state = state_of(trainer)
    trainer.close()
    dist.barrier()
    return state


def stop_and_resume(rank, folder):
    start_trainer()
    unbroken = train(trainer_of(folder, "unbroken", stock=True, load_only=True))
    train(trainer_of(folder, "run", stock=True), until=2)
    halfway = train(trainer_of(folder, "run", async_mode="async"), until=4)
    torch.save((unbroken, halfway), folder / f"{rank}.pt")
    part_writer._write_index = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    train(trainer_of(folder, "run"))


def finish(rank, folder):
    start_trainer()
    trainer = trainer_of(folder, "run", keep_latest_k=2)
    return train(trainer)


def on_one_rank(rank, folder):
    start_trainer()
    settings = {"load_step": 4, "load_only": True}
    with pytest.raises(BaseException, match="data-parallel degree"):
        train(trainer_of(folder, "run", **settings))
    halfway = train(trainer_of(folder, "run", **settings, exclude_from_loading=["dataloader"]), 4)

    path = str(folder / "run/checkpoint/step-6")
    trainer = trainer_of(folder, "tuned", initial_load_path=path)
    start = train(trainer, until=0)
    (model,) = trainer.engine.model_parts
    weights = model.state_dict_adapter_cls(model.config, None).to_hf(start["model"])

    settings = {"initial_load_path": path, "interval": 100, "last_save_model_only": True}
    train(trainer_of(folder, "weights", **settings, export_dtype="bfloat16"))
    train(trainer_of(folder, "in hf", **settings, last_save_in_hf=True))
    return halfway, start["model"], weights


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from tokenizers import Tokenizer, models

    folder = tmp_path_factory.mktemp("torchtitan")
    rows = np.random.default_rng(0).integers(2048, size=(40, 11)).tolist()
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "assets").mkdir()
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(folder / "assets/tokenizer.json"))
    return folder


def test_a_run_that_is_stopped_killed_resized_and_exported(folder):
    steps = folder / "run/checkpoint"
    on_ranks(2, stop_and_resume, folder, dead=[0, 1])
    unbroken, halfway = torch.load(folder / "0.pt")
    assert (steps / "step-2/.metadata").exists()
    assert not (steps / "step-6/zarr.json").exists() and any((steps / "step-6").iterdir())
    saved = anyshard.open(steps / "step-4")
    assert saved.tensors["optimizer/norm.weight/exp_avg"].parameter == "norm.weight"
    assert saved.values["dataloader"].keys() >= {"dp_rank_0", "dp_rank_1"}

    (steps / "step-1").mkdir()  # A damaged old step stops neither the resume nor the next save.
    (steps / "step-1/zarr.json").write_bytes(b"")
    assert_equal(on_ranks(2, finish, folder)[0], unbroken)
    assert sorted(os.listdir(steps)) == ["step-4", "step-6"]
    anyshard.verify(steps / "step-6")

    resized, initial, weights = on_ranks(1, on_one_rank, folder)[0]
    assert_equal(resized, halfway)
    assert_equal(initial, unbroken["model"])
    last = anyshard.open(folder / "weights/checkpoint/step-6").tensors
    assert {name: info.dtype.name for name, info in last.items()} == dict.fromkeys(
        initial, "bfloat16"
    )
    assert any((folder / "in hf/checkpoint/step-6").glob("*.safetensors"))

    from support import twins

    sizes = {"hidden_size": 256, "intermediate_size": 768, "vocab_size": 2048}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 16, "num_key_value_heads": 16}
    config = twins.write_config(folder / "config", "llama", **sizes)
    twin = twins.twin_of(steps / "step-6", folder / "hf", "torchtitan-to-hf", config)
    assert_equal(dict(twin.state_dict()), weights)
