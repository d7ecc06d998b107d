"""A run to publish, and what its steps hold."""

from pathlib import Path

import numpy as np

import anyshard
from anyshard import Mesh, Shard
from support.helpers import assert_same, body_of, chunk, random_bits

COLUMNS = Mesh(tp=2).split("tp", 1)


class Run:
    """Each step changes a few elements of `w` and `v`, and none of `frozen`."""

    def __init__(self, folder, seed=0, **options):
        self.publisher = anyshard.Publisher(folder, fsync=False, chunk_bytes=256, **options)
        self.random, self.history = np.random.default_rng(seed), {}
        self.state = {
            "w": random_bits((40, 30), "bfloat16", seed),
            "v": random_bits((9, 6), "float32", seed + 100),
            "frozen": random_bits((5, 4), "int8", seed + 200),
        }

    def train(self, names=("w", "v")):
        for name in names:
            bits = self.state[name].reshape(-1).view(np.uint8)
            bits[self.random.choice(len(bits), 1 + len(bits) // 100, replace=False)] ^= 1

    def publish(self, *steps):
        for step in steps:
            self.train()
            self.publisher.publish(step, self.state)
            self.history[step] = {name: array.copy() for name, array in self.state.items()}
        return self

    def zeros(self):
        return {name: np.zeros_like(array) for name, array in self.state.items()}


def columns_of(arrays, rank):
    return {n: Shard(chunk(a, 2, rank, 1).copy(), a.shape, COLUMNS) for n, a in arrays.items()}


def assert_all_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert_same(*(getattr(each, "array", each) for each in (actual[name], array)))


def read_all(path, **options):
    checkpoint = anyshard.open(path, **options)
    return {name: checkpoint.read(name) for name in checkpoint.tensors}


def manifest_of(path):
    return body_of(Path(path, body_of(Path(path, "zarr.json"))["save"], "zarr.json"))


def depth_of(path):
    return manifest_of(path).get("base", {}).get("depth", 0)


def kinds_in(path):
    """How each tensor is stored."""
    return {
        each["name"]: "patch" if each.get("patch") else "whole" if "layout" in each else "nothing"
        for each in manifest_of(path)["tensors"]
    }


def watch_steps_read(monkeypatch):
    """A set that gains the folder of each step whose tensor data is read."""
    from anyshard._storage.objects import ArrayReader

    steps, read = set(), ArrayReader.read

    def watched(array, chunks, *arguments, **options):
        steps.add(int(array.locate(chunks[0]).rpartition("/step-")[2].partition("/")[0]))
        read(array, chunks, *arguments, **options)

    monkeypatch.setattr(ArrayReader, "read", watched)
    return steps
