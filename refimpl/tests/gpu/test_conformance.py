"""The conformance suite with every array on the GPU, and `reshard --device cuda`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anyshard
from anyshard_conformance.cases import fixed_cases
from anyshard_conformance.reference import Reference
from anyshard_conformance.runner import Runner
from support.gpu.simulator import PINNED
from support.helpers import assert_same, random_bits, refused, save_rows

MIB = 2**20


def runner_on(gpu):
    reference = Reference()
    reference.device, reference.reshard_options = "cuda", {"device": "cuda"}
    reference.to_device, reference.to_host = gpu.put, gpu.get
    return Runner(reference)


def assert_passed(results):
    assert results
    assert not [(each.case.name, each.message) for each in results if each.outcome != "passed"]


@pytest.mark.parametrize(
    ("gpu", "examples", "seed"),
    [
        ("simulated", 40, 0),
        *(pytest.param("cuda", 250, n, marks=pytest.mark.gpu) for n in range(4)),
    ],
    indirect=["gpu"],
)
def test_properties(gpu, examples, seed):
    assert_passed(runner_on(gpu).properties(examples, seed=seed))


def test_fixed_cases(gpu):
    """A sample is enough to rehearse this on the simulator."""
    cases = list(fixed_cases())[:: 7 if gpu.simulator else 1]
    assert_passed(list(runner_on(gpu).cases(cases)))


@pytest.mark.parametrize("source_chunk", [2**16, 3 * MIB])
def test_reshard_keeps_to_its_budget(gpu, path, cli, source_chunk):
    tensors = {"w": random_bits((1201, 1003), np.float32), "b": random_bits((77, 3), "bfloat16")}
    save_rows(path, tensors, 2, chunk_bytes=source_chunk)
    output = path.with_name("output")
    layout = anyshard.Mesh(tp=3).split("tp", 1)
    anyshard.reshard(path, output, layout={"*": layout}, device="cuda", max_memory="2MiB")
    if simulator := gpu.simulator:
        assert simulator.logged("kernel")
        assert sum(simulator.logged("download")) == sum(each.nbytes for each in tensors.values())
        assert simulator.peak[0] <= 2 * MIB
        assert source_chunk > MIB or simulator.peak[PINNED] <= MIB
        simulator.log.clear()
    again = path.with_name("again")
    cli("reshard", output, again, "--mesh", "dp=4", "--layout", "flat", "--device", "cuda")
    assert not gpu.simulator or gpu.simulator.logged("download")
    for name, array in tensors.items():
        assert_same(anyshard.open(again).read(name), array)


def test_tasks_and_workers_use_the_device_too(simulated, path):
    whole = random_bits((100, 100), np.float32)
    save_rows(path, {"w": whole}, 2)
    with ThreadPoolExecutor(2) as executor:
        for name, way in {"tasks": {"executor": executor}, "worker": {"worker": (0, 1)}}.items():
            simulated.simulator.log.clear()
            anyshard.reshard(path, path.with_name(name), world_size=3, device="cuda", **way)
            assert sum(simulated.simulator.logged("download")) == whole.nbytes
            assert_same(anyshard.open(path.with_name(name)).read("w"), whole)


def test_reshard_without_device_memory_is_an_error(simulated, path):
    save_rows(path, {"w": random_bits((100, 100), np.float32)}, 2)
    simulated.simulator.capacity = 1000
    output = path.with_name("output")
    with refused("device", "cuda:0 is out of memory"):
        anyshard.reshard(path, output, world_size=3, device="cuda")
    assert not [file for file in output.rglob("*") if file.is_file()]
