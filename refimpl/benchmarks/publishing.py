"""From a trainer's weights to an inference worker's, through a bucket behind a 1 Gbit/s link.

    .ci/seaweedfs python refimpl/benchmarks/publishing.py

The weights have SmolLM2-135M's shapes, in bfloat16. At each step a random 2% of the elements move
by one or two units in the last place. The peer sends a whole safetensors file the same way.
"""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import obstore
import safetensors.torch
import torch
from buckets import distant_server, new_bucket
from harness import (
    PeakMemory,
    argument_parser,
    check_equal,
    describe_run,
    in_new_process,
    interleaved,
    print_table,
    seconds,
)
from obstore.store import S3Store

import anyshard

MIB = 2**20


def smollm2_weights(size):
    shapes = {"embed_tokens": (49152 * size, 576), "norm": (576,)}
    layer = {"q_proj": (576, 576), "k_proj": (192, 576), "v_proj": (192, 576), "o_proj": (576, 576)}
    layer |= {"gate_proj": (1536, 576), "up_proj": (1536, 576), "down_proj": (576, 1536)}
    layer |= {"input_layernorm": (576,), "post_attention_layernorm": (576,)}
    shapes |= {
        f"layers.{n}.{name}": shape for n in range(30 * size) for name, shape in layer.items()
    }
    some = np.random.default_rng(0).normal(0, 0.1, 999_983).astype(ml_dtypes.bfloat16)
    return {f"{name}.weight": np.resize(some, shape).copy() for name, shape in shapes.items()}


def train(weights, share, random=np.random.default_rng(1)):  # noqa: B008
    """In short blocks, so that it takes next to no memory itself."""
    for array in weights.values():
        for bits in np.array_split(array.reshape(-1).view(np.int16), array.size // MIB + 1):
            places = np.cumsum(random.geometric(share, round(1.2 * share * len(bits)) + 99)) - 1
            moved = places[places < len(bits)]
            bits[moved] += random.choice(np.int16([1, -1, 1, -1, 2, -2]), len(moved))


def as_bits(weights):
    """A zero that moves down becomes NaN, which is unequal to itself."""
    return {name: array.view(np.int16) for name, array in weights.items()}


def as_torch(weights):
    return {n: torch.from_numpy(a).view(torch.bfloat16) for n, a in as_bits(weights).items()}


class Patches:
    def __init__(self, url, weights, arguments, *, ahead=False):
        self._weights, self._share, self._ahead, self.step = weights, arguments.share, ahead, 0
        self._served = {name: np.zeros_like(array) for name, array in weights.items()}
        self.publisher = anyshard.Publisher(url, threads=arguments.threads)
        self._follower = anyshard.Follower(url)
        self.publisher.publish(0, weights)
        self._follower.update(self._served)

    def __call__(self):
        train(self._weights, self._share)
        self.step += 1
        publish = self.publisher.publish_async if self._ahead else self.publisher.publish
        trainer = seconds(lambda: publish(self.step, self._weights))
        between = seconds(
            lambda: self._ahead and (self.publisher.wait(), self._follower.prefetch())
        )
        worker = seconds(lambda: self._follower.update(self._served))
        check_equal(as_bits(self._served), as_bits(self._weights))
        return {"trainer": trainer, "worker": worker, "all": trainer + between + worker}


class WholeFiles:
    """Parts go up, and ranges come down, eight at a time. Nothing is checksummed."""

    def __init__(self, store, weights, arguments):
        self._store, self._weights, self._arguments = store, weights, arguments
        self._served = {name: np.zeros_like(array) for name, array in weights.items()}

    def __call__(self):
        train(self._weights, self._arguments.share)
        with tempfile.TemporaryDirectory(dir=self._arguments.folder) as folder:
            trainer = seconds(lambda: self._send(f"{folder}/sent"))
            worker = seconds(lambda: self._receive(f"{folder}/received"))
        check_equal(as_bits(self._served), as_bits(self._weights))
        return {"trainer": trainer, "worker": worker, "all": trainer + worker}

    def _send(self, file):
        safetensors.torch.save_file(as_torch(self._weights), file)
        with open(file, "rb") as opened:
            obstore.put(self._store, "model.safetensors", opened, max_concurrency=8)

    def _receive(self, file):
        size = obstore.head(self._store, "model.safetensors")["size"]
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT)

        def fetch(start):
            end = min(start + 8 * MIB, size)
            data = obstore.get_range(self._store, "model.safetensors", start=start, end=end)
            os.pwrite(descriptor, data, start)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(fetch, range(0, size, 8 * MIB)))
        os.close(descriptor)
        loaded = safetensors.torch.load_file(file)
        for name, target in as_torch(self._served).items():
            target.copy_(loaded[name])


def memory_of_each_side(url, size):
    """The most that a new process holds beyond its arrays, over a full step and seven patches."""
    return [in_new_process(side, url, size) for side in (_publishing_memory, _following_memory)]


def _publishing_memory(url, size):
    weights = smollm2_weights(size)
    train(weights, 0.02)
    anyshard.save(f"{url}-warm", {"w": np.ones(9)}, compression="zstd")  # Imports the libraries.
    with PeakMemory() as peak, anyshard.Publisher(url) as publisher:
        for step in range(8):
            (publisher.publish_async if step % 2 else publisher.publish)(step, weights)
            train(weights, 0.02)
    return peak.nbytes


def _following_memory(url, size):
    weights, follower = smollm2_weights(size), anyshard.Follower(url)
    anyshard.open(f"{url}-warm").read("w")
    with PeakMemory() as peak:
        for step in range(8):
            if step % 2:
                follower.prefetch(step)
            follower.update(weights, step=step)
    return peak.nbytes


def compare(size, server, arguments):
    """Rows of the first table, and a row of the second."""
    first = smollm2_weights(size)
    nbytes = sum(array.nbytes for array in first.values())
    with new_bucket(server) as name, tempfile.TemporaryDirectory(dir=arguments.folder) as near:
        store, weights = S3Store(name), lambda: {n: a.copy() for n, a in first.items()}
        contenders = {
            "whole safetensors files": WholeFiles(store, weights(), arguments),
            "`publish`, `update`": Patches(f"s3://{name}/plain", weights(), arguments),
            "the same in a folder, with no link": Patches(near, weights(), arguments),
            "`publish_async`, `prefetch`, `update`": Patches(
                f"s3://{name}/ahead", weights(), arguments, ahead=True
            ),
        }
        results = interleaved(arguments.rounds, contenders)
        step = sum(each["size"] for each in obstore.list(store, "plain/step-1").collect())
        del contenders
        publisher, follower = memory_of_each_side(f"s3://{name}/memory", size)
    label, whole = f"{nbytes / 1e6:,.0f} MB", results["whole safetensors files"]["all"]

    def speed(way, took):
        return None if "no link" in way else f"{whole / took:.1f}x"

    times = [
        [label, way, t["all"], speed(way, t["all"]), t["trainer"], t["worker"]]
        for way, t in results.items()
    ]
    held = f"one snapshot and {(publisher - nbytes) / MIB:.0f} MiB", f"{follower / MIB:.0f} MiB"
    return times, [label, f"{step / 1e6:.1f} MB, {step / nbytes:.1%}", *held]


def main():
    parser = argument_parser(__doc__.splitlines()[0])
    parser.add_argument("--share", type=float, default=0.02)
    parser.add_argument("--size", type=int, action="append", help="times SmolLM2's; 1 and 4")
    parser.add_argument("--milliseconds", type=float, default=1, help="of a round trip")
    parser.set_defaults(rounds=3)
    arguments = parser.parse_args()
    print(describe_run(arguments))
    with distant_server(arguments.milliseconds / 1000, 1e9) as server:
        found = [compare(size, server, arguments) for size in arguments.size or (1, 4)]
    header = ["Weights", "Sent as", "From publish to updated", "Speed / whole files'"]
    rows = [row for times, _ in found for row in times]
    print_table([*header, "The trainer's pause", "The worker's pause"], rows, 2)
    header = ["Weights", "A step", "The publisher holds", "The follower holds"]
    print_table(header, [row for _, row in found])


if __name__ == "__main__":
    main()
