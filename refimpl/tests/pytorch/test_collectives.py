import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from anyshard.torch import average_gradients, broadcast_parameters, load, save
from support.helpers import refused
from support.torch_ranks import assert_equal, layers, on_ranks


def counting(patch, name):
    calls, collective = [], getattr(dist, name)
    patch.setattr(dist, name, lambda *a, **k: (calls.append(name), collective(*a, **k)))
    return calls


def assorted(seed):
    torch.manual_seed(seed)
    return [
        torch.randn(3, 4).T,
        torch.randn(300, 2)[:, 0],
        torch.randn(400),
        torch.randn(()).double(),
        torch.randn(0, 2),
        torch.randn(5).to(torch.float8_e4m3fn),
        torch.randn(5).to(torch.float8_e4m3fn),
        torch.randn(9) > 0,
        torch.randn(2, dtype=torch.complex64),
        *(torch.randn(8).bfloat16() for _ in range(100)),
    ]


def broadcasting(rank):
    with pytest.MonkeyPatch.context() as patch:
        calls = counting(patch, "broadcast")
        broadcast_parameters(tensors := assorted(rank), root=2, bucket_bytes=1024)
    assert_equal(tensors, assorted(2))
    assert len(calls) == 9

    pair = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    model = layers(rank)
    model.register_buffer("rank", torch.tensor(rank))
    broadcast_parameters(model, root=1, group=pair)
    assert_equal(model[1].weight, layers(rank % 2 + 2)[1].weight)
    assert model.rank == rank % 2 + 2

    with refused("disagreement", "ranks 0 and 3"):
        broadcast_parameters([torch.zeros(2 + rank // 3)])
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    sharded = fully_shard(layers(rank // 2), mesh=mesh)
    with refused("disagreement", "different shards"):
        broadcast_parameters(sharded)
    broadcast_parameters(sharded, group=mesh.get_group("replicate"))
    assert_equal(sharded[0].weight, layers(0)[0].weight)


def test_broadcast_parameters():
    on_ranks(4, broadcasting)


def averaging(rank, path):
    model = nn.ParameterDict({name: torch.zeros(2, 3) for name in ("all", "one", "none")})
    model["narrow"] = torch.zeros(3, dtype=torch.float16)
    model["all"].grad = torch.arange(6.0).view(3, 2).T * (1 + 2 * rank)
    model["one"].grad = torch.full((2, 3), 4.0) if rank else None
    model["narrow"].grad = torch.full((3,), 60000.0, dtype=torch.float16)  # The sum overflows.
    average_gradients(model, bucket_bytes=24)
    assert_equal(model["all"].grad, torch.arange(6.0).view(3, 2).T * 2)
    assert_equal(model["one"].grad, torch.full((2, 3), 2.0))
    assert model["none"].grad is None and model["narrow"].grad.tolist() == [60000] * 3

    def backward(model, number):
        model(torch.full((5,), number + rank / 2)).sum().backward()

    first, second = DistributedDataParallel(layers()), DistributedDataParallel(layers(1))
    unbroken = DistributedDataParallel(layers())
    for each in (first, unbroken):
        with each.no_sync():
            backward(each, 1)
    with refused("disagreement", "'gradient/0.weight'", "average_gradients"):
        save(path, first, gradients=True)
    with pytest.MonkeyPatch.context() as patch:
        calls = counting(patch, "all_reduce")
        average_gradients(first)
    assert len(calls) == 2  # One to learn which gradients exist, and one bucket.
    save(path, first, gradients=True)
    load(path, second)
    for each in (second, unbroken):
        backward(each, 2)
    for resumed, expected in zip(second.parameters(), unbroken.parameters(), strict=True):
        torch.testing.assert_close(resumed.grad, expected.grad)


def test_average_gradients_and_resume_in_the_middle_of_an_accumulation(path):
    on_ranks(2, averaging, path)


def test_both_do_nothing_for_one_rank():
    model = layers()
    model[0].bias.grad = torch.ones(5)
    average_gradients(model)
    broadcast_parameters(model)
    assert model[0].bias.grad.tolist() == [1] * 5 and model[0].weight.grad is None
    assert_equal(model.state_dict(), layers().state_dict())
    with refused("invalid_argument", "root 1"):
        broadcast_parameters(model, root=1)


def with_dicts(rank):
    def state(order):
        tensors = {"a": torch.full((2,), 1.0 + rank), "b": torch.full((2,), 5.0 + rank)}
        return {key: tensors[key].requires_grad_() for key in order}

    given = state("ab" if rank else "ba") | {"model": layers(rank)}
    broadcast_parameters(given)
    assert (given["a"].tolist(), given["b"].tolist()) == ([1, 1], [5, 5])
    assert_equal(given["model"].state_dict(), layers(0).state_dict())
    given["a"].grad = torch.full((2,), 2.0 * rank)
    average_gradients(given)
    assert given["a"].grad.tolist() == [1, 1] and given["b"].grad is None
    with refused("disagreement", "different keys"):
        broadcast_parameters(state("a" if rank else "b"))
    with refused("invalid_argument", "not their gradients"):
        average_gradients([given["a"].grad])
    with refused("invalid_argument", "a int is not"):
        broadcast_parameters({"step": 1})


def test_both_take_dicts_and_bare_gradients_are_refused(caplog):
    on_ranks(2, with_dicts)
    average_gradients([torch.ones(2)])
    assert "not their gradients" in caplog.text
