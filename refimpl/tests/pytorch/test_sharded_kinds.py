"""What is sharded in other ways than by a plain DTensor, on real ranks."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import anyshard
from anyshard.torch import _internals, load, save, save_async
from support.helpers import refused
from support.resuming import Holder, WithExtra, flattened
from support.subclasses import Packed
from support.torch_ranks import assert_equal, layers, needs_torch, on_ranks, take_steps

EXPERTS = torch.arange(24.0).view(6, 4)


def world():
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("dp",))


def by_hand(own, regions=False):
    model = layers()
    model.experts = nn.Parameter(own.clone())
    rank, size = dist.get_rank(), dist.get_world_size()
    where = {"layout": anyshard.Mesh(ep=size).split("ep")}
    if regions:
        where = {"region": (slice(rank * len(own), (rank + 1) * len(own)), slice(0, 4))}
    shard = anyshard.Shard(model.experts, EXPERTS.shape, **where)
    return {"model": model, "experts": shard, "optimizer": optim.Adam(model.parameters())}


def save_experts(rank, path, regions):
    state = by_hand(EXPERTS.chunk(2)[rank], regions)
    state["model"].experts.grad = state["model"].experts.detach().clone()
    state["optimizer"].step()
    counts = anyshard.Shard(np.full(3, rank), (6,), anyshard.Mesh(ep=2).split("ep"))
    save_async(path, state | {"router": Holder({"counts": counts})}, gradients=True).wait()


def load_experts(rank, path, regions):
    counts = anyshard.Shard(np.zeros(2, int), (6,), anyshard.Mesh(ep=3).split("ep"))
    load(
        path,
        (state := by_hand(torch.zeros(2, 4), regions)) | {"router": Holder({"counts": counts})},
    )
    experts, expected = state["model"].experts, nn.Parameter(EXPERTS.chunk(3)[rank].clone())
    expected.grad = expected.detach().clone()
    (control := optim.Adam([expected])).step()
    assert_equal([experts, experts.grad], [expected, expected.grad])
    assert_equal(state["optimizer"].state[experts], control.state[expected])
    assert counts.array.tolist() == [[0, 0], [0, 1], [1, 1]][rank]


@pytest.mark.parametrize("regions", [False, True])
def test_experts_that_are_sharded_by_hand_move_with_their_state(path, regions):
    on_ranks(2, save_experts, path, regions)
    assert anyshard.open(path).tensors["optimizer/experts/exp_avg"].shape == (6, 4)
    on_ranks(3, load_experts, path, regions)


class Fsdp1:
    def __init__(self, seed):
        self.model = FullyShardedDataParallel(layers(seed), device_id=torch.device("cpu"))
        self.optimizer = optim.Adam(self.model.parameters())

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def load_state_dict(self, state):
        dicts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **dicts)


def fsdp1(rank, path, is_saving):
    job = Fsdp1(0 if is_saving else 1)
    if is_saving:
        take_steps(job.model, job.optimizer)
        assert _internals.is_sharded_tensor(job.state_dict()["model"]["0.weight"])
        with refused("invalid_argument", "get_state_dict"):
            save(path, job.model)
        save_async(path, {"app": job}).wait()
    else:
        load(path, {"app": job})
    with FullyShardedDataParallel.state_dict_type(job.model, StateDictType.FULL_STATE_DICT):
        moments = FullyShardedDataParallel.optim_state_dict(job.model, job.optimizer)["state"]
        return dict(job.model.state_dict()), moments


@needs_torch("2.9")
def test_fsdp1s_sharded_tensors_resume_on_more_ranks_than_they_have_rows_for(path):
    saved, _ = on_ranks(2, fsdp1, path, True)
    assert_equal(on_ranks(4, fsdp1, path, False)[0], saved)


def packed(rank, seed):
    torch.manual_seed(10 * seed + rank)
    local = Packed.of(torch.rand(3 - rank, 2)) if rank < 1 else torch.rand(3 - rank, 2)
    return DTensor.from_local(local, world(), [Shard(0)], shape=(5, 2), stride=(2, 1))


class Local(optim.SGD):
    def fill(self):
        for each in self.param_groups[0]["params"]:
            own = torch.rand(each.to_local().shape)
            self.state[each] = {"codes": own, "scales": torch.rand(2)}


def with_local_state():
    model = fully_shard(layers(), mesh=world())
    return {"model": model, "optimizer": Local(model.parameters())}


def by_shard(rank, path):
    first, second = with_local_state(), with_local_state()
    torch.manual_seed(rank)
    first["optimizer"].fill()
    save(path, first | {"packed": packed(rank, 0)})
    load(path, second := second | {"packed": packed(rank, 1)}, broadcast=True)
    assert_equal(flattened(second["packed"]), flattened(packed(rank, 0)))
    ours, theirs = (each["optimizer"].state_dict()["state"] for each in (second, first))
    assert_equal(ours, theirs)
    assert type(ours[0]["codes"]) is torch.Tensor


def by_other_shards(rank, path):
    with refused("mismatch", "'optimizer/0.weight/codes'", "for each shard"):
        load(path, with_local_state())


def test_what_no_layout_joins_resumes_on_the_same_mesh_and_is_refused_on_another(path):
    on_ranks(2, by_shard, path)
    on_ranks(3, by_other_shards, path)
    with refused("mismatch", "'packed'", "a Packed for each shard"):
        load(path, {"packed": torch.zeros(5, 2)})


def filled_lazily(rank, path):
    grid = init_device_mesh("cpu", (2, 1), mesh_dim_names=("a", "b"))
    model = fully_shard(layers(), mesh=grid)
    saved = {
        "average": model[0].weight.detach() * 2,
        "rows": distribute_tensor(EXPERTS, world(), [Shard(1)]),
        "copies": distribute_tensor(EXPERTS, world(), [Replicate()]),
    }
    save(path, {"model": model, "lazy": Holder(saved)})
    load(path, {"model": model, "lazy": (holder := Holder({}))})
    for key, tensor in saved.items():
        assert holder.state[key].placements == tensor.placements
        assert_equal((holder.state[key] + tensor).to_local(), tensor.to_local() * 2)
    with refused("mismatch", "'lazy.average'", "was a DTensor"):
        load(path, {"lazy": Holder({})})
    load(path, {"lazy": (holder := Holder({}))}, distributed=False)
    assert_equal(holder.state["rows"], EXPERTS)

    stale = layers()
    state = {"optimizer": optim.Adam(stale.parameters()), "model": fully_shard(stale, mesh=world())}
    with refused("invalid_argument", "make the optimizer after sharding"):
        save(path, state, overwrite=True)


def test_an_object_that_is_filled_lazily_gets_dtensors(path):
    on_ranks(2, filled_lazily, path)


def state_in_other_forms(rank, path):
    def make():
        model = fully_shard(nn.Sequential(WithExtra(4, 7), nn.Linear(7, 1)), mesh=world())
        return {"model": model, "optimizer": optim.SGD(model.parameters())}

    first, second, mesh = make(), make(), world()
    weight, head = first["model"][0].weight, first["model"][1].weight
    first["model"][0].extra = {"largest": torch.tensor(rank)}
    first["optimizer"].state[head] = {"local": torch.rand(head.to_local().shape)}
    first["optimizer"].state[weight] = saved = {
        "whole": distribute_tensor(torch.rand(7, 4), mesh, [Replicate()]),
        "rows": distribute_tensor(torch.rand(7, 1), mesh, [Shard(0)]),
        "common": torch.eye(4),  # the shape of the first rank's shard
    }
    save(path, first)
    load(path, second)
    loaded = second["optimizer"].state[second["model"][0].weight]
    assert_equal(*(each["optimizer"].state_dict()["state"] for each in (second, first)))
    assert all(loaded[key].placements == saved[key].placements for key in ("whole", "rows"))
    assert second["model"][0].extra == {"largest": rank}
    assert "optimizer/0.weight/common" in anyshard.open(path).tensors

    def stage(seed):
        return {
            "head": layers(seed) if rank else None,
            "ema": {"w": EXPERTS + seed} if rank else {},
        }

    save(path, stage(0), overwrite=True)
    load(path, state := stage(1))
    assert_equal(state["ema"], stage(0)["ema"])
    assert rank or state["head"] is None


def test_state_that_is_not_cut_as_its_parameter_and_a_stages_placeholders(path):
    on_ranks(2, state_in_other_forms, path)


def replicated_by_shard(rank, path):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def make(seed):
        torch.manual_seed(seed + rank % 2)
        local = Packed.of(torch.rand(2, 2))
        return {
            "hsdp": DTensor.from_local(local, grid, [Replicate(), Shard(0)]),
            "tp": DTensor.from_local(local.clone(), grid["tp"], [Shard(1)]),
        }

    save(path, make(0))
    load(path, state := make(5))
    assert_equal(flattened(state), flattened(make(0)))


def test_a_shard_that_several_ranks_hold_is_stored_once(path):
    on_ranks(4, replicated_by_shard, path)
    codes = {name for name in anyshard.open(path).tensors if name.endswith("codes")}
    assert codes == {
        f"{n}.codes" for n in ("hsdp[0:2,0:2]", "hsdp[2:4,0:2]", "tp[0:2,0:2]", "tp[0:2,2:4]")
    }


def without_an_internal(rank, path):
    model = fully_shard(layers(), mesh=world())
    for name in ("_fsdp_param_groups", "_fsdp_param_group"):
        vars(model._get_fsdp_state()).pop(name, None)
    with refused("unsupported_feature", "_fsdp_param_groups", torch.__version__):
        save(path, model, gradients=True)


def test_a_private_attribute_that_is_gone_is_an_error_and_not_a_skipped_check(path):
    on_ranks(1, without_an_internal, path)
