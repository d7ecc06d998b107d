"""A stand-in for two GPUs, put in place of the parts of CuPy that need a driver.

Device memory is host memory, arrays are CuPy's own, and the kernel is the real source, built by the
host compiler. Nothing queued on a stream happens until that stream is waited for, and the host
buffer of a download is overwritten with junk meanwhile. So a missing wait or an early reuse of a
buffer gives wrong bytes every time. This says nothing about speed.
"""

# ruff: noqa: N802

import bisect
import ctypes
import itertools
import mmap
import subprocess
import threading
import weakref
from collections import Counter
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import numpy as np

GPUS = 2
PINNED = -1  # in place of a device's number
JUNK = 0xCD
_MOST_JUNK = 2**26  # A larger allocation stays untouched, and so takes no memory.
_FAULTS = (
    *(None, "a misaligned access", "an access out of bounds", "the wrong block size"),
    "a write beyond its shared memory",
)


def build_kernel(compiler, folder):
    library = folder / "host_kernel.so"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-w"]
    source = Path(__file__).with_name("host_kernel.cpp")
    include = f"-I{files('anyshard._devices.cuda')}"
    subprocess.run([compiler, *flags, include, source, "-o", library], check=True)
    run_blocks = ctypes.CDLL(str(library)).run_blocks
    run_blocks.argtypes = [ctypes.c_uint64] * 8
    return run_blocks


class CudaError(RuntimeError):
    def __init__(self, status, name):
        super().__init__(name)
        self.status = status


class _Thread(threading.local):
    context = 0  # none, or one more than a device's number
    stream = None

    @property
    def device(self):
        return max(self.context - 1, 0)


class Simulator:
    """Methods in camel case have the names and signatures of `cupy.cuda.runtime` or `.driver`.

    Attributes:
        faults: misuses of the device. A test must end with none.
        log: ("upload" or "download", bytes), ("kernel", copies) and ("wait", stream), in order.
        used, peak: bytes allocated, by device number or PINNED.
        capacity: the most bytes that a device will give.
        contexts: the devices that a real process would now have a context on.
    """

    def __init__(self, cupy, run_blocks):
        self.faults, self.log, self.contexts = [], [], set()
        self.used, self.peak, self.allocations = Counter(), Counter(), Counter()
        self.capacity = 2**40
        self._cupy, self._run_blocks = cupy, run_blocks
        self._thread, self._lock = _Thread(), threading.RLock()
        self._blocks = []  # (start, stop, where), in order
        self._queues = {}  # by device and stream
        self._handles = itertools.count(100)

    def install(self, monkeypatch):
        cuda = self._cupy.cuda
        for name in ("getDevice", "setDevice", "getDeviceCount", "pointerGetAttributes"):
            monkeypatch.setattr(cuda.runtime, name, getattr(self, name))
        for name in ("memcpy", "memcpyAsync", "streamSynchronize"):
            monkeypatch.setattr(cuda.runtime, name, getattr(self, name))
        for name in ("Memory", "PinnedMemory", "alloc", "Stream", "get_current_stream"):
            monkeypatch.setattr(cuda, name, getattr(self, name))
        monkeypatch.setattr(self._cupy, "RawKernel", self.RawKernel)
        for name in ("ctxGetCurrent", "ctxSetCurrent"):
            monkeypatch.setattr(cuda.driver, name, getattr(self, name))
        monkeypatch.setattr(
            "anyshard._devices.cuda.cupy_calls._primary_context", self.primary_context
        )

    def in_flight(self):
        """How many operations are queued, default streams aside."""
        return sum(len(queue) for (_, stream), queue in self._queues.items() if stream)

    def logged(self, kind):
        return [size for each, size in self.log if each == kind]

    def getDevice(self):
        return self._thread.device

    def setDevice(self, device):
        self._require(0 <= device < GPUS, f"setDevice({device})")
        self._thread.context = self.primary_context(device)

    def primary_context(self, device):
        self.contexts.add(device)
        return device + 1

    def ctxGetCurrent(self):
        return self._thread.context

    def ctxSetCurrent(self, ctx):
        self._thread.context = ctx

    def getDeviceCount(self):
        return GPUS

    def pointerGetAttributes(self, ptr):
        where = self._where(ptr, 1)
        if where is None:
            return SimpleNamespace(device=-2, devicePointer=0)
        return SimpleNamespace(device=max(where, 0), devicePointer=ptr)

    def memcpy(self, dst, src, size, kind):
        self._drain(self._queue(0))
        ctypes.memmove(dst, src, size)

    def memcpyAsync(self, dst, src, size, kind, stream):
        self._require(kind == self._cupy.cuda.runtime.memcpyDefault, f"a copy of kind {kind}")
        reachable = (self._thread.device, PINNED)

        def check():
            places = self._where(dst, size), self._where(src, size)
            self._require(set(places) <= set(reachable), f"a copy between {places}")
            return places

        def run():
            check()
            ctypes.memmove(dst, src, size)

        target, source = check()
        if target == PINNED:
            ctypes.memset(dst, JUNK, size)
        if PINNED in (target, source):
            self.log.append(("download" if target == PINNED else "upload", size))
        self._queue(stream).append(run)

    def streamSynchronize(self, stream):
        self.log.append(("wait", stream))
        self._drain(self._queue(stream))

    def Memory(self, size):
        if self.used[self._thread.device] + size > self.capacity:
            raise CudaError(2, "cudaErrorMemoryAllocation: out of memory")
        return self._allocate(size, self._thread.device)

    def PinnedMemory(self, size, flags=0):
        return self._allocate(size, PINNED)

    def alloc(self, size):
        """Like CuPy's pool, it gives memory that the current stream has yet to finish with."""
        cuda, device = self._cupy.cuda, self._thread.device
        if self.used[device] + size > self.capacity:
            raise cuda.memory.OutOfMemoryError(size, self.used[device])
        block = self._allocate(size, device)
        if size <= _MOST_JUNK:
            queue = self._queue(self.get_current_stream().ptr)
            queue.append(lambda: ctypes.memset(block.ptr, JUNK, size))
        return cuda.MemoryPointer(cuda.UnownedMemory(block.ptr, size, block, device), 0)

    def Stream(self, null=False, non_blocking=False):
        stream = _Stream(next(self._handles), self._thread.device, self)
        self._queues[stream.device_id, stream.ptr] = []
        return stream

    def get_current_stream(self, device_id=-1):
        device = self._thread.device if device_id == -1 else device_id
        stream = self._thread.stream
        return stream if stream and stream.device_id == device else _Stream(0, device, self)

    def RawKernel(self, code, name):
        self._require(f"\n{name}(" in code, f"the source has no kernel {name}")

        def launch(grid, block, args, shared_mem=0):
            self._require(all(type(each) is np.uint64 for each in args), f"arguments {args}")
            self._require(0 < grid[0] < 2**31, f"a grid of {grid}")
            device, (table, count) = self._thread.device, map(int, args)
            self.log.append(("kernel", count))
            self._queue(self.get_current_stream().ptr).append(
                lambda: self.run_blocks(range(*grid), *block, table, count, device, shared_mem)
            )

        launch.compile = lambda: None
        return launch

    def run_blocks(self, blocks, threads, table, count, device=0, shared_bytes=0):
        self._require(self._where(table, 64 * count) == device, "the table is not on the device")
        with self._lock:
            bounds = np.array(
                [each[:2] for each in self._blocks[:] if each[2] == device], np.uint64
            )
        launch = blocks.start, blocks.stop, threads, shared_bytes
        fault = self._run_blocks(*launch, table, count, bounds.ctypes.data, len(bounds))
        self._require(not fault, f"the kernel made {_FAULTS[fault]}")

    def _queue(self, stream):
        self.contexts.add(self._thread.device)
        if stream in (0, 1):  # Both name the default stream.
            return self._queues.setdefault((self._thread.device, 0), [])
        key = self._thread.device, stream
        self._require(key in self._queues, f"stream {stream} is not of the current device")
        return self._queues[key]

    def _drain(self, queue):
        with self._lock:
            while queue:
                queue.pop(0)()

    def _allocate(self, size, where):
        self.contexts.add(self._thread.device)
        if not size:
            return _Block(0, 0, None)
        pages = mmap.mmap(-1, size + 1, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0))
        block = _Block(np.frombuffer(pages, np.uint8).ctypes.data, size, pages)
        if size <= _MOST_JUNK:
            ctypes.memset(block.ptr, JUNK, size)
        entry = block.ptr, block.ptr + size, where
        with self._lock:
            bisect.insort(self._blocks, entry)
            self.used[where] += size
            self.peak[where] = max(self.peak[where], self.used[where])
            self.allocations[where] += 1
        weakref.finalize(block, self._free, entry)
        return block

    def _free(self, entry):
        self.contexts.add(self._thread.device)
        with self._lock:
            self._blocks.remove(entry)
            self.used[entry[2]] -= entry[1] - entry[0]

    def _where(self, address, size):
        with self._lock:
            blocks = self._blocks[:]  # The collector may free one at any time.
        number = bisect.bisect(blocks, (address, 2**64)) - 1
        return blocks[number][2] if number >= 0 and address + size <= blocks[number][1] else None

    def _require(self, condition, fault):
        if not condition:
            self.faults.append(fault)
            raise CudaError(1, fault)


class _Block:
    def __init__(self, ptr, size, pages):
        self.ptr, self.size, self._pages = ptr, size, pages


class _Stream:
    def __init__(self, ptr, device_id, simulator):
        self.ptr, self.device_id, self._simulator = ptr, device_id, simulator

    def __enter__(self):
        thread = self._simulator._thread
        self._simulator._require(thread.device == self.device_id, "another device's stream")
        self._before, thread.stream = thread.stream, self
        return self

    def __exit__(self, *exception):
        self._simulator._thread.stream = self._before
