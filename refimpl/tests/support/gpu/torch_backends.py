"""Where the tests put PyTorch's tensors: on a real GPU, or on a stand-in for an accelerator.

The stand-in takes host tensors for its own, and the copies are PyTorch's. But a copy that anyshard
starts is held back until its stream is waited for, and a download's target is junk meanwhile. So a
missing wait gives wrong bytes every time. This says nothing about speed.
"""

import threading
import weakref
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from anyshard._devices import torch_device, torch_intake
from anyshard.torch._saving import overlap as _overlap

aten = torch.ops.aten
JUNK = 0xCD


class TorchCuda:
    device = "cuda"
    is_simulated = False

    def put(self, array):
        data = torch.from_numpy(np.ravel(array).copy().view(np.uint8)).to(self.device)
        dtype = getattr(torch, array.dtype.name)
        if not array.size:
            return torch.empty(array.shape, dtype=dtype, device=self.device)
        return data.view(dtype).view(array.shape)

    def get(self, tensor):
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        words = tensor.detach()[..., None].view(torch.uint8).cpu().numpy()
        return np.frombuffer(words.tobytes(), dtype).reshape(tensor.shape)

    @contextmanager
    def late_write(self, tensor, values):
        """Inside, a side stream is current, and has yet to write `values` into `tensor`."""
        side = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(5 * 10**8)
            tensor.detach().copy_(values)
            yield
        side.synchronize()


class TorchSimulator(TorchCuda):
    """Its `streams` stand in for the module `torch.cuda`.

    Attributes:
        transfers: the bytes of each copy to or from pinned memory, in order.
        pinned: the size of each allocation of pinned memory, in order.
        is_full, can_pin: set these to make allocations fail.
    """

    device = "cpu"
    is_simulated = True

    def __init__(self):
        self.transfers, self.pinned = [], []
        self.is_full, self.can_pin = False, True
        self.streams = _Streams(self)
        self._blocks = weakref.WeakSet()
        self._empty = torch.empty

    def install(self, monkeypatch):
        monkeypatch.setattr(torch_intake, "is_on_host", lambda tensor: False)
        monkeypatch.setattr(torch_device, "streams_of", lambda place: self.streams)
        monkeypatch.setattr(torch, "empty", self.empty)
        for module, name in [(torch_device, "_device"), (_overlap, "_side_stream")]:
            monkeypatch.setattr(module, name, cache(getattr(module, name).__wrapped__))

    def in_flight(self):
        return sum(len(stream.queue) for stream in self.streams.made) if self.streams else 0

    def empty(self, *shape, pin_memory=None, **options):
        if pin_memory and not self.can_pin:
            raise RuntimeError("CUDA error: out of memory")
        if pin_memory is None and self.is_full:
            raise torch.OutOfMemoryError("CUDA out of memory")
        tensor = self._empty(*shape, **options)
        if pin_memory:
            self.pinned.append(tensor.nbytes)
            self._blocks.add(tensor.untyped_storage())
        return tensor

    def is_pinned(self, tensor):
        at = tensor.data_ptr()
        return any(0 <= at - block.data_ptr() < block.nbytes() for block in [*self._blocks])

    @contextmanager
    def late_write(self, tensor, values):
        side = self.streams.Stream()
        side.queue.append(lambda: tensor.data.copy_(values))
        with self.streams.stream(side), _HoldingBack(self):
            yield
        side.record_event().synchronize()


class _Streams:
    def __init__(self, simulator):
        self.made, self._simulator, self._thread = [], simulator, threading.local()
        self._default = self.Stream()

    def Stream(self, place=None):  # noqa: N802
        self.made.append(_Stream())
        return self.made[-1]

    def current_stream(self, place=None):
        return getattr(self._thread, "stream", self._default)

    @contextmanager
    def stream(self, stream):
        before, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = before

    def device(self, place):
        return _HoldingBack(self._simulator)


class _Stream:
    _lock = threading.RLock()

    def __init__(self):
        self.queue, self._done = [], 0

    def record_event(self, event=None):
        with self._lock:
            return _Event(self, self._done + len(self.queue))

    def wait_event(self, event):
        if event.stream is not self and not event.query():
            self.queue.append(event.synchronize)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def run_until(self, count):
        with self._lock, _disable_current_modes(), torch.inference_mode():
            while self._done < count:
                self._done += 1
                self.queue.pop(0)()


class _Event(NamedTuple):
    stream: _Stream
    count: int

    def query(self):
        with self.stream._lock:  # Another thread may be in the middle of the last copy.
            return self.stream._done >= self.count

    def synchronize(self):
        self.stream.run_until(self.count)


class _HoldingBack(TorchDispatchMode):
    def __init__(self, simulator):
        super().__init__()
        self._simulator = simulator

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        simulator, options = self._simulator, options or {}
        stream = simulator.streams.current_stream()
        if operation.overloadpacket is aten.sum:
            total = operation(*arguments, **options)
            stream.queue.append(lambda: total.copy_(operation(*arguments, **options)))
            return total
        if operation is aten.zero_.default:
            pairs = []
        elif operation is aten.copy_.default:
            pairs = [arguments[:2]]
        elif operation is aten._foreach_copy_.default:
            pairs = [*zip(*arguments[:2], strict=True)]
        else:
            return operation(*arguments, **options)
        crossing = [pair for pair in pairs if any(map(simulator.is_pinned, pair))]
        for target, _ in crossing:
            simulator.transfers.append(target.nbytes)
            if simulator.is_pinned(target):
                target.fill_(JUNK - 256 * target.is_signed())
        stream.queue.append(lambda: operation(*arguments, **options))
        if crossing and not any(arguments[2:]):  # It is not `non_blocking`.
            stream.record_event().synchronize()
        return None if operation is aten._foreach_copy_.default else arguments[0]
