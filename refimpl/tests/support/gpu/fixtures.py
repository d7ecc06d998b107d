"""Most tests of a device run twice: on the simulator, and on a real GPU if there is one."""

import fcntl
import os
import shutil

import pytest

from anyshard._devices.cuda import gpu_intake
from support.gpu.backends import OnGpu, OnHost, has_gpu
from support.gpu.simulator import Simulator, build_kernel

_REAL = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_runtest_setup(item):
    """Skipping from one place gives one line in the summary."""
    if item.get_closest_marker("gpu") and not has_gpu():
        stop = pytest.fail if os.environ.get("ANYSHARD_REQUIRE_GPU") else pytest.skip
        stop("no CUDA device; `make test-gpu` runs these")


@pytest.fixture(autouse=True)
def sharing_the_card(request, tmp_path_factory):
    """Tests run side by side on one GPU, but for those that fill it."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    with open(tmp_path_factory.getbasetemp().parent / "gpu.lock", "w") as lock:
        alone = request.node.get_closest_marker("whole_card")
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


@pytest.fixture(scope="session")
def needed_in_ci():
    """Call this with what a test lacks. It skips, but not in CI."""
    return pytest.fail if os.environ.get("CI") == "true" else pytest.skip


@pytest.fixture(scope="session")
def cupy(needed_in_ci):
    try:
        import cupy
    except ImportError:
        needed_in_ci("CuPy is not installed")
    return cupy


@pytest.fixture(scope="session")
def host_kernel(needed_in_ci, tmp_path_factory):
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        needed_in_ci("no C++ compiler, to run the CUDA kernel on the host")
    return build_kernel(compiler, tmp_path_factory.mktemp("kernel"))


@pytest.fixture
def simulated(cupy, host_kernel, monkeypatch):
    simulator = Simulator(cupy, host_kernel)
    simulator.install(monkeypatch)
    monkeypatch.setattr(gpu_intake, "_gpus", {})
    yield OnGpu(cupy, simulator)
    assert not simulator.faults
    assert not simulator.in_flight()


@pytest.fixture
def cuda(cupy):
    return OnGpu(cupy)


@pytest.fixture
def host():
    return OnHost()


@pytest.fixture(params=["simulated", _REAL])
def gpu(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["host", "simulated", _REAL])
def anywhere(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def torch_simulated(monkeypatch):
    from support.gpu.torch_backends import TorchSimulator

    simulator = TorchSimulator()
    simulator.install(monkeypatch)
    yield simulator
    assert not simulator.in_flight()


@pytest.fixture
def torch_cuda():
    from support.gpu.torch_backends import TorchCuda

    return TorchCuda()


@pytest.fixture(params=["torch_simulated", pytest.param("torch_cuda", marks=pytest.mark.gpu)])
def accelerator(request):
    """Where PyTorch's tensors are."""
    return request.getfixturevalue(request.param)
