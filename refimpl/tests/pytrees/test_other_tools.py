"""Orbax and PyTorch on the other side."""

import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState

import anyshard
import anyshard.jax
import anyshard.torch
from anyshard import _dtypes
from support.foreign import FIXTURES
from support.helpers import REPOSITORY, assert_same, files_under, random_bits, refused
from support.jax_jobs import abstract, assert_same_tree, mesh_of, spread

pytestmark = pytest.mark.integration


def stepped(tx, parameters):
    return tx.update(parameters, tx.init(parameters), parameters)[1]


def linen():
    parameters = nn.Dense(8).init(jax.random.key(0), np.ones(4))["params"]
    parts = {"a": optax.adamw(optax.linear_schedule(1, 0, 9)), "b": optax.sgd(1, 0.9)}
    tx = optax.chain(optax.clip(1), optax.multi_transform(parts, {"kernel": "a", "bias": "b"}))
    state = TrainState(jnp.int32(1), None, parameters, tx, stepped(tx, parameters))
    others = {"key": jax.random.key(1), "half": jnp.ones(4, jnp.bfloat16), "a/b": np.arange(3)}
    return {"state": state, **others, "rate": 0.5, "nothing": [None, {}, [], ()]}


def boxed():
    model = nnx.Sequential(*(nnx.Linear(4, 4, rngs=nnx.Rngs(n)) for n in range(2)))
    optimizer = nnx.Optimizer(model, optax.adam(1), wrt=nnx.Param)
    optimizer.update(model, nnx.state(model))
    return {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}


def orbax_save(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def orbax_restore(path, like=None):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, like)


@pytest.mark.parametrize("make", [linen, boxed])
def test_an_orbax_run_resumes_here_and_goes_back(path, tmp_path, make):
    tree = spread(make(), mesh_of(a=2, b=2))
    like = abstract(spread(tree, mesh_of(x=4)))
    orbax_save(theirs := tmp_path / "theirs", tree)
    anyshard.import_checkpoint(theirs, path)
    anyshard.jax.save(ours := tmp_path / "ours", tree)
    assert anyshard.diff(path, ours) == []
    assert_same_tree(anyshard.jax.load(path, like), tree, like)
    assert_same_tree(anyshard.jax.load(theirs, like, format="auto"), tree, like)
    for source in (path, ours):
        anyshard.export(source, tmp_path / "back", to="orbax", overwrite=True)
        assert_same_tree(orbax_restore(tmp_path / "back", like), tree, like)
        assert anyshard.diff(ours, tmp_path / "back") == []


def test_an_import_by_the_first_release_resumes(path, monkeypatch):
    """Its tensors have no notes on where they lay."""
    monkeypatch.setattr("anyshard._formats.orbax.train_state._notes", lambda *arguments: {})
    for tree in (linen(), boxed()):
        anyshard.jax.save(path, tree, overwrite=True)
        assert not any(info.attributes for info in anyshard.open(path).tensors.values())
        assert_same_tree(anyshard.jax.load(path, abstract(tree)), tree)


def test_orbaxs_manager_and_newer_interface_restore_an_export(path, tmp_path, cli):
    anyshard.jax.save(path, tree := {"w": [jnp.ones(3)], "note": "hello", "on": True})
    cli("export", path, tmp_path / "run/5/default", "--to", "orbax")
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        restored = manager.restore(manager.latest_step(), args=ocp.args.PyTreeRestore())
    assert_same_tree(restored, jax.device_get(tree))
    assert ocp.v1.load(tmp_path / "run/5/default", checkpointable_name=None)["note"] == "hello"


@pytest.mark.parametrize("name", _dtypes.NAMES)
def test_orbax_reads_each_dtype_in_several_chunks(path, tmp_path, name):
    array = random_bits((3, 200_001), "u1" if name == "bool" else name)
    anyshard.save(path, {"w": (array := array > 99 if name == "bool" else array)})
    if name in ("float8_e4m3", "float8_e8m0fnu"):
        with refused("invalid_argument", "'w'", name):
            anyshard.export(path, tmp_path / "out", to="orbax")
        return
    anyshard.export(path, tmp_path / "out", to="orbax", max_memory="1MiB")
    assert_same(orbax_restore(tmp_path / "out")["params"]["w"], array)


def test_an_export_follows_renames_and_leaves_the_users_files(path, tmp_path):
    parameters = {"q": jnp.ones((2, 3)), "k": jnp.zeros((2, 3)), "norm": jnp.ones(3)}
    state = stepped(optax.adam(1), parameters)
    anyshard.jax.save(path, tree := {"run": {"params": parameters, "opt_state": state}})
    orbax_save(out := tmp_path / "out", tree)
    (out / "notes.txt").write_text("mine")
    fuse = {"concatenate": ["q", "k"], "to": "attention.qk"}
    anyshard.export(path, out, to="orbax", rename={"norm": "ln"}, transform=fuse, overwrite=True)

    def changed(old):
        return {"attention": {"qk": jnp.concatenate([old["q"], old["k"]])}, "ln": old["norm"]}

    moments = state[0]._replace(mu=changed(state[0].mu), nu=changed(state[0].nu))
    expected = {"run": {"params": changed(parameters), "opt_state": (moments, state[1])}}
    assert_same_tree(orbax_restore(out, abstract(expected)), expected)
    assert (out / "notes.txt").read_text() == "mine"
    assert not [file for file in files_under(out) if "ocdbt" in str(file)]


@pytest.mark.parametrize("tree", [{"..": {"/x": np.ones(2)}}, {"a.b": 1, "a": {"b": np.ones(1)}}])
def test_a_path_that_orbax_cannot_have_is_refused(path, tmp_path, tree):
    anyshard.jax.save(path, tree)
    with refused("invalid_argument", "Orbax"):
        anyshard.export(path, tmp_path / "out", to="orbax")
    assert not (tmp_path / "out").exists()


def torch_job(path, steps):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    for count in steps:
        optimizer.zero_grad()
        model[:count](torch.ones(2)).sum().backward()
        optimizer.step()
    anyshard.torch.save(path, {"model": model, "optim": optimizer, "step": 2})
    return model, optimizer


def test_a_pytorch_checkpoint_is_a_tree_in_flaxs_form(path, tmp_path):
    model, optimizer = torch_job(path, [2, 2])
    anyshard.export(path, tmp_path / "out", to="orbax")
    for tree in (anyshard.jax.load(path), orbax_restore(tmp_path / "out")):
        assert_same(tree["params"]["1"]["weight"], model[1].weight.detach().numpy())
        moment = optimizer.state[model[0].bias]["exp_avg_sq"].numpy()
        assert_same(tree["opt_state"][0]["nu"]["0"]["bias"], moment)
        assert (tree["opt_state"][0]["count"], tree["step"]) == (2, 2)


def test_pytorchs_optimizer_must_fit_optaxs(path, tmp_path):
    torch_job(path, [2, 2])
    torch_job(tmp_path / "uneven", [2, 1])
    parameters = anyshard.jax.load(path)["params"]
    with refused("mismatch", "not asked for", "exp_avg_sq"):
        anyshard.jax.load(path, {"params": parameters, "opt_state": optax.lion(1).init(parameters)})
    like = {"params": parameters, "opt_state": optax.adam(1).init(parameters)}
    with refused("mismatch", "opt_state.0.count", "different steps"):
        anyshard.jax.load(tmp_path / "uneven", like)


def test_a_float32_model_takes_deepspeeds_masters():
    source = FIXTURES / "deepspeed-zero2-bf16/checkpoint"
    master = anyshard.open(source, format="auto").read("optimizer/gate/fp32_master")
    like = {"params": {"gate": jnp.zeros(master.shape)}}
    loaded = anyshard.jax.load(source, like, format="auto", partial=True)
    assert_same(np.asarray(loaded["params"]["gate"]), master)


def test_a_run_goes_from_jax_to_fsdp2_and_back():
    example = REPOSITORY / "refimpl/examples/jax_and_torch/run.py"
    ended = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    rows = [line.split() for line in ended.stdout.splitlines()[:-1]]
    assert [row[1] for row in rows] == ["jax"] * 10 + ["torch"] * 10 + ["jax"] * 10
    losses, unbroken = np.array([row[2:] for row in rows], float).T
    assert losses[-1] < losses[0] / 4
    np.testing.assert_allclose(losses, unbroken, rtol=1e-4)
