"""Arrays of other libraries, and machines with no CUDA."""

import inspect
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import anyshard
from anyshard._devices.cuda import gpu_intake
from support.gpu.backends import has_gpu, host_alias
from support.gpu.simulator import Simulator
from support.helpers import REPOSITORY, arange, assert_same, random_bits, refused


def saved(path, array):
    anyshard.save(path, {"w": array}, fsync=False, overwrite=True)
    return anyshard.open(path).read("w")


def interface_of(array, **changes):
    """An array that offers nothing but the CUDA array interface."""
    fields = {"version": 3, "shape": array.shape, "strides": array.strides, "stream": None}
    fields |= {"typestr": array.dtype.str, "data": (array.data.ptr, False)}
    return SimpleNamespace(__cuda_array_interface__=fields | changes, owner=array)


class Exporter:
    """An array that offers nothing but DLPack."""

    def __init__(self, export, device=(2, 0)):
        self.__dlpack__, self.__dlpack_device__ = export, lambda: device


@pytest.fixture
def torch(gpu, monkeypatch):
    torch = pytest.importorskip("torch")
    if gpu.simulator:
        current = gpu.simulator.get_current_stream
        monkeypatch.setattr(
            torch.cuda, "current_stream", lambda n: SimpleNamespace(cuda_stream=current(n).ptr)
        )
    elif not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


def test_the_cuda_array_interface(gpu, path):
    array = gpu.put(arange(4, 6))
    assert_same(saved(path, interface_of(array, strides=None)), arange(4, 6))
    assert_same(saved(path, interface_of(array[:0], data=(0, False))), arange(0, 6))
    assert_same(saved(path, interface_of(array[::-1, 1::2])), arange(4, 6)[::-1, 1::2])
    target = gpu.junk((3, 4), np.int32).T
    anyshard.open(path).load_into({"w": interface_of(target)})
    assert_same(gpu.get(target), arange(4, 6)[::-1, 1::2])
    with refused("invalid_argument", "'w'", "read-only"):
        anyshard.open(path).load_into({"w": interface_of(target, data=(target.data.ptr, True))})
    with refused("invalid_argument", "'w'", "broadcast"):
        anyshard.open(path).load_into({"w": interface_of(target, strides=(0, 4))})
    with refused("invalid_argument", "'w'", "masked"):
        saved(path, interface_of(array, mask=interface_of(array)))
    with refused("invalid_argument", "'w'", ">i4"):
        saved(path, interface_of(array, typestr=">i4"))
    with refused("invalid_argument", "'w'", "no memory"):
        saved(path, interface_of(array, data=(0, False)))
    with gpu.late_write(array.data.ptr, -arange(4, 6)) as stream:
        named = interface_of(array, stream=stream.ptr)
        with gpu.cupy.cuda.Stream(non_blocking=True):
            assert_same(saved(path, named), -arange(4, 6))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "complex64", "int8"])
@pytest.mark.parametrize("way", ["dlpack", "old dlpack"])
def test_torch_tensors_through_dlpack(gpu, torch, path, dtype, way):
    def on_gpu(array):
        host = torch.from_numpy(array.view(np.uint8).copy()).view(getattr(torch, dtype))
        tensor = gpu.torch_tensor(torch, host)[1:, ::2].T
        plain = tensor.as_subclass(torch.Tensor)

        def export(stream, **options):
            if way == "old dlpack" and options:
                raise TypeError("unexpected keyword argument")
            return plain.__dlpack__(stream=None if gpu.simulator else stream, **options)

        return Exporter(export)

    whole = random_bits((5, 8), dtype)
    assert_same(saved(path, on_gpu(whole)), whole[1:, ::2].T)
    target = on_gpu(np.zeros_like(whole))
    anyshard.open(path).load_into({"w": target})
    assert_same(saved(path, target), whole[1:, ::2].T)


def test_the_kernel_copies_torch_tensors_after_their_stream(gpu, torch):
    values = arange(10, 10, dtype=np.float32)
    tensor, target = gpu.torch_tensor(torch, torch.zeros(10, 10)), gpu.junk((10, 10), np.float32)
    plan = anyshard.ReshardPlan([{"w": tensor.requires_grad_().T}], [{"w": target}])
    with gpu.late_write(tensor.data_ptr(), values) as stream:
        side = None if gpu.simulator else torch.cuda.ExternalStream(stream.ptr)
        with torch.cuda.stream(side):
            plan.run()
    assert_same(gpu.get(target), values.T)
    anyshard.ReshardPlan([{"w": target}], [{"w": tensor}]).run()
    half = anyshard.cut(tensor, anyshard.Mesh(dp=2).split("dp"), rank=1)
    assert_same(gpu.get(half.array), values.T[5:])
    conjugate = gpu.torch_tensor(torch, torch.tensor([1 + 2j])).conj()
    with refused("invalid_argument", "'w'", "conjugate"):
        anyshard.ReshardPlan([{"w": gpu.junk((1,), np.complex64)}], [{"w": conjugate}])


def test_dlpack_flags_and_streams(simulated, path):
    array = simulated.put(arange(6))
    alias = np.frombuffer(host_alias(array), np.int32)
    runtime = simulated.runtime

    def export(stream, **options):
        """As a producer must, it has `stream` follow its own work, here a write."""
        runtime.memcpyAsync(array.data.ptr, new.data.ptr, 24, runtime.memcpyDefault, stream)
        return alias.__dlpack__(**options)

    new = simulated.put(-arange(6))
    assert_same(saved(path, Exporter(export)), -arange(6))
    checkpoint = anyshard.open(path)
    copying = Exporter(lambda stream, **options: alias.__dlpack__(copy=True, **options))
    with refused("invalid_argument", "'w'", "only a copy"):
        checkpoint.load_into({"w": copying})
    with refused("invalid_argument", "'w'", "read-only"):
        checkpoint.load_into({"w": type("Array", (Exporter,), {"__module__": "jaxlib"})(export)})
    alias.flags.writeable = False
    with refused("invalid_argument", "'w'", "read-only"):
        checkpoint.load_into({"w": Exporter(export)})
    with refused("device", "'w'", "type 10"):
        saved(path, Exporter(export, device=(10, 0)))
    with refused("device", "'w'", "not in memory that a CUDA device can reach"):
        saved(path, interface_of(array, data=(arange(6).ctypes.data, False)))


@pytest.mark.gpu
def test_jax_arrays(cuda, path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    for dtype in ("float32", "bfloat16", "float8_e4m3fn"):
        whole = random_bits((30, 7), dtype)
        array = jax.device_put(whole)
        assert_same(saved(path, array), whole)
        with refused("invalid_argument", "read-only"):
            anyshard.open(path).load_into({"w": array})


def test_the_simulator_takes_the_arguments_that_cupy_does(cupy):
    names = [name for name in vars(Simulator) if re.match("[a-z]+[A-Z]|memcpy", name)]
    calls = vars(cupy.cuda.driver) | vars(cupy.cuda.runtime)
    reals = {name: calls[name] for name in names}
    reals |= {name: getattr(cupy.cuda, name) for name in ("Memory", "alloc", "get_current_stream")}
    reals |= {name: getattr(cupy.cuda, name).__init__ for name in ("PinnedMemory", "Stream")}
    for name, real in (reals | {"RawKernel": cupy.RawKernel}).items():
        # Cython puts the signature first in the docstring.
        listed = re.search(r"\((?:self, )?(.*)\)", real.__doc__.splitlines()[0])[1]
        theirs = re.findall(r"(\w+)(?:=[^,]*)?(?:,|$)", listed)
        ours = list(inspect.signature(getattr(Simulator, name)).parameters)[1:]
        assert theirs[: len(ours)] == ours, name
        assert "".join(listed.split(",")[len(ours) :][:1]).count("=") == (len(theirs) > len(ours))


def test_without_cupy_cuda_is_an_error(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(gpu_intake, "_gpus", {})
    saved(path, arange(3))
    with refused("device", "'w'", "anyshard[cuda12]"):
        anyshard.open(path).read("w", device="cuda")
    with refused("device", "'gpu'", "'cuda:N'"):
        anyshard.open(path).read("w", device="gpu")


def test_a_new_run_learns_at_once_that_it_lacks_cupy(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(gpu_intake, "_gpus", {})
    on_gpu = anyshard.Shard(Exporter(export=None))
    with refused("device", "'w'", "anyshard[cuda12]"):
        anyshard.Manager(path).resume({"b": arange(3), "w": on_gpu})
    with refused("device", "'w'", "anyshard[cuda12]"):
        anyshard.AsyncSaver().save(path, {"w": on_gpu})
    assert anyshard.Manager(path).resume({"b": arange(3), "made later": None}) is None


def test_a_cupy_that_cannot_make_its_cache_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "cupy.py").write_text("raise PermissionError(13, 'Permission denied', '/.cupy')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with refused("device", "/.cupy", "CUPY_CACHE_DIR"):
        gpu_intake.gpu()


def test_without_a_gpu_cuda_is_an_error(cupy, path, cli):
    if has_gpu():
        pytest.skip("this machine has a GPU")
    saved(path, arange(3))
    with refused("device", "no CUDA device"):
        anyshard.open(path).read("w", device="cuda:0")
    output = path.with_name("output")
    result = cli("reshard", path, output, "--world-size", 2, "--device", "cuda", status=2)
    assert "no CUDA device" in result.output
    assert not output.exists()


def test_make_test_gpu_says_when_there_is_no_gpu(cupy):
    done = subprocess.run(
        [sys.executable, REPOSITORY / "refimpl/tests/support/gpu/preflight.py"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "needs a CUDA GPU: no CUDA device can be used" in done.stderr
