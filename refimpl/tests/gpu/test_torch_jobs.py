"""What one card can show of real jobs. Runs on the host only rehearse these tests."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

import anyshard
from anyshard.torch import RNG, Manager, average_gradients, broadcast_parameters, load, save
from anyshard.torch._live.forms import new_like
from anyshard.torch._saving.overlap import _is_steady
from support.helpers import REPOSITORY
from support.torch_ranks import assert_equal, on_ranks, state_by_name

MIB = 2**20
on_either = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def new_model(seed, device):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(33, 601), nn.Dropout(0.2), nn.Linear(601, 1025)).to(device)


def train(model, optimizer, device, steps=2):
    for _ in range(steps):
        model(torch.linspace(-1, 1, 99, device=device).view(3, 33)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def sharded_job(rank, path, device, way):
    if way == "expandable segments" and device == "cuda":
        torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    options = {"mesh": init_device_mesh(device, (1,))}
    if way == "offloaded":
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=device == "cuda")
    if way == "mixed precision":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16)

    def new_job(seed):
        model = new_model(seed, device)
        for module in (model[0], model[2], model):
            fully_shard(module, **options)
        optimizer = torch.optim.AdamW(model.parameters(), fused=way == "fused")
        return model, optimizer, {"model": model, "optimizer": optimizer, "rng": RNG()}

    manager, (model, optimizer, state) = Manager(path), new_job(0)
    assert manager.resume(state) is None
    for step in range(3):
        train(model, optimizer, device)
        manager.save_async(step, state, overlap=True, fsync=False)
    train(model, optimizer, device)
    other, other_optimizer, other_state = new_job(1)
    assert manager.resume(other_state) == 2
    train(other, other_optimizer, device)
    assert_equal(state_by_name(other, other_optimizer), state_by_name(model, optimizer))

    weight = other[0].weight  # A slot of another shape, as Adafactor has, lies with its parameter.
    assert weight.device.type == ("cpu" if way == "offloaded" else device)
    assert new_like(weight, (3,), torch.float32).to_local().device == weight.device
    assert _is_steady.get(model[0].weight, False) == (weight.device.type == "cuda")  # Overlapped.
    assert "cupy" not in sys.modules
    if device == "cuda":
        kinds = {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()}
        assert any(kinds) == (way == "expandable segments")


@on_either
@pytest.mark.parametrize("way", ["fused", "mixed precision", "offloaded", "expandable segments"])
def test_fsdp2_on_one_rank_resumes_exactly(path, device, way):
    on_ranks(1, sharded_job, path, device, way, backend="nccl" if device == "cuda" else "gloo")


def collectives(rank, path, device):
    """Offloaded tensors are on the host, which the group cannot reach if it is on a GPU."""
    assert ("cpu:" in dist.get_backend_config()) == (device == "cpu")
    broadcast_parameters([])
    for place in ("cpu", device):
        model = new_model(rank, place)
        broadcast_parameters(model, root=1, bucket_bytes=MIB)
        assert_equal(model.state_dict(), new_model(1, place).state_dict())
        for parameter in model.parameters():
            parameter.grad = torch.full_like(parameter, 2 * rank)
        average_gradients(model, bucket_bytes=MIB)
        assert all((parameter.grad == 1).all() for parameter in model.parameters())
        save(path, model, overwrite=True)
        load(path, other := new_model(2, place), broadcast=True)
        assert_equal(other.state_dict(), model.state_dict())


@on_either
def test_a_group_that_takes_only_gpu_tensors(path, device):
    """NCCL allows one rank for each GPU, so gloo stands in for it, with the same restriction."""
    on_ranks(2, collectives, path, device, backend=f"{device}:gloo")


@on_either
@pytest.mark.parametrize("kind", ["AdamW", "NAdam", "ASGD", "Adagrad", "RMSprop", "Adafactor"])
def test_optimizers_resume_exactly_and_keep_their_tensors(path, device, kind):
    def new_job(seed):
        model = new_model(seed, device).eval()
        return {"model": model, "optimizer": getattr(torch.optim, kind)(model.parameters())}

    def tensors(job):
        return [id(each) for state in job["optimizer"].state.values() for each in state.values()]

    first, fresh, used = map(new_job, range(3))
    train(*first.values(), device)
    train(*used.values(), device, steps=5)
    save(path, first)
    train(*first.values(), device)
    live = tensors(used)
    for job in (fresh, used):
        load(path, job)
        assert job is fresh or sorted(tensors(job)) == sorted(live)
        train(*job.values(), device)
        assert_equal(state_by_name(*job.values()), state_by_name(*first.values()))


def test_state_that_was_loaded_in_inference_mode_is_loaded_again(path):
    model = new_model(0, "cpu")
    train(model, optimizer := torch.optim.Adam(model.parameters()), "cpu")
    save(path, {"model": model, "optimizer": optimizer})
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    with torch.inference_mode():
        load(path, state)
    load(path, state)
    assert_equal(state_by_name(*state.values()), state_by_name(model, optimizer))


def test_a_step_count_that_parameters_share_is_not_overwritten(path):
    model = new_model(0, "cpu")
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, "cpu")
    optimizer.state[model[0].bias]["step"] += 5
    save(path, state := {"model": model, "optimizer": optimizer})
    shared = torch.tensor(0.0)
    for each in optimizer.state.values():
        each["step"] = shared
    load(path, state)
    assert [optimizer.state[each]["step"] for each in model.parameters()] == [2, 7, 2, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
def test_a_captured_step_goes_on_from_what_was_loaded(path, options):
    model, rate = new_model(0, "cuda"), torch.tensor(0.01, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), rate, capturable=True, **options)
    state, graph = {"model": model, "optimizer": optimizer}, torch.cuda.CUDAGraph()
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    for _ in range(2):
        optimizer.step()
        anyshard.torch.save_async(path, state, overlap=True, overwrite=True).wait()
    with torch.cuda.graph(graph):
        optimizer.step()
    graph.replay()
    anyshard.torch.save_async(path, state, overlap=True, overwrite=True)
    graph.replay()
    expected = state_by_name(model, optimizer)
    graph.replay()
    load(path, state)
    graph.replay()
    assert_equal(state_by_name(model, optimizer), expected)


def on_a_full_card(rank, path):
    state = {f"w{n}": torch.randn(300, 70 * n + 1, device="cuda").T for n in range(20)}
    state |= {f"b{n}": torch.randn(9000, device="cuda") for n in range(200)}
    expected = {name: tensor.cpu() for name, tensor in state.items()}

    def round_trip(state):
        for saving in (save, lambda *a, **k: anyshard.torch.save_async(*a, **k).wait()):
            saving(path, state, overwrite=True)
            for tensor in state.values():
                tensor.zero_()
            load(path, state)
            assert_equal(state, {name: expected[name] for name in state})

    def fill(*sizes):
        blocks = []
        for nbytes in sizes:
            with pytest.raises(torch.OutOfMemoryError):
                while True:
                    blocks.append(torch.empty(nbytes, dtype=torch.uint8, device="cuda"))
        return blocks

    next(iter(state.values())).clone().zero_()  # PyTorch loads a kernel at its first use.
    kept = [block[:1] for block in fill(2**30, 32 * MIB)[:1]]
    assert torch.cuda.mem_get_info()[0] < 40 * MIB  # The rest is in the cache, and free there.
    round_trip(state)
    kept += fill(2**30, 32 * MIB, MIB)  # Now nothing is free, so nothing can be packed.
    round_trip({name: tensor for name, tensor in state.items() if tensor.is_contiguous()})


@pytest.mark.gpu
@pytest.mark.whole_card
def test_a_card_that_pytorch_has_filled(path):
    on_ranks(1, on_a_full_card, path)


@pytest.mark.gpu
def test_a_save_from_a_thread_of_the_jobs_own(path):
    model = new_model(0, "cuda")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(save, path, model).result()
        thread.submit(load, path, other := new_model(1, "cuda")).result()
    assert_equal(other.state_dict(), model.state_dict())


@pytest.mark.gpu
def test_the_example_job_runs_over_nccl(path):
    for style, steps, said in [("fsdp", 6, "starting afresh"), ("ddp", 8, "resumed from step 6")]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launch = "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", port
        job = REPOSITORY / "refimpl/examples/train.py", path, "--style", style, "--steps", steps
        done = subprocess.run(
            [sys.executable, *map(str, (*launch, *job, "--save-every", 2))],
            env=os.environ | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"},
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert "over nccl" in done.stdout and said in done.stdout
    assert anyshard.Manager(path).steps() == [6, 8]
