"""Time on a GPU is scarce, so the benchmark is rehearsed here. Its figures are ignored."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest

from gpu.backends import host_alias
from helpers import REPOSITORY


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_benchmark_runs(simulated, tmp_path, monkeypatch, capsys):
    torch = pytest.importorskip("torch")
    folder = REPOSITORY / "refimpl/benchmarks"
    monkeypatch.syspath_prepend(folder)
    benchmark = SimpleNamespace(**runpy.run_path(str(folder / "gpu.py")))

    def aliased(array):
        return np.frombuffer(host_alias(array), array.dtype).reshape(array.shape)

    def assign_slices(assignments):  # CuPy's own needs a driver.
        for target, where, source in assignments:
            aliased(target)[where] = aliased(source)

    benchmark.main.__globals__.update(assign_slices=assign_slices, KERNEL_ROUNDS=1)
    benchmark.large_reshards(count=2, side=64)
    tensors = benchmark.small_tensors(count=6)
    benchmark.small_reshard(tensors, rounds=1)
    arguments = SimpleNamespace(threads=2, rounds=1)
    for as_tensor in (None, lambda array: torch.from_numpy(aliased(array))):
        benchmark.save_and_load("small", tensors, str(tmp_path / "run"), arguments, as_tensor)
    rows = [
        line for line in capsys.readouterr().out.splitlines() if "met" in line or "miss" in line
    ]
    assert [row.count("|") for row in rows] == [6] * 5 + [8] * 4
