"""Run a test's function on real ranks over gloo on loopback, forked from a server with PyTorch."""

import multiprocessing
import os
import pickle
import runpy
import socket
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

DEADLINE = 240
_PRELOADED = [
    *("pytest", "anyshard.torch", "ml_dtypes", "torch._dynamo", "torch.distributed.fsdp"),
    *("torch.distributed.optim", "torch.distributed.tensor.parallel"),
]


def needs_torch(version):
    """For what PyTorch itself cannot do, or not on the CPU, before this version."""
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}")


def on_ranks(size, function, *arguments, dead=(), tcp=False, backend="gloo"):
    """Call `function(rank, *arguments)` on each rank, and return the results.

    Ranks in `dead` must end without one. With `tcp`, rank 0 hosts the group's store.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    call = function.__code__.co_filename, function.__name__, arguments, backend
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            context.Process(target=_main, args=(rank, size, Path(scratch), tcp, call), daemon=True)
            for rank in range(size)
        ]
        deadline = time.monotonic() + DEADLINE
        try:
            for process in ranks:
                process.start()
            while any(each.is_alive() for each in ranks) and not any(Path(scratch).glob("*.fail")):
                assert time.monotonic() < deadline, "the ranks did not end"
                time.sleep(0.02)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        if failures := sorted(Path(scratch).glob("*.fail")):
            pytest.fail("\n".join(f"rank {f.stem}: {f.read_text()}" for f in failures), False)
        files = [Path(scratch, f"{rank}.result") for rank in range(size)]
        assert [rank for rank, file in enumerate(files) if not file.exists()] == list(dead)
        return [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]


def _main(rank, size, scratch, tcp, call):
    os.environ["NCCL_SOCKET_IFNAME"], os.environ["NCCL_IB_DISABLE"] = "lo", "1"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    file, name, arguments, backend = call
    timeout = timedelta(seconds=DEADLINE / 2)
    try:
        function = runpy.run_path(file)[name]
        store = dist.FileStore(str(scratch / "store"), -1)
        store = _tcp_store(rank, size, store, timeout) if tcp else store
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        dist.barrier()
        (scratch / f"{rank}.result").write_bytes(pickle.dumps(function(rank, *arguments)))
    except BaseException:
        (scratch / f"{rank}.text").write_text(traceback.format_exc())
        (scratch / f"{rank}.text").rename(scratch / f"{rank}.fail")
    os._exit(0)


def _tcp_store(rank, size, rendezvous, timeout):
    if rank == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        store = dist.TCPStore("127.0.0.1", port, size, True, timeout, **options)
        rendezvous.set("port", str(port))
        return store
    return dist.TCPStore("127.0.0.1", int(rendezvous.get("port")), size, False, timeout)


def whole(tensor):
    """A copy of all of it, gathered by PyTorch."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def bits(tensor):
    is_fp4 = "float4" in str(tensor.dtype)  # Older versions cannot copy it.
    return whole(tensor.view(torch.uint8) if is_fp4 else tensor).cpu().reshape(-1).view(torch.uint8)


def assert_equal(actual, expected, where="the state"):
    """Trees with the same types, and tensors with the same bits."""
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), where
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), where
        first, second = (bits(each) for each in (actual, expected))
        assert torch.equal(first, second), f"{where}: {actual} is not {expected}"
        return
    assert type(actual) is type(expected), f"{where}: {actual!r} is not {expected!r}"
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{where}: {list(actual)} is not {list(expected)}"
        for key in expected:
            assert_equal(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        for number, pair in enumerate(zip(actual, expected, strict=True)):
            assert_equal(*pair, f"{where}[{number}]")
    else:
        assert actual == expected, f"{where}: {actual!r} is not {expected!r}"


def layers(seed=0, count=2):
    torch.manual_seed(seed)
    return torch.nn.Sequential(*(torch.nn.Linear(5, 5) for _ in range(count)))


def take_steps(model, optimizer, count=2):
    def loss():
        optimizer.zero_grad()
        inputs = torch.linspace(-1, 1, 15).reshape(3, 5).to(next(model.parameters()).dtype)
        value = model(inputs).square().mean()
        value.backward()
        return value

    for _ in range(count):
        optimizer.step(loss)
    optimizer.zero_grad()


def state_by_name(model, optimizer):
    """The parameters, and each one's optimizer state and settings, gathered."""
    states = getattr(optimizer, "optim", optimizer).state
    settings = {
        parameter: {key: value for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    return {
        name: {
            "value": whole(parameter),
            "settings": settings.get(parameter),
            "state": {
                slot: whole(each) if isinstance(each, torch.Tensor) else each
                for slot, each in states.get(parameter, {}).items()
            },
        }
        for name, parameter in model.named_parameters()
    }
