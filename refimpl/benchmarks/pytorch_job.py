"""A PyTorch job's checkpoints, beside PyTorch DCP: the pause of an async save, and a resume.

The state is GPT-2 with Adam, as DTensors on real ranks over gloo. The pause is timed with float32
weights and with bfloat16 ones; the moments are always float32. The threads are shared out among the
ranks. A time is that of the slowest rank, and every load and async save is checked.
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
from harness import (
    RATIOS,
    argument_parser,
    describe_run,
    gpt2_shapes,
    interleaved,
    print_ratios,
    print_table,
)
from ranks import on_ranks, slowest
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import anyshard.torch

ROWS, COLUMNS = 0, 1


class Job:
    """A model and its optimizer, with the same random values whatever the sharding."""

    def __init__(self, dim, scale=1, weights=torch.float32):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("dp",))
        random, rank, size = np.random.default_rng(0), dist.get_rank(), dist.get_world_size()

        def sharded(shape, dtype=torch.float32):
            cut = min(dim, len(shape) - 1)
            values = torch.from_numpy(random.random(shape, np.float32)).to(dtype)
            own = values.chunk(size, cut)[rank].clone(memory_format=torch.contiguous_format)
            return DTensor.from_local(own, mesh, [Shard(cut)], shape=shape, stride=values.stride())

        self.model = nn.Module()
        for name, shape in gpt2_shapes(scale).items():
            parameter = nn.Parameter(sharded(shape, weights))
            self.model.register_parameter(name.replace(".", "_"), parameter)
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

    def as_bytes(self):
        return [shard.view(torch.uint8).numpy().ravel() for shard in self.shards()]

    def checksums(self):
        return [zlib.crc32(data) for data in self.as_bytes()]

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


def pauses(folder, arguments, weights, threads):
    job, path = Job(ROWS, arguments.scale, getattr(torch, weights)), f"{folder}/async"
    tensors = sorted(job.as_bytes(), key=len, reverse=True)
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

    def load_theirs(path):  # Not set_state_dict, which would cast the moments to the weights' type.
        dcp.load(for_dcp, checkpoint_id=path)

    group, load = dist.new_group(), partial(anyshard.torch.load, state=job.state)
    contenders = {
        "one block": partial(memcpy, *in_one_block),
        "each tensor": partial(memcpy, *by_tensor),
        "anyshard": partial(one_round, ours, load),
        "DCP": partial(one_round, theirs, load_theirs),
        "reusing": partial(one_round, partial(theirs, async_stager=stager), load_theirs),
    }
    return [each["pause"] for each in interleaved(arguments.rounds, contenders).values()]


def report_pauses(folder, arguments):
    rows = [
        [weights, size, *on_ranks(size, arguments.threads, pauses, folder, arguments, weights)]
        for weights in ("float32", "bfloat16")
        for size in (1, 2)
    ]
    copies = "memcpy as one block", "memcpy of each tensor"
    saves = "`save_async`", "`dcp.async_save`", "The same, with a reused stager"
    print_table(["Weights", "Ranks", *copies, *saves], rows)
    mixed = np.array([times for weights, _, *times in rows if weights == "bfloat16"])
    block, each, ours, *theirs = mixed.T

    def span(ratios, digits):
        return f"{min(ratios):.{digits}f} to {max(ratios):.{digits}f}"

    speed = span(np.minimum(*theirs) / ours, 1)
    ratios = [
        ["async pause, against each tensor's memcpy", span(ours / each, 2), speed],
        ["async pause, against one block's memcpy", span(ours / block, 2), None],
    ]
    print_table(RATIOS, ratios)


def save_both(folder, scale, threads):
    job = Job(ROWS, scale)
    anyshard.torch.save(f"{folder}/anyshard", job.state, threads=threads)
    dcp.save(job.for_dcp(), checkpoint_id=f"{folder}/dcp")


def resumes(folder, arguments, threads):
    """anyshard's and DCP's seconds, by the optimizer's state and the new layout."""

    def one_round(job, load):
        times = {}
        for optimizer in ("has state", "is new"):
            job.spoil()
            if optimizer == "is new":
                job.optimizer.state.clear()
            times[optimizer] = slowest(load)
            job.check()
        return times

    results = {}
    for dim, layout in ((ROWS, "rows"), (COLUMNS, "columns")):
        job = Job(dim, arguments.scale)
        loads = {
            "anyshard": partial(
                anyshard.torch.load, f"{folder}/anyshard", job.state, threads=threads
            ),
            "DCP": partial(job.load_with_dcp, f"{folder}/dcp"),
        }
        rounds = {name: partial(one_round, job, load) for name, load in loads.items()}
        medians = interleaved(arguments.rounds, rounds)
        for optimizer, own in medians["anyshard"].items():
            results[optimizer, layout] = own, medians["DCP"][optimizer]
    return results


def report_resumes(folder, arguments):
    on_ranks(4, arguments.threads, save_both, folder, arguments.scale)
    results, rows, ratios = on_ranks(2, arguments.threads, resumes, folder, arguments), [], {}
    for optimizer, phrase in (("is new", "new optimizer"), ("has state", "optimizer with state")):
        for layout in ("rows", "columns"):
            rows.append([f"rows to {layout}", optimizer, *results[optimizer, layout]])
            ratios[f"resume as {layout}, {phrase}"] = None, *results[optimizer, layout]
    print_table(["A resume from 4 ranks onto 2", "The optimizer", "anyshard", "DCP"], rows, 2)
    print_ratios(ratios)


def main():
    parser = argument_parser(__doc__, scalable=True)
    parser.add_argument("--only", choices=["pause", "resume"])
    arguments = parser.parse_args()
    print(f"{describe_run(arguments)}, torch {torch.__version__}; seconds")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        if arguments.only != "resume":
            report_pauses(folder, arguments)
        if arguments.only != "pause":
            report_resumes(folder, arguments)


if __name__ == "__main__":
    main()
