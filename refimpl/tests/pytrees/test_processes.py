"""Two processes under jax.distributed, with each row of the table of failures."""

import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anyshard
import anyshard.jax
from anyshard._job import collective_save
from support.helpers import arange, assert_same, data_files
from support.jax_jobs import assert_same_tree, die, in_processes, mesh_of, placed

pytestmark = pytest.mark.integration

WHOLE = arange(8, 16)


def tree_on(mesh, offset=0):
    first, *rest = mesh.axis_names
    devices = jax.devices()
    return {
        "params": {
            "cut": placed(WHOLE + offset, mesh, first, *rest),
            "copied": placed(WHOLE + offset + 1, mesh),
            "stage": placed(WHOLE + offset + 2, mesh_of(devices[-2:], x=2), "x"),
            "local": placed(WHOLE + offset + 3, mesh_of(jax.local_devices()[:2], x=2), "x"),
            "plain": jnp.asarray(WHOLE + offset + 4),
            "stage's copy": placed(WHOLE + offset + 5, mesh_of(devices[-2:], x=2)),
        },
        "step": placed(np.int32(offset), mesh),
        "key": jax.random.wrap_key_data(placed(np.uint32([offset, 1]), mesh)),
    }


def assert_holds(tree, offset):
    for more, name in enumerate(["cut", "copied", "stage", "local", "plain", "stage's copy"]):
        for shard in tree["params"][name].addressable_shards:
            assert_same(np.asarray(shard.data), (WHOLE + offset + more)[shard.index])
    assert tree["step"].tolist() == offset
    assert jax.random.key_data(tree["key"]).tolist() == [offset, 1]


def run_and_resume(process, path):
    interleaved = [
        device for pair in zip(*np.reshape(jax.devices(), (2, 4)), strict=True) for device in pair
    ]
    with anyshard.jax.Manager(path, keep_last=2, save_minutes=60) as manager:
        assert manager.resume()[0] == 1
        assert_holds(manager.resume(tree_on(mesh_of(a=4, b=2)))[1], 10)
        assert not manager.should_save()
        manager.save_async(2, tree_on(mesh_of(a=2, b=4), 20))
        manager.save(3, tree_on(mesh_of(interleaved, a=8), 30))
        assert_holds(manager.resume(tree_on(mesh_of(a=1, b=8)), step=2)[1], 20)
        everywhere = tree_on(mesh_of(a=8))["step"].sharding
        weak = jax.ShapeDtypeStruct((), np.int32, sharding=everywhere, weak_type=True)
        step = manager.resume({"step": weak})[1]["step"]  # As a TrainState's is, after a step.
        assert (step.tolist(), step.weak_type, step.sharding) == (30, True, everywhere)
    alone = {"w": jnp.full(2, process), "all": placed(WHOLE, mesh_of(a=8))}
    anyshard.jax.save(path.with_name(f"own{process}"), alone, distributed=False)


def test_checkpoints_pass_between_one_process_and_two(path):
    anyshard.jax.Manager(path).save(1, tree_on(mesh_of(a=2, b=2), 10))
    in_processes(run_and_resume, path)
    step, tree = anyshard.jax.Manager(path).resume(tree_on(mesh_of(a=2)))
    assert (step, anyshard.Manager(path).steps()) == (3, [2, 3])
    assert_holds(tree, 30)
    layout = anyshard.open(path / "step-2").tensors["cut"].layout
    assert layout == anyshard.Mesh(a=2, b=4).split("a", 0).split("b", 1)
    stored = sum(file.stat().st_size for n in range(8) for file in data_files(path / "step-2", n))
    assert stored < 7 * WHOLE.nbytes
    expected = {"w": np.full(2, 1, np.int32), "all": WHOLE}
    assert_same_tree(anyshard.jax.load(path.with_name("own1")), expected)


def stop_on_a_signal(process, path):
    with anyshard.jax.Manager(path, stop_on=signal.SIGTERM) as manager:
        for step in range(1, 1000):
            if (process, step) == (1, 3):
                signal.raise_signal(signal.SIGTERM)
            if manager.should_save():
                manager.save_async(step, tree_on(mesh_of(a=8), step))
            if manager.should_stop:
                break
            time.sleep(0.02)
    return step


def test_a_signal_to_one_process_stops_both_after_one_save(path):
    first, second = in_processes(stop_on_a_signal, path)
    assert first == second >= 3 and anyshard.Manager(path).steps() == [first]
    assert_holds(anyshard.jax.Manager(path).resume(tree_on(mesh_of(a=2)))[1], first)


def outcome(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except anyshard.Error as error:
        return f"{error.code}: {error}"
    return "ok"


def make_mistakes(process, path):
    mesh = mesh_of(a=8)
    good = {"w": placed(WHOLE, mesh, "a")}
    anyshard.jax.save(path, good)
    anyshard.jax.save(other := path.with_name("other"), good)

    def save(tree, **options):
        return outcome(anyshard.jax.save, path, tree, overwrite=True, **options)

    found = {
        "raises": save(good | {"odd": {1} if process else 1}),
        "copies": save(good | {"own": placed(WHOLE + process, mesh)}),
        "hosts": save(good | {"own": jnp.full(2, process)}),
        "values": save(good | {"position": process}),
        "alone": save(good, distributed=False),
        "steps": save(good | {"step": placed(np.int32(1), mesh_of(jax.devices()[-1:], a=1))}),
        "checks": outcome(anyshard.jax.load, path, {"w": np.zeros((8, 16 + process), np.int32)}),
        "paths": outcome(anyshard.jax.load, other if process else path, good),
    }
    time.sleep(3 * process)
    found["hangs"] = save(good, timeout=1)
    found["after"] = outcome(anyshard.jax.load, path, good)
    return found


def test_all_processes_get_the_same_error_and_the_checkpoint_stays(path):
    expected = {
        "raises": ["invalid_argument", "'odd'", "a set"],
        "copies": ["disagreement", "'own'", "process_allgather"],
        "hosts": ["disagreement", "'own'", "process_allgather"],
        "values": ["disagreement", "'position'"],
        "alone": ["invalid_argument", "'w'", "other processes hold"],
        "steps": ["invalid_argument", "'step'", "in every process"],
        "checks": ["mismatch", "(8, 17)"],
        "paths": ["conflict"],
        "hangs": ["missing_rank", "rank 1 did not"],
        "after": ["ok"],
    }
    for found in in_processes(make_mistakes, path):
        for case, words in expected.items():
            assert all(word in found[case] for word in words), (case, found[case])
    assert_same_tree(anyshard.jax.load(path), {"w": WHOLE})
    assert len(list(path.glob("*/rank-00000"))) == 1


def die_in_a_save(process, path, victim, function):
    anyshard.jax.save(path, {"w": placed(WHOLE, mesh_of(a=8), "a")})
    if process == victim:
        setattr(collective_save, function, lambda *arguments, **options: die())
    later = {"w": placed(WHOLE + 1, mesh_of(a=8), "a")}
    return outcome(anyshard.jax.save, path, later, overwrite=True, timeout=3)


def test_a_process_that_dies_is_named(path):
    first, _ = in_processes(die_in_a_save, path, 1, "write_parts", dead=[1])
    assert first.startswith("missing_rank") and "rank 1 did not write its part" in first
    assert_same_tree(anyshard.jax.load(path), {"w": WHOLE})


def test_the_first_process_dies_as_it_commits(path):
    """It hosts JAX's service, so JAX ends the other process, unless our error comes first."""
    _, second = in_processes(die_in_a_save, path, 0, "commit_save", dead=[0])
    assert second is None or (second.startswith("missing_rank") and "rank 0" in second)
    assert_same_tree(anyshard.jax.load(path), {"w": WHOLE})
