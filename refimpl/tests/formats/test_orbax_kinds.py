"""Orbax's aggregate files and its v1 API, written by Orbax itself."""

import json
from importlib import import_module

import numpy as np
import pytest

import anyshard
from support.foreign import copy_of, imported
from support.helpers import assert_same, refused
from support.rust import said

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def orbax(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    return import_module("orbax.checkpoint")


def state():
    import ml_dtypes

    kernel = np.arange(35, dtype=np.float32).reshape(5, 7)
    params = {"kernel": kernel, "scale": np.arange(3).astype(ml_dtypes.bfloat16)}
    adam = {"count": np.array(4, np.int32), "mu": {name: -each for name, each in params.items()}}
    return {"params": params, "opt_state": (adam, None), "step": 4, "note": "run 7"}


def assert_is_state(checkpoint):
    assert len(checkpoint.tensors) == 4
    for name, array in state()["params"].items():
        assert_same(checkpoint.read(name), array)
        assert_same(checkpoint.read(f"optimizer/{name}/exp_avg"), -array)
    assert checkpoint.optimizers["optimizer"].state["kernel"] == {"step": 4}
    assert (checkpoint.values["step"], checkpoint.values["note"]) == (4, "run 7")


def aggregate(folder, tree):
    from orbax.checkpoint.msgpack_utils import msgpack_serialize

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "checkpoint").write_bytes(msgpack_serialize(tree))


@pytest.mark.integration
@pytest.mark.parametrize("most_bytes", [2**30, 44])
def test_a_run_of_aggregate_files(orbax, tmp_path, path, monkeypatch, most_bytes):
    monkeypatch.setattr("orbax.checkpoint.msgpack_utils.MAX_CHUNK_SIZE", most_bytes)
    aggregate(folder := tmp_path / "run/4/default", state())
    assert_is_state(imported(tmp_path / "run", path))
    part = anyshard.open(folder, format="auto").read("kernel", region=np.s_[1:4, 2:5])
    assert_same(part, state()["params"]["kernel"][1:4, 2:5])
    data = (folder / "checkpoint").read_bytes()
    for size in range(1, len(data)):
        (folder / "checkpoint").write_bytes(data[:size])
        with refused("invalid_source", "checkpoint"):
            anyshard.open(folder, format="orbax")


@pytest.mark.integration
@pytest.mark.parametrize("has_metadata", [True, False])
def test_some_arrays_aggregated_and_some_not(orbax, tmp_path, path, has_metadata):
    tree, folder = state(), tmp_path / "saved"
    orbax.Checkpointer(orbax.PyTreeCheckpointHandler(use_ocdbt=False)).save(folder, tree)
    tree["params"]["kernel"] = "PLACEHOLDER://params.kernel"
    aggregate(folder, tree)
    for name in ("params.scale", "opt_state.0.mu.kernel"):
        (folder / name).rename(tmp_path / name)
    if not has_metadata:
        (folder / "_METADATA").unlink()
    assert_is_state(imported(folder, path))


@pytest.mark.integration
def test_the_v1_api(orbax, tmp_path):
    from orbax.checkpoint import v1

    v1.save(tmp_path / "one", state())
    assert_is_state(imported(tmp_path / "one", tmp_path / "a"))
    with v1.training.Checkpointer(tmp_path / "run") as checkpointer:
        checkpointer.save_checkpointables(4, {"state": state()}, metrics={"loss": 2.0})
    assert_is_state(checkpoint := imported(tmp_path / "run", tmp_path / "b"))
    assert checkpoint.values["orbax_items"]["metrics"] == {"loss": 2.0}


@pytest.mark.parametrize("change", [{"skip_deserialize": True}, {"value_type": "mine.Table"}, None])
def test_an_array_is_left_out_only_if_that_is_asked_for(tmp_path, path, cli, change):
    file = (folder := copy_of("orbax-folders", tmp_path)) / "_METADATA"
    everything, metadata = imported(folder, tmp_path / "all").tensors, json.loads(file.read_text())
    tree = metadata["tree_metadata"]
    key = next(key for key in tree if key.startswith("('params'"))
    name = ".".join(each["key"] for each in tree[key]["key_metadata"])
    tree[key]["value_metadata"].update(change) if change else tree.pop(key)
    file.write_text(json.dumps(metadata))
    assert f"--exclude {name}" in cli("import", folder, path, status=2).output
    assert "not imported" in said(anyshard.open, folder, format="auto")
    assert "matches no" not in said(imported, folder, path, exclude=name)
    assert len(anyshard.open(path).tensors) == len(everything) - 1


def test_an_item_is_left_out_only_if_that_is_asked_for(tmp_path, path):
    step = max(each for each in copy_of("orbax-manager", tmp_path).iterdir() if each.name.isdigit())
    (step / "grain").mkdir()
    (step / "grain/process_0-of-1.json").write_text('{"index": 7}')
    (step / "table").mkdir()
    np.save(step / "table/rows.npy", np.ones(3))
    with refused("unsupported_source", "'table' cannot be imported", "exclude='table'"):
        imported(step, path)
    items = imported(step, path, exclude="table").values["orbax_items"]
    assert items["grain"] == {"process_0-of-1.json": {"index": 7}}
    assert anyshard.export(step, tmp_path / "w.safetensors", to="safetensors")
