"""Tiny Lightning jobs. It is imported late, since `make test` collects their tests too."""

import os
import signal

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from support.pretrained import tiny
from support.torch_ranks import state_by_name, whole

SCORES = [5.0, 2.0, 4.0, 1.0, 3.0, 6.0]  # by epoch


def batches(shape=(6,)):
    rows = torch.randn(12, *shape, generator=torch.Generator().manual_seed(1))
    return DataLoader(rows, batch_size=2)


def network(width=4):
    return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 6))


def parallelize(module, mesh):
    if mesh["tensor_parallel"].size() > 1:
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return parallelize_module(module, mesh["tensor_parallel"], plan)
    return fully_shard(module, mesh=mesh["data_parallel"])


class Net(lightning.LightningModule):
    def __init__(self, width=4, seed=0, extra=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        torch.manual_seed(seed)
        self.model, self.norm = network(width), nn.BatchNorm1d(6, affine=False)
        self.note = None

    def configure_model(self):
        if self.device_mesh is not None and type(self.model[0].weight) is nn.Parameter:
            parallelize(self.model, self.device_mesh)

    def training_step(self, batch):
        self.norm(batch)
        return (self.model(batch) - batch).square().mean()

    def on_train_epoch_end(self):
        self.log("score", SCORES[self.current_epoch] + self.global_rank / 10)

    def test_step(self, batch):
        self.log("first", whole(self.model[0].weight).sum())

    def configure_optimizers(self):
        groups = [[p for p in self.model.parameters() if p.ndim == n] for n in (2, 1)]
        optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "lr": 0.02}])
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 8, 10], 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = {"epoch": self.current_epoch, "seen": torch.arange(3)}

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]


class Pair(Net):
    """Two optimizers, of two classes, for networks of the same shapes."""

    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.critic, self.automatic_optimization = network(), False

    def configure_model(self):
        super().configure_model()
        if self.device_mesh is not None:
            parallelize(self.critic, self.device_mesh)

    def training_step(self, batch):
        for each, optimizer in zip((self.critic, self.model), self.optimizers(), strict=True):
            optimizer.zero_grad()
            self.manual_backward((each(batch) - batch).square().mean())
            optimizer.step()

    def configure_optimizers(self):
        slow = torch.optim.SGD(self.critic.parameters(), 0.1, momentum=0.9)
        return [slow, torch.optim.Adam(self.model.parameters())]


class PartlyFrozen(Net):
    """Its hook leaves the frozen layer out."""

    def __init__(self):
        super().__init__(extra=[torch.optim.Adam, nn.Linear(1, 1)])
        self.strict_loading = False
        self.model[0].requires_grad_(False)

    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        del checkpoint["state_dict"]["model.0.weight"]


class Language(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny("LlamaForCausalLM", tie_word_embeddings=True).train()

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        tokens = (batch.abs() * 8).long()
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Counter(lightning.Callback):
    """Like an average of the weights, it keeps a tensor that is sharded as they are."""

    def __init__(self, keeps_weights=True):
        self.state, self.keeps_weights = {"batches": 0}, keeps_weights

    def on_train_batch_end(self, trainer, module, *_):
        self.state["batches"] += 1
        if self.keeps_weights:
            self.state["sum"] = next(module.parameters()).detach() + self.state.get("sum", 0)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def fit(module, folder, epochs, *, resume=None, keep=None, counter=None, **options):
    """`keep` has the arguments of ModelCheckpoint."""
    keep = ModelCheckpoint(folder, **{"filename": "{epoch}", "save_last": True, **(keep or {})})
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[counter or Counter(), keep],
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(module, batches(), ckpt_path=resume)
    return trainer


def outcome(trainer):
    """All that a resume must restore, gathered."""
    module, counter = trainer.lightning_module, trainer.callbacks[0].state
    return {
        "optimizers": [state_by_name(module, each) for each in trainer.optimizers],
        "schedulers": [each.scheduler.get_last_lr() for each in trainer.lr_scheduler_configs],
        "buffers": dict(module.named_buffers()) if trainer.world_size == 1 else None,
        "counter": (counter["batches"], whole(counter.get("sum", torch.zeros(())))),
        "progress": (trainer.current_epoch, trainer.global_step),
    }


def dies_in_save(number):
    """A `progress` that kills its process in the middle of that save, counting from 1."""
    saves = []

    def progress(done, total):
        saves.extend([total] * (done == total))
        if len(saves) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    return progress
