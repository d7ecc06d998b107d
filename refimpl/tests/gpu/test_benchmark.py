"""Time on a GPU is scarce, so its benchmarks are rehearsed here. Their figures are ignored.

They check their own outputs, and end the process if one is wrong.
"""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest

from support.gpu.backends import host_alias
from support.helpers import REPOSITORY


@pytest.fixture
def script(monkeypatch):
    def load(name, **changes):
        monkeypatch.syspath_prepend(folder := REPOSITORY / "refimpl/benchmarks")
        names = runpy.run_path(str(folder / name))["main"].__globals__
        names.update(changes)
        return SimpleNamespace(**names)

    return load


def titles(output):
    return [line.split("|")[1].strip() for line in output.splitlines() if "s |" in line]


def test_the_kernels_benchmark_runs(simulated, script, capsys):
    def aliased(array):
        return np.frombuffer(host_alias(array), array.dtype).reshape(array.shape)

    def assign_slices(assignments):  # CuPy's own needs a driver.
        for target, where, source in assignments:
            aliased(target)[where] = aliased(source)

    kernel = script("gpu_kernel.py", assign_slices=assign_slices, KERNEL_ROUNDS=1)
    kernel.large_reshards(count=2, side=160)
    kernel.small_reshard(kernel.small_tensors(count=6), rounds=1)
    measured = titles(capsys.readouterr().out)
    assert {"8 row shards to 4, transposed", "make a plan and run it"} < set(measured)


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::FutureWarning:torch")
def test_the_checkpoints_benchmark_runs(script, path, capsys):
    bench, arguments = (
        script("gpu_checkpoints.py", DEVICE="cpu"),
        SimpleNamespace(threads=2, rounds=1),
    )
    bench.save_and_load("small", bench.small_tensors(6), path, arguments, {"x": lambda a: a})
    job = bench.Job(64, 1, words=10, tokens=(2, 4))
    bench.pauses("tiny", job, path, arguments)
    measured = [title.rpartition(": ")[2] for title in titles(capsys.readouterr().out)]
    assert measured == ["save", "load", "DCP", "anyshard", "overlap=True"]
