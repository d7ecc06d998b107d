"""Transformers' Trainer in DeepSpeed, on the CPU. As in `deepspeed_jobs`, every rank is forked."""

import os
import pickle
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from support.deepspeed_jobs import join, prepare
from support.foreign import as_numpy
from support.hugging_face_jobs import ROWS, as_launched
from support.pretrained import tiny

BATCH = 6


def run(ranks, *job):
    """Four steps, with a save after every two. Returns the trained weights."""
    prepare()
    import accelerate
    import peft  # noqa: F401
    import transformers.trainer  # noqa: F401

    # Accelerate would take a job in DeepSpeed that has no GPU for a single process.
    found = "gloo", accelerate.DistributedType.MULTI_CPU
    accelerate.PartialState._prepare_backend = lambda *_, **__: found
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (ranks, Path(scratch), *job)
        torch.multiprocessing.start_processes(_rank, arguments, ranks, start_method="fork")
        return pickle.loads(Path(scratch, "result").read_bytes())


def _rank(rank, ranks, scratch, stage, has_adapter, folder, resume):
    import deepspeed
    import transformers

    join(rank, ranks, scratch)
    as_launched(rank)
    os.environ["MASTER_PORT"] = "0"  # It must be set, and is not used.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000},
        "checkpoint": {"load_universal": resume is not None},
    }
    trainer = trainer_of(transformers.Trainer, ranks, has_adapter, folder, deepspeed=config)
    trainer.train(resume)
    with deepspeed.zero.GatheredParameters(list(trainer.model.parameters()), enabled=stage == 3):
        if rank == 0:
            (scratch / "result").write_bytes(pickle.dumps(trained_weights(trainer.model)))
    dist.barrier()


def trainer_of(kind, ranks, has_adapter, folder, **settings):
    import peft
    import transformers

    model = tiny("LlamaForCausalLM", 0, tie_word_embeddings=True)
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    settings |= {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": BATCH // ranks}
    settings |= {"learning_rate": 0.01, "weight_decay": 0.1, "adam_epsilon": 1e-3}
    settings |= {"optim": "adamw_torch", "report_to": [], "disable_tqdm": True}
    rows = [{"input_ids": row, "labels": row} for row in ROWS]
    return kind(model, transformers.TrainingArguments(str(folder), **settings), train_dataset=rows)


def trained_weights(model):
    return {n: as_numpy(p.detach()).copy() for n, p in model.named_parameters() if p.requires_grad}
