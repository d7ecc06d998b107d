"""The PyTorch forms, in one process and on real ranks."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from anyshard.torch import Follower, Publisher
from support.helpers import REPOSITORY, data_files, refused
from support.published import depth_of, kinds_in, watch_steps_read
from support.torch_ranks import assert_equal, layers, on_ranks, whole

EXAMPLE = REPOSITORY / "refimpl/examples/publish_and_follow/run.py"
SWAP = [{"permute": "{n}.weight", "dims": [1, 0]}]


def weights(model, dtype=torch.float32):
    return {name: whole(each).to(dtype) for name, each in model.named_parameters()}


def nudge(model, name="0.weight"):
    """One element of this rank's share."""
    weight = model.get_parameter(name).detach()
    (weight.to_local() if hasattr(weight, "to_local") else weight)[0, 0] += 1


def test_a_tied_model_is_patched_in_place(path, monkeypatch):
    trained, served = layers(), layers(seed=1).bfloat16()
    for model in (trained, served):
        model[1].weight = model[0].weight
    publisher, follower = Publisher(path, dtype=torch.bfloat16, fsync=False), Follower(path)
    read, address = watch_steps_read(monkeypatch), served[0].weight.data_ptr()
    for step in range(3):
        nudge(trained)
        publisher.publish(step, {"model": trained, "episodes": 8 * step})
        read.clear()
        assert follower.update(state := {"model": served, "episodes": 0}) == step
        assert (read, state["episodes"]) == ({step}, 8 * step)
        assert_equal(weights(served, torch.bfloat16), weights(trained, torch.bfloat16))
    assert served[1].weight.data_ptr() == address


def sharded_job(rank, path, transform):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    trained = fully_shard(layers(count=3), mesh=mesh)
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    served = parallelize_module(layers(seed=1, count=3), mesh, plan)
    publisher, follower = Publisher(path, transform=transform), Follower(path, transform=transform)
    for step in range(4):
        if rank == step % 2:
            nudge(trained, f"{step % 3}.weight")
        (publisher.publish_async if step % 2 else publisher.publish)(step, {"model": trained})
        publisher.wait()
        if rank == 1:
            follower.prefetch()
        if (rank, step) == (0, 2):
            nudge(served, "1.weight")
        assert follower.update({"model": served}) == step
        assert_equal(weights(served), weights(trained))


@pytest.mark.integration
@pytest.mark.parametrize("transform", [None, SWAP])
def test_a_change_on_any_one_rank_reaches_another_sharding(path, transform):
    on_ranks(3, sharded_job, path, transform)
    assert [depth_of(path / f"step-{step}") for step in range(4)] == [0, 1, 2, 3]
    kinds = kinds_in(path / "step-2")
    assert (kinds.pop("2.weight"), set(kinds.values())) == ("patch", {"nothing"})


def ranks_that_differ(rank, path):
    model, publisher, follower = layers(), Publisher(path), Follower(path)
    state = {"model": model}
    publisher.publish(1, state)
    with refused("disagreement", "step 2", "step 3"):
        publisher.publish(2 + rank, state)
    with refused("disagreement", "step 1", "step 2"):
        follower.update(state, step=1 + rank)
    for name in ("0.weight", "1.weight"):  # One of them is stored by the other rank.
        publisher.publish(2, state)
        kept = model.get_parameter(name).detach().clone()
        if rank == 1:
            nudge(model, name)
        with refused("disagreement", name, "replicated"):
            publisher.publish(3, state)
        model.get_parameter(name).detach().copy_(kept)
    publisher.publish(3, state)
    if rank == 1:
        publisher.close()
    publisher.publish(4, state)
    if rank == 0:
        publisher.publish(5, state, distributed=False)


@pytest.mark.integration
def test_ranks_that_differ_get_one_error_and_a_lost_snapshot_a_full_step(path):
    on_ranks(2, ranks_that_differ, path)
    assert depth_of(path / "step-4") == depth_of(path / "step-5") == 0


def damage_on_one_rank(rank, path):
    mesh = init_device_mesh("cpu", (2,))
    trained, served = (fully_shard(layers(seed), mesh=mesh) for seed in (0, 1))
    publisher, follower = Publisher(path), Follower(path)
    publisher.publish(1, {"model": trained})
    follower.update({"model": served})
    nudge(trained)
    publisher.publish(2, {"model": trained})
    (file,) = data_files(path / "step-2", rank=1)
    dist.barrier()
    if rank == 0:
        file.rename(path / "aside")
    dist.barrier()
    with refused("missing_object", file):
        follower.update({"model": served})
    if rank == 0:
        (path / "aside").rename(file)
    dist.barrier()
    assert follower.update({"model": served}) == 2
    assert_equal(weights(served), weights(trained))


@pytest.mark.integration
def test_a_failure_on_one_rank_is_raised_on_all_and_mended_by_the_next_update(path):
    on_ranks(2, damage_on_one_rank, path)


def run_example(*arguments):
    ended = subprocess.run(
        [sys.executable, EXAMPLE, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=3000,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert ended.stdout.count("killed the job") == 2
    assert "equal bit for bit" in ended.stdout


@pytest.mark.integration
def test_separate_jobs_stay_equal_through_a_bucket_though_both_are_killed(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 36, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 99}
    config = LlamaConfig(**sizes, num_attention_heads=3, tie_word_embeddings=True)
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    run_example("--model", tmp_path, "--steps", 30)


@pytest.mark.download
def test_they_do_so_with_smollm2_over_50_steps():
    run_example()
