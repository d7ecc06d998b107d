"""The bytes that a job reads, and the time of its load, with and without `exchange=True`.

The state is GPT-2's weights, saved by rows, on real ranks over gloo. Bytes are those of all ranks,
documents included. A time is that of the slowest rank, and every load is checked.
"""

import tempfile
from functools import partial

import torch
import torch.distributed as dist
from harness import argument_parser, describe_run, gpt2_shapes, interleaved
from ranks import on_ranks, say, slowest
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import anyshard.torch
from anyshard._storage.local import LocalStore


def weights(mesh_shape, placements_of):
    mesh, state = init_device_mesh("cpu", mesh_shape), {}
    torch.manual_seed(0)
    for name, shape in gpt2_shapes().items():
        placements = placements_of(len(shape) - 1)
        state[name] = distribute_tensor(torch.rand(shape), mesh, placements, src_data_rank=None)
    return state


def counting_reads():
    """A list that gains the size of each read from a folder."""
    sizes, read, read_into = [], LocalStore.read, LocalStore.read_into

    def whole(store, key, limit):
        sizes.append(len(data := read(store, key, limit)))
        return data

    def ranged(store, key, offset, buffers):
        sizes.append(sum(map(len, buffers)))
        read_into(store, key, offset, buffers)

    LocalStore.read, LocalStore.read_into = whole, ranged
    return sizes


def loads(path, rounds, threads):
    size, sizes = dist.get_world_size(), counting_reads()
    layouts = {
        f"{size} row shards": ((size,), lambda last: [Shard(0)]),
        f"{size} column shards": ((size,), lambda last: [Shard(last)]),
        f"2 replicas of {size // 2} row shards": (
            (2, size // 2),
            lambda last: [Replicate(), Shard(0)],
        ),
    }
    anyshard.torch.save(path, weights(*layouts[f"{size} row shards"]), threads=threads)

    def one_round(state, expected, exchange):
        for tensor in state.values():
            tensor.to_local().fill_(-1)
        sizes.clear()
        took = slowest(
            partial(anyshard.torch.load, path, state, exchange=exchange, threads=threads)
        )
        dist.all_reduce(read := torch.tensor(sum(sizes)))
        if not all(map(torch.equal, (each.to_local() for each in state.values()), expected)):
            raise SystemExit("the state was not loaded as it was saved")
        return {"seconds": took, "read": read.item() / sum(t.nbytes for t in state.values())}

    for name, layout in layouts.items():
        state = weights(*layout)
        expected = [tensor.to_local().clone() for tensor in state.values()]
        contenders = {each: partial(one_round, state, expected, each) for each in (False, True)}
        plain, shared = interleaved(rounds, contenders).values()
        say(
            f"| {name} | {plain['read']:.2f}x | {shared['read']:.2f}x"
            f" | {plain['seconds']:.2f} s | {shared['seconds']:.2f} s |"
        )


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--ranks", type=int, default=8, help="an even number")
    arguments = parser.parse_args()
    print(f"{describe_run(arguments)}, torch {torch.__version__}, GPT-2 (498 MB)\n")
    print("| Loaded as | Read / the state's size | With the exchange | Time | With the exchange |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        on_ranks(arguments.ranks, arguments.threads, loads, f"{folder}/rows", arguments.rounds)


if __name__ == "__main__":
    main()
