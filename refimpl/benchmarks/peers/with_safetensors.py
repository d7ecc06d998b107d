"""safetensors, with one file for each thread, as a sharded Hugging Face model has."""

import os

import numpy as np
import safetensors.numpy
from safetensors import safe_open

from peers.contender import TorchContender

_OPENINGS = {
    "torch, mmap": ("pt", "mmap"),  # Views of the file, so that a load in place copies once.
    "numpy, mmap": ("np", "mmap"),
    "numpy, pread": ("np", "pread"),
}


class Safetensors(TorchContender):
    ways = tuple(_OPENINGS)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.files = {f"{self.path}/{n}.safetensors": own for n, own in enumerate(self.shares())}

    def save(self):
        def write(file):
            safetensors.numpy.save_file({name: self.state[name] for name in self.files[file]}, file)

        os.makedirs(self.path)
        self.each(write, self.files)
        self.sync()

    def load_into(self, targets, way):
        framework, backend = _OPENINGS[way]

        def read(file):
            with safe_open(file, framework, backend=backend) as opened:
                for name in opened.offset_keys():
                    tensor = opened.get_tensor(name)
                    np.copyto(targets[name], tensor.numpy() if framework == "pt" else tensor)

        self.each(read, self.files)

    def load(self, way):
        framework, backend = _OPENINGS[way]
        if framework == "pt":  # A copy out of the views is cheaper than a fault on each page.
            return super().load(way)
        files = self.each(lambda at: safetensors.numpy.load_file(at, backend=backend), self.files)
        return {name: array for arrays in files for name, array in arrays.items()}
