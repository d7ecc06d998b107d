"""A PyTorch job's checkpoints, beside PyTorch DCP: the pause of an async save, and a resume.

The state is GPT-2 with Adam, as DTensors on real ranks over gloo. The threads are shared out among
the ranks. A time is that of the slowest rank, and every load and async save is checked.
"""

import shutil
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import argument_parser, describe_run, gpt2_shapes, interleaved
from ranks import on_ranks, say, slowest
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import anyshard.torch

ROWS, COLUMNS = 0, 1


class Job:
    """A model and its optimizer, with the same random values whatever the sharding."""

    def __init__(self, dim):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("dp",))
        random, rank, size = np.random.default_rng(0), dist.get_rank(), dist.get_world_size()

        def sharded(shape):
            cut = min(dim, len(shape) - 1)
            values = torch.from_numpy(random.random(shape, np.float32))
            own = values.chunk(size, cut)[rank].clone(memory_format=torch.contiguous_format)
            return DTensor.from_local(own, mesh, [Shard(cut)], shape=shape, stride=values.stride())

        self.model = nn.Module()
        for name, shape in gpt2_shapes().items():
            self.model.register_parameter(name.replace(".", "_"), nn.Parameter(sharded(shape)))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        for parameter in self.model.parameters():
            moments = {slot: sharded(parameter.shape) for slot in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[parameter] = {"step": torch.tensor(7.0), **moments}
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.expected = self.checksums()

    def shards(self):
        tensors = []
        for parameter in self.model.parameters():
            state = self.optimizer.state[parameter]
            tensors += [parameter, state["exp_avg"], state["exp_avg_sq"]]
        return [tensor.detach().to_local() for tensor in tensors]

    def checksums(self):
        return [zlib.crc32(shard.numpy()) for shard in self.shards()]

    def for_dcp(self):
        return dict(zip(self.state, get_state_dict(self.model, self.optimizer), strict=True))

    def spoil(self):
        for shard in self.shards():
            shard.fill_(-1)

    def check(self):
        if self.checksums() != self.expected:
            raise SystemExit("the state was not loaded as it was saved")

    def load_with_dcp(self, path):
        state = self.for_dcp()
        dcp.load(state, checkpoint_id=path)
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )


def pauses(folder, rounds, threads):
    job, path = Job(ROWS), f"{folder}/async"
    tensors = sorted((shard.numpy().ravel() for shard in job.shards()), key=len, reverse=True)
    block = np.concatenate(tensors)
    buffer = np.ones_like(block)
    in_one_block = [np.array_split(each, threads) for each in (buffer, block)]
    by_tensor = np.split(buffer, np.cumsum([len(each) for each in tensors[:-1]])), tensors
    for_dcp = job.for_dcp()  # Outside the timing, although a real job has to call it each time.
    stager = DefaultStager(StagingOptions(False, False, False, False))

    def memcpy(targets, sources):
        with ThreadPoolExecutor(threads) as pool:
            return {"pause": slowest(lambda: list(pool.map(np.copyto, targets, sources)))}

    def one_round(start, load):
        waits = []
        pause = slowest(lambda: waits.append(start()))
        job.spoil()
        waits[0]()
        load(path)
        job.check()
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.rmtree(path)
        return {"pause": pause}

    def ours():
        return anyshard.torch.save_async(path, job.state, threads=threads).wait

    def theirs(**options):
        return dcp.async_save(for_dcp, checkpoint_id=path, process_group=group, **options).result

    group, load = dist.new_group(), partial(anyshard.torch.load, state=job.state)
    contenders = {
        "one block": partial(memcpy, *in_one_block),
        "each tensor": partial(memcpy, *by_tensor),
        "anyshard": partial(one_round, ours, load),
        "DCP": partial(one_round, theirs, job.load_with_dcp),
        "reusing": partial(one_round, partial(theirs, async_stager=stager), job.load_with_dcp),
    }
    times = [each["pause"] for each in interleaved(rounds, contenders).values()]
    at_once, in_turn, own, *others = times
    say(
        f"| {dist.get_world_size()} | {' | '.join(f'{each:.3f} s' for each in times)}"
        f" | {own / at_once:.2f}x and {own / in_turn:.2f}x the time"
        f" | {min(others) / own:.1f}x the speed |"
    )


def save_both(folder, threads):
    job = Job(ROWS)
    anyshard.torch.save(f"{folder}/anyshard", job.state, threads=threads)
    dcp.save(job.for_dcp(), checkpoint_id=f"{folder}/dcp")


def resumes(folder, rounds, threads):
    def one_round(job, load):
        times = {}
        for optimizer in ("has state", "is new"):
            job.spoil()
            if optimizer == "is new":
                job.optimizer.state.clear()
            times[optimizer] = slowest(load)
            job.check()
        return times

    for dim, change in ((ROWS, "rows to rows"), (COLUMNS, "rows to columns")):
        job = Job(dim)
        loads = {
            "anyshard": partial(
                anyshard.torch.load, f"{folder}/anyshard", job.state, threads=threads
            ),
            "DCP": partial(job.load_with_dcp, f"{folder}/dcp"),
        }
        medians = interleaved(rounds, {n: partial(one_round, job, f) for n, f in loads.items()})
        for optimizer, own in medians["anyshard"].items():
            theirs = medians["DCP"][optimizer]
            say(
                f"| {change} | {optimizer} | {own:.3f} s | {theirs:.3f} s"
                f" | {theirs / own:.1f}x the speed |"
            )


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--only", choices=["pause", "resume"])
    arguments = parser.parse_args()
    threads, rounds = arguments.threads, arguments.rounds
    print(f"{describe_run(arguments)}, torch {torch.__version__}, GPT-2 + Adam (1.49 GB)")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        if arguments.only != "resume":
            print(
                "\n| Ranks | memcpy, one block | memcpy, each tensor | save_async | dcp.async_save"
                " | With a reused stager | Against the two memcpys | Against the faster DCP |"
            )
            print("|---" * 8 + "|")
            for size in (1, 2):
                on_ranks(size, threads, pauses, folder, rounds)
        if arguments.only != "pause":
            print("\n| 4 ranks onto 2 | The optimizer | anyshard | DCP | Against DCP |")
            print("|---|---|---|---|---|")
            on_ranks(4, threads, save_both, folder)
            on_ranks(2, threads, resumes, folder, rounds)


if __name__ == "__main__":
    main()
