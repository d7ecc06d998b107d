"""Async saves whose copies run beside the next forward and backward pass."""

import gc
import threading
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import anyshard
import anyshard.torch
from anyshard._devices.pinned import PinnedSlabs
from anyshard.torch._saving import overlap as _overlap
from support.helpers import refused
from support.torch_ranks import assert_equal


class Restless(nn.Module):
    """Its forward pass changes buffers, a parameter, and another parameter by stealth."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 7, max_norm=0.1)
        self.decayed, self.plain, self.norm = nn.Linear(7, 9), nn.Linear(9, 9), nn.BatchNorm1d(9)

    def forward(self, tokens):
        self.decayed.weight.data.mul_(0.9)
        return self.norm(self.plain(self.decayed(self.embed(tokens)))).sin().sum()


class Job:
    def __init__(self, device, path, dtype=torch.float32, **options):
        torch.manual_seed(0)
        self.model, self.path = Restless().to(device, dtype), path
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.1, **options)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.tokens = torch.arange(50, device=device)
        self.train()

    def backward(self):
        self.optimizer.zero_grad()
        self.model(self.tokens).backward()

    def train(self):
        self.backward()
        self.optimizer.step()

    def save(self):
        options = {"overlap": True, "overwrite": True, "fsync": False}
        return anyshard.torch.save_async(self.path, self.state, **options)

    def warmed_up(self):
        """The first save copies everything at once, and watches what changes."""
        self.save().wait()
        self.train()
        return self

    def saved_elsewhere(self):
        anyshard.torch.save(other := self.path.with_name("expected"), self.state, overwrite=True)
        return other


@contextmanager
def held_back():
    """Late copies start once the block ends or `go` is set. `late` gains the shape of each."""
    go, late, copy = threading.Event(), [], PinnedSlabs.copy

    def waiting(slabs, device, memories):
        if threading.current_thread() is not threading.main_thread():
            late.extend(memory.shape for memory in memories)
            assert go.wait(60)
        return copy(slabs, device, memories)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PinnedSlabs, "copy", waiting)
        try:
            yield go, late
        finally:
            go.set()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
def test_the_checkpoint_is_the_state_at_the_call(accelerator, path, dtype, options):
    job = Job(accelerator.device, path, dtype, **options)
    for is_first in (True, False, False):
        expected = job.saved_elsewhere()
        with held_back() as (go, late):
            pending = job.save()
            job.backward()
            threading.Timer(0.2, go.set).start()
            job.optimizer.step()
            assert is_first or go.is_set()
            pending.wait()
        assert not anyshard.diff(path, expected)
        # Of 7 parameters with 2 slots each, all but the two that the forward pass changes.
        assert len(late) == (0 if is_first else 19)


def test_late_copies_follow_the_work_that_came_before_the_save(accelerator, path):
    job = Job(accelerator.device, path).warmed_up()
    job.warmed_up()
    moment = job.optimizer.state[job.model.plain.bias]["exp_avg"]
    state = {"model": nn.ParameterList([job.model.plain.bias])}
    state["optimizer"] = torch.optim.AdamW(state["model"])  # So nothing is copied first.
    state["optimizer"].state[job.model.plain.bias] = {"exp_avg": moment}
    job.state, sevens = state, torch.full_like(moment, 7)
    with accelerator.late_write(moment, sevens):
        job.save().wait()
    assert anyshard.open(path).read(anyshard.slot_name("0", "exp_avg")).tolist() == [7] * 9


CHANGES = {
    "plain.weight": lambda job: job.model.plain.weight.detach().add_(1),
    "plain.bias": lambda job: job.model.plain.bias.data[3:4].neg_(),
    "exp_avg": lambda job: job.optimizer.state[job.model.plain.bias]["exp_avg"].zero_(),
    "exp_avg_sq": lambda job: job.optimizer.state[job.model.plain.bias]["exp_avg_sq"].data.zero_(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_during_the_copies_fails_the_save_and_is_remembered(accelerator, path, name):
    job = Job(accelerator.device, path).warmed_up()
    before = anyshard.open(path).id
    with held_back() as (go, _), refused("conflict", name, "changed while"):
        pending = job.save()
        CHANGES[name](job)
        go.set()
        pending.wait()
    assert anyshard.open(path).id == before
    job.train()
    expected = job.saved_elsewhere()
    with held_back() as (go, _):
        pending = job.save()
        CHANGES[name](job)
        go.set()
        pending.wait()
    assert not anyshard.diff(path, expected)


def test_a_step_that_does_not_wait_is_noticed(accelerator, path, monkeypatch):
    job = Job(accelerator.device, path).warmed_up()
    monkeypatch.setattr(_overlap.Overlap, "before_step", lambda overlap: None)
    with held_back() as (go, _), refused("conflict", "changed while"):
        pending = job.save()
        job.train()
        go.set()
        pending.wait()


def test_a_compiled_step_still_compiles_whole(torch_simulated, path):
    class Descent(torch.optim.Optimizer):  # PyTorch's own break the graph themselves.
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.detach().sub_(parameter.grad)

    job = Job("cpu", path)
    job.optimizer = job.state["optimizer"] = Descent(job.model.parameters(), {})
    step = torch.compile(job.optimizer.step, fullgraph=True, backend="eager")
    for _ in range(2):
        expected = job.saved_elsewhere()
        with held_back() as (_, late):
            pending = job.save()
            job.backward()
            step()
            pending.wait()
        assert not late and not anyshard.diff(path, expected)


def test_a_failed_copy_lets_the_step_go_on(accelerator, path, monkeypatch):
    job, copy = Job(accelerator.device, path).warmed_up(), PinnedSlabs.copy

    def failing(*arguments):
        if threading.current_thread() is not threading.main_thread():
            raise anyshard.Error("device", "the bus is gone")
        return copy(*arguments)

    monkeypatch.setattr(PinnedSlabs, "copy", failing)
    pending = job.save()
    job.train()
    with refused("device", "the bus is gone"):
        pending.wait()


def test_a_rollback_does_not_end_the_overlap_and_the_model_is_not_kept(accelerator, path):
    job = Job(accelerator.device, path).warmed_up()
    job.save()
    anyshard.torch.load(path, job.state)
    job.train()
    with held_back() as (go, late):
        go.set()
        job.save().wait()
    assert len(late) == 19
    memory = weakref.ref(job.model.plain.weight.untyped_storage())
    del job
    gc.collect()
    assert memory() is None


def test_the_overlap_needs_no_more_pinned_memory(torch_simulated, path):
    anyshard.torch.Manager(path).close()
    job = Job("cpu", path).warmed_up()
    pinned = sum(torch_simulated.pinned)
    job.warmed_up()
    assert sum(torch_simulated.pinned) == pinned > 0


def test_on_the_host_everything_is_copied_at_once(path):
    job = Job("cpu", path).warmed_up()
    manager, expected = anyshard.torch.Manager(path.with_name("run")), job.model.plain.bias.clone()
    manager.save_async(1, job.state, overlap=True)
    job.model.plain.bias.data.zero_()
    manager.resume(job.state)
    assert_equal(job.model.plain.bias, expected)
