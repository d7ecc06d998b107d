"""On a CUDA GPU: save and load, and the pause of an async save, each beside its limit and DCP.

Times are wall-clock, and start from an idle device. Every output is compared with its input.
"""

import shutil
import tempfile
import time
import warnings
from functools import partial

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from harness import (
    argument_parser,
    check_equal,
    describe_run,
    gpt2_with_adam,
    interleaved,
    plain_read,
    plain_write,
    small_tensors,
    warm_free_memory,
)
from torch import nn

import anyshard
import anyshard.torch

DEVICE = "cuda"
MODELS = {"GPT-2's size": (768, 12), "0.9 billion parameters": (2048, 16)}  # width and layers
_BLOCK_BYTES = 2**30
_MOST_FOR_DCP = 2**32  # It writes a larger state too slowly for this benchmark's time.


def idle():
    torch.get_device_module(DEVICE).synchronize()


def seconds(work):
    """Until the device is idle again."""
    idle()
    start = time.perf_counter()
    work()
    idle()
    return time.perf_counter() - start


def pinned_copies(nbytes):
    """The baseline on the bus: long blocks, each way."""
    block = torch.empty(min(nbytes, _BLOCK_BYTES), dtype=torch.uint8, device=DEVICE)
    pinned = torch.empty(len(block), dtype=torch.uint8, pin_memory=DEVICE != "cpu")

    def copy(target, source):
        for done in range(0, nbytes, len(block)):
            target[: nbytes - done].copy_(source[: nbytes - done], non_blocking=True)

    return lambda: {
        "save": seconds(partial(copy, pinned, block)),
        "load": seconds(partial(copy, block, pinned)),
    }


def with_dcp(threads, path, sources, targets):
    writer = partial(dcp.FileSystemWriter, path, thread_count=threads)
    return (
        lambda: dcp.save(sources, storage_writer=writer(), no_dist=True),
        lambda: dcp.load(targets, checkpoint_id=path, no_dist=True),
    )


def with_anyshard(threads, as_array, path, *states):
    sources, targets = ({name: as_array(each) for name, each in state.items()} for state in states)
    return (
        lambda: anyshard.save(path, sources, threads=threads),
        lambda: anyshard.open(path, threads=threads).load_into(targets),
    )


def save_and_load(title, state, path, arguments, libraries):
    threads, nbytes = arguments.threads, sum(array.nbytes for array in state.values())
    sources = {name: torch.from_numpy(array).to(DEVICE) for name, array in state.items()}
    on_host = {name: np.full_like(array, -1) for name, array in state.items()}

    def storage():
        warm_free_memory(state.values())
        save = seconds(partial(plain_write, path, state.values(), threads))
        load = seconds(partial(plain_read, path, on_host.values(), threads))
        shutil.rmtree(path)
        return {"save": save, "load": load}

    def one_round(contender):
        targets = {name: torch.full_like(tensor, -1) for name, tensor in sources.items()}
        save, load = contender(path, sources, targets)
        warm_free_memory(state.values())
        times = {"save": seconds(save), "load": seconds(load)}
        check_tensors(targets, sources)
        shutil.rmtree(path)
        return times

    ours = {name: partial(with_anyshard, threads, view) for name, view in libraries.items()}
    # DCP overlaps copies with writes only when it has one thread, so it gets its better time.
    peers = {f"DCP {count}": partial(with_dcp, count) for count in (1, threads)}
    contenders = {name: partial(one_round, each) for name, each in (ours | peers).items()}
    limits = {"copy": pinned_copies(nbytes), "storage": storage}
    medians = interleaved(arguments.rounds, limits | contenders)
    check_equal(on_host, state)
    for measure in ("save", "load"):
        copy, disk = (medians[name][measure] for name in limits)
        theirs = min(medians[name][measure] for name in peers)
        for library in libraries:
            taken = medians[library][measure]
            print(
                f"| {title}, {library}: {measure} | {copy:.3f} s | {disk:.3f} s | {theirs:.3f} s"
                f" | {taken:.3f} s | {taken / max(copy, disk):.2f} | {theirs / taken:.1f} |"
            )


def check_tensors(loaded, expected):
    for name, tensor in expected.items():
        if not torch.equal(loaded[name], tensor):
            raise SystemExit(f"{name} was not loaded as it was saved")


class Job:
    """A transformer in float32 with fused AdamW. Its step reads the loss, as most loops do."""

    def __init__(self, width, layers, words=50257, tokens=(16, 1024)):
        with torch.device(DEVICE):
            block = nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0, batch_first=True)
            self.model = nn.Sequential(
                nn.Embedding(words, width),
                nn.TransformerEncoder(block, layers, enable_nested_tensor=False),
            )
            self.tokens = torch.randint(words, tokens)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.step()

    def step(self):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = self.model(self.tokens).float().sin().mean()
        loss.item()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def tensors(self):
        found = dict(self.model.state_dict())
        for name, parameter in self.model.named_parameters():
            for slot in ("exp_avg", "exp_avg_sq"):
                found[anyshard.slot_name(name, slot)] = self.optimizer.state[parameter][slot]
        return found


def pauses(title, job, path, arguments):
    nbytes = sum(tensor.nbytes for tensor in job.tensors().values())
    # DCP keeps its pinned buffer between saves only if the writer is kept, and is asked to.
    writer = dcp.FileSystemWriter(path, cache_staged_state_dict=DEVICE != "cpu")

    def ours(overlap):
        pending = anyshard.torch.save_async(
            path, job.state, overlap=overlap, threads=arguments.threads
        )
        return pending.wait, lambda into: anyshard.open(path).load_into(into)

    def theirs():
        state = {name: each.state_dict() for name, each in job.state.items()}
        return dcp.async_save(state, storage_writer=writer, no_dist=True).result, None

    def one_round(start):
        expected = {name: each.clone() for name, each in job.tensors().items()}
        idle()
        begun = time.perf_counter()
        wait, load = start()
        pause = time.perf_counter() - begun
        job.step()
        idle()
        with_step = time.perf_counter() - begun
        wait()
        if load:
            load(loaded := {name: torch.empty_like(each) for name, each in expected.items()})
            check_tensors(loaded, expected)
        shutil.rmtree(path)
        return {"pause": pause, "with step": with_step}

    ways = {"DCP": theirs, "anyshard": partial(ours, False), "overlap=True": partial(ours, True)}
    if nbytes > _MOST_FOR_DCP:
        del ways["DCP"]
    contenders = {name: partial(one_round, start) for name, start in ways.items()}
    limits = {"copy": pinned_copies(nbytes), "step": lambda: {"alone": seconds(job.step)}}
    medians = interleaved(arguments.rounds, limits | contenders)
    copy, step = medians["copy"]["save"], medians["step"]["alone"]
    for name in ways:
        pause, added = medians[name]["pause"], medians[name]["with step"] - step
        print(
            f"| {title}, {nbytes / 1e9:.2f} GB: {name} | {copy * 1e3:.0f} ms | {step * 1e3:.0f} ms"
            f" | {pause * 1e3:.1f} ms | {pause / copy:.2f} | {added * 1e3:.0f} ms |"
        )


def main():
    import cupy

    parser = argument_parser(__doc__)
    parser.set_defaults(threads=8, rounds=3)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch")
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA GPU")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {describe_run(arguments)}")
    libraries = {"PyTorch": lambda tensor: tensor, "CuPy": cupy.from_dlpack}
    workloads = {"GPT-2 + Adam": gpt2_with_adam, "5,000 x 32 KiB": small_tensors}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        print("\n| Work | Pinned copy | writev, readv | DCP | anyshard | Time / slower baseline"
              " | Speed / DCP |\n|---|---|---|---|---|---|---|")  # fmt: skip
        for title, make in workloads.items():
            save_and_load(title, make(), f"{folder}/run", arguments, libraries)
        print("\n| Async save | Pinned copy | A step alone | Pause | Pause / copy"
              " | Added to the step, pause included |\n|---|---|---|---|---|---|")  # fmt: skip
        for title, sizes in MODELS.items():
            pauses(title, Job(*sizes), f"{folder}/run", arguments)


if __name__ == "__main__":
    main()
