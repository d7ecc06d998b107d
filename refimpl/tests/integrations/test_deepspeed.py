"""A run of DeepSpeed's is imported, resized and exported, and goes on in DeepSpeed."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest

import anyshard
from support.deepspeed_jobs import GROUPS, Job, run
from support.foreign import imported
from support.helpers import assert_same

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed"),
    pytest.mark.filterwarnings("ignore:DeepSpeed", "ignore:the optimizer only numbers"),
]

DATA_FIRST = {"use_data_before_expert_parallelism": True}
RUNS = {
    "stage 2 to 1": (Job(2, 2), Job(3, 1)),
    "stage 3": (Job(3, 3, "bf16"), Job(2, 3, "bf16")),
    "stage 1 to 3": (Job(2, 1), Job(3, 3)),
    "fp16": (Job(2, 2, "fp16"), Job(1, 2, "fp16")),
    "no ZeRO": (Job(1, 0), Job(2, 2)),
    "fused, no ZeRO": (Job(1, 0, "bf16", is_fused=True), Job(2, 1, "bf16")),
    "pipeline": (Job(2, 1, pp=2), Job(3, 1, pp=3)),
    "pipeline in bf16, no ZeRO": (Job(4, 0, "bf16", pp=2), Job(2, 1, "bf16", pp=1)),
    "AutoTP": (Job(4, 2, tp=2), Job(3, 2, tp=3)),
    "AutoTP, stage 3": (Job(3, 3, tp=3), Job(4, 3, tp=2)),
    "AutoTP, no ZeRO": (Job(2, 0, "bf16", tp=2), Job(3, 2, "bf16")),
    "experts": (Job(4, 2, ep=2, config=DATA_FIRST), Job(2, 2, ep=2)),
    "experts, no ZeRO": (Job(2, 0, "bf16", ep=2), Job(4, 1, "bf16", ep=2)),
}


@pytest.fixture(scope="module")
def train():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as server:
        yield lambda *job, **paths: server.submit(run, *job, **paths).result()


def assert_holds(checkpoint, saved):
    names = {name for info in checkpoint.tensors.values() for name in (info.name, *info.aliases)}
    assert names == {*saved["tensors"], "order"}
    for name, tensor in saved["tensors"].items():
        assert_same(checkpoint.read(name), tensor)


def test_a_frozen_layer_and_a_module_that_is_tied_in_part(train, tmp_path, path):
    saved, _ = train(Job(2, 1, pp=2, is_untidy=True), save=tmp_path / "old")
    with pytest.warns(UserWarning, match="stage 1 has its own|kept as frozen") as warned:
        assert_holds(checkpoint := imported(tmp_path / "old", path), saved)
    assert len(warned) == 2
    assert checkpoint.tensors["2.weight"].trainable is False


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_a_pipeline_that_does_not_name_its_tied_module(train, tmp_path, path, dtype):
    saved, _ = train(Job(3, 0, dtype, pp=3), save=tmp_path / "old")
    rename = {"0.weight": "tied_modules.embed.weight"}
    assert_holds(imported(tmp_path / "old", path, rename=rename), saved)


@pytest.mark.parametrize(("before", "after"), RUNS.values(), ids=RUNS)
def test_a_run_goes_on_with_other_ranks(train, tmp_path, before, after):
    saved, uninterrupted = train(before, save=tmp_path / "old")
    assert_holds(checkpoint := imported(tmp_path / "old", tmp_path / "imported"), saved)
    optimizer = checkpoint.optimizers["optimizer"]
    assert {state["step"] for state in optimizer.state.values()} == saved["steps"]
    for is_vector, group in enumerate(optimizer.groups.values()):
        assert {key: group.hyperparameters[key] for key in GROUPS[0]} == GROUPS[is_vector]
        members = {n for n in optimizer.state if (checkpoint.read(n).ndim == 1) == is_vector}
        assert set(group.parameters) == members

    resized, mesh = tmp_path / "resized", anyshard.Mesh(dp=after.ranks)
    anyshard.reshard(checkpoint.path, resized, mesh=mesh, layout="fsdp2", fsync=False)
    anyshard.export(resized, tmp_path / "new", to="deepspeed-universal")
    restored, resumed = train(after, load=tmp_path / "new")
    for name, tensor in saved.pop("tensors").items():
        assert_same(restored["tensors"][name], tensor)
    assert {key: restored[key] for key in saved} == saved

    # A step moves a weight by up to 0.02. Other ranks add their gradients in another order.
    tolerance = 1e-5 if before.dtype == "fp32" else 5e-3
    for name, tensor in uninterrupted.pop("tensors").items():
        got, wanted = (each.astype(np.float64) for each in (resumed["tensors"][name], tensor))
        np.testing.assert_allclose(got, wanted, rtol=2 * tolerance, atol=tolerance, err_msg=name)
    assert {key: resumed[key] for key in uninterrupted} == uninterrupted
