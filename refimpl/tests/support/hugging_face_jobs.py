"""What the tests of Trainer and Accelerate share. It imports neither until it is used."""

import gc
import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist

from anyshard._job import collective_save

ROWS = torch.randint(32, (24, 8), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def alone_and_offline(monkeypatch):
    """Accelerate keeps its state in the process, and PEFT looks things up on the Hub."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(gc, "collect", partial(gc.collect, 0))  # Trainer's would double the time.
    yield
    collective_save.saver.close()
    restart()


def restart():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def as_launched(rank):
    gc.collect = partial(gc.collect, 0)
    size = str(dist.get_world_size())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")


def use_fsdp(version=2, state_dict_type="FULL_STATE_DICT"):
    """Accelerate chooses FSDP only where it finds a GPU. From there on, its code runs on a CPU."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
    from accelerate.state import AcceleratorState

    state = AcceleratorState(cpu=True)
    state.distributed_type = PartialState(cpu=True).distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version,
        auto_wrap_policy="transformer_based_wrap",
        state_dict_type=state_dict_type,
        sync_module_states=False if version == 1 else None,
    )


def die_before_committing(name):
    commit = collective_save.commit_save

    def commit_or_die(store, *arguments, **options):
        if store.location.endswith(name):
            os.kill(os.getpid(), signal.SIGKILL)
        commit(store, *arguments, **options)

    collective_save.commit_save = commit_or_die


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())
