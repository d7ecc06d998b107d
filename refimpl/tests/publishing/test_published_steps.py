"""Every published step is an ordinary checkpoint."""

import json
import shutil

import pytest
import zarr

import anyshard
from anyshard_conformance.decoder import decode
from support.helpers import assert_same, data_files, refused
from support.published import Run, assert_all_same, manifest_of, read_all


@pytest.fixture
def run(path):
    return Run(path).publish(1, 2, 3)


def test_it_can_be_verified_compared_and_inspected(run, path, tmp_path, cli):
    anyshard.verify(path / "step-3")
    anyshard.save(tmp_path / "plain", run.state)
    assert not anyshard.diff(path / "step-3", tmp_path / "plain")
    assert {each.name for each in anyshard.diff(path / "step-2", path / "step-3")} == {"w", "v"}
    assert "2 tensors, at depth 2" in cli("inspect", path / "step-3").output
    described = json.loads(cli("inspect", "--json", path / "step-3").output)
    assert (described["patched"], described["base"]["depth"]) == (["v", "w"], 2)
    assert_same(zarr.open_array(anyshard.zarr_view(path / "step-3"), path="v")[:], run.state["v"])


@pytest.mark.parametrize(
    "rewrite",
    [
        anyshard.materialize,
        lambda source, result: anyshard.reshard(source, result, world_size=3, layout="fsdp2"),
        lambda source, result: anyshard.reshard(source, result, world_size=2, worker=(0, 1)),
    ],
)
def test_what_is_made_of_it_stands_alone_in_version_1_0(run, path, tmp_path, rewrite):
    rewrite(path / "step-3", tmp_path / "result")
    shutil.rmtree(path)
    assert "base" not in manifest_of(tmp_path / "result")
    assert '"version":"1.0"' in (tmp_path / "result/zarr.json").read_text()
    assert_all_same(read_all(tmp_path / "result"), run.state)


def test_it_can_be_exported(run, path, tmp_path):
    anyshard.export(path / "step-3", tmp_path / "out", to="safetensors")
    assert_all_same(read_all(tmp_path / "out", format="auto"), run.state)


def test_a_chain_can_be_copied_link_by_link(run, path, tmp_path):
    for step in (1, 2, 3):
        anyshard.copy(path / f"step-{step}", tmp_path / f"copy/step-{step}")
    shutil.rmtree(path)
    assert_all_same(read_all(tmp_path / "copy/step-3"), run.state)


@pytest.mark.parametrize("tool", [anyshard.materialize, anyshard.reshard])
def test_no_tool_writes_over_a_link_of_the_chain(run, path, tool):
    with refused("invalid_argument", "base"):
        tool(path / "step-3", path / "step-1", overwrite=True)


@pytest.mark.parametrize("operation", [anyshard.open, anyshard.validate, anyshard.verify])
@pytest.mark.parametrize("step", [1, 2])
def test_a_missing_link_is_named(run, path, step, operation):
    shutil.rmtree(path / f"step-{step}")
    with refused("base_mismatch", f"not at {path}/step-{step}"):
        operation(path / "step-3")


def test_a_link_of_another_run_is_named(run, path, tmp_path):
    Run(tmp_path / "other", seed=1).publish(1)
    shutil.rmtree(path / "step-1")
    shutil.move(tmp_path / "other/step-1", path)
    with refused("base_mismatch", f"{path}/step-1 is not the base"):
        anyshard.open(path / "step-3")


@pytest.mark.parametrize("operation", [read_all, anyshard.verify])
@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_damaged_link_is_named(run, path, step, operation):
    (file,) = (each for each in data_files(path / f"step-{step}") if "bfloat16" in str(each))
    file.write_bytes(file.read_bytes()[:9] + b"\x55\xaa" + file.read_bytes()[11:])
    with refused("corrupt", "'w'", file):
        operation(path / "step-3")


def test_a_plain_delta_is_not_saved_on_a_patch_nor_a_patch_rebased(run, path, tmp_path):
    with refused("base_mismatch", "materialize"):
        anyshard.save(tmp_path / "delta", {}, base=path / "step-2")
    with refused("invalid_argument", "materialize"):
        anyshard.rebase(path / "step-2", path / "step-1")


def test_the_suites_own_decoder_reads_it(run, path):
    content = decode(path / "step-3", replica_crcs=True)
    found = {each["name"]: each["data"] for each in content["tensors"]}
    assert found == {name: array.tobytes().hex() for name, array in run.state.items()}
