"""zarr-python, with one uncompressed array for each tensor, in one chunk."""

import zarr
from zarr.buffer.cpu import NDBuffer

from peers.contender import Contender


class Zarr(Contender):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._paths = {name: f"{self.path}/{number}" for number, name in enumerate(self.state)}

    def save(self):
        def write(name):
            array = self.state[name]
            zarr.create_array(self._paths[name], data=array, chunks=array.shape, compressors=None)

        self.each(write, self.state)
        self.sync()

    def load_into(self, targets, way):
        def read(name):
            out = NDBuffer.from_numpy_array(targets[name])
            zarr.open_array(self._paths[name], mode="r").get_basic_selection(..., out=out)

        self.each(read, targets)
