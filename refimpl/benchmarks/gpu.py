"""On a CUDA GPU: the copy kernel, and save and load, each beside its limit and its peer.

Times are wall-clock, from an idle device until it is idle again, and every output is compared.
"""

import math
import os
import shutil
import tempfile
import warnings
from functools import partial

import cupy
import numpy as np
from harness import (
    argument_parser,
    check_equal,
    describe_run,
    gpt2_with_adam,
    interleaved,
    plain_read,
    plain_write,
    seconds,
)

import anyshard
from anyshard import Mesh, Shard

runtime = cupy.cuda.runtime
KERNEL_ROUNDS = 20


def memcpy(target, source, nbytes):
    runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, 0)
    runtime.streamSynchronize(0)


def to_device(array):
    host = np.ascontiguousarray(array)
    result = cupy.ndarray(host.shape, host.dtype, cupy.cuda.alloc(host.nbytes))
    runtime.memcpy(result.data.ptr, host.ctypes.data, host.nbytes, runtime.memcpyDefault)
    runtime.streamSynchronize(0)
    return result


def to_host(array):
    host = np.empty(array.shape, array.dtype)
    runtime.memcpy(host.ctypes.data, array.data.ptr, host.nbytes, runtime.memcpyDefault)
    return host


def small_tensors(count=5000):
    random = np.random.default_rng(0)
    return {f"layer.{n}.weight": random.random((64, 128), np.float32) for n in range(count)}


def verdict(is_met):
    return "met" if is_met else "**missed**"


def split(ranks, dim, flat=False):
    """A layout, and a function that cuts an array the same way with NumPy alone."""

    def cut(array):
        array = array.reshape(-1) if flat else array
        each = -(-array.shape[dim] // ranks)
        return np.split(array, range(each, ranks * each, each), dim)

    mesh = Mesh(dp=ranks)
    return (mesh.flatten() if flat else mesh).split("dp", dim), cut


def sharded(tensors, layout, cut, fill=lambda piece: piece):
    states = [{} for _ in range(layout.mesh.size)]
    for name, array in tensors.items():
        for state, piece in zip(states, cut(array), strict=True):
            state[name] = Shard(to_device(fill(piece)), array.shape, layout)
    return states


def check_sharded(states, tensors, cut):
    for name, array in tensors.items():
        for state, piece in zip(states, cut(array), strict=True):
            check_equal({name: to_host(state[name].array)}, {name: piece})


def medians_of(rounds, **contenders):
    timed = {name: lambda work=work: {"": seconds(work)} for name, work in contenders.items()}
    return [times[""] for times in interleaved(rounds, timed).values()]


def large_reshards(count=16, side=8192):
    base = np.random.default_rng(0).integers(1, 2**16, (side, side), np.uint16)
    tensors = {f"w{n}": base + np.uint16(n) for n in range(count)}
    nbytes = count * base.nbytes
    plain = [cupy.cuda.alloc(nbytes) for _ in range(2)]
    reshards = {
        "8 row shards to 6": (split(8, 0), split(6, 0)),
        "8 row shards to 4 column shards": (split(8, 0), split(4, 1)),
        "8 flat shards to 6, cut at odd elements": (split(8, 0, True), split(6, 0, True)),
    }
    print(
        f"\n| {nbytes / 2**30:.3g} GiB in 2-byte elements | Plain copy | anyshard | Speed | 80% |"
    )
    print("|---|---|---|---|---|")
    for title, (old, new) in reshards.items():
        targets = sharded(tensors, *new, fill=np.zeros_like)
        plan = anyshard.ReshardPlan(sharded(tensors, *old), targets)
        copy = partial(memcpy, plain[0].ptr, plain[1].ptr, nbytes)
        limit, ours = medians_of(KERNEL_ROUNDS, limit=copy, ours=plan.run)
        check_sharded(targets, tensors, new[1])
        del plan, targets
        print(
            f"| {title} | {limit * 1e3:.3f} ms | {ours * 1e3:.3f} ms | {limit / ours:.0%}"
            f" | {verdict(limit / ours >= 0.8)} |"
        )


def assign_slices(assignments):
    for target, where, source in assignments:
        target[where] = source
    runtime.streamSynchronize(0)


def small_reshard(tensors, rounds):
    old, new = split(2, 0), split(1, 0)
    sources = sharded(tensors, *old)
    by_plan, by_loop = (sharded(tensors, *new, fill=np.zeros_like) for _ in range(2))
    assignments = [
        (by_loop[0][name].array, where, state[name].array)
        for name, array in tensors.items()
        for state, where in zip(
            sources, (slice(len(array) // 2), slice(len(array) // 2, None)), strict=True
        )
    ]
    plan = anyshard.ReshardPlan(sources, by_plan)
    loop, ours = medians_of(KERNEL_ROUNDS, loop=partial(assign_slices, assignments), ours=plan.run)
    check_sharded(by_plan, tensors, new[1])
    check_sharded(by_loop, tensors, new[1])
    (once,) = medians_of(rounds, once=lambda: anyshard.ReshardPlan(sources, by_plan).run())
    print(
        f"\n| {len(tensors):,} small tensors, 2 shards to 1 | CuPy loop | anyshard | Speed | 10x |"
    )
    print("|---|---|---|---|---|")
    for title, taken in {"run a plan": ours, "make a plan and run it": once}.items():
        print(
            f"| {title} | {loop * 1e3:.1f} ms | {taken * 1e3:.3f} ms | {loop / taken:.2f}x"
            f" | {verdict(loop / taken >= 10)} |"
        )


def torch_view():
    """A function from a CuPy array to a tensor in the same memory, if PyTorch has CUDA."""
    try:
        import torch
    except ImportError:
        return None
    return torch.from_dlpack if torch.cuda.is_available() else None


def with_dcp(as_tensor, threads, path, sources, targets):
    import torch.distributed.checkpoint as dcp

    tensors, into = ({k: as_tensor(v) for k, v in each.items()} for each in (sources, targets))
    writer = partial(dcp.FileSystemWriter, path, thread_count=threads)

    def load():
        dcp.load(into, checkpoint_id=path, no_dist=True)
        runtime.streamSynchronize(0)

    return lambda: dcp.save(tensors, storage_writer=writer(), no_dist=True), load


def with_anyshard(threads, path, sources, targets):
    return (
        lambda: anyshard.save(path, sources, threads=threads),
        lambda: anyshard.open(path, threads=threads).load_into(targets),
    )


def save_and_load(title, state, path, arguments, as_tensor):
    threads, nbytes = arguments.threads, sum(array.nbytes for array in state.values())
    sources = {name: to_device(array) for name, array in state.items()}
    on_host = {name: np.full_like(array, -1) for name, array in state.items()}
    pinned, on_device = cupy.cuda.PinnedMemory(nbytes), cupy.cuda.alloc(nbytes)

    def pinned_copy():
        return {
            "save": seconds(partial(memcpy, pinned.ptr, on_device.ptr, nbytes)),
            "load": seconds(partial(memcpy, on_device.ptr, pinned.ptr, nbytes)),
        }

    def storage():
        save = seconds(partial(plain_write, path, state.values(), threads))
        load = seconds(partial(plain_read, path, on_host.values(), threads))
        check_equal(on_host, state)
        shutil.rmtree(path)
        return {"save": save, "load": load}

    def one_round(contender):
        targets = {name: to_device(np.full_like(array, -1)) for name, array in state.items()}
        save, load = contender(path, sources, targets)
        times = {"save": seconds(save), "load": seconds(load)}
        for name, array in state.items():
            check_equal({name: to_host(targets[name])}, {name: array})
        shutil.rmtree(path)
        return times

    contenders = {"copy": pinned_copy, "storage": storage}
    contenders["ours"] = partial(one_round, partial(with_anyshard, threads))
    # DCP overlaps copies with writes only when it has one thread, so it gets its better time.
    peers = {f"DCP {count}": count for count in (1, threads) if as_tensor}
    for name, count in peers.items():
        contenders[name] = partial(one_round, partial(with_dcp, as_tensor, count))
    medians = interleaved(arguments.rounds, contenders)
    for measure in ("save", "load"):
        copy, disk, ours = (medians[name][measure] for name in ("copy", "storage", "ours"))
        ratio = ours / max(copy, disk)
        theirs = min((medians[name][measure] for name in peers), default=math.nan)
        peer = f"{theirs:.3f} s | {theirs / ours:.1f}x, {verdict(ours < theirs)}"
        print(
            f"| {title}: {measure} | {copy:.3f} s | {disk:.3f} s | {ours:.3f} s"
            f" | {ratio:.2f}x, {verdict(ratio <= 1.3)}"
            f" | {peer if as_tensor else 'not run: no PyTorch with CUDA |'} |"
        )


def main():
    parser = argument_parser(__doc__)
    parser.set_defaults(threads=min(os.cpu_count(), 8), rounds=3)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        card = runtime.getDeviceProperties(runtime.getDevice())["name"].decode()
    except RuntimeError as error:
        raise SystemExit(f"this benchmark needs a CUDA GPU: {error}") from None
    print(f"{card}, CuPy {cupy.__version__}, {describe_run(arguments)}")
    large_reshards()
    small_reshard(small_tensors(), arguments.rounds)
    print(
        "\n| Work | Pinned copy | writev/readv | anyshard | Time against the slower: 1.3x"
        " | DCP | Speed against DCP |\n|---|---|---|---|---|---|---|"
    )
    workloads = {"GPT-2 + Adam, 1.49 GB": gpt2_with_adam, "5,000 tensors of 32 KiB": small_tensors}
    for title, make in workloads.items():
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            save_and_load(title, make(), f"{folder}/run", arguments, torch_view())


if __name__ == "__main__":
    main()
