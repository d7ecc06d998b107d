"""Any accelerator of PyTorch's, through PyTorch's own copies, streams and allocators."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from operator import mul
from typing import Any

import numpy as np
import torch

from anyshard._devices.accelerator import AcceleratorDevice, is_direct, lay_end_to_end
from anyshard._devices.device import CopyIn, CopyOut, Memory
from anyshard._dtypes import Array
from anyshard._errors import Code, Error
from anyshard._layout.copies import Copy
from anyshard._layout.integers import Shape

WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_SpanCopy = tuple[torch.Tensor, torch.Tensor, Copy]  # between two tensors of bytes


def device_of(place: torch.device) -> TorchDevice:
    """The device, as it is for the calling thread: its work follows that of the current stream."""
    streams = streams_of(place)
    return _device(place, streams and streams.current_stream(place))


def streams_of(place: torch.device) -> Any:
    """A module such as `torch.cuda`, or None for a backend that has no streams."""
    module = getattr(torch, place.type, None)
    return module if hasattr(module, "set_stream") else None


@cache
def _device(place: torch.device, stream: Any) -> TorchDevice:
    return TorchDevice(place, stream)


class TorchDevice(AcceleratorDevice):
    """`Memory.span` is a tensor of bytes. Without streams, every copy blocks.

    It keeps no memory: PyTorch's allocators do. Each thread works on its current stream, because a
    stream of our own could not use the memory that PyTorch has cached for the job's.
    """

    def __init__(self, place: torch.device, callers_stream: Any) -> None:
        self.name = str(place)
        self.place = place
        self.streams = streams_of(place)
        self.callers_stream = callers_stream

    @contextmanager
    def lane(self) -> Iterator[_TorchLane]:
        stream = None
        if self.streams:
            with self.working():
                stream = self.streams.current_stream(self.place)
                if stream != self.callers_stream:
                    stream.wait_stream(self.callers_stream)
        lane = _TorchLane(self, stream)
        try:
            yield lane
        finally:
            lane.wait()

    def pinned(self, nbytes: int) -> Array:
        is_pinned = self.streams is not None
        with self.working():
            tensor = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        return tensor.numpy()

    def address(self, memory: Memory) -> int:
        return int(memory.span.data_ptr() + memory.offset)

    def clear(self, memory: Memory) -> None:
        _, span, offset, shape, strides, dtype = memory
        if all(shape):
            with self.lane() as lane, lane.starting():
                word = widest_word(span, offset, dtype.itemsize, *strides)
                _strided(span, offset, shape, strides, dtype.itemsize, word).zero_()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Inference mode may write to any tensor, even one that was made in that mode."""
        current = self.streams.device(self.place) if self.streams else nullcontext()
        try:
            with current, torch.inference_mode():
                yield
        except RuntimeError as error:
            raise self.failure(error) from error

    def failure(self, error: RuntimeError) -> Error:
        fault = "is out of memory" if "out of memory" in str(error) else "has failed"
        return Error(Code.DEVICE, f"{self.name} {fault}: {error}")


class _TorchLane:
    """It makes few calls of PyTorch, since each hands the GIL to another thread."""

    def __init__(self, device: TorchDevice, stream: Any) -> None:
        self._device = device
        self._stream = stream
        self._buffer: Array = np.empty(0, np.uint8)
        self._end: Any = None  # an event, after the latest work
        self._is_busy = False

    def buffer(self, nbytes: int) -> Array:
        if len(self._buffer) < nbytes:
            self._buffer = self._device.pinned(nbytes)
        return self._buffer[:nbytes]

    def start_download(self, batch: Sequence[CopyOut], target: Array) -> None:
        sources, copies = lay_end_to_end(batch)
        spans = [memory.span for memory in sources]
        with self.starting():
            host = torch.from_numpy(target)
            packed = None if is_direct(copies) else self._staging(len(host))
            into = host if packed is None else packed
            self._copy([(span, into, c) for span, c in zip(spans, copies, strict=True)])
            if packed is not None:
                host.copy_(packed, non_blocking=self._stream is not None)

    def start_upload(self, moves: Sequence[CopyIn]) -> None:
        copies = [move.copy for move in moves]
        stop = max([copy.source_stop for copy in copies])
        with self.starting():
            host = torch.from_numpy(self._buffer[:stop])
            staged = None if is_direct(copies) else self._staging(stop)
            if staged is not None:
                staged.copy_(host, non_blocking=self._stream is not None)
            source = host if staged is None else staged
            self._copy([(source, move.memory.span, move.copy) for move in moves])

    def wait(self) -> None:
        try:
            if self._is_busy and not self._end.query():
                self._end.synchronize()
        except RuntimeError as error:
            raise self._device.failure(error) from error
        self._is_busy = False

    @contextmanager
    def starting(self) -> Iterator[None]:
        """The work that is queued inside, even before an exception, is what `wait` waits for."""
        with self._device.working():
            try:
                yield
            finally:
                if self._stream is not None:
                    self._end, self._is_busy = self._stream.record_event(self._end), True

    def _staging(self, nbytes: int) -> torch.Tensor | None:
        """None if the device is full: the copies are then made one by one, which is slower."""
        try:
            return torch.empty(nbytes, dtype=torch.uint8, device=self._device.place)
        except torch.OutOfMemoryError:
            return None

    def _copy(self, transfers: Iterable[_SpanCopy]) -> None:
        """Plain copies go in one call, which on one device is one launch for many."""
        sources, targets = [], []
        for source, target, (start, to, width, shape, *strides) in transfers:
            if not shape:
                sources.append(source if width == source.numel() else source[start : start + width])
                targets.append(target if width == target.numel() else target[to : to + width])
                continue
            word = widest_word(
                target, to, widest_word(source, start, width, *strides[0]), *strides[1]
            )
            read = _strided(source, start, shape, strides[0], width, word)
            _strided(target, to, shape, strides[1], width, word).copy_(read)
        if targets:
            torch._foreach_copy_(targets, sources, non_blocking=self._stream is not None)


def widest_word(tensor: torch.Tensor, start: int, *sizes: int) -> int:
    """For a view from byte `start`. Another library's memory may have a storage at any address."""
    offset = int(tensor.storage_offset()) * tensor.itemsize
    return math.gcd(max(WORDS), offset + start, tensor.data_ptr() + start, *sizes)


def _strided(
    span: torch.Tensor, start: int, shape: Shape, strides: Sequence[int], width: int, word: int
) -> torch.Tensor:
    """One side of a copy, as integers of `word` bytes. They carry any dtype's bits unchanged."""
    stop = start + sum(map(mul, shape, strides)) - sum(strides) + width
    words = span[start:stop].view(WORDS[word])
    return words.as_strided((*shape, width // word), (*[each // word for each in strides], 1))
