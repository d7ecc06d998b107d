"""The baseline: the same bytes, with no format and no checksums."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from harness import PAGE, plain_read, plain_write

from peers.contender import Contender

MIB = 1 << 20
# Whether to bypass the cache, the reads in flight, and the size of each.
_IN_PIECES = {
    "read-ahead, 2 x 32 MiB in flight": (False, 2, 32 * MIB),
    "read-ahead, 16 x 8 MiB in flight": (False, 16, 8 * MIB),
    "direct I/O, 2 x 32 MiB in flight": (True, 2, 32 * MIB),
    "direct I/O, 16 x 4 MiB in flight": (True, 16, 4 * MIB),
}


class EndToEnd(dict):
    """Arrays in one aligned block, which direct I/O can fill with no copy."""

    def __init__(self, like):
        memory = np.empty(sum(array.nbytes for array in like.values()) + 2 * PAGE, np.uint8)
        self.block, at = memory[-memory.ctypes.data % PAGE :], 0
        for name, array in like.items():
            self[name] = np.ndarray(array.shape, array.dtype, self.block, at)
            at += array.nbytes


class Plain(Contender):
    ways = ("readv",)
    cold_ways = tuple(_IN_PIECES)

    def __init__(self, path, state, targets, threads):
        super().__init__(path, state, EndToEnd(state), threads)

    def allocate(self):
        return EndToEnd(self.state)

    def save(self):
        plain_write(self.path, self.state.values(), self.threads)

    def load_into(self, targets, way):
        if way == "readv":
            plain_read(self.path, targets.values(), self.threads)
        else:
            self._read_in_pieces(targets.block, *_IN_PIECES[way])

    def _read_in_pieces(self, block, direct, in_flight, piece):
        descriptors, reads, start = [], [], 0
        for number in range(self.threads):
            descriptor = os.open(f"{self.path}/{number}", os.O_RDONLY | os.O_DIRECT * direct)
            descriptors.append(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
            size = os.fstat(descriptor).st_size
            into = block[start : start + size + -size % PAGE]
            reads += [(descriptor, [into[at : at + piece]], at) for at in range(0, size, piece)]
            start += size
        reads.sort(key=lambda read: read[2])  # All files advance together.
        with ThreadPoolExecutor(in_flight) as pool:
            list(pool.map(lambda read: os.preadv(*read), reads))
        for descriptor in descriptors:
            os.close(descriptor)
