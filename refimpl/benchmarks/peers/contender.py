"""The job that every contender is given."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np


class Contender:
    """A subclass has `save`, which ends with the data durable, and one or both of the loads.

    The load that a library lacks is made of the other, as its users would make it. Where the best
    setting depends on the machine, each is a *way*, and the benchmarks time them all.
    """

    ways = ("default",)
    cold_ways = ()  # More of them, which pay only when the cache is cold.
    has_writer = True

    def __init__(self, path, state, targets, threads):
        self.path, self.state, self.targets, self.threads = path, state, targets, threads

    def save(self):
        raise NotImplementedError

    def load_into(self, targets, way):
        """Fill arrays that exist."""
        loaded = self.load(way)
        self.each(lambda name: np.copyto(targets[name], loaded[name]), targets)

    def load(self, way):
        """New arrays, by name."""
        arrays = self.allocate()
        self.load_into(arrays, way)
        return arrays

    def allocate(self):
        return {name: np.empty_like(array) for name, array in self.state.items()}

    def shares(self):
        """The names, in one share of about the same size for each thread."""
        shares, sizes = [[] for _ in range(self.threads)], [0] * self.threads
        for name in sorted(self.state, key=lambda name: -self.state[name].nbytes):
            least = sizes.index(min(sizes))
            shares[least].append(name)
            sizes[least] += self.state[name].nbytes
        return shares

    def each(self, work, items):
        with ThreadPoolExecutor(self.threads) as pool:
            return list(pool.map(work, items))

    def sync(self):
        """For the libraries that do not fsync."""
        tree = os.walk(self.path)
        self.each(_fsync, [f"{at}/{name}" for at, _, names in tree for name in [*names, "."]])


class TorchContender(Contender):
    """One whose library takes PyTorch's tensors. They share the arrays' memory."""

    def __init__(self, *arguments):
        import torch  # Not above: a process that times another contender has no need of it.

        super().__init__(*arguments)
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        torch.set_num_threads(self.threads)
        self.tensors = {name: torch.from_numpy(array) for name, array in self.state.items()}


def copy_stream(stream, targets):
    """Copy each (name, tensor) as it arrives, while the library's threads read the next."""
    for name, tensor in stream:
        np.copyto(targets[name], tensor.detach().numpy())


def _fsync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)
