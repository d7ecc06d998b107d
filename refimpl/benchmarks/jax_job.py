"""GPT-2 + Adam on 8 JAX CPU devices, beside Orbax: save, restore, and the pause of an async save.

Each side saves the same sharded tree, and restores into new arrays. Orbax runs with its defaults,
which compress, and with compression off, as anyshard has it.
"""

import os
import shutil
import tempfile
import threading
import time
from functools import partial

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from harness import (
    argument_parser,
    describe_run,
    gpt2_shapes,
    in_new_process,
    interleaved,
    seconds,
    warm_free_memory,
)
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import anyshard.jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)


def outline(**sizes):
    """Columns are cut over the last axis, and rows over the first where it divides them."""
    mesh = Mesh(np.reshape(jax.devices(), [*sizes.values()]), tuple(sizes))
    (rows, count), (columns, _) = sizes.items()

    def sharded(leaf):
        spec = [None if leaf.shape[0] % count else rows] if leaf.ndim == 2 else []
        sharding = NamedSharding(mesh, PartitionSpec(*spec, *[columns] * bool(leaf.ndim)))
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    parameters = {name: jax.ShapeDtypeStruct(s, np.float32) for name, s in gpt2_shapes().items()}
    moments = jax.eval_shape(optax.adam(1e-3).init, parameters)
    return jax.tree.map(sharded, {"params": parameters, "opt_state": moments})


def new_tree():
    random = np.random.default_rng(0)

    def made(leaf):
        return jax.device_put(random.random(leaf.shape, "f").astype(leaf.dtype), leaf.sharding)

    return step(jax.tree.map(made, outline(fsdp=4, tp=2)))


@partial(jax.jit, donate_argnums=0)
def donating_step(tree):
    return jax.tree.map(lambda leaf: -leaf, tree)


def step(tree):
    """As an optimizer's does, it rewrites every array in place where it may."""
    return jax.block_until_ready(donating_step(tree))


class Anyshard:
    def __init__(self, threads):
        self.save = partial(anyshard.jax.save, threads=threads)
        self.restore = partial(anyshard.jax.load, threads=threads)
        self._threads = threads

    def start(self, path, tree):
        return anyshard.jax.save_async(path, tree, threads=self._threads).wait


class Orbax:
    def __init__(self, **options):
        self._checkpointer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(**options))

    def start(self, path, tree):
        self._checkpointer.save(path, tree)
        return self._checkpointer.wait_until_finished

    def save(self, path, tree):
        self.start(path, tree)()

    def restore(self, path, like):
        arguments = ocp.checkpoint_utils.construct_restore_args(like)
        return self._checkpointer.restore(path, ocp.args.PyTreeRestore(like, arguments))


def measure(tool, state, folder):
    path, times = os.path.join(folder, "checkpoint"), {}
    arrays = jax.tree.leaves(state["tree"])
    warm_free_memory(arrays)
    times["save"] = seconds(lambda: tool.save(path, state["tree"]))
    for name, like in state["outlines"].items():
        warm_free_memory(arrays)
        start = time.perf_counter()
        loaded = jax.block_until_ready(tool.restore(path, like))
        times[name] = time.perf_counter() - start
        check_equal(loaded, state["tree"])
        del loaded
    shutil.rmtree(path)

    warm_free_memory(arrays * 2)
    start = time.perf_counter()
    wait = tool.start(path, state["tree"])
    times["async pause"] = time.perf_counter() - start
    state["tree"] = step(state["tree"])
    times["pause and next step"] = time.perf_counter() - start
    wait()
    shutil.rmtree(path)
    return times


def check_equal(loaded, expected):
    for first, second in zip(jax.tree.leaves(loaded), jax.tree.leaves(expected), strict=True):
        whole = np.empty(second.shape, second.dtype)  # np.asarray would cache this in the array.
        for shard in second.addressable_shards:
            whole[shard.index] = shard.data
        if not all(np.array_equal(s.data, whole[s.index]) for s in first.addressable_shards):
            raise SystemExit("an array was not restored as it was saved")


def resident_mib():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def peak_growth(work):
    """In MiB, sampled every millisecond."""
    samples, done = [resident_mib()], threading.Event()

    def sample():
        while not done.wait(0.001):
            samples.append(resident_mib())

    (sampler := threading.Thread(target=sample)).start()
    result = work()
    done.set()
    sampler.join()
    return result, max(*samples, resident_mib()) - samples[0]


def memory(folder, threads):
    tool, tree, path = Anyshard(threads), new_tree(), os.path.join(folder, "memory")
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) / 2**20

    def save_and_step():
        wait = tool.start(f"{path}-async", tree)
        return step(tree), wait()

    _, saving = peak_growth(lambda: tool.save(path, tree))
    _loaded, loading = peak_growth(lambda: tool.restore(path, outline(fsdp=2, tp=4)))
    _, stepping = peak_growth(save_and_step)
    return saving, loading - size, stepping - size


def main():
    arguments = argument_parser(__doc__).parse_args()
    tools = {
        "anyshard": Anyshard(arguments.threads),
        "Orbax": Orbax(),
        "Orbax, uncompressed": Orbax(use_compression=False),
    }
    outlines = {"restore": outline(fsdp=4, tp=2), "restore on 2x4": outline(fsdp=2, tp=4)}
    state = {"tree": new_tree(), "outlines": outlines}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        contenders = {name: partial(measure, tool, state, folder) for name, tool in tools.items()}
        times = interleaved(arguments.rounds, contenders)
        alone = min(seconds(lambda: state.update(tree=step(state["tree"]))) for _ in range(3))
        beyond = in_new_process(memory, folder, arguments.threads)
    print(f"{describe_run(arguments)}; jax {jax.__version__}, Orbax {ocp.__version__}")
    for name, ours in times["anyshard"].items():
        peers = [f"{p} {times[p][name]:.3f} s ({times[p][name] / ours:.1f}x)" for p in [*tools][1:]]
        print(f"{name:20} anyshard {ours:.3f} s   {'   '.join(peers)}")
    print(f"A step with no save takes {alone:.3f} s.")
    print(
        "MiB beyond the arrays: save {:.0f}, restore {:.0f}; beyond one snapshot too, in an async"
        " save with a step: {:.0f}".format(*beyond)
    )


if __name__ == "__main__":
    main()
