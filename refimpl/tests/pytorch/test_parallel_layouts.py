"""Layouts derived from live objects on real ranks. Expected values come from PyTorch's gathers."""

import itertools

import numpy as np
import torch
import torch.distributed as dist
from pytest import MonkeyPatch
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel

import anyshard
from anyshard.torch import PerRank, load, save
from support.helpers import record_reads, refused
from support.torch_ranks import (
    assert_equal,
    layers,
    needs_torch,
    on_ranks,
    state_by_name,
    take_steps,
    whole,
)


def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def with_adam(model):
    return {"model": model, "optimizer": optim.AdamW(model.parameters())}


def any_placements(rank, path):
    mesh, expected = grid(), torch.arange(35.0).view(7, 5)
    choices = list(itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2))
    places = [(mesh, each) for each in choices] + [
        (mesh, (_StridedShard(0, split_factor=2), Shard(0))),
        (mesh["tp"], [Shard(1)]),
        (mesh["dp"], [Shard(0)]),
        (DeviceMesh("cpu", [[0, 2], [1, 3]]), [Shard(1), Shard(0)]),
    ]
    uneven = mesh["dp"], [_StridedShard(0, split_factor=7)]
    if len(distribute_tensor(expected, *uneven, src_data_rank=None).to_local()) in (0, 7):
        places.append(uneven)
    else:
        with refused("invalid_argument", "'u'", "uneven sections"):
            save(path, {"u": distribute_tensor(expected, *uneven, src_data_rank=None)})

    def spread(tensor, order):
        return {
            str(number): distribute_tensor(tensor.clone(), *place, src_data_rank=None)
            for number, place in enumerate(order)
        }

    save(path, spread(expected, places))
    for name in anyshard.open(path).tensors:
        assert np.array_equal(anyshard.open(path).read(name), expected.numpy()), name
    for turn, broadcast in ((1, False), (5, True)):
        order = places[turn:] + places[:turn]
        load(path, state := spread(-expected, order), broadcast=broadcast)
        for name, tensor in spread(expected, order).items():
            assert_equal(state[name].to_local(), tensor.to_local(), name)
    with refused("invalid_argument", "'p'", "redistribute"):
        save(path, {"p": DTensor.from_local(expected, mesh["dp"], [Partial()])}, overwrite=True)

    expected = torch.arange(48.0).view(24, 2)  # Three fused sections, cut by TP and then by FSDP2.
    fused = nn.Module()
    sections = [_StridedShard(0, split_factor=3)]
    fused.qkv = nn.Parameter(distribute_tensor(expected, mesh["tp"], sections))
    save(path.with_name("fused"), fully_shard(fused, mesh=mesh["dp"]))
    assert np.array_equal(anyshard.open(path.with_name("fused")).read("qkv"), expected.numpy())

    pair = DeviceMesh("cpu", [0, 1])
    own = distribute_tensor(-expected, pair, [Replicate()], src_data_rank=None)
    load(path.with_name("fused"), {"qkv": own}, broadcast=True)
    assert own.to_local().tolist() == (expected.tolist() if rank < 2 else [])


@needs_torch("2.7")
def test_any_placements_save_and_load_into_any_other(path):
    on_ranks(4, any_placements, path)
    layouts = [str(info.layout) for info in anyshard.open(path).tensors.values()]
    assert layouts[9] == "Mesh(dp=2, tp=2).split('tp', dim=0).split('dp', dim=0)"
    assert layouts[10] == "Mesh(replica=2, tp=2).split('tp', dim=1)"
    assert layouts[11] == "Mesh(dp=2, replica=2).split('dp', dim=0)"


def every_style(rank, folder):
    mesh = grid()

    def by_tensor(model):
        plan = {"0": ColwiseParallel(use_local_output=False), "1": RowwiseParallel()}
        return parallelize_module(model, mesh["tp"], plan)

    def zero(model):
        optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.AdamW)
        return {"model": DistributedDataParallel(model), "optimizer": optimizer}

    def gathered(state):
        own = state_by_name(getattr(state["model"], "module", state["model"]), state["optimizer"])
        dist.all_gather_object(everyone := [None] * 4, own)
        return {
            name: max((e[name] for e in everyone), key=lambda e: len(e["state"])) for name in own
        }

    styles = [
        with_adam,
        lambda model: with_adam(DistributedDataParallel(model)),
        lambda model: with_adam(fully_shard(model)),
        lambda model: with_adam(by_tensor(model)),
        zero,
        lambda model: with_adam(fully_shard(model, mesh=mesh)),
        lambda model: with_adam(fully_shard(by_tensor(model), mesh=mesh["dp"])),
    ]
    state = styles[-1](layers())
    for number, style in enumerate(styles):
        take_steps(*state.values(), 1)
        save(folder / str(number), state)
        expected, state = gathered(state), style(layers(seed=1))
        load(folder / str(number), state, broadcast=number % 2 == 1)
        assert_equal(gathered(state), expected, f"style {number}")


@needs_torch("2.9")
def test_a_run_moves_through_every_style_of_parallelism(tmp_path):
    on_ranks(4, every_style, tmp_path)
    assert anyshard.open(tmp_path / "6").optimizers["optimizer"].state["0.bias"] == {"step": 7}
    anyshard.reshard(tmp_path / "3", tmp_path / "fsdp on 3", world_size=3)
    anyshard.reshard(tmp_path / "5", tmp_path / "zero on 3", world_size=3, rebalance=True)


def stage(numbers, seed, reverse=False, mesh=None):
    """Some of four layers under their global names, with the groups in either order."""
    model = nn.ModuleDict({str(n): each for n, each in enumerate(layers(seed, 4)) if n in numbers})
    for layer in model.values() if mesh else ():
        fully_shard(layer, mesh=mesh)
    groups = [
        {"params": [layer.weight for layer in model.values()], "weight_decay": 0.1 + seed},
        {"params": [layer.bias for layer in model.values()], "weight_decay": 0.0 + seed},
    ]
    optimizer = optim.AdamW(groups[::-1] if reverse else groups)
    if seed == 0:
        for parameter in model.parameters():
            parameter.grad = parameter.detach().clone()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


def pipeline(rank, path):
    expected = state_by_name(*stage(range(4), 0).values())
    half = range(rank // 2 * 2, rank // 2 * 2 + 2)
    for mesh in (None, grid()["tp"]):
        save(path, stage(half, 0, reverse=rank >= 2, mesh=mesh), overwrite=True)
        load(path, state := stage([3 - rank], 1), broadcast=True)
        for name, found in state_by_name(*state.values()).items():
            assert_equal(found, expected[name], name)

    parts = [stage([number], 1) for number in (rank % 2, rank % 2 + 2)]
    load(path, {key: [part[key] for part in parts] for key in ("model", "optimizer")})
    for part in parts:
        for name, found in state_by_name(*part.values()).items():
            assert_equal(found, expected[name], name)
    with refused("mismatch", "saved but not asked for", "'3.weight'"):
        load(path, stage([min(rank, 2)], 1))


def test_pipeline_stages_keep_each_parameters_settings_on_any_number_of_stages(path):
    on_ranks(4, pipeline, path)
    assert len(anyshard.open(path).optimizers["optimizer"].groups) == 2
    load(path, state := stage(range(4), 1))
    assert_equal(state_by_name(*state.values()), state_by_name(*stage(range(4), 0).values()))


def experts(numbers, values):
    filled = (torch.full((2,), float(value)) for value in values)
    return nn.ModuleDict({"e": nn.ParameterDict(dict(zip(map(str, numbers), filled, strict=True)))})


def unlike_ranks(rank, folder):
    w = torch.tensor([2 * rank, 2 * rank + 1])
    with refused("disagreement", "'w'", "PerRank"):
        save(folder / "w", {"w": w})
    with refused("disagreement", "'cursor'", "PerRank"):
        save(folder / "w", {"cursor": rank})
    save(folder / "w", {"w": PerRank(w)})
    load(folder / "w", {"w": PerRank(target := torch.zeros_like(w))})
    assert_equal(target, w)

    ours = [2 * rank, 2 * rank + 1]
    with refused("disagreement", "'e.0'"):
        save(folder / "experts", experts([0, 1], ours))
    save(folder / "experts", experts(ours, ours))

    def normed(mean):
        model = nn.BatchNorm1d(2)
        model.running_mean.fill_(mean)
        return model

    parallel = DistributedDataParallel(normed(0))
    parallel.module.running_mean.fill_(5 + rank)
    overlapping = ZeroRedundancyOptimizer(parallel.parameters(), optim.SGD, overlap_with_ddp=True)
    with refused("invalid_argument", "overlap_with_ddp"):
        save(folder / "buffers", {"model": parallel, "optimizer": overlapping})
    with refused("disagreement", "'running_mean'", "buffers="):
        save(folder / "buffers", normed(5 + rank))
    for model, buffers, mean in (
        (parallel, None, 5),
        (normed(5 + rank), "first", 5),
        (normed(5 + rank), "per_rank", 5 + rank),
    ):
        save(folder / "buffers", model, buffers=buffers, overwrite=True)
        load(folder / "buffers", target := normed(-1))
        assert target.running_mean.tolist() == [mean] * 2

    ignoring = normed(5 + rank)
    ignoring._ddp_params_and_buffers_to_ignore = ["running_mean"]
    with refused("disagreement", "'running_mean'", "buffers="):
        save(folder / "ignored", DistributedDataParallel(ignoring))

    model = layers()
    model[0].bias.grad = torch.ones(5) if rank else None
    with refused("disagreement", "'gradient/0.bias'", "average_gradients"):
        save(folder / "gradient", model, gradients=True)

    state = {"model": model, "optimizer": ZeroRedundancyOptimizer(model.parameters(), optim.Adam)}
    with refused("invalid_argument", f"on rank {1 - rank}"):
        save(folder / f"zero {rank}", state, distributed=False)


def one_expert_each(rank, folder):
    load(folder / "experts", model := experts([rank], [-1]))
    options = {"rename": {"e.0": f"e.{rank}"}, "broadcast": True}
    load(folder / "experts", numbered_locally := experts([0], [-1]), **options)
    assert numbered_locally["e"]["0"].tolist() == [rank] * 2
    save(folder / "cursors", {"cursor": PerRank(10 + rank)})
    pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    state = {"cursor": PerRank(-1)}
    with refused("resize_refused", "policy="):
        load(folder / "cursors", state, group=pair)
    load(folder / "cursors", state, group=pair, policy="fresh")
    assert state["cursor"].value == -1
    load(folder / "cursors", state, group=pair, policy="cycle")
    assert state["cursor"].value == 10 + rank % 2
    saved = anyshard.open(folder / "cursors")
    assert [saved.rank_values(each, 4)["cursor"] for each in range(4)] == [10, 11, 12, 13]
    load(folder / "w", {"w": PerRank(w := torch.tensor([9, 9]))}, policy="cycle")
    return model["e"][str(rank)].tolist(), w.tolist()


def test_what_differs_between_ranks_is_declared_or_refused(tmp_path):
    on_ranks(2, unlike_ranks, tmp_path)
    found = on_ranks(4, one_expert_each, tmp_path)
    assert found == [([0, 0], [0, 1]), ([1, 1], [2, 3]), ([2, 2], [0, 1]), ([3, 3], [2, 3])]
    load(tmp_path / "experts", model := experts(range(4), [-1] * 4))
    assert_equal(model.state_dict(), experts(range(4), range(4)).state_dict())


def reading_once(rank, path):
    def weights(seed):
        torch.manual_seed(seed)
        return {f"w{n}": torch.randn(2**14).to(torch.bfloat16) for n in range(6)}

    save(path, weights(0), chunk_bytes=2**12)
    counts = []
    for broadcast in (False, True):
        with MonkeyPatch.context() as patch:
            reads = record_reads(patch)
            load(path, state := weights(1), broadcast=broadcast)
        assert_equal(state, weights(0))
        counts.append(sum(size for key, size in reads if "bfloat16" in key))
    return counts


def test_replicated_data_is_read_once_and_broadcast(path):
    plain, shared = np.array(on_ranks(3, reading_once, path)).T / (6 * 2**15)
    assert plain.min() >= 1 and 1 <= shared.sum() < 1.1 and shared.max() < 0.4


class Application:
    """As the tutorials of torch.distributed.checkpoint wrap a model and its optimizer."""

    def __init__(self, model):
        self.parts = model, optim.AdamW(model.parameters())

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(*self.parts), strict=True))

    def load_state_dict(self, state):
        set_state_dict(
            *self.parts, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )


def fsdp_details(rank, folder):
    first, second = Application(fully_shard(layers())), Application(fully_shard(layers(1)))
    take_steps(*first.parts)
    save(folder / "application", {"app": first})
    load(folder / "application", {"app": second})
    assert_equal(state_by_name(*second.parts), state_by_name(*first.parts))

    model, optimizer = first.parts
    with torch.no_grad():
        model(torch.ones(5))  # The root's parameters now stay gathered.
    save(folder / "after forward", {"model": model, "optimizer": optimizer})
    with torch.device("meta"):
        empty = fully_shard(layers())
    load(folder / "after forward", state := with_adam(empty.to_empty(device="cpu")))
    assert_equal(state_by_name(*state.values()), state_by_name(model, optimizer))
    assert_equal(empty(torch.ones(5)), model(torch.ones(5)))

    model.set_requires_gradient_sync(False)
    model(torch.ones(5)).sum().backward()
    with refused("invalid_argument", "set_requires_gradient_sync(True)"):
        save(folder / "gradients", model, gradients=True)
    model.set_requires_gradient_sync(True)
    model(torch.ones(5)).sum().backward()
    save(folder / "gradients", model, gradients=True)
    load(folder / "gradients", plain := layers(1))
    assert_equal([p.grad for p in plain.parameters()], [whole(p.grad) for p in model.parameters()])

    weight = model[0].weight  # A slot with a shape of its own comes back whole on each rank.
    optimizer.state[weight]["rows"] = distribute_tensor(torch.rand(5, 1), weight.device_mesh)
    save(folder / "factored", {"model": model, "optimizer": optimizer})
    load(folder / "factored", state)
    assert_equal(state_by_name(*state.values()), state_by_name(model, optimizer))
    assert state["optimizer"].state[empty[0].weight]["rows"].placements == (Replicate(),)


@needs_torch("2.9")
def test_fsdp_in_its_other_states(tmp_path):
    on_ranks(2, fsdp_details, tmp_path)
