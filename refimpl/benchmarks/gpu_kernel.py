"""On a CUDA GPU: reshards in its memory, beside a plain copy and beside CuPy's own copies.

Times are wall-clock, from an idle device until it is idle again, and every output is compared.
"""

from functools import partial

import cupy
import numpy as np
from harness import check_equal, interleaved, seconds, small_tensors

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


def split(ranks, dim, flat=False):
    """A layout, and a function that cuts an array the same way with NumPy alone."""

    def cut(array):
        array = array.reshape(-1) if flat else array
        each = -(-array.shape[dim] // ranks)
        return np.split(array, range(each, ranks * each, each), dim)

    mesh = Mesh(dp=ranks)
    return (mesh.flatten() if flat else mesh).split("dp", dim), cut


def sharded(tensors, layout, cut, fill=lambda piece: piece, order="C"):
    states = [{} for _ in range(layout.mesh.size)]
    for name, array in tensors.items():
        for state, piece in zip(states, cut(array), strict=True):
            own = to_device(fill(piece)) if order == "C" else to_device(fill(piece.T)).T
            state[name] = Shard(own, array.shape, layout)
    return states


def check_sharded(states, tensors, cut):
    for name, array in tensors.items():
        for state, piece in zip(states, cut(array), strict=True):
            own = state[name].array
            found = to_host(own) if own.flags.c_contiguous else to_host(own.T).T
            check_equal({name: found}, {name: piece})


def medians_of(rounds, **contenders):
    timed = {name: lambda work=work: {"": seconds(work)} for name, work in contenders.items()}
    return [times[""] for times in interleaved(rounds, timed).values()]


def large_reshards(count=16, side=8192):
    base = np.random.default_rng(0).integers(1, 2**16, (side, side), np.uint16)
    tensors = {f"w{n}": base + np.uint16(n) for n in range(count)}
    nbytes = count * base.nbytes
    plain = [cupy.cuda.alloc(nbytes) for _ in range(2)]
    reshards = {
        "8 row shards to 6": (split(8, 0), split(6, 0), "C"),
        "8 row shards to 4 column shards": (split(8, 0), split(4, 1), "C"),
        "8 flat shards to 6, cut at odd elements": (split(8, 0, True), split(6, 0, True), "C"),
        "8 row shards to 4, transposed": (split(8, 0), split(4, 0), "F"),
        "8 row shards to 3, transposed at odd sizes": (split(8, 0), split(3, 0), "F"),
    }
    print(f"\n| {nbytes / 2**30:.3g} GiB in 2-byte elements | Plain copy | anyshard | Speed |")
    print("|---|---|---|---|")
    for title, (old, new, order) in reshards.items():
        targets = sharded(tensors, *new, fill=lambda a: np.zeros(a.shape, a.dtype), order=order)
        plan = anyshard.ReshardPlan(sharded(tensors, *old), targets)
        copy = partial(memcpy, plain[0].ptr, plain[1].ptr, nbytes)
        limit, ours = medians_of(KERNEL_ROUNDS, limit=copy, ours=plan.run)
        check_sharded(targets, tensors, new[1])
        del plan, targets
        print(f"| {title} | {limit * 1e3:.2f} ms | {ours * 1e3:.2f} ms | {limit / ours:.0%} |")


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
    print(f"\n| {len(tensors):,} small tensors, 2 shards to 1 | CuPy loop | anyshard | Speed |")
    print("|---|---|---|---|")
    for title, taken in {"run a plan": ours, "make a plan and run it": once}.items():
        print(f"| {title} | {loop * 1e3:.1f} ms | {taken * 1e3:.2f} ms | {loop / taken:.3g}x |")


def main():
    try:
        card = runtime.getDeviceProperties(runtime.getDevice())["name"].decode()
    except RuntimeError as error:
        raise SystemExit(f"this benchmark needs a CUDA GPU: {error}") from None
    print(f"{card}, CuPy {cupy.__version__}, medians of {KERNEL_ROUNDS}")
    large_reshards()
    small_reshard(small_tensors(), rounds=3)


if __name__ == "__main__":
    main()
