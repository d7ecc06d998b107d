"""Move test data to and from where a test runs, with none of anyshard's code."""

import ctypes
from contextlib import contextmanager
from functools import cache

import numpy as np

_SPIN = """
extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
"""


class OnHost:
    device = "cpu"
    simulator = None

    def put(self, array):
        return np.array(array, order="C")

    def get(self, array):
        return array

    def junk(self, shape, dtype):
        return self.put(
            np.full((*shape, np.dtype(dtype).itemsize), 0xEE, np.uint8).view(dtype)[..., 0]
        )


class OnGpu(OnHost):
    """A real GPU, or the simulator's."""

    device = "cuda"

    def __init__(self, cupy, simulator=None):
        self.cupy, self.simulator = cupy, simulator
        self.runtime = cupy.cuda.runtime

    def put(self, array):
        host = np.array(array, order="C")
        result = self.cupy.ndarray(host.shape, host.dtype, self.cupy.cuda.alloc(host.nbytes))
        if host.size:
            self._copy(result.data.ptr, host.ctypes.data, host.nbytes)
        return result

    def get(self, array):
        """It waits for none of anyshard's streams, so unfinished work shows."""
        if not array.size:
            return np.empty(array.shape, array.dtype)
        reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        below = -sum(reach for reach in reaches if reach < 0)
        span = np.empty(sum(map(abs, reaches)) + array.itemsize, np.uint8)
        self._copy(span.ctypes.data, array.data.ptr - below, len(span))
        return np.ndarray(array.shape, array.dtype, span, below, array.strides).copy()

    @contextmanager
    def late_write(self, address, values):
        """Inside, a side stream is current, and has yet to write `values` at `address`."""
        source, stream = self.put(values), self.cupy.cuda.Stream(non_blocking=True)
        with stream:
            if not self.simulator:
                self.cupy.RawKernel(_SPIN, "spin")((1,), (1,), (np.int64(5 * 10**8),))
            kind = self.runtime.memcpyDefault
            self.runtime.memcpyAsync(address, source.data.ptr, values.nbytes, kind, stream.ptr)
            yield stream
        self.runtime.streamSynchronize(stream.ptr)

    def torch_tensor(self, torch, tensor):
        """A contiguous host tensor on the GPU. The simulator's only claims to be."""
        if not self.simulator:
            return tensor.cuda()

        class Claiming(torch.Tensor):
            is_cpu, is_cuda, device = False, True, torch.device("cuda", 0)

        array = self.put(tensor.reshape(-1).view(torch.uint8).numpy())
        flat = torch.frombuffer(host_alias(array), dtype=tensor.dtype)
        return flat.view(tensor.shape).as_subclass(Claiming)

    def _copy(self, target, source, nbytes):
        self.runtime.memcpy(target, source, nbytes, self.runtime.memcpyDefault)
        self.runtime.streamSynchronize(0)


def host_alias(array):
    """The bytes of a contiguous array of the simulator's."""
    alias = (ctypes.c_uint8 * array.nbytes).from_address(array.data.ptr)
    alias.owner = array
    return alias


@cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False
