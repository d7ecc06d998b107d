"""Real JAX on 8 CPU devices: in this process, or in two of 4 that meet on loopback."""

import faulthandler
import os
import pickle
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

DEADLINE = 120

jax.config.update("jax_platforms", "cpu")
if "ANYSHARD_TEST_PROCESS" not in os.environ:
    jax.config.update("jax_num_cpu_devices", 8)


def mesh_of(devices=None, **sizes):
    devices = jax.devices()[: np.prod([*sizes.values()])] if devices is None else devices
    return Mesh(np.reshape(devices, [*sizes.values()]), tuple(sizes))


def placed(array, mesh, *spec):
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    array = np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__, array.dtype)


def spread(tree, mesh):
    """Each array with a dimension over each axis that divides it."""

    def place(leaf):
        if not isinstance(leaf, jax.Array):
            return leaf
        cuts = zip(leaf.shape, mesh.shape.items(), strict=False)
        spec = [None if extent % size else name for extent, (name, size) in cuts]
        return jax.device_put(leaf, NamedSharding(mesh, PartitionSpec(*spec)))

    return jax.tree.map(place, tree)


def abstract(tree):
    def outline(leaf):
        if not isinstance(leaf, jax.Array):
            return leaf
        return jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=leaf.sharding, weak_type=jax.typeof(leaf).weak_type
        )

    return jax.tree.map(outline, tree)


def assert_same_tree(actual, expected, like=None):
    """In structure, types and bits; and sharded as `like`, which by default is `expected`."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected if like is None else like)
    shardings = jax.tree.leaves(expected if like is None else like)
    leaves = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for ((path, ours), theirs), model in zip(leaves, shardings, strict=True):
        assert type(ours) is type(theirs), path
        if not isinstance(theirs, jax.Array | np.ndarray):
            assert ours == theirs, path
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), path
        assert _bits(ours) == _bits(theirs), path
        if getattr(model, "sharding", None) is not None:
            assert ours.sharding.is_equivalent_to(model.sharding, ours.ndim), path


def _bits(array):
    is_key = jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()


def training_job():
    """What a Flax script has before it saves."""
    import flax.linen as nn
    import optax
    from flax.training.train_state import TrainState

    model, mesh = nn.Dense(8), mesh_of(fsdp=2, tp=2)

    def new_state():
        parameters = model.init(jax.random.key(0), np.ones(4))["params"]
        return TrainState.create(apply_fn=model.apply, params=parameters, tx=adamw)

    def train_step(state):
        loss = jax.grad(lambda p: model.apply({"params": p}, np.ones(4)).sum())
        return state.apply_gradients(grads=loss(state.params))

    adamw, step = optax.adamw(0.1), jax.jit(train_step, donate_argnums=0)
    return {"state": spread(new_state(), mesh), "train_step": step, "new_state": new_state}


def in_processes(function, *arguments, dead=(), size=2):
    """Call `function(process, *arguments)` in each. Those in `dead` must end with no result."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        call = function.__code__.co_filename, function.__name__, arguments, address, size
        (scratch / "call").write_bytes(pickle.dumps(call))
        paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        processes = []
        try:
            for number in range(size):
                with open(scratch / f"{number}.log", "w") as log:
                    own = environment | {"PYTHONPATH": paths, "ANYSHARD_TEST_PROCESS": str(number)}
                    command = [sys.executable, "-m", "support.jax_jobs", folder]
                    processes.append(subprocess.Popen(command, env=own, stdout=log, stderr=log))
            for process in processes:
                process.wait(DEADLINE)
        finally:
            for process in processes:
                process.kill()
        files = [scratch / f"{number}.result" for number in range(size)]
        logs = "\n".join(log.read_text() for log in sorted(scratch.glob("*.log")))
        ended = {number for number, file in enumerate(files) if not file.exists()}
        assert ended == {*dead} or (0 in dead and "JAX distributed service detected" in logs), logs
        return [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]


def _main(scratch, number):
    faulthandler.dump_traceback_later(DEADLINE - 10, exit=True)
    file, name, arguments, address, size = pickle.loads((scratch / "call").read_bytes())
    jax.config.update("jax_num_cpu_devices", 8 // size)
    jax.config.update("jax_cpu_collectives_implementation", None)  # gloo would choose an interface.
    jax.distributed.initialize(
        address,
        size,
        number,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    try:
        result = runpy.run_path(file)[name](number, *arguments)
        (scratch / f"{number}.result").write_bytes(pickle.dumps(result))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    (scratch / f"{number}.ended").touch()
    while number == 0 and len([*scratch.glob("*.ended")]) < size:  # JAX ends all when it goes.
        time.sleep(0.02)
    os._exit(0)


def die():
    Path(sys.argv[1], os.environ["ANYSHARD_TEST_PROCESS"] + ".ended").touch()
    os._exit(1)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(os.environ["ANYSHARD_TEST_PROCESS"]))
